"""Putting a seller's routes together."""

import logging

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from a2al import NodeClosed, StorageFailed
from a2al.tasks._desk import Desk, PaymentNeeded
from a2al.tasks._errors import Refused
from a2al.tasks._office import Office
from a2al.tasks._pickup import Pickup
from a2al.tasks._shop import Shop
from a2al.tasks._web import admin, catalogue, reading, selling
from a2al.tasks._web.tools import Tools

logger = logging.getLogger("a2al.tasks")


def make_app(office: Office, desk: Desk, pickup: Pickup, admin_token: str, shop: Shop) -> Starlette:
    # Escapes and white space make a request larger than the canonical form, to which the cap applies.
    body_bytes_max = 4 * max(one.limits.input_bytes for one in office.terms.services.values()) + 16 * 1024
    routes = [
        *selling.routes(office, desk, pickup),
        *catalogue.routes(office),
        *admin.routes(shop, admin_token),
        Route("/mcp", Tools(office, desk, pickup, body_bytes_max)),
    ]
    handlers = dict.fromkeys([Refused, HTTPException, ClientDisconnect, NodeClosed, StorageFailed], _explain)
    return Starlette(routes=routes, exception_handlers=handlers, max_body_size=body_bytes_max)


async def _explain(request: Request, error: Exception) -> Response:
    match error:
        case PaymentNeeded():
            return selling.demand(request, error)
        case Refused():
            status, code, message = error.status, error.code, str(error)
        case HTTPException(status_code=413):
            status, code, message = 413, "input_too_large", "The request is larger than any service takes."
        case HTTPException():
            status, code = error.status_code, error.detail.lower().replace(" ", "_")
            message = f"{error.detail}. /llms.txt explains this seller."
        case ClientDisconnect():
            return Response(status_code=400)
        case _:
            logger.error("A request could not be served: %s", error)
            status, code, message = 503, "unavailable", "The seller cannot reach its books. Try again."
    headers = {**reading.PRIVATE, **(getattr(error, "headers", None) or {})}
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    return JSONResponse({"error": code, "message": message}, status, headers)
