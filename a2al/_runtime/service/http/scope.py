"""The ASGI scope of a request, and the verified caller in it."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import h11

from a2al._net.stream import AsyncStream
from a2al.core.identity.aid import AID


def caller(request_or_scope: object, /) -> AID:
    """The AID that made a request, as its certificate proved. No header can change it.

    Takes a scope, or anything with a `.scope`, such as Starlette's requests; or a WSGI environ, or anything
    with an `.environ`, such as Flask's. Raises `LookupError` if the request did not come over A2AL.
    """
    scope = getattr(request_or_scope, "scope", getattr(request_or_scope, "environ", request_or_scope))
    if not isinstance(scope, Mapping):
        raise TypeError(f"`caller` takes an ASGI scope or a request, not {type(request_or_scope).__name__}.")
    extensions = scope.get("asgi.scope", scope).get("extensions") or {}
    if not isinstance(aid := extensions.get("a2al", {}).get("caller"), AID):
        raise LookupError("This request did not come over A2AL, so it has no verified caller.")
    return aid


def make_scope(request: h11.Request, channel: AsyncStream, state: Mapping[str, Any]) -> dict[str, Any]:
    path, _, query = request.target.partition(b"?")
    if not path.startswith((b"/", b"*")):  # the absolute form, which a client of a tunnel may use
        path = b"/" + path.partition(b"://")[2].partition(b"/")[2]
    return {
        "type": "http",
        # Under 2.4 frameworks stop watching for a disconnect, and an idle event stream would never end.
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": request.http_version.decode(),
        "method": request.method.decode(),
        "scheme": "http",
        "path": unquote(path.decode("latin-1")),
        "raw_path": path,
        "query_string": query,
        "root_path": "",
        "headers": list(request.headers),
        "client": (str(channel.peer), 0),
        "server": None,
        "state": dict(state),
        "extensions": {"a2al": {"caller": channel.peer, "agent": channel.connection.local}},
    }
