"""Key updates, and the limits on a key's use (RFC 9001, section 6), with the limits lowered."""

import pytest

from a2al.core.quic.engine import key_usage
from tests.core.test_loss import run_streams
from tests.support import limits
from tests.support.key_updates import update_often
from tests.support.link import CLIENT, SERVER, Link, exchange

SMALL, LARGE = bytes(100), bytes(1_000_000)
PATHS = {
    "clean": {},
    "lossy": {"loss": 0.05},
    "disordered": {"loss": 0.02, "jitter_s": 0.02, "duplicates": 0.05},
}


def key_phase(connection):
    return connection._engine._core.send_key_phase


@pytest.mark.parametrize(
    "bodies", [(SMALL, LARGE), (LARGE, SMALL), (LARGE, LARGE)], ids=["down", "up", "both"]
)
@pytest.mark.parametrize("path", PATHS)
def test_a_transfer_goes_on_through_many_updates(path, bodies, monkeypatch):
    changes = update_often(monkeypatch, 10)
    for seed in range(4):
        changes.clear()
        link = Link(seed, **PATHS[path])
        exchange(link, link.connect(), *bodies)
        assert len(changes) == 2 and min(changes.values()) >= 4


def test_updates_lose_no_packets(monkeypatch):
    changes = update_often(monkeypatch, 10)
    link = Link()
    connection = link.connect()
    for _ in range(40):
        exchange(link, connection, bytes(5000), bytes(5000))
        link.run_for(1)  # longer than the core keeps an old key
    assert min(changes.values()) >= 10
    ends = [connection, *link.endpoints[SERVER].connections]
    assert [(end._engine._core.loss_total, end._engine._core.pto_total) for end in ends] == [(0, 0), (0, 0)]


def test_cancelled_streams_under_loss_do_not_mind_updates(monkeypatch):
    changes = update_often(monkeypatch, 20)
    assert run_streams(Link(1, loss=0.05, jitter_s=0.01), 1000) > 300
    assert min(changes.values()) >= 10


def test_a_receiver_whose_first_packets_under_a_new_key_are_lost_recovers():
    link = Link()
    connection = link.connect()
    link.run_for(1)
    connection._engine._key_usage.is_update_due = True
    until = link.now.mono + 0.5  # beyond the life of the old key
    link.drops = lambda datagram, source: source == CLIENT and link.now.mono < until
    theirs = link.endpoints[SERVER].connections[0]
    theirs._engine.ping()
    theirs._wake()
    link.run_for(3)
    assert (key_phase(connection), key_phase(theirs), theirs._engine.awaits_ack) == (1, 1, False)


def test_an_end_that_sends_only_acknowledgements_can_update_after_its_peer(monkeypatch):
    link = Link()
    connection = link.connect()
    link.run_for(1)
    theirs = link.endpoints[SERVER].connections[0]
    theirs._engine._key_usage.is_update_due = True
    connection.probe_path(link.now)
    link.run_for(1)
    assert key_phase(connection) == 1
    connection._engine._key_usage.is_update_due = True
    for _ in range(2):
        theirs.probe_path(link.now)
        link.run_for(1)
    assert key_phase(connection) == key_phase(theirs) == 0


def test_no_update_is_due_before_the_handshake_is_confirmed():
    usage = key_usage.KeyUsage()
    usage.handle_sent(2**22, 0)
    assert not usage.is_update_due
    usage.handle_handshake_confirmed()
    usage.handle_sent(1, 0)
    assert usage.is_update_due


@pytest.mark.limit("Use of a connection's keys")
@pytest.mark.parametrize("can_update", [True, False])
def test_a_connection_is_closed_rather_than_overuse_a_key(can_update, monkeypatch):
    update_often(monkeypatch, 20)
    limits.lower(monkeypatch, key_usage, "SENT_PACKETS_MAX", 2**23 - 2**16, 200)
    if not can_update:
        monkeypatch.setattr(key_usage.KeyUsage, "update", lambda usage, core: None)
    link = Link()
    connection = link.connect()
    for _ in range(300):
        connection.probe_path(link.now)
        link.run_for(0.1)
    assert connection.failure is None if can_update else "keys have reached their limit" in connection.failure
    assert len(link.endpoints[SERVER].connections) == can_update


@pytest.mark.limit("Use of a connection's keys")
def test_a_connection_is_closed_after_too_many_forgeries(monkeypatch):
    def forge(total):
        for _ in range(total):
            forged = b"\x40" + connection._engine._facade.host_cid + link.random.randbytes(40)
            link.endpoints[CLIENT].handle_datagrams([forged], SERVER, link.now)
        link.run_for(1)

    limits.lower(monkeypatch, key_usage, "UNREADABLE_PACKETS_MAX", 2**36, 100)
    link = Link()
    connection = link.connect()
    forge(90)
    assert connection.failure is None
    forge(10)
    assert "keys have reached their limit" in connection.failure
    assert not link.endpoints[SERVER].connections
