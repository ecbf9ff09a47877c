"""The caller's side of HTTP: one request on a stream of its own, and `Agent.fetch` on top of that."""

import re
from collections.abc import AsyncIterable, Iterable, Mapping
from functools import lru_cache
from json import JSONEncoder
from typing import Any, NoReturn

import anyio
import anyio.lowlevel
import httpx2

from a2al._base.arguments import as_bytes, quoted, text
from a2al._base.concurrency import BackgroundTasks, contain_cancellation
from a2al._base.errors import BadResponse, ConnectionLost
from a2al._base.telemetry import NOT_TRACED
from a2al._net.stream import AsyncStream
from a2al._runtime.service.client import ServiceClient, refusal
from a2al._runtime.service.http_monitoring import OutgoingCall, begin_call
from a2al.core.errors import TooLarge
from a2al.core.http.heads import TOKEN, BadMessage, MessageCutShort, ResponseHead
from a2al.core.http.reading import MessageReader
from a2al.core.http.writing import InvalidMessage, write_request
from a2al.core.identity.aid import AID

INTERIM_RESPONSES_MAX = 32
_HEAD_PIECE_BYTES = 16_384
_BODY_PIECE_BYTES = 2**20
_COMPRESSIONS = re.compile(rb"\b(?:gzip|deflate|br|zstd)\b", re.IGNORECASE)
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_encode_json = JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode
_HTTP_TOKEN = re.compile(TOKEN.decode(), re.ASCII)


class HttpExchange:
    """One HTTP/1.1 request and its response.

    Call `start`, `read_head` and `read_body` in turn, and always `close`.

    A body that is whole is written with the head. Any other is sent by a task while the response is read, so
    a service may answer as it goes. No FIN is sent before the response is whole, because many servers take
    that for a caller that has gone.
    """

    stream: AsyncStream

    def __init__(self, request: httpx2.Request, peer: AID, call: OutgoingCall | None = None) -> None:
        """Raise `ValueError` if the request is not valid HTTP. Whoever began the `call` must end it."""
        self.call = call
        self.may_have_run = False  # though it is not safe to repeat, and has not been admitted
        self._request = request
        self._peer = peer
        self._reader = MessageReader()
        self._upload: anyio.CancelScope | None = None
        self._upload_error: Exception | None = None
        self._is_request_sent = False
        self._is_response_read = False
        try:
            head, self._body = write_request(
                request.method.encode(), request.url.raw_path, call.headers if call else request.headers.raw
            )
            self._pieces = [head]
            if isinstance(request.stream, httpx2.ByteStream):
                self._pieces += self._body.write(request.read()) + self._body.end()
                self._is_request_sent = True
        except InvalidMessage as error:
            raise _invalid_request(error) from None

    @property
    def is_producing(self) -> bool:
        """Whether we are waiting for our own side to give more of the body."""
        return not self._is_request_sent and not self.stream.raw.unsent

    async def start(self, client: ServiceClient, token: bytes, tasks: BackgroundTasks) -> None:
        """Open the stream and begin to send the request."""
        runs_once = self._request.method not in _SAFE_METHODS
        self.stream = await client.open(
            self._peer, token, self._pieces, runs_once=runs_once, on_sent=self._handle_sent
        )
        self.stream.set_has_request(True)
        self._pieces = []
        if not self._is_request_sent:
            self._upload = anyio.CancelScope()
            tasks.start(self._send_body, self._upload)

    async def read_head(self) -> ResponseHead:
        try:
            for _ in range(INTERIM_RESPONSES_MAX + 1):
                while (head := self._reader.read_response(self._request.method)) is None:
                    self._reader.feed(await self.stream.receive(_HEAD_PIECE_BYTES))
                if head.status >= 200:
                    if self.call:
                        self.call.handle_response(head.status, self.stream.connection.local)
                    self._check_compression(head)
                    return head
                if head.status == 101:  # what follows is in another protocol
                    break
        except (ConnectionLost, BadMessage) as error:
            self._fail(error)
        raise BadResponse(f"{self._peer} gave no final HTTP response.", self._peer)

    async def read_body(self) -> bytes:
        """Read the next piece of the response's body, which is empty at the end."""
        reader = self._reader
        try:
            while not (piece := reader.read_body()) and not reader.is_whole:
                reader.feed(await self.stream.receive(_BODY_PIECE_BYTES))
        except (ConnectionLost, BadMessage) as error:
            self._fail(error)
        self._is_response_read = not piece
        return piece

    def close(self) -> None:
        """End the stream. Unless both messages are whole, the peer's app sees that as a disconnect."""
        if self._upload:
            self._upload.cancel()
        if self._is_response_read and self._is_request_sent:
            self.stream.close()
        else:
            self.stream.abort()

    def _handle_sent(self) -> None:
        self.may_have_run = True

    def _check_compression(self, head: ResponseHead) -> None:
        """Refuse layers of compression. They can take hours to unpack to nothing, unseen by a size limit."""
        codings = head.values.get(b"content-encoding")
        if codings and len(_COMPRESSIONS.findall(codings)) > 1:
            raise BadResponse(f"The response from {self._peer} is compressed more than once.", self._peer)

    async def _send_body(self, scope: anyio.CancelScope) -> None:
        try:
            with scope, contain_cancellation():
                assert isinstance(self._request.stream, AsyncIterable)
                async for data in self._request.stream:
                    self.stream.write_all(self._body.write(as_bytes(data, "content")))
                    try:
                        await self.stream.drain()
                    except ConnectionLost:
                        return  # the peer has heard enough, and its response says why
                    await anyio.lowlevel.checkpoint()
                self.stream.write_all(self._body.end())
                self._is_request_sent = True
        except Exception as error:  # noqa: BLE001, because the user's own failure is raised again by the reader
            self._upload_error = _invalid_request(error) if isinstance(error, InvalidMessage) else error
            self.stream.abort()

    def _fail(self, error: ConnectionLost | BadMessage) -> NoReturn:
        """Raise the public error for a response that could not be read."""
        peer = self._peer
        if isinstance(error, ConnectionLost):
            raise self._upload_error or refusal(self.stream) or error from None
        if isinstance(error, MessageCutShort):
            raise ConnectionLost(f"{peer} ended the stream before its response was whole.", peer) from error
        raise BadResponse(f"{peer} did not answer in HTTP: {error}.", peer) from error


