"""The errors of `caller` for Starlette's requests: `LookupError`s that Starlette answers with a refusal."""

from starlette.exceptions import HTTPException, WebSocketException
from starlette.status import HTTP_403_FORBIDDEN, WS_1008_POLICY_VIOLATION


class NoCaller(LookupError, HTTPException):
    """An HTTP request did not come over A2AL."""

    def __init__(self, message: str) -> None:
        HTTPException.__init__(self, HTTP_403_FORBIDDEN, message)

    def __str__(self) -> str:
        return self.detail


class NoWebSocketCaller(LookupError, WebSocketException):
    """A WebSocket did not come over A2AL. Its handshake gets 403, or it is closed if that is over."""

    def __init__(self, message: str) -> None:
        WebSocketException.__init__(self, WS_1008_POLICY_VIOLATION, message)

    def __str__(self) -> str:
        return self.reason


def refusal(scope_type: str, message: str) -> LookupError:
    """Make the error for a scope of this type."""
    return NoWebSocketCaller(message) if scope_type == "websocket" else NoCaller(message)
