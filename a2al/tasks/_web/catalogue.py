"""The documents in which a seller describes itself, for programs, models, crawlers and people."""

import json
from collections.abc import Callable
from importlib import resources
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from a2al import __version__
from a2al._app_support.http_serving import PRIVATE_HEADERS
from a2al.tasks import _wire as wire
from a2al.tasks._db import quotas
from a2al.tasks._money import format_amount
from a2al.tasks._seller.context import SellerContext
from a2al.tasks._services import SellerTerms, Service
from a2al.tasks._web import buying

BINDING = "urn:a2al:tasks:1"
LINKS = {
    "catalog": "/v1/catalog.json",
    "slots": "/v1/slots",
    "openapi": "/v1/openapi.json",
    "llms": "/llms.txt",
    "card": "/.well-known/agent-card.json",
    "quote": "/quote",
    "execute": "/execute",
    "mcp": "/mcp",
}

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_ROBOTS = "User-agent: *\nDisallow: /v1/tasks/\nDisallow: /v1/admin/\nDisallow: /v1/ledger/\nAllow: /\n"
_HOW = """
## How to buy

1. POST {base}/quote with {{"service": NAME, "input": {{...}}}}. A quote is free, and holds for 15 minutes.
2. POST {base}/execute with {{"quote_id": ID, "input": the same}}. A 402 asks for an x402 payment: send the
   request again with it. A 202 has a task_id and a read_token. Repeating the request gives the same task.
3. GET {base}/v1/tasks/TASK_ID/deliverable?wait=30 with `Authorization: Bearer READ_TOKEN`, until the answer
   is not 409. A 410 means that the task failed. Failed work is not charged.

A buyer is known by its AID, its X-API-Key or the wallet that pays, and may have {tasks} paid tasks a day,
and as many free ones.
Each service is also an MCP tool at {base}/mcp.
"""

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_MODELS = wire.ExecuteRequest, wire.QuoteAnswer, wire.TicketAnswer, wire.StatusAnswer, wire.Problem
# The routes that read a task, by the end of their path: the operation's id, its summary and its schema.
_READS = {
    "": ("status", "The task's state", "StatusAnswer"),
    "/deliverable": (
        "deliverable",
        "The signed result. It is 409 until then, and 410 if it failed",
        "Deliverable",
    ),
    "/verify": ("verify", "The seller's own check of the signature", None),
    "/ledger": ("ledger", "The task's ledger lines", None),
}


def routes(context: SellerContext) -> list[Route]:
    def document(path: str, make: Callable[[SellerContext, str], Any]) -> Route:
        async def send(request: Request) -> Response:
            content = make(context, buying.base_url(context, request))
            kind = PlainTextResponse if isinstance(content, str) else JSONResponse
            return kind(content, headers={"x-content-type-options": "nosniff"})

        return Route(path, send)

    async def slots(request: Request) -> Response:
        services = context.terms.services.values()
        return JSONResponse(
            await context.run(lambda db, now: quotas.slots(db, now, services)), 200, PRIVATE_HEADERS
        )

    return [
        document(LINKS["catalog"], _catalogue),
        document("/.well-known/agent.json", _manifest),
        document(LINKS["card"], _card),
        document(LINKS["llms"], _for_models),
        document(LINKS["openapi"], lambda context, base: _openapi(context.terms, base, __version__)),
        document("/robots.txt", lambda context, base: _ROBOTS),
        Route(LINKS["slots"], slots),
        _file("/", "index.html", "text/html"),
        _file("/page.js", "page.js", "text/javascript"),
        _file("/page.css", "page.css", "text/css"),
    ]


def price_in_words(context: SellerContext, service: Service) -> str:
    if not (service.price and context.terms.payments):
        return "It is free."
    counting = ", counting a list's items or a text's characters" if service.price.per else ""
    return f"It costs {service.price} in the token {context.terms.payments.token.name}{counting}."


