"""The limits of hubs, meetings and relays. Addresses are made up, in memory or on loopback."""

from collections import Counter
from contextlib import asynccontextmanager
from itertools import count, pairwise
from random import Random

import anyio
import anyio.lowlevel
import pytest
from wsproto import ConnectionType, WSConnection, events

import a2al
from a2al._base.concurrency import WakeTimer
from a2al._base.environment import current_environment
from a2al._net.nat.turn_client import TurnClient
from a2al._net.nat.websocket import WebSocket
from a2al.core import Instant, Signer
from a2al.core.addresses import Path, Scope, parse_address
from a2al.core.nat import hub as hub_limits
from a2al.core.nat import signaling, stun
from a2al.core.nat.calls import RendezvousAttempts
from a2al.core.nat.hub import CloseSocket, SendMessage, SignalingHub
from a2al.core.nat.ice import Ice, SendDatagram
from a2al.core.nat.kinds import LocalCandidates, NatKind
from a2al.core.nat.reachability import HubRegistration, JoinHub
from a2al.core.nat.rendezvous import Punch, PunchNow, SessionEnded
from a2al.core.nat.signaling import Candidate, Hub, IceCredentials, PunchGo, Register
from a2al.core.nat.stun import StunKind, StunMethod
from a2al.core.nat.turn import Allocation
from a2al.transports import StreamTransport, _portmap, _stream, _turn_server
from tests.support.agents import tcp_service, until
from tests.support.signalling import calling, guest

limit = pytest.mark.limit
UNPROVEN = "Replies to an unproven address"
HOST = "203.0.113.5"
OURS = IceCredentials("0123456789abcdef", "password")
VANTAGE = LocalCandidates(NatKind.RESTRICTED, seen=(("198.51.100.1", 4121),))
HUBS = [Hub((f"198.18.0.{number}", 4121), False) for number in range(1, 21)]


@pytest.fixture
def board():
    return SignalingHub()


def enter(board, origin, target="/signal"):
    one = board.admit(origin, Instant(0, 0))
    assert board.handle_request(one, target, Instant(0, 0)) == 101
    return one


def register(board, link, names):
    """How many of them were taken."""
    for name in names:
        board.handle_message(link, signaling.encode(Register(str(name))), Instant(0, 0))
    return sum(isinstance(output, SendMessage) for output in board.drain(Instant(0, 0)))


class Deaf(anyio.abc.ByteStream):
    """A stream whose other end says these things, and reads only the first `reads` pieces until told."""

    def __init__(self, *said, reads=0):
        self.said, self.reads, self.taken, self.reading = list(said), reads, [], anyio.Event()

    async def receive(self, max_bytes=65536):
        await (anyio.lowlevel.checkpoint() if self.said else anyio.sleep_forever())
        return self.said.pop(0)

    async def send(self, item):
        if len(self.taken) >= self.reads:
            await self.reading.wait()
        self.taken.append(item)

    async def aclose(self):
        pass

    send_eof = aclose


@limit("A hub's sockets")
def test_a_full_hub_keeps_sockets_for_calls(board):
    guests = list(filter(None, (board.admit(str(number), Instant(0, 0)) for number in range(520))))
    assert Counter(board.handle_request(one, "/signal", Instant(0, 0)) for one in guests) == {
        101: 384,
        503: 128,
    }
    assert board.handle_request(guests[-1], "/ice?room=r", Instant(0, 0)) == 101
    board.handle_closed(guests[0])
    assert board.admit("late", Instant(0, 0))


@limit("A hub's sockets")
def test_an_origins_sockets_at_once_and_by_the_second(board):
    def come_and_go(now):
        guests = list(filter(None, (board.admit(HOST, Instant(now, 0)) for _ in range(70))))
        for one in guests:
            board.handle_closed(one)
        return len(guests)

    assert [come_and_go(now) for now in (0, 0, 0, 1)] == [64, 64, 0, 20]


@limit("Names at a hub")
def test_names_on_a_link_from_an_origin_and_in_all(board, monkeypatch):
    assert hub_limits.NAMES_MAX == 65_536
    monkeypatch.setattr(hub_limits, "NAMES_MAX", 4100)
    assert [register(board, enter(board, HOST), range(1030)) for _ in range(5)] == [1024] * 4 + [0]
    assert register(board, enter(board, "another"), range(9)) == 4


@limit("Calls at a hub")
def test_an_origins_calls_to_one_name(board):
    def calls(origin, name, now):
        guests = [board.admit(origin, Instant(now, 0)) for _ in range(18)]
        return [
            board.handle_request(one, f"/ice?room=r&caller=x&target={name}", Instant(now, 0))
            for one in guests
        ]

    assert calls(HOST, "bob", 0) == calls(HOST, "carol", 0) == calls("another", "bob", 0)
    assert calls("a third", "bob", 0) == [101] * 16 + [429] * 2
    assert calls(HOST, "bob", 1) == [101] * 2 + [429] * 16


