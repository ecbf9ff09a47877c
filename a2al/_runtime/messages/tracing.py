"""The spans of notes and chat messages, whose context travels in a message's headers.

Here `headers` are as a letter has them: JSON, or None.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from attrs import evolve

from a2al._base import telemetry
from a2al._runtime.messages.transactions import LetterDraft
from a2al.core.identity.aid import AID
from a2al.core.messages import headers as message_headers
from a2al.core.messages.letters import LetterKind

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from a2al._runtime.messages.inbox import Message


class SendSpan:
    """The span of one message that is being put in the outbox. `draft` has that span's context."""

    def __init__(self, span: "Span", draft: LetterDraft) -> None:
        self._span = span
        headers = message_headers.with_trace(draft.headers, telemetry.headers_of(span))
        self.draft = evolve(draft, headers=headers)

    def set_id(self, id: str) -> None:
        self._span.set_attribute("messaging.message.id", id)


def sending(agent: AID, peer: AID, draft: LetterDraft) -> AbstractContextManager[SendSpan | None]:
    """Run a block in a producer's span. It gives None if tracing is off."""
    return _sending(agent, peer, draft) if telemetry.tracer() else telemetry.NOT_TRACED


def asking(peer: AID | str) -> AbstractContextManager[object]:
    """Run a block in a span that lasts from a question to its answer."""
    if telemetry.tracer() is None:
        return telemetry.NOT_TRACED
    return telemetry.running(
        telemetry.start_span("ask note", "INTERNAL", _describe("ask", "note", AID(peer)))
    )


def replying(headers: str | None) -> AbstractContextManager[None]:
    """Continue a message's trace in a block that answers it, unless the program has a span open."""
    if headers is None or telemetry.tracer() is None or telemetry.current_context():
        return telemetry.NOT_TRACED
    return telemetry.use_context(message_headers.decode(headers))


def record_taken(message: "Message", agent: AID) -> None:
    """Mark, in the sender's trace, the moment when a consumer took the message."""
    if telemetry.tracer():
        span = _start_consumer_span("receive", message)
        span.set_attribute("a2al.agent", str(agent))
        telemetry.end_span(span)


@contextmanager
def processing(message: "Message") -> Iterator[None]:
    """Run a block in a consumer's span."""
    if telemetry.tracer() is None:
        yield
    else:
        with telemetry.running(_start_consumer_span("process", message)):
            yield


@contextmanager
def _sending(agent: AID, peer: AID, draft: LetterDraft) -> Iterator[SendSpan]:
    channel = "note" if draft.kind is LetterKind.NOTE else "chat"
    attributes = _describe("send", channel, peer)
    attributes |= {"messaging.operation.type": "send", "a2al.agent": str(agent)}
    if draft.reply_to:
        attributes["a2al.reply_to"] = draft.reply_to
    with telemetry.running(telemetry.start_span(f"send {channel}", "PRODUCER", attributes)) as span:
        yield SendSpan(span, draft)


def _start_consumer_span(operation: str, message: "Message") -> "Span":
    """Start a child of the sender's span or, if the sender made none, of the current one."""
    attributes = _describe(operation, message.channel, message.sender)
    attributes |= {
        "messaging.operation.type": operation,
        "messaging.message.id": message.id,
        "a2al.attempts": message.attempts,
    }
    parent = telemetry.read_context(message_headers.decode(message._headers), over_current=True)
    return telemetry.start_span(f"{operation} {message.channel}", "CONSUMER", attributes, parent)


def _describe(operation: str, channel: str, peer: AID) -> telemetry.Attributes:
    return {
        "messaging.system": "a2al",
        "messaging.operation.name": operation,
        "messaging.destination.name": channel,
        "a2al.peer": str(peer),
    }
