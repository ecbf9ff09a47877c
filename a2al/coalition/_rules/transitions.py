"""The rule for each type of message: what it requires of the state, and how it changes the state.

A rule checks in the draft's order, raises `Refused`, and changes nothing itself. It returns an effect, which
is applied once the event is logged. Signatures have been checked before a rule is called. Members hold the
host to its rules too.
"""

from collections.abc import Callable
from typing import Any

from a2al.coalition._rules import messages as m
from a2al.coalition._rules import results
from a2al.coalition._rules.cards import Card
from a2al.coalition._rules.messages import LogEvent
from a2al.coalition._rules.state import (
    UNFINISHED,
    UNPLANNED,
    Commitment,
    CountedResult,
    Decision,
    Effect,
    LogState,
    Participant,
    Stage,
    TaskState,
    require,
)

Rule = Callable[[LogState, LogEvent[Any]], Effect]

NEEDS_MAX = 1000

PARTICIPANTS_MAX = 1000
_CHARTER_FIRST = "This needs the current charter to be accepted first."

_UNKNOWN = "There is no such subject."
_AGAIN = "This revision has been answered, and the first answer stands."
_NO_OPTION = "`choice` is not one of the subject's options."


def charter(state: LogState, event: LogEvent[m.Charter]) -> Effect:
    """Revise the charter. The first one does not come here, since the state is made from it."""
    new = event.payload
    held = {role for member in state.present().values() for role in member.roles}
    require(new.created_at == state.charter.created_at, "`created_at` never changes.")
    require(held <= {role.id for role in new.roles}, "A role that somebody holds cannot be dropped.")
    require(all(id in state.decisions for id in new.supersedes or []), "There is no such plan or tension.")
    require(new.revision == state.charter.revision + 1, "Revisions rise by one.", "stale_subject")

    def apply() -> None:
        state.charter = new
        state.closes = event.written["deadline"]
        for id in new.supersedes or []:
            state.close(id)

    return apply


def need(state: LogState, event: LogEvent[m.Need]) -> Effect:
    require(event.payload.need_id not in state.tasks, "A need has a new id.")
    require(event.payload.window.start <= event.payload.window.end, "The window ends before it starts.")
    require(len(state.tasks) < NEEDS_MAX, f"There are {NEEDS_MAX} needs.", "budget_exhausted")

    def apply() -> None:
        state.tasks[event.payload.need_id] = TaskState(event.payload)
        state.status_counts["open"] += 1

    return apply


def propose(state: LogState, event: LogEvent[m.Propose]) -> Effect:
    plans = event.payload.plans
    deciders = state.named(state.charter.deciders)
    state.require_status({one.task_id: None for plan in plans for one in plan.assignments}, *UNPLANNED)
    if event.payload.deciders is not None:
        deciders = state.deciders()
        # Or the host could leave out whomever it liked.
        require(event.payload.deciders == deciders, "`deciders` are the charter's that have accepted it.")
    decisions = {}
    for plan in plans:
        given = {one.task_id: one.assignee for one in plan.assignments}
        require(len(given) == len(plan.assignments), "A plan has a task twice.")
        require(all(map(state.is_present, given.values())), "A plan gives a task to one who is not a member.")
        decisions[plan.plan_id] = Decision(
            kind="plan",
            revision=plan.revision,
            deciders=deciders,
            deadline=event.payload.decision_deadline,
            tasks=list(given),
            options={plan.plan_id: ""},
            plans={plan.plan_id: plan.revision},
            assignments=given,
            set_id=event.id,
        )
    require(len(decisions) == len(plans), "Two plans have one id.")
    return _put_to_deciders(state, event.at, decisions)


def tension(state: LogState, event: LogEvent[m.Tension]) -> Effect:
    asked = event.payload
    tasks = list(dict.fromkeys(asked.task_ids))
    state.require_status(tasks, *UNPLANNED, "proposed")
    options = {option.option_id: option.summary for option in asked.options}
    require(
        len(options) == len(asked.options) and asked.tension_id not in options, "Each option has its own id."
    )
    deciders = state.named(asked.deciders)
    # Or the host could have a plan chosen by whomever it liked.
    require(
        all(set(state.decisions[id].deciders) <= set(deciders) for id in options if id in state.undecided),
        "A tension that can decide a plan needs all of that plan's deciders.",
    )
    decision = Decision(
        kind="tension_option",
        revision=asked.revision,
        deciders=deciders,
        deadline=asked.decision_deadline,
        tasks=tasks,
        options=options,
        plans={id: state.decisions[id].revision for id in options if id in state.undecided},
    )
    return _put_to_deciders(state, event.at, {asked.tension_id: decision})


