"""The `httpx2.Client` behind `agent.http_client()`: it hands each request to the agent's async client."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from functools import partial

import httpx2

from a2al import NodeClosed
from a2al.blocking._loop import Errands, Loop
from a2al.blocking._upload import Upload


def blocking_client(loop: Loop, inner: httpx2.AsyncClient) -> httpx2.Client:
    transport = _Transport(loop, inner)
    return httpx2.Client(transport=transport, base_url=inner.base_url, timeout=inner.timeout, trust_env=False)


class _Transport(httpx2.BaseTransport):
    def __init__(self, loop: Loop, inner: httpx2.AsyncClient) -> None:
        self._loop = loop
        self._inner = inner

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        body, task_scope = request.stream, Errands()
        if not isinstance(body, httpx2.ByteStream):
            assert isinstance(body, Iterable)
            body = _RequestBody(Upload(self._loop, body, task_scope))
        copy = httpx2.Request(
            request.method, request.url, headers=request.headers, stream=body, extensions=request.extensions
        )
        try:
            answer = self._loop.call(
                lambda: self._inner.send(copy, stream=True), httpx2.Response.aclose, task_scope
            )
        except NodeClosed as error:
            raise httpx2.ConnectError(str(error)) from error
        stream = _ResponseBody(self._loop, answer, task_scope)
        return httpx2.Response(
            answer.status_code, headers=answer.headers, stream=stream, extensions=answer.extensions
        )


class _RequestBody(httpx2.AsyncByteStream):
    def __init__(self, upload: Upload) -> None:
        self._upload = upload

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._upload


class _ResponseBody(httpx2.SyncByteStream):
    def __init__(self, loop: Loop, answer: httpx2.Response, task_scope: Errands) -> None:
        self._loop = loop
        self._answer = answer
        self._task_scope = task_scope

    def __iter__(self) -> Iterator[bytes]:
        read = partial(anext, self._answer.aiter_raw(), b"")
        try:
            while piece := self._loop.call(read, task_scope=self._task_scope):
                yield piece
        except NodeClosed as error:
            raise httpx2.ReadError(str(error)) from error

    def close(self) -> None:
        with suppress(NodeClosed):
            self._loop.call(self._answer.aclose)