def _file(path: str, name: str, media_type: str) -> Route:
    content = (resources.files("a2al.tasks._web") / "static" / name).read_bytes()

    async def send(request: Request) -> Response:
        return Response(content, 200, {**PRIVATE_HEADERS, "content-security-policy": _POLICY}, media_type)

    return Route(path, send)


def _about(context: SellerContext) -> dict[str, Any]:
    terms = context.terms
    payment = None
    if terms.payments:
        token = terms.payments.token
        payment = {"protocol": "x402", "network": f"eip155:{token.chain_id}", "asset": token.address}
        payment |= {"name": token.name, "pay_to": terms.payments.pay_to}
    return {
        "name": terms.name,
        "description": terms.description,
        "seller": str(context.agent.aid),
        "sandbox": terms.sandbox,
        "payment": payment,
        "daily_tasks": terms.daily_tasks,
    }


def _catalogue(context: SellerContext, base: str) -> dict[str, Any]:
    def describe(service: Service) -> dict[str, Any]:
        price = service.price
        limits = service.limits
        per = {name: format_amount(rate) for name, rate in price.per.items()}
        return {
            "name": service.name,
            "description": service.description,
            "input_schema": service.input_schema,
            "output_schema": service.output_schema,
            "max_input_bytes": limits.input_bytes,
            "price": {"base": format_amount(price.base), "per": per, "formula": str(price)},
            "daily_slots": limits.daily_slots,
            "timeout": limits.timeout_s,
        }

    return {**_about(context), "services": [describe(one) for one in context.terms.services.values()]}


def _manifest(context: SellerContext, base: str) -> dict[str, Any]:
    links = {name: base + path for name, path in LINKS.items()}
    return {**_about(context), "url": base, "services": list(context.terms.services), "links": links}


def _card(context: SellerContext, base: str) -> dict[str, Any]:
    """The seller's A2A Agent Card.

    A2A's messages have no quote or payment, so the card names these routes as a binding of their own.
    """

    def skill(service: Service) -> dict[str, Any]:
        description = f"{service.description} {price_in_words(context, service)}".strip()
        return {"id": service.name, "name": service.name, "description": description, "tags": [service.name]}

    return {
        "name": context.terms.name,
        "description": context.terms.description or context.terms.name,
        "version": __version__,
        "documentationUrl": base + LINKS["llms"],
        "supportedInterfaces": [{"url": base, "protocolBinding": BINDING, "protocolVersion": "1.0"}],
        "capabilities": {"streaming": False},
        "defaultInputModes": ["application/json"],
        "defaultOutputModes": ["application/json"],
        "skills": [skill(one) for one in context.terms.services.values()],
    }


def _for_models(context: SellerContext, base: str) -> str:
    """The text of `/llms.txt`, which tells a language model how to buy."""
    terms = context.terms
    lines = [f"# {terms.name}\n", f"> {terms.description or 'Work for sale.'}\n"]
    lines += [f"Results are signed by the AID {context.agent.aid}."]
    if terms.sandbox:
        lines += ["This is a sandbox: no money moves."]
    lines += [_HOW.format(base=base, tasks=terms.daily_tasks), "## Services\n"]
    for service in terms.services.values():
        lines += [
            f"- {service.name}: {' '.join(service.description.split())} {price_in_words(context, service)}"
        ]
        lines += [f"  Input: {json.dumps(service.input_schema)}"]
    lines += [
        "\n## More\n",
        *(f"- [{name}]({base}{LINKS[name]})" for name in ("catalog", "slots", "openapi")),
    ]
    return "\n".join(lines) + "\n"


