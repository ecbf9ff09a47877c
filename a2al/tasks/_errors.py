"""What can go wrong in a sale, split by what the buyer can do next."""

from decimal import Decimal
from typing import TYPE_CHECKING

from a2al import A2ALError

if TYPE_CHECKING:
    from a2al.tasks._wire import Ticket


class _Detailed(A2ALError):
    """An error whose `args` hold its attributes too, so that it can be copied. It prints as its message."""

    def __str__(self) -> str:
        return str(self.args[0])


class Refused(_Detailed):
    """The seller did not take the request, and charged nothing for it.

    Attributes:
        code: Why, for a program to act on, such as `quota_spent`.
        status: The HTTP status of the refusal.
    """

    def __init__(self, message: str, code: str, status: int) -> None:
        super().__init__(message, code, status)
        self.code = code
        self.status = status


class TaskFailed(_Detailed):
    """A task ended with no result, and was not charged. A handler raises it to tell the buyer why.

    Args:
        message: What the buyer is told.
        code: Why it failed, for a program to act on. It is kept as the attribute `code`.
    """

    def __init__(self, message: str, code: str = "failed") -> None:
        super().__init__(message, code)
        self.code = code


class TooExpensive(_Detailed):
    """The quoted price is over the buyer's cap, or in a token that it does not hold. Nothing was signed.

    Attributes:
        price: The quoted price, in whole tokens.
    """

    def __init__(self, message: str, price: Decimal) -> None:
        super().__init__(message, price)
        self.price = price


class Unfinished(A2ALError, TimeoutError):
    """The buyer's `timeout` ran out before it had a result.

    Attributes:
        ticket: What collects the task later, or None if nothing was ordered.
    """

    def __init__(self, message: str, ticket: "Ticket | None" = None) -> None:
        super().__init__(message)
        self.ticket = ticket


class NotVerified(A2ALError):
    """A deliverable, a ledger or a seller's answer is not what it claims to be, or is from a sandbox."""
