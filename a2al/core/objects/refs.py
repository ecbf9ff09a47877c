"""How messages and entries refer to an object."""

import json
import re
from typing import Self, final

from attrs import evolve, field, frozen

from a2al.core.identity.aid import AID

NAME_BYTES_MAX = 239  # which leaves room for a number
JSON_BYTES_MAX = 512  # of an attachment, or of a descriptor with no caption
DESCRIPTOR_MAX = 4096  # characters of JSON
_SIZE_MAX = 2**62
_DEVICES = re.compile(r"(?i)(con|conin\$|conout\$|prn|aux|nul|com[\d¹²³]|lpt[\d¹²³]) *(\.|$)")


def object_id(value: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"An object's id is text, not {type(value).__name__}.")
    if not re.fullmatch("[0-9a-f]{64}", id := value.strip().lower()):
        raise ValueError(f"An object's id is a SHA-256 in 64 hex digits, not {value!r:.80}.")
    return id


def file_name(name: str) -> str:
    """A name that can only mean one visible file in whatever folder it is joined to."""
    if not isinstance(name, str):
        raise TypeError(f"An object's name is text, not {type(name).__name__}.")
    last = re.split(r"[/\\]", name)[-1]
    plain = "".join(c if c.isprintable() and c not in '<>:"|?*' else "_" for c in last)
    if len(data := plain.encode()) > NAME_BYTES_MAX:  # the middle goes, so that the extension stays
        plain = (data[: NAME_BYTES_MAX - 16] + data[-16:]).decode(errors="ignore")
    plain = plain.lstrip(".-~ ").rstrip(". ")
    return f"_{plain}" if _DEVICES.match(plain) else plain or "file"


@frozen
class Source:
    """A peer that may have an object. `room` is the one through which it is asked, if any."""

    peer: AID
    grant: str = field(default="", repr=False)
    room: bytes = b""


@final
@frozen
class ObjectRef:
    """A file by its SHA-256. `name` is always safe as a file's name. `size` is None if a peer gave none."""

    id: str = field(converter=object_id)
    name: str = field(default="file", converter=file_name)
    size: int | None = None
    _source: Source | None = field(
        default=None, kw_only=True, eq=False, repr=False
    )  # who gave us this reference


@frozen
class Attachment:
    """`grant` gets a fetcher past the access list of an a2ald. We make one, and never ask for it."""

    ref: ObjectRef
    grant: str = field(repr=False)

    def given_by(self, peer: AID, room: bytes = b"") -> ObjectRef:
        return evolve(self.ref, source=Source(peer, self.grant, room))

    def encode(self) -> str:
        """As a letter has it."""
        return _dump({"ref": self.ref.id, **self.fields()})

    def describe(self, caption: str) -> bytes:
        """As the body of an entry."""
        return _dump({**self.fields(), "caption": caption}).encode()

    def fields(self) -> dict[str, object]:
        return {"name": self.ref.name, "size": self.ref.size, "grant": self.grant}

    @classmethod
    def decode(cls, text: str | None) -> Self | None:
        fields = _load(text or "")
        try:
            return cls._read(str(fields["ref"]), fields)
        except (KeyError, ValueError):
            return None

    @classmethod
    def described(cls, id: bytes, body: bytes) -> tuple[Self, bytes]:
        """With the caption, which is the whole body if that is not a descriptor."""
        fields = _load(body)
        caption = fields.get("caption", "")
        is_descriptor = isinstance(caption, str) and fields.keys() & {"caption", "name", "size", "grant"}
        return cls._read(id.hex(), fields), str(caption).encode(errors="replace") if is_descriptor else body

    @classmethod
    def _read(cls, id: str, fields: dict[str, object]) -> Self:
        name, size, grant = (fields.get(key) for key in ("name", "size", "grant"))
        ref = ObjectRef(
            id,
            name if isinstance(name, str) else "",
            size if type(size) is int and 0 <= size <= _SIZE_MAX else None,
        )
        return cls(ref, grant if isinstance(grant, str) and re.fullmatch("[!-~]{,128}", grant) else "")


def attached(text: str | None, sender: AID) -> ObjectRef | None:
    return attachment.given_by(sender) if text and (attachment := Attachment.decode(text)) else None


def _dump(fields: dict[str, object]) -> str:
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def _load(text: str | bytes) -> dict[str, object]:
    try:
        value = json.loads(text) if len(text) <= DESCRIPTOR_MAX else None
    except (ValueError, RecursionError):
        return {}
    return value if type(value) is dict else {}
