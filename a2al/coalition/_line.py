"""A member's line to its host: the door, and sending envelopes."""

from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import anyio
import httpx2
import pydantic

from a2al._app_support import canonical_json as documents
from a2al._app_support.http_service import Answer, Remote, ServiceUnavailable, persist
from a2al.coalition import _a2a as a2a
from a2al.coalition._errors import HostFaulty, Refused
from a2al.coalition._rules.messages import RULES, RULES_HEADER, without
from a2al.coalition._rules.shapes import Id, Jwk, Ulid
from a2al.coalition._rules.signing import Json, PublicKey

PATIENCE_S = 15 * 60
_CODES = {
    400: "bad_card",
    401: "unauthorized",
    403: "forbidden",
    404: "door_shut",
    409: "full",
    429: "rate_limited",
}


class Welcome(pydantic.BaseModel):
    """The door's answer."""

    coalition_id: Ulid
    participant: Id
    token: str = pydantic.Field(pattern="^[!-~]{1,512}$", repr=False)
    role: Id
    host_key: dict[str, Any]
    goal: str | None = None
    roles: Any = None  # not the draft's, so another host may mean something else by it


async def knock(remote: Remote, path: str, request: Json) -> Welcome:
    answer = await remote.ask(path, request, {"origin": "/".join(remote.url.split("/")[:3])})
    try:
        welcome = Welcome.model_validate(checked(remote, answer))
        Jwk.model_validate(welcome.host_key)
    except pydantic.ValidationError as error:
        raise HostFaulty(
            f"{remote.url} does not answer as a door does: {documents.complaint(error)}."
        ) from None
    return welcome


def checked(remote: Remote, answer: Answer) -> Any:
    if answer.status == 200:
        return answer.body
    if answer.status >= 500:
        raise ServiceUnavailable(f"{remote.url} answered {answer.status}.")
    match answer.body:
        case {"error": str(code), "message": str(message)}:
            raise Refused(message[:1000], code[:100])
    raise Refused(f"{remote.url} answered {answer.status}.", _CODES.get(answer.status, "schema_invalid"))


class Line:
    def __init__(self, remote: Remote, welcome: Welcome) -> None:
        self.remote = remote
        self.welcome = welcome
        self.host_key: PublicKey = Jwk.model_validate(welcome.host_key).key
        self._headers = {"authorization": f"Bearer {welcome.token}", RULES_HEADER: str(RULES)}

    async def get(self, path: str, wait_s: float) -> Any:
        return self._body(await self.remote.ask(path, None, self._headers, wait_s=wait_s))

    def check_signed(self, envelope: Json | None) -> Json:
        if not envelope or not self.host_key.has_signed(without(envelope, "sig"), str(envelope.get("sig"))):
            raise HostFaulty("The answer is not signed by the host's key.")
        return envelope

    def stream(self, path: str) -> AbstractAsyncContextManager[httpx2.Response]:
        return self.remote.stream(path, None, self._headers)

    async def send(self, envelope: Json) -> Json:
        """The host's signed receipt. The same envelope is sent until it answers, which is safe."""
        deadline = anyio.current_time() + PATIENCE_S
        while True:
            match reply := await persist(partial(self._exchange, envelope), PATIENCE_S):
                case {"type": "coalition.receipt"}:
                    return reply
                case {"payload": {"code": "rate_limited"}} if anyio.current_time() < deadline:
                    await anyio.sleep(1)
                case {"payload": {"code": str(code), "detail": dict(detail)}}:
                    raise Refused(f"{detail.get('message', code)!s:.1000}", code[:100])
                case _:
                    raise HostFaulty("The host answered with neither a receipt nor an error.")

    async def _exchange(self, envelope: Json) -> Json:
        answer = await self.remote.ask("/a2a", a2a.call(envelope), self._headers | a2a.HEADERS)
        if answer.status == 404:  # a proxy's, since every host has this route
            raise ServiceUnavailable(f"{self.remote.url} answered 404.")
        return self.check_signed(a2a.read_answer(self._body(answer)))

    def _body(self, answer: Answer) -> Any:
        if (body := checked(self.remote, answer)) is None:  # such as a proxy's own page
            raise ServiceUnavailable(f"{self.remote.url} did not answer with JSON.")
        return body
