"""A buyer's key, which signs authorizations in one token."""

import hmac
import re
from typing import final

from a2al._base import arguments
from a2al.core.identity import secp256k1
from a2al.core.identity.aid import Kind
from a2al.core.identity.wallets import wallet_aid
from a2al.tasks._money import Token
from a2al.tasks._x402 import Authorization, Requirement, Signed, header

VALID_S_MAX = 9 * 86400


@final
class Wallet:
    """An Ethereum private key, as 32 bytes or their hexadecimal, and the one token that it may spend."""

    def __init__(self, private_key: str | bytes, token: Token) -> None:
        arguments.instance(private_key, "private_key", str, bytes, bytearray, memoryview)
        if isinstance(private_key, str):
            digits = re.fullmatch(r"""[\s"'\ufeff]*(?:0[xX])?([0-9a-fA-F]{64})[\s"']*""", private_key)
            private_key = bytes.fromhex(digits[1]) if digits else b""
        if len(private_key) != 32 or not 0 < int.from_bytes(private_key) < secp256k1.ORDER:
            raise ValueError("`private_key` is 32 bytes, or 64 hexadecimal digits. An address has only 40.")
        arguments.instance(token, "token", Token)
        self._secret = bytes(private_key)
        self.token = token
        self.address = str(wallet_aid(Kind.ETHEREUM, secp256k1.public_point(self._secret)))

    def __repr__(self) -> str:
        return f"<Wallet {self.address}>"

    def _derive(self, text: str) -> str:
        """64 hexadecimal digits that only this key's holder can compute from the text."""
        return hmac.digest(self._secret, text.encode(), "sha256").hex()

    def _pay(self, asked: Requirement, quote_id: str, now: float) -> str:
        """The nonce comes from the quote, so the chain charges it once, however often it is signed."""
        grant = Authorization.model_validate(
            {
                "from": self.address,
                "to": asked.payTo,
                "value": asked.amount,
                "validAfter": "0",
                "validBefore": str(int(now) + min(asked.maxTimeoutSeconds, VALID_S_MAX)),
                "nonce": "0x" + self._derive(f"a2al nonce {quote_id}"),
            }
        )
        pair, recovery_id = secp256k1.sign(self._secret, grant.digest(asked))
        signed = Signed(signature=f"0x{pair.hex()}{27 + recovery_id:02x}", authorization=grant)
        return header({"x402Version": 2, "accepted": asked.model_dump(), "payload": signed.model_dump()})
