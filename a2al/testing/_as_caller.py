"""`as_caller`, which lets an ordinary test client call an app that asks who is calling."""

from collections.abc import Iterable
from typing import Any, cast, overload

from a2al._base import arguments
from a2al._runtime.service.app_types import AsgiApp, WsgiApp, is_wsgi
from a2al._runtime.service.caller import caller_scope
from a2al.core.identity.aid import AID, native_aid

_CALLED_AGENT = native_aid(bytes(32))  # no agent serves the app, so this AID stands for one


@overload
def as_caller(app: AsgiApp, aid: AID | str) -> AsgiApp: ...
@overload
def as_caller(app: WsgiApp, aid: AID | str) -> WsgiApp: ...
def as_caller(app: AsgiApp | WsgiApp, aid: AID | str) -> AsgiApp | WsgiApp:
    """Wrap an app so that each request seems to come from this AID, for a client such as `TestClient`.

    No node takes part, so no access rule is checked. Never serve the result outside a test.

    Args:
        app: An ASGI or a WSGI app. It is not changed.
        aid: What `a2al.caller` is to give for its requests and WebSockets.

    Returns:
        An app with the same interface.

    Raises:
        InvalidAID: `aid` is not an AID.
    """
    if is_wsgi(app):
        return _wsgi_as_caller(app, AID(aid))
    arguments.function(app, "app", "scope", "receive", "send")
    return _asgi_as_caller(cast(AsgiApp, app), AID(aid))


def _asgi_as_caller(app: AsgiApp, aid: AID) -> AsgiApp:
    async def wrapper(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] in ("http", "websocket"):
            added = caller_scope(aid, _CALLED_AGENT)
            extensions = {**(scope.get("extensions") or {}), **added["extensions"]}
            scope = {**scope, **added, "extensions": extensions}
        await app(scope, receive, send)

    return wrapper


def _wsgi_as_caller(app: WsgiApp, aid: AID) -> WsgiApp:
    def wrapper(environ: Any, start_response: Any) -> Iterable[bytes]:
        added = {"REMOTE_ADDR": str(aid), "asgi.scope": caller_scope(aid, _CALLED_AGENT)}
        return app({**environ, **added}, start_response)

    return wrapper
