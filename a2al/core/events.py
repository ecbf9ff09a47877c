"""What has happened to an agent. `seq` counts one agent's events from 1, and survives restarts."""

from typing import final

from attrs import field, frozen

from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.roster import ContactState
from a2al.core.rooms.membership import Role


@final
@frozen
class NoteReceived:
    """A note is in the inbox. `source` is `direct`, `dht` or `mailbox`."""

    seq: int
    peer: AID
    id: str
    source: str


@final
@frozen
class ChatReceived:
    """A chat message is in the inbox, and in the history at `position`."""

    seq: int
    peer: AID
    id: str
    position: int


@final
@frozen
class ChatUnread:
    """A chat had nothing unread, and now has."""

    seq: int
    peer: AID
    unread: int


@final
@frozen
class ContactRequested:
    """A peer asks to be a contact. `waiting` counts all those that do."""

    seq: int
    peer: AID
    note: str
    waiting: int


@final
@frozen
class ContactChanged:
    """A peer's standing has changed, by its doing or by ours."""

    seq: int
    peer: AID
    state: ContactState = field(converter=ContactState)


@final
@frozen
class DeliveryChanged:
    """A message that we sent has a new status. `reason` says why it failed or expired."""

    seq: int
    peer: AID
    id: str
    status: DeliveryStatus = field(converter=DeliveryStatus)
    reason: str


@final
@frozen
class RoomAppended:
    """An entry of our own is in the room whose id is `room`."""

    seq: int
    peer: AID
    room: str
    entry: str


@final
@frozen
class RoomMentioned:
    """An entry by `peer` names this agent in `to`. `room` and `entry` are ids."""

    seq: int
    peer: AID
    room: str
    entry: str


@final
@frozen
class RoomUnread:
    """A room had nothing unread, and now has. `peer` wrote the first of it."""

    seq: int
    peer: AID
    room: str
    unread: int


@final
@frozen
class MemberChanged:
    """`peer`, which may be this agent, has a new role in a room."""

    seq: int
    peer: AID
    room: str
    role: Role = field(converter=Role)


@final
@frozen
class EventsTruncated:
    """`missed` events, up to and including `seq`, are no longer kept. Read the present state instead."""

    seq: int
    missed: int


PeerEvent = (
    NoteReceived
    | ChatReceived
    | ChatUnread
    | ContactRequested
    | ContactChanged
    | DeliveryChanged
    | RoomAppended
    | RoomMentioned
    | RoomUnread
    | MemberChanged
)
Event = PeerEvent | EventsTruncated
