"""The caller's side of HTTP: one request on a stream of its own, and `Agent.fetch` on top of that."""

import re
from collections.abc import AsyncIterable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import anyio
import anyio.lowlevel
import h11
import httpx2

from a2al._base.arguments import as_bytes, quoted, text
from a2al._base.concurrency import BackgroundTasks, contain_cancellation
from a2al._base.errors import BadResponse, ConnectionLost
from a2al._net.stream import AsyncStream
from a2al._runtime.service.client import ServiceClient, refusal
from a2al.core.errors import TooLarge
from a2al.core.identity.aid import AID

HEAD_BYTES_MAX = 65_536
INTERIM_RESPONSES_MAX = 32
_BODY_PIECE_BYTES = 2**20
_COMPRESSIONS = re.compile(rb"\b(?:gzip|deflate|br|zstd)\b", re.IGNORECASE)
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_HTTP_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # the form of a method, and of a header's name
_HEADER_VALUE = re.compile(rb"(?:[^\0\s](?:[^\0\n\r\f\v]*[^\0\s])?)?")


class HttpExchange:
    """One HTTP/1.1 request and its response.

    Call `start`, `read_head` and `read_body` in turn, and always `close`.

    The body is sent while the response is read, so a service may answer as it goes. No FIN is sent before
    the response is whole, because many servers take that for a caller that has gone.
    """

    stream: AsyncStream

    def __init__(self, request: httpx2.Request, peer: AID) -> None:
        """Raise `ValueError` if the request is not valid HTTP."""
        self._request = request
        self._peer = peer
        self._parser = h11.Connection(h11.CLIENT, HEAD_BYTES_MAX)
        self._upload: anyio.CancelScope | None = None
        self._upload_error: Exception | None = None
        self._is_request_sent = False
        self._is_response_read = False
        headers = [(name, value) for name, value in request.headers.raw if name.lower() != b"connection"]
        headers.append((b"Connection", b"close"))
        _check_headers(headers)
        try:
            head = h11.Request(method=request.method, target=request.url.raw_path, headers=headers)
            self._pieces = [self._parser.send(head)]
            if isinstance(request.stream, httpx2.ByteStream):
                self._pieces += [*self._frame(request.read()), self._parser.send(h11.EndOfMessage())]
                self._is_request_sent = True
        except h11.LocalProtocolError as error:
            raise ValueError(f"The request is not valid HTTP: {error}") from error

    @property
    def is_producing(self) -> bool:
        """Whether we are waiting for our own side to give more of the body."""
        return not self._is_request_sent and not self.stream.raw.unsent

    async def start(self, client: ServiceClient, token: bytes, tasks: BackgroundTasks) -> None:
        """Open the stream and begin to send the request.

        A safe request goes out with the admission. Any other waits for it, so that it is never sent twice.
        """
        early = self._pieces.pop(0) if self._request.method in _SAFE_METHODS else b""
        self.stream = await client.open(self._peer, token, early)
        for piece in self._pieces:
            self.stream.write(piece)
        self._pieces = []
        self.stream.push()
        if not self._is_request_sent:
            self._upload = anyio.CancelScope()
            tasks.start(self._send_body, self._upload)

    async def read_head(self) -> h11.Response:
        for _ in range(INTERIM_RESPONSES_MAX + 1):
            event = await self._next_event(HEAD_BYTES_MAX // 4)
            if isinstance(event, h11.Response):
                self._check_compression(event)
                return event
        raise BadResponse(f"{self._peer} gave no final HTTP response.", self._peer)

    async def read_body(self) -> bytes:
        """Read the next piece of the response's body, which is empty at the end."""
        while not self._is_response_read:
            event = await self._next_event(_BODY_PIECE_BYTES)
            if not isinstance(event, h11.Data):
                self._is_response_read = True
            elif event.data:
                return bytes(event.data)
        return b""

    def close(self) -> None:
        """End the stream. Unless both messages are whole, the peer's app sees that as a disconnect."""
        if self._upload:
            self._upload.cancel()
        if self._is_response_read and self._is_request_sent:
            self.stream.close()
        else:
            self.stream.abort()

    def _check_compression(self, head: h11.Response) -> None:
        """Refuse layers of compression. They can take hours to unpack to nothing, unseen by a size limit."""
        codings = b",".join(value for name, value in head.headers if name == b"content-encoding")
        if len(_COMPRESSIONS.findall(codings)) > 1:
            raise BadResponse(f"The response from {self._peer} is compressed more than once.", self._peer)

    def _frame(self, data: bytes) -> list[bytes]:
        if not data:
            return []
        return self._parser.send_with_data_passthrough(h11.Data(data=data)) or []

    async def _send_body(self, scope: anyio.CancelScope) -> None:
        try:
            with scope, contain_cancellation():
                assert isinstance(self._request.stream, AsyncIterable)
                async for data in self._request.stream:
                    for piece in self._frame(as_bytes(data, "content")):
                        self.stream.write(piece)
                    try:
                        await self.stream.drain()
                    except ConnectionLost:
                        return  # the peer has heard enough, and its response says why
                    await anyio.lowlevel.checkpoint()
                self.stream.write(self._parser.send(h11.EndOfMessage()))
                self._is_request_sent = True
        except Exception as error:  # noqa: BLE001, because the user's own failure is raised again by the reader
            if isinstance(error, h11.LocalProtocolError):  # the body is not as long as its header says
                self._upload_error = ValueError(f"The request is not valid HTTP: {error}")
            else:
                self._upload_error = error
            self.stream.abort()

    async def _next_event(self, max_bytes: int) -> object:
        try:
            while (event := self._parser.next_event()) is h11.NEED_DATA:
                self._parser.receive_data(await self.stream.receive(max_bytes))
        except ConnectionLost as error:
            raise self._upload_error or refusal(self.stream) or error from None
        except h11.RemoteProtocolError as error:
            _, has_ended = self._parser.trailing_data
            if has_ended:
                raise ConnectionLost(
                    f"{self._peer} ended the stream before its response was whole.", self._peer
                ) from error
            raise BadResponse(f"{self._peer} did not answer in HTTP: {error}", self._peer) from error
        return event


def _check_headers(headers: list[tuple[bytes, bytes]]) -> None:
    """Refuse a bad header before h11 does, since its error repeats the header, which may be a credential."""
    for name, value in headers:
        if not _HTTP_TOKEN.fullmatch(name.decode("latin-1")):
            raise ValueError("The request is not valid HTTP: a name in `headers` is not a single word.")
        if not _HEADER_VALUE.fullmatch(value):
            raise ValueError(
                f"The request is not valid HTTP: the value of {quoted(name.decode())} in `headers` "
                "has a line break, or white space around it."
            )


def build_request(
    peer: AID, path: str, method: str | None, headers: Any, params: Any, content: Any, json: Any
) -> httpx2.Request:
    """Check the arguments of `Agent.fetch`, and make the request from them."""
    if content is not None and json is not None:
        raise ValueError("Give `content` or `json`, not both.")
    if not isinstance(content, str | bytes | None) and not hasattr(content, "__aiter__"):
        raise TypeError(
            f"`content` is text, bytes or an async iterable of bytes, not {type(content).__name__}."
        )
    if text(path, "path").lower().startswith(("a2al://", "http://", "https://")):
        raise ValueError("`path` is a URL. Give only its path, or use `http_client()`.")
    if method is not None and not _HTTP_TOKEN.fullmatch(text(method, "method")):
        raise ValueError(f"`method` is a word such as 'PUT', not {quoted(method)}.")
    method = method or ("GET" if content is None and json is None else "POST")
    try:
        url = _url(peer, path)
    except httpx2.InvalidURL as error:
        raise ValueError(f"{quoted(path)} is not a path: {error}") from error
    if params is not None:
        url = url.copy_merge_params(params if isinstance(params, str | bytes) else _checked_params(params))
    if isinstance(content, str):
        text(content, "content")
    headers = _checked_headers(headers)
    try:
        return httpx2.Request(method, url, headers=headers, content=content, json=json)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"`json` cannot be written as JSON: {error}.") from None


