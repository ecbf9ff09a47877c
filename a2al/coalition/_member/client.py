"""A member's HTTP requests to its host: asking for a seat, sending envelopes, and reading the log."""

from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import anyio
import httpx2
import pydantic

from a2al._app_support import canonical_json
from a2al._app_support.http_service import (
    HttpService,
    Reuse,
    ServiceResponse,
    ServiceUnavailable,
    retry_while_unavailable,
)
from a2al.coalition import _wire as wire
from a2al.coalition._errors import HostFaulty, Refused
from a2al.coalition._rules.messages import RULES, RULES_HEADER, without
from a2al.coalition._rules.values import Id, Json, Jwk, JwsPublicKey, Ulid

SEND_TIMEOUT_S = 15 * 60
RATE_LIMITED_RETRY_S = 1
# What a status means when it comes with no code of the host's.
_CODES = {
    400: "bad_card",
    401: "unauthorized",
    403: "forbidden",
    404: "door_shut",
    409: "full",
    429: "rate_limited",
}


class JoinAccepted(pydantic.BaseModel):
    """The host's answer to a request for a seat."""

    coalition_id: Ulid
    participant: Id
    token: str = pydantic.Field(pattern="^[!-~]{1,512}$", repr=False)
    role: Id
    host_key: dict[str, Any]
    goal: str | None = None
    roles: Any = None  # not the draft's, so another host may mean something else by it


async def request_seat(http: HttpService, path: str, request: Json) -> JoinAccepted:
    """Ask a host for a seat. The draft has it demand an `Origin` that is its own."""
    answer = await http.request(
        path, request, {"origin": "/".join(http.url.split("/")[:3])}, reuse=Reuse.NEVER
    )
    try:
        welcome = JoinAccepted.model_validate(body_of(http, answer))
        Jwk.model_validate(welcome.host_key)
    except pydantic.ValidationError as error:
        raise HostFaulty(
            f"{http.url} does not answer as a host does: {canonical_json.describe_errors(error)}."
        ) from None
    return welcome


def body_of(http: HttpService, answer: ServiceResponse) -> Any:
    """Return the body of a 200, or raise the error that another response stands for."""
    if answer.status == 200:
        return answer.body
    if answer.status >= 500:
        raise ServiceUnavailable(f"{http.url} answered {answer.status}.")
    match answer.body:
        case {"error": str(code), "message": str(message)}:
            raise Refused(message[:1000], code[:100])
    raise Refused(f"{http.url} answered {answer.status}.", _CODES.get(answer.status, "schema_invalid"))


class HostClient:
    """A seated member's client of its host. It presents the token, and checks the host's signatures."""

    def __init__(self, http: HttpService, welcome: JoinAccepted) -> None:
        self.http = http
        self.welcome = welcome
        self.host_key: JwsPublicKey = Jwk.model_validate(welcome.host_key).key
        self._headers = {"authorization": f"Bearer {welcome.token}", RULES_HEADER: str(RULES)}

    async def get(self, path: str, wait_s: float) -> Any:
        return self._body(await self.http.request(path, None, self._headers, wait_s=wait_s))

    def check_signed(self, envelope: Json | None) -> Json:
        """Return the envelope if the host has signed it, or else raise `HostFaulty`."""
        if not envelope or not self.host_key.has_signed(without(envelope, "sig"), str(envelope.get("sig"))):
            raise HostFaulty("The answer is not signed by the host's key.")
        return envelope

    def stream(self, path: str) -> AbstractAsyncContextManager[httpx2.Response]:
        return self.http.stream(path, None, self._headers)

    async def send(self, envelope: Json) -> Json:
        """Send an envelope, and return the host's signed receipt; or raise `Refused`.

        The same envelope is sent until the host answers, which is safe since it is logged only once.
        """
        deadline = anyio.current_time() + SEND_TIMEOUT_S
        while True:
            reply = await retry_while_unavailable(partial(self._exchange, envelope), SEND_TIMEOUT_S)
            match reply:
                case {"type": "coalition.receipt"}:
                    return reply
                case {"payload": {"code": "rate_limited"}} if anyio.current_time() < deadline:
                    await anyio.sleep(RATE_LIMITED_RETRY_S)
                case {"payload": {"code": str(code), "detail": dict(detail)}}:
                    raise Refused(f"{detail.get('message', code)!s:.1000}", code[:100])
                case _:
                    raise HostFaulty("The host answered with neither a receipt nor an error.")

    async def _exchange(self, envelope: Json) -> Json:
        answer = await self.http.request("/a2a", wire.write_call(envelope), self._headers | wire.HEADERS)
        if answer.status == 404:  # a proxy's, since every host has this route
            raise ServiceUnavailable(f"{self.http.url} answered 404.")
        return self.check_signed(wire.read_answer(self._body(answer)))

    def _body(self, answer: ServiceResponse) -> Any:
        body = body_of(self.http, answer)
        if body is None:  # such as a proxy's own page
            raise ServiceUnavailable(f"{self.http.url} did not answer with JSON.")
        return body