@limit("Messages to a hub")
def test_an_origins_links_share_a_ration_of_messages(board):
    def heard_before_dismissal(now):
        link = enter(board, HOST)
        for number in range(10_000):
            board.handle_message(link, b"", Instant(now, 0))
            if board.drain(Instant(0, 0)) == [CloseSocket(link)]:
                return number
        return None

    assert [heard_before_dismissal(0), heard_before_dismissal(1)] == [8192, 500]


@limit("Messages to a hub")
@pytest.mark.parametrize("messages", [[b"x"] * 128, [bytes(32_768)] * 2], ids=["count", "size"])
def test_what_one_end_of_a_room_may_say(board, messages):
    one, other = enter(board, HOST, "/ice?room=r"), enter(board, HOST, "/ice?room=r")
    for message in [*messages, b"x"]:
        board.handle_message(one, message, Instant(0, 0))
    assert board.drain(Instant(0, 0)) == [
        *(SendMessage(other, message) for message in messages),
        CloseSocket(one),
    ]


@limit("A socket at a hub")
async def test_a_socket_that_never_opens_and_a_pair_that_stays_are_dropped(network):
    async with network.node() as hub:
        transport, start = network.transport(), anyio.current_time()
        async with await transport.connect_tcp(parse_address(hub.address)) as silent:
            with anyio.fail_after(9), pytest.raises(anyio.EndOfStream):
                await silent.receive()
        assert anyio.current_time() - start == pytest.approx(5, abs=0.1)
        async with guest(hub, "/ice?room=r", transport) as one, guest(hub, "/ice?room=r", transport):
            with anyio.fail_after(99):
                assert await one.hear() is None
        assert anyio.current_time() - start == pytest.approx(5 + 60, abs=0.1)


@limit("A socket at a hub")
async def test_a_socket_that_is_not_read_holds_little_and_is_given_up(network):
    opening = WSConnection(ConnectionType.CLIENT).send(events.Request("hub", "/signal"))
    socket = WebSocket(Deaf(opening), ConnectionType.SERVER)
    socket.answer(await socket.read_request(), 101)
    for _ in range(300):
        socket.send(bytes(1024))
    assert 256 * 1024 < socket.write_queue.backlog < 258 * 1024
    with anyio.fail_after(1), pytest.raises(ConnectionError, match="does not read"):
        await socket.receive()


@limit("Hubs")
def test_sixteen_hubs_are_tried_and_two_are_held():
    (lodging := HubRegistration()).handle_candidates(HUBS)
    tried = [
        output.hub
        for now in range(20)
        for output in lodging.drain(Instant(now, 0))
        if isinstance(output, JoinHub)
    ]
    assert tried == HUBS[:16]
    for hub in tried:
        lodging.handle_registered(hub, Instant(20, 0))
    assert lodging.held == HUBS[:2]


@limit("Hubs")
def test_a_dial_calls_eight_hubs_four_times_each():
    calls, made = RendezvousAttempts(), Counter()
    for start in (0, 6, 12):
        hubs = signaling.read_hubs(hub.url for hub in HUBS[start : start + 6])
        calls.add(hubs, Scope.PUBLIC, 0)
    for now in range(30):
        for call in calls.drain(Instant(now, 0)):
            made[call.hub] += 1
            calls.handle_ended(call.hub, SessionEnded("nobody came"), Instant(now, 0))
    assert made == dict.fromkeys([*HUBS[:4], *HUBS[6:10]], 4) and calls.are_over


@asynccontextmanager
async def ringing(network):
    """Yield a function by which a node's hub rings it, and the rooms that it has come to since."""

    async def entertain(stream):
        socket = WebSocket(stream, ConnectionType.SERVER)
        group.start_soon(socket.write_queue.run)
        socket.answer(asked := await socket.read_request(), 101)
        if asked.target == "/signal":
            links.append(socket)
            while await socket.receive():
                socket.send(signaling.encode(signaling.Registered()))
        rooms.append(socket)
        socket.send(signaling.encode(OURS))

    async def ring(callers):
        """How many of these calls are answered."""
        rooms.clear()
        for caller in callers:
            links[0].send(signaling.encode(signaling.Incoming("r", str(caller), str(bob.aid))))
        await anyio.sleep(0.1)
        return len(rooms)

    links, rooms, transport = [], [], network.transport()
    hub = f"ws://{transport.local_hosts()[0]}:80"
    async with await transport.listen_tcp(("", 80)) as listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, entertain)
        home = network.transport(nat="port-restricted")
        async with (
            network.node() as seed,
            a2al.Node(bootstrap=seed.address, hubs=hub, transport=home) as node,
        ):
            bob = await node.agent("bob")
            yield ring, rooms
            group.cancel_scope.cancel()


