"""What a seller tells anyone about itself: for programs, models, crawlers and people."""

import json
from collections.abc import Callable
from importlib import metadata, resources
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from a2al.tasks._books import quotas
from a2al.tasks._money import spell
from a2al.tasks._office import Office
from a2al.tasks._services import Service
from a2al.tasks._web import openapi, reading

VERSION = metadata.version("a2al-node")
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
_PAGE = {"/": ("index.html", "text/html"), "/page.js": ("page.js", "text/javascript")}
_PAGE["/page.css"] = "page.css", "text/css"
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


def routes(office: Office) -> list[Route]:
    def document(path: str, make: Callable[[Office, str], Any]) -> Route:
        async def send(request: Request) -> Response:
            content = make(office, reading.base_url(office, request))
            kind = PlainTextResponse if isinstance(content, str) else JSONResponse
            return kind(content, headers={"x-content-type-options": "nosniff"})

        return Route(path, send)

    async def slots(request: Request) -> Response:
        services = office.terms.services.values()
        return JSONResponse(
            await office.run(lambda db, now: quotas.slots(db, now, services)), 200, reading.PRIVATE
        )

    return [
        document(LINKS["catalog"], _catalogue),
        document("/.well-known/agent.json", _manifest),
        document(LINKS["card"], _card),
        document(LINKS["llms"], _for_models),
        document(LINKS["openapi"], lambda office, base: openapi.describe(office.terms, base, VERSION)),
        document("/robots.txt", lambda office, base: _ROBOTS),
        Route(LINKS["slots"], slots),
        *(_file(path, *file) for path, file in _PAGE.items()),
    ]


def price_in_words(office: Office, service: Service) -> str:
    if not (service.price and office.terms.payments):
        return "It is free."
    counting = ", counting a list's items or a text's characters" * bool(service.price.per)
    return f"It costs {service.price} in the token {office.terms.payments.token.name}{counting}."


def _file(path: str, name: str, media_type: str) -> Route:
    content = (resources.files("a2al.tasks._web") / "static" / name).read_bytes()

    async def send(request: Request) -> Response:
        return Response(content, 200, {**reading.PRIVATE, "content-security-policy": _POLICY}, media_type)

    return Route(path, send)


def _about(office: Office) -> dict[str, Any]:
    terms, payment = office.terms, None
    if terms.payments:
        token = terms.payments.token
        payment = {"protocol": "x402", "network": f"eip155:{token.chain_id}", "asset": token.address}
        payment |= {"name": token.name, "pay_to": terms.payments.pay_to}
    return {
        "name": terms.name,
        "description": terms.description,
        "seller": str(office.agent.aid),
        "sandbox": terms.sandbox,
        "payment": payment,
        "daily_tasks": terms.daily_tasks,
    }


def _catalogue(office: Office, base: str) -> dict[str, Any]:
    def entry(service: Service) -> dict[str, Any]:
        price, limits = service.price, service.limits
        per = {name: spell(rate) for name, rate in price.per.items()}
        return {
            "name": service.name,
            "description": service.description,
            "input_schema": service.input_schema,
            "output_schema": service.output_schema,
            "max_input_bytes": limits.input_bytes,
            "price": {"base": spell(price.base), "per": per, "formula": str(price)},
            "daily_slots": limits.daily_slots,
            "timeout": limits.timeout_s,
        }

    return {**_about(office), "services": [*map(entry, office.terms.services.values())]}


def _manifest(office: Office, base: str) -> dict[str, Any]:
    links = {name: base + path for name, path in LINKS.items()}
    return {**_about(office), "url": base, "services": list(office.terms.services), "links": links}


def _card(office: Office, base: str) -> dict[str, Any]:
    """A2A's messages have no quote or payment, so the card names these routes as a binding of their own."""

    def skill(service: Service) -> dict[str, Any]:
        description = f"{service.description} {price_in_words(office, service)}".strip()
        return {"id": service.name, "name": service.name, "description": description, "tags": [service.name]}

    return {
        "name": office.terms.name,
        "description": office.terms.description or office.terms.name,
        "version": VERSION,
        "documentationUrl": base + LINKS["llms"],
        "supportedInterfaces": [{"url": base, "protocolBinding": BINDING, "protocolVersion": "1.0"}],
        "capabilities": {"streaming": False},
        "defaultInputModes": ["application/json"],
        "defaultOutputModes": ["application/json"],
        "skills": [*map(skill, office.terms.services.values())],
    }


def _for_models(office: Office, base: str) -> str:
    terms = office.terms
    lines = [f"# {terms.name}\n", f"> {terms.description or 'Work for sale.'}\n"]
    lines += [f"Results are signed by the AID {office.agent.aid}."]
    lines += ["This is a sandbox: no money moves."] * terms.sandbox
    lines += [_HOW.format(base=base, tasks=terms.daily_tasks), "## Services\n"]
    for service in terms.services.values():
        lines += [
            f"- {service.name}: {' '.join(service.description.split())} {price_in_words(office, service)}"
        ]
        lines += [f"  Input: {json.dumps(service.input_schema)}"]
    lines += [
        "\n## More\n",
        *(f"- [{name}]({base}{LINKS[name]})" for name in ("catalog", "slots", "openapi")),
    ]
    return "\n".join(lines) + "\n"
