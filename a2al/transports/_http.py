"""One small HTTP exchange with a router or a credential service."""

from collections.abc import Mapping

import anyio
import httpx2

TIMEOUT_S = 5.0


async def request(
    method: str, url: str, headers: Mapping[str, str], body: bytes, bytes_max: int
) -> tuple[int, bytes]:
    """Make a request, and return the status and the body, or raise `OSError`.

    It follows no redirect and uses no proxy.

    The URL and the headers may hold a secret. So errors leave them out, and httpx2's client, which logs
    each URL, is bypassed.
    """
    answer = b""
    headers = {"Accept-Encoding": "identity", **headers}
    try:
        outgoing = httpx2.Request(method, url, headers=headers, content=body)
        with anyio.fail_after(TIMEOUT_S):
            async with httpx2.AsyncHTTPTransport(verify=outgoing.url.scheme == "https") as transport:
                response = await transport.handle_async_request(outgoing)
                with anyio.CancelScope() as reading:  # a `break` would strand httpx2's generators
                    async for piece in response.aiter_raw():
                        answer += piece
                        if len(answer) > bytes_max:
                            reading.cancel()
    except Exception as error:  # noqa: BLE001, at the boundary of an exchange whose URL a router may choose
        raise OSError(f"an HTTP request failed with {type(error).__name__}") from None
    if len(answer) > bytes_max:
        raise OSError(f"an HTTP answer was over {bytes_max} bytes")
    return response.status_code, answer