def _invalid_request(error: InvalidMessage) -> ValueError:
    return ValueError(f"The request is not valid HTTP: {error}.")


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
        if not headers and (json is not None or (content and isinstance(content, bytes))):
            return _plain_request(method, url, content, json)
        return httpx2.Request(method, url, headers=headers, content=content, json=json)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"`json` cannot be written as JSON: {error}.") from None


def _plain_request(method: str, url: httpx2.URL, content: bytes, json: Any) -> httpx2.Request:
    """Make the request that httpx2 would, in a quarter of the time, when there are no headers to merge."""
    if json is not None:
        content = _encode_json(json).encode()
    headers = [(b"Host", url.raw_host), (b"Content-Length", b"%d" % len(content))]
    if json is not None:
        headers.append((b"Content-Type", b"application/json"))
    return httpx2.Request(method, url, headers=headers, stream=httpx2.ByteStream(content))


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
    call = begin_call(request, peer)
    with call or NOT_TRACED:
        exchange = HttpExchange(request, peer, call)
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
        warning = "" if request.method in _SAFE_METHODS else ", and may have acted on the request"
        raise TimeoutError(
            f"{peer} did not finish answering in {timeout} s{warning}. Raise `timeout`, or lift it with None."
        )


def response_to(request: httpx2.Request, head: ResponseHead, **body: Any) -> httpx2.Response:
    """Make an httpx2 response that has this head."""
    extensions = {"http_version": b"HTTP/" + head.version, "reason_phrase": head.reason}
    return httpx2.Response(head.status, headers=head.headers, request=request, extensions=extensions, **body)


@lru_cache(256)
def _url(peer: AID, path: str) -> httpx2.URL:
    return httpx2.URL(f"a2al://{peer}/{path.removeprefix('/')}")


def _decoded_response(
    request: httpx2.Request, head: ResponseHead, body: bytes, max_bytes: int | None, peer: AID
) -> httpx2.Response:
    try:
        if max_bytes is not None and b"content-encoding" in head.values:
            # A small body can unpack to any size, so it is measured before it is kept.
            size = 0
            for piece in response_to(request, head, stream=httpx2.ByteStream(body)).iter_bytes():
                size += len(piece)
                _check_size(size, max_bytes, peer)
        response = response_to(request, head, stream=httpx2.ByteStream(body))
        if b"content-encoding" not in head.values:
            # `read` would pass it through three generators to find nothing to unpack. If httpx2 ever keeps
            # its content elsewhere, it will do just that.
            response._content = body
            response._num_bytes_downloaded = len(body)
        response.read()
        response.is_closed = response.is_stream_consumed = True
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
