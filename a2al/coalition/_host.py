"""An open host, as the program that runs it sees it."""

import copy
import inspect
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from typing import Any, Literal, TypeVar, final

import anyio.lowlevel

from a2al._app_support import canonical_json as documents
from a2al._base import arguments
from a2al._base.concurrency import with_checkpoints
from a2al._base.forks import Origin
from a2al._runtime.service.http.lifespan import App
from a2al.coalition import _charter as charters
from a2al.coalition import _checks as checks
from a2al.coalition import _storage as storage
from a2al.coalition._charter import Charter
from a2al.coalition._clerk import Clerk
from a2al.coalition._door import Door, new_code
from a2al.coalition._errors import InvalidArgument, Refused
from a2al.coalition._planner import EFFORT, Offer, Planner, checked
from a2al.coalition._readers import Readers
from a2al.coalition._rules import results
from a2al.coalition._rules.board import UNPLANNED, Stage, allow
from a2al.coalition._rules.messages import summary
from a2al.coalition._rules.signing import Json
from a2al.coalition._rules.state import KIND_PREFIX, State
from a2al.coalition._watching import Watch

T = TypeVar("T")


@final
@with_checkpoints
class Host:
    """An ASGI app, from `open_host`. A call that the rules do not allow raises `Refused`."""

    def __init__(
        self,
        clerk: Clerk,
        door: Door,
        readers: Readers,
        planner: Planner,
        mirror: str,
        app: App,
        invitations_only: bool,
    ) -> None:
        self._origin = Origin()
        self._invitations_only = invitations_only
        self._clerk, self._door, self._planner, self._app = clerk, door, planner, app
        self._readers = readers
        self._board = clerk.chain.board
        self.mirror = mirror
        """The link of the room that has a copy of the log."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        self._origin.check()
        await anyio.lowlevel.checkpoint()
        await self._app(scope, receive, send)

    @property
    def id(self) -> str:
        """The coalition's id."""
        return self._board.coalition_id

    @property
    def code(self) -> str | None:
        """What anyone may join with, as often as there are seats. None if only invitations count."""
        return self._door.code

    @property
    def state(self) -> State:
        """A snapshot of the coalition, whose `mine` is empty."""
        return self._clerk.chain.state(None, self._clerk.time.now(), self._door.labels())

    @property
    def log(self) -> list[dict[str, Any]]:
        """A copy of every record, for `replay`."""
        return copy.deepcopy(self._clerk.chain.records)

    def history(self, *, after: int = 0) -> list[dict[str, Any]]:
        """Those whose `seq` is above `after`, each with `id`, `type`, `seq`, `on_behalf_of` and `payload`."""
        records = self._clerk.chain.records[arguments.whole(after, "after") :]
        envelopes = (record["envelope"] for record in records)
        return copy.deepcopy([{"id": one["event_id"], **summary(one)} for one in envelopes])

    def follow(self) -> AsyncIterator[State]:
        """The state now, and then whenever it differs or there are new events, until the end."""
        return self._watch()

    async def wait_for(self, condition: Callable[[State], T | None], *, timeout: float | None = None) -> T:
        """What `condition(state)` gives, once that is true. If the coalition ends first, `Refused`."""
        return await self._watch().until(condition, timeout)

    async def invite(self, *, role: str | None = None) -> str:
        """A secret that is good for one seat."""
        if role is not None and arguments.text(role, "role") not in (roles := list(self._door.sizes)):
            raise ValueError(f"`role` is {arguments.quoted(role)}, which is not one of the roles {roles}.")
        return await self._door.invite(role)

    async def change_code(self, *, stop: bool = False) -> None:
        """End the present code, and make a new one unless told to `stop`. Members keep their seats."""
        arguments.flag(stop, "stop")
        if self._invitations_only and not stop:
            raise ValueError("This host was opened with `invitations_only`, so it has no code. Use `invite`.")
        await self._door.set_code(None if stop else new_code(self._clerk.environment.random))

    async def revise(self, charter: Charter) -> None:
        """Supersede open plans and tensions, and suspend offers and commitments until their makers accept it.

        With no deadline of its own, it keeps the last.
        """

        def payload() -> Json:
            created_at = self._clerk.chain.records[0]["envelope"]["payload"]["created_at"]
            revision, now = self._board.charter.revision + 1, self._clerk.time.now()
            revised = charters.payload(charter, revision, created_at, self._board.closes, now)
            if (undecided := self._undecided()) and self._readers.may_extend():
                revised["supersedes"] = undecided
            return revised

        arguments.instance(charter, "charter", Charter)
        known = {*charter.roles, *self._board.people, *self._board.charter.deciders}
        if strangers := [name for name in charter.deciders if name not in known]:
            raise ValueError(f"`deciders` has {strangers[0]!r}, and no such participant has joined.")
        await self._clerk.post(
            "charter",
            payload,
            lambda db: storage.save(db, sizes=charter.roles),
            lambda: self._door.resize(charter.roles),
        )

    async def remove(self, participant: str) -> None:
        """End a member's seat, such as `p2`'s, as if it had left. It is safe to repeat.

        Its offers are dropped, its unfinished tasks are reopened, and plans that name it or wait for it are
        superseded. It cannot join again.
        """
        checks.participant(participant, "participant")
        try:
            await self._clerk.post("remove", lambda: {"participant": participant})
        except Refused:
            if participant not in self._board.people or self._board.is_present(participant):
                raise

    async def need(
        self,
        title: str,
        *,
        kind: results.Kind | None = None,
        detail: str = "",
        requirements: Iterable[str] = (),
        window: tuple[datetime, datetime] | None = None,
    ) -> str:
        """Post a need, and return its id. `kind` is the result that is wanted."""
        if not arguments.text(title, "title").strip() or "\n" in title:
            raise ValueError("`title` is one line of text. More goes in `detail`.")
        if kind is not None:
            checks.one_of(kind, "kind", results.SHAPES)
        if window is not None and not (isinstance(window, tuple | list) and len(window) == 2):
            raise TypeError(f"`window` is two datetimes, (start, end), and not {window!r:.40}.")
        usual = documents.timestamp(self._clerk.time.now()), self._board.closes
        start, end = [charters.moment(one, "window") for one in window] if window else usual
        if window and start > end:
            raise InvalidArgument("`window` ends before it starts.")
        payload = {
            "need_id": (id := self._clerk.new_id()),
            "description": f"{title}\n{arguments.text(detail, 'detail')}".removesuffix("\n"),
            "requirements": [f"{KIND_PREFIX}{kind}"] * bool(kind)
            + arguments.texts(requirements, "requirements"),
            "window": {"start": start, "end": end},
        }
        await self._clerk.post("need", lambda: payload)
        return id

    async def propose(self, *, lifetime: float = 3600) -> dict[str, dict[str, str]]:
        """Have the planner assign the needs that have offers, and put its plans to the deciders.

        Those who have accepted the charter have `lifetime` seconds to agree. This shuts the door for good.
        Returns the plans by their ids, or raises `Refused` with `no_plan` and the reason. An assignment that
        an owner has refused is not planned again until its member makes a new offer.
        """

        def payload() -> Json:
            proposal: Json = {"proposal_set_id": self._clerk.new_id(), "decision_deadline": deadline}
            proposal["plans"] = [_plan(id, plan, offers) for id, plan in plans.items()]
            deciders, named = self._deciders(), self._board.named(self._board.charter.deciders)
            if deciders != named and self._readers.may_extend():
                proposal["deciders"] = deciders
            elif refusers := [id for id in named if self._board.has_refused(id)]:
                raise Refused(
                    f"A member runs release 0.1.0, so the plan would wait for {', '.join(refusers)}, "
                    "who refused the charter. `remove` them, or `revise` the charter to name other deciders.",
                    "no_plan",
                )
            return proposal

        deadline = self._deadline(lifetime)
        offers, held = self._offers(), self._held()
        with closing(self._clerk.environment.worker()) as worker:
            made = await worker.run(lambda: self._planner(offers, held) if offers else [])
        if inspect.isawaitable(made):
            made = await made
        plans = {self._clerk.new_id(): plan for plan in checked(made, offers)}
        if not plans:
            raise Refused(f"No plan can be made: {self._hindrance(offers, held)}.", "no_plan")
        await self._clerk.post("propose", payload)
        return plans

    async def tension(
        self,
        needs: Iterable[str],
        options: Mapping[str, str],
        *,
        tradeoffs: Iterable[str] = (),
        lifetime: float = 3600,
    ) -> None:
        """Have the deciders choose among options, given by id, that hold up these needs.

        Choosing one whose id is an open plan's decides that plan. Any other reopens the needs.
        """

        def payload() -> Json:
            plans = [self._board.decisions[id] for id in options if id in self._undecided()]
            deciders = [*self._deciders(), *(id for plan in plans for id in plan.deciders)]
            return {**asked, "deciders": list(dict.fromkeys(deciders))}

        arguments.instance(options, "options", Mapping)
        options = {checks.identifier(id, "options"): arguments.text(options[id], "options") for id in options}
        if len(options) < 2:
            raise InvalidArgument(f"`options` has two or more, not {len(options)}.")
        if not (tasks := [checks.ulid(id, "needs") for id in arguments.texts(needs, "needs")]):
            raise InvalidArgument("`needs` is empty.")
        asked = {
            "tension_id": self._clerk.new_id(),
            "revision": 1,
            "task_ids": tasks,
            "options": [{"option_id": id, "summary": summary} for id, summary in options.items()],
            "tradeoffs": arguments.texts(tradeoffs, "tradeoffs"),
            "decision_deadline": self._deadline(lifetime),
        }
        await self._clerk.post("tension", payload)

    async def dissolve(self, reason: Literal["completed", "cancelled", "budget"] = "completed") -> None:
        """End the coalition, and withdraw what is not done. It is safe to repeat.

        It returns once the members that are connected have heard, or after five seconds. At the deadline
        the coalition ends unasked.
        """
        checks.one_of(reason, "reason", ("completed", "cancelled", "budget"))
        try:
            await self._clerk.post("dissolve", lambda: {"reason": reason, "skills_written": []})
        except Refused as refusal:
            if refusal.code != "stage_mismatch":  # which means that it has ended already
                raise
        await self._readers.wait_until_told()

    def _deciders(self) -> list[str]:
        """Those of a new plan or tension."""
        board = self._board
        allow(board.stage is not Stage.GERMINATE, "The required roles are not held yet.", "stage_mismatch")
        allow(board.stage is not Stage.DISSOLVE, "The coalition has ended.", "stage_mismatch")
        allow(
            named := board.named(board.charter.deciders), "No member is a decider. `revise` can name others."
        )
        allow(
            deciders := board.deciders(), f"No decider has accepted the charter. It names {', '.join(named)}."
        )
        return deciders

    def _undecided(self) -> list[str]:
        due = self._board.due(self._clerk.time.now())
        return [id for id in self._board.undecided if id not in due]

    def _watch(self) -> Watch:
        """A revised offer or a `say` leaves the state as it was, and a host may have to act on either."""
        return Watch(lambda: self.state, self._clerk.changed, self._clerk.chain.records)

    def _deadline(self, lifetime: float) -> str:
        wanted = self._clerk.time.latest() + arguments.seconds(lifetime, "lifetime")
        return documents.timestamp(min(wanted, self._board.charter.deadline))

    def _held(self) -> Counter[str]:
        """A task counts for whoever an open plan would give it to, since that plan may yet be chosen."""
        held = Counter[str]()
        for need in self.state.needs:
            if need.status == "proposed":
                plans = [self._board.decisions[id].assignments for id in self._board.tasks[need.id].decisions]
                held.update({plan[need.id] for plan in plans if plan})
            elif need.assignee and need.status != "done":
                held[need.assignee] += 1
        return held

    def _hindrance(self, offers: Sequence[Offer], held: Mapping[str, int]) -> str:
        full = {one.by for one in offers if one.capacity <= held.get(one.by, 0)}
        if any(one.by not in full for one in offers):
            return "the planner gave none"
        waiting = *UNPLANNED, "no offers"
        tasks = [self._board.tasks[need.id] for need in self.state.needs if need.status in waiting]
        reasons = {f"{by} has no capacity left" for by in full}
        for task in tasks:
            for by, offer in task.offers.items():
                if not self._board.has_accepted(by):
                    reasons.add(f"{by} has not accepted the charter")
                elif by in task.refused:
                    reasons.add(f"an assignment to {by} was refused, and it has not offered again")
                elif offer.valid_until < self._clerk.time.now():
                    reasons.add(f"an offer of {by}'s has expired")
        for id in self._undecided():
            decision = self._board.decisions[id]
            silent = ", ".join(one for one in decision.deciders if one not in decision.answers)
            reasons.add(
                f"an open plan or tension waits for {silent}, whom `remove` or `revise` can leave out"
            )
        return "; ".join(sorted(reasons)) or ("there are no offers" if tasks else "no need awaits one")

    def _offers(self) -> list[Offer]:
        now, unplanned = (
            self._clerk.time.now(),
            [need.id for need in self.state.needs if need.status in UNPLANNED],
        )
        return [
            Offer(id, by, one.capacity, one.cost.money, one.cost.minutes, one.cost.effort)
            for id in unplanned
            for by, one in self._board.live_offers(self._board.tasks[id], now).items()
            if by not in self._board.tasks[id].refused
        ]


def _plan(id: str, plan: Mapping[str, str], offers: Sequence[Offer]) -> Json:
    taken = [offer for offer in offers if plan.get(offer.need_id) == offer.by]
    costs = {"money": sum(one.money for one in taken), "minutes": sum(one.minutes for one in taken)}
    costs["effort"] = sum(EFFORT[one.effort] for one in taken)
    return {
        "plan_id": id,
        "revision": 1,
        "assignments": [{"task_id": task, "assignee": assignee} for task, assignee in plan.items()],
        "objective_scores": {name: min(cost, 2**53 - 1) for name, cost in costs.items()},
    }
