"""A coalition as one viewer sees it: the public `State`, which the draft calls the `room`."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Literal, final

from pydantic import BaseModel, ConfigDict

from a2al.coalition._rules.messages import SubjectKind
from a2al.coalition._rules.state import UNPLANNED, CountedResult, LogState, Stage, TaskState

KIND_PREFIX = "result:"  # of the requirement that names a need's kind, for which the draft has no field

Phase = Literal["gather", "brief", "work", "decide", "commit", "make", "live", "ended"]


class _View(BaseModel):
    """The base of a state and of its parts, which are frozen."""

    model_config = ConfigDict(frozen=True)


@final
class Seat(_View):
    """A participant that has joined the coalition.

    Attributes:
        seat: Its id, such as `p2`.
        role: Its role in the charter.
        label: The name that it claims for itself, or else its id.
        kind: `agent`, unless a host of another kind says otherwise.
        you: Whether it is the viewer.
        signed: Whether it has accepted the current charter.
        state: `joined`, or `left` once it has left or been removed.
        aid: Its AID, if its card is tied to one.
    """

    seat: str
    role: str
    label: str
    kind: str
    you: bool
    signed: bool
    state: str
    aid: str | None = None


@final
class Need(_View):
    """Something that has to be done. It is also the task of the same id.

    Attributes:
        id: The id of the need and of its task.
        title: The first line of its description.
        kind: The kind of result that is wanted, if one is named.
        detail: The rest of its description.
        status: `no offers`, `open`, `negotiating`, `proposed`, `decided`, `committed`, `done` or `withdrawn`.
        offers: How many offers for it count.
        assignee: The participant that a plan has given it to.
        result: The id of the result that counts.
        source: Whether that result is from a `model` or from `rules`.
    """

    id: str
    title: str
    kind: str | None
    detail: str
    status: str
    offers: int
    assignee: str | None
    result: str | None
    source: str | None


@final
class Result(_View):
    """A result that counted when it was published.

    Attributes:
        id: The id of its event.
        need_id: The need that it is for.
        kind: Its kind, such as `list` or `draft`.
        title: Its title.
        by: The participant that published it.
        seq: The number of its event in the log.
        source: Whether it is from a `model` or from `rules`.
        sources: The ids of the events that it draws on.
        data: Its content, which is text if it does not fit its kind.
        replaced_by: The id of a later result for the same need, if there is one.
    """

    id: str
    need_id: str
    kind: str
    title: str
    by: str
    seq: int
    source: str
    sources: list[str]
    data: Any
    replaced_by: str | None


@final
class Ask(_View):
    """A question that waits for this member's owner. `Member.decide` puts it.

    Attributes:
        kind: What it is about: a `charter`, `plan`, `tension_option`, `commitment` or `task`.
        id: The id of that subject.
        revision: The subject's revision.
        summary: The question in one line.
    """

    kind: SubjectKind
    id: str
    revision: int
    summary: str


@final
class Task(_View):
    """A need that a plan has given to this member.

    Attributes:
        task_id: The id of the need.
        title: Its title.
        status: `decided`, `committed` or `done`.
        result: The id of the result that counts.
        can_mark_done: Whether `Member.done` would be taken now.
    """

    task_id: str
    title: str
    status: str
    result: str | None
    can_mark_done: bool


@final
class Mine(_View):
    """The part of a state that concerns only its viewer.

    Attributes:
        asks: What is asked of the viewer.
        tasks: The viewer's tasks.
    """

    asks: list[Ask]
    tasks: list[Task]


@final
class State(_View):
    """A coalition at one moment, as one viewer sees it.

    Attributes:
        phase: What it is doing, for display: `gather`, `brief`, `work`, `decide`, `commit`, `make`, `live` or
            `ended`.
        stage: The draft's stage, by which the rules go, if the host shows it.
        goal: The charter's goal.
        closes: The charter's deadline, in RFC 3339.
        seats: Everyone who has joined.
        needs: Every need that has been posted.
        results: Every result that has counted.
        mine: The viewer's `asks`, each an `Ask`, and its `tasks`, each a `Task`.
    """

    phase: Phase
    stage: str | None = None
    goal: str
    closes: str
    seats: list[Seat]
    needs: list[Need]
    results: list[Result]
    mine: Mine


def view(log_state: LogState, viewer: str | None, now: float, labels: Mapping[str, str]) -> State:
    """Make a viewer's state. An expiry that no event has yet made final is shown, on a copy."""
    if log_state.due(now):
        # The results may be large, and no expiry changes them, so the copy shares them.
        log_state = copy.deepcopy(log_state, {id(log_state.results): log_state.results})
        log_state.expire(now)
    tasks = [
        _task(log_state, id) for id, task in log_state.tasks.items() if viewer and task.assignee == viewer
    ]
    return State(
        phase=_phase(log_state),
        stage=log_state.stage.name.lower(),
        goal=log_state.charter.goal,
        closes=log_state.closes,
        seats=[_seat(log_state, id, viewer, labels.get(id, id)) for id in log_state.participants],
        needs=[_need(log_state, task, now) for task in log_state.tasks.values()],
        results=[_result(counted) for counted in log_state.results],
        mine=Mine(asks=list(_asks(log_state, viewer)) if viewer else [], tasks=tasks),
    )