def _read_pairs(given: Any, name: str) -> list[tuple[Any, Any]]:
    if isinstance(given, httpx2.Headers):
        return list(given.raw)
    if isinstance(given, httpx2.QueryParams):
        return given.multi_items()
    items = given.items() if isinstance(given, Mapping) else given
    if isinstance(items, Iterable) and not isinstance(items, str | bytes):
        pairs = list(items)
        if all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            return [(key, value) for key, value in pairs]
    raise TypeError(f"`{name}` is a mapping or a list of pairs, and this {type(given).__name__} is neither.")


def _checked_params(params: Any) -> list[tuple[Any, Any]]:
    """Flatten `params`. A list repeats its name, and anything deeper would be sent as its `repr`."""
    query = []
    for name, given in _read_pairs(params, "params"):
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, Iterable) and not isinstance(value, str):
                raise TypeError(f"A value in `params` is text or a number, not {type(value).__name__}.")
            query.append((name, value))
    return query


def _checked_headers(given: Any) -> list[tuple[Any, Any]]:
    headers = [] if given is None else _read_pairs(given, "headers")
    for name, value in headers:
        if not (isinstance(name, str | bytes) and isinstance(value, str | bytes)):
            raise TypeError(f"The names and values in `headers` are text, and that of {quoted(name)} is not.")
        if any(isinstance(part, str) and not part.isascii() for part in (name, value)):
            raise ValueError(f"Text in `headers` is ASCII, and that of {quoted(name)} is not. Encode it.")
    return headers


