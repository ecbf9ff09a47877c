"""The QUIC endpoint's own limits, and the choice of addresses to dial, with no event loop."""

import pytest

from a2al.core import Transmit
from a2al.core.addresses import Scope
from a2al.core.quic import endpoint
from a2al.core.quic.dial import Attempt, Dial, GaveUp, StartSearch
from tests.lab.link import CLIENT, SERVER, Link


def first_datagrams(link):
    connection = link.dial()
    [transmit] = link.endpoints[CLIENT].drain(link.now)
    connection.close("never mind")
    link.endpoints[CLIENT].drain(link.now)
    return transmit.datagrams


@pytest.mark.parametrize(("origins", "answers"), [(1, 256), (300, 300)])
def test_unfinished_handshakes_are_capped_and_do_not_keep_out_an_honest_peer(origins, answers):
    link, answered = Link(), 0
    server = link.endpoints[SERVER]
    for number in range(300):
        source = f"203.0.{number % origins // 256}.{number % origins % 256}", 1000 + number
        server.handle_datagrams(first_datagrams(link), source, link.now)
        answered += any(isinstance(output, Transmit) for output in server.drain(link.now))
    assert (answered, len(server._entries)) == (answers, 256)
    assert link.connect().is_free


def test_when_connections_are_full_the_longest_unused_one_goes(monkeypatch):
    monkeypatch.setattr(endpoint, "ACCEPTED_MAX", 3)
    link = Link()
    connections = [link.connect()]
    connections[0].open_stream().write(b"in use")
    connections += [link.connect() for _ in range(3)]
    assert [connection.is_free for connection in connections] == [True, False, True, True]


@pytest.mark.parametrize("informant", [Scope.PUBLIC, Scope.MACHINE])
def test_a_record_from_a_public_holder_cannot_send_us_inwards(informant):
    inward, outward = [("127.0.0.1", 22), ("10.0.0.1", 22)], ("192.0.2.1", 4121)
    dial = Dial([], 0)
    assert dial.drain(0) == [StartSearch()]
    dial.handle_addresses([("169.254.0.1", 80), *inward, outward], informant, 0)
    attempts = [output for step in range(8) for output in dial.drain(step / 4)]
    assert attempts == [Attempt(address) for address in [*inward * (informant is Scope.MACHINE), outward]]
    assert [type(output) for output in dial.drain(8)] == [GaveUp]
