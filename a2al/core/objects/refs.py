"""An object's id and name, and how messages and entries refer to an object."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Self, final

from attrs import evolve, field, frozen

from a2al.core import arguments
from a2al.core.addresses import Address, format_address, parse_address
from a2al.core.identity.aid import AID
from a2al.core.json_depth import parse_json

NAME_BYTES_MAX = 255  # as on most file systems
_ENDING_BYTES = 16  # what a name that is too long keeps of its end, for the extension
JSON_BYTES_MAX = 512  # of an attachment, or of a descriptor with no caption
DESCRIPTOR_MAX = 4096  # characters of JSON
SMALL_BYTES_MAX = 2**20  # a larger file can wait only at a named mailbox
MAILBOXES_MAX = 3  # that an attachment names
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


@final
class ObjectHasher:
    """Works out an object's id from its content, which may be given in pieces.

    Args:
        data: The first piece, or the whole content.
    """

    def __init__(self, data: bytes = b"") -> None:
        self._hash = hashlib.sha256()
        self._size = 0
        self.update(data)

    @property
    def id(self) -> str:
        """The id of the content so far, which is its SHA-256 in hexadecimal."""
        return self._hash.hexdigest()

    @property
    def size(self) -> int:
        """How many bytes it has been given."""
        return self._size

    def update(self, data: bytes) -> None:
        """Add to the content.

        Args:
            data: The next piece.
        """
        self._hash.update(data)
        self._size += len(data)


def object_id(value: str) -> str:
    """Check an id that a user has given, and return it in lower case."""
    if not isinstance(value, str):
        raise TypeError(f"An object's id is text, not {type(value).__name__}.")
    id = value.strip().lower()
    if not re.fullmatch("[0-9a-f]{64}", id):
        raise ValueError(f"An object's id is a SHA-256 in 64 hex digits, not {arguments.quoted(value)}.")
    return id


def file_name(name: str) -> str:
    """Make a name safe, so that it can only mean one visible file in whatever folder it is joined to.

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
    data = plain.encode()
    if len(data) > NAME_BYTES_MAX:  # the middle goes, so that the extension stays
        start = data[: NAME_BYTES_MAX - _ENDING_BYTES].decode(errors="ignore")
        return file_name(start + data[-_ENDING_BYTES:].decode(errors="ignore"))  # the cut may split a flag
    return plain or "file"


def _as_utf8(escaped: re.Match[str]) -> str:
    return escaped[0].encode(errors="surrogateescape").decode(errors="surrogateescape")


def _trimmed(name: str) -> str:
    """Strip what would hide a file or make it an option, even behind characters that show as nothing."""
    start = 0
    for index, character in enumerate(name):
        if character in ".-~ ":
            start = index + 1
        elif not (character.isspace() or unicodedata.category(character) == "Cf"):
            return name[start:].rstrip(". ")
    return ""


@frozen
class ObjectSource:
    """A peer that may have an object. `room` is the one through which it is asked, if any.

    `mailboxes` are as in the attachment that the peer has sent.
    """

    peer: AID
    grant: str = field(default="", repr=False)
    room: bytes = b""
    mailboxes: tuple[Address, ...] | None = field(default=None, eq=False)


