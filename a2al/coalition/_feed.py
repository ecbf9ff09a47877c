"""A member's view as AG-UI events: a snapshot, and then patches that keep it equal to the state."""

import json
from collections.abc import Callable, Iterator

import anyio
from starlette.types import Receive, Scope, Send

from a2al._base.concurrency import open_tasks
from a2al.coalition._clerk import Clerk
from a2al.coalition._rules.messages import summary
from a2al.coalition._rules.signing import Json
from a2al.coalition._rules.state import State

COMMENT_S = 15
LASTS_S = 600
_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]


class Feed:
    """An ASGI response. It ends early if its viewer leaves the coalition."""

    def __init__(self, clerk: Clerk, viewer: str, look: Callable[[], State]) -> None:
        self._clerk = clerk
        self._viewer = viewer
        self._look = look
        self._shown = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def say(text: str) -> None:
            await send({"type": "http.response.body", "body": f"{text}\n\n".encode(), "more_body": True})

        async def tell(type: str, **fields: object) -> None:
            await say(f"data: {json.dumps({'type': type, **fields})}")

        async def watch_for_the_end() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            streaming.cancel()

        run = {"threadId": self._clerk.chain.board.coalition_id, "runId": self._clerk.new_id()}
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        async with open_tasks() as tasks:
            with anyio.move_on_after(LASTS_S + 60) as streaming:  # for a reader that has stalled
                tasks.start(watch_for_the_end)
                await tell("RUN_STARTED", **run)
                ends_at, room = anyio.current_time() + LASTS_S, self._look().model_dump()
                await tell("STATE_SNAPSHOT", snapshot={"events": self._new_events(), "room": room})
                while anyio.current_time() < ends_at and not self._has_seen_itself_leave():
                    if self._shown == len(self._clerk.chain.records):
                        with anyio.move_on_after(COMMENT_S):
                            await self._clerk.changed.wait()
                    delta = [_op("add", f"/events/{id}", event) for id, event in self._new_events().items()]
                    before, room = room, self._look().model_dump()
                    delta += _changes(before, room)
                    await (tell("STATE_DELTA", delta=delta) if delta else say(": still here"))
                await tell("RUN_FINISHED", **run)
                await send({"type": "http.response.body"})

    def _has_seen_itself_leave(self) -> bool:
        return self._shown == self._clerk.chain.board.people[self._viewer].left_at

    def _new_events(self) -> Json:
        chain = self._clerk.chain
        records = chain.records[self._shown : chain.board.people[self._viewer].left_at]
        self._shown += len(records)
        return {record["envelope"]["event_id"]: summary(record["envelope"]) for record in records}


def _changes(before: Json, after: Json) -> Iterator[Json]:
    """The lists of a `room` never shrink."""
    for name, value in after.items():
        if isinstance(value, list):
            for place, item in enumerate(value):
                if place >= len(before[name]) or item != before[name][place]:
                    yield _op(
                        "replace" if place < len(before[name]) else "add", f"/room/{name}/{place}", item
                    )
        elif value != before[name]:
            yield _op("replace", f"/room/{name}", value)


def _op(op: str, path: str, value: object) -> Json:
    return {"op": op, "path": path, "value": value}
