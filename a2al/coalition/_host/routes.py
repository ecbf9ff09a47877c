"""A host's HTTP routes: its card, admission, A2A's `SendMessage`, the feed, and the signed log."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from typing import Any, TypeVar

import anyio
import pydantic
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

import a2al
from a2al._app_support import canonical_json
from a2al._app_support.http_serving import (
    PRIVATE_HEADERS,
    bearer_token,
    caller_aid,
    cancel_on_disconnect,
    client_origin,
    is_whole_number,
)
from a2al._base.concurrency import open_tasks
from a2al.coalition import _storage as storage
from a2al.coalition import _wire as wire
from a2al.coalition._errors import Refused
from a2al.coalition._host.admission import JoinRequest, SeatAdmission
from a2al.coalition._host.readers import LogReaders
from a2al.coalition._host.sequencer import Sequencer
from a2al.coalition._rules import cards
from a2al.coalition._rules.messages import ENVELOPE_BYTES_MAX, EXTENSION, RULES, RULES_HEADER, summary
from a2al.coalition._rules.state import require
from a2al.coalition._rules.values import Id, Json, Url
from a2al.coalition._rules.view import State
from a2al.coalition._storage import AssignedSeat
from a2al.coalition._wire import LABEL_CHARACTERS_MAX
from a2al.core.addresses import as_ip
from a2al.core.bounded import RateLimiter

JoinBody = TypeVar("JoinBody", bound="_JoinBody")

PAGE_RECORDS_MAX = 256
PAGE_CHARACTERS_MAX = 2**20
WAIT_S_MAX = 60
READERS_MAX = 8  # for one seat
READS_PER_S = 20
_STATUS = {"unauthorized": 401, "forbidden": 403, "door_shut": 404, "full": 409, "rate_limited": 429}

KEEP_ALIVE_S = 15
FEED_LIFETIME_S = 600
_FEED_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]


logger = logging.getLogger("a2al.coalition")


class _JoinBody(pydantic.BaseModel):
    """What the body of every request for a seat has."""

    card_url: Url
    card: dict[str, Any]
    display_name: str | None = pydantic.Field(None, max_length=LABEL_CHARACTERS_MAX)
    role: Id | None = None


class _WithCode(_JoinBody):
    """The body of `POST /v1/door/join`."""

    code: str


class _WithInvitation(_JoinBody):
    """The body of `POST /invitations/redeem`."""

    invitation: str


class HostRoutes:
    """The handlers of a host's routes, and the limits on how fast members read.

    `url` is where people reach the host on an ordinary port, if a proxy hides that.
    """

    def __init__(
        self,
        sequencer: Sequencer,
        admission: SeatAdmission,
        readers: LogReaders,
        card: Callable[[str], Json],
        mirror: str,
        url: str | None,
    ) -> None:
        self._sequencer = sequencer
        self._admission = admission
        self._card = card
        self._mirror = mirror
        self._url = url
        self._readers = readers
        self._open_reads = Counter[int]()
        self._read_limiter = RateLimiter(per_s=READS_PER_S, burst=200)

    def app(self) -> Starlette:
        routes = [
            Route(cards.PATH, self._show_card),
            Route("/v1/door/join", self._join, methods=["POST"]),
            Route("/v1/door/{code}", self._preview),
            Route("/invitations/redeem", self._redeem, methods=["POST"]),
            Route("/a2a", self._send_message, methods=["POST"]),
            Route("/v1/feed", self._feed),
            Route("/v1/log", self._log),
        ]
        handlers = dict.fromkeys([Refused, ClientDisconnect, a2al.NodeClosed, a2al.StorageFailed], _explain)
        return Starlette(routes=routes, exception_handlers=handlers, max_body_size=4 * ENVELOPE_BYTES_MAX)

    async def _show_card(self, request: Request) -> Response:
        root = request.scope.get("root_path", "")
        if caller_aid(request):
            return JSONResponse(self._card(f"a2al://{self._sequencer.chain.host.aid}{root}"))
        return JSONResponse(self._card(self._url or f"{request.url.scheme}://{request.url.netloc}{root}"))

    async def _preview(self, request: Request) -> Response:
        self._admission.count_try(_source(request))
        return JSONResponse(self._admission.preview(request.path_params["code"]), headers=PRIVATE_HEADERS)

    async def _join(self, request: Request) -> Response:
        asked, join_request = await self._read_join_request(request, _WithCode)
        seat, token = await self._admission.admit(asked.code, join_request)
        return self._welcome(seat, token)

    async def _redeem(self, request: Request) -> Response:
        asked, join_request = await self._read_join_request(request, _WithInvitation)
        seat, token = await self._admission.redeem(asked.invitation, join_request)
        return self._welcome(seat, token)

    async def _read_join_request(
        self, request: Request, model: type[JoinBody]
    ) -> tuple[JoinBody, JoinRequest]:
        self._check_origin(request)
        self._admission.count_try(_source(request))
        try:
            asked = model.model_validate(canonical_json.read(await request.body()))
        except pydantic.ValidationError as error:
            raise Refused(
                f"The body is wrong: {canonical_json.describe_errors(error)}.", "bad_request"
            ) from None
        except canonical_json.BadDocument as error:
            raise Refused(f"The body is not plain JSON: {error}.", "bad_request") from None
        require(
            (asked.display_name or "").isprintable(), "A name has only printable characters.", "bad_request"
        )
        return asked, JoinRequest(
            asked.card_url, asked.card, asked.display_name, asked.role, caller_aid(request)
        )

    def _check_origin(self, request: Request) -> None:
        """Refuse a request that another site's page has made.

        The draft has a host on this machine demand the header.
        """
        own = "/".join((self._url or str(request.url)).split("/")[:3])
        is_local = False
        if caller_aid(request):
            own = f"a2al://{self._sequencer.chain.host.aid}"
        elif not self._url:
            ip = as_ip(request.url.hostname or "")
            is_local = ip_address(ip).is_loopback if ip else request.url.hostname == "localhost"
        given = request.headers.get("origin", "" if is_local else own)
        require(given.lower() == own.lower(), f"The header `Origin` must be {own}.", "forbidden")

    def _welcome(self, seat: AssignedSeat, token: str) -> Response:
        chain = self._sequencer.chain
        answer = {
            "coalition_id": chain.log_state.coalition_id,
            "participant": seat.participant,
            "role": seat.role,
            "token": token,
            "host_key": chain.host.key.jwk,
            "goal": chain.log_state.charter.goal,
            "roles": list(self._admission.sizes),
        }
        return JSONResponse(answer, headers=PRIVATE_HEADERS)

    async def _send_message(self, request: Request) -> Response:
        seat = self._seat(request)
        call = wire.read_call(await request.body(), request.headers.get("a2a-version"))
        if call.envelope is None:
            return JSONResponse(call.failure, headers=PRIVATE_HEADERS)
        extensions = ",".join(request.headers.getlist("a2a-extensions")).split(",")
        is_active = EXTENSION in [one.strip() for one in extensions]
        try:
            require(
                is_active, f"The header `A2A-Extensions` must have {EXTENSION}.", "extension_not_activated"
            )
            seq = await self._sequencer.submit(seat, call.envelope)
            parts = [self._sequencer.chain.records[seq - 1]["envelope"], self._sequencer.receipt(seq)]
        except Refused as refusal:
            parts = [self._sequencer.error(seat, call.envelope, refusal)]
            # A `leave` before the `join` is how a member gives back a seat that it will not take.
            if (call.envelope.get("type"), refusal.code) == ("coalition.leave", "unknown_participant"):
                await self._admission.release(seat)
        headers = dict(PRIVATE_HEADERS)
        if is_active:
            headers["a2a-extensions"] = EXTENSION
        return JSONResponse(wire.write_answer(call, parts), headers=headers)

    async def _feed(self, request: Request) -> Callable[[Scope, Receive, Send], Any]:
        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with self._reading(seat):
                await FeedResponse(self._sequencer, seat.participant, snapshot)(scope, receive, send)

        def snapshot() -> State:
            return self._sequencer.chain.state(
                seat.participant, self._sequencer.time.now(), self._admission.labels()
            )

        seat = self._seat(request)
        require(
            self._sequencer.chain.log_state.is_present(seat.participant),
            "The feed is for members.",
            "forbidden",
        )
        await self._throttle(seat)
        # A reader of the feed checks nothing, so no extension stops it.
        await self._readers.save_rules(seat, RULES)
        return respond

    async def _log(self, request: Request) -> Response:
        """Serve a page of the signed log, with a receipt for it. The draft has no such route.

        One that has left may read as far as its own `leave` or `remove`.
        """
        seat = self._seat(request)
        chain = self._sequencer.chain
        require(seat.participant in chain.log_state.participants, "The log is for members.", "forbidden")
        after = _whole(request, "after")
        wait_s = _whole(request, "wait")
        await self._throttle(seat)
        await self._readers.save_rules(seat, RULES if _rules_known(request) >= RULES else 1)
        with self._readers.reading(seat, after):
            if after == len(chain.records):
                with self._reading(seat):
                    await self._wait(request, min(wait_s, WAIT_S_MAX))
            end = self._readers.last_for(seat, after)
        records = []
        size = 0
        for record in chain.records[after : min(end, after + PAGE_RECORDS_MAX)]:
            records.append(record)
            size += len(storage.dump(record))
            if size > PAGE_CHARACTERS_MAX:
                break
        receipt = self._sequencer.receipt(min(after + len(records), end))
        page = {"records": records, "receipt": receipt, "end": end, "labels": self._admission.labels()}
        return JSONResponse({**page, "mirror": self._mirror}, headers=PRIVATE_HEADERS)

    async def _wait(self, request: Request, wait_s: int) -> None:
        """Wait for an event, or until the client goes, since a server that is stopping waits for this."""

        async with open_tasks() as tasks:
            with anyio.CancelScope() as client, anyio.move_on_after(wait_s):
                tasks.start(cancel_on_disconnect, request.receive, client)
                await self._sequencer.changed.wait()
        if client.cancel_called:
            raise ClientDisconnect

    def _seat(self, request: Request) -> AssignedSeat:
        """The seat whose token the request has."""
        token = bearer_token(request)
        seat = None if token is None else self._admission.seat_of(token)
        if not seat:
            raise Refused(
                "This needs a seat's token. A seat that has not joined lapses in five minutes.",
                "unauthorized",
            )
        return seat

    async def _throttle(self, seat: AssignedSeat) -> None:
        """Slow a member that reads too often. It is not refused, since its pages only grow longer."""
        while not self._read_limiter.try_acquire(seat.number, anyio.current_time()):
            with self._reading(seat):
                await anyio.sleep(1 / READS_PER_S)

    @contextmanager
    def _reading(self, seat: AssignedSeat) -> Iterator[None]:
        """Count the block as one of the seat's open reads, or raise `Refused` if it has too many."""
        require(
            self._open_reads[seat.number] < READERS_MAX,
            "This member has too many reads open.",
            "rate_limited",
        )
        self._open_reads[seat.number] += 1
        try:
            yield
        finally:
            self._open_reads[seat.number] -= 1


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, Refused):
        headers = dict(PRIVATE_HEADERS)
        if error.code == "unauthorized":
            headers["www-authenticate"] = "Bearer"
        return JSONResponse(
            {"error": error.code, "message": str(error)}, _STATUS.get(error.code, 400), headers
        )
    if not isinstance(error, ClientDisconnect):
        logger.error("A request could not be served: %s", error)
    return Response(status_code=503)


