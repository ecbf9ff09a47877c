"""Rooms with no I/O: a signed log that several members append to, and the protocol that replicates it.

Keep a `MemoryReplica` of a room, and give it a `RoomSync` for each stream to another member. Only the names
listed here are public.

The modules of this package are not public. For contributors, they are listed here, and each builds on those
above it:

- `entries`: what is signed, which is entries, their authors' keys, and the tombstones of erased entries.
- `graph`: which entries descend from which.
- `membership`: who has which role, given a set of membership entries.
- `history`: which entries are shown, given the graph and the membership.
- `values`: a room's link, an invitation, and an entry as users see it.
- `replica`: verifying the entries that peers send, and signing our own.
- `letters`: the format in which entries wait for a member that is away.
- `frames` and `sessions`: the wire format of a sync stream, and the machines that speak it.
- `scheduling`: the machines that decide whom to sync with, and when.
- `marks` and `absence`: what each member has or has been sent, and the machine that writes for the absent.
- `quotas`: how much may wait with holders.
- `memory`: the public classes, which join the others together. Start reading there.
"""

from a2al.core.rooms.memory import MemoryReplica, RoomSync
from a2al.core.rooms.sessions import SyncRefused, SyncWrite
from a2al.core.rooms.values import RoomLink

__all__ = ["MemoryReplica", "RoomLink", "RoomSync", "SyncRefused", "SyncWrite"]
