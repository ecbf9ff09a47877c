"""Each service as an MCP tool. Nothing is kept between requests, so a quote's id carries a sale on."""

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

from a2al import NodeClosed, StorageFailed
from a2al._app_support import canonical_json as documents
from a2al._base.concurrency import open_tasks
from a2al.tasks._books.queue import Task
from a2al.tasks._desk import Desk, PaymentNeeded
from a2al.tasks._errors import Refused
from a2al.tasks._office import Office
from a2al.tasks._pickup import Pickup, settlement
from a2al.tasks._services import Service
from a2al.tasks._web import catalogue, reading

WAIT_S = 25  # hosts give up on a tool after 30 or 60
CANCELLATION_BYTES_MAX = 8192  # so that a large call is not parsed twice
_ARGUMENTS = {
    "quote_id": {"type": "string", "description": "Leave it out at first. An earlier answer may give one."},
    "payment": {"type": ["object", "string"], "description": "An x402 payment, if an answer asked for one."},
}

logger = logging.getLogger("a2al.tasks")


class Tools:
    """An ASGI app."""

    def __init__(self, office: Office, desk: Desk, pickup: Pickup, body_bytes_max: int) -> None:
        self._office, self._desk, self._pickup = office, desk, pickup
        self._body_bytes_max = body_bytes_max
        self._services = {service.tool_name: service for service in office.terms.services.values()}
        self._server: Server[Any] = Server(
            office.terms.name,
            version=catalogue.VERSION,
            instructions=office.terms.description or None,
            on_list_tools=self._list,
            on_call_tool=self._call,
        )
        self._calls: dict[anyio.CancelScope, Hashable] = {}  # each call in progress, and its name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A manager for each request, so that the app needs no lifespan and can be mounted anywhere."""
        manager = StreamableHTTPSessionManager(
            self._server, json_response=True, stateless=True, max_request_body_size=self._body_bytes_max
        )
        body = bytearray()

        async def receive_and_keep() -> Message:
            body.extend((message := await receive()).get("body", b""))
            return message

        async with manager.run():
            await manager.handle_request(scope, receive_and_keep, send)
        if len(body) <= CANCELLATION_BYTES_MAX:
            self._cancel(Request(scope), bytes(body))

    def _cancel(self, request: Request, body: bytes) -> None:
        """Older clients cancel a call by a request of its own, which a stateless manager cannot match."""
        with suppress(documents.BadDocument):
            match documents.read(body):
                case {"method": "notifications/cancelled", "params": {"requestId": id}}:
                    for scope, name in self._calls.items():
                        if name == _name_of_call(request, id):
                            scope.cancel()

    async def _list(self, context: object, _: object) -> types.ListToolsResult:
        def tool(service: Service) -> types.Tool:
            schema = {**service.input_schema, "properties": service.input_schema["properties"] | _ARGUMENTS}
            description = (
                f"{service.description}\n\n{catalogue.price_in_words(self._office, service)}".strip()
            )
            return types.Tool(name=service.tool_name, description=description, input_schema=schema)

        return types.ListToolsResult(tools=[*map(tool, self._services.values())])

    async def _call(
        self, context: ServerRequestContext[Any], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if call.name not in self._services:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {call.name!r:.80}.")
        assert isinstance(context.request, Request)
        waiting = anyio.CancelScope()
        self._calls[waiting] = _name_of_call(context.request, context.request_id)
        try:
            return await self._sell(context.request, self._services[call.name], call, waiting)
        except PaymentNeeded as need:
            url = f"mcp://tool/{call.name}"
            asked = need.asked.form(2, url)
            asked["extra"]["quoteId"] = need.quote_id  # x402's clients send this back, and nothing else
            advice = f"{need} Give the same arguments, this `quote_id`, and `payment`."
            demand = {
                "x402Version": 2,
                "resource": {"url": url},
                "accepts": [asked],
                "quote_id": need.quote_id,
            }
            return _result({**demand, "error": need.code, "message": advice}, is_error=True)
        except Refused as refusal:
            return _result({"error": refusal.code, "message": str(refusal)}, is_error=True)
        except documents.BadDocument as error:
            return _result(
                {"error": "bad_request", "message": f"This is not plain JSON: {error}."}, is_error=True
            )
        except (NodeClosed, StorageFailed) as error:
            logger.error("A call of the tool %s could not be served: %s", call.name, error)
            advice = "The seller cannot reach its books. Repeat this call later. It is not charged twice."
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
        caller, input = await reading.identify(self._office, request, is_mcp=True), dict(call.arguments or {})
        payment = input.pop("payment", None) or dict(call.meta or {}).get("x402/payment")
        match input.pop("quote_id", None) or payment:
            case {"accepted": {"extra": {"quoteId": str(quote_id)}}}:
                pass
            case str(quote_id) if quote_id is not payment:
                pass
            case _:
                quote_id = (await self._desk.quote(caller, service.name, input, None))[0].quote_id
                payment = None  # since a retry could not find the task that it had paid for
        documents.canonical(quote_id)
        task = await self._desk.execute(caller, quote_id, input, payment, None)
        task = await self._wait(request, task, waiting)
        if waiting.cancel_called or not task.is_finished:
            again = "the same arguments" if task.caller else "the same arguments, the same payment"
            advice = f"It is not finished. To wait on, call again with {again} and this `quote_id`."
            return _result({**self._pickup.ticket(task), "quote_id": task.quote_id, "message": advice})
        task, document = await self._pickup.deliverable(task.id, 0)
        paid = settlement(task)
        return _result(document, meta=paid and {"x402/payment-response": paid})

    async def _wait(self, request: Request, task: Task, waiting: anyio.CancelScope) -> Task:
        """`waiting` is cancelled if the client goes. The result must then stay uncollected, for its retry."""

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            waiting.cancel()

        async with open_tasks() as tasks:
            tasks.start(watch)
            with waiting:
                task = await self._pickup.task(task.id, WAIT_S)
        return task


def _name_of_call(request: Request, request_id: object) -> Hashable:
    """With no sessions, a request's id is all that tells one client's calls apart."""
    return request.client and request.client.host, request.headers.get("x-api-key"), str(request_id)


def _result(content: dict[str, Any], *, is_error: bool = False, meta: Any = None) -> types.CallToolResult:
    text = types.TextContent(text=json.dumps(content, ensure_ascii=False))
    return types.CallToolResult(content=[text], structured_content=content, is_error=is_error, _meta=meta)
