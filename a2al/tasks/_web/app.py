"""A seller's ASGI app: all its routes put together, and the admin's, which are behind `X-Admin-Token`."""

import csv
import hashlib
import hmac
import io
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any

from attrs import frozen
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from a2al import NodeClosed, StorageFailed
from a2al._app_support.http_serving import PRIVATE_HEADERS
from a2al.tasks._db.shop import LEDGER_COLUMNS
from a2al.tasks._errors import Refused
from a2al.tasks._seller.context import SellerContext
from a2al.tasks._seller.delivery import ResultDelivery
from a2al.tasks._seller.intake import OrderIntake, PaymentNeeded
from a2al.tasks._seller.shop import Shop
from a2al.tasks._web import buying, catalogue
from a2al.tasks._web.tools import McpTools
from a2al.tasks._wire import KeyRequest

Line = dict[str, Any]

PIECE_CHARACTERS = 64 * 1024
_FORMULA_MARKS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")

logger = logging.getLogger("a2al.tasks")


def make_app(
    context: SellerContext, intake: OrderIntake, delivery: ResultDelivery, admin_token: str, shop: Shop
) -> Starlette:
    # Escapes and white space make a request larger than the canonical form, to which the cap applies.
    body_bytes_max = 4 * max(one.limits.input_bytes for one in context.terms.services.values()) + 16 * 1024
    routes = [
        *buying.buyer_routes(context, intake, delivery),
        *catalogue.routes(context),
        *_admin_routes(shop, admin_token),
        Route("/mcp", McpTools(context, intake, delivery, body_bytes_max)),
    ]
    handlers = dict.fromkeys([Refused, HTTPException, ClientDisconnect, NodeClosed, StorageFailed], _explain)
    return Starlette(routes=routes, exception_handlers=handlers, max_body_size=body_bytes_max)


async def _explain(request: Request, error: Exception) -> Response:
    """Turn an error into a response with a code and a message."""
    match error:
        case PaymentNeeded():
            return buying.payment_required_response(request, error)
        case Refused():
            return _problem(error.status, error.code, str(error))
        case HTTPException(status_code=413):
            return _problem(
                413, "input_too_large", "The request is larger than any service takes.", error.headers
            )
        case HTTPException():
            code = error.detail.lower().replace(" ", "_")
            message = f"{error.detail}. /llms.txt explains this seller."
            return _problem(error.status_code, code, message, error.headers)
        case ClientDisconnect():
            return Response(status_code=400)
        case _:
            logger.error("A request could not be served: %s", error)
            return _problem(503, "unavailable", "The seller cannot reach its database. Try again.")


def _problem(status: int, code: str, message: str, more_headers: Mapping[str, str] | None = None) -> Response:
    headers = {**PRIVATE_HEADERS, **(more_headers or {})}
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    return JSONResponse({"error": code, "message": message}, status, headers)


def _admin_routes(shop: Shop, token: str) -> list[Route]:
    def route(method: str, path: str, handler: Callable[[Request], Awaitable[Response]]) -> Route:
        async def guarded(request: Request) -> Response:
            if not hmac.compare_digest(_hash(request.headers.get("x-admin-token", "")), _hash(token)):
                raise Refused("This needs the seller's secret, as `X-Admin-Token`.", "unauthorized", 401)
            response = await handler(request)
            response.headers.update(PRIVATE_HEADERS)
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
        asked = await buying.read_body(request, KeyRequest)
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
        name = request.query_params.get("format", "jsonl")
        if name not in _FORMATS:
            raise Refused(f"`format` is jsonl, json or csv, not {name!r:.40}.", "bad_request", 400)
        form = _FORMATS[name]
        headers = {"content-disposition": f'attachment; filename="ledger.{name}"'}
        return StreamingResponse(_pieces(shop.ledger(), form), headers=headers, media_type=form.media_type)

    return [
        route("GET", "/v1/admin/stats", stats),
        route("POST", "/v1/admin/kill", kill),
        route("POST", "/v1/admin/resume", resume),
        route("POST", "/v1/admin/keys", issue_key),
        route("DELETE", "/v1/admin/keys/{name}", revoke_key),
        route("GET", "/v1/ledger/export", export),
    ]


@frozen
class _ExportFormat:
    """One way to write the ledger: `start`, then what `write` makes of each line, and then `end`."""

    media_type: str
    write: Callable[[Line], str]
    start: str = ""
    end: str = ""


async def _pieces(lines: AsyncIterator[Line], form: _ExportFormat) -> AsyncIterator[str]:
    """Write the ledger in large pieces, each of which is sent as one."""
    piece = form.start
    async for line in lines:
        piece += form.write(line)
        if len(piece) >= PIECE_CHARACTERS:
            yield piece
            piece = ""
    yield piece + form.end


def _json_item(line: Line) -> str:
    separator = "," if line["seq"] > 1 else ""
    return f"{separator}\n{json.dumps(line)}"


def _row(cells: Iterable[object]) -> str:
    """Write a row of CSV. Every cell is quoted, for spreadsheets that split on other marks."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerow(_escape_formula(cell) for cell in cells)
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    """Keep a spreadsheet from running a buyer's text as a formula."""
    if isinstance(cell, str) and (cell.startswith(_FORMULA_MARKS) or cell[:1].isspace()):
        return f"'{cell}"
    return cell


def _hash(token: str) -> bytes:
    """Hash a token before it is compared, so that the time taken does not show the secret's length either."""
    return hashlib.sha256(token.encode()).digest()


_FORMATS = {
    "jsonl": _ExportFormat("application/jsonl", lambda line: json.dumps(line) + "\n"),
    "json": _ExportFormat("application/json", _json_item, start="[", end="\n]\n"),
    # The byte order mark is how Excel knows UTF-8.
    "csv": _ExportFormat(
        "text/csv",
        lambda line: _row(line[name] for name in LEDGER_COLUMNS),
        start="\ufeff" + _row(LEDGER_COLUMNS),
    ),
}
