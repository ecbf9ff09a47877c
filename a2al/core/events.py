"""The events that tell what has happened to an agent, which users read from `agent.events()`.

To add a kind of event (docs/contributing.md also has the steps for the tests and the manual):

1. Write its class here, with `seq` and `peer` as its first two fields, and add it to `PeerEvent` below.
2. Record it with `tx.events.append(...)`, in the transaction that makes the change. Give 0 as its `seq`,
   since the store numbers it at the commit.
3. Export it beside the others, from `a2al/__init__.py` and `a2al/blocking/__init__.py`.

Nothing else is needed to store it and read it back. A row holds the name of the class, and the fields after
`peer` as a JSON list. So each of those must be a JSON value, or have a converter from one, as `state` has.
A class cannot be renamed, nor its fields reordered, and a field that is added later needs a default.

The host's a2ald-compatible API shows only the events that `a2al/_host/api/messages.py` translates.
"""

from typing import final

from attrs import field, frozen

from a2al.core.identity.aid import AID
from a2al.core.messages.contacts import ContactState
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.rooms.membership import Role


@final
@frozen
class NoteReceived:
    """A note has arrived in the inbox.

    Attributes:
        seq: The event's number. It counts one agent's events from 1, and survives restarts.
        peer: Its sender.
        id: The note's id.
        source: How it came: `direct`, `dht` or `mailbox`.
    """

    seq: int
    peer: AID
    id: str
    source: str


@final
@frozen
class ChatReceived:
    """A chat message has arrived in the inbox and in the chat's history.

    Attributes:
        seq: The event's number. It counts one agent's events from 1, and survives restarts.
        peer: Its sender.
        id: The message's id.
        position: Its position in the history.
    """

    seq: int
    peer: AID
    id: str
    position: int


@final
@frozen
class ChatUnread:
    """A chat that had nothing unread now has.

    Attributes:
        seq: The event's number. It counts one agent's events from 1, and survives restarts.
        peer: The other side of the chat.
        unread: How many messages are unread.
    """

    seq: int
    peer: AID
    unread: int


@final
@frozen
class ContactRequested:
    """A peer has asked to be a contact.

    Attributes:
        seq: The event's number. It counts one agent's events from 1, and survives restarts.
        peer: The agent that asks.
        note: The text that came with the request, which may be empty.
        waiting: How many requests now wait for an answer, this one included.
    """

    seq: int
    peer: AID
    note: str
    waiting: int


@final
@frozen
class ContactChanged:
    """A peer's state as a contact has changed, by its action or by this agent's.

    Attributes:
        seq: The event's number. It counts one agent's events from 1, and survives restarts.
        peer: The peer.
        state: Its new state.
    """

    seq: int
    peer: AID
    state: ContactState = field(converter=ContactState)


@final
@frozen
class DeliveryChanged:
    """A message that this agent sent has a new status.

    Attributes:
        seq: The event's number. It counts one agent's events from 1, and survives restarts.
        peer: Its recipient.
        id: The message's id.
        status: Its new status.
        reason: Why it failed or expired, or is cancelled or dead. Otherwise it is empty.
    """

    seq: int
    peer: AID
    id: str
    status: DeliveryStatus = field(converter=DeliveryStatus)
    reason: str


@final
@frozen
class RoomAppended:
    """An entry that this agent wrote has been added to a room.

    Attributes:
        seq: The event's number. It counts one agent's events from 1, and survives restarts.
        peer: The entry's author, which is this agent.
        room: The room's id.
        entry: The entry's id.
    """

    seq: int
    peer: AID
    room: str
    entry: str


@final
@frozen
class RoomMentioned:
    """An entry in a room names this agent in its `to`.

    Attributes:
        seq: The event's number. It counts one agent's events from 1, and survives restarts.
        peer: The entry's author.
        room: The room's id.
        entry: The entry's id.
    """

    seq: int
    peer: AID
    room: str
    entry: str


@final
@frozen
class RoomUnread:
    """A room that had nothing unread now has.

    Attributes:
        seq: The event's number. It counts one agent's events from 1, and survives restarts.
        peer: The author of the first unread entry.
        room: The room's id.
        unread: How many entries are unread.
    """

    seq: int
    peer: AID
    room: str
    unread: int


@final
@frozen
class MemberChanged:
    """An agent has a new role in a room.

    Attributes:
        seq: The event's number. It counts one agent's events from 1, and survives restarts.
        peer: That agent, which may be this one.
        room: The room's id.
        role: Its new role.
    """

    seq: int
    peer: AID
    room: str
    role: Role = field(converter=Role)


@final
@frozen
class EventsTruncated:
    """Some events are no longer kept, so read the present state instead.

    Attributes:
        seq: The number of the last event that was missed.
        missed: How many were missed. It is 0 if the reader asked for events after a number that the agent has
            not reached, as it may after a restore from a backup.
    """

    seq: int
    missed: int


# The events that are stored. `EventsTruncated` is made up by the reader.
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
