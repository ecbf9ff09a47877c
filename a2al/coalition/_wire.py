"""What a host and its members agree on outside the log: codes, labels, and the A2A call.

Envelopes travel in A2A 1.0's `SendMessage`, and both ends of that call are here.
"""

import hashlib
import re
from random import Random
from typing import Any

from attrs import frozen

from a2al._app_support import canonical_json
from a2al.coalition._rules.messages import EXTENSION, MEDIA_TYPE
from a2al.coalition._rules.values import Json

HEADERS = {"a2a-version": "1.0", "a2a-extensions": EXTENSION}
LABEL_CHARACTERS_MAX = 64  # of the name that a member gives itself
_CODE_ALPHABET = "ABCDEFGHJKMNPQRSTUVWXYZ23456789"  # with no I, L, O, 0 or 1, which are easily confused


def new_code(random: Random) -> str:
    """Make a code, such as ABC-DEFG, with which anyone may join."""
    letters = "".join(random.choices(_CODE_ALPHABET, k=7))
    return f"{letters[:3]}-{letters[3:]}"


def as_code(pasted: str) -> str | None:
    """Read a code in any case, and with any dash, space or quote in or around it; or return None."""
    letters = re.sub(r"[\W_]", "", pasted[:100]).upper()
    return f"{letters[:3]}-{letters[3:]}" if re.fullmatch(f"[{_CODE_ALPHABET}]{{7}}", letters) else None


def fingerprint(secret: str) -> bytes:
    """The hash that is stored in place of a token or an invitation."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


@frozen
class A2aCall:
    """A request that a host has parsed. It has an envelope, or else JSON-RPC's answer that says why not."""

    id: Any
    envelope: Json | None = None
    failure: Json | None = None


def write_call(envelope: Json) -> Json:
    """Wrap an envelope in the request that a member sends."""
    message = _message("ROLE_USER", [envelope])
    return {
        "jsonrpc": "2.0",
        "id": envelope["event_id"],
        "method": "SendMessage",
        "params": {"message": message},
    }


def read_call(body: bytes, version: str | None) -> A2aCall:
    """Parse a member's request. `version` is its header `A2A-Version`."""

    def failed(code: int, message: str) -> A2aCall:
        return A2aCall(id, failure={"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}})

    id: Any = None
    try:
        request = canonical_json.read(body)
    except canonical_json.BadDocument as error:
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
            return A2aCall(id, envelope)
    return failed(-32602, f"The message has exactly one part, whose data is of the type {MEDIA_TYPE}.")


def write_answer(call: A2aCall, envelopes: list[Json]) -> Json:
    """Wrap envelopes in the host's response. The last of them is a receipt or an error."""
    message = _message("ROLE_AGENT", envelopes)
    last = envelopes[-1]
    state = "TASK_STATE_REJECTED" if last["type"] == "coalition.error" else "TASK_STATE_COMPLETED"
    task = {
        "id": last["event_id"],
        "contextId": last["coalition_id"],
        "status": {"state": state, "message": message},
    }
    return {"jsonrpc": "2.0", "id": call.id, "result": {"task": task}}


def read_answer(body: Any) -> Json | None:
    """Find the receipt or the error in a host's response."""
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
