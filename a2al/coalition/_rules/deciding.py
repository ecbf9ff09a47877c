"""The rule for `decide`. Its signature by the owner has been checked before it comes here."""

from collections.abc import Callable

from a2al.coalition._rules.board import Board, Decision, Effect, Stage, allow
from a2al.coalition._rules.messages import Decide, Event

_UNKNOWN = "There is no such subject."
_AGAIN = "This revision has been answered, and the first answer stands."
_NO_OPTION = "`choice` is not one of the subject's options."


def decide(board: Board, event: Event[Decide]) -> Effect:
    return _RULES[event.payload.subject.kind](board, event)


def _check_current(event: Event[Decide], revision: int, is_open: bool = True) -> None:
    allow(is_open, "The subject has been superseded.", "stale_subject")
    allow(
        event.payload.subject.revision == revision, f"The subject is at revision {revision}.", "stale_subject"
    )


def _charter(board: Board, event: Event[Decide]) -> Effect:
    answer, person, revision = event.payload, board.people[event.by], board.charter.revision
    allow(answer.subject.id == board.coalition_id, _UNKNOWN)
    allow(answer.choice == answer.subject.id, _NO_OPTION)
    allow(not person.answered == answer.subject.revision == revision, _AGAIN)
    _check_current(event, revision)

    def apply() -> None:
        person.answered, person.accepted = revision, revision if answer.consent else 0

    return apply


def _choice(board: Board, event: Event[Decide]) -> Effect:
    """Its tasks' status is not looked at: that would hide `deadline_exceeded` and `stale_subject`."""
    answer, id = event.payload, event.payload.subject.id
    allow(id in board.decisions and board.decisions[id].kind == answer.subject.kind, _UNKNOWN)
    decision = board.decisions[id]
    allow(
        event.by in decision.deciders,
        f"This is for {', '.join(decision.deciders)} to decide.",
        "not_a_decider",
    )
    allow(answer.subject.revision != decision.revision or event.by not in decision.answers, _AGAIN)
    allow(answer.subject.revision != decision.revision or answer.choice in decision.options, _NO_OPTION)
    allow(event.at <= decision.deadline, "The time to decide this is over.", "deadline_exceeded")
    _check_current(event, decision.revision, id in board.undecided)

    def apply() -> None:
        decision.answers[event.by] = answer.choice
        if not answer.consent:
            for task, assignee in decision.assignments.items():
                board.tasks[task].refused.add(assignee)
        if not answer.consent or len(set(decision.answers.values())) > 1:
            board.abandon(id)
        elif len(decision.answers) == len(decision.deciders):
            plan = board.decisions[answer.choice] if answer.choice in board.undecided else None
            if plan and plan.assignments and plan.revision == decision.plans.get(answer.choice):
                _adopt(board, plan)
                board.close(id)
            else:  # an option that is no plan assigns nobody
                board.abandon(id)

    return apply


def _adopt(board: Board, plan: Decision) -> None:
    for id, assignee in plan.assignments.items():
        board.move(task := board.tasks[id], "decided")
        task.assignee = assignee
    rivals = [id for id in board.undecided if board.decisions[id].set_id == plan.set_id]
    for id in [*rivals, *(one for task in plan.tasks for one in board.tasks[task].decisions)]:
        board.close(id)
    board.stage = Stage.ACT


def _commitment(board: Board, event: Event[Decide]) -> Effect:
    answer = event.payload
    allow(answer.subject.id in board.commitments, _UNKNOWN)
    commitment = board.commitments[answer.subject.id]
    allow(event.by == commitment.maker, "Only the assignee's owner decides a commitment.", "not_a_decider")
    allow(answer.choice == answer.subject.id, _NO_OPTION)
    allow(answer.subject.revision != 1 or not commitment.was_answered, _AGAIN)
    _check_current(event, 1, commitment.status == "pending")

    def apply() -> None:
        commitment.was_answered = True
        if answer.consent:
            commitment.status = "approved"
            board.move(board.tasks[commitment.task], "committed")
        else:
            board.tasks[commitment.task].refused.add(event.by)
            board.release(commitment.task)

    return apply


def _task(board: Board, event: Event[Decide]) -> Effect:
    """A no hands the task back. A yes binds nobody: only a commitment does."""
    answer, id = event.payload, event.payload.subject.id
    board.gate([id], "proposed", "decided")
    task = board.tasks[id]
    assignees = [task.assignee, *(board.decisions[one].assignments.get(id) for one in task.decisions)]
    allow(event.by in assignees, "Only the assignee's owner decides a task.", "not_a_decider")
    allow(answer.choice == id, _NO_OPTION)
    allow(answer.subject.revision != task.revision or event.by not in task.answered, _AGAIN)
    _check_current(event, task.revision)

    def apply() -> None:
        if answer.consent:
            task.answered.append(event.by)
        else:
            task.refused.add(event.by)
            board.release(id)

    return apply


_RULES: dict[str, Callable[[Board, Event[Decide]], Effect]] = {
    "charter": _charter,
    "plan": _choice,
    "tension_option": _choice,
    "commitment": _commitment,
    "task": _task,
}
