"""Reading a request: who made it, where to, and its body."""

import re
from contextlib import suppress
from typing import TypeVar

import pydantic
from starlette.requests import Request

import a2al
from a2al._app_support import canonical_json as documents
from a2al.core.addresses import as_ip, origin
from a2al.tasks._books import shop
from a2al.tasks._desk import Caller
from a2al.tasks._errors import Refused
from a2al.tasks._office import Office

Model = TypeVar("Model", bound=pydantic.BaseModel)

PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


async def identify(office: Office, request: Request, *, is_mcp: bool = False) -> Caller:
    key = None
    if secret := request.headers.get("x-api-key", "").strip():
        key = await office.run(lambda db, now: shop.find_key(db, secret))
        if not key:
            raise Refused("This API key is unknown, or has been revoked.", "unknown_key", 401)
    ip = as_ip(request.client.host) if request.client else None
    kind = "mcp" if is_mcp else "human" if request.headers.get("x-task-origin") == "human" else "machine"
    retry_key, retry_group = _retry_header(request, "X-Retry-Key"), _retry_header(request, "X-Retry-Group")
    return Caller(_aid(request), key, origin((ip, 0)) if ip else "", kind, retry_key, retry_group)


def _retry_header(request: Request, name: str) -> str | None:
    value = request.headers.get(name)
    if value is not None and not re.fullmatch("[!-~]{32,128}", value):
        raise Refused(f"`{name}` is 32 to 128 ASCII characters, with no spaces.", "bad_request", 400)
    return value


def base_url(office: Office, request: Request) -> str:
    root = f"a2al://{office.agent.aid}" if _aid(request) else f"{request.url.scheme}://{request.url.netloc}"
    return root + str(request.scope.get("root_path", ""))


async def body(request: Request, model: type[Model]) -> Model:
    try:
        return model.model_validate(documents.read(await request.body()))
    except documents.BadDocument as error:
        raise Refused(f"The body is not plain JSON: {error}.", "bad_request", 400) from None
    except pydantic.ValidationError as error:
        raise Refused(f"The body is wrong: {documents.complaint(error)}.", "bad_request", 400) from None


def _aid(request: Request) -> a2al.AID | None:
    with suppress(LookupError):
        return a2al.caller(request)
    return None
