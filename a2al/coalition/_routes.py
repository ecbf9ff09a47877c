"""A host's routes: its card, the door, A2A's `SendMessage`, the feed, and the signed log."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
from a2al._app_support import canonical_json as documents
from a2al._base.concurrency import open_tasks
from a2al.coalition import _a2a as a2a
from a2al.coalition import _storage as storage
from a2al.coalition._clerk import Clerk
from a2al.coalition._door import Door, Knock
from a2al.coalition._errors import Refused
from a2al.coalition._feed import Feed
from a2al.coalition._readers import Readers
from a2al.coalition._rules import cards
from a2al.coalition._rules.board import allow
from a2al.coalition._rules.messages import ENVELOPE_BYTES_MAX, EXTENSION, RULES, RULES_HEADER
from a2al.coalition._rules.shapes import Id, Url
from a2al.coalition._rules.signing import Json
from a2al.coalition._rules.state import State
from a2al.coalition._seats import LABEL_CHARACTERS_MAX, Seat
from a2al.core.addresses import as_ip, origin
from a2al.core.bounded import RateLimiter

Knocking = TypeVar("Knocking", bound="_Knocking")

PAGE_MAX = 256, 2**20  # records, and characters
WAIT_S_MAX = 60
READERS_MAX = 8  # for one seat
READS_PER_S = 20
_STATUS = {"unauthorized": 401, "forbidden": 403, "door_shut": 404, "full": 409, "rate_limited": 429}
_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}

logger = logging.getLogger("a2al.coalition")


class _Knocking(pydantic.BaseModel):
    card_url: Url
    card: dict[str, Any]
    display_name: str | None = pydantic.Field(None, max_length=LABEL_CHARACTERS_MAX)
    role: Id | None = None


class _WithCode(_Knocking):
    code: str


class _WithInvitation(_Knocking):
    invitation: str


class Routes:
    """`url` is where people reach it on an ordinary port, if a proxy hides that."""

    def __init__(
        self,
        clerk: Clerk,
        door: Door,
        readers: Readers,
        card: Callable[[str], Json],
        mirror: str,
        url: str | None,
    ) -> None:
        self._clerk, self._door, self._card, self._mirror, self._url = clerk, door, card, mirror, url
        self._readers = readers
        self._open_reads = Counter[int]()
        self._reads = RateLimiter(per_s=READS_PER_S, burst=200)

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
        if _caller(request):
            return JSONResponse(self._card(f"a2al://{self._clerk.chain.host.aid}{root}"))
        return JSONResponse(self._card(self._url or f"{request.url.scheme}://{request.url.netloc}{root}"))

    async def _preview(self, request: Request) -> Response:
        self._door.count_try(_source(request))
        return JSONResponse(self._door.preview(request.path_params["code"]), headers=_PRIVATE)

    async def _join(self, request: Request) -> Response:
        asked, knock = await self._knock(request, _WithCode)
        return self._welcome(*await self._door.admit(asked.code, knock))

    async def _redeem(self, request: Request) -> Response:
        asked, knock = await self._knock(request, _WithInvitation)
        return self._welcome(*await self._door.redeem(asked.invitation, knock))

    async def _knock(self, request: Request, model: type[Knocking]) -> tuple[Knocking, Knock]:
        self._check_origin(request)
        self._door.count_try(_source(request))
        try:
            asked = model.model_validate(documents.read(await request.body()))
        except pydantic.ValidationError as error:
            raise Refused(f"The body is wrong: {documents.complaint(error)}.", "bad_request") from None
        except documents.BadDocument as error:
            raise Refused(f"The body is not plain JSON: {error}.", "bad_request") from None
        allow(
            (asked.display_name or "").isprintable(), "A name has only printable characters.", "bad_request"
        )
        return asked, Knock(asked.card_url, asked.card, asked.display_name, asked.role, _caller(request))

    def _check_origin(self, request: Request) -> None:
        """No other site's page may knock. The draft has a host on this machine demand the header."""
        own, is_local = "/".join((self._url or str(request.url)).split("/")[:3]), False
        if _caller(request):
            own = f"a2al://{self._clerk.chain.host.aid}"
        elif not self._url:
            ip = as_ip(request.url.hostname or "")
            is_local = ip_address(ip).is_loopback if ip else request.url.hostname == "localhost"
        given = request.headers.get("origin", "" if is_local else own)
        allow(given.lower() == own.lower(), f"The header `Origin` must be {own}.", "forbidden")

    def _welcome(self, seat: Seat, token: str) -> Response:
        chain = self._clerk.chain
        place = {"coalition_id": chain.board.coalition_id, "participant": seat.participant, "role": seat.role}
        answer = {**place, "token": token, "host_key": chain.host.key.jwk, "goal": chain.board.charter.goal}
        return JSONResponse({**answer, "roles": list(self._door.sizes)}, headers=_PRIVATE)

    async def _send_message(self, request: Request) -> Response:
        seat, call = (
            self._seat(request),
            a2a.read_call(await request.body(), request.headers.get("a2a-version")),
        )
        if call.envelope is None:
            return JSONResponse(call.failure, headers=_PRIVATE)
        is_active = EXTENSION in map(
            str.strip, ",".join(request.headers.getlist("a2a-extensions")).split(",")
        )
        try:
            allow(is_active, f"The header `A2A-Extensions` must have {EXTENSION}.", "extension_not_activated")
            seq = await self._clerk.submit(seat, call.envelope)
            parts = [self._clerk.chain.records[seq - 1]["envelope"], self._clerk.receipt(seq)]
        except Refused as refusal:
            parts = [self._clerk.error(seat, call.envelope, refusal)]
            if (call.envelope.get("type"), refusal.code) == ("coalition.leave", "unknown_participant"):
                await self._door.release(seat)
        return JSONResponse(
            a2a.answer(call, parts), headers=_PRIVATE | ({"a2a-extensions": EXTENSION} if is_active else {})
        )

    async def _feed(self, request: Request) -> Callable[[Scope, Receive, Send], Any]:
        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with self._reading(seat):
                await Feed(self._clerk, seat.participant, look)(scope, receive, send)

        def look() -> State:
            return self._clerk.chain.state(seat.participant, self._clerk.time.now(), self._door.labels())

        seat = self._seat(request)
        allow(self._clerk.chain.board.is_present(seat.participant), "The feed is for members.", "forbidden")
        await self._pace(seat)
        await self._readers.note_rules(
            seat, RULES
        )  # a reader of the feed checks nothing, so nothing stops it
        return respond

    async def _log(self, request: Request) -> Response:
        """Not in the draft. One that has left may read as far as its own `leave` or `remove`."""
        seat, chain = self._seat(request), self._clerk.chain
        allow(seat.participant in chain.board.people, "The log is for members.", "forbidden")
        after, wait_s = (_whole(request, name) for name in ("after", "wait"))
        await self._pace(seat)
        await self._readers.note_rules(seat, RULES if _rules_known(request) >= RULES else 1)
        with self._readers.reading(seat, after):
            if after == len(chain.records):
                with self._reading(seat):
                    await self._wait(request, min(wait_s, WAIT_S_MAX))
            end = self._readers.last_for(seat, after)
        records, size = [], 0
        for record in chain.records[after : min(end, after + PAGE_MAX[0])]:
            records.append(record)
            if (size := size + len(storage.dump(record))) > PAGE_MAX[1]:
                break
        receipt = self._clerk.receipt(min(after + len(records), end))
        page = {"records": records, "receipt": receipt, "end": end, "labels": self._door.labels()}
        return JSONResponse({**page, "mirror": self._mirror}, headers=_PRIVATE)

    async def _wait(self, request: Request, wait_s: int) -> None:
        """For an event, or until the client goes, since a server that is stopping waits for this."""

        async def watch_for_the_end() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            client.cancel()

        async with open_tasks() as tasks:
            with anyio.CancelScope() as client, anyio.move_on_after(wait_s):
                tasks.start(watch_for_the_end)
                await self._clerk.changed.wait()
        if client.cancel_called:
            raise ClientDisconnect

    def _seat(self, request: Request) -> Seat:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (seat := self._door.seat_of(token.strip())):
            raise Refused(
                "This needs a seat's token. A seat that has not joined lapses in five minutes.",
                "unauthorized",
            )
        return seat

    async def _pace(self, seat: Seat) -> None:
        """A member that reads too often is slowed, and not refused: its pages only grow longer."""
        while not self._reads.spend(seat.number, anyio.current_time()):
            with self._reading(seat):
                await anyio.sleep(1 / READS_PER_S)

    @contextmanager
    def _reading(self, seat: Seat) -> Iterator[None]:
        allow(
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
        headers = _PRIVATE | ({"www-authenticate": "Bearer"} if error.code == "unauthorized" else {})
        return JSONResponse(
            {"error": error.code, "message": str(error)}, _STATUS.get(error.code, 400), headers
        )
    if not isinstance(error, ClientDisconnect):
        logger.error("A request could not be served: %s", error)
    return Response(status_code=503)


def _caller(request: Request) -> a2al.AID | None:
    with suppress(LookupError):
        return a2al.caller(request)
    return None


def _source(request: Request) -> str:
    ip = as_ip(request.client.host) if request.client else None
    return str(_caller(request) or (ip and origin((ip, 0))))


def _rules_known(request: Request) -> int:
    text = request.headers.get(RULES_HEADER, "1")
    allow(_is_whole(text), f"The header `{RULES_HEADER}` is a whole number.", "bad_request")
    return int(text)


def _is_whole(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def _whole(request: Request, name: str) -> int:
    text = request.query_params.get(name, "0")
    allow(_is_whole(text), f"`{name}` is a whole number.", "bad_request")
    return int(text)
