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

Amount = str | int | Decimal
DIGITS_MAX = 36
AMOUNT_LIMIT = 10**18


def amount(value: Amount, name: str) -> Decimal:
    """Parse an amount that a user gave. A float is refused, since it is not exact."""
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


def format_amount(number: Decimal) -> str:
    """Write an amount with no exponent and no trailing zeros, so that equal amounts have equal text."""
    text = f"{number:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def address(value: str | AID, name: str = "address") -> str:
    """An Ethereum address with its checksum, which is also how an Ethereum AID is spelled."""
    arguments.instance(value, name, str, bytes, AID)
    try:
        text = str(AID(value))
        if re.fullmatch("0x.{40}", text):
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
    """An EIP-3009 token on one chain, in which prices are stated and paid.

    Attributes:
        chain_id: The id of the chain, such as 8453 for Base.
        address: The address of the token's contract.
        name: The name in the token's EIP-712 domain.
        version: The version in that domain.
        decimals: How many decimal places a whole token has.

    Raises:
        ValueError: `address` is not an Ethereum address, or a number is out of range.
    """

    chain_id: int
    address: str = field(converter=address)
    name: str
    version: str
    decimals: int

    def __attrs_post_init__(self) -> None:
        arguments.whole(self.chain_id, "chain_id", 1)
        arguments.whole(self.decimals, "decimals", 0, DIGITS_MAX)
        arguments.text(self.name, "name")
        arguments.text(self.version, "version")


@final
@frozen
class Price:
    """A formula for what one input costs, in whole tokens.

    An amount is given as text such as `"0.05"`, an int or a `Decimal`.

    Attributes:
        base: What every input costs.
        per: Further rates, by the name of a parameter. Each is charged per item of a list, per character of a
            text, or per unit of a number.

    Raises:
        ValueError: An amount is negative, too large or not a number.
    """

    base: Decimal = field(converter=_base, default=Decimal(0))
    per: Mapping[str, Decimal] = field(converter=_rates, factory=dict, kw_only=True)

    def __str__(self) -> str:
        return " + ".join(
            [
                format_amount(self.base),
                *(f"{format_amount(rate)} * {name}" for name, rate in self.per.items()),
            ]
        )

    def __bool__(self) -> bool:
        return any([self.base, *self.per.values()])


def least_units(price: Price, input: Mapping[str, Any], token: Token) -> int:
    """What the input costs in the token's least units, rounded up."""
    total = Fraction(price.base)
    for name, rate in price.per.items():
        value = input[name] or 0
        # The plus makes an int of a bool, and going through text keeps 0.1 exactly a tenth.
        count = Fraction(str(+value)) if isinstance(value, int | float) else len(value)
        total += Fraction(rate) * max(count, 0)
    return math.ceil(total * int(10**token.decimals))


def whole_tokens(units: int, token: Token) -> Decimal:
    """Convert a number of the token's least units to whole tokens, exactly."""
    return Decimal(format_amount(Decimal(f"{units}e-{token.decimals}")))


USDC_ON_BASE = Token(8453, "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913", "USD Coin", "2", 6)
"""The `Token` for USDC on the Base chain."""
# Nobody can deploy a contract at this address, so an authorization for it is worth nothing anywhere.
SANDBOX_TOKEN = Token(31337, "0x" + "5a4d".zfill(40), "Sandbox", "1", 6)
