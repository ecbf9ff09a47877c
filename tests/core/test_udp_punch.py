"""The rules of a punch that is asked for over UDP, at the caller, the hub and the callee."""

from random import Random

import pytest
from attrs import evolve

from a2al.core import Signer, cbor
from a2al.core.access import Policy
from a2al.core.addresses import Path, Scope
from a2al.core.machine import Instant
from a2al.core.nat import signaling, stun
from a2al.core.nat.calls import CallThroughHub
from a2al.core.nat.hub import SignalingHub
from a2al.core.nat.kinds import LocalCandidates, NatKind
from a2al.core.nat.signaling import Hub, PunchRequest, Register
from a2al.core.nat.stun import Attribute, StunKind, StunMessage, StunMethod
from a2al.core.nat.udp_punch import PathOpened, UdpPunches, udp_address_of

ME, PEER = (Signer.from_seed(bytes([number]) * 32).aid for number in (1, 2))
PAIR = ME, PEER
HUB, OTHER_HUB = Hub.parse("ws://203.0.113.1:4121"), Hub.parse("ws://203.0.113.2:4121")
LOCAL = LocalCandidates(NatKind.RESTRICTED, seen=(("198.51.100.1", 4121),))
THERE = ("198.51.100.2", 4121)
NEIGHBOUR = ("198.51.100.1", 5000)
INWARD = [("127.0.0.1", 22), ("10.0.0.1", 22), ("169.254.169.254", 80), ("::1", 22)]
START = Instant(0, 0)

limit = pytest.mark.limit("Punches over UDP")


@pytest.fixture
def punches():
    return UdpPunches(Random(0))


def response_to_a_request(punches):
    punches.request(PAIR, HUB.address, LOCAL, START)
    [sent] = punches.drain(START)
    return StunMessage(StunMethod.PUNCH, StunKind.SUCCESS, stun.decode(sent.datagram).transaction, {})


def opens(punches, response, path, seconds=0):
    punches.handle_response(response, path, Instant(seconds, 0))
    return punches.drain(START) == [PathOpened(PAIR, path)]


def responds(punches, address=THERE, *, hub=HUB, hub_scope=Scope.PUBLIC, local=LOCAL, seconds=0):
    request = PunchRequest(str(PEER), str(ME), address, bytes(12))
    punches.handle_request(request, PAIR, Policy(), hub, hub_scope, local, Instant(seconds, 0))
    return [output.path for output in punches.drain(START)] == [Path(address)]


@pytest.mark.parametrize(
    ("url", "source_scope", "may_be_public", "is_asked"),
    [
        ("ws://203.0.113.1:4121", Scope.PUBLIC, True, True),
        ("ws://203.0.113.1:4121", Scope.PRIVATE, False, False),
        ("wss://203.0.113.1:443", Scope.PUBLIC, True, False),
        ("ws://hub.example:4121", Scope.PUBLIC, True, False),
        ("ws://10.0.0.1:4121", Scope.PUBLIC, True, False),
        ("ws://10.0.0.1:4121", Scope.PRIVATE, False, True),
        ("ws://127.0.0.1:4121", Scope.PRIVATE, True, False),
        ("ws://127.0.0.1:4121", Scope.MACHINE, False, True),
    ],
)
def test_which_hubs_are_asked(url, source_scope, may_be_public, is_asked):
    call = CallThroughHub(Hub.parse(url), source_scope, answer_timeout_s=1)
    assert udp_address_of(call, may_be_public=may_be_public) == (call.hub.address if is_asked else None)


@pytest.mark.parametrize("kind", NatKind)
def test_a_caller_asks_unless_the_hub_would_see_an_address_of_no_use(punches, kind):
    punches.request(PAIR, HUB.address, evolve(LOCAL, kind=kind), START)
    assert bool(punches.drain(START)) == (kind not in ("symmetric", "udp-blocked"))


def test_only_the_first_direct_success_with_our_transaction_id_opens_a_path(punches):
    response = response_to_a_request(punches)
    assert not opens(punches, evolve(response, transaction=bytes(12)), Path(THERE))
    assert not opens(punches, evolve(response, kind=StunKind.ERROR), Path(THERE))
    assert not opens(punches, response, Path(THERE, relayed=True))
    assert opens(punches, response, Path(THERE))
    assert not opens(punches, response, Path(THERE))


