"""The `httpx2.Client` behind `agent.http_client()`: it hands each request to the agent's async client."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from functools import partial

import httpx2

from a2al import NodeClosed
from a2al.blocking._portal import CallerQueue, Portal, SyncUpload


def blocking_client(portal: Portal, inner: httpx2.AsyncClient) -> httpx2.Client:
    transport = _Transport(portal, inner)
    return httpx2.Client(transport=transport, base_url=inner.base_url, timeout=inner.timeout, trust_env=False)


class _Transport(httpx2.BaseTransport):
    """A blocking transport that sends each request through an async client, on the node's loop."""

    def __init__(self, portal: Portal, inner: httpx2.AsyncClient) -> None:
        self._portal = portal
        self._inner = inner

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        body = request.stream
        caller_queue = CallerQueue()
        if not isinstance(body, httpx2.ByteStream):
            assert isinstance(body, Iterable)
            body = _RequestBody(SyncUpload(self._portal, body, caller_queue))
        copy = httpx2.Request(
            request.method, request.url, headers=request.headers, stream=body, extensions=request.extensions
        )
        try:
            answer = self._portal.call(
                lambda: self._inner.send(copy, stream=True), httpx2.Response.aclose, caller_queue
            )
        except NodeClosed as error:
            raise httpx2.ConnectError(str(error)) from error
        stream = _ResponseBody(self._portal, answer, caller_queue)
        return httpx2.Response(
            answer.status_code, headers=answer.headers, stream=stream, extensions=answer.extensions
        )


class _RequestBody(httpx2.AsyncByteStream):
    """An upload in the form that httpx2 takes."""

    def __init__(self, upload: SyncUpload) -> None:
        self._upload = upload

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._upload


class _ResponseBody(httpx2.SyncByteStream):
    """An async response's body, read a piece at a time through the portal."""

    def __init__(self, portal: Portal, answer: httpx2.Response, caller_queue: CallerQueue) -> None:
        self._portal = portal
        self._answer = answer
        self._caller_queue = caller_queue

    def __iter__(self) -> Iterator[bytes]:
        read = partial(anext, self._answer.aiter_raw(), b"")
        try:
            while piece := self._portal.call(read, caller_queue=self._caller_queue):
                yield piece
        except NodeClosed as error:
            raise httpx2.ReadError(str(error)) from error

    def close(self) -> None:
        with suppress(NodeClosed):
            self._portal.call(self._answer.aclose)
