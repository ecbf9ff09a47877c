"""What the log has established, and the changes to it that several rules share.

Things refer to each other by id, so the state can be copied. The changes check nothing: each rule does that
first.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Literal

from attrs import Factory, define

from a2al.coalition._errors import Refused
from a2al.coalition._rules import messages
from a2al.coalition._rules.cards import Card
from a2al.coalition._rules.results import ResultContent
from a2al.coalition._rules.values import JwsPublicKey

Status = Literal["open", "negotiating", "proposed", "decided", "committed", "done", "withdrawn"]
Effect = Callable[[], object]  # what a rule gives once all its checks have passed

UNPLANNED: tuple[Status, ...] = "open", "negotiating"
UNFINISHED: tuple[Status, ...] = *UNPLANNED, "proposed", "decided", "committed"


class Stage(IntEnum):
    """The draft's stages of a coalition. Members can join up to `GATHER`, and `DISSOLVE` is the end."""

    GERMINATE = 0
    GATHER = 1
    NEGOTIATE = 2
    DECIDE = 3
    ACT = 4
    LIVE = 5
    DISSOLVE = 6


@define
class Participant:
    """One who has joined, with the keys of its agent and its owner."""

    card: Card
    owner: JwsPublicKey
    roles: list[str]
    left_at: int | None = None  # a `seq`
    answered: int = 0  # the last revision of the charter that it has answered
    accepted: int = 0  # that revision if it said yes, and otherwise 0


@define
class TaskState:
    """A need, and how far it has got."""

    need: messages.Need
    status: Status = "open"
    revision: int = 1
    assignee: str | None = None
    commitment: str | None = None  # the active one
    result: int | None = None  # an index into `LogState.results`
    last_result: int | None = None  # the same, though its commitment may have ended
    offers: dict[str, messages.Offer] = Factory(dict)  # each member's latest
    refused: set[str] = Factory(set)  # whom an owner would not have do it, since their latest offers
    decisions: list[str] = Factory(list)  # the open ones
    answered: list[str] = Factory(list)  # who has, at this revision


@define
class Decision:
    """A question that was put to the deciders: a plan, whose one option is its own id, or a tension."""

    kind: Literal["plan", "tension_option"]
    revision: int
    deciders: list[str]
    deadline: float
    tasks: list[str]
    options: dict[str, str]  # with their summaries
    plans: dict[str, int] = Factory(dict)  # the options that are plans, at the revisions that were shown
    assignments: dict[str, str] = Factory(dict)
    set_id: str | None = None  # the event that proposed it
    answers: dict[str, str] = Factory(dict)


@define
class Commitment:
    """A member's promise to do a task, which binds once its owner approves it."""

    task: str
    maker: str
    status: Literal["pending", "approved", "ended"] = "pending"
    was_answered: bool = False


@define
class CountedResult:
    """A result that was sent under an approved commitment."""

    id: str
    seq: int
    by: str
    content: ResultContent
    replaced_by: str | None = None


