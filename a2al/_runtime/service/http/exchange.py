"""One HTTP request as its caller makes it, on a stream of its own."""

import re
from collections.abc import AsyncIterable

import anyio
import anyio.lowlevel
import h11
import httpx2

from a2al._base.arguments import as_bytes, quoted
from a2al._base.concurrency import BackgroundTasks, contain_cancellation
from a2al._base.errors import BadResponse, ConnectionLost
from a2al._net.stream import AsyncStream
from a2al._runtime.service.client import ServiceClient, refusal
from a2al.core.identity.aid import AID

HEAD_BYTES_MAX = 65_536
INTERIM_RESPONSES_MAX = 32
_BODY_PIECE_BYTES = 2**20
_PACKINGS = re.compile(rb"\b(?:gzip|deflate|br|zstd)\b", re.IGNORECASE)
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # the form of a method, and of a header's name
_HEADER_VALUE = re.compile(rb"(?:[^\0\s](?:[^\0\n\r\f\v]*[^\0\s])?)?")


class Exchange:
    """Call `start`, `read_head` and `read_body` in turn, and always `close`.

    The body is sent while the response is read, so a service may answer as it goes. No FIN is sent before
    the response is whole, because many servers take that for a caller that has gone.
    """

    channel: AsyncStream

    def __init__(self, request: httpx2.Request, peer: AID) -> None:
        """Raise `ValueError` if the request is not valid HTTP."""
        self._request = request
        self._peer = peer
        self._parser = h11.Connection(h11.CLIENT, HEAD_BYTES_MAX)
        self._upload: anyio.CancelScope | None = None
        self._upload_error: Exception | None = None
        self._sent = self._ended = False
        headers = [(name, value) for name, value in request.headers.raw if name.lower() != b"connection"]
        headers.append((b"Connection", b"close"))
        _check_headers(headers)
        try:
            head = h11.Request(method=request.method, target=request.url.raw_path, headers=headers)
            self._pieces = [self._parser.send(head)]
            if isinstance(request.stream, httpx2.ByteStream):
                self._pieces += [*self._frame(request.read()), self._parser.send(h11.EndOfMessage())]
                self._sent = True
        except h11.LocalProtocolError as error:
            raise ValueError(f"The request is not valid HTTP: {error}") from error

    @property
    def is_producing(self) -> bool:
        """Whether we are waiting for our own side to give more of the body."""
        return not self._sent and not self.channel.stream.unsent

    async def start(self, caller: ServiceClient, token: bytes, tasks: BackgroundTasks) -> None:
        """A safe request goes out with the admission. Any other waits for it, so it is never sent twice."""
        early = self._pieces.pop(0) if self._request.method in _SAFE_METHODS else b""
        self.channel = await caller.open(self._peer, token, early)
        for piece in self._pieces:
            self.channel.write(piece)
        self._pieces = []
        self.channel.push()
        if not self._sent:
            self._upload = anyio.CancelScope()
            tasks.start(self._send_body, self._upload)

    async def read_head(self) -> h11.Response:
        for _ in range(INTERIM_RESPONSES_MAX + 1):
            if isinstance(event := await self._next_event(HEAD_BYTES_MAX // 4), h11.Response):
                self._check_packing(event)
                return event
        raise BadResponse(f"{self._peer} gave no final HTTP response.", self._peer)

    async def read_body(self) -> bytes:
        """The next piece, or nothing at the end."""
        while not self._ended:
            if not isinstance(event := await self._next_event(_BODY_PIECE_BYTES), h11.Data):
                self._ended = True
            elif event.data:
                return bytes(event.data)
        return b""

    def close(self) -> None:
        """Short of both ends, this is a cancellation, which the peer's app sees as a disconnect."""
        if self._upload:
            self._upload.cancel()
        if self._ended and self._sent:
            self.channel.close()
        else:
            self.channel.abort()

    def _check_packing(self, head: h11.Response) -> None:
        """A few bytes, packed in layers, can take hours to unpack to nothing, which no size limit sees."""
        codings = b",".join(value for name, value in head.headers if name == b"content-encoding")
        if len(_PACKINGS.findall(codings)) > 1:
            raise BadResponse(f"The response from {self._peer} is compressed more than once.", self._peer)

    def _frame(self, data: bytes) -> list[bytes]:
        return (self._parser.send_with_data_passthrough(h11.Data(data=data)) or []) if data else []

    async def _send_body(self, scope: anyio.CancelScope) -> None:
        try:
            with scope, contain_cancellation():
                assert isinstance(self._request.stream, AsyncIterable)
                async for data in self._request.stream:
                    for piece in self._frame(as_bytes(data, "content")):
                        self.channel.write(piece)
                    try:
                        await self.channel.drain()
                    except ConnectionLost:
                        return  # the peer has heard enough, and its response says why
                    await anyio.lowlevel.checkpoint()
                self.channel.write(self._parser.send(h11.EndOfMessage()))
                self._sent = True
        except Exception as error:  # noqa: BLE001, because the user's own failure is raised again by the reader
            wrong_length = isinstance(error, h11.LocalProtocolError)
            self._upload_error = (
                ValueError(f"The request is not valid HTTP: {error}") if wrong_length else error
            )
            self.channel.abort()

    async def _next_event(self, max_bytes: int) -> object:
        try:
            while (event := self._parser.next_event()) is h11.NEED_DATA:
                self._parser.receive_data(await self.channel.receive(max_bytes))
        except ConnectionLost as error:
            raise self._upload_error or refusal(self.channel) or error from None
        except h11.RemoteProtocolError as error:
            if self._parser.trailing_data[1]:
                raise ConnectionLost(
                    f"{self._peer} ended the stream before its response was whole.", self._peer
                ) from error
            raise BadResponse(f"{self._peer} did not answer in HTTP: {error}", self._peer) from error
        return event


def _check_headers(headers: list[tuple[bytes, bytes]]) -> None:
    """h11 would refuse the same, but its error repeats the header, which may be a credential."""
    for name, value in headers:
        if not TOKEN.fullmatch(name.decode("latin-1")):
            raise ValueError("The request is not valid HTTP: a name in `headers` is not a single word.")
        if not _HEADER_VALUE.fullmatch(value):
            raise ValueError(
                f"The request is not valid HTTP: the value of {quoted(name.decode())} in `headers` "
                "has a line break, or white space around it."
            )
