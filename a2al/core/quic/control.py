"""The control messages: what is said at the start of a connection, on stream 0, and of each other stream.

A stream begins with a magic, which is four bytes that say what it is for. Each `read_*` function takes all
the bytes so far, and returns None until it has enough.
"""

from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from typing import final

from attrs import field, frozen

from a2al.core import arguments
from a2al.core.addresses import Address, pack_address, unpack_address
from a2al.core.errors import InvalidAID, Malformed
from a2al.core.identity.aid import AID, AID_BYTES

SERVICE_MAGIC = b"a2s1"
"""The first four bytes of a stream to an agent's service."""

NO_MAGIC = b""  # a stream with no magic, from a dialler that was not told of admission
TOKEN_BYTES_MAX = 256
PAYLOAD_BYTES_MAX = 4096
MESSAGES_MAX = 64
GREETING_BYTES_MAX = 65_536
LISTINGS_SENT_MAX = 32
_ROUTE = b"a2r2"
_ROUTE_BYTES = 4 + AID_BYTES


@final
class StreamErrorCode(IntEnum):
    """Why a stream was reset or stopped. a2ald knows only `DENIED`, `NOT_SERVING` and `SERVICE_DOWN`.

    Attributes:
        DONE: The reader has all that it wants.
        CANCELLED: The stream was given up.
        DENIED: The caller may not use the service, or no longer may.
        NOT_SERVING: The agent has no service, or has stopped it.
        SERVICE_DOWN: The TCP service behind the agent cannot be reached.
        UNREAD: The stream was left unread while others waited behind it.
        OVERLOADED: The caller has too many streams open.
        HANDLER_FAILED: The service's own code raised an exception.
        ACCESS_WITHDRAWN: In place of `DENIED`, on a two-way connection, for a stream that had been admitted.
        STOPPED_SERVING: In place of `NOT_SERVING`, likewise.
        RESTARTING: On a two-way connection: the stream was not acted on, and its caller should try again.
    """

    DONE = 0x00
    CANCELLED = 0x01
    DENIED = 0x41
    NOT_SERVING = 0x42
    SERVICE_DOWN = 0x43
    UNREAD = 0x80
    OVERLOADED = 0x81
    HANDLER_FAILED = 0x82
    ACCESS_WITHDRAWN = 0x83
    STOPPED_SERVING = 0x84
    RESTARTING = 0x85


class _Type(IntEnum):
    """The first byte of a control message. Two bytes of length and the payload follow it."""

    OBSERVED = 0x01
    HINT = 0x02
    LISTING = 0x03
    TOKEN = 0x04
    RESULT = 0x05
    TAKES_ADMISSION = 0x06
    KEYS_DONE = 0x07
    TAKES_ENVELOPES = 0x08
    STREAM_CREDIT = 0x80  # ours from here on; a2ald skips them
    TAKES_LETTERS = 0x81
    RELAYED = 0x82
    TAKES_ALL_LETTERS = 0x83


@final
@frozen
class Greeting:
    """What the dialler says on stream 0, to begin a connection.

    Attributes:
        target: The AID that it wants.
        held_seq: The sequence number of the newest listing of that AID that it has.
        stream_credit: Whether it offers flow control for each stream.
        relayed: Whether it reaches us through its relay.
    """

    target: AID
    held_seq: int = 0
    stream_credit: bool = False
    relayed: bool = False

    def _encode(self) -> bytes:
        messages = [_message(_Type.HINT, bytes(self.target) + self.held_seq.to_bytes(8))]
        if self.stream_credit:
            messages.append(_message(_Type.STREAM_CREDIT))
        if self.relayed:
            messages.append(_message(_Type.RELAYED))
        return _ROUTE + bytes(self.target) + b"".join(messages)


@final
@frozen
class Welcome:
    """What the acceptor says on stream 0, in answer to a `Greeting`.

    Attributes:
        seen_as: The address at which it sees the dialler.
        listings: Its agent's listings, as encoded records. They have not been verified.
        takes_admission: Whether it expects an `AdmissionRequest` on a service stream.
        stream_credit: Whether it agrees to flow control for each stream.
        takes_letters: Whether its agent takes this library's own format of messages.
        relayed: Whether it reaches the dialler through its relay.
        takes_all_letters: Whether its agent also takes the kinds of letter that release 0.1.0 does not.
    """

    seen_as: Address | None = None
    listings: tuple[bytes, ...] = ()
    takes_admission: bool = True
    stream_credit: bool = False
    takes_letters: bool = False
    relayed: bool = False
    takes_all_letters: bool = False

    def _encode(self) -> bytes:
        messages = []
        if self.seen_as:
            messages.append(_message(_Type.OBSERVED, pack_address(self.seen_as)))
        messages += [_message(_Type.LISTING, listing) for listing in self.listings[:LISTINGS_SENT_MAX]]
        if self.takes_admission:
            messages.append(_message(_Type.TAKES_ADMISSION))
        messages.append(_message(_Type.TAKES_ENVELOPES))
        if self.stream_credit:
            messages.append(_message(_Type.STREAM_CREDIT))
        if self.takes_letters:
            messages.append(_message(_Type.TAKES_LETTERS))
        if self.takes_all_letters:
            messages.append(_message(_Type.TAKES_ALL_LETTERS))
        if self.relayed:
            messages.append(_message(_Type.RELAYED))
        return b"".join(messages)


