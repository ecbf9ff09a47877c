"""The rules for members' messages. Each checks in the draft's order, and changes nothing itself."""

from a2al.coalition._rules import messages as m
from a2al.coalition._rules import results
from a2al.coalition._rules.board import (
    UNFINISHED,
    UNPLANNED,
    Board,
    Commitment,
    Counted,
    Effect,
    Person,
    allow,
)
from a2al.coalition._rules.cards import Card
from a2al.coalition._rules.messages import Event

PEOPLE_MAX = 1000
_CHARTER_FIRST = "This needs the current charter to be accepted first."


def join(board: Board, event: Event[m.Join], card: Card, role: str | None) -> Effect:
    """`role` is the door's, which only the host knows."""
    asked, owner = event.payload, event.payload.owner_key.key
    used = {key.public for person in board.people.values() for key in (person.owner, person.card.key)}
    allow(asked.card_url == card.url, "`card_url` is not the sender.")
    allow(event.by not in board.people, "Nobody joins twice.")
    allow(all(person.card.url != card.url for person in board.people.values()), "Nobody joins twice.")
    allow(
        set(asked.roles_requested) <= {one.id for one in board.charter.roles}, "The charter has no such role."
    )
    allow(role is None or set(asked.roles_requested) == {role}, f"The seat is for the role {role}.")
    allow(owner.public != card.key.public, "The owner's key must not be the agent's.")
    allow(not used & {owner.public, card.key.public}, "Another participant has used this key.")
    allow(event.at <= board.charter.deadline, "The coalition's deadline has passed.", "deadline_exceeded")
    allow(len(board.people) < PEOPLE_MAX, f"{PEOPLE_MAX} have joined.", "budget_exhausted")
    return lambda: board.people.setdefault(event.by, Person(card, owner, asked.roles_requested))


def leave(board: Board, event: Event[m.Leave]) -> Effect:
    return lambda: board.unseat(event.by, event.seq)


def offer(board: Board, event: Event[m.Offer]) -> Effect:
    """A member has one offer on a task. A new one replaces it, as does its id's use on another task."""
    made = event.payload
    board.gate([made.target.id], *UNPLANNED)
    maker, earlier = board.offers.get(made.offer_id, (event.by, made.target.id))
    allow(maker == event.by, "This offer's id is another member's.")

    def apply() -> None:
        if (old := board.tasks[earlier].offers.get(maker)) and old.offer_id == made.offer_id:
            del board.tasks[earlier].offers[maker]
        board.tasks[made.target.id].offers[maker] = made
        board.tasks[made.target.id].refused.discard(maker)
        board.offers[made.offer_id] = maker, made.target.id

    return apply


def commit(board: Board, event: Event[m.Commit]) -> Effect:
    made, id = event.payload, event.payload.commitment_id
    board.gate([made.task_id], "decided", "decided" if made.status == "pending" else "committed")
    task = board.tasks[made.task_id]
    allow(task.assignee == event.by, f"The task is {task.assignee}'s.")
    if made.status == "withdrawn":
        allow(
            (id, made.revision) == (task.commitment, 1), "This is not its active commitment.", "stale_subject"
        )
        return lambda: board.release(made.task_id)
    allow(
        id not in board.commitments and made.revision is None, "A commitment has a new id, and no revision."
    )
    allow(not task.commitment, "The task has an active commitment.")

    def apply() -> None:
        board.commitments[id], task.commitment = Commitment(made.task_id, event.by), id

    return apply


def observe(board: Board, event: Event[m.Observe]) -> Effect:
    """It is always logged. A result in it counts only under an approved commitment, as things stand now."""

    def apply() -> None:
        if not (content := results.read(event.payload)) or not (task := board.tasks.get(content.need_id)):
            return
        if (task.status, task.assignee) == ("committed", event.by) and board.has_accepted(event.by):
            if task.last_result is not None:
                board.results[task.last_result].replaced_by = event.id
            task.result = task.last_result = len(board.results)
            board.results.append(Counted(event.id, event.seq, event.by, content))

    return apply


def done(board: Board, event: Event[m.Done]) -> Effect:
    board.gate([event.payload.task_id], "committed")
    task, cited = (
        board.tasks[event.payload.task_id],
        {one.ref for one in event.payload.evidence if one.kind == "result"},
    )
    allow(task.assignee == event.by, f"The task is {task.assignee}'s.")
    allow(board.has_accepted(event.by), _CHARTER_FIRST)
    allow(
        task.result is not None and board.results[task.result].id in cited,
        "It must cite the result that counts.",
    )
    return lambda: board.move(task, "done")


def ripple(board: Board, event: Event[m.Ripple]) -> Effect:
    board.gate(event.payload.invalidates, *UNFINISHED)

    def apply() -> None:
        for id in event.payload.invalidates:
            if board.tasks[id].status != "open":  # or one member could end Gather, and so shut the door
                board.release(id)

    return apply


def say(board: Board, event: Event[m.Say]) -> Effect:
    to = event.payload.to
    allow(board.has_accepted(event.by), _CHARTER_FIRST)
    allow(to == "room" or (to != event.by and board.is_present(to)), "`to` is `room`, or another member.")
    return lambda: None


def check_standing(board: Board, event: Event[object]) -> None:
    """Only a member that has accepted the current charter decides or ripples. Any may decline its own work.

    The host applies this to new events. It is no rule of the log, since release 0.1.0 logged such events, and
    a log never changes its meaning.
    """
    match event.payload:
        case m.Ripple() | m.Decide(subject=m.Subject(kind="plan" | "tension_option")):
            allow(board.has_accepted(event.by), _CHARTER_FIRST)
        case m.Decide(subject=m.Subject(kind="commitment" | "task"), consent=True):
            allow(board.has_accepted(event.by), _CHARTER_FIRST)