def strangers(number):
    return [Signer.from_seed(current_environment.get().random.randbytes(32)).aid for _ in range(number)]


@limit("Calls answered")
async def test_calls_answered_at_once_and_for_how_long(network):
    async with ringing(network) as (ring, _):
        assert await ring(strangers(70)) == 64
        await anyio.sleep(11.5)
        assert await ring(strangers(1)) == 0
        await anyio.sleep(0.5)
        answered, caller = [], strangers(1)
        for _ in range(6):
            answered.append(await ring(caller))
            await anyio.sleep(0.6)  # or it would be taken for the same call
        assert answered == [1, 1, 1, 1, 0, 0]


@limit("Calls answered")
async def test_calls_answered_through_one_hub_by_the_second(network):
    async with ringing(network) as (ring, rooms):
        assert await ring(strangers(64)) == 64
        for room in rooms:
            room.close()
        await anyio.sleep(2.95)
        assert await ring(strangers(64)) == 3 * 10


def run_ice(ice):
    """Each check that it makes of a peer that never answers, with its time."""
    now, checks = 0.0, []
    while now is not None:
        emitted = [one for one in ice.drain(Instant(now, 0)) if isinstance(one, SendDatagram)]
        checks += [(now, one) for one in emitted if stun.decode(one.datagram).kind == StunKind.REQUEST]
        now = ice.deadline
    return checks


def crowded_ice(fragment):
    """An ICE machine that has been told of 20 of a host's ports, and checked from 20 others."""
    ice = Ice(OURS, VANTAGE, Scope.PUBLIC, Random(0), calling=False)
    ice.handle_signal(signaling.decode(signaling.encode(IceCredentials(fragment, "p"))), Instant(0, 0))
    check = stun.decode(stun.encode(StunMethod.BINDING, StunKind.REQUEST, bytes(12), {}))
    for port in range(1, 21):
        ice.handle_signal(Candidate((HOST, port), "host", 1), Instant(0, 0))
        ice.handle_check(check, Path((HOST, 100 + port)), Instant(0, 0))
    return ice


@limit("A peer's ICE candidates")
def test_checks_are_few_and_paced():
    checks = run_ice(crowded_ice("user"))
    ports = Counter(check.path.address[1] for _, check in checks)
    assert ports == dict.fromkeys([*range(1, 17), *range(101, 109)], 10)
    assert min(later[0] - earlier[0] for earlier, later in pairwise(checks)) == pytest.approx(0.005)


@limit(UNPROVEN, "A peer's ICE candidates")
@pytest.mark.parametrize(
    ("fragment", "sizes"),
    [("u" * 32, {128}), ("u" * 33, set()), ("\U0001f600" * 32, set()), ("\U0001f600" * 256, set())],
    ids=["longest", "longer", "wide", "widest"],
)
def test_a_peer_cannot_make_our_checks_large_by_its_username(fragment, sizes):
    assert {len(check.datagram) for _, check in run_ice(crowded_ice(fragment))} == sizes


@limit("A peer's punch")
@pytest.mark.parametrize(("nat_type", "guesses"), [(2, []), (4, [*range(995, 1000), *range(1001, 1006)])])
def test_a_punch_has_three_addresses_and_two_rounds(nat_type, guesses):
    punch = Punch(VANTAGE, Scope.PUBLIC, calling=False)
    addresses = [(HOST, 1000 * number) for number in range(1, 6)]
    offer = signaling.PunchOffer(tuple(addresses), nat_type, 1, False)
    outputs = []
    for word in [signaling.decode(signaling.encode(offer)), *[PunchGo()] * 5]:
        punch.handle_signal(word, Instant(0, 0))
        outputs += punch.drain(Instant(0, 0))
    assert [one.path.address for one in outputs if isinstance(one, PunchNow)] == addresses[:3] * 2
    assert [one.path.address[1] for one in outputs if isinstance(one, SendDatagram)] == guesses * 2


async def received(transport, seconds):
    datagrams = []
    with anyio.move_on_after(seconds):
        while True:
            datagrams += [datagram for run, _ in await transport.receive() for datagram in run]
    return datagrams


@limit(UNPROVEN, "A peer's punch")
async def test_what_a_punch_draws_towards_an_address_that_never_answers(network):
    async with network.node() as seed, network.node(nat="port-restricted") as node:
        bob, silent = await node.agent("bob"), network.transport()
        async with (
            silent.open(("", 9)),
            guest(seed, calling(*strangers(1), bob.aid), network.transport()) as room,
        ):
            await room.say("cred", u="u", p="p")
            await room.say("punch-init", addrs=[f"{silent.local_hosts()[0]}:9"] * 9)
            for _ in range(9):
                await room.say("punch-go")
                await anyio.sleep(0.01)
            sizes = list(map(len, await received(silent, 15)))
            assert 0 < sum(sizes) <= 75_000  # six handshakes, each sent again until it is given up
            assert await received(silent, 120) == []


