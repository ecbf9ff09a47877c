"""The root of the error tree, and the errors that pure protocol code can raise."""


class A2ALError(Exception):
    """The base of every error that this library raises."""


class InvalidAID(A2ALError, ValueError):
    """The text or bytes that were given are not an AID."""


class InvalidIdentity(A2ALError, ValueError):
    """A key, proof, signature or identity file cannot be used."""


class InvalidInvite(A2ALError, ValueError):
    """An invite cannot be redeemed.

    Attributes:
        reason: One of `damaged`, `expired`, `used`, `unknown` and `own`, or `network` if only one of the two
            nodes has a `network_key`.
    """

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message, reason)  # all the arguments, so that it can be pickled
        self.reason = reason

    def __str__(self) -> str:
        return str(self.args[0])


class TooLarge(A2ALError):
    """Something is over its limit. It was refused whole, and never cut.

    Attributes:
        size: How large it is, in the unit that the message gives.
        limit: The most that is allowed, in the same unit.
    """

    def __init__(self, message: str, size: int, limit: int) -> None:
        super().__init__(message, size, limit)  # all the arguments, so that it can be pickled
        self.size = size
        self.limit = limit

    def __str__(self) -> str:
        return str(self.args[0])


class Malformed(A2ALError, ValueError):
    """Bytes from a peer break the protocol. They cost at most their datagram or stream."""
