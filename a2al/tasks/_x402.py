"""Paying by x402's `exact` scheme, in versions 1 and 2.

The seller states a `Requirement`. The buyer's `Wallet` signs an EIP-3009 `Authorization` for it, and sends
that in a `Payment`. The seller checks what it can offline, and has a `Facilitator` check the funds and move
them on the chain.
"""

import base64
import hmac
import json
import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Annotated, Any, Literal, Protocol, Self, final

import httpx2
from attrs import field, frozen
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from a2al._app_support import canonical_json
from a2al._app_support.http_service import HttpService, Reuse, ServiceUnavailable
from a2al._base import arguments
from a2al.core.identity import wallets
from a2al.core.identity.aid import AidKind
from a2al.core.identity.hashes import keccak256
from a2al.core.identity.wallets import wallet_aid
from a2al.tasks import _arguments as checks
from a2al.tasks._money import SANDBOX_TOKEN, Token, address

PAYMENT_BYTES_MAX = 8192
_V1_NETWORKS = {
    1: "ethereum",
    137: "polygon",
    8453: "base",
    43113: "avalanche-fuji",
    43114: "avalanche",
    80002: "polygon-amoy",
    84532: "base-sepolia",
}
_DOMAIN = b"EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
_TRANSFER = (
    b"TransferWithAuthorization(address from,address to,uint256 value,uint256 validAfter,"
    b"uint256 validBefore,bytes32 nonce)"
)

Address = Annotated[str, Field(pattern="^0x[0-9a-fA-F]{40}$")]
Number = Annotated[str, Field(pattern="^[0-9]{1,77}$")]  # all of which fit in a word

VALID_S_MAX = 9 * 86400  # of what a wallet signs, whatever the seller asks for

SETTLE_TIMEOUT_S = 120


class BadPayment(ValueError):
    """A payment is malformed, or is not what the seller asked for."""


class _Model(BaseModel):
    """The base of x402's messages, which are frozen and are written with x402's field names."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True, validate_by_name=True)


# The token's EIP-712 domain. A docstring here or on `Requirement` would show in the OpenAPI document.
class _Domain(_Model):
    name: str
    version: str


# What a seller asks to be paid, in x402's own field names. `amount` is in the token's least units.
class Requirement(_Model):
    scheme: Literal["exact"] = "exact"
    network: str = Field(pattern="^eip155:[0-9]{1,19}$")
    asset: Address
    amount: Number
    payTo: Address
    maxTimeoutSeconds: int = Field(gt=0)
    extra: _Domain

    @classmethod
    def of(cls, token: Token, units: int, pay_to: str, valid_s: int) -> Self:
        return cls(
            network=f"eip155:{token.chain_id}",
            asset=token.address,
            amount=str(units),
            payTo=pay_to,
            maxTimeoutSeconds=valid_s,
            extra=_Domain(name=token.name, version=token.version),
        )

    @property
    def chain_id(self) -> int:
        return int(self.network.partition(":")[2])

    def is_in(self, token: Token) -> bool:
        return (self.chain_id, self.asset.lower()) == (token.chain_id, token.address.lower())

    def form(self, version: int, resource: str) -> dict[str, Any]:
        """This requirement as one version of x402 writes it."""
        form = self.model_dump()
        if version == 1:
            form["network"] = _V1_NETWORKS.get(self.chain_id, self.network)
            form["maxAmountRequired"] = form.pop("amount")
            form |= {"resource": resource, "description": "", "mimeType": "application/json"}
        return form


class Authorization(_Model):
    """EIP-3009's permission to transfer an amount once, within a span of time."""

    payer: Address = Field(alias="from")
    to: Address
    value: Number
    validAfter: Number
    validBefore: Number
    nonce: Annotated[str, Field(pattern="^0x[0-9a-fA-F]{64}$"), AfterValidator(str.lower)]

    def digest(self, asked: Requirement) -> bytes:
        """The EIP-712 hash that is signed.

        The domain comes from what the seller asked, never from what the buyer sent.
        """
        names = [keccak256(text.encode()) for text in (asked.extra.name, asked.extra.version)]
        domain = keccak256(_DOMAIN) + b"".join(names) + _words(str(asked.chain_id), asked.asset)
        words = _words(self.payer, self.to, self.value, self.validAfter, self.validBefore, self.nonce)
        return keccak256(b"\x19\x01" + keccak256(domain) + keccak256(keccak256(_TRANSFER) + words))


class Signed(_Model):
    """An authorization with its payer's signature."""

    signature: str = Field(pattern="^0x[0-9a-fA-F]{130}$")
    authorization: Authorization


