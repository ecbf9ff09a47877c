"""What can go wrong in a coalition, split by who can mend it."""

from a2al.core.errors import A2ALError


class Refused(A2ALError):
    """The coalition's rules do not allow this, or the host does not admit this member.

    Attributes:
        code: Why, for a program to act on: one of the draft's, such as `stage_mismatch`, or one of
            admission's, such as `door_shut`.
    """

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


class InvalidArgument(Refused, ValueError):
    """A value that the draft's schemas do not allow. It is refused as the host would, without being sent."""

    def __init__(self, message: str, code: str = "schema_invalid") -> None:
        super().__init__(message, code)


class NotApproved(A2ALError):
    """The owner gave no answer, or would not join. Nothing was logged."""


class HostFaulty(A2ALError):
    """The host's log breaks the rules, or contradicts a receipt that the host has signed."""
