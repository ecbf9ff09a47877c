"""These routes stream server-sent events: one agent's, every agent's, or only that something has changed."""

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from a2al import NodeClosed
from a2al._host.api import messages
from a2al._host.api.operations import Json, rfc3339
from a2al._host.errors import Refusal, as_refusals
from a2al._host.host import HostContext
from a2al._runtime import node_admin

KEEPALIVE_S = 15.0
CHANGE_INTERVAL_S = 0.2


def routes(host: HostContext) -> list[Route]:
    streams = {"/agents/{aid}/events": _agent_events, "/events": _all_events, "/host/changes": _changes}
    return [Route(path, partial(stream, host)) for path, stream in streams.items()]


async def _agent_events(host: HostContext, request: Request) -> Response:
    with as_refusals({}):
        me = await host.agent(request.path_params["aid"])
    cursor = request.headers.get("last-event-id") or request.query_params.get("last_event_id") or "0"
    if "after_seq" in request.query_params or not re.fullmatch("[0-9]{1,18}", cursor):
        raise Refusal(400, "bad cursor", "Give an event's number as `last_event_id`, or as Last-Event-ID.")
    after = int(cursor) or node_admin.last_event(me)

    async def due_frames() -> str:
        nonlocal after
        aiter(me.inbox)  # which raises once the agent has been removed
        frames = ""
        while not frames and after != node_admin.last_event(me):
            page = await messages.event_page(me, after)
            after = page["last_seq"]
            if page["truncated"]:
                frames += _frame("log.truncated", {"oldest_seq": page["oldest_seq"]})
            frames += "".join(f"id: {one['seq']}\n{_event(one)}" for one in _wanted(request, page))
        return frames

    opening = "retry: 3000\n\n"
    pending = await node_admin.pending(host.node)
    if waiting := pending.get(str(me.aid)):
        opening += _frame("pending", {str(me.aid): waiting})
    return _stream(host, opening, due_frames)


async def _all_events(host: HostContext, request: Request) -> Response:
    cursors = {me: node_admin.last_event(me) for me in await host.node.agents()}

    async def due_frames() -> str:
        nonlocal cursors
        cursors = {me: cursors.get(me, 0) for me in await host.node.agents()}  # agents come and go
        frames = ""
        for me in cursors:
            with suppress(NodeClosed):
                while cursors[me] < node_admin.last_event(me):
                    page = await messages.event_page(me, cursors[me])
                    cursors[me] = page["last_seq"]
                    frames += "".join(_event(one, aid=str(me.aid)) for one in _wanted(request, page))
        return frames

    waiting = await node_admin.pending(host.node)
    return _stream(host, _frame("pending", waiting) if waiting else "", due_frames)


async def _changes(host: HostContext, request: Request) -> Response:
    """Stream the node's count of writes. A burst of writes gives one frame."""
    seen = -1

    async def due_frames() -> str:
        nonlocal seen
        if seen == node_admin.writes(host.node):
            return ""
        await anyio.sleep(CHANGE_INTERVAL_S)
        seen = node_admin.writes(host.node)
        return _frame("changed", {"writes": seen})

    return _stream(host, "", due_frames)


def _stream(host: HostContext, opening: str, due_frames: Callable[[], Awaitable[str]]) -> Response:
    """Return an event stream. `due_frames` is called until it gives none, and again after each write."""

    async def frames() -> AsyncIterator[str]:
        yield opening
        keepalive_at = anyio.current_time() + KEEPALIVE_S
        with suppress(NodeClosed):
            while not host.stopping.is_set():
                writes = node_admin.writes(host.node)
                if due := await due_frames():
                    yield due
                    continue
                left_s = keepalive_at - anyio.current_time()
                if left_s > 0:
                    await host.wait_for_write(writes, left_s)
                else:
                    yield ": keepalive\n\n"
                    keepalive_at = anyio.current_time() + KEEPALIVE_S

    headers = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(frames(), headers=headers)


def _wanted(request: Request, page: Json) -> list[Json]:
    """Return the events of a page that the request's `types` asks for."""
    types = {name.strip() for name in request.query_params.get("types", "").split(",")} - {""}
    return [event for event in page["events"] if not types or event["type"] in types]


def _event(event: Json, **more: str) -> str:
    return _frame(
        event["type"],
        {**more, "at": rfc3339(event["ts"] / 1000), "data": event["data"], "type": event["type"]},
    )


def _frame(name: str, data: Json) -> str:
    return f"event: {name}\ndata: {json.dumps(data, separators=(',', ':'))}\n\n"
