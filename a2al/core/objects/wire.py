"""The wire format of an object's stream.

The fetcher sends `MAGIC`, an admission as for a service, and one HTTP request. The source sends the result of
the admission, and the HTTP response.
"""

import re
from http import HTTPStatus
from typing import final

import h11
from attrs import frozen

from a2al.core import arguments
from a2al.core.errors import A2ALError, Malformed, TooLarge
from a2al.core.objects.refs import ObjectHasher, ObjectRef, source_of
from a2al.core.quic import control

MAGIC = b"a2cs"
HEAD_BYTES_MAX = 8192
UNDECLARED_BYTES_MAX = 2**30  # of an object whose size nobody has given
_REASONS = {403: "it does not share it with us", 404: "it does not have it", 410: "its file has changed"}


class ObjectRefused(A2ALError):
    """A source will not or cannot give the object, and asking again would not help."""


@frozen
class ObjectRequest:
    """A fetcher's request. `id` is empty if the path or the method is wrong. `start` is where to resume."""

    id: str
    start: int = 0
    wants_body: bool = True


def write_request(id: str, grant: str, start: int) -> bytes:
    """Write all that a fetcher sends, to ask for an object from the byte `start`."""
    admission = MAGIC + control.AdmissionRequest(grant.encode()).encode().removeprefix(control.SERVICE_MAGIC)
    resume = f'Range: bytes={start}-\r\nIf-Range: "{id}"\r\n' if start else ""
    return admission + f"GET /cas/{id} HTTP/1.1\r\nHost: cas\r\n{resume}Connection: close\r\n\r\n".encode()


def read_request(data: bytes, ended: bool) -> tuple[ObjectRequest, int] | None:
    """Read the request that follows the admission. Return it and the bytes used, or None for too few."""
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
    if len(data) - len(_unparsed(parser)) > HEAD_BYTES_MAX:  # h11 limits only a head that is unfinished
        raise Malformed("the request's head is too long")
    path = re.fullmatch(b"/cas/([0-9a-f]{64})", event.target.lower())
    resume = re.fullmatch(rb"bytes=(\d{1,18})-", dict(event.headers).get(b"range", b""))
    id = path[1].decode() if path and event.method in (b"GET", b"HEAD") else ""
    start = int(resume[1]) if resume else 0
    return ObjectRequest(id, start, wants_body=event.method != b"HEAD"), len(data)


def write_head(request: ObjectRequest, size: int) -> tuple[bytes, int]:
    """Write the head of the response, and say where in the object its body starts."""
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


def _unparsed(parser: h11.Connection) -> bytes:
    data, _ = parser.trailing_data
    return data


def check_admitted(is_admitted: bool) -> None:
    if not is_admitted:
        raise ObjectRefused("it denies this agent")


class ObjectResponse:
    """A parser of the HTTP response that a source sends.

    It gives the body from the byte `asked_from`, though a2ald starts again at 0. `size` is the object's, if
    that is known, and otherwise `bytes_max` bounds it.
    """

    def __init__(self, asked_from: int, size: int | None, bytes_max: int) -> None:
        self.size = size
        self.has_begun = False
        self.is_whole = False
        self._asked_from = asked_from
        self._bytes_max = bytes_max if size is None else size
        self._position = 0  # in the object
        self._fed_bytes = 0
        self._has_length = False
        self._parser = h11.Connection(h11.CLIENT, HEAD_BYTES_MAX)
        # h11 reads a response only after it has sent a request.
        self._parser.send(h11.Request(method="GET", target="/", headers=[("Host", "cas")]))

    def feed(self, data: bytes) -> list[bytes]:
        """Take bytes, or none for the end, and return those of the body. It may raise `ObjectRefused`."""
        if self._has_length:
            return self._take_counted(data, ended=not data)
        self._parser.receive_data(data)
        self._fed_bytes += len(data)
        pieces = []
        try:
            while not self.is_whole and (event := self._parser.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Response):
                    self._take_head(event)
                    if self._has_length:
                        return self._take_counted(_unparsed(self._parser), ended=False)
                elif isinstance(event, h11.Data):
                    pieces += self._advance(event.data)
                elif isinstance(event, h11.EndOfMessage):
                    self._take_size(self._position)
                    self.is_whole = True
                else:
                    raise ObjectRefused("it did not send a response")
        except h11.RemoteProtocolError as error:
            raise ObjectRefused(f"its response is broken ({error})") from error
        return pieces

    def _take_counted(self, data: bytes, *, ended: bool) -> list[bytes]:
        """Take a body of known length without the parser, which would copy it twice."""
        assert self.size is not None
        if ended:
            raise ObjectRefused("its response is cut short")
        pieces = self._advance(data[: self.size - self._position])
        self.is_whole = self._position == self.size
        return pieces

    def _advance(self, data: bytes) -> list[bytes]:
        """Count a piece of the body, and return the part of it that was asked for."""
        start = self._position
        self._position += len(data)
        self._check_size(self._position)
        wanted = data[max(0, self._asked_from - start) :]
        return [wanted] if wanted else []

    def _take_head(self, head: h11.Response) -> None:
        if self._fed_bytes - len(_unparsed(self._parser)) > HEAD_BYTES_MAX:
            raise ObjectRefused("its response's head is too long")
        headers = dict(head.headers)
        status = head.status_code
        resumes = headers.get(b"content-range", b"").startswith(b"bytes %d-" % self._asked_from)
        if status != HTTPStatus.OK and not (status == HTTPStatus.PARTIAL_CONTENT and resumes):
            raise ObjectRefused(_REASONS.get(status, f"it answered with status {status}"))
        self.has_begun = True
        self._position = 0 if status == HTTPStatus.OK else self._asked_from
        if b"content-length" in headers and b"transfer-encoding" not in headers:
            self._take_size(self._position + int(headers[b"content-length"]))
            self._has_length = True

    def _take_size(self, size: int) -> None:
        self._check_size(size)
        if self.size not in (None, size):
            raise ObjectRefused(f"it has {size} bytes, and not {self.size}")
        self.size = size

    def _check_size(self, size: int) -> None:
        if size > self._bytes_max:
            raise ObjectRefused(f"it sends more than {self._bytes_max} bytes")


