"""Envelopes, which are a2ald's format for chat messages and contact actions, to and from letters.

An envelope is the name of its kind and a JSON body, each after its length. That much is its inner part. On a
stream it follows `MAGIC`, and is answered with a result. In the DHT it is the body of a note.
"""

import base64
import binascii
import json
import re
from itertools import count
from typing import Any, NamedTuple, Self, TypeVar

from attrs import field, frozen

from a2al.core.cbor import UINT64_MAX
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256
from a2al.core.json_depth import parse_json
from a2al.core.messages.letters import INT64_MAX, Letter, LetterKind, LetterVerdict, letter_id
from a2al.core.nat.signaling import HUBS_HELD, Hub, read_hubs
from a2al.core.objects.refs import Attachment

T = TypeVar("T")

MAGIC = b"a2en"
INNER_BYTES_MAX = 16_384
RESULT_BYTES_MAX = 3 + 256
REQUEST_NOTE_MAX = 80  # code points
ESCAPE_BYTES_MAX = 6  # that JSON makes of one byte of text, as in `\u0000`
TEXT_BYTES_MAX = 16_300  # leaves space for the rest of the JSON
WORK_BITS = 8  # a2ald never offers more, so to ask for more would turn it away
WORK_WINDOW_S = 24 * 3600  # how far a proof of work's date may be from the time of sending
_WORK_RENEWAL_S = 6 * 3600
_KINDS = {
    b"chat.msg": LetterKind.CHAT,
    b"chat.invite": LetterKind.REQUEST,
    b"chat.accept": LetterKind.ACCEPT,
    b"chat.refuse": LetterKind.REFUSE,
    b"chat.ding": LetterKind.DING,
    b"chat.pull": LetterKind.PULL,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


class RawEnvelope(NamedTuple):
    """The inner part of an envelope, split into the name of its kind and its body."""

    name: bytes
    body: bytes


@frozen
class ContactRequest:
    """The body of a request to become contacts, which carries a small proof of work in `ts` and `nonce`.

    `token`, `name` and `hubs` are our extensions. They are sent when the request redeems an invite.
    """

    note: str = ""
    token: bytes = field(default=b"", repr=False)
    name: str = ""
    ts: int = 0
    nonce: bytes = b""
    hubs: tuple[Hub, ...] = ()

    def encode_with_work(self, sender: AID, recipient: AID, ts: int) -> bytes:
        """Encode the request, with a new proof of work that is dated `ts`."""
        nonces = (number.to_bytes(8) for number in count())
        nonce = next(nonce for nonce in nonces if _is_work(sender, recipient, ts, nonce))
        required = {"ts": ts, "nonce": base64.b64encode(nonce).decode(), "bits": WORK_BITS}
        optional = {
            "note": self.note,
            "token": self.token.hex(),
            "name": self.name,
            "hubs": " ".join(hub.url for hub in self.hubs),
        }
        return _dump(required | {name: value for name, value in optional.items() if value})

    @classmethod
    def read(cls, body: bytes) -> Self:
        fields = _load(body)
        try:
            token = bytes.fromhex(_get(fields, "token", ""))
            nonce = base64.b64decode(_get(fields, "nonce", ""), validate=True)
        except (ValueError, binascii.Error) as error:
            raise Malformed(str(error)) from error
        note = _encodable(_get(fields, "note", ""))[:REQUEST_NOTE_MAX]
        name = _encodable(_get(fields, "name", ""))[:REQUEST_NOTE_MAX]
        hubs = read_hubs(_get(fields, "hubs", "").split(maxsplit=HUBS_HELD), HUBS_HELD)
        return cls(note, token, name, _integer(fields, "ts", 0, INT64_MAX), nonce, hubs)

    def has_work(self, sender: AID, recipient: AID, wall: float) -> bool:
        """Whether its proof of work is right, and is dated near enough to `wall`."""
        is_recent = abs(wall - self.ts) <= WORK_WINDOW_S
        return is_recent and _is_work(sender, recipient, self.ts, self.nonce)


def work_hash(sender: AID, recipient: AID, ts: int, nonce: bytes) -> bytes:
    """The hash that a proof of work must make begin with `WORK_BITS` zero bits."""
    return sha256(b"a2al-pow-v1\0chat.invite\0" + bytes(sender) + bytes(recipient) + ts.to_bytes(8) + nonce)


def text_size(text: bytes) -> int:
    """The bytes that a chat message's text takes in JSON, without its quotes."""
    return len(json.dumps(text.decode(), ensure_ascii=False).encode()) - 2


def write_inner(letter: Letter, sender: AID, recipient: AID, wall: float) -> bytes:
    """Encode a letter of any kind but a note as an envelope, without the magic."""
    body = b"{}"
    if letter.kind is LetterKind.CHAT:
        file = {"k": "f", **json.loads(letter.attachment)} if letter.attachment else {"k": "t"}
        body = _dump({"seq": letter.seq, "ts": letter.sent_at_ms, **file, "body": letter.body.decode()})
    elif letter.kind is LetterKind.REQUEST:
        # A proof of work goes stale while its letter waits, so it is made again. Its date is rounded, so
        # that the retries within one period are the same bytes.
        ts = int(wall // _WORK_RENEWAL_S * _WORK_RENEWAL_S)
        body = ContactRequest.read(letter.body).encode_with_work(sender, recipient, ts)
    name = _NAMES[letter.kind]
    return bytes([len(name)]) + name + len(body).to_bytes(4) + body


def split_inner(data: bytes, ended: bool) -> tuple[RawEnvelope, int] | None:
    """Parse an envelope's inner part. Return it and its length, or None if more bytes are needed."""
    name_end = 1 + int.from_bytes(data[:1])
    body_start = name_end + 4
    end = body_start + int.from_bytes(data[name_end:body_start])
    if data[:1] == b"\0" or (len(data) >= body_start and end > INNER_BYTES_MAX):
        raise Malformed("the envelope has no kind or is too large")
    if len(data) >= end:
        return RawEnvelope(data[1:name_end], data[body_start:end]), end
    if ended:
        raise Malformed("the envelope is cut short")
    return None


def read_letter(name: bytes, body: bytes, sender: AID, recipient: AID, id: str, wall: float) -> Letter:
    """Turn an envelope into a letter. `id` and `wall` are for the kinds that have no number and no time."""
    kind = _KINDS.get(name)
    if kind is None:
        raise Malformed("the envelope is of an unknown kind")
    if kind is LetterKind.CHAT:
        return _read_chat(body, sender, recipient, wall)
    return Letter(id, kind, 0, int(wall * 1000), body if kind is LetterKind.REQUEST else b"")


def write_result(verdict: LetterVerdict) -> bytes:
    """Encode the answer to an envelope, as the nearest of the verdicts that a2ald knows."""
    if verdict is LetterVerdict.NEEDS_WORK:
        return bytes([verdict, 0, 1, WORK_BITS])
    if verdict > LetterVerdict.LATER:
        verdict = LetterVerdict.TAKEN if verdict.acknowledges else LetterVerdict.DENIED
    return bytes([verdict, 0, 0])


def read_result(data: bytes) -> LetterVerdict:
    """Decode a2ald's answer to an envelope. An unknown code counts as a denial."""
    if len(data) < 3:
        raise Malformed("the envelope got no result")
    if LetterVerdict.TAKEN <= data[0] <= LetterVerdict.LATER:
        return LetterVerdict(data[0])
    return LetterVerdict.DENIED


def _read_chat(body: bytes, sender: AID, recipient: AID, wall: float) -> Letter:
    fields = _load(body)
    seq = _integer(fields, "seq", 1, UINT64_MAX)
    ts = _integer(fields, "ts", -INT64_MAX, INT64_MAX)
    for unused in ("k", "sig"):
        _get(fields, unused, "")  # only its type is checked
    author = _get(fields, "author", "")
    text = _get(fields, "body", "")
    if author.lower() not in ("", str(sender).lower()):
        raise Malformed("the message names another author")
    file: dict[str, object] = {key: _get(fields, key, "") for key in ("ref", "name", "grant")}
    file["size"] = _integer(fields, "size", -INT64_MAX, INT64_MAX) or None  # a2ald leaves out a 0
    if not re.fullmatch("|[0-9a-fA-F]{64}", str(file["ref"])):
        raise Malformed("the attachment's id is not a hash")
    attachment = Attachment.decode(json.dumps(file))
    # A retry keeps its time, so a known number at another time is from a sender that has counted afresh.
    # That is a new message, so the time is part of the id.
    return Letter(
        id=letter_id(sender, recipient, seq, ts.to_bytes(8, signed=True) + b"plain"),
        kind=LetterKind.CHAT,
        seq=seq,
        sent_at_ms=ts or int(wall * 1000),
        body=_encodable(text).encode(),
        attachment=attachment.encode() if attachment else None,
    )


def _is_work(sender: AID, recipient: AID, ts: int, nonce: bytes) -> bool:
    return work_hash(sender, recipient, ts, nonce)[0] == 0  # `WORK_BITS` is one byte


def _dump(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()


def _load(body: bytes) -> dict[str, object]:
    """Parse a JSON object. Names are put in lower case, since a2ald matches them without regard to case."""
    try:
        value = parse_json(body.decode(errors="replace"))
    except ValueError as error:
        raise Malformed("the body is not JSON") from error
    if type(value) is not dict:
        raise Malformed("the body is not a JSON object")
    return {name.lower(): item for name, item in value.items() if item is not None}


def _get(fields: dict[str, object], name: str, default: T) -> T:
    """Read a field that must have exactly the type of its default."""
    value = fields.get(name, default)
    if type(value) is not type(default):
        raise Malformed(f"`{name}` is of the wrong type")
    assert isinstance(value, type(default))
    return value


def _integer(fields: dict[str, object], name: str, least: int, most: int) -> int:
    value = _get(fields, name, 0)
    if not least <= value <= most:
        raise Malformed(f"`{name}` is out of range")
    return value


def _encodable(text: str) -> str:
    """Replace each half of a surrogate pair, which JSON can spell and UTF-8 cannot."""
    return text.encode(errors="replace").decode()
