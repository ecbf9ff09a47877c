"""Tracing through OpenTelemetry's API: whether it is on, making spans, and carrying their context.

It is on once the program has set a tracer provider, which it may do at any time. Until then nothing here
imports OpenTelemetry, and each function returns after one check.

A context leaves the process as W3C Trace Context, whatever propagators the program has set. Those would add
baggage, which is often private, and a peer may be anyone.
"""

import re
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer

T = TypeVar("T")
Attributes = dict[str, str | int]

SCOPE = "a2al"  # the name of our tracer and our meter
CONTEXT_HEADERS = ("traceparent", "tracestate")
CONTEXT_VALUE_MAX = 512  # characters in each of those
CANCELLED = "cancelled"  # the `error.type` of work that its caller gave up, which is no failure
NOT_TRACED: AbstractContextManager[None] = nullcontext()

_STATE_MEMBERS_MAX = 32
_STATE_MEMBER = re.compile(
    r"([a-z][a-z0-9_*/-]{0,255}|[a-z0-9][a-z0-9_*/-]{0,240}@[a-z][a-z0-9_*/-]{0,13})=[ -+\--<>-~]{1,256}"
)


def global_provider(module_name: str, variable: str, getter: str) -> Any:
    """Return a provider that the program has set in this module of the API, or None.

    The API's getter searches the environment whenever none is set, which takes ten times as long as reading
    its private variable. So the getter is used only if that variable has gone.
    """
    module = sys.modules.get(module_name)
    if module is None:
        return None
    try:
        return getattr(module, variable)
    except AttributeError:
        get_provider = getattr(module, getter, None)  # which it lacks while another thread imports it
        return get_provider() if get_provider else None


def tracer() -> "Tracer | None":
    """Return our tracer, or None if tracing is off."""
    provider = global_provider("opentelemetry.trace", "_TRACER_PROVIDER", "get_tracer_provider")
    return None if provider is None else _tracer_of(provider)


@lru_cache(1)
def _tracer_of(provider: Any) -> "Tracer | None":
    from opentelemetry import trace

    if isinstance(provider, trace.NoOpTracerProvider | trace.ProxyTracerProvider):
        return None
    return trace.get_tracer(SCOPE, tracer_provider=provider)


def current_context() -> dict[str, str]:
    """Return the current span's context as headers. There are none if tracing is off or no span is open."""
    if tracer() is None:
        return {}
    from opentelemetry import trace

    return headers_of(trace.get_current_span())


def use_context(headers: Mapping[str, str]) -> AbstractContextManager[None]:
    """Make current, for a block, what `current_context` returned. With no headers, no span is current."""
    if tracer() is None:
        return NOT_TRACED
    return _attached(read_context(headers))


def carried(function: Callable[[], T]) -> Callable[[], T]:
    """Return the function, made to run in the present context on whichever thread calls it."""
    if tracer() is None:
        return function
    from opentelemetry.context import get_current

    return _attached(get_current())(function)


def carried_async(function: Callable[[], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
    """Do as `carried` does, for an async function."""
    if tracer() is None:
        return function
    from opentelemetry.context import get_current

    context = get_current()

    async def run() -> T:
        with _attached(context):
            return await function()

    return run


# The functions from here on are for use only while tracing is on.


def headers_of(span: "Span") -> dict[str, str]:
    """Return the headers that make a peer's span the child of this one."""
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers, trace.set_span_in_context(span))
    return {name: value for name, value in headers.items() if len(value) <= CONTEXT_VALUE_MAX}


def read_context(headers: Mapping[str, str], *, over_current: bool = False) -> "Context":
    """Return the context that headers give, which may be a peer's. What is not valid in them is ignored.

    With `over_current`, the rest is taken from the current context, and so is the span if they name none.
    """
    from opentelemetry.context import Context, get_current
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    # OpenTelemetry would log a warning for each fault, so a peer could fill the log.
    valid = {name: headers[name] for name in CONTEXT_HEADERS if name in headers}
    valid = {name: value for name, value in valid.items() if len(value) <= CONTEXT_VALUE_MAX}
    if "tracestate" in valid and not _is_valid_state(valid["tracestate"]):
        del valid["tracestate"]
    return TraceContextTextMapPropagator().extract(valid, get_current() if over_current else Context())


def start_span(
    name: str,
    kind: Literal["CLIENT", "SERVER", "PRODUCER", "CONSUMER", "INTERNAL"],
    attributes: Attributes,
    parent: "Context | None" = None,
) -> "Span":
    """Start a span, without making it current. By default its parent is the current span."""
    from opentelemetry.trace import SpanKind

    our_tracer = tracer()
    assert our_tracer is not None
    return our_tracer.start_span(name, parent, SpanKind[kind], attributes)


def end_span(span: "Span", error_type: str | None = None) -> None:
    """End a span. It keeps only an error's type, since the message may quote a body or a secret."""
    from opentelemetry.trace import StatusCode

    if error_type:
        span.set_attribute("error.type", error_type)
        if error_type != CANCELLED:
            span.set_status(StatusCode.ERROR)
    span.end()


def inside(span: "Span", parent: "Context | None" = None) -> AbstractContextManager[None]:
    """Make a span current for a block, which does not end it."""
    from opentelemetry import trace

    return _attached(trace.set_span_in_context(span, parent))


@contextmanager
def running(span: "Span") -> Iterator["Span"]:
    """Make a span current for a block, and end it with the block."""
    error_type = None
    try:
        with inside(span):
            yield span
    except BaseException as error:
        error_type = name_error(error)
        raise
    finally:
        end_span(span, error_type)


def name_error(error: BaseException) -> str:
    """Return the `error.type` for an exception. It is the same for a cancellation on either event loop."""
    return type(error).__name__ if isinstance(error, Exception) else CANCELLED


@contextmanager
def _attached(context: "Context") -> Iterator[None]:
    from opentelemetry.context import attach, detach

    token = attach(context)
    try:
        yield
    finally:
        detach(token)


def _is_valid_state(value: str) -> bool:
    members = [member.strip(" ") for member in value.split(",")]
    keys = {member.partition("=")[0] for member in members}
    return len(keys) == len(members) <= _STATE_MEMBERS_MAX and all(map(_STATE_MEMBER.fullmatch, members))