class Payment(_Model):
    """What a buyer sends to pay.

    Version 1 names its network at the top, and version 2 in `accepted`.
    """

    x402Version: Literal[1, 2]
    payload: Signed
    network: str | None = None
    accepted: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def read(cls, given: object) -> Self:
        """Parse a header's text, or the object that it encodes; or raise `BadPayment`."""
        try:
            if isinstance(given, str):
                if len(given) > PAYMENT_BYTES_MAX:
                    raise ValueError(f"it is over {PAYMENT_BYTES_MAX} bytes")
                given = canonical_json.read(base64.b64decode(given.strip(), validate=True))
            return cls.model_validate(given)
        except ValidationError as error:
            raise BadPayment(
                f"The payment is not x402's exact scheme: {canonical_json.describe_errors(error)}."
            ) from None
        except ValueError as error:
            raise BadPayment(f"The payment is not Base64 of JSON: {error}.") from None

    def check_terms(self, asked: Requirement) -> None:
        """Raise `BadPayment` unless the network, the payee and the amount are as asked."""
        authorization = self.payload.authorization
        network = asked.form(self.x402Version, "")["network"]
        given_network = self.network if self.x402Version == 1 else self.accepted.get("network")
        if given_network != network:
            raise BadPayment(f"The payment is not for the network {network}.")
        if authorization.to.lower() != asked.payTo.lower():
            raise BadPayment(f"The payment is to {authorization.to}, and the payee is {asked.payTo}.")
        if int(authorization.value) != int(asked.amount):
            raise BadPayment(
                f"The payment is of {authorization.value}, and the amount is exactly {asked.amount}."
            )

    def check_times(self, now: float, needed_s: float) -> None:
        """Raise `BadPayment` unless it is valid now, and for this much longer."""
        if int(self.payload.authorization.validAfter) > now:
            raise BadPayment("The payment is not valid yet. Check the clocks.")
        if int(self.payload.authorization.validBefore) < now + needed_s:
            raise BadPayment(
                f"The payment must stay valid for {needed_s:.0f} s, to outlast the work. Check the clocks."
            )

    def check_signature(self, asked: Requirement) -> str:
        """Return the payer's address, or raise `BadPayment`. It takes milliseconds, so run it in a thread."""
        authorization = self.payload.authorization
        signature = bytes.fromhex(self.payload.signature[2:])  # r, s and v
        # A token such as USDC refuses a signature whose s is in the upper half, so it would never settle.
        if int.from_bytes(signature[32:64]) <= wallets.CURVE_ORDER // 2:
            point = wallets.recover_point(authorization.digest(asked), signature[:64], signature[64] - 27)
            if point:
                payer = str(wallet_aid(AidKind.ETHEREUM, point))
                if payer.lower() == authorization.payer.lower():
                    return payer
        raise BadPayment(
            f"The signature is not {authorization.payer}'s, for this token and chain. "
            "Contract wallets are not taken."
        )

    def for_facilitator(self, asked: Requirement) -> dict[str, Any]:
        """The request to verify or settle this payment.

        It is built afresh, so that nothing unchecked is passed on, and no quote's id.
        """
        form = asked.form(self.x402Version, "urn:a2al:task")
        if self.x402Version == 2:
            about: dict[str, Any] = {"accepted": form}
        else:
            about = {"scheme": "exact", "network": form["network"]}
        payment = {"x402Version": self.x402Version, **about, "payload": self.payload.model_dump()}
        return {"x402Version": self.x402Version, "paymentPayload": payment, "paymentRequirements": form}


def header(value: object) -> str:
    """Encode a value as x402's headers carry it: Base64 of JSON."""
    return base64.b64encode(json.dumps(value).encode()).decode()


def _words(*numbers: str) -> bytes:
    """Encode decimal or hexadecimal numbers as the EVM's 32-byte words."""
    return b"".join(int(text, 16 if text.startswith("0x") else 10).to_bytes(32) for text in numbers)


@final
class Wallet:
    """A buyer's Ethereum private key, and the one token that it may spend.

    Args:
        private_key: 32 bytes, or their hexadecimal.
        token: The token in which it signs payments.

    Attributes:
        address: The wallet's Ethereum address.
        token: The token that it may spend.

    Raises:
        ValueError: `private_key` is not a private key.
    """

    def __init__(self, private_key: str | bytes, token: Token) -> None:
        arguments.instance(private_key, "private_key", str, bytes, bytearray, memoryview)
        if isinstance(private_key, str):
            digits = re.fullmatch(r"""[\s"'\ufeff]*(?:0[xX])?([0-9a-fA-F]{64})[\s"']*""", private_key)
            private_key = bytes.fromhex(digits[1]) if digits else b""
        if len(private_key) != 32 or not 0 < int.from_bytes(private_key) < wallets.CURVE_ORDER:
            raise ValueError("`private_key` is 32 bytes, or 64 hexadecimal digits. An address has only 40.")
        arguments.instance(token, "token", Token)
        self._secret = bytes(private_key)
        self.token = token
        self.address = str(wallet_aid(AidKind.ETHEREUM, wallets.public_point(self._secret)))

    def __repr__(self) -> str:
        return f"<Wallet {self.address}>"

    def _derive(self, text: str) -> str:
        """Derive 64 hexadecimal digits from the text, which nobody can do without this key."""
        return hmac.digest(self._secret, text.encode(), "sha256").hex()

    def _pay(self, asked: Requirement, quote_id: str, now: float) -> str:
        """Sign a payment for a quote, and return the header that carries it.

        The nonce comes from the quote, so the chain charges it once, however often it is signed.
        """
        authorization = Authorization.model_validate(
            {
                "from": self.address,
                "to": asked.payTo,
                "value": asked.amount,
                "validAfter": "0",
                "validBefore": str(int(now) + min(asked.maxTimeoutSeconds, VALID_S_MAX)),
                "nonce": "0x" + self._derive(f"a2al nonce {quote_id}"),
            }
        )
        pair, recovery_id = wallets.sign_digest(self._secret, authorization.digest(asked))
        signed = Signed(signature=f"0x{pair.hex()}{27 + recovery_id:02x}", authorization=authorization)
        return header({"x402Version": 2, "accepted": asked.model_dump(), "payload": signed.model_dump()})


