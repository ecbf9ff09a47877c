"""Where a seller's money goes, and the facilitator that moves it."""

from collections.abc import Mapping
from typing import Any, Protocol, final

import httpx2
from attrs import field, frozen

from a2al._app_support.http_service import Remote, ServiceUnavailable
from a2al._base import arguments
from a2al.tasks import _arguments as checks
from a2al.tasks._money import SANDBOX_TOKEN, Token, address

FACILITATOR_S = 120


class Facilitator(Protocol):
    """x402's `/verify` and `/settle`, for one that a URL alone cannot reach, or that is in your process.

    Each takes `{x402Version, paymentPayload, paymentRequirements}`. An exception means "try again".
    """

    async def verify(self, request: dict[str, Any], /) -> Mapping[str, Any]:
        """`{isValid, invalidReason?}`"""

    async def settle(self, request: dict[str, Any], /) -> Mapping[str, Any]:
        """`{success, transaction, errorReason?}`"""


class NeverSent(Exception):
    """The facilitator cannot have acted."""


class _OverHTTP:
    def __init__(self, url: str) -> None:
        self._remote = Remote(None, url)

    async def verify(self, request: dict[str, Any], /) -> Mapping[str, Any]:
        return await self._ask("/verify", request, "isValid")

    async def settle(self, request: dict[str, Any], /) -> Mapping[str, Any]:
        return await self._ask("/settle", request, "success")

    async def _ask(self, path: str, request: dict[str, Any], verdict: str) -> Mapping[str, Any]:
        try:
            answer = await self._remote.ask(path, request)
        except ServiceUnavailable as error:
            if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                raise NeverSent(repr(error.__cause__)) from None
            # The message is logged, and the URL may hold a key.
            raise ServiceUnavailable(str(error).replace(self._remote.url, "It")) from None
        if answer.status < 500 and isinstance(answer.body, dict) and verdict in answer.body:
            return answer.body
        failure = NeverSent if answer.status in (401, 403, 404, 405, 429) else ServiceUnavailable
        raise failure(f"It answered {answer.status}, with no verdict.")


class _Pretending:
    async def verify(self, request: dict[str, Any], /) -> Mapping[str, Any]:
        return {"isValid": True}

    async def settle(self, request: dict[str, Any], /) -> Mapping[str, Any]:
        return {"success": True, "transaction": ""}


def _facilitator(given: str | Facilitator) -> Facilitator:
    if isinstance(given, str):
        return _OverHTTP(checks.url(given, "facilitator"))
    if isinstance(given, type) or not all(
        callable(getattr(given, one, None)) for one in ("verify", "settle")
    ):
        raise TypeError("`facilitator` is an http or https URL, or an object with `verify` and `settle`.")
    return given


def _pay_to(given: str) -> str:
    return address(given, "pay_to")


@final
@frozen(kw_only=True)
class Payments:
    """Take `token`, paid to the address `pay_to`, through a facilitator: a URL or a `Facilitator`."""

    token: Token
    pay_to: str = field(converter=_pay_to)
    facilitator: Facilitator = field(converter=_facilitator, repr=False)

    def __attrs_post_init__(self) -> None:
        arguments.instance(self.token, "token", Token)
        if not int(self.pay_to, 16) or self.pay_to == self.token.address:
            raise ValueError(f"What is paid to {self.pay_to} is lost. `pay_to` is your wallet's address.")


SANDBOX = Payments(token=SANDBOX_TOKEN, pay_to="0x" + "5e11".zfill(40), facilitator=_Pretending())
