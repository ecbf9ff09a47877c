"""Carrying envelopes in A2A 1.0's `SendMessage`, from both ends."""

from typing import Any

from attrs import frozen

from a2al._app_support import canonical_json as documents
from a2al.coalition._rules.messages import EXTENSION, MEDIA_TYPE
from a2al.coalition._rules.signing import Json

HEADERS = {"a2a-version": "1.0", "a2a-extensions": EXTENSION}


@frozen
class Call:
    """It has an envelope, or else JSON-RPC's answer that says why not."""

    id: Any
    envelope: Json | None = None
    failure: Json | None = None


def call(envelope: Json) -> Json:
    message = _message("ROLE_USER", [envelope])
    return {
        "jsonrpc": "2.0",
        "id": envelope["event_id"],
        "method": "SendMessage",
        "params": {"message": message},
    }


def read_call(body: bytes, version: str | None) -> Call:
    def failed(code: int, message: str) -> Call:
        return Call(id, failure={"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}})

    id: Any = None
    try:
        request = documents.read(body)
    except documents.BadDocument as error:
        return failed(-32700, f"This is not plain JSON: {error}.")
    match request:
        case {"jsonrpc": "2.0", "id": str() | int() | float(), "method": str(method)}:
            id = request["id"]
        case _:
            return failed(-32600, "This is not a JSON-RPC request with an id.")
    if version != "1.0":
        return failed(-32009, "The header `A2A-Version` must be 1.0.")
    if method != "SendMessage":
        return failed(-32601, "The only method is SendMessage.")
    match request.get("params"):
        case {"message": {"parts": [{"data": dict(envelope), "mediaType": media_type}]}} if (
            media_type == MEDIA_TYPE
        ):
            return Call(id, envelope)
    return failed(-32602, f"The message has exactly one part, whose data is of the type {MEDIA_TYPE}.")


def answer(call: Call, envelopes: list[Json]) -> Json:
    """The last envelope is a receipt or an error."""
    message, last = _message("ROLE_AGENT", envelopes), envelopes[-1]
    state = "TASK_STATE_REJECTED" if last["type"] == "coalition.error" else "TASK_STATE_COMPLETED"
    task = {
        "id": last["event_id"],
        "contextId": last["coalition_id"],
        "status": {"state": state, "message": message},
    }
    return {"jsonrpc": "2.0", "id": call.id, "result": {"task": task}}


def read_answer(body: Any) -> Json | None:
    """The receipt or the error."""
    match body:
        case {"result": {"task": {"status": {"message": {"parts": [*_, {"data": dict(last)}]}}}}}:
            return last
    return None


def _message(role: str, envelopes: list[Json]) -> Json:
    return {
        "messageId": envelopes[-1]["event_id"],
        "contextId": envelopes[-1]["coalition_id"],
        "role": role,
        "parts": [{"data": envelope, "mediaType": MEDIA_TYPE} for envelope in envelopes],
        "extensions": [EXTENSION],
    }