def _source(request: Request) -> str:
    """What a request's tries at a code are counted under."""
    return str(caller_aid(request) or client_origin(request))


def _rules_known(request: Request) -> int:
    """The version of the rules that the member says it knows."""
    text = request.headers.get(RULES_HEADER, "1")
    require(is_whole_number(text), f"The header `{RULES_HEADER}` is a whole number.", "bad_request")
    return int(text)


def _whole(request: Request, name: str) -> int:
    text = request.query_params.get(name, "0")
    require(is_whole_number(text), f"`{name}` is a whole number.", "bad_request")
    return int(text)


class FeedResponse:
    """An ASGI response that streams a member's view as AG-UI events.

    It sends a snapshot, and then patches that keep it equal to the state. It ends early if its viewer leaves
    the coalition.
    """

    def __init__(self, sequencer: Sequencer, viewer: str, snapshot: Callable[[], State]) -> None:
        self._sequencer = sequencer
        self._viewer = viewer
        self._snapshot = snapshot
        self._shown = 0  # how many events have been sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_text(text: str) -> None:
            await send({"type": "http.response.body", "body": f"{text}\n\n".encode(), "more_body": True})

        async def send_event(type: str, **fields: object) -> None:
            await send_text(f"data: {json.dumps({'type': type, **fields})}")

        run = {"threadId": self._sequencer.chain.log_state.coalition_id, "runId": self._sequencer.new_id()}
        await send({"type": "http.response.start", "status": 200, "headers": _FEED_HEADERS})
        async with open_tasks() as tasks:
            with anyio.move_on_after(FEED_LIFETIME_S + 60) as streaming:  # for a reader that has stalled
                tasks.start(cancel_on_disconnect, receive, streaming)
                await send_event("RUN_STARTED", **run)
                ends_at = anyio.current_time() + FEED_LIFETIME_S
                view = self._snapshot().model_dump()
                await send_event("STATE_SNAPSHOT", snapshot={"events": self._new_events(), "room": view})
                while anyio.current_time() < ends_at and not self._has_seen_itself_leave():
                    if self._shown == len(self._sequencer.chain.records):
                        with anyio.move_on_after(KEEP_ALIVE_S):
                            await self._sequencer.changed.wait()
                    delta = [_op("add", f"/events/{id}", event) for id, event in self._new_events().items()]
                    before = view
                    view = self._snapshot().model_dump()
                    delta += _changes(before, view)
                    if delta:
                        await send_event("STATE_DELTA", delta=delta)
                    else:
                        await send_text(": still here")
                await send_event("RUN_FINISHED", **run)
                await send({"type": "http.response.body"})

    def _has_seen_itself_leave(self) -> bool:
        return self._shown == self._sequencer.chain.log_state.participants[self._viewer].left_at

    def _new_events(self) -> Json:
        chain = self._sequencer.chain
        records = chain.records[self._shown : chain.log_state.participants[self._viewer].left_at]
        self._shown += len(records)
        return {record["envelope"]["event_id"]: summary(record["envelope"]) for record in records}


def _changes(before: Json, after: Json) -> Iterator[Json]:
    """Yield the JSON Patch from one state to a later one. A state's lists never shrink."""
    for name, value in after.items():
        if isinstance(value, list):
            for index, item in enumerate(value):
                if index >= len(before[name]):
                    yield _op("add", f"/room/{name}/{index}", item)
                elif item != before[name][index]:
                    yield _op("replace", f"/room/{name}/{index}", item)
        elif value != before[name]:
            yield _op("replace", f"/room/{name}", value)


def _op(op: str, path: str, value: object) -> Json:
    return {"op": op, "path": path, "value": value}
