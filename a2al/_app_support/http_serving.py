"""Reading requests and marking responses, as the routes of both applications do."""

from contextlib import suppress

import anyio
from starlette.requests import Request
from starlette.types import Receive

import a2al
from a2al.core.addresses import as_ip, origin

# For a response that is meant for one client: no cache keeps it, and no browser guesses its type.
PRIVATE_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def caller_aid(request: Request) -> a2al.AID | None:
    """The verified AID of the caller, or None if the request came to an ordinary port."""
    with suppress(LookupError):
        return a2al.caller(request)
    return None


def client_origin(request: Request) -> str | None:
    """The client's IP address as rate limits count it, or None if it has none."""
    ip = as_ip(request.client.host) if request.client else None
    return origin((ip, 0)) if ip else None


def bearer_token(request: Request) -> str | None:
    """The token in `Authorization: Bearer <token>`, or None if there is no such header."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def is_whole_number(text: str) -> bool:
    """Whether a header or a query parameter is a whole number of at most nine digits."""
    return text.isascii() and text.isdigit() and len(text) < 10


async def cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    """Cancel the scope when the client disconnects. Whatever is left of the request's body is dropped."""
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
