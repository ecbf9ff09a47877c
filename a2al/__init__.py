"""A full A2AL node that lives inside a Python program."""

from a2al._base.errors import (
    AccessDenied,
    AlreadyServing,
    AnswerTaken,
    AppStartupFailed,
    BadResponse,
    ConnectionLost,
    DataDirInUse,
    DeliveryFailed,
    NoAnswer,
    NodeClosed,
    NotAContact,
    NotAMember,
    NotCancelled,
    NotServing,
    ObjectUnavailable,
    PeerNotFound,
    PeerUnreachable,
    StorageFailed,
)
from a2al._net.seeds import PUBLIC_NETWORK
from a2al._runtime.agent import Agent
from a2al._runtime.directory.api import Records
from a2al._runtime.directory.duplicates import Duplicate
from a2al._runtime.keys.identity import Identity, MasterKey, WalletRequest, verify_signature
from a2al._runtime.mailbox.named import MailboxStatus
from a2al._runtime.mailbox.server import MailboxQuota
from a2al._runtime.messages.contacts import Contact, Contacts
from a2al._runtime.messages.inbox import Inbox, Message
from a2al._runtime.messages.notes_and_chat import Chat, ChatMessage, Notes
from a2al._runtime.messages.outbox import Delivery
from a2al._runtime.node import Node
from a2al._runtime.objects.objects import Objects
from a2al._runtime.rooms.room import Room, RoomStatus
from a2al._runtime.rooms.rooms import Rooms
from a2al._runtime.service.access import Access, AccessRules
from a2al._runtime.service.caller import caller
from a2al._runtime.service.client import Tunnel
from a2al._runtime.service.streams import PeerStream
from a2al._runtime.status import ConnectionStatus, NodeStatus, Unreached
from a2al._serialisation.hooks import allow_serialisation
from a2al.core.access import ANYONE, Anyone
from a2al.core.dht.payloads import Listing, Location, Profile
from a2al.core.errors import A2ALError, InvalidAID, InvalidIdentity, InvalidInvite, TooLarge
from a2al.core.events import (
    ChatReceived,
    ChatUnread,
    ContactChanged,
    ContactRequested,
    DeliveryChanged,
    Event,
    EventsTruncated,
    MemberChanged,
    NoteReceived,
    RoomAppended,
    RoomMentioned,
    RoomUnread,
)
from a2al.core.identity.aid import AID
from a2al.core.messages.contacts import ContactState
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.nat.kinds import NatKind
from a2al.core.objects.refs import ObjectRef
from a2al.core.public_names import set_public_module
from a2al.core.rooms.membership import Role
from a2al.core.rooms.values import Entry
from a2al.transports._turn_server import TurnServer

__version__ = "0.2.0.dev0"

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
    "AnswerTaken",
    "Anyone",
    "AppStartupFailed",
    "BadResponse",
    "Chat",
    "ChatMessage",
    "ChatReceived",
    "ChatUnread",
    "ConnectionLost",
    "ConnectionStatus",
    "Contact",
    "ContactChanged",
    "ContactRequested",
    "ContactState",
    "Contacts",
    "DataDirInUse",
    "Delivery",
    "DeliveryChanged",
    "DeliveryFailed",
    "DeliveryStatus",
    "Duplicate",
    "Entry",
    "Event",
    "EventsTruncated",
    "Identity",
    "Inbox",
    "InvalidAID",
    "InvalidIdentity",
    "InvalidInvite",
    "Listing",
    "Location",
    "MailboxQuota",
    "MailboxStatus",
    "MasterKey",
    "MemberChanged",
    "Message",
    "NatKind",
    "NoAnswer",
    "Node",
    "NodeClosed",
    "NodeStatus",
    "NotAContact",
    "NotAMember",
    "NotCancelled",
    "NotServing",
    "NoteReceived",
    "Notes",
    "ObjectRef",
    "ObjectUnavailable",
    "Objects",
    "PeerNotFound",
    "PeerStream",
    "PeerUnreachable",
    "Profile",
    "Records",
    "Role",
    "Room",
    "RoomAppended",
    "RoomMentioned",
    "RoomStatus",
    "RoomUnread",
    "Rooms",
    "StorageFailed",
    "TooLarge",
    "Tunnel",
    "TurnServer",
    "Unreached",
    "WalletRequest",
    "caller",
    "verify_signature",
]

set_public_module(__name__)
allow_serialisation(__name__, despite_hidden_fields=[Entry, ObjectRef])