@final
@frozen
class ObjectRef:
    """A reference to an object, which is a file that is named by its hash.

    One that came with a message or an entry also remembers who can be asked for the object.

    Attributes:
        id: The SHA-256 of the file, in hexadecimal.
        name: A name for it, which is always safe as a file's name.
        size: Its size in bytes, or None if a peer gave none.

    Raises:
        ValueError: The id is not 64 hex digits, or the size is negative.
    """

    id: str = field(converter=object_id)
    name: str = field(default="file", converter=file_name)
    size: int | None = None
    # Who gave us this reference.
    _source: ObjectSource | None = field(default=None, kw_only=True, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.size is not None:
            arguments.whole(self.size, "size")


def source_of(ref: ObjectRef) -> ObjectSource | None:
    """Return who gave us a reference, if it came with a message or an entry."""
    return ref._source


@frozen
class Attachment:
    """An object as a message or an entry refers to it.

    `grant` gets a fetcher past the access list of an a2ald. We make one, and never ask for it. It is also
    the secret under which a large file is sealed for a mailbox.

    `mailboxes` are those of the sender's at which a large file may wait, as many as fit. It is None if the
    sender has none.
    """

    ref: ObjectRef
    grant: str = field(repr=False)
    mailboxes: tuple[Address, ...] | None = None

    @property
    def is_large(self) -> bool:
        return (self.ref.size or 0) > SMALL_BYTES_MAX

    def waiting_at(self, mailboxes: Sequence[Address]) -> Self:
        """Name the sender's mailboxes, if the file is large."""
        if not (mailboxes and self.is_large):
            return self
        fitting: tuple[Address, ...] = ()
        for address in mailboxes[:MAILBOXES_MAX]:
            if len(evolve(self, mailboxes=(*fitting, address)).encode().encode()) <= JSON_BYTES_MAX:
                fitting += (address,)
        return evolve(self, mailboxes=fitting)

    def given_by(self, peer: AID, room: bytes = b"") -> ObjectRef:
        """Make a reference that remembers where the object can be fetched from."""
        return evolve(self.ref, source=ObjectSource(peer, self.grant, room, self.mailboxes))

    def encode(self) -> str:
        """Encode it as a letter carries it."""
        return _dump({"ref": self.ref.id, **self.fields()})

    def describe(self, caption: str) -> bytes:
        """Encode it as a *descriptor*, which is the body of an entry that has a file."""
        return _dump({**self.fields(), "caption": caption}).encode()

    def fields(self) -> dict[str, object]:
        fields: dict[str, object] = {"name": self.ref.name, "size": self.ref.size, "grant": self.grant}
        if self.mailboxes is not None:
            fields["at"] = " ".join(map(format_address, self.mailboxes))
        return fields

    @classmethod
    def decode(cls, text: str | None) -> Self | None:
        """Read what `encode` gives, or return None if the text is not that."""
        fields = _load(text or "")
        try:
            return cls._read(str(fields["ref"]), fields)
        except (KeyError, ValueError):
            return None

    @classmethod
    def described(cls, id: bytes, body: bytes) -> tuple[Self, bytes]:
        """Read an entry's body, and return its caption too. That is all of it, if it is no descriptor."""
        fields = _load(body)
        attachment = cls._read(id.hex(), fields)
        caption = fields.get("caption", "")
        if isinstance(caption, str) and fields.keys() & {"caption", "name", "size", "grant"}:
            return attachment, caption.encode(errors="replace")
        return attachment, body

    @classmethod
    def _read(cls, id: str, fields: dict[str, object]) -> Self:
        """Take the fields that are usable, and leave out the others."""
        name = fields.get("name")
        if not isinstance(name, str):
            name = ""
        size = fields.get("size")
        if type(size) is not int or not 0 <= size <= _SIZE_MAX:
            size = None
        grant = fields.get("grant")
        if not isinstance(grant, str) or not re.fullmatch("[!-~]{,128}", grant):
            grant = ""
        attachment = cls(ObjectRef(id, name, size), grant)
        at = fields.get("at")
        if not isinstance(at, str) or not attachment.is_large:
            return attachment
        named = attachment.waiting_at(_read_addresses(at))
        return evolve(named, mailboxes=named.mailboxes or ())


@frozen
class ObjectOffer:
    """One peer's mention of an object, in a message or in an entry of a `room`."""

    sender: AID
    attachment: Attachment
    room: bytes = b""

    @property
    def source(self) -> ObjectSource:
        return ObjectSource(self.sender, self.attachment.grant, self.room)


def attached(text: str | None, sender: AID) -> ObjectRef | None:
    """Read the reference in a message's attachment, if it has one."""
    attachment = Attachment.decode(text) if text else None
    return attachment.given_by(sender) if attachment else None


def _read_addresses(text: str) -> list[Address]:
    """Leave out any that is malformed."""
    addresses = []
    for word in text.split(" ")[:MAILBOXES_MAX]:
        with suppress(ValueError):
            host, port = parse_address(word)
            if host and port:
                addresses.append((host, port))
    return addresses


def _dump(fields: dict[str, object]) -> str:
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def _load(text: str | bytes) -> dict[str, object]:
    try:
        value = parse_json(text) if len(text) <= DESCRIPTOR_MAX else None
    except ValueError:
        return {}
    return value if type(value) is dict else {}
