"""A room with no node: a replica that is kept in memory, and a sync stream as bytes in and bytes out.

These are the public face of this package. They drive the same rules and sessions as a node does, with a
dictionary in place of its database.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from random import Random
from typing import Self, final

from a2al.core import arguments
from a2al.core.errors import Malformed, TooLarge
from a2al.core.identity.aid import AID
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant, Machine
from a2al.core.rooms import frames
from a2al.core.rooms.entries import (
    BODY_BYTES_MAX,
    ID_BYTES,
    INVITE,
    KIND_BYTES_MAX,
    RESERVED,
    TITLE_BYTES_MAX,
    AuthorKey,
    EntryContent,
    KeyAndProof,
    is_tombstone,
    read_stored,
    target_body,
)
from a2al.core.rooms.frames import Have, SyncFrame, SyncFrameReader
from a2al.core.rooms.history import EntryState, History
from a2al.core.rooms.membership import WRITERS, Role
from a2al.core.rooms.replica import (
    Authors,
    IncomingEntries,
    ReplicaState,
    ReplicaUpdate,
    make_erasure,
    make_genesis,
)
from a2al.core.rooms.sessions import (
    LiveSession,
    LoadEntries,
    PeerSyncState,
    SyncRefused,
    SyncSession,
    SyncWrite,
    make_have,
    open_session,
)
from a2al.core.rooms.values import Entry, RoomLink, StoredEntry

_WALL_MAX = 2**53  # an entry has the time in milliseconds, in 63 bits


@final
class MemoryReplica:
    """One agent's copy of a room, kept in memory.

    A new one is empty, and a `RoomSync` with a member fills it. It verifies each entry that comes, and shows
    only those whose authors had the right to write them. An entry whose parents never come stays hidden.

    Like a node's, it holds at most 1,000,000 entries or 1 GiB of them, shown or not, and takes several times
    that much memory. A peer that it syncs with can fill it.

    Args:
        link: The room.
        signer: The agent that this replica belongs to. A member must invite it before it can sync.

    Raises:
        ValueError: The link's `room` is not 32 bytes.
    """

    def __init__(self, link: RoomLink, signer: Signer) -> None:
        arguments.instance(link, "link", RoomLink)
        arguments.instance(link.creator, "link.creator", AID)
        arguments.instance(link.room, "link.room", bytes)
        if len(link.room) != ID_BYTES:
            raise ValueError(f"A room's id is {ID_BYTES} bytes, not {len(link.room)}. Use `RoomLink.parse`.")
        arguments.instance(signer, "signer", Signer)
        me = bytes(signer.aid)
        self._signer = signer
        self._history = History(link.room, bytes(link.creator), me=me)
        self._state = ReplicaState(link, me, self._history, Authors())
        self._wires: dict[bytes, bytes] = {}
        self._shown: dict[bytes, int] = {}  # each shown entry's `seq`, in that order
        self._last_seq = 0
        self._peers: dict[bytes, PeerSyncState] = {}

    @classmethod
    def create(cls, signer: Signer, title: str, random: Random, now: Instant) -> Self:
        """Make a new room, and return its creator's replica.

        Args:
            signer: The creator, which is the only member so far.
            title: The room's title, of up to 200 bytes.
            random: The source of the bytes that make the room's id unique.
            now: The time.

        Raises:
            TooLarge: The title is too long.
            ValueError: `now.wall` is not a Unix time in seconds.
        """
        arguments.instance(signer, "signer", Signer)
        arguments.instance(random, "random", Random)
        _check_time(now)
        body = arguments.text(title, "title").encode()
        _check_size("title", body, TITLE_BYTES_MAX)
        genesis = make_genesis(signer, body, random.randbytes(ID_BYTES), now.wall)
        replica = cls(RoomLink(signer.aid, genesis.id), signer)
        replica._store(replica._state.add_own(genesis, signer))
        replica._store(replica._state.log_keys([], signer, now.wall))
        return replica

    @property
    def link(self) -> RoomLink:
        """The room that this is a replica of."""
        return self._state.link

    @property
    def title(self) -> str:
        """The room's title, which is empty until its first entry has come."""
        return self._history.title

    def members(self) -> dict[AID, Role]:
        """Return the agents that may read the room, with their roles."""
        membership = self._history.membership
        return {AID(aid): membership.role(aid) for aid in membership.readers()}

    def entries(self, after: int = 0) -> list[Entry]:
        """Return the entries that are shown, in the order of their `seq`.

        Args:
            after: Return only those whose `seq` is above this.

        Raises:
            ValueError: `after` is negative.
        """
        arguments.whole(after, "after")
        return [self._read(id, seq) for id, seq in self._shown.items() if seq > after]

    def append(self, body: bytes, now: Instant, *, kind: str = "msg") -> Entry:
        """Sign an entry into the replica. Each open `RoomSync` sends it when it is next drained.

        Args:
            body: What the entry says, in up to 2,048 bytes.
            now: The time.
            kind: What sort of entry it is.

        Raises:
            ValueError: This agent is not a member, the replica is still empty, the kind is one that the room
                writes itself, or `now.wall` is not a Unix time in seconds.
            TooLarge: The body or the kind is too long, or the room is full.
        """
        draft = EntryContent.draft(arguments.text(kind, "kind"), arguments.as_bytes(body, "body"))
        if draft.kind in RESERVED:
            raise ValueError(f"The room writes entries of the `kind` {draft.kind!r} itself.")
        _check_size("kind", draft.kind.encode(), KIND_BYTES_MAX)
        _check_size("entry", draft.body, BODY_BYTES_MAX)
        if self._state.role not in WRITERS:
            raise ValueError(f"{self._signer.aid} is not a member of {self.link}. Sync once it is invited.")
        return self._write(draft, now)

    def invite(self, peer: AID, now: Instant) -> Entry:
        """Sign an entry that makes an agent a member. Giving it the link is left to the caller.

        Args:
            peer: The agent to invite.
            now: The time.

        Raises:
            ValueError: This agent is not an admin or the creator, the peer is a member already, the replica
                is still empty, or `now.wall` is not a Unix time in seconds.
            TooLarge: This agent has made too many changes of membership, or the room is full.
        """
        arguments.instance(peer, "peer", AID)
        if not self._history.membership.permits(INVITE, self._state.me, bytes(peer)):
            raise ValueError(f"Only an admin of {self.link} may invite, and only one that is not a member.")
        self._history.check_allowance(INVITE, self._state.me, bytes(peer))
        return self._write(EntryContent.draft(INVITE, target_body(peer)), now)

    def add_key(self, public_key: bytes, proof: bytes = b"") -> None:
        """Learn an author's key, and show the entries that it verifies.

        Our nodes send the keys along with the entries. An a2ald does not, so its key must be taken from its
        handshake or from one of its records.

        Args:
            public_key: The Ed25519 key that the author signs with.
            proof: The delegation that lets the key act for the author, unless the AID is made from the key.

        Raises:
            Malformed: The key is not 32 bytes, or the proof is bad or is for another key.
        """
        public_key = arguments.as_bytes(public_key, "public_key")
        if len(public_key) != 32:
            raise Malformed(f"A public key is 32 bytes, not {len(public_key)}.")
        self._learn([AuthorKey.proven(public_key, arguments.as_bytes(proof, "proof"))])

    def _write(self, draft: EntryContent, now: Instant) -> Entry:
        _check_time(now)
        # The link alone makes the creator a member, but an entry that does not follow the genesis is hidden.
        if not self._history.genesis:
            raise ValueError(f"This replica of {self.link} is still empty. Sync with a member first.")
        if update := self._state.log_own_key(self._signer, now.wall, draft.kind):
            self._store(update)
        entry, update = self._state.write(draft, self._signer, now.wall)
        self._store(update)
        return self._read(entry.id, self._last_seq)

    def _read(self, id: bytes, seq: int) -> Entry:
        wire = self._wires[id]
        _, content = read_stored(wire)
        retractions = self._history.retractions_of(self._history.graph[id])
        is_retracted = is_tombstone(wire) or any(retraction.id in self._shown for retraction in retractions)
        return StoredEntry(id, content, seq, id in self._shown, is_retracted).present(self.link.room)

    def _take(self, wires: Sequence[bytes], overflow: TooLarge | None = None) -> list[bytes]:
        """Verify and add what a peer has sent, and return the ids. An entry that is malformed is dropped."""
        incoming = IncomingEntries(self._state, overflow)
        for wire in wires:
            try:
                entry = incoming.decode(wire)
            except Malformed:
                continue
            if entry:
                self._learn_pairs(incoming.keys_in(entry), logged=True)
                incoming.verify(entry)
        for update in incoming.add():
            self._store(update)
        incoming.check_all_kept()
        return incoming.ids

    def _learn_pairs(self, pairs: Iterable[KeyAndProof], *, logged: bool = False) -> None:
        keys = []
        for pair in pairs:
            with suppress(Malformed):
                keys.append(self._state.authors.prove(pair))
        self._learn(keys, logged=logged)

    def _learn(self, keys: Sequence[AuthorKey], *, logged: bool = False) -> None:
        _, authors = self._state.learn(keys, logged=logged)
        if ids := self._state.unverified_by(authors):
            self._take([self._wires[id] for id in ids])

    def _load(self, request: LoadEntries) -> list[bytes]:
        """Read the first of the entries, as many as fit, and at least one."""
        wires: list[bytes] = []
        size = 0
        for id in request.ids:
            size += len(self._wires[id])
            if wires and size > request.bytes_max:
                break
            wires.append(self._wires[id])
        return wires

    def _store(self, update: ReplicaUpdate) -> None:
        for copy in [*update.added.values(), *update.replaced]:
            self._wires[copy.header.id] = copy.wire
        for header, state in update.moves:
            self._shown.pop(header.id, None)
            if state is EntryState.SHOWN:
                self._last_seq += 1
                self._shown[header.id] = self._last_seq
        erasures = []
        for header, retraction in self._history.due_for_erasure(update.changed()):
            wire = self._wires[header.id]
            if is_tombstone(wire):  # it had two retractions
                continue
            _, content = read_stored(wire)
            if erasure := make_erasure(header, content, len(wire), self._wires[retraction.id], self._signer):
                self._wires[header.id] = erasure.tombstone.wire
                erasures.append(erasure)
        if erasures:
            self._store(self._state.handle_erased(erasures))


