"""What a host's program decides: the charter that members agree to, and the plans that share out the work."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Literal, final

from attrs import field, frozen

from a2al._app_support import canonical_json
from a2al._base import arguments
from a2al.coalition import _arguments as checks
from a2al.coalition._rules.state import UNPLANNED, LogState
from a2al.coalition._rules.values import PARTICIPANT, Json
from a2al.coalition._rules.view import State

SEATS_MAX = 100
DEFAULT_LIFETIME_S = 7 * 86400

EFFORT = {"low": 0, "medium": 1, "high": 2}


def _required(values: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(arguments.texts(values, "required"))


def _deciders(values: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(arguments.texts(values, "deciders"))


def _rules(values: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(arguments.texts(values, "rules"))


def _seats(roles: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(roles, Mapping):
        raise TypeError("`roles` maps each role to its number of seats, such as {'helper': 3}.")
    return {
        checks.identifier(role, "roles"): arguments.whole(seats, f"roles[{role!r}]", 1, SEATS_MAX)
        for role, seats in roles.items()
    }


@final
@frozen
class Charter:
    """What the members of a coalition agree to.

    Attributes:
        goal: What the coalition is for.
        roles: The number of seats in each role, up to 100 in all, in the order in which they are given out.
        required: The roles that must be held before work begins.
        deciders: Roles, or participants such as `p2`. By default it is everybody. A plan needs the consent of
            all of them who have accepted the charter.
        rules: Further terms in words, which owners are shown.
        deadline: When the coalition ends. With None, it lasts a week.

    Raises:
        ValueError: The goal is empty, a number of seats or the deadline is out of range, or `required` or
            `deciders` names a role that there is not.
    """

    goal: str
    roles: dict[str, int] = field(converter=_seats, factory=lambda: {"member": 8}, kw_only=True)
    required: tuple[str, ...] = field(converter=_required, default=(), kw_only=True)
    deciders: tuple[str, ...] = field(converter=_deciders, default=(), kw_only=True)
    rules: tuple[str, ...] = field(converter=_rules, default=(), kw_only=True)
    deadline: datetime | None = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not arguments.text(self.goal, "goal").strip():
            raise ValueError("A charter needs a `goal`.")
        if not 0 < sum(self.roles.values()) <= SEATS_MAX:
            raise ValueError(f"`roles` has from 1 to {SEATS_MAX} seats in all.")
        roles = list(self.roles)
        for name in self.required:
            if name not in roles:
                raise ValueError(f"`required` has {name!r:.60}, which is not one of the roles {roles}.")
        for name in self.deciders:
            if name not in roles and not PARTICIPANT.fullmatch(name):
                raise ValueError(
                    f"`deciders` has {name!r:.60}, which is not one of the roles {roles} "
                    "or a participant, such as 'p2'."
                )
        if self.deadline is not None:
            format_datetime(self.deadline, "deadline")


def format_datetime(value: datetime, name: str) -> str:
    """Check a user's datetime, and write it as RFC 3339 does."""
    if not isinstance(value, datetime):
        raise TypeError(f"`{name}` is a datetime, not {type(value).__name__}.")
    try:
        return canonical_json.timestamp(value.timestamp())
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"`{name}` is too far in the past or the future: {value}.") from None


def charter_payload(
    charter: Charter, revision: int, created_at: str, usual_deadline: str, now: float
) -> Json:
    """Write the payload of a `charter` message. `usual_deadline` is for a charter that has none."""
    if charter.deadline and charter.deadline.timestamp() <= now:
        raise ValueError(f"The `deadline` {charter.deadline} has passed.")
    for name in charter.deciders:
        if name in charter.roles and PARTICIPANT.fullmatch(name):
            raise ValueError(f"`deciders` has {name!r}, which is a role and a participant. Rename the role.")
    return {
        "goal": charter.goal,
        "roles": [{"id": role, "required": role in charter.required} for role in charter.roles],
        "rules": list(charter.rules),
        "deadline": format_datetime(charter.deadline, "deadline") if charter.deadline else usual_deadline,
        "deciders": list(charter.deciders or charter.roles),
        "revision": revision,
        "created_at": created_at,
    }


@final
@frozen
class Offer:
    """A member's offer to take a need, as a planner is shown it.

    Attributes:
        need_id: The need that it is for.
        by: The participant that made it, such as `p2`.
        capacity: How many unfinished tasks that member will hold in all.
        money: What it would cost, in minor units.
        minutes: How long it would take.
        effort: `low`, `medium` or `high`.

    Raises:
        ValueError: A number is out of range, or `effort` is none of those.
    """

    need_id: str
    by: str
    capacity: int
    money: int
    minutes: int
    effort: Literal["low", "medium", "high"]

    def __attrs_post_init__(self) -> None:
        arguments.text(self.need_id, "need_id")
        arguments.text(self.by, "by")
        checks.whole(self.capacity, "capacity", 1)
        checks.whole(self.money, "money")
        checks.whole(self.minutes, "minutes")
        checks.one_of(self.effort, "effort", EFFORT)