class Facilitator(Protocol):
    """The service that checks payments against the chain and settles them: x402's `/verify` and `/settle`.

    Implement it for a facilitator that a URL alone cannot reach, or that is in your process. An exception
    from either method means "try again".
    """

    async def verify(self, request: dict[str, Any], /) -> Mapping[str, Any]:
        """Check that a payment could be settled now.

        Args:
            request: `{x402Version, paymentPayload, paymentRequirements}`.

        Returns:
            `{isValid, invalidReason?}`.
        """

    async def settle(self, request: dict[str, Any], /) -> Mapping[str, Any]:
        """Move the money.

        Args:
            request: As for `verify`.

        Returns:
            `{success, transaction, errorReason?}`.
        """


class NeverSent(Exception):
    """A request did not reach the facilitator, or was turned away, so it cannot have acted."""


class _HttpFacilitator:
    """A facilitator at a URL."""

    def __init__(self, url: str) -> None:
        self._http = HttpService(None, url)
        self.keep_alive = self._http.keep_alive()

    async def verify(self, request: dict[str, Any], /) -> Mapping[str, Any]:
        return await self._ask("/verify", request, "isValid", Reuse.AND_RESEND)

    async def settle(self, request: dict[str, Any], /) -> Mapping[str, Any]:
        # A kept connection that the server closes would leave the payment in doubt for no reason.
        return await self._ask("/settle", request, "success", Reuse.NEVER)

    async def _ask(self, path: str, request: dict[str, Any], verdict: str, reuse: Reuse) -> Mapping[str, Any]:
        try:
            answer = await self._http.request(path, request, reuse=reuse)
        except ServiceUnavailable as error:
            if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                raise NeverSent(repr(error.__cause__)) from None
            # The message is logged, and the URL may hold a key.
            raise ServiceUnavailable(str(error).replace(self._http.url, "It")) from None
        if answer.status < 500 and isinstance(answer.body, dict) and verdict in answer.body:
            return answer.body
        failure = NeverSent if answer.status in (401, 403, 404, 405, 429) else ServiceUnavailable
        raise failure(f"It answered {answer.status}, with no verdict.")


class _SandboxFacilitator:
    """A sandbox's facilitator, which approves every payment and moves no money."""

    async def verify(self, request: dict[str, Any], /) -> Mapping[str, Any]:
        return {"isValid": True}

    async def settle(self, request: dict[str, Any], /) -> Mapping[str, Any]:
        return {"success": True, "transaction": ""}


def _facilitator(given: str | Facilitator) -> Facilitator:
    if isinstance(given, str):
        return _HttpFacilitator(checks.url(given, "facilitator"))
    has_methods = all(callable(getattr(given, name, None)) for name in ("verify", "settle"))
    if isinstance(given, type) or not has_methods:
        raise TypeError("`facilitator` is an http or https URL, or an object with `verify` and `settle`.")
    return given


def _pay_to(given: str) -> str:
    return address(given, "pay_to")


@final
@frozen(kw_only=True)
class Payments:
    """How a seller is paid.

    Attributes:
        token: The token that it takes.
        pay_to: The Ethereum address that is paid.
        facilitator: What verifies and settles payments. Give a URL or a `Facilitator`.

    Raises:
        ValueError: `facilitator` is not a valid URL, or `pay_to` is not an address, or is one at which money
            would be lost.
    """

    token: Token
    pay_to: str = field(converter=_pay_to)
    facilitator: Facilitator = field(converter=_facilitator, repr=False)

    def __attrs_post_init__(self) -> None:
        arguments.instance(self.token, "token", Token)
        if not int(self.pay_to, 16) or self.pay_to == self.token.address:
            raise ValueError(f"What is paid to {self.pay_to} is lost. `pay_to` is your wallet's address.")


def keep_facilitator_alive(payments: Payments | None) -> AbstractAsyncContextManager[None]:
    """Return a context manager inside which the connections to a facilitator at a URL are reused."""
    if payments and isinstance(payments.facilitator, _HttpFacilitator):
        return payments.facilitator.keep_alive
    return nullcontext()


SANDBOX = Payments(token=SANDBOX_TOKEN, pay_to="0x" + "5e11".zfill(40), facilitator=_SandboxFacilitator())
