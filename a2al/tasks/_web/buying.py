"""The routes by which a buyer gets a quote, orders it and reads its task, and how a request is read."""

import re
from typing import Any, TypeVar

import pydantic
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from a2al._app_support import canonical_json
from a2al._app_support.http_serving import (
    PRIVATE_HEADERS,
    bearer_token,
    caller_aid,
    client_origin,
    is_whole_number,
)
from a2al.tasks import _x402 as x402
from a2al.tasks._db import shop
from a2al.tasks._db.queue import StoredTask
from a2al.tasks._errors import NotVerified, Refused
from a2al.tasks._seller.context import SellerContext
from a2al.tasks._seller.delivery import ResultDelivery, settlement, status
from a2al.tasks._seller.intake import Caller, OrderIntake, PaymentNeeded
from a2al.tasks._verify import verify_deliverable
from a2al.tasks._wire import CollectedAnswer, ExecuteRequest, QuoteAnswer, QuoteRequest

WAIT_S_MAX = 60

Model = TypeVar("Model", bound=pydantic.BaseModel)


def buyer_routes(context: SellerContext, intake: OrderIntake, delivery: ResultDelivery) -> list[Route]:
    async def quote(request: Request) -> Response:
        caller = await identify(context, request)
        asked = await read_body(request, QuoteRequest)
        deal, expires_at = await intake.quote(caller, asked.service, asked.input, asked.payer)
        answer = QuoteAnswer(
            quote_id=deal.quote_id,
            seller=str(context.agent.aid),
            service=deal.service,
            input_hash=deal.input_hash,
            price=deal.price,
            accepts=[x402.Requirement.model_validate_json(deal.requirement)] if deal.requirement else [],
            sandbox=context.terms.sandbox,
            expires_at=canonical_json.timestamp(expires_at),
        )
        return JSONResponse(answer.model_dump(), headers=PRIVATE_HEADERS)

    async def execute(request: Request) -> Response:
        caller = await identify(context, request)
        asked = await read_body(request, ExecuteRequest)
        payment = request.headers.get("payment-signature") or request.headers.get("x-payment")
        # For `payment_required_response`, which is called only with the request.
        request.state.resource = f"{base_url(context, request)}/execute"
        task = await intake.execute(caller, asked.quote_id, asked.input, payment, asked.reference)
        return _task_response(task, delivery.ticket(task), 202)

    def opened(request: Request) -> tuple[str, int]:
        """Check the read token. Return the task's id, and how long to wait for its end."""
        id = request.path_params["id"]
        delivery.check_token(id, bearer_token(request) or "")
        wait = request.query_params.get("wait", "0")
        if not is_whole_number(wait):
            raise Refused(f"`wait` is a whole number of seconds, not {wait!r:.40}.", "bad_request", 400)
        return id, min(int(wait), WAIT_S_MAX)

    async def state(request: Request) -> Response:
        id, wait_s = opened(request)
        task = await delivery.task(id, wait_s)
        return _task_response(task, status(task))

    async def deliverable(request: Request) -> Response:
        keep = request.query_params.get("keep") == "true"
        id, wait_s = opened(request)
        task, document = await delivery.deliverable(id, wait_s, keep=keep)
        return _task_response(task, document)

    async def collected(request: Request) -> Response:
        id, _ = opened(request)
        task = await delivery.mark_collected(id)
        return _task_response(task, CollectedAnswer(quote_id=task.quote_id).model_dump())

    async def verify(request: Request) -> Response:
        id, wait_s = opened(request)
        task, document = await delivery.deliverable(id, wait_s)
        try:
            verify_deliverable(document, context.agent.aid)
        except NotVerified as error:
            return _task_response(task, {"valid": False, "message": str(error)})
        return _task_response(task, {"valid": True, "seller": document["seller"]})

    async def lines(request: Request) -> Response:
        id, wait_s = opened(request)
        task = await delivery.task(id, wait_s)
        return _task_response(task, await delivery.lines(task.id))

    return [
        Route("/quote", quote, methods=["POST"]),
        Route("/execute", execute, methods=["POST"]),
        Route("/v1/tasks/{id}", state),
        Route("/v1/tasks/{id}/deliverable", deliverable),
        Route("/v1/tasks/{id}/collected", collected, methods=["POST"]),
        Route("/v1/tasks/{id}/verify", verify),
        Route("/v1/tasks/{id}/ledger", lines),
    ]


def payment_required_response(request: Request, need: PaymentNeeded) -> Response:
    """Make the 402 that asks for a payment.

    x402's version 2 is in the header and its version 1 in the body, so each kind of client finds its own.
    """
    url = request.state.resource
    second = {
        "x402Version": 2,
        "error": need.code,
        "resource": {"url": url},
        "accepts": [need.asked.form(2, url)],
    }
    first = {"x402Version": 1, "error": need.code, "message": str(need), "accepts": [need.asked.form(1, url)]}
    return JSONResponse(first, 402, {**PRIVATE_HEADERS, "payment-required": x402.header(second)})


def _task_response(task: StoredTask, body: Any, code: int = 200) -> Response:
    """Make a response about a task, with x402's confirmation if it has been paid for."""
    headers = dict(PRIVATE_HEADERS)
    if paid := settlement(task):
        headers |= dict.fromkeys(["payment-response", "x-payment-response"], x402.header(paid))
    return JSONResponse(body, code, headers)


async def identify(context: SellerContext, request: Request, *, is_mcp: bool = False) -> Caller:
    """Work out who made a request. An API key that is unknown raises `Refused`."""
    key = None
    if secret := request.headers.get("x-api-key", "").strip():
        key = await context.run(lambda db, now: shop.find_key(db, secret))
        if not key:
            raise Refused("This API key is unknown, or has been revoked.", "unknown_key", 401)
    if is_mcp:
        origin = "mcp"
    elif request.headers.get("x-task-origin") == "human":
        origin = "human"
    else:
        origin = "machine"
    return Caller(
        aid=caller_aid(request),
        key=key,
        host=client_origin(request) or "",
        origin=origin,
        retry_key=_retry_header(request, "X-Retry-Key"),
        retry_group=_retry_header(request, "X-Retry-Group"),
    )


def _retry_header(request: Request, name: str) -> str | None:
    value = request.headers.get(name)
    if value is not None and not re.fullmatch("[!-~]{32,128}", value):
        raise Refused(f"`{name}` is 32 to 128 ASCII characters, with no spaces.", "bad_request", 400)
    return value


def base_url(context: SellerContext, request: Request) -> str:
    """The URL by which this request's client reaches the seller."""
    root = (
        f"a2al://{context.agent.aid}"
        if caller_aid(request)
        else f"{request.url.scheme}://{request.url.netloc}"
    )
    return root + str(request.scope.get("root_path", ""))


async def read_body(request: Request, model: type[Model]) -> Model:
    """Parse a request's body, or raise `Refused`."""
    try:
        return model.model_validate(canonical_json.read(await request.body()))
    except canonical_json.BadDocument as error:
        raise Refused(f"The body is not plain JSON: {error}.", "bad_request", 400) from None
    except pydantic.ValidationError as error:
        raise Refused(
            f"The body is wrong: {canonical_json.describe_errors(error)}.", "bad_request", 400
        ) from None