async def fetch(
    request: httpx2.Request,
    peer: AID,
    token: bytes,
    client: ServiceClient,
    tasks: BackgroundTasks,
    *,
    timeout: float | None,
    max_bytes: int | None,
) -> httpx2.Response:
    """Make the request and read the whole of its response, within a time and a size."""
    exchange = HttpExchange(request, peer)
    with anyio.move_on_after(timeout):
        await exchange.start(client, token, tasks)
        try:
            head = await exchange.read_head()
            pieces = []
            size = 0
            while piece := await exchange.read_body():
                pieces.append(piece)
                size += len(piece)
                _check_size(size, max_bytes, peer)
        finally:
            exchange.close()
        return _decoded_response(request, head, b"".join(pieces), max_bytes, peer)
    raise TimeoutError(
        f"{peer} did not finish answering in {timeout} s. Raise `timeout`, or lift it with None."
    )


def response_to(request: httpx2.Request, head: h11.Response, **body: Any) -> httpx2.Response:
    """Make an httpx2 response from the head that h11 read."""
    extensions = {"http_version": b"HTTP/" + head.http_version, "reason_phrase": head.reason}
    headers = head.headers.raw_items()
    return httpx2.Response(head.status_code, headers=headers, request=request, extensions=extensions, **body)


@lru_cache(256)
def _url(peer: AID, path: str) -> httpx2.URL:
    return httpx2.URL(f"a2al://{peer}/{path.removeprefix('/')}")


def _decoded_response(
    request: httpx2.Request, head: h11.Response, body: bytes, max_bytes: int | None, peer: AID
) -> httpx2.Response:
    try:
        if max_bytes is not None and any(name == b"content-encoding" for name, _ in head.headers):
            # A small body can unpack to any size, so it is measured before it is kept.
            size = 0
            for piece in response_to(request, head, stream=httpx2.ByteStream(body)).iter_bytes():
                size += len(piece)
                _check_size(size, max_bytes, peer)
        response = response_to(request, head, stream=httpx2.ByteStream(body))
        response.read()
    except httpx2.DecodingError as error:
        raise BadResponse(f"The response from {peer} cannot be unpacked: {error}", peer) from error
    return response


def _check_size(size: int, max_bytes: int | None, peer: AID) -> None:
    if max_bytes is not None and size > max_bytes:
        raise TooLarge(
            f"The response from {peer} is at least {size} bytes and the limit is {max_bytes}. "
            "Raise `max_bytes`, or stream it with `http_client()`.",
            size,
            max_bytes,
        )
