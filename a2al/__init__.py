"""A full A2AL node that lives inside a Python program."""

from a2al._agent import Agent
from a2al._errors import (
    AccessDenied,
    AlreadyServing,
    AppStartupFailed,
    BadResponse,
    ConnectionLost,
    DataDirInUse,
    NodeClosed,
    NotServing,
    PeerNotFound,
    PeerUnreachable,
    StorageFailed,
)
from a2al._features.access import Access, AccessRules
from a2al._features.calling import Tunnel
from a2al._features.http.scope import caller
from a2al._features.records import Records
from a2al._features.streams import PeerStream
from a2al._identity import Identity, MasterKey, WalletRequest
from a2al._net.seeds import PUBLIC_NETWORK
from a2al._node import ConnectionStatus, Node, NodeStatus
from a2al.core.access import ANYONE
from a2al.core.dht.payloads import Listing, Location, Profile
from a2al.core.errors import A2ALError, InvalidAID, InvalidIdentity, TooLarge
from a2al.core.identity.aid import AID

__all__ = [
    "AID",
    "ANYONE",
    "PUBLIC_NETWORK",
    "A2ALError",
    "Access",
    "AccessDenied",
    "AccessRules",
    "Agent",
    "AlreadyServing",
    "AppStartupFailed",
    "BadResponse",
    "ConnectionLost",
    "ConnectionStatus",
    "DataDirInUse",
    "Identity",
    "InvalidAID",
    "InvalidIdentity",
    "Listing",
    "Location",
    "MasterKey",
    "Node",
    "NodeClosed",
    "NodeStatus",
    "NotServing",
    "PeerNotFound",
    "PeerStream",
    "PeerUnreachable",
    "Profile",
    "Records",
    "StorageFailed",
    "TooLarge",
    "Tunnel",
    "WalletRequest",
    "caller",
]
