"""The errors of a running node, split by what the caller can do next. The pure ones are in `core.errors`."""

import anyio

from a2al.core.errors import A2ALError
from a2al.core.identity.aid import AID


class _AboutPeer(A2ALError):
    """An error that names the agent concerned in its attribute `peer`."""

    def __init__(self, message: str, peer: AID) -> None:
        super().__init__(message, peer)  # pickle calls the class again with these
        self.peer = peer

    def __str__(self) -> str:
        return str(self.args[0])


class PeerNotFound(_AboutPeer):
    """The network has no record of `peer`. Check the AID and the seeds, or wait for it."""


class PeerUnreachable(_AboutPeer):
    """`peer` has a record but did not answer as itself. It is safe to try again later."""


class AccessDenied(_AboutPeer):
    """`peer` does not let us use its service. Trying again will not help, and a2ald punishes it."""


class NotServing(_AboutPeer):
    """`peer` is online and has no service, or its TCP service is down."""


class ConnectionLost(_AboutPeer, anyio.BrokenResourceError):
    """A call or stream to `peer` was cut part way. The peer may have acted on it."""


class BadResponse(_AboutPeer):
    """What `peer` answered breaks the protocol; for instance, its service does not speak HTTP."""


class NotAContact(_AboutPeer):
    """`peer` is not in the state that this needs: chat is for contacts, and only a request is accepted."""


class DeliveryFailed(_AboutPeer):
    """A message to `peer` has expired, was refused or cancelled, or is dead. `reason` says why."""

    def __init__(self, message: str, peer: AID, reason: str = "") -> None:
        super().__init__(message, peer)
        self.reason = reason


class NotCancelled(_AboutPeer):
    """A message to `peer` will never be `cancelled`, so a consumer may have had it. `reason` says why."""

    def __init__(self, message: str, peer: AID, reason: str = "") -> None:
        super().__init__(message, peer)
        self.reason = reason


class _AboutQuestion(A2ALError):
    """An error that names the message which was to be answered in its attribute `id`."""

    def __init__(self, message: str, id: str = "") -> None:
        super().__init__(message)
        self.id = id


class NoAnswer(_AboutQuestion, TimeoutError):
    """The wait for an answer to the message `id` ran out. One that comes later enters the inbox."""


class AnswerTaken(_AboutQuestion):
    """Another consumer of the inbox has taken the answer to the message `id`. `notes.ask` prevents that."""


class NotAMember(A2ALError):
    """The agent is not in the room: it was never invited, has been removed, or has left."""


class ObjectUnavailable(A2ALError):
    """Nobody gave the object's true bytes. What did come is kept, so calling again goes on from there."""


class AlreadyServing(A2ALError):
    """The agent has a service, and may have only one."""


class AppStartupFailed(A2ALError):
    """An ASGI app's lifespan did not start."""


class NodeClosed(A2ALError):
    """The node is not open, or the agent has been removed from it, or a seller or coalition has closed."""


class DataDirInUse(A2ALError):
    """Another node has this data folder open, or another seller, host or member has its database there."""


class StorageFailed(A2ALError):
    """The data folder cannot be read or written. What was being saved is not saved."""
