"""The wire format of an object's stream.

The fetcher sends `MAGIC`, an admission as for a service, and one HTTP request. The source sends the result of
the admission, and the HTTP response.

Our nodes also serve ranges, and say so with `Accept-Ranges`. Each answer then has the source's measure of the
round trip, in `Server-Timing`. A *probe* is a request for only that.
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


class ObjectWithheld(ObjectRefused):
    """A source has declined a request, which casts no doubt on what it has sent before."""


@frozen
class ObjectRequest:
    """A fetcher's request, for the bytes from `start` up to `end`, or to the object's end if that is None.

    `id` is empty in a probe, and if the path or the method is wrong.
    """

    id: str
    start: int = 0
    end: int | None = None
    wants_body: bool = True
    is_probe: bool = False


def write_request(id: str, grant: str, start: int, end: int | None = None) -> bytes:
    """Write all that a fetcher sends, to ask for an object from the byte `start`, up to `end` if given."""
    if end is None and not start:
        return _request(grant, f"GET /cas/{id}")
    last = "" if end is None else end - 1
    return _request(grant, f"GET /cas/{id}", f'Range: bytes={start}-{last}\r\nIf-Range: "{id}"\r\n')


def write_head_request(id: str, grant: str) -> bytes:
    """Write all that a fetcher sends, to ask whether a source would give it an object."""
    return _request(grant, f"HEAD /cas/{id}")


def write_probe() -> bytes:
    """Write all that a fetcher sends, to ask a source for the round trip of the stream's connection."""
    return _request("", "OPTIONS *")


def _request(grant: str, line: str, headers: str = "") -> bytes:
    admission = MAGIC + control.AdmissionRequest(grant.encode()).encode().removeprefix(control.SERVICE_MAGIC)
    return admission + f"{line} HTTP/1.1\r\nHost: cas\r\n{headers}Connection: close\r\n\r\n".encode()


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
    if (event.method, event.target) == (b"OPTIONS", b"*"):
        return ObjectRequest("", is_probe=True), len(data)
    path = re.fullmatch(b"/cas/([0-9a-f]{64})", event.target.lower())
    span = re.fullmatch(rb"bytes=(\d{1,18})-(\d{1,18})?", dict(event.headers).get(b"range", b""))
    id = path[1].decode() if path and event.method in (b"GET", b"HEAD") else ""
    start = int(span[1]) if span else 0
    end = int(span[2]) + 1 if span and span[2] else None
    return ObjectRequest(id, start, end, wants_body=event.method != b"HEAD"), len(data)


def write_head(request: ObjectRequest, size: int, round_trip_s: float) -> tuple[bytes, range]:
    """Write the head of the response, and say which bytes its body is to have: all, if the range has none."""
    span = range(request.start, min(request.end or size, size)) or range(size)
    headers = (
        f'Content-Length: {len(span)}\r\nContent-Type: application/octet-stream\r\nEtag: "{request.id}"\r\n'
        f"Accept-Ranges: bytes\r\n{_server_timing(round_trip_s)}"
    )
    if len(span) == size:
        return _head(HTTPStatus.OK, headers), span
    content_range = f"Content-Range: bytes {span.start}-{span.stop - 1}/{size}"
    return _head(HTTPStatus.PARTIAL_CONTENT, f"{content_range}\r\n{headers}"), span


def write_probe_answer(round_trip_s: float) -> bytes:
    return _head(HTTPStatus.OK, f"Content-Length: 0\r\n{_server_timing(round_trip_s)}")


def _server_timing(round_trip_s: float) -> str:
    return f"Server-Timing: rtt;dur={round_trip_s * 1000:.2f}"


def write_refusal(status: HTTPStatus) -> bytes:
    return _head(status, "Content-Length: 0")


def _head(status: HTTPStatus, headers: str) -> bytes:
    return f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\nConnection: close\r\n\r\n".encode()


def _unparsed(parser: h11.Connection) -> bytes:
    data, _ = parser.trailing_data
    return data


def check_admitted(is_admitted: bool) -> None:
    if not is_admitted:
        raise ObjectWithheld("it denies this agent")


class ObjectResponse:
    """A parser of the HTTP response that a source sends.

    It gives the body from the byte `asked_from`, though a2ald starts again at 0. `size` is the object's, if
    that is known, and otherwise `bytes_max` bounds it. `asked_to` is the end of the range that was asked for,
    if it had one. `takes_ranges` and `round_trip_s` are what the head says, once the response `has_begun`.
    """

    def __init__(
        self, asked_from: int, size: int | None, bytes_max: int, asked_to: int | None = None
    ) -> None:
        self.size = size
        self.takes_ranges = False
        self.round_trip_s: float | None = None
        self.has_begun = False
        self.is_whole = False
        self._asked_from = asked_from
        self._asked_to = asked_to
        self._bytes_max = bytes_max if size is None else size
        self._position = 0  # in the object
        self._fed_bytes = 0
        self._end: int | None = None  # of the body in the object, if the head gave its length
        self._parser = h11.Connection(h11.CLIENT, HEAD_BYTES_MAX)
        # h11 reads a response only after it has sent a request.
        self._parser.send(h11.Request(method="GET", target="/", headers=[("Host", "cas")]))

    def feed(self, data: bytes) -> list[bytes]:
        """Take bytes, or none for the end, and return those of the body. It may raise `ObjectRefused`."""
        if self._end is not None:
            return self._take_counted(data, ended=not data)
        self._parser.receive_data(data)
        self._fed_bytes += len(data)
        pieces = []
        try:
            while not self.is_whole and (event := self._parser.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Response):
                    self._take_head(event)
                    if self._end is not None:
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
        assert self._end is not None
        if ended:
            raise ObjectRefused("its response is cut short")
        pieces = self._advance(data[: self._end - self._position])
        self.is_whole = self._position == self._end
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
            raise ObjectWithheld(_REASONS.get(status, f"it answered with status {status}"))
        self.has_begun = True
        self._position = 0 if status == HTTPStatus.OK else self._asked_from
        if b"content-length" in headers and b"transfer-encoding" not in headers:
            self._end = self._position + int(headers[b"content-length"])
            if status == HTTPStatus.OK or self._end != self._asked_to:
                self._take_size(self._end)
        if timing := re.fullmatch(rb"rtt;dur=(\d{1,6}(\.\d{1,6})?)", headers.get(b"server-timing", b"")):
            self.round_trip_s = float(timing[1]) / 1000
            self.takes_ranges = self._end is not None and headers.get(b"accept-ranges") == b"bytes"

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