@final
@frozen
class AdmissionRequest:
    """What a caller sends first on a stream to a service, to ask to be let in.

    Attributes:
        token: The access token, in UTF-8 and of at most 256 bytes. It is empty for none.
    """

    token: bytes = field(default=b"", repr=False)

    def encode(self) -> bytes:
        """Return the bytes that begin the stream: `SERVICE_MAGIC`, and then the request.

        Raises:
            ValueError: The token is too long.
        """
        if len(arguments.as_bytes(self.token, "token")) > TOKEN_BYTES_MAX:
            raise ValueError(f"`token` has at most {TOKEN_BYTES_MAX} bytes, not {len(self.token)}.")
        token = _message(_Type.TOKEN, self.token) if self.token else b""
        return SERVICE_MAGIC + token + _message(_Type.KEYS_DONE)


def _message(kind: _Type, payload: bytes = b"") -> bytes:
    return bytes([kind]) + len(payload).to_bytes(2) + payload


NO_TOKEN = _message(_Type.KEYS_DONE)  # all of an `AdmissionRequest` that has none, after the magic

ADMISSION_ALLOWED = _message(_Type.RESULT, b"\x01")
"""The answer that lets a caller in. The service's own bytes follow it."""

ADMISSION_DENIED = _message(_Type.RESULT, b"\x00denied")
"""The answer that keeps a caller out. Close the stream after it."""


def read_greeting(data: bytes, ended: bool) -> Greeting | None:
    """Read the dialler's half of stream 0, which ends with the stream."""
    magic = data[:4]
    if len(data) < _ROUTE_BYTES or (magic == _ROUTE and not ended):
        _expect_more(ended)
        return None
    try:
        target = AID(data[4:_ROUTE_BYTES])
    except InvalidAID as error:
        raise Malformed(str(error)) from error
    if magic != _ROUTE:
        raise Malformed("stream 0 does not begin with a route")
    messages = {kind: payload for kind, payload, _ in _messages(data, _ROUTE_BYTES)}
    held_seq = int.from_bytes(messages.get(_Type.HINT, b"")[AID_BYTES : AID_BYTES + 8])
    return Greeting(target, held_seq, _Type.STREAM_CREDIT in messages, relayed=_Type.RELAYED in messages)


def read_welcome(data: bytes) -> Welcome:
    """Read all that the acceptor wrote before its FIN."""
    messages = [(kind, payload) for kind, payload, _ in _messages(data)]
    latest = dict(messages)
    seen_as = None
    with suppress(KeyError, Malformed):
        seen_as = unpack_address(latest[_Type.OBSERVED])
    return Welcome(
        seen_as=seen_as,
        listings=tuple(payload for kind, payload in messages if kind == _Type.LISTING),
        takes_admission=_Type.TAKES_ADMISSION in latest,
        stream_credit=_Type.STREAM_CREDIT in latest,
        takes_letters=_Type.TAKES_LETTERS in latest,
        relayed=_Type.RELAYED in latest,
        takes_all_letters=_Type.TAKES_ALL_LETTERS in latest,
    )


def read_magic(data: bytes, ended: bool) -> tuple[bytes, int] | None:
    """Read the magic of a stream that a peer has opened, which says what the stream is for.

    Args:
        data: All the bytes of the stream so far.
        ended: Whether no more will come.

    Returns:
        The magic and the number of bytes that it took, or None if more are needed. The magic is empty if the
        stream has none, as when a dialler calls a service without asking for admission.
    """
    if len(data) >= 4 and data[:2] == b"a2":
        return data[:4], 4
    if ended or not b"a2".startswith(data[:2]):
        return NO_MAGIC, 0
    return None


def read_admission_request(data: bytes, ended: bool) -> tuple[AdmissionRequest, int] | None:
    """Read a caller's request to be let in.

    Args:
        data: All the bytes so far that follow the stream's magic.
        ended: Whether no more will come.

    Returns:
        The request and the number of bytes that it took, or None if more are needed.

    Raises:
        Malformed: The request is too large, or the stream ended before it did.
    """
    token = b""
    for kind, payload, end in _messages(data):
        if kind == _Type.TOKEN:
            token = payload
        elif kind == _Type.KEYS_DONE:
            return AdmissionRequest(token), end
    _expect_more(ended)
    return None


def read_admission_result(data: bytes, ended: bool) -> tuple[bool, int] | None:
    """Read the answer to an `AdmissionRequest`.

    An agent with no service gives none, and resets the stream: look at `Stream.read_fault`.

    Args:
        data: All the bytes of the stream so far.
        ended: Whether no more will come.

    Returns:
        Whether we were let in and the number of bytes that the answer took, or None if more are needed.
        Anything but an exact yes is a no.

    Raises:
        Malformed: The answer is too large, or the stream ended before it did.
    """
    for kind, payload, end in _messages(data):
        if kind == _Type.RESULT:
            return payload == b"\x01", end
    _expect_more(ended)
    return None


def _expect_more(ended: bool) -> None:
    if ended:
        raise Malformed("the stream ended too soon")


def _messages(data: bytes, start: int = 0) -> Iterator[tuple[int, bytes, int]]:
    """Yield the type, the payload and the end of each whole message. Callers skip unknown types."""
    for _ in range(MESSAGES_MAX):
        if len(data) < start + 3:
            return
        size = int.from_bytes(data[start + 1 : start + 3])
        if size > PAYLOAD_BYTES_MAX:
            raise Malformed("a control message is too large")
        end = start + 3 + size
        if len(data) < end:
            return
        yield data[start], data[start + 3 : end], end
        start = end
    if len(data) > start:
        raise Malformed("too many control messages")