def remove(state: LogState, event: LogEvent[m.Remove]) -> Effect:
    participant = event.payload.participant
    require(state.is_present(participant), f"{participant!r} is not a member.", "unknown_participant")
    return lambda: state.remove_member(participant, event.seq)


def dissolve(state: LogState, event: LogEvent[m.Dissolve]) -> Effect:
    def apply() -> None:
        for id, task in state.tasks.items():
            if task.status in UNFINISHED:
                state.release(id, "withdrawn")
        state.stage = Stage.DISSOLVE

    return apply


def no_change(state: LogState, event: LogEvent[Any]) -> Effect:
    return lambda: None


def _put_to_deciders(state: LogState, now: float, decisions: dict[str, Decision]) -> Effect:
    """Check plans or a tension, and return the effect that puts them to their deciders."""
    for id, decision in decisions.items():
        require(decision.deciders, "No member is a decider.")
        require(id not in state.undecided, f"{id} is still open.")
    for id, decision in decisions.items():
        require(now <= decision.deadline, "The deadline has passed already.", "deadline_exceeded")
        revision = state.decisions[id].revision + 1 if id in state.decisions else 1
        require(decision.revision == revision, f"The next revision of {id} is {revision}.", "stale_subject")

    def apply() -> None:
        for id, decision in decisions.items():
            state.open(id, decision)

    return apply


def join(state: LogState, event: LogEvent[m.Join], card: Card, role: str | None) -> Effect:
    """Add a member. `role` is the one that admission gave it, which only the host knows."""
    asked = event.payload
    owner = asked.owner_key.key
    used = {key.public for member in state.participants.values() for key in (member.owner, member.card.key)}
    require(asked.card_url == card.url, "`card_url` is not the sender.")
    require(event.by not in state.participants, "Nobody joins twice.")
    require(all(member.card.url != card.url for member in state.participants.values()), "Nobody joins twice.")
    require(
        set(asked.roles_requested) <= {one.id for one in state.charter.roles}, "The charter has no such role."
    )
    require(role is None or set(asked.roles_requested) == {role}, f"The seat is for the role {role}.")
    require(owner.public != card.key.public, "The owner's key must not be the agent's.")
    require(not used & {owner.public, card.key.public}, "Another participant has used this key.")
    require(event.at <= state.charter.deadline, "The coalition's deadline has passed.", "deadline_exceeded")
    require(
        len(state.participants) < PARTICIPANTS_MAX, f"{PARTICIPANTS_MAX} have joined.", "budget_exhausted"
    )
    return lambda: state.participants.setdefault(event.by, Participant(card, owner, asked.roles_requested))


def leave(state: LogState, event: LogEvent[m.Leave]) -> Effect:
    return lambda: state.remove_member(event.by, event.seq)


def offer(state: LogState, event: LogEvent[m.Offer]) -> Effect:
    """Take an offer. It replaces its maker's last one on the task, and any with its id on another task."""
    made = event.payload
    state.require_status([made.target.id], *UNPLANNED)
    maker, earlier = state.offers.get(made.offer_id, (event.by, made.target.id))
    require(maker == event.by, "This offer's id is another member's.")

    def apply() -> None:
        old = state.tasks[earlier].offers.get(maker)
        if old and old.offer_id == made.offer_id:
            del state.tasks[earlier].offers[maker]
        state.tasks[made.target.id].offers[maker] = made
        state.tasks[made.target.id].refused.discard(maker)
        state.offers[made.offer_id] = maker, made.target.id

    return apply


