"""What is said at the start of a connection (stream 0) and at the start of each stream.

A reader takes all the bytes so far. It returns None until it has enough, and then a value with the number
of bytes that the value took.
"""

from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum

from attrs import field, frozen

from a2al.core.addresses import Address, pack_address, unpack_address
from a2al.core.errors import InvalidAID, Malformed
from a2al.core.identity.aid import AID, AID_BYTES

SERVICE = b"a2s1"
LEGACY = b""  # a stream with no magic, from a dialler that was not told of admission
TOKEN_BYTES_MAX = 256
PAYLOAD_BYTES_MAX = 4096
MESSAGES_MAX = 64
GREETING_BYTES_MAX = 65_536
LISTINGS_SENT_MAX = 32
_ROUTE, _OLD_ROUTE = b"a2r2", b"a2r1"
_ROUTE_BYTES = 4 + AID_BYTES


class Code(IntEnum):
    """Why a stream was reset or stopped. a2ald knows the three from 0x41."""

    DONE = 0x00
    CANCELLED = 0x01
    DENIED = 0x41
    NOT_SERVING = 0x42
    SERVICE_DOWN = 0x43
    UNREAD = 0x80
    OVERLOADED = 0x81
    HANDLER_FAILED = 0x82


class _Type(IntEnum):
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


@frozen
class Greeting:
    """The dialler's half of stream 0. One of the old form ends with its AID and gets no answer."""

    target: AID
    held_seq: int = 0
    stream_credit: bool = False
    old_form: bool = False
    relayed: bool = False

    def encode(self) -> bytes:
        hint = _message(_Type.HINT, bytes(self.target) + self.held_seq.to_bytes(8))
        marks = _message(_Type.STREAM_CREDIT) * self.stream_credit + _message(_Type.RELAYED) * self.relayed
        return _ROUTE + bytes(self.target) + hint + marks


@frozen
class Welcome:
    """The acceptor's half of stream 0. `listings` are encoded records, unverified."""

    seen_as: Address | None = None
    listings: tuple[bytes, ...] = ()
    takes_admission: bool = True
    stream_credit: bool = False
    takes_letters: bool = False
    relayed: bool = False

    def encode(self) -> bytes:
        messages = [_message(_Type.OBSERVED, pack_address(self.seen_as))] if self.seen_as else []
        messages += [_message(_Type.LISTING, listing) for listing in self.listings[:LISTINGS_SENT_MAX]]
        messages += [_message(_Type.TAKES_ADMISSION)] * self.takes_admission
        messages += [_message(_Type.TAKES_ENVELOPES)]
        messages += [_message(_Type.STREAM_CREDIT)] * self.stream_credit
        messages += [_message(_Type.TAKES_LETTERS)] * self.takes_letters
        messages += [_message(_Type.RELAYED)] * self.relayed
        return b"".join(messages)


@frozen
class Admission:
    """What a caller shows before a service stream."""

    token: bytes = field(default=b"", repr=False)

    def encode(self) -> bytes:
        return (
            SERVICE + (_message(_Type.TOKEN, self.token) if self.token else b"") + _message(_Type.KEYS_DONE)
        )


def _message(kind: _Type, payload: bytes = b"") -> bytes:
    return bytes([kind]) + len(payload).to_bytes(2) + payload


ALLOWED = _message(_Type.RESULT, b"\x01")
DENIED = _message(_Type.RESULT, b"\x00denied")


def read_greeting(data: bytes, ended: bool) -> Greeting | None:
    magic = data[:4]
    if len(data) < _ROUTE_BYTES or not (ended or magic != _ROUTE):
        _expect_more(ended)
        return None
    try:
        target = AID(data[4:_ROUTE_BYTES])
    except InvalidAID as error:
        raise Malformed(str(error)) from error
    if magic == _OLD_ROUTE:
        return Greeting(target, old_form=True)
    if magic != _ROUTE:
        raise Malformed("stream 0 does not begin with a route")
    messages = {kind: payload for kind, payload, _ in _messages(data, _ROUTE_BYTES)}
    held_seq = int.from_bytes(messages.get(_Type.HINT, b"")[AID_BYTES : AID_BYTES + 8])
    return Greeting(target, held_seq, _Type.STREAM_CREDIT in messages, relayed=_Type.RELAYED in messages)


def read_welcome(data: bytes) -> Welcome:
    """Read all that the acceptor wrote before its FIN."""
    messages = [(kind, payload) for kind, payload, _ in _messages(data)]
    latest, seen_as = dict(messages), None
    with suppress(KeyError, Malformed):
        seen_as = unpack_address(latest[_Type.OBSERVED])
    listings = tuple(payload for kind, payload in messages if kind == _Type.LISTING)
    abilities = (_Type.TAKES_ADMISSION, _Type.STREAM_CREDIT, _Type.TAKES_LETTERS, _Type.RELAYED)
    return Welcome(seen_as, listings, *(ability in latest for ability in abilities))


def read_magic(data: bytes, ended: bool) -> tuple[bytes, int] | None:
    if len(data) >= 4 and data[:2] == b"a2":
        return data[:4], 4
    return (LEGACY, 0) if ended or not b"a2".startswith(data[:2]) else None


def read_admission(data: bytes, ended: bool) -> tuple[Admission, int] | None:
    """Read what follows the magic."""
    token = b""
    for kind, payload, end in _messages(data):
        if kind == _Type.TOKEN:
            token = payload
        elif kind == _Type.KEYS_DONE:
            return Admission(token), end
    _expect_more(ended)
    return None


def read_result(data: bytes, ended: bool) -> tuple[bool, int] | None:
    """Read whether we were admitted. Only an exact yes is one."""
    for kind, payload, end in _messages(data):
        if kind == _Type.RESULT:
            return payload == b"\x01", end
    _expect_more(ended)
    return None


def _expect_more(ended: bool) -> None:
    if ended:
        raise Malformed("the stream ended too soon")


def _messages(data: bytes, start: int = 0) -> Iterator[tuple[int, bytes, int]]:
    """Each whole control message: its type, its payload and where it ends. Callers skip unknown types."""
    for _ in range(MESSAGES_MAX):
        if len(data) < start + 3:
            return
        if (size := int.from_bytes(data[start + 1 : start + 3])) > PAYLOAD_BYTES_MAX:
            raise Malformed("a control message is too large")
        if len(data) < (end := start + 3 + size):
            return
        yield data[start], data[start + 3 : end], end
        start = end
    if len(data) > start:
        raise Malformed("too many control messages")
