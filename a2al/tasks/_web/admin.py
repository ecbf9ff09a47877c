"""The owner's routes, each behind `X-Admin-Token`."""

import csv
import hashlib
import hmac
import io
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from a2al.tasks._books.ledger import COLUMNS
from a2al.tasks._errors import Refused
from a2al.tasks._shop import Shop
from a2al.tasks._web import reading
from a2al.tasks._wire import KeyRequest

Line = dict[str, Any]

PIECE_CHARACTERS = 64 * 1024
_FORMULA_MARKS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def routes(shop: Shop, token: str) -> list[Route]:
    def route(method: str, path: str, handler: Callable[[Request], Awaitable[Response]]) -> Route:
        async def guarded(request: Request) -> Response:
            if not hmac.compare_digest(_hash(request.headers.get("x-admin-token", "")), _hash(token)):
                raise Refused("This needs the seller's secret, as `X-Admin-Token`.", "unauthorized", 401)
            (response := await handler(request)).headers.update(reading.PRIVATE)
            return response

        return Route(path, guarded, methods=[method])

    async def stats(request: Request) -> Response:
        return JSONResponse(await shop.stats())

    async def kill(request: Request) -> Response:
        await shop.kill()
        return JSONResponse({"paused": "killed"})

    async def resume(request: Request) -> Response:
        await shop.resume()
        return JSONResponse({"paused": None})

    async def issue_key(request: Request) -> Response:
        asked = await reading.body(request, KeyRequest)
        try:
            key = await shop.issue_key(asked.name, on_account=asked.on_account)
        except ValueError as error:
            raise Refused(str(error), "bad_request", 400) from None
        return JSONResponse({**asked.model_dump(), "key": key}, 201)

    async def revoke_key(request: Request) -> Response:
        try:
            await shop.revoke_key(request.path_params["name"])
        except LookupError as error:
            raise Refused(str(error), "unknown_key", 404) from None
        return Response(status_code=204)

    async def export(request: Request) -> Response:
        if (name := request.query_params.get("format", "jsonl")) not in _FORMATS:
            raise Refused(f"`format` is jsonl, json or csv, not {name!r:.40}.", "bad_request", 400)
        media_type, start, write, end = _FORMATS[name]
        headers = {"content-disposition": f'attachment; filename="ledger.{name}"'}
        return StreamingResponse(
            _pieces(shop.ledger(), start, write, end), headers=headers, media_type=media_type
        )

    return [
        route("GET", "/v1/admin/stats", stats),
        route("POST", "/v1/admin/kill", kill),
        route("POST", "/v1/admin/resume", resume),
        route("POST", "/v1/admin/keys", issue_key),
        route("DELETE", "/v1/admin/keys/{name}", revoke_key),
        route("GET", "/v1/ledger/export", export),
    ]


async def _pieces(
    lines: AsyncIterator[Line], start: str, write: Callable[[Line], str], end: str
) -> AsyncIterator[str]:
    piece = start
    async for line in lines:
        piece += write(line)
        if len(piece) >= PIECE_CHARACTERS:
            yield piece
            piece = ""
    yield piece + end


def _row(cells: Iterable[object]) -> str:
    """Every cell is quoted, for spreadsheets that split on other marks, and none can begin a formula."""
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(
        f"'{cell}"
        if isinstance(cell, str) and (cell.startswith(_FORMULA_MARKS) or cell[:1].isspace())
        else cell
        for cell in cells
    )
    return text.getvalue()


def _hash(token: str) -> bytes:
    """So that the time taken does not show the secret's length either."""
    return hashlib.sha256(token.encode()).digest()


_FORMATS: dict[str, tuple[str, str, Callable[[Line], str], str]] = {
    "jsonl": ("application/jsonl", "", lambda line: json.dumps(line) + "\n", ""),
    "json": (
        "application/json",
        "[",
        lambda line: "," * (line["seq"] > 1) + "\n" + json.dumps(line),
        "\n]\n",
    ),
    # The byte order mark is how Excel knows UTF-8.
    "csv": ("text/csv", "\ufeff" + _row(COLUMNS), lambda line: _row(line[name] for name in COLUMNS), ""),
}
