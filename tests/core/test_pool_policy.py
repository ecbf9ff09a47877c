"""The pool's policy on real connections over a simulated link, with no event loop."""

import pytest

from a2al.core.errors import A2ALError
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.quic import StreamOpened, pool_policy
from a2al.core.quic.pool_policy import PairChanged, PoolPolicy, StartDial, Traffic
from a2al.core.quic.stream_request import (
    DialFailed,
    NeverAnswered,
    StreamAbandoned,
    StreamAccepted,
    StreamRequest,
    UseConnection,
)
from tests.support.link import CLIENT, SERVER, Link


class Bench:
    """A pool that is driven by hand."""

    def __init__(self):
        self.link = Link()
        self.policy = PoolPolicy(DelegationVerifier())
        self.pair = (self.link.signers[CLIENT].aid, self.link.signers[SERVER].aid)

    def request(self):
        return StreamRequest(self.policy, self.pair, Traffic.CALLS)

    def started_dials(self):
        return [output.dial for output in self.policy.drain(self.link.now) if isinstance(output, StartDial)]

    def finish_dial(self, dial):
        connection = self.link.connect()
        assert self.policy.add(dial, connection)
        self.policy.handle_dial_ended(dial, None)
        return connection

    def send(self, request):
        """Get the request a connection, by a dial if need be, and write to a new stream on it."""
        while not (outputs := request.drain(self.link.now)):
            [dial] = self.started_dials()
            self.finish_dial(dial)
        [use] = outputs
        stream = use.connection.open_stream()
        stream.write(b"?")
        request.handle_written(stream, self.link.now)
        assert request.drain(self.link.now) == []
        return stream

    def send_into_silence(self, request):
        """Return the stream, and the dial that its silence starts."""
        stream = self.send(request)
        self.link.loss = 1
        self.link.run_for(0.3)
        assert request.drain(self.link.now) == self.started_dials() == []
        self.link.run_for(0.2)
        assert request.drain(self.link.now) == []
        [dial] = self.started_dials()
        return stream, dial


def test_requests_share_one_dial_and_then_its_connection():
    bench = Bench()
    first, second = bench.request(), bench.request()
    assert first.drain(bench.link.now) == second.drain(bench.link.now) == []
    [dial] = bench.started_dials()
    connection = bench.finish_dial(dial)
    assert bench.policy.drain(bench.link.now) == [PairChanged(bench.pair)]
    assert first.drain(bench.link.now) == second.drain(bench.link.now) == [UseConnection(connection)]
    assert bench.started_dials() == []


def test_a_failed_dial_fails_those_who_waited_and_not_the_next():
    bench = Bench()
    request, error = bench.request(), A2ALError("not found")
    request.drain(bench.link.now)
    [dial] = bench.started_dials()
    bench.policy.handle_dial_ended(dial, error)
    assert request.drain(bench.link.now) == [DialFailed(error)]
    assert bench.request().drain(bench.link.now) == []
    assert len(bench.started_dials()) == 1


def test_a_full_pair_waits_and_does_not_dial(monkeypatch):
    monkeypatch.setattr(pool_policy, "PER_PAIR_MAX", 1)
    bench = Bench()
    connection = bench.finish_dial(bench.policy.dial(bench.pair, Traffic.CALLS, None, bench.link.now))
    bench.started_dials()
    while connection.is_free:
        connection.open_stream()
    assert bench.request().drain(bench.link.now) == bench.started_dials() == []


def test_a_silent_peer_that_answers_late_keeps_the_stream():
    bench = Bench()
    request = bench.request()
    bench.send_into_silence(request)
    bench.link.loss = 0
    [opened] = [event for event in bench.link.run_for(3) if isinstance(event, StreamOpened)]
    assert request.drain(bench.link.now) == []
    opened.stream.write(b"!")
    bench.link.run_for(0.1)
    assert request.drain(bench.link.now) == [StreamAccepted()]


@pytest.mark.parametrize("error", [None, A2ALError("unreachable")])
def test_the_new_dial_decides_what_silence_means(error):
    bench = Bench()
    request = bench.request()
    _, dial = bench.send_into_silence(request)
    bench.policy.handle_dial_ended(dial, error)
    assert request.drain(bench.link.now) == [DialFailed(error) if error else StreamAbandoned()]


def test_a_peer_that_acknowledges_and_never_answers_gets_three_streams():
    bench = Bench()
    request = bench.request()
    for _ in range(3):
        stream = bench.send(request)
        began = bench.link.now.mono
        while not (outputs := request.drain(bench.link.now)):
            bench.link.run_for(request.deadline - bench.link.now.mono)
        assert outputs == [StreamAbandoned()]
        assert 10 <= bench.link.now.mono - began < 11
        stream.abort()
    assert request.drain(bench.link.now) == [NeverAnswered(3, "it was silent")]
