"""The requests by which a named mailbox keeps a large file for agents that are away.

They are part of the protocol in `mailbox`. A file is a run of sealed pieces that the mailbox cannot open, and
is known by its sender and a *handle*. Each request is answered with a `FileStatus`, as a frame:

- After a `PutFile`, the sender writes the bytes that are not held yet, and gets a second status.
- After a `GetFile`, the mailbox writes the bytes that it holds from `start` on.
- A `QueryFile` and a `ReleaseFile` have only the status.
"""

from enum import IntEnum
from typing import Self

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.errors import InvalidAID, Malformed
from a2al.core.identity.aid import AID, AID_BYTES

HANDLE_BYTES = 16
SEALED_PIECE_BYTES = 64 * 1024 + 28  # of each piece but the last, with its nonce and its tag
FILE_BYTES_MAX = 2**48
READERS_MAX = 4096
STATUS_BYTES_MAX = 256
CHARGE_MIN_BYTES = 2**20  # so that the quota also bounds the number of files
UNFINISHED_LIFETIME_S = 24 * 3600  # from when a file last grew

_HANDLE, _ACTION, _SENDER, _SIZE, _READERS, _START = range(20, 26)
_PUT, _QUERY, _GET, _RELEASE = range(1, 5)


class FileState(IntEnum):
    """What a mailbox says of a file. The numbers are sent."""

    HELD = 1  # in whole or in part
    MISSING = 2  # or not for the asker to read
    RELEASED = 3  # by all its readers
    FULL = 4
    REFUSED = 5  # the mailbox keeps no files for these agents
    BUSY = 6


@frozen
class FileStatus:
    """A mailbox's answer. `held` counts the bytes that are safely on its disk, which are whole pieces."""

    state: FileState
    held: int = 0

    def fields(self) -> dict[int, object]:
        return {1: int(self.state)} | cbor.sparse({2: self.held})

    @classmethod
    def read(cls, fields: cbor.Fields, size: int) -> Self:
        """Parse the status of a file that has `size` bytes when it is sealed."""
        held = fields.uint(2, size, 0)
        if held != whole_pieces(held, size):
            raise Malformed("the mailbox claims a part of a piece")
        try:
            return cls(FileState(fields.uint(1)), held)
        except ValueError as error:
            raise Malformed(str(error)) from error


@frozen
class PutFile:
    """A sender begins or resumes an upload of `size` bytes. `readers` replace any that it gave before."""

    handle: bytes
    size: int
    readers: tuple[AID, ...] = field(repr=False)

    def fields(self) -> dict[int, object]:
        return {_HANDLE: self.handle, _ACTION: _PUT, _SIZE: self.size, _READERS: join_aids(self.readers)}


@frozen
class QueryFile:
    """A reader or the sender asks how much of a file is held."""

    sender: AID
    handle: bytes

    def fields(self) -> dict[int, object]:
        return {_HANDLE: self.handle, _ACTION: _QUERY, _SENDER: bytes(self.sender)}


@frozen
class GetFile:
    """A reader or the sender asks for a file's bytes from `start` on."""

    sender: AID
    handle: bytes
    start: int

    def fields(self) -> dict[int, object]:
        return {_HANDLE: self.handle, _ACTION: _GET, _SENDER: bytes(self.sender), _START: self.start}


@frozen
class ReleaseFile:
    """A reader says that it no longer needs a file, or the sender that nobody does."""

    sender: AID
    handle: bytes

    def fields(self) -> dict[int, object]:
        return {_HANDLE: self.handle, _ACTION: _RELEASE, _SENDER: bytes(self.sender)}


FileRequest = PutFile | QueryFile | GetFile | ReleaseFile


def is_file_request(fields: cbor.Fields) -> bool:
    return _HANDLE in fields


def read_request(fields: cbor.Fields) -> FileRequest:
    handle = fields.sized(_HANDLE, HANDLE_BYTES)
    action = fields.uint(_ACTION)
    if action == _PUT:
        size = fields.uint(_SIZE, FILE_BYTES_MAX)
        if not size:
            raise Malformed("the file is empty")
        return PutFile(handle, size, split_aids(fields.get(_READERS, bytes)))
    [sender] = split_aids(fields.sized(_SENDER, AID_BYTES))
    if action == _QUERY:
        return QueryFile(sender, handle)
    if action == _GET:
        return GetFile(sender, handle, fields.uint(_START, FILE_BYTES_MAX))
    if action == _RELEASE:
        return ReleaseFile(sender, handle)
    raise Malformed("the request about a file is of an unknown kind")


def join_aids(aids: tuple[AID, ...]) -> bytes:
    return b"".join(map(bytes, aids))


def split_aids(data: bytes) -> tuple[AID, ...]:
    if len(data) > READERS_MAX * AID_BYTES:
        raise Malformed("the file has too many readers")
    try:
        return tuple(AID(data[start : start + AID_BYTES]) for start in range(0, len(data), AID_BYTES))
    except InvalidAID as error:
        raise Malformed(str(error)) from error


def whole_pieces(count: int, size: int) -> int:
    """How many of the first `count` bytes of a file of `size` bytes make whole pieces."""
    return size if count >= size else count - count % SEALED_PIECE_BYTES


def charge(size: int) -> int:
    """The bytes that a file counts as."""
    return max(size, CHARGE_MIN_BYTES)
