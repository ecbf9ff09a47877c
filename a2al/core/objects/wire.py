"""An object's stream: an admission, and then one HTTP request and its response."""

import re
from http import HTTPStatus

import h11
from attrs import frozen

from a2al.core.errors import Malformed
from a2al.core.quic import control

MAGIC = b"a2cs"
HEAD_BYTES_MAX = 8192
_REASONS = {403: "it does not share it with us", 404: "it does not have it", 410: "its file has changed"}


class Refused(Exception):
    """The holder will not give the object, and asking again would not help."""


@frozen
class Request:
    """`id` is empty if the path or the method is wrong. `start` is where to resume."""

    id: str
    start: int = 0
    wants_body: bool = True


def write_request(id: str, grant: str, start: int) -> bytes:
    admission = MAGIC + control.Admission(grant.encode()).encode().removeprefix(control.SERVICE)
    resume = f'Range: bytes={start}-\r\nIf-Range: "{id}"\r\n' if start else ""
    return admission + f"GET /cas/{id} HTTP/1.1\r\nHost: cas\r\n{resume}Connection: close\r\n\r\n".encode()


def read_request(data: bytes, ended: bool) -> tuple[Request, int] | None:
    parser = h11.Connection(h11.SERVER, HEAD_BYTES_MAX)
    if data:
        parser.receive_data(data)
    try:
        event = parser.next_event()
    except h11.RemoteProtocolError as error:
        raise Malformed(str(error)) from error
    if not isinstance(event, h11.Request):
        if ended:
            raise Malformed("the request is cut short")
        return None
    if len(data) - len(parser.trailing_data[0]) > HEAD_BYTES_MAX:  # h11 limits only a head that is unfinished
        raise Malformed("the request's head is too long")
    path = re.fullmatch(b"/cas/([0-9a-f]{64})", event.target.lower())
    resume = re.fullmatch(rb"bytes=(\d{1,18})-", dict(event.headers).get(b"range", b""))
    id = path[1].decode() if path and event.method in (b"GET", b"HEAD") else ""
    return Request(id, int(resume[1]) if resume else 0, event.method != b"HEAD"), len(data)


def write_head(request: Request, size: int) -> tuple[bytes, int]:
    """The head of the response, and where its body starts."""
    start = request.start if request.start < size else 0
    span = f"Content-Range: bytes {start}-{size - 1}/{size}\r\n" if start else ""
    headers = (
        f'Content-Length: {size - start}\r\nContent-Type: application/octet-stream\r\nEtag: "{request.id}"'
    )
    return _head(HTTPStatus.PARTIAL_CONTENT if start else HTTPStatus.OK, f"{span}{headers}"), start


def write_refusal(status: HTTPStatus) -> bytes:
    return _head(status, "Content-Length: 0")


def _head(status: HTTPStatus, headers: str) -> bytes:
    return f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\nConnection: close\r\n\r\n".encode()


class Response:
    """Reads what a holder sends, and gives the body from `asked_from`, though a2ald starts again at 0."""

    def __init__(self, asked_from: int, size: int | None, bytes_max: int) -> None:
        self.size = size
        self.has_begun = self.is_whole = False
        self._asked_from = asked_from
        self._bytes_max = bytes_max if size is None else size
        self._end = self._parsed = 0
        self._is_counted = False
        self._parser = h11.Connection(h11.CLIENT, HEAD_BYTES_MAX)
        self._parser.send(h11.Request(method="GET", target="/", headers=[("Host", "cas")]))

    def feed(self, data: bytes) -> list[bytes]:
        """Take bytes, or none for the end, and return those of the body. Raise `Refused` for a bad holder."""
        if self._is_counted:
            return self._count(data, ended=not data)
        self._parser.receive_data(data)
        self._parsed += len(data)
        pieces = []
        try:
            while not self.is_whole and (event := self._parser.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Response):
                    self._take_head(event)
                    if self._is_counted:
                        return self._count(self._parser.trailing_data[0], ended=False)
                elif isinstance(event, h11.Data):
                    pieces += self._advance(event.data)
                elif isinstance(event, h11.EndOfMessage):
                    self._take_size(self._end)
                    self.is_whole = True
                else:
                    raise Refused("it did not send a response")
        except h11.RemoteProtocolError as error:
            raise Refused(f"its response is broken ({error})") from error
        return pieces

    def _count(self, data: bytes, *, ended: bool) -> list[bytes]:
        """A body of known length goes around the parser, which would copy it twice."""
        assert self.size is not None
        if ended:
            raise Refused("its response is cut short")
        pieces = self._advance(data[: self.size - self._end])
        self.is_whole = self._end == self.size
        return pieces

    def _advance(self, data: bytes) -> list[bytes]:
        start, self._end = self._end, self._end + len(data)
        self._check(self._end)
        return [news] if (news := data[max(0, self._asked_from - start) :]) else []

    def _take_head(self, head: h11.Response) -> None:
        if self._parsed - len(self._parser.trailing_data[0]) > HEAD_BYTES_MAX:
            raise Refused("its response's head is too long")
        headers, status = dict(head.headers), head.status_code
        resumes = headers.get(b"content-range", b"").startswith(b"bytes %d-" % self._asked_from)
        if status != HTTPStatus.OK and not (status == HTTPStatus.PARTIAL_CONTENT and resumes):
            raise Refused(_REASONS.get(status, f"it answered with status {status}"))
        self.has_begun, self._end = True, 0 if status == HTTPStatus.OK else self._asked_from
        if b"content-length" in headers and b"transfer-encoding" not in headers:
            self._take_size(self._end + int(headers[b"content-length"]))
            self._is_counted = True

    def _take_size(self, size: int) -> None:
        self._check(size)
        if self.size not in (None, size):
            raise Refused(f"it has {size} bytes, and not {self.size}")
        self.size = size

    def _check(self, size: int) -> None:
        if size > self._bytes_max:
            raise Refused(f"it sends more than {self._bytes_max} bytes")