@define
class LogState:
    """The state of a coalition after the events so far. Every participant derives the same one."""

    coalition_id: str
    charter: messages.Charter
    closes: str  # the charter's deadline, as it is written
    stage: Stage = Stage.GERMINATE
    participants: dict[str, Participant] = Factory(dict)
    tasks: dict[str, TaskState] = Factory(dict)
    status_counts: Counter[Status] = Factory(Counter)
    offers: dict[str, tuple[str, str]] = Factory(dict)  # an id's maker and task
    decisions: dict[str, Decision] = Factory(dict)
    undecided: dict[str, float] = Factory(dict)  # the open ones' deadlines
    commitments: dict[str, Commitment] = Factory(dict)
    results: list[CountedResult] = Factory(list)

    def present(self) -> dict[str, Participant]:
        """The members that have not left or been removed."""
        return {id: member for id, member in self.participants.items() if not member.left_at}

    def is_present(self, id: str) -> bool:
        return id in self.participants and not self.participants[id].left_at

    def has_accepted(self, id: str) -> bool:
        return self.is_present(id) and self.participants[id].accepted == self.charter.revision

    def has_refused(self, id: str) -> bool:
        return self.participants[id].answered == self.charter.revision and not self.has_accepted(id)

    def named(self, names: list[str]) -> list[str]:
        """The members that a list of deciders means. It may have roles and participants."""
        return [id for id, member in self.present().items() if {id, *member.roles} & set(names)]

    def deciders(self) -> list[str]:
        """Those whom the charter names as deciders, and who have accepted it."""
        return [id for id in self.named(self.charter.deciders) if self.has_accepted(id)]

    def live_offers(self, task: TaskState, now: float) -> dict[str, messages.Offer]:
        """A task's offers that count, by their makers."""
        return {
            by: one for by, one in task.offers.items() if self.has_accepted(by) and now <= one.valid_until
        }

    def require_status(self, ids: Iterable[str], *statuses: Status) -> None:
        """Raise `Refused` unless each of these tasks exists, and has one of these statuses."""
        ids = list(ids)
        for id in ids:
            task = self.tasks.get(id)
            if task and task.status not in statuses:
                wanted = " or ".join(statuses)
                raise Refused(
                    f"The task {id} is {task.status}, and this needs it {wanted}.", "stage_mismatch"
                )
        require(all(id in self.tasks for id in ids), "There is no such task.")

    def move(self, task: TaskState, status: Status) -> None:
        """Give a task another status, and with it a new revision."""
        if task.status != status:
            self.status_counts.update({task.status: -1, status: 1})
            task.status = status
            task.revision += 1
            task.answered = []

    def release(self, id: str, status: Status = "negotiating") -> None:
        """Take a task from whoever has it, and supersede what is open about it."""
        task = self.tasks[id]
        if task.commitment:
            self.commitments[task.commitment].status = "ended"
        task.assignee = task.commitment = None
        if status != "withdrawn":
            task.result = None
        self.move(task, status)
        for decision in list(task.decisions):
            self.close(decision)

    def remove_member(self, participant: str, seq: int) -> None:
        """Drop a member's offers, reopen its tasks, and supersede what names it or waits for it."""
        self.participants[participant].left_at = seq
        for id, task in self.tasks.items():
            task.offers.pop(participant, None)
            if task.assignee == participant and task.status in UNFINISHED:
                self.release(id)
        for id in list(self.undecided):
            decision = self.decisions[id]
            if participant in decision.deciders or participant in decision.assignments.values():
                self.close(id)

    def open(self, id: str, decision: Decision) -> None:
        """Put a plan or a tension to its deciders."""
        self.decisions[id] = decision
        self.undecided[id] = decision.deadline
        for task_id in decision.tasks:
            task = self.tasks[task_id]
            task.decisions.append(id)
            if task.status == "open":
                self.move(task, "negotiating")
            self.move(task, "proposed")
        self.stage = Stage.DECIDE

    def close(self, id: str) -> None:
        """End a decision, if it is open. A task that was waiting for it alone goes back to `negotiating`."""
        if self.undecided.pop(id, None) is not None:
            for task_id in self.decisions[id].tasks:
                task = self.tasks[task_id]
                task.decisions.remove(id)
                if task.status == "proposed" and not task.decisions:
                    self.move(task, "negotiating")

    def abandon(self, id: str) -> None:
        """Release all the tasks of a decision that was refused or has expired."""
        for task in self.decisions[id].tasks:
            self.release(task)

    def due(self, now: float) -> list[str]:
        """The open decisions whose deadlines have passed, earliest first."""
        late = [id for id, deadline in self.undecided.items() if deadline < now]
        return sorted(late, key=lambda id: self.undecided[id])

    def expire(self, now: float) -> None:
        """Abandon what is due, in the order of deadlines, so that doing it in steps comes to the same."""
        for id in self.due(now):
            if id in self.undecided:
                self.abandon(id)
                self.update_stage()

    def update_stage(self) -> None:
        """Enter the stage that the tasks and roles imply. Decide, Act and Dissolve come from events."""
        unfinished = sum(self.status_counts[status] for status in UNFINISHED)
        if self.stage is Stage.GERMINATE:
            held = {role for member in self.present().values() for role in member.roles}
            if all(role.id in held for role in self.charter.roles if role.required):
                self.stage = Stage.GATHER
        elif unfinished and unfinished == self.status_counts["negotiating"]:
            self.stage = Stage.NEGOTIATE
        elif unfinished and unfinished == self.status_counts["committed"]:
            self.stage = Stage.LIVE


def require(condition: object, otherwise: str, code: str = "not_authorized") -> None:
    """Raise `Refused` with this message and code, unless the condition holds."""
    if not condition:
        raise Refused(otherwise, code)
