"""What one viewer sees: the draft's `room`."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Literal, final

from pydantic import BaseModel, ConfigDict

from a2al.coalition._rules import board as boards
from a2al.coalition._rules.board import UNPLANNED, Board, Stage
from a2al.coalition._rules.messages import SubjectKind

KIND_PREFIX = "result:"  # of the requirement that names a need's kind, for which the draft has no field

Phase = Literal["gather", "brief", "work", "decide", "commit", "make", "live", "ended"]


class _View(BaseModel):
    model_config = ConfigDict(frozen=True)


@final
class Seat(_View):
    """A participant. `signed` is whether it has accepted the current charter. `label` is its own claim.

    `state` is `joined`, or `left` once it has left or been removed.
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
    """A need, which is also the task of the same id. `offers` is a count, and `result` a result's id."""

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
    """A result that counted. `data` is text if it does not have its kind's shape."""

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
    """Something that waits for this member's owner."""

    kind: SubjectKind
    id: str
    revision: int
    summary: str


@final
class Task(_View):
    """A need that a plan has given to this member."""

    task_id: str
    title: str
    status: str
    result: str | None
    can_mark_done: bool


class Mine(_View):
    asks: list[Ask]
    tasks: list[Task]


@final
class State(_View):
    """A coalition at one moment, as one viewer sees it. `mine` has its `asks` and its `tasks`."""

    phase: Phase
    stage: str | None = None
    goal: str
    closes: str
    seats: list[Seat]
    needs: list[Need]
    results: list[Result]
    mine: Mine


def view(board: Board, viewer: str | None, now: float, labels: Mapping[str, str]) -> State:
    """An expiry that no event has yet made final is shown, on a copy."""
    if board.due(now):
        board = copy.deepcopy(board, {id(board.results): board.results})
        board.expire(now)
    tasks = [_task(board, id) for id, task in board.tasks.items() if viewer and task.assignee == viewer]
    return State(
        phase=_phase(board),
        stage=board.stage.name.lower(),
        goal=board.charter.goal,
        closes=board.closes,
        seats=[_seat(board, id, viewer, labels.get(id, id)) for id in board.people],
        needs=[_need(board, task, now) for task in board.tasks.values()],
        results=[*map(_result, board.results)],
        mine=Mine(asks=list(_asks(board, viewer)) if viewer else [], tasks=tasks),
    )


def _phase(board: Board) -> Phase:
    if board.stage is Stage.DISSOLVE:
        return "ended"
    if board.stage is Stage.GERMINATE or not board.tasks:
        return "gather"
    if any(board.tally[status] for status in UNPLANNED):
        return "work"
    if board.tally["proposed"] or board.tally["decided"]:
        return "decide" if board.tally["proposed"] else "commit"
    return "make" if any(task.result is None for task in board.tasks.values()) else "live"


def _seat(board: Board, id: str, viewer: str | None, label: str) -> Seat:
    person = board.people[id]
    return Seat(
        seat=id,
        role=next(iter(person.roles), ""),
        label=label,
        kind="agent",
        you=id == viewer,
        signed=board.has_accepted(id),
        state="left" if person.left_at else "joined",
        aid=person.card.aid and str(person.card.aid),
    )


def _title(task: boards.Task) -> str:
    return task.need.description.partition("\n")[0]


def _need(board: Board, task: boards.Task, now: float) -> Need:
    offers, result = (
        len(board.live_offers(task, now)),
        None if task.result is None else board.results[task.result],
    )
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


def _result(counted: boards.Counted) -> Result:
    facts = counted.content.model_dump(exclude={"result"})  # a copy, which the viewer may change
    return Result(id=counted.id, by=counted.by, seq=counted.seq, replaced_by=counted.replaced_by, **facts)


def _task(board: Board, id: str) -> Task:
    task = board.tasks[id]
    result = None if task.result is None else board.results[task.result].id
    is_ready = task.status == "committed" and bool(result) and board.has_accepted(task.assignee or "")
    return Task(task_id=id, title=_title(task), status=task.status, result=result, can_mark_done=is_ready)


def _asks(board: Board, viewer: str) -> Iterator[Ask]:
    """A summary quotes what others wrote, so that it cannot pass for the summary's own words."""
    if board.stage is Stage.DISSOLVE or not board.is_present(viewer):
        return
    if board.people[viewer].answered != (revision := board.charter.revision):
        summary = f"Accept the charter for {board.charter.goal!r}"
        yield Ask(kind="charter", id=board.coalition_id, revision=revision, summary=summary)
    for id in board.undecided:
        if viewer in (decision := board.decisions[id]).deciders and viewer not in decision.answers:
            shares = [f"{_title(board.tasks[task])!r} to {to}" for task, to in decision.assignments.items()]
            options = " or ".join(map(repr, decision.options.values()))
            summary = f"Give {', '.join(shares)}" if shares else f"Choose {options}"
            yield Ask(kind=decision.kind, id=id, revision=decision.revision, summary=summary)
    for task in board.tasks.values():
        if task.commitment and (task.assignee, task.status) == (viewer, "decided"):
            yield Ask(
                kind="commitment", id=task.commitment, revision=1, summary=f"Commit to {_title(task)!r}"
            )
