"""Offering each service as an MCP tool.

Nothing is kept between requests, so a quote's id carries a sale from one call to the next.
"""

import json
import logging
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from a2al import NodeClosed, StorageFailed, __version__
from a2al._app_support import canonical_json
from a2al._app_support.http_serving import cancel_on_disconnect
from a2al._base.concurrency import open_tasks
from a2al.core.json_depth import NestedTooDeeply, check_depth
from a2al.tasks._db.queue import StoredTask
from a2al.tasks._errors import Refused
from a2al.tasks._seller.context import SellerContext
from a2al.tasks._seller.delivery import ResultDelivery, settlement
from a2al.tasks._seller.intake import OrderIntake, PaymentNeeded
from a2al.tasks._services import Service
from a2al.tasks._web import buying, catalogue

WAIT_S = 25  # since MCP hosts give up on a tool after 30 or 60 s
CANCELLATION_BYTES_MAX = 8192  # so that a large call is not parsed twice
_ARGUMENTS = {
    "quote_id": {"type": "string", "description": "Leave it out at first. An earlier answer may give one."},
    "payment": {"type": ["object", "string"], "description": "An x402 payment, if an answer asked for one."},
}

logger = logging.getLogger("a2al.tasks")


class McpTools:
    """The ASGI app at `/mcp`. A call of a tool quotes, orders and waits, as far as it can get."""

    def __init__(
        self, context: SellerContext, intake: OrderIntake, delivery: ResultDelivery, body_bytes_max: int
    ) -> None:
        self._context = context
        self._intake = intake
        self._delivery = delivery
        self._body_bytes_max = body_bytes_max
        self._services = {service.tool_name: service for service in context.terms.services.values()}
        self._server: Server[Any] = Server(
            context.terms.name,
            version=__version__,
            instructions=context.terms.description or None,
            on_list_tools=self._list,
            on_call_tool=self._call,
        )
        self._calls: dict[anyio.CancelScope, Hashable] = {}  # each call in progress, and its name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one request, with a manager of its own so that the app needs no lifespan.

        It can then be mounted anywhere.
        """
        manager = StreamableHTTPSessionManager(
            self._server, json_response=True, stateless=True, max_request_body_size=self._body_bytes_max
        )
        request = Request(scope, receive)
        body = await request.body()
        try:
            check_depth(body)  # the SDK gives what it cannot parse to `json.loads`, to find the request's id
        except NestedTooDeeply as error:
            raise Refused(f"The body is not plain JSON: {error}.", "bad_request", 400) from None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async with manager.run():
            await manager.handle_request(scope, receive_again, send)
        if len(body) <= CANCELLATION_BYTES_MAX:
            self._cancel(request, body)

    def _cancel(self, request: Request, body: bytes) -> None:
        """Cancel the call that this request names, if it is a cancellation.

        Older clients cancel a call by a request of its own, which a stateless manager cannot match.
        """
        with suppress(canonical_json.BadDocument):
            match canonical_json.read(body):
                case {"method": "notifications/cancelled", "params": {"requestId": id}}:
                    for scope, name in self._calls.items():
                        if name == _name_of_call(request, id):
                            scope.cancel()

    async def _list(self, _mcp_context: object, _params: object) -> types.ListToolsResult:
        def tool(service: Service) -> types.Tool:
            schema = {**service.input_schema, "properties": service.input_schema["properties"] | _ARGUMENTS}
            description = (
                f"{service.description}\n\n{catalogue.price_in_words(self._context, service)}".strip()
            )
            return types.Tool(name=service.tool_name, description=description, input_schema=schema)

        return types.ListToolsResult(tools=[tool(service) for service in self._services.values()])

    async def _call(
        self, mcp_context: ServerRequestContext[Any], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if call.name not in self._services:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {call.name!r:.80}.")
        assert isinstance(mcp_context.request, Request)
        waiting = anyio.CancelScope()
        self._calls[waiting] = _name_of_call(mcp_context.request, mcp_context.request_id)
        try:
            return await self._sell(mcp_context.request, self._services[call.name], call, waiting)
        except PaymentNeeded as need:
            return _payment_required_result(call.name, need)
        except Refused as refusal:
            return _result({"error": refusal.code, "message": str(refusal)}, is_error=True)
        except canonical_json.BadDocument as error:
            return _result(
                {"error": "bad_request", "message": f"This is not plain JSON: {error}."}, is_error=True
            )
        except (NodeClosed, StorageFailed) as error:
            logger.error("A call of the tool %s could not be served: %s", call.name, error)
            advice = "The seller cannot reach its database. Repeat this call later. It is not charged twice."
            return _result({"error": "unavailable", "message": advice}, is_error=True)
        except Exception:  # whose text the SDK would show to the buyer
            logger.exception("A call of the tool %s failed.", call.name)
            raise MCPError(types.INTERNAL_ERROR, "The seller's program failed.") from None
        finally:
            del self._calls[waiting]

    async def _sell(
        self,
        request: Request,
        service: Service,
        call: types.CallToolRequestParams,
        waiting: anyio.CancelScope,
    ) -> types.CallToolResult:
        caller = await buying.identify(self._context, request, is_mcp=True)
        input = dict(call.arguments or {})
        payment = input.pop("payment", None) or dict(call.meta or {}).get("x402/payment")
        # The quote's id comes as an argument, or inside the payment. With neither, this is a first call.
        match input.pop("quote_id", None) or payment:
            case {"accepted": {"extra": {"quoteId": str(quote_id)}}}:
                pass
            case str(quote_id) if quote_id is not payment:
                pass
            case _:
                deal, _ = await self._intake.quote(caller, service.name, input, None)
                quote_id = deal.quote_id
                payment = None  # since a retry could not find the task that it had paid for
        canonical_json.encode(quote_id)  # to refuse a lone surrogate, which SQLite could not take
        task = await self._intake.execute(caller, quote_id, input, payment, None)
        task = await self._wait(request, task, waiting)
        if waiting.cancel_called or not task.is_finished:
            again = "the same arguments" if task.caller else "the same arguments, the same payment"
            advice = f"It is not finished. To wait on, call again with {again} and this `quote_id`."
            return _result({**self._delivery.ticket(task), "quote_id": task.quote_id, "message": advice})
        task, document = await self._delivery.deliverable(task.id, 0)
        paid = settlement(task)
        return _result(document, meta={"x402/payment-response": paid} if paid else None)

    async def _wait(self, request: Request, task: StoredTask, waiting: anyio.CancelScope) -> StoredTask:
        """Wait a while for the task to end.

        `waiting` is cancelled if the client goes. The result must then stay uncollected, for its retry.
        """

        async with open_tasks() as tasks:
            tasks.start(cancel_on_disconnect, request.receive, waiting)
            with waiting:
                task = await self._delivery.task(task.id, WAIT_S)
        return task


def _payment_required_result(tool: str, need: PaymentNeeded) -> types.CallToolResult:
    url = f"mcp://tool/{tool}"
    asked = need.asked.form(2, url)
    asked["extra"]["quoteId"] = need.quote_id  # x402's clients send this back, and nothing else
    content = {
        "x402Version": 2,
        "resource": {"url": url},
        "accepts": [asked],
        "quote_id": need.quote_id,
        "error": need.code,
        "message": f"{need} Give the same arguments, this `quote_id`, and `payment`.",
    }
    return _result(content, is_error=True)


def _name_of_call(request: Request, request_id: object) -> Hashable:
    """The key by which a cancellation finds its call.

    With no sessions, a request's id is all that tells one client's calls apart.
    """
    host = request.client.host if request.client else None
    return host, request.headers.get("x-api-key"), str(request_id)


def _result(content: dict[str, Any], *, is_error: bool = False, meta: Any = None) -> types.CallToolResult:
    text = types.TextContent(text=json.dumps(content, ensure_ascii=False))
    return types.CallToolResult(content=[text], structured_content=content, is_error=is_error, _meta=meta)
