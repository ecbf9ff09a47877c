"""Tokens, amounts and price formulas. An amount is an exact decimal number of whole tokens."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Any, final

from attrs import field, frozen

from a2al import AID, InvalidAID
from a2al._base import arguments
from a2al.tasks import _arguments as checks

Amount = str | int | Decimal
DIGITS_MAX = 36
AMOUNT_LIMIT = 10**18


def amount(value: Amount, name: str) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, Amount):
        raise TypeError(f"`{name}` is text such as '0.05', an int or a Decimal, not {type(value).__name__}.")
    try:
        number = Decimal(value)
        if 0 <= number < AMOUNT_LIMIT and -DIGITS_MAX <= int(number.as_tuple().exponent) <= DIGITS_MAX:
            return number.copy_abs()  # for -0
    except InvalidOperation:
        pass
    raise ValueError(
        f"`{name}` is {value!r:.60}, which is not an amount. "
        "Give a number from 0 up with no sign or unit: '0.05'."
    )


def spell(number: Decimal) -> str:
    text = f"{number:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def address(value: str | AID, name: str = "address") -> str:
    """An Ethereum address with its checksum, which is also how an Ethereum AID is spelled."""
    arguments.instance(value, name, str, bytes, AID)
    try:
        if re.fullmatch("0x.{40}", text := str(AID(value))):
            return text
    except InvalidAID as error:
        raise ValueError(f"`{name}` is an Ethereum address. {error}") from None
    raise ValueError(f"`{name}` is an Ethereum address, which is 0x and 40 digits, and {text} is not.")


def _base(value: Amount) -> Decimal:
    return amount(value, "base")


def _rates(per: Mapping[str, Amount]) -> dict[str, Decimal]:
    if not isinstance(per, Mapping) or not all(isinstance(name, str) for name in per):
        raise TypeError("`per` maps the names of parameters to their rates.")
    return {name: amount(rate, "per") for name, rate in per.items()}


@final
@frozen
class Token:
    """An EIP-3009 token on one chain. `name` and `version` are those of its EIP-712 domain."""

    chain_id: int
    address: str = field(converter=address)
    name: str
    version: str
    decimals: int

    def __attrs_post_init__(self) -> None:
        arguments.whole(self.chain_id, "chain_id", 1)
        arguments.whole(self.decimals, "decimals", 0, DIGITS_MAX)
        checks.json_text(self.name, "name")
        checks.json_text(self.version, "version")


@final
@frozen
class Price:
    """`base`, plus a rate `per` item of a list, character of a text or unit of a number in the input."""

    base: Decimal = field(converter=_base, default=Decimal(0))
    per: Mapping[str, Decimal] = field(converter=_rates, factory=dict, kw_only=True)

    def __str__(self) -> str:
        return " + ".join([spell(self.base), *(f"{spell(rate)} * {name}" for name, rate in self.per.items())])

    def __bool__(self) -> bool:
        return any([self.base, *self.per.values()])


def least_units(price: Price, input: Mapping[str, Any], token: Token) -> int:
    """What the input costs in the token's least units, rounded up."""
    total = Fraction(price.base)
    for name, rate in price.per.items():
        value = input[name] or 0
        count = Fraction(str(+value)) if isinstance(value, int | float) else len(value)
        total += Fraction(rate) * max(count, 0)
    return math.ceil(total * int(10**token.decimals))


def whole_tokens(units: int, token: Token) -> Decimal:
    return Decimal(spell(Decimal(f"{units}e-{token.decimals}")))


USDC_ON_BASE = Token(8453, "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913", "USD Coin", "2", 6)
# Nobody can deploy a contract at this address, so an authorization for it is worth nothing anywhere.
SANDBOX_TOKEN = Token(31337, "0x" + "5a4d".zfill(40), "Sandbox", "1", 6)