Plans = Sequence[Mapping[str, str]]
Planner = Callable[[Sequence[Offer], Mapping[str, int]], Plans | Awaitable[Plans]]


def check_plans(made: object, offers: Sequence[Offer]) -> list[dict[str, str]]:
    """Check what a planner has returned, and drop any empty plan."""
    if not isinstance(made, list | tuple) or not all(isinstance(plan, Mapping) for plan in made):
        raise TypeError(
            f"A planner returns a list of plans, such as [{{need_id: 'p1'}}] or [], not {made!r:.60}."
        )
    offered = {(offer.need_id, offer.by) for offer in offers}
    for plan in made:
        for need, by in plan.items():
            if not isinstance(by, str) or (need, by) not in offered:
                raise ValueError(
                    f"The planner gives {need!r:.40} to {by!r:.40}, and was shown no such offer."
                )
    return [dict(plan) for plan in made if plan]


def least_cost(offers: Sequence[Offer], held: Mapping[str, int]) -> list[dict[str, str]]:
    """Make one plan that covers all the needs that can be, for the least money. It is the default planner.

    Ties go to the fewest minutes, and then to the least effort. A member's capacity is the smallest in its
    offers, less the tasks that it holds.

    Args:
        offers: The offers that count.
        held: How many unfinished tasks each member has from earlier plans.

    Returns:
        A list of one plan, which maps each need's id to a participant, or an empty list.
    """
    arguments.instance(offers, "offers", Sequence)
    for offer in offers:
        arguments.instance(offer, "offers", Offer)
    arguments.instance(held, "held", Mapping)
    for count in held.values():
        arguments.whole(count, "held")

    import networkx  # slow to import, and members never need it

    capacities: dict[str, int] = {}
    graph: networkx.DiGraph[object] = networkx.DiGraph()
    for offer in offers:
        capacities[offer.by] = min(offer.capacity, capacities.get(offer.by, offer.capacity))
        # One number, in which money outweighs any minutes, and minutes any effort.
        cost = (offer.money << 128) + (offer.minutes << 64) + EFFORT[offer.effort]
        graph.add_edge("source", ("need", offer.need_id), capacity=1)
        graph.add_edge(("need", offer.need_id), ("member", offer.by), capacity=1, weight=cost)
    for member, capacity in capacities.items():
        graph.add_edge(("member", member), "sink", capacity=max(capacity - held.get(member, 0), 0))
    flow = networkx.max_flow_min_cost(graph, "source", "sink") if offers else {}
    plan = {offer.need_id: offer.by for offer in offers if flow["need", offer.need_id]["member", offer.by]}
    return [plan] if plan else []


def open_offers(log_state: LogState, state: State, now: float) -> list[Offer]:
    """The offers that count for the needs that await a plan, less those that an owner has refused."""
    offers = []
    for need in state.needs:
        if need.status in UNPLANNED:
            task = log_state.tasks[need.id]
            for by, one in log_state.live_offers(task, now).items():
                if by not in task.refused:
                    cost = one.cost
                    offers.append(Offer(need.id, by, one.capacity, cost.money, cost.minutes, cost.effort))
    return offers


def held_tasks(log_state: LogState, state: State) -> Counter[str]:
    """Count each member's unfinished tasks.

    A task counts for whoever an open plan would give it to, since that plan may yet be chosen.
    """
    held = Counter[str]()
    for need in state.needs:
        if need.status == "proposed":
            plans = [log_state.decisions[id].assignments for id in log_state.tasks[need.id].decisions]
            held.update({plan[need.id] for plan in plans if plan})
        elif need.assignee and need.status != "done":
            held[need.assignee] += 1
    return held


def plan_payload(id: str, plan: Mapping[str, str], offers: Sequence[Offer]) -> Json:
    """Write a plan as a `propose` message has it, with what it would cost."""
    taken = [offer for offer in offers if plan.get(offer.need_id) == offer.by]
    costs = {
        "money": sum(one.money for one in taken),
        "minutes": sum(one.minutes for one in taken),
        "effort": sum(EFFORT[one.effort] for one in taken),
    }
    return {
        "plan_id": id,
        "revision": 1,
        "assignments": [{"task_id": task, "assignee": assignee} for task, assignee in plan.items()],
        "objective_scores": {name: min(cost, checks.WHOLE_MAX) for name, cost in costs.items()},
    }
