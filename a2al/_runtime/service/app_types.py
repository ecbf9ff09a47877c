"""The two interfaces that a web app may have, ASGI and WSGI, and telling which one it has."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeGuard

AsgiApp = Callable[[Any, Any, Any], Awaitable[None]]
WsgiApp = Callable[[Any, Any], Iterable[bytes]]

_signature = inspect.signature
if sys.version_info >= (3, 14):
    import annotationlib

    # An app's annotations may name what is imported only for a type checker.
    _signature = partial(inspect.signature, annotation_format=annotationlib.Format.FORWARDREF)


def is_wsgi(app: AsgiApp | WsgiApp) -> TypeGuard[WsgiApp]:
    """Whether it is a plain callable that takes two arguments. An ASGI app needs three."""
    try:
        _signature(app).bind("environ", "start_response")
    except (TypeError, ValueError):
        return False
    return not any(map(inspect.iscoroutinefunction, (app, type(app).__call__)))
