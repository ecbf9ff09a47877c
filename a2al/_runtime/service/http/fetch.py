"""`agent.fetch`: one request, with the whole of its response, within a time and a size."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import anyio
import h11
import httpx2

from a2al._base.arguments import quoted, text
from a2al._base.concurrency import BackgroundTasks
from a2al._base.errors import BadResponse
from a2al._runtime.service.client import ServiceClient
from a2al._runtime.service.http.exchange import TOKEN, Exchange
from a2al.core.errors import TooLarge
from a2al.core.identity.aid import AID


def build_request(
    peer: AID, path: str, method: str | None, headers: Any, params: Any, content: Any, json: Any
) -> httpx2.Request:
    if content is not None and json is not None:
        raise ValueError("Give `content` or `json`, not both.")
    if not isinstance(content, str | bytes | None) and not hasattr(content, "__aiter__"):
        raise TypeError(
            f"`content` is text, bytes or an async iterable of bytes, not {type(content).__name__}."
        )
    if text(path, "path").lower().startswith(("a2al://", "http://", "https://")):
        raise ValueError("`path` is a URL. Give only its path, or use `http_client()`.")
    if method is not None and not TOKEN.fullmatch(text(method, "method")):
        raise ValueError(f"`method` is a word such as 'PUT', not {quoted(method)}.")
    method = method or ("GET" if content is None and json is None else "POST")
    try:
        url = _url(peer, path)
    except httpx2.InvalidURL as error:
        raise ValueError(f"{quoted(path)} is not a path: {error}") from error
    if params is not None:
        url = url.copy_merge_params(params if isinstance(params, str | bytes) else _query(params))
    if isinstance(content, str):
        text(content, "content")
    headers = _headers(headers)
    try:
        return httpx2.Request(method, url, headers=headers, content=content, json=json)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"`json` cannot be written as JSON: {error}.") from None


def _pairs(given: Any, name: str) -> list[tuple[Any, Any]]:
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


def _query(params: Any) -> list[tuple[Any, Any]]:
    """A list of values repeats its name. Anything nested would be sent as Python's `repr` of it."""
    query = []
    for name, given in _pairs(params, "params"):
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, Iterable) and not isinstance(value, str):
                raise TypeError(f"A value in `params` is text or a number, not {type(value).__name__}.")
            query.append((name, value))
    return query


def _headers(given: Any) -> list[tuple[Any, Any]]:
    headers = [] if given is None else _pairs(given, "headers")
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
    caller: ServiceClient,
    tasks: BackgroundTasks,
    *,
    timeout: float | None,
    max_bytes: int | None,
) -> httpx2.Response:
    exchange = Exchange(request, peer)
    with anyio.move_on_after(timeout):
        await exchange.start(caller, token, tasks)
        try:
            head, pieces, size = await exchange.read_head(), [], 0
            while piece := await exchange.read_body():
                pieces.append(piece)
                _check_size(size := size + len(piece), max_bytes, peer)
        finally:
            exchange.close()
        return _response(request, head, b"".join(pieces), max_bytes, peer)
    raise TimeoutError(
        f"{peer} did not finish answering in {timeout} s. Raise `timeout`, or lift it with None."
    )


def response_to(request: httpx2.Request, head: h11.Response, **body: Any) -> httpx2.Response:
    extensions = {"http_version": b"HTTP/" + head.http_version, "reason_phrase": head.reason}
    headers = head.headers.raw_items()
    return httpx2.Response(head.status_code, headers=headers, request=request, extensions=extensions, **body)


@lru_cache(256)
def _url(peer: AID, path: str) -> httpx2.URL:
    return httpx2.URL(f"a2al://{peer}/{path.removeprefix('/')}")


def _response(
    request: httpx2.Request, head: h11.Response, body: bytes, max_bytes: int | None, peer: AID
) -> httpx2.Response:
    try:
        if max_bytes is not None and any(name == b"content-encoding" for name, _ in head.headers):
            # A small body can unpack to any size, so it is measured before it is kept.
            size = 0
            for piece in response_to(request, head, stream=httpx2.ByteStream(body)).iter_bytes():
                _check_size(size := size + len(piece), max_bytes, peer)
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
