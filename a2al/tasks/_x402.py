"""x402's `exact` scheme in versions 1 and 2: what a seller asks for, and the EIP-3009 authorization."""

import base64
import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from a2al._app_support import canonical_json as documents
from a2al.core.identity import secp256k1
from a2al.core.identity.aid import Kind
from a2al.core.identity.hashes import keccak256
from a2al.core.identity.wallets import wallet_aid
from a2al.tasks._money import Token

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


class BadPayment(ValueError):
    pass


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, serialize_by_alias=True, validate_by_name=True)


class _Domain(_Model):
    name: str
    version: str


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
        form = self.model_dump()
        if version == 1:
            form["network"] = _V1_NETWORKS.get(self.chain_id, self.network)
            form["maxAmountRequired"] = form.pop("amount")
            form |= {"resource": resource, "description": "", "mimeType": "application/json"}
        return form


class Authorization(_Model):
    payer: Address = Field(alias="from")
    to: Address
    value: Number
    validAfter: Number
    validBefore: Number
    nonce: Annotated[str, Field(pattern="^0x[0-9a-fA-F]{64}$"), AfterValidator(str.lower)]

    def digest(self, asked: Requirement) -> bytes:
        """What is signed. The domain comes from what the seller asked, never from what the buyer sent."""
        names = [keccak256(text.encode()) for text in (asked.extra.name, asked.extra.version)]
        domain = keccak256(_DOMAIN) + b"".join(names) + _words(str(asked.chain_id), asked.asset)
        words = _words(self.payer, self.to, self.value, self.validAfter, self.validBefore, self.nonce)
        return keccak256(b"\x19\x01" + keccak256(domain) + keccak256(keccak256(_TRANSFER) + words))


class Signed(_Model):
    signature: str = Field(pattern="^0x[0-9a-fA-F]{130}$")
    authorization: Authorization


class Payment(_Model):
    """Version 1 names its network at the top, and version 2 in `accepted`."""

    x402Version: Literal[1, 2]
    payload: Signed
    network: str | None = None
    accepted: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def read(cls, given: object) -> Self:
        """From a header's text, or from the object that it encodes."""
        try:
            if isinstance(given, str):
                if len(given) > PAYMENT_BYTES_MAX:
                    raise ValueError(f"it is over {PAYMENT_BYTES_MAX} bytes")
                given = documents.read(base64.b64decode(given.strip(), validate=True))
            return cls.model_validate(given)
        except ValidationError as error:
            raise BadPayment(
                f"The payment is not x402's exact scheme: {documents.complaint(error)}."
            ) from None
        except ValueError as error:
            raise BadPayment(f"The payment is not Base64 of JSON: {error}.") from None

    def check_terms(self, asked: Requirement) -> None:
        grant, network = self.payload.authorization, asked.form(self.x402Version, "")["network"]
        if (self.network if self.x402Version == 1 else self.accepted.get("network")) != network:
            raise BadPayment(f"The payment is not for the network {network}.")
        if grant.to.lower() != asked.payTo.lower():
            raise BadPayment(f"The payment is to {grant.to}, and the payee is {asked.payTo}.")
        if int(grant.value) != int(asked.amount):
            raise BadPayment(f"The payment is of {grant.value}, and the amount is exactly {asked.amount}.")

    def check_times(self, now: float, needed_s: float) -> None:
        if int(self.payload.authorization.validAfter) > now:
            raise BadPayment("The payment is not valid yet. Check the clocks.")
        if int(self.payload.authorization.validBefore) < now + needed_s:
            raise BadPayment(
                f"The payment must stay valid for {needed_s:.0f} s, to outlast the work. Check the clocks."
            )

    def check_signature(self, asked: Requirement) -> str:
        """The payer's address. This takes milliseconds of Python."""
        grant, signature = self.payload.authorization, bytes.fromhex(self.payload.signature[2:])
        if int.from_bytes(signature[32:64]) <= secp256k1.ORDER // 2:
            point = secp256k1.recover(grant.digest(asked), signature[:64], signature[64] - 27)
            if point and (payer := str(wallet_aid(Kind.ETHEREUM, point))).lower() == grant.payer.lower():
                return payer
        raise BadPayment(
            f"The signature is not {grant.payer}'s, for this token and chain. Contract wallets are not taken."
        )

    def for_facilitator(self, asked: Requirement) -> dict[str, Any]:
        """Built afresh, so that nothing unchecked is passed on, and no quote's id."""
        form = asked.form(self.x402Version, "urn:a2al:task")
        about = (
            {"accepted": form} if self.x402Version == 2 else {"scheme": "exact", "network": form["network"]}
        )
        payment = {"x402Version": self.x402Version, **about, "payload": self.payload.model_dump()}
        return {"x402Version": self.x402Version, "paymentPayload": payment, "paymentRequirements": form}


def header(value: object) -> str:
    return base64.b64encode(json.dumps(value).encode()).decode()


def _words(*numbers: str) -> bytes:
    return b"".join(int(text, 16 if text.startswith("0x") else 10).to_bytes(32) for text in numbers)
