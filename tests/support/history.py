"""Writing a room's entries by hand, and replicas of them with no node."""

from a2al.core import Signer
from a2al.core.rooms.entries import EntryContent, EntryHeader, target_body
from a2al.core.rooms.history import EntryState, History


def signer(name):
    return Signer.from_seed(name.encode().ljust(32))


def write(author, kind, parents, *, about=None, ts=0, signed_by=None, **fields):
    fields |= {"body": target_body(about.aid)} if about else {}
    ids = tuple(getattr(parent, "id", parent) for parent in parents) or None
    return EntryContent(bytes(author.aid), ids, ts, kind, **fields).sign((signed_by or author).key)


class Copy:
    """A `History` that is fed entries, and is told which of them are unverified."""

    def __init__(self, room, creator):
        self.history = History(room, bytes(creator))

    def take(self, entries, unverified=()):
        graph, room = self.history.graph, self.history.room
        new = {entry.id: entry for entry in entries if entry.id not in graph}.values()
        self.history.add(
            [EntryHeader.of(entry, len(graph) + n, room) for n, entry in enumerate(new)], unverified
        )
        return self

    def role(self, who):
        return self.history.membership.role(bytes(who.aid))

    def shows(self, entry):
        return self.history.states.get(entry.id) is EntryState.SHOWN
