"""What the log has established, and the moves that several rules share.

Things refer to each other by id, so a board can be copied. Nothing here checks: each rule does that first.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Literal

from attrs import Factory, define

from a2al.coalition._errors import Refused
from a2al.coalition._rules import messages
from a2al.coalition._rules.cards import Card
from a2al.coalition._rules.results import Content
from a2al.coalition._rules.signing import PublicKey

Status = Literal["open", "negotiating", "proposed", "decided", "committed", "done", "withdrawn"]
Effect = Callable[[], object]  # what a rule gives once all its checks have passed

UNPLANNED: tuple[Status, ...] = "open", "negotiating"
UNFINISHED: tuple[Status, ...] = *UNPLANNED, "proposed", "decided", "committed"


class Stage(IntEnum):
    GERMINATE = 0
    GATHER = 1
    NEGOTIATE = 2
    DECIDE = 3
    ACT = 4
    LIVE = 5
    DISSOLVE = 6


@define
class Person:
    card: Card
    owner: PublicKey
    roles: list[str]
    left_at: int | None = None  # a `seq`
    answered: int = 0  # the last revision of the charter that it has answered
    accepted: int = 0


@define
class Task:
    need: messages.Need
    status: Status = "open"
    revision: int = 1
    assignee: str | None = None
    commitment: str | None = None  # the active one
    result: int | None = None  # a place in `Board.results`
    last_result: int | None = None  # the same, though its commitment may have ended
    offers: dict[str, messages.Offer] = Factory(dict)  # each member's latest
    refused: set[str] = Factory(set)  # whom an owner would not have do it, since their latest offers
    decisions: list[str] = Factory(list)  # the open ones
    answered: list[str] = Factory(list)  # who has, at this revision


@define
class Decision:
    """A plan, whose one option is its own id, or a tension."""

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
    task: str
    maker: str
    status: Literal["pending", "approved", "ended"] = "pending"
    was_answered: bool = False


@define
class Counted:
    id: str
    seq: int
    by: str
    content: Content
    replaced_by: str | None = None


@define
class Board:
    coalition_id: str
    charter: messages.Charter
    closes: str  # the charter's deadline, as it is written
    stage: Stage = Stage.GERMINATE
    people: dict[str, Person] = Factory(dict)
    tasks: dict[str, Task] = Factory(dict)
    tally: Counter[Status] = Factory(Counter)
    offers: dict[str, tuple[str, str]] = Factory(dict)  # an id's maker and task
    decisions: dict[str, Decision] = Factory(dict)
    undecided: dict[str, float] = Factory(dict)  # the open ones' deadlines
    commitments: dict[str, Commitment] = Factory(dict)
    results: list[Counted] = Factory(list)

    def present(self) -> dict[str, Person]:
        return {id: person for id, person in self.people.items() if not person.left_at}

    def is_present(self, id: str) -> bool:
        return id in self.people and not self.people[id].left_at

    def has_accepted(self, id: str) -> bool:
        return self.is_present(id) and self.people[id].accepted == self.charter.revision

    def has_refused(self, id: str) -> bool:
        return self.people[id].answered == self.charter.revision and not self.has_accepted(id)

    def named(self, names: list[str]) -> list[str]:
        """The members that a list of deciders means. It may have roles and participants."""
        return [id for id, person in self.present().items() if {id, *person.roles} & set(names)]

    def deciders(self) -> list[str]:
        """Those whom the charter names as deciders, and who have accepted it."""
        return [id for id in self.named(self.charter.deciders) if self.has_accepted(id)]

    def live_offers(self, task: Task, now: float) -> dict[str, messages.Offer]:
        return {
            by: one for by, one in task.offers.items() if self.has_accepted(by) and now <= one.valid_until
        }

    def gate(self, ids: Iterable[str], *statuses: Status) -> None:
        """For a message about these tasks."""
        for id in (ids := list(ids)):
            if id in self.tasks and (status := self.tasks[id].status) not in statuses:
                message = (
                    f"The task {id} is {status}, and this needs it {' or '.join(dict.fromkeys(statuses))}."
                )
                raise Refused(message, "stage_mismatch")
        allow(all(id in self.tasks for id in ids), "There is no such task.")

    def move(self, task: Task, status: Status) -> None:
        if task.status != status:
            self.tally.update({task.status: -1, status: 1})
            task.status, task.revision, task.answered = status, task.revision + 1, []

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

    def unseat(self, participant: str, seq: int) -> None:
        """Drop a member's offers, reopen its tasks, and supersede what names it or waits for it."""
        self.people[participant].left_at = seq
        for id, task in self.tasks.items():
            task.offers.pop(participant, None)
            if task.assignee == participant and task.status in UNFINISHED:
                self.release(id)
        for id in list(self.undecided):
            if participant in (*self.decisions[id].deciders, *self.decisions[id].assignments.values()):
                self.close(id)

    def open(self, id: str, decision: Decision) -> None:
        self.decisions[id], self.undecided[id] = decision, decision.deadline
        for task in map(self.tasks.__getitem__, decision.tasks):
            task.decisions.append(id)
            if task.status == "open":
                self.move(task, "negotiating")
            self.move(task, "proposed")
        self.stage = Stage.DECIDE

    def close(self, id: str) -> None:
        """A task that was waiting for this decision alone goes back."""
        if self.undecided.pop(id, None) is not None:
            for task in map(self.tasks.__getitem__, self.decisions[id].tasks):
                task.decisions.remove(id)
                if task.status == "proposed" and not task.decisions:
                    self.move(task, "negotiating")

    def abandon(self, id: str) -> None:
        """On a refusal or an expiry."""
        for task in self.decisions[id].tasks:
            self.release(task)

    def due(self, now: float) -> list[str]:
        return sorted(
            (id for id, deadline in self.undecided.items() if deadline < now), key=self.undecided.__getitem__
        )

    def expire(self, now: float) -> None:
        """In the order of deadlines, so that doing it in steps comes to the same."""
        for id in self.due(now):
            if id in self.undecided:
                self.abandon(id)
                self.restage()

    def restage(self) -> None:
        """The stages that follow from how things stand. Decide, Act and Dissolve come from one event each."""
        unfinished = sum(self.tally[status] for status in UNFINISHED)
        if self.stage is Stage.GERMINATE:
            held = {role for person in self.present().values() for role in person.roles}
            if all(role.id in held for role in self.charter.roles if role.required):
                self.stage = Stage.GATHER
        elif unfinished and unfinished == self.tally["negotiating"]:
            self.stage = Stage.NEGOTIATE
        elif unfinished and unfinished == self.tally["committed"]:
            self.stage = Stage.LIVE


def allow(condition: object, otherwise: str, code: str = "not_authorized") -> None:
    if not condition:
        raise Refused(otherwise, code)
