"""The heads of HTTP messages, and the errors of reading one."""

from typing import NamedTuple

from a2al.core.errors import Malformed

Headers = list[tuple[bytes, bytes]]

TOKEN = rb"[\w!#$%&'*+.^`|~-]+"  # the form of a method, and of a header's name


class BadMessage(Malformed):
    """What has come is not valid HTTP. `status` is the one that a server should answer with."""

    def __init__(self, reason: str, status: int = 400) -> None:
        super().__init__(reason)
        self.status = status


class MessageCutShort(BadMessage):
    """The stream has ended in the middle of a message."""


class RequestHead(NamedTuple):
    """A request's first line and its headers, whose names are in lower case.

    `values` has the same headers by name, with those that are repeated joined by commas.
    """

    method: bytes
    target: bytes
    version: bytes
    headers: Headers
    values: dict[bytes, bytes]

    @property
    def keeps_alive(self) -> bool:
        """Whether the caller is willing to send another request on the stream."""
        return self.version >= b"1.1" and not has_token(self.values.get(b"connection", b""), b"close")

    @property
    def expects_continue(self) -> bool:
        """Whether the caller waits for an interim response before it sends the body."""
        return self.version >= b"1.1" and has_token(self.values.get(b"expect", b""), b"100-continue")


class ResponseHead(NamedTuple):
    """A response's first line and its headers, as they were written. `values` is as for a request."""

    status: int
    reason: bytes
    version: bytes
    headers: Headers
    values: dict[bytes, bytes]


def has_token(value: bytes, token: bytes) -> bool:
    """Whether a header's list of words has this one, in any case."""
    value = value.lower()
    return value == token or (token in value and token in map(bytes.strip, value.split(b",")))