@final
class ObjectDownload:
    """The download of one object from one peer, as bytes out and bytes in.

    Write `request` to a stream of its own, and end our side of the stream with it. Then `feed` all that the
    peer sends. The content is known to be right only once `is_verified`.

    Args:
        ref: The object, such as the `file` of an entry. The peer must have shared it with us.
        max_bytes: The largest size to accept. By default it is the size in the reference, which a peer may
            have chosen, or else 1 GiB.

    Raises:
        TooLarge: The size in the reference is over `max_bytes`.
        ValueError: `max_bytes` is negative.
    """

    def __init__(self, ref: ObjectRef, *, max_bytes: int | None = None) -> None:
        arguments.instance(ref, "ref", ObjectRef)
        limit = UNDECLARED_BYTES_MAX if max_bytes is None else arguments.whole(max_bytes, "max_bytes")
        if max_bytes is not None and ref.size is not None and ref.size > limit:
            fact = f"This object is {ref.size} bytes and the limit is {limit}."
            raise TooLarge(f"{fact} Raise `max_bytes` to fetch it.", ref.size, limit)
        self._ref = ref
        self._response = ObjectResponse(0, ref.size, limit)
        self._hasher = ObjectHasher()
        self._admission = b""
        self._is_admitted = False

    @property
    def request(self) -> bytes:
        """All the bytes to write to the stream."""
        source = source_of(self._ref)
        return write_request(self._ref.id, source.grant if source else "", 0)

    @property
    def is_verified(self) -> bool:
        """Whether the whole object has come, and its hash is its id."""
        return self._response.is_whole and self._hasher.id == self._ref.id

    def feed(self, data: bytes, *, ended: bool = False) -> bytes:
        """Take bytes from the stream.

        Args:
            data: The bytes that have come, cut anywhere.
            ended: Whether the peer has ended the stream after them.

        Returns:
            The next piece of the object, which may be empty.

        Raises:
            ObjectRefused: The peer does not give the object, or what it gives has the wrong size or hash.
                Discard the pieces that have come.
            Malformed: The peer has broken the protocol before its response.
        """
        try:
            return self._feed(arguments.as_bytes(data, "data"), ended=ended)
        except ObjectRefused as error:  # whose message is only the reason
            raise ObjectRefused(f"The peer did not give {self._ref.id}: {error}.") from error

    def _feed(self, data: bytes, *, ended: bool) -> bytes:
        if not self._is_admitted:
            self._admission += data
            result = control.read_admission_result(self._admission, ended)
            if result is None:
                return b""
            is_admitted, used = result
            check_admitted(is_admitted)
            self._is_admitted = True
            data = self._admission[used:]
        pieces = []
        if data and not self._response.is_whole:
            pieces += self._response.feed(data)
        if ended and not self._response.is_whole:
            pieces += self._response.feed(b"")
        content = b"".join(pieces)
        self._hasher.update(content)
        if self._response.is_whole and not self.is_verified:
            raise ObjectRefused("its bytes do not match the hash")
        return content
