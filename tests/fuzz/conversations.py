"""What a peer may say once it is connected: the frames of a room's sync, and those of QUIC itself."""

from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

from aioquic.quic.crypto import CryptoContext
from qh3 import tls
from qh3.quic.tls_bridge import QuicTlsBridge

from a2al._runtime.rooms.stream import SyncStream
from a2al.core.errors import Malformed
from a2al.core.machine import Instant
from a2al.core.quic.events import Closed, StreamOpened, StreamReady
from a2al.core.rooms import frames, sessions
from a2al.core.rooms.entries import AuthorKey, SignedEntry, write_pairs
from a2al.core.rooms.frames import FrameType, Have
from a2al.core.rooms.replica import Authors
from a2al.core.rooms.sessions import SyncRefused
from tests.fuzz.registry import target
from tests.fuzz.stage import ScriptedChannel, run
from tests.support.history import Copy, signer, write
from tests.support.link import CLIENT, SERVER, Link

_BOSS, _ANN = signer("boss"), signer("ann")
_GENESIS = write(_BOSS, "meta", [], reply_to=b"n" * 32)
_INVITE = write(_BOSS, "invite", [_GENESIS], about=_ANN)
_NEWS = write(_ANN, "msg", [_INVITE]), write(_BOSS, "revoke", [_INVITE, bytes(32)], about=_ANN)


class _Replica(Copy):
    """One with no disk, which takes every signature on trust."""

    def __init__(self):
        super().__init__(_GENESIS.id, _BOSS.aid)
        self.authors, self.on_change = Authors(), []
        super().take([_GENESIS, _INVITE])

    async def take(self, wires, overflow, *, more_follow=False):
        entries = []
        for wire in wires:
            with suppress(Malformed):
                entries.append(SignedEntry.decode(wire))
        super().take(entries)
        return [entry.id for entry in entries]

    async def wires(self, ids, bytes_max):
        return [self.history.graph[id].id for id in ids]

    async def learn(self, keys):
        pass

    learn_pairs = learn

    def now(self):
        return Instant(0, 0)

    def check_open(self):
        pass


async def _sync(data, dialled):
    replica, channel, known = _Replica(), ScriptedChannel(data), sessions.PeerSyncState()
    channel.connection.peer = SimpleNamespace(aid=_ANN.aid, key=_ANN.key.public, proof=b"")
    channel.connection.dialled = dialled
    ours = sessions.make_have(replica.history, bytes(_ANN.aid), known, dialled=dialled, listens=True)
    stream = SyncStream(replica, channel, known, ours)
    await stream.run(session := await stream.receive_have(), lambda: None)
    assert session.confirmed <= len(replica.history.graph.placed)


_BYSTANDER, _NEXT_PACKET = ("192.0.2.3", 3), b"\xfe\xfe"


def _connect_and_steal_key(link, *, of_client):
    def note(bridge, direction, epoch, cipher_suite, secret):
        is_theirs = bridge.configuration.is_client == of_client
        if is_theirs and (direction, epoch) == (tls.Direction.ENCRYPT, tls.Epoch.ONE_RTT):
            crypto.setup(cipher_suite=cipher_suite, secret=secret, version=1)
        install(bridge, direction, epoch, cipher_suite, secret)

    crypto, install = CryptoContext(), QuicTlsBridge._on_traffic_secret
    with patch.object(QuicTlsBridge, "_on_traffic_secret", note):
        return link.connect(), crypto