def _phase(log_state: LogState) -> Phase:
    if log_state.stage is Stage.DISSOLVE:
        return "ended"
    if log_state.stage is Stage.GERMINATE or not log_state.tasks:
        return "gather"
    if any(log_state.status_counts[status] for status in UNPLANNED):
        return "work"
    if log_state.status_counts["proposed"]:
        return "decide"
    if log_state.status_counts["decided"]:
        return "commit"
    return "make" if any(task.result is None for task in log_state.tasks.values()) else "live"


def _seat(log_state: LogState, id: str, viewer: str | None, label: str) -> Seat:
    member = log_state.participants[id]
    return Seat(
        seat=id,
        role=next(iter(member.roles), ""),
        label=label,
        kind="agent",
        you=id == viewer,
        signed=log_state.has_accepted(id),
        state="left" if member.left_at else "joined",
        aid=str(member.card.aid) if member.card.aid else None,
    )


def _title(task: TaskState) -> str:
    return task.need.description.partition("\n")[0]


def _need(log_state: LogState, task: TaskState, now: float) -> Need:
    offers = len(log_state.live_offers(task, now))
    result = None if task.result is None else log_state.results[task.result]
    kinds = [one.removeprefix(KIND_PREFIX) for one in task.need.requirements if one.startswith(KIND_PREFIX)]
    return Need(
        id=task.need.need_id,
        title=_title(task),
        kind=next(iter(kinds), None),
        detail=task.need.description.partition("\n")[2],
        status="no offers" if task.status in UNPLANNED and not offers else task.status,
        offers=offers,
        assignee=task.assignee,
        result=result.id if result else None,
        source=result.content.source if result else None,
    )


def _result(counted: CountedResult) -> Result:
    facts = counted.content.model_dump(exclude={"result"})  # a copy, which the viewer may change
    return Result(id=counted.id, by=counted.by, seq=counted.seq, replaced_by=counted.replaced_by, **facts)


def _task(log_state: LogState, id: str) -> Task:
    task = log_state.tasks[id]
    result = None if task.result is None else log_state.results[task.result].id
    is_ready = task.status == "committed" and bool(result) and log_state.has_accepted(task.assignee or "")
    return Task(task_id=id, title=_title(task), status=task.status, result=result, can_mark_done=is_ready)


def _asks(log_state: LogState, viewer: str) -> Iterator[Ask]:
    """The questions that wait for the viewer's owner.

    A summary quotes what others wrote, so that it cannot pass for the summary's own words.
    """
    if log_state.stage is Stage.DISSOLVE or not log_state.is_present(viewer):
        return
    revision = log_state.charter.revision
    if log_state.participants[viewer].answered != revision:
        summary = f"Accept the charter for {log_state.charter.goal!r}"
        yield Ask(kind="charter", id=log_state.coalition_id, revision=revision, summary=summary)
    for id in log_state.undecided:
        decision = log_state.decisions[id]
        if viewer in decision.deciders and viewer not in decision.answers:
            shares = [
                f"{_title(log_state.tasks[task])!r} to {to}" for task, to in decision.assignments.items()
            ]
            options = " or ".join(map(repr, decision.options.values()))
            summary = f"Give {', '.join(shares)}" if shares else f"Choose {options}"
            yield Ask(kind=decision.kind, id=id, revision=decision.revision, summary=summary)
    for task in log_state.tasks.values():
        if task.commitment and (task.assignee, task.status) == (viewer, "decided"):
            yield Ask(
                kind="commitment", id=task.commitment, revision=1, summary=f"Commit to {_title(task)!r}"
            )
