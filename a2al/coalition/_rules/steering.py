"""The rules for the host's messages. Members hold it to them too."""

from a2al.coalition._rules import messages as m
from a2al.coalition._rules.board import UNFINISHED, UNPLANNED, Board, Decision, Effect, Stage, Task, allow
from a2al.coalition._rules.messages import Event

NEEDS_MAX = 1000


def charter(board: Board, event: Event[m.Charter]) -> Effect:
    """A revision. The first is what makes the board."""
    new, held = event.payload, {role for person in board.present().values() for role in person.roles}
    allow(new.created_at == board.charter.created_at, "`created_at` never changes.")
    allow(held <= {role.id for role in new.roles}, "A role that somebody holds cannot be dropped.")
    allow(all(id in board.decisions for id in new.supersedes or []), "There is no such plan or tension.")
    allow(new.revision == board.charter.revision + 1, "Revisions rise by one.", "stale_subject")

    def apply() -> None:
        board.charter, board.closes = new, event.written["deadline"]
        for id in new.supersedes or []:
            board.close(id)

    return apply


def need(board: Board, event: Event[m.Need]) -> Effect:
    allow(event.payload.need_id not in board.tasks, "A need has a new id.")
    allow(event.payload.window.start <= event.payload.window.end, "The window ends before it starts.")
    allow(len(board.tasks) < NEEDS_MAX, f"There are {NEEDS_MAX} needs.", "budget_exhausted")

    def apply() -> None:
        board.tasks[event.payload.need_id] = Task(event.payload)
        board.tally["open"] += 1

    return apply


def propose(board: Board, event: Event[m.Propose]) -> Effect:
    plans, deadline = event.payload.plans, event.payload.decision_deadline
    set_id, deciders, decisions = event.id, board.named(board.charter.deciders), {}
    board.gate({one.task_id: None for plan in plans for one in plan.assignments}, *UNPLANNED)
    if event.payload.deciders is not None:
        deciders = board.deciders()
        # Or the host could leave out whomever it liked.
        allow(event.payload.deciders == deciders, "`deciders` are the charter's that have accepted it.")
    for plan in plans:
        given = {one.task_id: one.assignee for one in plan.assignments}
        allow(len(given) == len(plan.assignments), "A plan has a task twice.")
        allow(all(map(board.is_present, given.values())), "A plan gives a task to one who is not a member.")
        id, revision = plan.plan_id, plan.revision
        decisions[id] = Decision(
            "plan", revision, deciders, deadline, list(given), {id: ""}, {id: revision}, given, set_id
        )
    allow(len(decisions) == len(plans), "Two plans have one id.")
    return _put(board, event.at, decisions)


def tension(board: Board, event: Event[m.Tension]) -> Effect:
    asked = event.payload
    board.gate(tasks := list(dict.fromkeys(asked.task_ids)), *UNPLANNED, "proposed")
    options = {option.option_id: option.summary for option in asked.options}
    allow(
        len(options) == len(asked.options) and asked.tension_id not in options, "Each option has its own id."
    )
    deciders = board.named(asked.deciders)
    # Or the host could have a plan chosen by whomever it liked.
    allow(
        all(set(board.decisions[id].deciders) <= set(deciders) for id in options if id in board.undecided),
        "A tension that can decide a plan needs all of that plan's deciders.",
    )
    decision = Decision("tension_option", asked.revision, deciders, asked.decision_deadline, tasks, options)
    decision.plans = {id: board.decisions[id].revision for id in options if id in board.undecided}
    return _put(board, event.at, {asked.tension_id: decision})


def remove(board: Board, event: Event[m.Remove]) -> Effect:
    participant = event.payload.participant
    allow(board.is_present(participant), f"{participant!r} is not a member.", "unknown_participant")
    return lambda: board.unseat(participant, event.seq)


def dissolve(board: Board, event: Event[m.Dissolve]) -> Effect:
    def apply() -> None:
        for id, task in board.tasks.items():
            if task.status in UNFINISHED:
                board.release(id, "withdrawn")
        board.stage = Stage.DISSOLVE

    return apply


def tool(board: Board, event: Event[m.Unread]) -> Effect:
    return lambda: None


def _put(board: Board, now: float, decisions: dict[str, Decision]) -> Effect:
    for id, decision in decisions.items():
        allow(decision.deciders, "No member is a decider.")
        allow(id not in board.undecided, f"{id} is still open.")
    for id, decision in decisions.items():
        allow(now <= decision.deadline, "The deadline has passed already.", "deadline_exceeded")
        revision = board.decisions[id].revision + 1 if id in board.decisions else 1
        allow(decision.revision == revision, f"The next revision of {id} is {revision}.", "stale_subject")

    def apply() -> None:
        for id, decision in decisions.items():
            board.open(id, decision)

    return apply
