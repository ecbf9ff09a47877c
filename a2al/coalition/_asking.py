"""Putting a question to the owner, with the subject's content as the log has it."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import anyio.to_thread

from a2al.coalition._errors import HostFaulty
from a2al.coalition._owner import Consent, Owner, Question
from a2al.coalition._rules.signing import Json
from a2al.coalition._rules.state import Ask


async def ask(owner: Owner, question: Question) -> Consent | None:
    """A plain function runs in a thread, since it may well be waiting for a person."""
    if inspect.iscoroutinefunction(owner):
        answer: object = owner(question)
    else:
        answer = await anyio.to_thread.run_sync(owner, question, abandon_on_cancel=True)
    if inspect.isawaitable(answer):
        answer = await answer
    if not isinstance(answer, Consent | None):
        raise TypeError(
            f"An owner returns `key.approve(question)`, `key.refuse(question)` or None, not {answer!r:.40}."
        )
    return answer


def latest(events: Mapping[str, Json], type: str) -> Iterator[Json]:
    """The payloads of one type, newest first."""
    found = [event for event in events.values() if event.get("type") == f"coalition.{type}"]
    return (event["payload"] for event in sorted(found, key=lambda event: event["seq"], reverse=True))


def content(events: Mapping[str, Json], subject: Ask, viewer: str) -> Json:
    """Consent names only an id and a revision, so this is what the owner is shown that those stand for."""
    try:
        return copy.deepcopy(_content(events, subject, viewer))
    except (StopIteration, LookupError, TypeError):
        raise HostFaulty(
            f"The host asks about the {subject.kind} {subject.id}, and does not show it."
        ) from None


def _content(events: Mapping[str, Json], subject: Ask, viewer: str) -> Json:
    def find(payloads: Iterator[Json], **wanted: Any) -> Json:
        return next(one for one in payloads if wanted.items() <= one.items())

    needs, id, revision = (
        {need["need_id"]: need for need in latest(events, "need")},
        subject.id,
        subject.revision,
    )
    match subject.kind:
        case "charter":
            return find(latest(events, "charter"), revision=revision)
        case "plan":
            plans = (plan for propose in latest(events, "propose") for plan in propose["plans"])
            plan = find(plans, plan_id=id, revision=revision)
            return {**plan, "needs": [needs[one["task_id"]] for one in plan["assignments"]]}
        case "tension_option":
            tension = find(latest(events, "tension"), tension_id=id, revision=revision)
            options = {one["option_id"] for one in tension["options"]}
            plans = (plan for propose in latest(events, "propose") for plan in propose["plans"])
            named = {plan["plan_id"]: plan for plan in reversed(list(plans)) if plan["plan_id"] in options}
            planned = [one["task_id"] for plan in named.values() for one in plan["assignments"]]
            return {
                **tension,
                "needs": [needs[task] for task in dict.fromkeys([*tension["task_ids"], *planned])],
                "plans": list(named.values()),
            }
        case "commitment":
            commit = find(latest(events, "commit"), commitment_id=id)
            own = {key: event for key, event in events.items() if event["on_behalf_of"] == viewer}
            offers = (one for one in latest(own, "offer") if one["target"]["id"] == commit["task_id"])
            return {**commit, "offer": next(offers, None), "needs": [needs[commit["task_id"]]]}
    return {"needs": [needs[id]]}