def commit(state: LogState, event: LogEvent[m.Commit]) -> Effect:
    made = event.payload
    id = made.commitment_id
    if made.status == "pending":
        state.require_status([made.task_id], "decided")
    else:
        state.require_status([made.task_id], "decided", "committed")
    task = state.tasks[made.task_id]
    require(task.assignee == event.by, f"The task is {task.assignee}'s.")
    if made.status == "withdrawn":
        require(
            (id, made.revision) == (task.commitment, 1), "This is not its active commitment.", "stale_subject"
        )
        return lambda: state.release(made.task_id)
    require(
        id not in state.commitments and made.revision is None, "A commitment has a new id, and no revision."
    )
    require(not task.commitment, "The task has an active commitment.")

    def apply() -> None:
        state.commitments[id] = Commitment(made.task_id, event.by)
        task.commitment = id

    return apply


def observe(state: LogState, event: LogEvent[m.Observe]) -> Effect:
    """Log it, whatever it says. A result in it counts only under a commitment that is approved now."""

    def apply() -> None:
        content = results.read(event.payload)
        task = state.tasks.get(content.need_id) if content else None
        if not content or not task:
            return
        if (task.status, task.assignee) == ("committed", event.by) and state.has_accepted(event.by):
            if task.last_result is not None:
                state.results[task.last_result].replaced_by = event.id
            task.result = task.last_result = len(state.results)
            state.results.append(CountedResult(event.id, event.seq, event.by, content))

    return apply


def done(state: LogState, event: LogEvent[m.Done]) -> Effect:
    state.require_status([event.payload.task_id], "committed")
    task = state.tasks[event.payload.task_id]
    cited = {one.ref for one in event.payload.evidence if one.kind == "result"}
    require(task.assignee == event.by, f"The task is {task.assignee}'s.")
    require(state.has_accepted(event.by), _CHARTER_FIRST)
    require(
        task.result is not None and state.results[task.result].id in cited,
        "It must cite the result that counts.",
    )
    return lambda: state.move(task, "done")


def ripple(state: LogState, event: LogEvent[m.Ripple]) -> Effect:
    state.require_status(event.payload.invalidates, *UNFINISHED)

    def apply() -> None:
        for id in event.payload.invalidates:
            if state.tasks[id].status != "open":  # or one member could end Gather, and so all joining
                state.release(id)

    return apply


def say(state: LogState, event: LogEvent[m.Say]) -> Effect:
    to = event.payload.to
    require(state.has_accepted(event.by), _CHARTER_FIRST)
    require(to == "room" or (to != event.by and state.is_present(to)), "`to` is `room`, or another member.")
    return lambda: None


def check_charter_accepted(state: LogState, event: LogEvent[object]) -> None:
    """Refuse a decision or a ripple from a member that has not accepted the current charter.

    Any member may decline its own work. The host applies this to new events. It is no rule of the log, since
    release 0.1.0 logged such events, and a log never changes its meaning.
    """
    match event.payload:
        case m.Ripple() | m.Decide(subject=m.Subject(kind="plan" | "tension_option")):
            require(state.has_accepted(event.by), _CHARTER_FIRST)
        case m.Decide(subject=m.Subject(kind="commitment" | "task"), consent=True):
            require(state.has_accepted(event.by), _CHARTER_FIRST)


def decide(state: LogState, event: LogEvent[m.Decide]) -> Effect:
    """Take an owner's answer, by the rule for the kind of subject that it is about."""
    return _DECIDE_RULES[event.payload.subject.kind](state, event)


def _check_current(event: LogEvent[m.Decide], revision: int, is_open: bool = True) -> None:
    require(is_open, "The subject has been superseded.", "stale_subject")
    require(
        event.payload.subject.revision == revision, f"The subject is at revision {revision}.", "stale_subject"
    )


def _decide_charter(state: LogState, event: LogEvent[m.Decide]) -> Effect:
    answer = event.payload
    member = state.participants[event.by]
    revision = state.charter.revision
    require(answer.subject.id == state.coalition_id, _UNKNOWN)
    require(answer.choice == answer.subject.id, _NO_OPTION)
    require(answer.subject.revision != revision or member.answered != revision, _AGAIN)
    _check_current(event, revision)

    def apply() -> None:
        member.answered = revision
        member.accepted = revision if answer.consent else 0

    return apply


