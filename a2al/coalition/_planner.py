"""Making plans from offers."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Literal, final

from attrs import frozen

from a2al._base import arguments
from a2al.coalition import _checks as checks

EFFORT = {"low": 0, "medium": 1, "high": 2}


@final
@frozen
class Offer:
    """An offer that counts. `capacity` is how many unfinished tasks its maker will hold in all."""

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


def checked(made: object, offers: Sequence[Offer]) -> list[dict[str, str]]:
    """What a planner has returned, less any empty plan."""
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
    """One plan, from need to member, that covers all the needs that can be, for the least money.

    Ties go to the fewest minutes, and then to the least effort. A member's capacity is the smallest in its
    offers, less the unfinished tasks that it has `held` since an earlier plan.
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
        cost = (offer.money << 128) + (offer.minutes << 64) + EFFORT[offer.effort]
        graph.add_edge("source", ("need", offer.need_id), capacity=1)
        graph.add_edge(("need", offer.need_id), ("member", offer.by), capacity=1, weight=cost)
    for member, capacity in capacities.items():
        graph.add_edge(("member", member), "sink", capacity=max(capacity - held.get(member, 0), 0))
    flow = networkx.max_flow_min_cost(graph, "source", "sink") if offers else {}
    plan = {offer.need_id: offer.by for offer in offers if flow["need", offer.need_id]["member", offer.by]}
    return [plan] if plan else []
