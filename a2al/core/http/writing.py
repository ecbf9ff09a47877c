"""Writing HTTP/1.1 messages. Whatever would not be valid HTTP raises `InvalidMessage`, and is not written."""

import re
from collections.abc import Iterable
from http import HTTPStatus
from typing import NamedTuple

from a2al.core.arguments import quoted
from a2al.core.http.heads import TOKEN, RequestHead, has_token

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"

_is_token = re.compile(TOKEN).fullmatch
_is_value = re.compile(rb"(?:[^\0\s](?:[^\0\n\r\f\v]*[^\0\s])?)?").fullmatch
_is_target = re.compile(rb"[!-~]+").fullmatch
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_FRAMING = (b"content-length", b"transfer-encoding", b"connection")


class InvalidMessage(ValueError):
    """What was to be sent is not valid HTTP. It never repeats a header's value, which may be a credential."""


class BodyWriter:
    """Frames one body: in chunks, or as so many bytes. With neither, it ends with the stream."""

    def __init__(self, length: int | None, *, is_chunked: bool = False) -> None:
        self._left = length
        self._is_chunked = is_chunked

    def write(self, data: bytes) -> list[bytes]:
        """Return what to send for one piece of the body."""
        if not data:
            return []
        if self._is_chunked:
            return [b"%x\r\n" % len(data), data, b"\r\n"]
        if self._left is not None:
            if len(data) > self._left:
                raise InvalidMessage("the body is longer than its Content-Length")
            self._left -= len(data)
        return [data]

    def end(self) -> list[bytes]:
        """Return what to send after the last piece."""
        if self._is_chunked:
            return [b"0\r\n\r\n"]
        if self._left:
            raise InvalidMessage("the body is shorter than its Content-Length")
        return []


class _CheckedHeaders(NamedTuple):
    """Headers as lines, without those that frame the message, and what those said."""

    lines: list[bytes]
    length: int | None
    is_chunked: bool
    closes: bool


def write_request(
    method: bytes, target: bytes, headers: Iterable[tuple[bytes, bytes]]
) -> tuple[bytes, BodyWriter]:
    """Make the head of a stream's only request, and the writer of its body."""
    if not _is_token(method):
        raise InvalidMessage("the method is not a single word")
    if not _is_target(target):
        raise InvalidMessage("the path has a space or a control character")
    lines, length, is_chunked, _ = _check_headers(headers)
    if [line[:5].lower() for line in lines].count(b"host:") != 1:
        raise InvalidMessage("it needs exactly one Host header")
    if is_chunked:
        lines.append(b"Transfer-Encoding: chunked\r\n")
    elif length is not None:
        lines.append(b"Content-Length: %d\r\n" % length)
    head = b"%b %b HTTP/1.1\r\n%bConnection: close\r\n\r\n" % (method, target, b"".join(lines))
    return head, BodyWriter(length or 0, is_chunked=is_chunked)


def write_response(
    status: int, headers: Iterable[tuple[bytes, bytes]], request: RequestHead
) -> tuple[bytes, BodyWriter | None, bool]:
    """Make a final response's head, and the writer of its body if it may have one.

    The third value says whether the stream can carry another request afterwards.
    """
    if not isinstance(status, int) or not 200 <= status <= 999:
        raise InvalidMessage(f"the status is a number from 200 to 999, not {quoted(status)}")
    lines, length, is_chunked, closes = _check_headers(headers)
    may_have_body = status not in (204, 304)
    if length is not None and not is_chunked:
        lines.append(b"content-length: %d\r\n" % length)
        body = BodyWriter(length)
    else:
        is_chunked = may_have_body and request.version >= b"1.1"
        if is_chunked:
            lines.append(b"transfer-encoding: chunked\r\n")
        body = BodyWriter(None, is_chunked=is_chunked)
    keeps_alive = request.keeps_alive and not closes
    if not keeps_alive:
        lines.append(b"connection: close\r\n")
    head = b"HTTP/1.1 %d %b\r\n%b\r\n" % (status, _PHRASES.get(status, b""), b"".join(lines))
    return head, body if may_have_body and request.method != b"HEAD" else None, keeps_alive


def write_error(status: int) -> bytes:
    """Make a whole response with no body, after which the stream ends."""
    return b"HTTP/1.1 %d %b\r\ncontent-length: 0\r\nconnection: close\r\n\r\n" % (status, _PHRASES[status])


def _check_headers(headers: Iterable[tuple[bytes | str, bytes | str]]) -> _CheckedHeaders:
    lines = []
    length = None
    is_chunked = closes = False
    for given_name, given_value in headers:
        name = given_name.encode("ascii") if isinstance(given_name, str) else given_name
        value = given_value.encode("ascii") if isinstance(given_value, str) else given_value
        if not _is_token(name):
            raise InvalidMessage("a name in `headers` is not a single word")
        if not _is_value(value):
            shown = quoted(name.decode())
            raise InvalidMessage(
                f"the value of {shown} in `headers` has a line break, or white space around it"
            )
        lowered = name.lower()
        if lowered not in _FRAMING:
            lines.append(b"%b: %b\r\n" % (name, value))
        elif lowered == b"connection":
            closes = closes or has_token(value, b"close")
        elif lowered == b"transfer-encoding":
            if value.lower() != b"chunked":
                raise InvalidMessage("the only Transfer-Encoding is chunked")
            is_chunked = True
        elif value.isdigit() and len(value) <= 20 and length in (None, int(value)):
            length = int(value)
        else:
            raise InvalidMessage("Content-Length is not one number")
    return _CheckedHeaders(lines, length, is_chunked, closes)
