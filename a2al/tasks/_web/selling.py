"""A buyer's routes: quote, execute, and what a read token opens."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from a2al._app_support import canonical_json as documents
from a2al.tasks import _x402 as x402
from a2al.tasks._books.queue import Task
from a2al.tasks._desk import Desk, PaymentNeeded
from a2al.tasks._errors import NotVerified, Refused
from a2al.tasks._evidence import verify_deliverable
from a2al.tasks._office import Office
from a2al.tasks._pickup import Pickup, settlement, status
from a2al.tasks._web import reading
from a2al.tasks._wire import CollectedAnswer, ExecuteRequest, QuoteAnswer, QuoteRequest

WAIT_S_MAX = 60


def routes(office: Office, desk: Desk, pickup: Pickup) -> list[Route]:
    async def quote(request: Request) -> Response:
        caller, asked = await reading.identify(office, request), await reading.body(request, QuoteRequest)
        deal, expires_at = await desk.quote(caller, asked.service, asked.input, asked.payer)
        answer = QuoteAnswer(
            quote_id=deal.quote_id,
            seller=str(office.agent.aid),
            service=deal.service,
            input_hash=deal.input_hash,
            price=deal.price,
            accepts=[x402.Requirement.model_validate_json(deal.requirement)] if deal.requirement else [],
            sandbox=office.terms.sandbox,
            expires_at=documents.timestamp(expires_at),
        )
        return JSONResponse(answer.model_dump(), headers=reading.PRIVATE)

    async def execute(request: Request) -> Response:
        caller, asked = await reading.identify(office, request), await reading.body(request, ExecuteRequest)
        payment = request.headers.get("payment-signature") or request.headers.get("x-payment")
        request.state.resource = f"{reading.base_url(office, request)}/execute"
        task = await desk.execute(caller, asked.quote_id, asked.input, payment, asked.reference)
        return _about(task, pickup.ticket(task), 202)

    def opened(request: Request) -> tuple[str, int]:
        """The task's id, and how long to wait for its end."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        pickup.check_token(
            id := request.path_params["id"], token.strip() if scheme.lower() == "bearer" else ""
        )
        wait = request.query_params.get("wait", "0")
        if not (wait.isascii() and wait.isdigit() and len(wait) < 10):
            raise Refused(f"`wait` is a whole number of seconds, not {wait!r:.40}.", "bad_request", 400)
        return id, min(int(wait), WAIT_S_MAX)

    async def state(request: Request) -> Response:
        return _about(task := await pickup.task(*opened(request)), status(task))

    async def deliverable(request: Request) -> Response:
        keep = request.query_params.get("keep") == "true"
        return _about(*await pickup.deliverable(*opened(request), keep=keep))

    async def collected(request: Request) -> Response:
        task = await pickup.mark_collected(opened(request)[0])
        return _about(task, CollectedAnswer(quote_id=task.quote_id).model_dump())

    async def verify(request: Request) -> Response:
        task, document = await pickup.deliverable(*opened(request))
        try:
            verify_deliverable(document, office.agent.aid)
        except NotVerified as error:
            return _about(task, {"valid": False, "message": str(error)})
        return _about(task, {"valid": True, "seller": document["seller"]})

    async def lines(request: Request) -> Response:
        return _about(task := await pickup.task(*opened(request)), await pickup.lines(task.id))

    return [
        Route("/quote", quote, methods=["POST"]),
        Route("/execute", execute, methods=["POST"]),
        Route("/v1/tasks/{id}", state),
        Route("/v1/tasks/{id}/deliverable", deliverable),
        Route("/v1/tasks/{id}/collected", collected, methods=["POST"]),
        Route("/v1/tasks/{id}/verify", verify),
        Route("/v1/tasks/{id}/ledger", lines),
    ]


def demand(request: Request, need: PaymentNeeded) -> Response:
    """Version 2 is in the header and version 1 in the body, so each kind of client finds its own."""
    url = request.state.resource
    second = {
        "x402Version": 2,
        "error": need.code,
        "resource": {"url": url},
        "accepts": [need.asked.form(2, url)],
    }
    first = {"x402Version": 1, "error": need.code, "message": str(need), "accepts": [need.asked.form(1, url)]}
    return JSONResponse(first, 402, {**reading.PRIVATE, "payment-required": x402.header(second)})


def _about(task: Task, body: Any, code: int = 200) -> Response:
    headers = dict(reading.PRIVATE)
    if paid := settlement(task):
        headers |= dict.fromkeys(["payment-response", "x-payment-response"], x402.header(paid))
    return JSONResponse(body, code, headers)
