"""The OpenAPI 3.1 document of a seller's public routes, with each service's own schemas."""

from typing import Any

from a2al.tasks import _wire as wire
from a2al.tasks._terms import Terms

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_MODELS = wire.ExecuteRequest, wire.QuoteAnswer, wire.TicketAnswer, wire.StatusAnswer, wire.Problem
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


def describe(terms: Terms, base: str, version: str) -> Json:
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


def _schemas(terms: Terms) -> Json:
    schemas = {model.__name__: model.model_json_schema() for model in _MODELS}
    for name, service in terms.services.items():
        schemas |= {f"{name}.input": service.input_schema, f"{name}.output": service.output_schema}
    schemas = {name: _moved(schema, name) for name, schema in schemas.items()}
    general = wire.QuoteRequest.model_json_schema()
    text = {"type": "string"}
    signed = dict.fromkeys(
        ["task_id", "seller", "input_hash", "finished_at", "ledger_hash", "signature"], text
    )
    requests, results = [], []
    for name in terms.services:
        input, output = ({"$ref": f"{_SCHEMAS}{name}.{part}"} for part in ("input", "output"))
        properties = general["properties"] | {"service": {"const": name}, "input": input}
        requests.append(general | {"title": name, "properties": properties})
        properties = {**signed, "service": {"const": name}, "sandbox": {"type": "boolean"}, "output": output}
        results.append({"type": "object", "properties": properties, "required": list(properties)})
    return schemas | {"QuoteRequest": {"oneOf": requests}, "Deliverable": {"oneOf": results}}


def _moved(schema: Any, name: str) -> Any:
    """A schema's references to its own definitions, once it lies inside the document."""
    if isinstance(schema, dict):
        return {key: _moved(value, name) for key, value in schema.items()}
    if isinstance(schema, list):
        return [_moved(value, name) for value in schema]
    return (
        f"{_SCHEMAS}{name}{schema[1:]}"
        if isinstance(schema, str) and schema.startswith("#/$defs/")
        else schema
    )


def _operation(name: str, summary: str, status: int, schema: str | None) -> Json:
    responses = {str(status): {"description": summary, **_content(schema)}}
    responses["default"] = {"description": "A refusal", **_content("Problem")}
    return {"operationId": name, "summary": summary, "responses": responses}


def _content(schema: str | None) -> Json:
    return {"content": {"application/json": {"schema": {"$ref": _SCHEMAS + schema} if schema else {}}}}


def _parameter(name: str, place: str, kind: str) -> Json:
    return {"name": name, "in": place, "required": place == "path", "schema": {"type": kind}}
