"""An open host, as the program that runs it sees it."""

import copy
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from typing import Any, Literal, TypeVar, final

import anyio.lowlevel

from a2al._app_support import canonical_json
from a2al._app_support.agent_internals import App
from a2al._base import arguments
from a2al._base.concurrency import with_checkpoints
from a2al._base.forks import OwningProcess
from a2al.coalition import _arguments as checks
from a2al.coalition import _storage as storage
from a2al.coalition._errors import InvalidArgument, Refused
from a2al.coalition._host import planning
from a2al.coalition._host.admission import SeatAdmission
from a2al.coalition._host.planning import Charter, Offer, Planner
from a2al.coalition._host.readers import LogReaders
from a2al.coalition._host.sequencer import Sequencer
from a2al.coalition._rules import results
from a2al.coalition._rules.messages import summary
from a2al.coalition._rules.state import UNPLANNED, Stage, require
from a2al.coalition._rules.values import Json
from a2al.coalition._rules.view import KIND_PREFIX, State
from a2al.coalition._watching import StateWatch
from a2al.coalition._wire import new_code

T = TypeVar("T")


@final
@with_checkpoints
class Host:
    """The host of one coalition, from `open_host`. It is also the ASGI app to serve.

    A call that the rules do not allow raises `Refused`. One that writes raises `StorageFailed` if the
    database fails, and `NodeClosed` once the host has closed.

    Attributes:
        mirror: The link of the room that has a copy of the log.
    """

    def __init__(
        self,
        sequencer: Sequencer,
        admission: SeatAdmission,
        readers: LogReaders,
        planner: Planner,
        mirror: str,
        app: App,
        invitations_only: bool,
    ) -> None:
        self._process = OwningProcess()
        self._invitations_only = invitations_only
        self._sequencer = sequencer
        self._admission = admission
        self._planner = planner
        self._app = app
        self._readers = readers
        self._log_state = sequencer.chain.log_state
        self.mirror = mirror

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        self._process.check()
        await anyio.lowlevel.checkpoint()
        await self._app(scope, receive, send)

    @property
    def id(self) -> str:
        """The coalition's id."""
        return self._log_state.coalition_id

    @property
    def code(self) -> str | None:
        """What anyone may join with, as often as there are seats. None if only invitations count."""
        return self._admission.code

    @property
    def state(self) -> State:
        """A snapshot of the coalition, whose `mine` is empty."""
        return self._sequencer.chain.state(None, self._sequencer.time.now(), self._admission.labels())

    @property
    def log(self) -> list[dict[str, Any]]:
        """A copy of every record, for `replay`."""
        return copy.deepcopy(self._sequencer.chain.records)

    def history(self, *, after: int = 0) -> list[dict[str, Any]]:
        """Return the logged events, oldest first.

        Args:
            after: Leave out the events whose `seq` is this or less.

        Returns:
            The events, each with `id`, `type`, `seq`, `on_behalf_of` and `payload`.
        """
        records = self._sequencer.chain.records[arguments.whole(after, "after") :]
        envelopes = (record["envelope"] for record in records)
        return copy.deepcopy([{"id": one["event_id"], **summary(one)} for one in envelopes])

    def follow(self) -> AsyncIterator[State]:
        """Yield the state now, and then whenever it differs or there are new events, until the end."""
        return self._watch()

    async def wait_for(self, condition: Callable[[State], T | None], *, timeout: float | None = None) -> T:
        """Wait until the state meets a condition.

        Args:
            condition: A plain function of the state.
            timeout: The seconds after which to give up, or None for no limit.

        Returns:
            What the condition gave, once that is true.

        Raises:
            Refused: The coalition ended first.
            TimeoutError: `timeout` ran out.
        """
        return await self._watch().until(condition, timeout)

    async def invite(self, *, role: str | None = None) -> str:
        """Make an invitation, which is a secret that is good for one seat.

        Args:
            role: The role of that seat. With None, the member gets the role that it asks for, or else the
                first free one.

        Raises:
            Refused: The coalition takes no more members.
            ValueError: The charter has no such role.
        """
        roles = list(self._admission.sizes)
        if role is not None and arguments.text(role, "role") not in roles:
            raise ValueError(f"`role` is {arguments.quoted(role)}, which is not one of the roles {roles}.")
        return await self._admission.invite(role)

    async def change_code(self, *, stop: bool = False) -> None:
        """End the present code, and make a new one. Members keep their seats.

        Args:
            stop: Make no new one, so that only invitations count.

        Raises:
            ValueError: A new code is asked of a host that was opened with `invitations_only`.
        """
        arguments.flag(stop, "stop")
        if self._invitations_only and not stop:
            raise ValueError("This host was opened with `invitations_only`, so it has no code. Use `invite`.")
        await self._admission.set_code(None if stop else new_code(self._sequencer.environment.random))

    async def revise(self, charter: Charter) -> None:
        """Replace the charter with a new revision.

        That supersedes open plans and tensions, and suspends offers and commitments until their makers accept
        it.

        Args:
            charter: The new charter. With no deadline of its own, it keeps the last.

        Raises:
            Refused: It drops a role that somebody holds, or the coalition has ended.
            ValueError: Its deadline has passed, or it names a decider who has not joined.
        """

        def payload() -> Json:
            created_at = self._sequencer.chain.records[0]["envelope"]["payload"]["created_at"]
            revision = self._log_state.charter.revision + 1
            revised = planning.charter_payload(
                charter, revision, created_at, self._log_state.closes, self._sequencer.time.now()
            )
            undecided = self._undecided()
            if undecided and self._readers.may_extend():
                revised["supersedes"] = undecided
            return revised

        arguments.instance(charter, "charter", Charter)
        known = {*charter.roles, *self._log_state.participants, *self._log_state.charter.deciders}
        if strangers := [name for name in charter.deciders if name not in known]:
            raise ValueError(f"`deciders` has {strangers[0]!r}, and no such participant has joined.")
        await self._sequencer.post(
            "charter",
            payload,
            also=lambda db: storage.save(db, sizes=charter.roles),
            then=lambda: self._admission.resize(charter.roles),
        )

    async def remove(self, participant: str) -> None:
        """End a member's seat, as if it had left. It is safe to repeat.

        Its offers are dropped, its unfinished tasks are reopened, and plans that name it or wait for it are
        superseded. It cannot join again.

        Args:
            participant: The member's id, such as `p2`.

        Raises:
            Refused: No such member has joined, or the coalition has ended.
            ValueError: `participant` is not a participant's id.
        """
        checks.participant(participant, "participant")
        try:
            await self._sequencer.post("remove", lambda: {"participant": participant})
        except Refused:
            if participant not in self._log_state.participants or self._log_state.is_present(participant):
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
        """Post something that has to be done, for members to make offers on.

        Args:
            title: One line that says what is needed.
            kind: The kind of result that is wanted, or None for any.
            detail: More about it.
            requirements: Further conditions, in words.
            window: When it is to be met, as a start and an end. By default, from now until the coalition's
                deadline.

        Returns:
            The need's id.

        Raises:
            Refused: The coalition has ended, or has 1,000 needs.
            ValueError: `title` is not one line, `kind` is unknown, or `window` ends before it starts.
        """
        if not arguments.text(title, "title").strip() or "\n" in title:
            raise ValueError("`title` is one line of text. More goes in `detail`.")
        if kind is not None:
            checks.one_of(kind, "kind", results.DATA_MODELS)
        if window is not None and not (isinstance(window, tuple | list) and len(window) == 2):
            raise TypeError(f"`window` is two datetimes, (start, end), and not {window!r:.40}.")
        start = canonical_json.timestamp(self._sequencer.time.now())
        end = self._log_state.closes
        if window:
            start, end = [planning.format_datetime(one, "window") for one in window]
            if start > end:
                raise InvalidArgument("`window` ends before it starts.")
        id = self._sequencer.new_id()
        description = f"{title}\n{arguments.text(detail, 'detail')}".removesuffix("\n")
        requirements = arguments.texts(requirements, "requirements")
        if kind:
            requirements = [f"{KIND_PREFIX}{kind}", *requirements]
        payload = {
            "need_id": id,
            "description": description,
            "requirements": requirements,
            "window": {"start": start, "end": end},
        }
        await self._sequencer.post("need", lambda: payload)
        return id

    async def propose(self, *, lifetime: float = 3600) -> dict[str, dict[str, str]]:
        """Have the planner assign the needs that have offers, and put its plans to the deciders.

        This ends joining for good. An assignment that an owner has refused is not planned again until its
        member makes a new offer.

        Args:
            lifetime: The seconds that the deciders who have accepted the charter have to agree.

        Returns:
            The plans by their ids. Each maps a need's id to a participant.

        Raises:
            Refused: No plan can be made, with the code `no_plan` and the reason; or nobody can decide one.
            ValueError: The planner gave a need to a member that has not offered for it.
        """

        def payload() -> Json:
            proposal: Json = {"proposal_set_id": self._sequencer.new_id(), "decision_deadline": deadline}
            proposal["plans"] = [planning.plan_payload(id, plan, offers) for id, plan in plans.items()]
            deciders = self._deciders()
            named = self._log_state.named(self._log_state.charter.deciders)
            if deciders != named and self._readers.may_extend():
                proposal["deciders"] = deciders
            else:
                self._check_none_refused(named)
            return proposal

        deadline = self._deadline(lifetime)
        now = self._sequencer.time.now()
        offers = planning.open_offers(self._log_state, self.state, now)
        held = planning.held_tasks(self._log_state, self.state)
        with closing(self._sequencer.environment.worker()) as worker:
            made = await worker.run(lambda: self._planner(offers, held) if offers else [])
        if inspect.isawaitable(made):
            made = await made
        plans = {self._sequencer.new_id(): plan for plan in planning.check_plans(made, offers)}
        if not plans:
            raise Refused(f"No plan can be made: {self._why_no_plan(offers, held)}.", "no_plan")
        await self._sequencer.post("propose", payload)
        return plans

    async def tension(
        self,
        needs: Iterable[str],
        options: Mapping[str, str],
        *,
        tradeoffs: Iterable[str] = (),
        lifetime: float = 3600,
    ) -> None:
        """Have the deciders choose among options that hold up some needs.

        Choosing one whose id is an open plan's decides that plan. Any other reopens the needs.

        Args:
            needs: The ids of the needs that wait for the choice.
            options: A summary of each of two or more options, by its id.
            tradeoffs: What the deciders should weigh, in words.
            lifetime: The seconds that they have to agree.

        Raises:
            Refused: A need is unknown or has been decided, or nobody can decide.
            ValueError: There is no need, or there are fewer than two options.
        """

        def payload() -> Json:
            plans = [self._log_state.decisions[id] for id in options if id in self._undecided()]
            deciders = [*self._deciders(), *(id for plan in plans for id in plan.deciders)]
            return {**asked, "deciders": list(dict.fromkeys(deciders))}

        arguments.instance(options, "options", Mapping)
        options = {checks.identifier(id, "options"): arguments.text(options[id], "options") for id in options}
        if len(options) < 2:
            raise InvalidArgument(f"`options` has two or more, not {len(options)}.")
        tasks = [checks.ulid(id, "needs") for id in arguments.texts(needs, "needs")]
        if not tasks:
            raise InvalidArgument("`needs` is empty.")
        asked = {
            "tension_id": self._sequencer.new_id(),
            "revision": 1,
            "task_ids": tasks,
            "options": [{"option_id": id, "summary": summary} for id, summary in options.items()],
            "tradeoffs": arguments.texts(tradeoffs, "tradeoffs"),
            "decision_deadline": self._deadline(lifetime),
        }
        await self._sequencer.post("tension", payload)

    async def dissolve(self, reason: Literal["completed", "cancelled", "budget"] = "completed") -> None:
        """End the coalition, and withdraw what is not done. It is safe to repeat.

        It returns once the members that are connected have heard, or after five seconds. At the deadline the
        coalition ends unasked.

        Args:
            reason: Why it ends: `completed`, `cancelled` or `budget`.

        Raises:
            ValueError: `reason` is none of those.
        """
        checks.one_of(reason, "reason", ("completed", "cancelled", "budget"))
        try:
            await self._sequencer.post("dissolve", lambda: {"reason": reason, "skills_written": []})
        except Refused as refusal:
            if refusal.code != "stage_mismatch":  # which means that it has ended already
                raise
        await self._readers.wait_until_told()

    def _deciders(self) -> list[str]:
        """The deciders of a new plan or tension. It raises `Refused` if there can be none now."""
        state = self._log_state
        require(state.stage is not Stage.GERMINATE, "The required roles are not held yet.", "stage_mismatch")
        require(state.stage is not Stage.DISSOLVE, "The coalition has ended.", "stage_mismatch")
        named = state.named(state.charter.deciders)
        require(named, "No member is a decider. `revise` can name others.")
        deciders = state.deciders()
        require(deciders, f"No decider has accepted the charter. It names {', '.join(named)}.")
        return deciders

    def _check_none_refused(self, deciders: list[str]) -> None:
        """Refuse a plan that would wait for a decider who has refused the charter, and so can never agree."""
        if refusers := [id for id in deciders if self._log_state.has_refused(id)]:
            raise Refused(
                f"A member runs release 0.1.0, so the plan would wait for {', '.join(refusers)}, "
                "who refused the charter. `remove` them, or `revise` the charter to name other deciders.",
                "no_plan",
            )

    def _undecided(self) -> list[str]:
        """The plans and tensions that are open, and have not expired."""
        due = self._log_state.due(self._sequencer.time.now())
        return [id for id in self._log_state.undecided if id not in due]

    def _watch(self) -> StateWatch:
        """Watch the log too, since a host may act on a revised offer or a `say`, which change no state."""
        return StateWatch(lambda: self.state, self._sequencer.changed, self._sequencer.chain.records)

    def _deadline(self, lifetime: float) -> str:
        wanted = self._sequencer.time.latest() + arguments.seconds(lifetime, "lifetime")
        return canonical_json.timestamp(min(wanted, self._log_state.charter.deadline))

    def _why_no_plan(self, offers: Sequence[Offer], held: Mapping[str, int]) -> str:
        """Say in words why there is no plan."""
        full = {one.by for one in offers if one.capacity <= held.get(one.by, 0)}
        if any(one.by not in full for one in offers):
            return "the planner gave none"
        waiting = *UNPLANNED, "no offers"
        tasks = [self._log_state.tasks[need.id] for need in self.state.needs if need.status in waiting]
        reasons = {f"{by} has no capacity left" for by in full}
        for task in tasks:
            for by, offer in task.offers.items():
                if not self._log_state.has_accepted(by):
                    reasons.add(f"{by} has not accepted the charter")
                elif by in task.refused:
                    reasons.add(f"an assignment to {by} was refused, and it has not offered again")
                elif offer.valid_until < self._sequencer.time.now():
                    reasons.add(f"an offer of {by}'s has expired")
        for id in self._undecided():
            decision = self._log_state.decisions[id]
            silent = ", ".join(one for one in decision.deciders if one not in decision.answers)
            reasons.add(
                f"an open plan or tension waits for {silent}, whom `remove` or `revise` can leave out"
            )
        if reasons:
            return "; ".join(sorted(reasons))
        return "there are no offers" if tasks else "no need awaits one"