def _quic(data, dialled):
    """The input is the payloads of packets, sealed with the true key of one end, which then says no more."""
    link = Link()
    caller, crypto = _connect_and_steal_key(link, of_client=not dialled)
    ours, theirs = (CLIENT, SERVER) if dialled else (SERVER, CLIENT)
    endpoint = link.endpoints[ours]
    (victim,) = endpoint.connections
    if dialled:
        caller.open_stream().write(b"request")
    link.run_for(0.1)
    bystander = None if dialled else link.connect(_BYSTANDER)
    del link.endpoints[theirs]
    id, events = victim._engine._facade.host_cid, []
    for number, payload in enumerate(data.split(_NEXT_PACKET)[:8], start=100):
        packet = crypto.encrypt_packet(b"\x43" + id + number.to_bytes(4), payload[:1400], number)
        endpoint.handle_datagrams([packet], theirs, link.now)
        for event in (news := link.run_for(0.05)):
            if isinstance(event, StreamOpened | StreamReady) and not event.stream.closed:
                event.stream.write(event.stream.read())
                if event.stream.ended:
                    event.stream.close()
        events += news
    if bystander:
        bystander.open_stream().write(b"still here")
    events += link.run_for(1)
    heard = [event.stream.read() for event in events if isinstance(event, StreamOpened)]
    assert not bystander or b"still here" in heard
    if closed := [event.connection for event in events if isinstance(event, Closed)]:
        assert closed == [victim] and victim not in endpoint._routes.values()
        raise Malformed(victim.failure)


def _exchange(have):
    return [
        have.encode(),
        frames.write_want([_INVITE.id]),
        frames.frame(FrameType.KEYS, write_pairs([AuthorKey(b"", _ANN.key.public, b"")])),
        frames.write_entries(FrameType.ENTRIES, [entry.encode() for entry in _NEWS]),
        frames.write_count(FrameType.CAUGHT_UP, 4),
        frames.write_count(FrameType.STORED, 4),
    ]


_GIVE = frames.write_entries(FrameType.GIVE, [_NEWS[0].encode()])
_SYNCS = [
    b"".join(_exchange(Have((_NEWS[0].id,), 3, (_GENESIS.id,), True))),
    b"".join(_exchange(Have((), 0, ()))[i] for i in (0, 5, 4, 3, 1, 4, 5)) + b"\x7f\0\0\0\0",
    Have((), 0).encode() + frames.write_want([_INVITE.id]) + _GIVE,
    Have((_NEWS[0].id,), 3).encode() + frames.frame(FrameType.DONE) + _GIVE,
    Have((), 0).encode() + _GIVE,
    Have((), 0, ()).encode() + _GIVE[:-1],
    b"\1\0\x40\0\0" + _GIVE,
    Have((_INVITE.id,), 2).encode() + frames.frame(FrameType.DONE),
    Have((_INVITE.id,), 2, ()).encode() + frames.frame(FrameType.CAUGHT_UP),
]
_CREDIT = f"10 {4:016x} {2**20:016x}"  # on a one-way stream
_TICKET = "06 00 12 04 00000e 00000001 00000000 00 0001 aa 0000"


def _packets(new_stream, last):
    packets = [
        "01 0a 04 02 6869 0e 04 04 01 21",  # a ping, and a stream's data with a hole in it
        "0f 04 02 03 686921 10 80ffffff 11 04 4fff 12 40ff 13 20 14 01 15 04 01 16 01 17 01",  # limits
        f"0a {new_stream} 01 78 05 {new_stream} 00 04 {new_stream} 00 01",  # one that is stopped and reset
        f"18 02 01 08 {'11' * 8} {'22' * 16} 1a {'33' * 8} 1b {'33' * 8}",  # a new id; a path is tested
        last,
    ]
    return _NEXT_PACKET.join(map(bytes.fromhex, packets))


@target(
    *(bytes([dialled]) + sync for sync in _SYNCS for dialled in (0, 1)),
    b"\2" + _packets("08", f"0a 02 {_CREDIT} 19 01"),
    b"\3" + _packets("01", f"0a 03 {_CREDIT} {_TICKET} 07 01 aa 1e 02 01 00 00 00 1c 0a 00 03 627965"),
    errors=(Malformed, SyncRefused),
)
def conversation(data):
    """The first byte chooses the protocol, and which end dialled."""
    choice = int.from_bytes(data[:1])
    if choice in (2, 3):
        _quic(data[1:], choice == 3)
    else:
        run(_sync, data[1:], choice % 2 == 1)
