"""Chat as a2ald speaks it: six kinds of envelope with JSON bodies, to and from letters."""

import base64
import binascii
import json
import re
from itertools import count
from typing import Any, Self, TypeVar

from attrs import field, frozen

from a2al.core.cbor import UINT64_MAX
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256
from a2al.core.messages.letters import INT64_MAX, Kind, Letter, Verdict, letter_id
from a2al.core.nat.signaling import HUBS_HELD, Hub, read_hubs
from a2al.core.objects.refs import Attachment

T = TypeVar("T")

MAGIC = b"a2en"
INNER_BYTES_MAX = 16_384
RESULT_BYTES_MAX = 3 + 256
REQUEST_NOTE_MAX = 80  # code points
TEXT_BYTES_MAX = 16_300  # leaves room for the rest of the JSON
WORK_BITS = 8  # a2ald never offers more, so to ask for more would turn it away
WORK_WINDOW_S = 24 * 3600
_REWORK_S = 6 * 3600
_KINDS = {
    b"chat.msg": Kind.CHAT,
    b"chat.invite": Kind.REQUEST,
    b"chat.accept": Kind.ACCEPT,
    b"chat.refuse": Kind.REFUSE,
    b"chat.ding": Kind.DING,
    b"chat.pull": Kind.PULL,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


@frozen
class Request:
    """The body of a request to be contacts. `token`, `name` and `hubs` are ours, and come of an invite."""

    note: str = ""
    token: bytes = field(default=b"", repr=False)
    name: str = ""
    ts: int = 0
    nonce: bytes = b""
    hubs: tuple[Hub, ...] = ()

    def worked(self, sender: AID, recipient: AID, ts: int) -> bytes:
        """Encoded, with a proof of work for that moment."""
        nonces = (number.to_bytes(8) for number in count())
        nonce = next(nonce for nonce in nonces if work_hash(sender, recipient, ts, nonce)[0] == 0)
        optional = {"note": self.note, "token": self.token.hex(), "name": self.name}
        optional["hubs"] = " ".join(hub.url for hub in self.hubs)
        required = {"ts": ts, "nonce": base64.b64encode(nonce).decode(), "bits": WORK_BITS}
        return _dump(required | {name: value for name, value in optional.items() if value})

    @classmethod
    def read(cls, body: bytes) -> Self:
        fields = _load(body)
        try:
            token = bytes.fromhex(_get(fields, "token", ""))
            nonce = base64.b64decode(_get(fields, "nonce", ""), validate=True)
        except (ValueError, binascii.Error) as error:
            raise Malformed(str(error)) from error
        note, name = (_sound(_get(fields, key, ""))[:REQUEST_NOTE_MAX] for key in ("note", "name"))
        hubs = read_hubs(_get(fields, "hubs", "").split(maxsplit=HUBS_HELD), HUBS_HELD)
        return cls(note, token, name, _integer(fields, "ts", 0, INT64_MAX), nonce, hubs)

    def has_work(self, sender: AID, recipient: AID, wall: float) -> bool:
        recent = abs(wall - self.ts) <= WORK_WINDOW_S
        return recent and work_hash(sender, recipient, self.ts, self.nonce)[0] == 0


def work_hash(sender: AID, recipient: AID, ts: int, nonce: bytes) -> bytes:
    return sha256(b"a2al-pow-v1\0chat.invite\0" + bytes(sender) + bytes(recipient) + ts.to_bytes(8) + nonce)


def text_size(text: bytes) -> int:
    """The bytes that a chat message's text takes in JSON."""
    return len(json.dumps(text.decode(), ensure_ascii=False).encode()) - 2


def write_inner(letter: Letter, sender: AID, recipient: AID, wall: float) -> bytes:
    """A letter of any kind but a note, as an envelope without its magic."""
    body = b"{}"
    if letter.kind is Kind.CHAT:
        file = {"k": "f", **json.loads(letter.attachment)} if letter.attachment else {"k": "t"}
        body = _dump({"seq": letter.seq, "ts": letter.sent_at_ms, **file, "body": letter.body.decode()})
    elif letter.kind is Kind.REQUEST:  # its work goes stale while it waits
        body = Request.read(letter.body).worked(sender, recipient, int(wall // _REWORK_S * _REWORK_S))
    name = _NAMES[letter.kind]
    return bytes([len(name)]) + name + len(body).to_bytes(4) + body


def split_inner(data: bytes, ended: bool) -> tuple[tuple[bytes, bytes], int] | None:
    """Read an envelope's kind and body."""
    start = 5 + int.from_bytes(data[:1])
    end = start + int.from_bytes(data[start - 4 : start])
    if data[:1] == b"\0" or (len(data) >= start and end > INNER_BYTES_MAX):
        raise Malformed("the envelope has no kind or is too large")
    if len(data) >= end:
        return (data[1 : start - 4], data[start:end]), end
    if ended:
        raise Malformed("the envelope is cut short")
    return None


def read_letter(name: bytes, body: bytes, sender: AID, recipient: AID, id: str, wall: float) -> Letter:
    """`id` and `wall` are for the kinds that have no number and no time of their own."""
    if (kind := _KINDS.get(name)) is None:
        raise Malformed("the envelope is of an unknown kind")
    if kind is not Kind.CHAT:
        return Letter(id, kind, 0, int(wall * 1000), body if kind is Kind.REQUEST else b"")
    fields = _load(body)
    seq, ts = _integer(fields, "seq", 1, UINT64_MAX), _integer(fields, "ts", -INT64_MAX, INT64_MAX)
    _, _, author, text = (_get(fields, key, "") for key in ("k", "sig", "author", "body"))
    if author.lower() not in ("", str(sender).lower()):
        raise Malformed("the message names another author")
    file: dict[str, object] = {key: _get(fields, key, "") for key in ("ref", "name", "grant")}
    file["size"] = _integer(fields, "size", -INT64_MAX, INT64_MAX) or None  # a2ald leaves out a 0
    if not re.fullmatch("|[0-9a-fA-F]{64}", str(file["ref"])):
        raise Malformed("the attachment's id is not a hash")
    # A retry keeps its time, so a known number at another time is from a sender that has counted afresh.
    id = letter_id(sender, recipient, seq, ts.to_bytes(8, signed=True) + b"plain")
    attachment = attached.encode() if (attached := Attachment.decode(json.dumps(file))) else None
    return Letter(id, kind, seq, ts or int(wall * 1000), _sound(text).encode(), attachment=attachment)


def write_result(verdict: Verdict) -> bytes:
    if verdict is Verdict.NEEDS_WORK:
        return bytes([verdict, 0, 1, WORK_BITS])
    if verdict > Verdict.LATER:
        verdict = Verdict.TAKEN if verdict.acknowledges else Verdict.DENIED
    return bytes([verdict, 0, 0])


def read_result(data: bytes) -> Verdict:
    if len(data) < 3:
        raise Malformed("the envelope got no result")
    return Verdict(data[0]) if Verdict.TAKEN <= data[0] <= Verdict.LATER else Verdict.DENIED


def _dump(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()


def _load(body: bytes) -> dict[str, object]:
    """An object whose names match without regard to case, as a2ald's do."""
    try:
        value = json.loads(body.decode(errors="replace"))
    except (ValueError, RecursionError) as error:
        raise Malformed("the body is not JSON") from error
    if type(value) is not dict:
        raise Malformed("the body is not a JSON object")
    return {name.lower(): item for name, item in value.items() if item is not None}


def _get(fields: dict[str, object], name: str, default: T) -> T:
    if type(value := fields.get(name, default)) is not type(default):
        raise Malformed(f"`{name}` is of the wrong type")
    assert isinstance(value, type(default))
    return value


def _integer(fields: dict[str, object], name: str, least: int, most: int) -> int:
    if not least <= (value := _get(fields, name, 0)) <= most:
        raise Malformed(f"`{name}` is out of range")
    return value


def _sound(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
