"""Server-sent events: one agent's, every agent's, and the bare fact that something has changed."""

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
from a2al._host.api import events
from a2al._host.errors import Refusal, refusing
from a2al._host.host import Host
from a2al._host.operations import Json, rfc3339
from a2al._runtime import node_admin

KEEPALIVE_S = 15.0
CHANGES_APART_S = 0.2


def routes(host: Host) -> list[Route]:
    streams = {"/agents/{aid}/events": _of_one, "/events": _of_all, "/host/changes": _changes}
    return [Route(path, partial(stream, host)) for path, stream in streams.items()]


async def _of_one(host: Host, request: Request) -> Response:
    with refusing({}):
        me = await host.agent(request.path_params["aid"])
    cursor = request.headers.get("last-event-id") or request.query_params.get("last_event_id") or "0"
    if "after_seq" in request.query_params or not re.fullmatch("[0-9]{1,18}", cursor):
        raise Refusal(400, "bad cursor", "Give an event's number as `last_event_id`, or as Last-Event-ID.")
    after = int(cursor) or node_admin.last_event(me)

    async def look() -> str:
        nonlocal after
        aiter(me.inbox)  # which raises once the agent has been removed
        frames = ""
        while not frames and after != node_admin.last_event(me):
            after = (page := await events.page(me, after))["last_seq"]
            frames = _frame("log.truncated", {"oldest_seq": page["oldest_seq"]}) * page["truncated"]
            frames += "".join(f"id: {one['seq']}\n{_event(one)}" for one in _wanted(request, page))
        return frames

    waiting = (await node_admin.pending(host.node)).get(str(me.aid))
    return _stream(
        host, "retry: 3000\n\n" + (_frame("pending", {str(me.aid): waiting}) if waiting else ""), look
    )


async def _of_all(host: Host, request: Request) -> Response:
    cursors = {me: node_admin.last_event(me) for me in await host.node.agents()}

    async def look() -> str:
        nonlocal cursors
        cursors, frames = {me: cursors.get(me, 0) for me in await host.node.agents()}, ""
        for me in cursors:
            with suppress(NodeClosed):
                while cursors[me] < node_admin.last_event(me):
                    cursors[me] = (page := await events.page(me, cursors[me]))["last_seq"]
                    frames += "".join(_event(one, aid=str(me.aid)) for one in _wanted(request, page))
        return frames

    waiting = await node_admin.pending(host.node)
    return _stream(host, _frame("pending", waiting) if waiting else "", look)


async def _changes(host: Host, request: Request) -> Response:
    seen = -1

    async def look() -> str:
        nonlocal seen
        if seen == node_admin.writes(host.node):
            return ""
        await anyio.sleep(CHANGES_APART_S)
        return _frame("changed", {"writes": (seen := node_admin.writes(host.node))})

    return _stream(host, "", look)


def _stream(host: Host, opening: str, look: Callable[[], Awaitable[str]]) -> Response:
    """`look` gives the frames that are due. It is called until it gives none, and again after each write."""

    async def frames() -> AsyncIterator[str]:
        yield opening
        keepalive_at = anyio.current_time() + KEEPALIVE_S
        with suppress(NodeClosed):
            while not host.stopping.is_set():
                writes = node_admin.writes(host.node)
                if due := await look():
                    yield due
                elif (left_s := keepalive_at - anyio.current_time()) > 0:
                    await host.changed(writes, left_s)
                else:
                    yield ": keepalive\n\n"
                    keepalive_at = anyio.current_time() + KEEPALIVE_S

    headers = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(frames(), headers=headers)


def _wanted(request: Request, page: Json) -> list[Json]:
    types = {name.strip() for name in request.query_params.get("types", "").split(",")} - {""}
    return [event for event in page["events"] if not types or event["type"] in types]


def _event(event: Json, **more: str) -> str:
    return _frame(
        event["type"],
        {**more, "at": rfc3339(event["ts"] / 1000), "data": event["data"], "type": event["type"]},
    )


def _frame(name: str, data: Json) -> str:
    return f"event: {name}\ndata: {json.dumps(data, separators=(',', ':'))}\n\n"