def _decide_choice(state: LogState, event: LogEvent[m.Decide]) -> Effect:
    """Take an answer about a plan or a tension, which is decided when all its deciders agree.

    The status of its tasks is not looked at: that would hide `deadline_exceeded` and `stale_subject`.
    """
    answer = event.payload
    id = answer.subject.id
    require(id in state.decisions and state.decisions[id].kind == answer.subject.kind, _UNKNOWN)
    decision = state.decisions[id]
    require(
        event.by in decision.deciders,
        f"This is for {', '.join(decision.deciders)} to decide.",
        "not_a_decider",
    )
    require(answer.subject.revision != decision.revision or event.by not in decision.answers, _AGAIN)
    require(answer.subject.revision != decision.revision or answer.choice in decision.options, _NO_OPTION)
    require(event.at <= decision.deadline, "The time to decide this is over.", "deadline_exceeded")
    _check_current(event, decision.revision, id in state.undecided)

    def apply() -> None:
        decision.answers[event.by] = answer.choice
        if not answer.consent:
            for task, assignee in decision.assignments.items():
                state.tasks[task].refused.add(assignee)
        if not answer.consent or len(set(decision.answers.values())) > 1:
            state.abandon(id)
        elif len(decision.answers) == len(decision.deciders):
            plan = state.decisions[answer.choice] if answer.choice in state.undecided else None
            if plan and plan.assignments and plan.revision == decision.plans.get(answer.choice):
                _adopt(state, plan)
                state.close(id)
            else:  # an option that is no plan assigns nobody
                state.abandon(id)

    return apply


def _adopt(state: LogState, plan: Decision) -> None:
    """Give a plan's tasks to their assignees, and close its rivals and all else that is open about them."""
    for id, assignee in plan.assignments.items():
        task = state.tasks[id]
        state.move(task, "decided")
        task.assignee = assignee
    rivals = [id for id in state.undecided if state.decisions[id].set_id == plan.set_id]
    for task_id in plan.tasks:
        rivals += state.tasks[task_id].decisions
    for id in rivals:
        state.close(id)
    state.stage = Stage.ACT


def _decide_commitment(state: LogState, event: LogEvent[m.Decide]) -> Effect:
    answer = event.payload
    require(answer.subject.id in state.commitments, _UNKNOWN)
    commitment = state.commitments[answer.subject.id]
    require(event.by == commitment.maker, "Only the assignee's owner decides a commitment.", "not_a_decider")
    require(answer.choice == answer.subject.id, _NO_OPTION)
    require(answer.subject.revision != 1 or not commitment.was_answered, _AGAIN)
    _check_current(event, 1, commitment.status == "pending")

    def apply() -> None:
        commitment.was_answered = True
        if answer.consent:
            commitment.status = "approved"
            state.move(state.tasks[commitment.task], "committed")
        else:
            state.tasks[commitment.task].refused.add(event.by)
            state.release(commitment.task)

    return apply


def _decide_task(state: LogState, event: LogEvent[m.Decide]) -> Effect:
    """Take an answer about a task. A no hands it back. A yes binds nobody: only a commitment does."""
    answer = event.payload
    id = answer.subject.id
    state.require_status([id], "proposed", "decided")
    task = state.tasks[id]
    assignees = [task.assignee, *(state.decisions[one].assignments.get(id) for one in task.decisions)]
    require(event.by in assignees, "Only the assignee's owner decides a task.", "not_a_decider")
    require(answer.choice == id, _NO_OPTION)
    require(answer.subject.revision != task.revision or event.by not in task.answered, _AGAIN)
    _check_current(event, task.revision)

    def apply() -> None:
        if answer.consent:
            task.answered.append(event.by)
        else:
            task.refused.add(event.by)
            state.release(id)

    return apply


_DECIDE_RULES: dict[str, Callable[[LogState, LogEvent[m.Decide]], Effect]] = {
    "charter": _decide_charter,
    "plan": _decide_choice,
    "tension_option": _decide_choice,
    "commitment": _decide_commitment,
    "task": _decide_task,
}


# The types that each kind of sender may log. `join` is apart, since its sender is not a member yet.
HOST_RULES: dict[str, Rule] = {
    "charter": charter,
    "need": need,
    "propose": propose,
    "tension": tension,
    "remove": remove,
    "dissolve": dissolve,
    "tool": no_change,
}
MEMBER_RULES: dict[str, Rule] = {
    "decide": decide,
    "leave": leave,
    "offer": offer,
    "commit": commit,
    "observe": observe,
    "done": done,
    "ripple": ripple,
    "say": say,
}