@limit
def test_a_caller_waits_five_seconds_for_its_latest_1024_requests(punches):
    responses = [response_to_a_request(punches) for _ in range(1025)]
    assert not opens(punches, responses[0], Path(THERE))
    assert opens(punches, responses[1], Path(THERE), seconds=4.9)
    assert not opens(punches, responses[2], Path(THERE), seconds=5)


@pytest.mark.parametrize("address", [*INWARD, NEIGHBOUR])
def test_neither_end_is_sent_inwards_or_to_its_own_router(punches, address):
    assert not opens(punches, response_to_a_request(punches), Path(address))
    assert not responds(punches, address)
    assert not responds(punches, address, hub_scope=Scope.PRIVATE)


def test_a_hub_on_this_machine_may_name_a_caller_on_it(punches):
    assert responds(punches, ("127.0.0.1", 5000), hub_scope=Scope.MACHINE)


def test_a_callee_whose_udp_is_blocked_does_not_respond(punches):
    assert not responds(punches, local=evolve(LOCAL, kind=NatKind.UDP_BLOCKED))


@limit
def test_a_callee_has_a_rate_for_each_hub(punches):
    assert sum(responds(punches) for _ in range(100)) == 64
    assert sum(responds(punches, seconds=1) for _ in range(100)) == 10
    assert responds(punches, hub=OTHER_HUB, seconds=1)


def hub_with(*links):
    """Make a hub with one link for each list of names."""
    hub = SignalingHub()
    for number, names in enumerate(links):
        link = hub.admit(f"origin {number}", START)
        hub.handle_request(link, "/signal", START)
        for name in names:
            hub.handle_message(link, signaling.encode(Register(name)), START)
    hub.drain(START)
    return hub


def passed_on(hub, callee, source=THERE, *, caller="alice", seconds=0):
    names = {Attribute.CALLEE: callee.encode(), Attribute.CALLER: caller.encode()}
    request = StunMessage(StunMethod.PUNCH, StunKind.REQUEST, b"twelve bytes", names)
    hub.handle_punch_request(request, source, Instant(seconds, 0))
    return [cbor.decode(output.message) for output in hub.drain(START)]


def source(number):
    return f"198.18.{number // 256}.{number % 256}", 4121


def test_a_hub_tells_every_link_that_has_the_name():
    signal = {"t": "punch-req", "f": "alice", "g": "bob", "addr": "198.51.100.2:4121", "id": b"twelve bytes"}
    assert passed_on(hub_with(["bob"], ["carol"], ["bob"]), "bob") == [signal, signal]


@pytest.mark.parametrize("caller", ["", "a" * 65])
def test_a_hub_drops_a_request_whose_caller_has_no_name_or_too_long_a_one(caller):
    assert passed_on(hub_with(["bob"]), "bob", caller=caller) == []


@limit
@pytest.mark.parametrize(
    ("seconds", "one_origin", "one_link", "all_links"), [(0, 16, 64, 1000), (1, 2, 10, 200)]
)
def test_a_hub_has_rates_for_an_origin_for_a_link_and_in_all(seconds, one_origin, one_link, all_links):
    def count(requests):
        hub = hub_with(*([str(number)] for number in range(40)))
        for second in range(seconds + 1):
            passed = sum(len(passed_on(hub, name, address, seconds=second)) for name, address in requests)
        return passed

    assert count([("0", THERE)] * 100) == one_origin
    assert count([("0", source(number)) for number in range(100)]) == one_link
    assert count([(str(number % 40), source(number)) for number in range(1200)]) == all_links


@pytest.mark.parametrize(
    "change", [{"addr": "host.example:1"}, {"addr": 1}, {"id": bytes(13)}, {"id": "twelve chars"}, {"f": ""}]
)
def test_a_malformed_signal_is_ignored(change):
    request = PunchRequest("alice", "bob", ("2001:db8::1", 4121), bytes(12))
    fields = cbor.decode(signaling.encode(request))
    assert signaling.decode(cbor.encode(fields)) == request
    assert signaling.decode(cbor.encode(fields | change)) is None