@final
class RoomSync(Machine[SyncWrite]):
    """One sync stream between a `MemoryReplica` and another member, as a machine.

    Write all that `drain` gives to a stream of its own, and pass all that the peer sends to `handle_data`.
    The stream's connection must have proved who the peer is.

    With one of our nodes the stream stays open once it `is_synced`, and carries new entries both ways, until
    either side closes it. With an a2ald it is a single round.

    A frame from the peer is at most 4 MiB. What the peer asks for is loaded at once, and may be the whole
    room, so stop reading from the stream while it cannot take what `drain` has given.

    Args:
        replica: Our replica of the room.
        peer: The agent at the other end.
        dialled: True if we opened the stream, and False if the peer did.
    """

    def __init__(self, replica: MemoryReplica, peer: AID, *, dialled: bool = True) -> None:
        arguments.instance(replica, "replica", MemoryReplica)
        arguments.instance(peer, "peer", AID)
        self._replica = replica
        self._peer = bytes(peer)
        self._dialled = arguments.flag(dialled, "dialled")
        self._prefix = frames.MAGIC + replica.link.room
        self._received_prefix = b""
        self._reader = SyncFrameReader()
        self._ours: Have | None = None
        self._session: SyncSession | None = None
        self._outputs: list[SyncWrite] = []
        self._is_refusing = False
        if dialled:
            self._send_have(self._prefix)

    @property
    def deadline(self) -> None:
        """Always None. It is for the driver to give up on a peer that is silent."""

    @property
    def is_synced(self) -> bool:
        """Whether each side has all that the other had when the stream began."""
        return self._session is not None and self._session.is_synced

    @property
    def is_over(self) -> bool:
        """Whether the stream can be closed, once what `drain` gives has been written."""
        return self._is_refusing or (self._session is not None and self._session.is_over)

    @property
    def wants_more(self) -> bool:
        """Whether a stream that is over must be followed by another, as with an a2ald it may."""
        return self._session is not None and self._session.wants_more

    def handle_data(self, data: bytes, now: Instant, *, ended: bool = False) -> None:
        """Take bytes from the stream, and add the entries in them to the replica.

        A peer that has dialled us and has no right to the room is sent no bytes, and the stream `is_over`.
        After an error, abort the stream.

        Args:
            data: The bytes that have come, cut anywhere.
            now: The time.
            ended: Whether the peer has ended its side of the stream after them.

        Raises:
            SyncRefused: The peer has no such room, or does not count this agent in it.
            Malformed: The peer has broken the protocol.
            TooLarge: The replica is too full for what the peer has sent.
        """
        data = arguments.as_bytes(data, "data")
        if self._ours is None and not self._is_refusing:
            data = self._read_prefix(data, ended=ended)
        if self._ours is None or self.is_over:
            return
        self._reader.feed(data)
        while not self.is_over and (frame := self._reader.pop()):
            was_live = isinstance(self._session, LiveSession)
            self._handle_frame(frame)
            # A live session merges the Wants that come together, so repeating one multiplies nothing.
            if not was_live:
                self._collect_outputs(now)
        self._collect_outputs(now)
        if self._session is None:
            if ended and not (self._dialled and self._reader.is_empty):
                raise Malformed("the stream ended before its first frame")
            if ended:
                raise SyncRefused(f"{AID(self._peer)} does not share {self._replica.link} with this agent.")
            return
        if ended and not self.is_over:
            self._session.handle_end()
        if self._session.overflow and self.is_over:
            raise self._session.overflow

    def drain(self, now: Instant) -> list[SyncWrite]:
        """Return what is to be written to the stream. Call it after `handle_data`, and after any append.

        Args:
            now: The time.
        """
        self._collect_outputs(now)
        outputs = self._outputs
        self._outputs = []
        return outputs

    @property
    def _known(self) -> PeerSyncState:
        """It is made only for a peer that is dialled or admitted, so that strangers leave nothing behind."""
        return self._replica._peers.setdefault(self._peer, PeerSyncState())

    def _read_prefix(self, data: bytes, *, ended: bool) -> bytes:
        """Read which room the dialler wants, answer or refuse it, and return the bytes that follow."""
        received = self._received_prefix = self._received_prefix + data
        if len(received) < len(self._prefix):
            if ended:
                raise Malformed("the room's id is cut short")
            return b""
        if received.startswith(self._prefix) and self._replica._history.admits(self._peer):
            self._send_have(b"")
        else:
            self._is_refusing = True
            self._outputs.append(SyncWrite(b"", fin=True))
        return received[len(self._prefix) :]

    def _send_have(self, prefix: bytes) -> None:
        history = self._replica._history
        self._ours = make_have(history, self._peer, self._known, dialled=self._dialled, listens=True)
        self._outputs.append(SyncWrite(prefix + self._ours.encode()))

    def _handle_frame(self, frame: SyncFrame) -> None:
        replica = self._replica
        if self._session is None:
            assert self._ours is not None
            self._session = open_session(
                replica._history,
                replica._state.authors,
                self._peer,
                self._known,
                self._ours,
                Have.from_first_frame(frame),
                dialled=self._dialled,
            )
        elif take := self._session.handle_frame(frame.type, frame.payload):
            replica._learn_pairs(take.pairs)
            try:
                self._session.handle_taken(replica._take(take.wires, self._session.overflow))
            except TooLarge as error:
                self._session.handle_overflow(error)

    def _collect_outputs(self, now: Instant) -> None:
        if self._session is None or self._session.is_over:
            return
        while outputs := self._session.drain(now):
            for output in outputs:
                if isinstance(output, LoadEntries):
                    self._session.handle_loaded(self._replica._load(output))
                else:
                    self._outputs.append(output)


def _check_time(now: Instant) -> None:
    """Refuse a time that no replica could read back from an entry, such as one in nanoseconds."""
    arguments.instance(now, "now", Instant)
    if arguments.seconds(now.wall, "now.wall") > _WALL_MAX:
        raise ValueError(f"`now.wall` is a Unix time in seconds, not {now.wall}.")


def _check_size(what: str, data: bytes, limit: int) -> None:
    if len(data) > limit:
        raise TooLarge(f"This {what} is {len(data)} bytes and the limit is {limit}.", len(data), limit)
