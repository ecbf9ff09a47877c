"""The root of the error tree, and the errors that pure protocol code can raise."""


class A2ALError(Exception):
    """The base of every error that this library raises."""


class InvalidAID(A2ALError, ValueError):
    """Text or bytes that are not an AID."""


class InvalidIdentity(A2ALError, ValueError):
    """A key, proof, signature or identity file that cannot be used."""


class InvalidInvite(A2ALError, ValueError):
    """An invite that cannot be redeemed.

    `reason` is `damaged`, `expired`, `used`, `unknown`, `own`, or `network` if only one of the two nodes has
    a `network_key`.
    """

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message, reason)
        self.reason = reason

    def __str__(self) -> str:
        return str(self.args[0])


class TooLarge(A2ALError):
    """Something is over its limit. It was refused whole, never cut."""

    def __init__(self, message: str, size: int, limit: int) -> None:
        super().__init__(message, size, limit)
        self.size = size
        self.limit = limit

    def __str__(self) -> str:
        return str(self.args[0])


class Malformed(A2ALError, ValueError):
    """Bytes from a peer that break the protocol. They cost at most their datagram or stream."""