@limit("STUN requests answered", UNPROVEN)
async def test_stun_answers_are_rationed_and_small(network):
    asking = stun.encode(StunMethod.BINDING, StunKind.REQUEST, bytes(12), {})
    async with network.node() as hub, (transport := network.transport()).open(("", 0)):
        for answered in (200, 50):
            transport.send([asking] * 250, parse_address(hub.address))
            assert Counter(map(len, await received(transport, 1.001))) == {len(asking) + 12: answered}


@limit("TURN")
def test_the_host_used_longest_ago_loses_its_permission():
    def asks_permission(number):
        allocation.wrap([b"x"], (f"198.18.{number // 256}.{number % 256}", 9), Instant(next(clock), 0))
        return StunMethod.CREATE_PERMISSION in [
            stun.decode(frame).method for frame in allocation.drain(Instant(0, 0))
        ]

    allocation, clock = (
        Allocation("u", "p", Random(0), Instant(0, 0), reliable=True, first_timeout_s=8),
        count(),
    )
    for number in range(1025):
        allocation.wrap([], (f"198.18.{number // 256}.{number % 256}", 9), Instant(next(clock), 0))
    allocation.drain(Instant(0, 0))
    assert [asks_permission(1), asks_permission(0)] == [False, True]


@limit("TURN")
async def test_a_relay_over_tcp_that_takes_nothing_is_given_little(network):
    async def connect_tcp(address):
        streams.append(await connect(address))
        return streams[-1]

    async def stall(data):
        await reading.wait()
        taken.append(len(data))

    transport, streams, taken, reading = network.transport(), [], [], anyio.Event()
    connect, transport.connect_tcp = transport.connect_tcp, connect_tcp
    relay = TurnClient(
        _turn_server.turn_servers(network._turn.url), transport, current_environment.get(), WakeTimer()
    )
    async with anyio.create_task_group() as group:
        group.start_soon(relay.keep_allocated)
        await until(lambda: relay.address)
        relay.send([b"first"], (HOST, 9))
        await anyio.sleep(1)  # for the permission
        streams[0].send = stall
        for _ in range(600):
            relay.send([bytes(1024 - 36)], (HOST, 9))  # and its header
        reading.set()
        await anyio.sleep(1)
        group.cancel_scope.cancel()
    assert sum(taken) == 512 * 1024


@limit("TURN")
@pytest.mark.anyio
@pytest.mark.parametrize("size", [65_536, 65_537])
async def test_a_credential_services_answer_has_a_size(size):
    async def respond(stream):
        await stream.receive()
        body = b'{"username": "u", "password": "p"}'.ljust(size)
        await stream.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (size, body))

    assert _portmap.ANSWER_BYTES_MAX == 65_536  # a router's answers are read by the same function
    async with tcp_service(respond) as port:
        server = a2al.TurnServer("turn:127.0.0.1", credential_url=f"http://127.0.0.1:{port}/")
        if size == 65_536:
            assert await _turn_server.credentials(server, 0) == ("u", "p")
        else:
            with pytest.raises(OSError, match="over 65536 bytes"):
                await _turn_server.credentials(server, 0)


NEIGHBOUR = b"\xfd" * 16


@limit("`StreamTransport`")
async def test_streams_beyond_the_limit_are_closed_and_silent_ones_after_half_a_minute(network, monkeypatch):
    async def carry():
        await transport.carry(Deaf(reads=1))
        ended.append(round(anyio.current_time() - start))

    assert _stream.STREAMS_MAX == 1024
    monkeypatch.setattr(_stream, "STREAMS_MAX", 3)
    transport, ended, start = StreamTransport(), [], anyio.current_time()
    with anyio.fail_after(60):
        async with transport.open(("", 0)), anyio.create_task_group() as group:
            for _ in range(5):
                group.start_soon(carry)
    assert ended == [0, 0, 30, 30, 30]


@limit("`StreamTransport`")
async def test_datagrams_that_nobody_reads_are_dropped_at_either_end(network):
    stream = Deaf(_stream.HELLO + NEIGHBOUR, reads=1)
    transport = StreamTransport(stream)
    stream.said.append((b"\0\x01" + NEIGHBOUR + transport._host + b"x") * 5000)
    async with transport.open(("", 0)):
        await anyio.sleep(1)
        [(datagrams, neighbour)] = await transport.receive()
        for _ in range(1100):
            transport.send([bytes(1024 - 34)], neighbour)  # and its header
        stream.reading.set()
        await anyio.sleep(1)
    assert (len(datagrams), len(b"".join(stream.taken[1:]))) == (4096, 2**20)