def _openapi(terms: SellerTerms, base: str, version: str) -> Json:
    """The OpenAPI 3.1 document of the seller's public routes, with each service's own schemas."""
    paths: Json = {
        "/v1/catalog.json": {"get": _operation("catalog", "Services, schemas and prices", 200, None)},
        "/v1/slots": {"get": _operation("slots", "What is left today", 200, None)},
        "/quote": {"post": _operation("quote", "A price that holds for 15 minutes", 200, "QuoteAnswer")},
        "/execute": {"post": _operation("execute", "The quote's one task", 202, "TicketAnswer")},
    }
    for path, request in {"/quote": "QuoteRequest", "/execute": "ExecuteRequest"}.items():
        paths[path]["post"] |= {"requestBody": {"required": True, **_content(request)}}
        paths[path]["post"] |= {"security": [{}, {"apiKey": []}]}
        paths[path]["post"]["parameters"] = [
            _parameter(name, "header", "string") for name in ("X-Retry-Key", "X-Retry-Group")
        ]
    execute = paths["/execute"]["post"]
    execute["responses"]["402"] = {"description": "x402: version 2 in PAYMENT-REQUIRED, and 1 in the body"}
    execute["parameters"] += [
        _parameter(name, "header", "string") for name in ("PAYMENT-SIGNATURE", "X-PAYMENT")
    ]
    for suffix, (name, summary, schema) in _READS.items():
        parameters = [_parameter("id", "path", "string"), _parameter("wait", "query", "integer")]
        read = _operation(name, summary, 200, schema) | {
            "parameters": parameters,
            "security": [{"readToken": []}],
        }
        paths["/v1/tasks/{id}" + suffix] = {"get": read}
    paths["/v1/tasks/{id}/deliverable"]["get"]["parameters"].append(_parameter("keep", "query", "boolean"))
    collected = _operation("collected", "Say that a result which was read with `keep` is in hand", 200, None)
    collected |= {"parameters": [_parameter("id", "path", "string")], "security": [{"readToken": []}]}
    paths["/v1/tasks/{id}/collected"] = {"post": collected}
    schemes = {
        "apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
        "readToken": {"type": "http", "scheme": "bearer"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": terms.name, "description": terms.description, "version": version},
        "servers": [{"url": base}],
        "paths": paths,
        "components": {"schemas": _schemas(terms), "securitySchemes": schemes},
    }


def _schemas(terms: SellerTerms) -> Json:
    schemas = {model.__name__: model.model_json_schema() for model in _MODELS}
    for name, service in terms.services.items():
        schemas |= {f"{name}.input": service.input_schema, f"{name}.output": service.output_schema}
    schemas = {name: _moved(schema, name) for name, schema in schemas.items()}
    general = wire.QuoteRequest.model_json_schema()
    text = {"type": "string"}
    signed = dict.fromkeys(
        ["task_id", "seller", "input_hash", "finished_at", "ledger_hash", "signature"], text
    )
    requests = []
    results = []
    for name in terms.services:
        input = {"$ref": f"{_SCHEMAS}{name}.input"}
        output = {"$ref": f"{_SCHEMAS}{name}.output"}
        properties = general["properties"] | {"service": {"const": name}, "input": input}
        requests.append(general | {"title": name, "properties": properties})
        properties = {**signed, "service": {"const": name}, "sandbox": {"type": "boolean"}, "output": output}
        results.append({"type": "object", "properties": properties, "required": list(properties)})
    return schemas | {"QuoteRequest": {"oneOf": requests}, "Deliverable": {"oneOf": results}}


def _moved(schema: Any, name: str) -> Any:
    """Rewrite a schema's references to its own definitions, for where it lies inside the document."""
    if isinstance(schema, dict):
        return {key: _moved(value, name) for key, value in schema.items()}
    if isinstance(schema, list):
        return [_moved(value, name) for value in schema]
    if isinstance(schema, str) and schema.startswith("#/$defs/"):
        return f"{_SCHEMAS}{name}{schema[1:]}"
    return schema


def _operation(name: str, summary: str, status: int, schema: str | None) -> Json:
    responses = {str(status): {"description": summary, **_content(schema)}}
    responses["default"] = {"description": "A refusal", **_content("Problem")}
    return {"operationId": name, "summary": summary, "responses": responses}


def _content(schema: str | None) -> Json:
    return {"content": {"application/json": {"schema": {"$ref": _SCHEMAS + schema} if schema else {}}}}


def _parameter(name: str, location: str, kind: str) -> Json:
    return {"name": name, "in": location, "required": location == "path", "schema": {"type": kind}}
