"""Who made a request: how a request's scope records it, and `caller`, by which an app reads it."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from a2al.core.identity.aid import AID

_NO_CALLER = "This request did not come over A2AL, so it has no verified caller."


def caller_scope(peer: AID, agent: AID) -> dict[str, Any]:
    """Give the entries of an ASGI scope which say that `peer` has called `agent`."""
    return {"client": (str(peer), 0), "extensions": {"a2al": {"caller": peer, "agent": agent}}}


def caller(request_or_scope: object) -> AID:
    """Return the AID that made a request, as its certificate proved. No header can change it.

    It is also a FastAPI dependency, `Depends(a2al.caller)`, for HTTP and WebSocket routes.

    Args:
        request_or_scope: An ASGI scope, or anything with a `.scope`, such as Starlette's requests; or a WSGI
            environ, or anything with an `.environ`, such as Flask's requests.

    Raises:
        LookupError: The request did not come over A2AL. If it is a request of Starlette or FastAPI, and the
            app does not catch the error, its client gets 403.
    """
    scope = getattr(request_or_scope, "scope", getattr(request_or_scope, "environ", request_or_scope))
    if not isinstance(scope, Mapping):
        raise TypeError(f"`caller` takes an ASGI scope or a request, not {type(request_or_scope).__name__}.")
    extensions = scope.get("asgi.scope", scope).get("extensions") or {}
    aid = extensions.get("a2al", {}).get("caller")
    if isinstance(aid, AID):
        return aid
    connection_type = _starlette_connection_type()
    if connection_type and isinstance(request_or_scope, connection_type):
        from a2al._runtime.service.starlette_errors import refusal

        raise refusal(scope["type"], _NO_CALLER)
    raise LookupError(_NO_CALLER)


def _starlette_connection_type() -> type | None:
    """The base class of Starlette's requests and WebSockets, if the program has imported Starlette."""
    return getattr(sys.modules.get("starlette.requests"), "HTTPConnection", None)


# FastAPI passes the request to a parameter that has Starlette's class as its annotation. It evaluates one
# that is text when a route is defined, so the class is looked up only then, and we need not import it.
caller.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        inspect.Parameter(
            "request_or_scope",
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            annotation="_starlette_connection_type() or object",
        )
    ],
    return_annotation=AID,
)
