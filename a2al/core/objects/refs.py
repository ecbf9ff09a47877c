"""How messages and entries refer to an object."""

import json
import re
import unicodedata
from typing import Self, final

from attrs import evolve, field, frozen

from a2al.core import arguments
from a2al.core.identity.aid import AID

NAME_BYTES_MAX = 255  # as on most file systems
_ENDING_BYTES = 16  # what a name that is too long keeps of its end, for the extension
JSON_BYTES_MAX = 512  # of an attachment, or of a descriptor with no caption
DESCRIPTOR_MAX = 4096  # characters of JSON
_SIZE_MAX = 2**62
_DEVICES = re.compile(r"(?i)(con|conin\$|conout\$|prn|aux|nul|com[\d¹²³]|lpt[\d¹²³]) *(\.|$)")
_ESCAPED_BYTES = re.compile("[\udc80-\udcff]+")  # how Python gives a file's name that the locale cannot read
_ISOLATES = re.compile("[\u2066-\u2069]")  # unseen, and put around right-to-left names by some programs
_UNSAFE = re.compile(
    "(?P<flag>\U0001f3f4[\U000e0030-\U000e007a]{3,7}\U000e007f)"  # the one honest use of tag characters
    '|[<>:"|?*'  # what Windows gives a meaning to
    "\x00-\x1f\x7f-\x9f\u2028\u2029"  # controls and line breaks
    "\u202a-\u202e\u206a-\u206f"  # what reverses text, and so can disguise an extension
    "\ud800-\udfff\ufdd0-\ufdef\ufeff\ufff9-\ufffb\ufffe\uffff"  # what is not text
    "\U000e0000-\U000e007f]"  # tag characters, which spell text that only a program sees
)


def object_id(value: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"An object's id is text, not {type(value).__name__}.")
    if not re.fullmatch("[0-9a-f]{64}", id := value.strip().lower()):
        raise ValueError(f"An object's id is a SHA-256 in 64 hex digits, not {arguments.quoted(value)}.")
    return id


def file_name(name: str) -> str:
    """A name that can only mean one visible file in whatever folder it is joined to.

    It changes only what is unsafe. Joiners, direction marks, unusual spaces and characters that are newer
    than this Python all belong to ordinary names.
    """
    if not isinstance(name, str):
        raise TypeError(f"An object's name is text, not {type(name).__name__}.")
    last = re.split(r"[/\\]", name)[-1]
    last = _ESCAPED_BYTES.sub(_as_utf8, last)
    last = _ISOLATES.sub("", last)
    plain = _trimmed(_UNSAFE.sub(lambda found: found["flag"] or "_", last))
    if _DEVICES.match(plain):
        plain = f"_{plain}"
    if len(data := plain.encode()) > NAME_BYTES_MAX:  # the middle goes, so that the extension stays
        start = data[: NAME_BYTES_MAX - _ENDING_BYTES].decode(errors="ignore")
        return file_name(start + data[-_ENDING_BYTES:].decode(errors="ignore"))  # the cut may split a flag
    return plain or "file"


def _as_utf8(escaped: re.Match[str]) -> str:
    return escaped[0].encode(errors="surrogateescape").decode(errors="surrogateescape")


def _trimmed(name: str) -> str:
    """Without what would hide a file or make it an option, even behind characters that show as nothing."""
    start = 0
    for index, character in enumerate(name):
        if character in ".-~ ":
            start = index + 1
        elif not (character.isspace() or unicodedata.category(character) == "Cf"):
            return name[start:].rstrip(". ")
    return ""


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

    def __attrs_post_init__(self) -> None:
        if self.size is not None:
            arguments.whole(self.size, "size")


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
