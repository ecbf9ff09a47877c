"""The gateway, at `/aid/AID/path`, forwards plain HTTP to any agent, calling as the node.

What comes back shares our host and port, so a browser is told to give it an origin of its own, and it may not
touch what belongs to ours.
"""

import logging
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from functools import partial
from urllib.parse import unquote

import httpx2
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from a2al import AID, BadResponse, InvalidAID, PeerNotFound
from a2al._host.errors import as_refusals
from a2al._host.host import HostContext
from a2al._host.web import guard, rest
from a2al._runtime import network_admin

_HOP = "connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade"
# A browser sends the cookies of every port of this machine.
_NOT_SENT = re.compile(f"{_HOP}|host|expect|cookie|origin|referer|sec-fetch-.*".encode())
_NOT_RETURNED = re.compile(
    f"{_HOP}|set-cookie2?|clear-site-data|access-control-.*|alt-svc|strict-transport-security|service-worker-.*"
    "|www-authenticate|nel|report-to|reporting-endpoints|refresh|location".encode()
)
_SANDBOX = b"content-security-policy", b"sandbox allow-scripts allow-forms allow-downloads"
_ERRORS: dict[type[BaseException], tuple[int, str]] = {
    InvalidAID: (400, "bad aid address"),
    PeerNotFound: (502, "connect failed"),
}

logger = logging.getLogger("a2al.host")


def routes(host: HostContext) -> list[Route]:
    return [
        Route(path, partial(_forward, host), methods=rest.METHODS)
        for path in ("/aid/{aid}", "/aid/{aid}/{path:path}")
    ]


class _ForwardedResponse(StreamingResponse):
    """A peer's response, streamed on to the caller and closed afterwards."""

    def __init__(self, answer: httpx2.Response, headers: Iterable[tuple[bytes, bytes]]) -> None:
        super().__init__(answer.aiter_raw(), answer.status_code)
        self.raw_headers = list(headers)
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._answer):
            try:
                await super().__call__(scope, receive, send)
            except (httpx2.HTTPError, ClientDisconnect) as error:  # the server then cuts the connection
                logger.info("An answer through the gateway was cut short: %r", error)


async def _forward(host: HostContext, request: Request) -> Response:
    async def respond() -> Response:
        transport = network_admin.calling_as(host.node, None).transport(peer, None)
        answer = await transport.handle_async_request(outgoing)
        if answer.status_code > 599:
            await answer.aclose()
            raise BadResponse(f"{peer} answered with the status {answer.status_code}.", peer)
        if "transfer-encoding" in answer.headers:  # which overrides a length
            answer.headers.pop("content-length", None)
        headers = [
            (name.lower(), value)
            for name, value in answer.headers.raw
            if not _NOT_RETURNED.fullmatch(name.lower())
        ]
        return _ForwardedResponse(answer, [*headers, *_location(answer, outgoing.url, peer), _SANDBOX])

    with as_refusals(_ERRORS):
        peer = AID(request.path_params["aid"])
        has_our_token = guard.has_token(request, host.settings.token)  # which the peer must not see
        target = b"/" + b"".join(request.scope["raw_path"].split(b"/", 3)[3:])  # what follows /aid/AID/
        if query := request.scope["query_string"]:
            target += b"?" + query
        has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        outgoing = httpx2.Request(
            request.method,
            httpx2.URL(f"a2al://{peer}", raw_path=target),
            headers=[
                (name, value)
                for name, value in request.headers.raw
                if not _NOT_SENT.fullmatch(name) and not (name == b"authorization" and has_our_token)
            ],
            content=_body(request) if has_body else None,
        )
        if has_body:  # watching for a disconnection would consume the body
            return await respond()
        return await rest.while_connected(request, respond)


async def _body(request: Request) -> AsyncIterator[bytes]:
    async for piece in request.stream():
        yield piece


def _location(answer: httpx2.Response, asked: httpx2.URL, peer: AID) -> list[tuple[bytes, bytes]]:
    """Return the `location` header, rewritten for the gateway, or no header.

    Only a redirect within the same agent is kept. Any other could send the caller, with its rights, to this
    API.
    """
    try:
        target = asked.join(answer.headers["location"])
    except (KeyError, ValueError, httpx2.InvalidURL):
        return []
    if target.host != asked.host or re.search(r"\\|(^|/)\.\.(/|$)", unquote(target.path)):
        return []
    return [(b"location", b"/aid/%b%b" % (str(peer).encode(), target.raw_path))]
