"""Both halves of a call to a service, between two endpoints that are driven by public names alone."""

import pytest

from a2al.core import Instant, Signer, quic

CALLER, SERVER = ("192.0.2.1", 1), ("192.0.2.2", 2)
TOKEN = b"secret"


class Pair:
    """A caller, and a node with an agent whose service shouts back at those who have the token."""

    def __init__(self):
        self.caller, node, self.agent = (Signer.from_seed(bytes([number]) * 32) for number in range(3))
        self.endpoints = {CALLER: quic.QuicEndpoint(self.caller), SERVER: quic.QuicEndpoint(node)}
        self.endpoints[SERVER].host(self.agent)
        self.now = Instant(0.0, 1.8e9)
        self.greeted = []
        self.requests = {}

    def dial(self):
        connection = self.endpoints[CALLER].dial(self.caller.aid, self.agent.aid, SERVER, self.now)
        self.settle()
        return connection

    def settle(self):
        """Run both ends for a tenth of a second. Time must pass, because QUIC paces what it sends."""
        for _ in range(100):
            self.now = Instant(self.now.mono + 0.001, self.now.wall)
            for here, endpoint in self.endpoints.items():
                endpoint.handle_timeout(self.now)
                for output in endpoint.drain(self.now):
                    self.carry_out(here, output)

    def carry_out(self, here, output):
        match output:
            case quic.Transmit(datagrams, there):
                self.endpoints[there].handle_datagrams(datagrams, here, self.now)
            case quic.Greeted(connection):
                self.greeted.append((connection.peer.aid, connection.local))
                connection.welcome()
            case quic.StreamOpened(_, stream):
                self.requests[stream] = b""
                self.serve(stream)
            case quic.StreamReady(stream) if stream in self.requests:
                self.serve(stream)

    def serve(self, stream):
        self.requests[stream] += stream.read()
        data = self.requests[stream]
        if not (found := quic.read_magic(data, stream.ended)):
            return
        magic, size = found
        assert magic == quic.SERVICE_MAGIC
        data = data[size:]
        if not (found := quic.read_admission_request(data, stream.ended)):
            return
        request, size = found
        if request.token != TOKEN:
            stream.write(quic.ADMISSION_DENIED)
        elif stream.ended:
            stream.write(quic.ADMISSION_ALLOWED + data[size:].upper())
        else:
            return
        stream.close()
        del self.requests[stream]


@pytest.mark.parametrize("piece_bytes", [1, 100])
@pytest.mark.parametrize(("token", "answer"), [(TOKEN, (True, b"HELLO")), (b"wrong", (False, b""))])
def test_an_endpoint_serves_a_caller_that_has_the_token(token, answer, piece_bytes):
    pair = Pair()
    stream = pair.dial().open_stream()
    request = quic.AdmissionRequest(token).encode() + b"hello"
    for start in range(0, len(request), piece_bytes):
        stream.write(request[start : start + piece_bytes])
        pair.settle()
    stream.finish()
    pair.settle()

    data = stream.read()
    is_allowed, size = quic.read_admission_result(data, stream.ended)
    assert (is_allowed, data[size:]) == answer
    assert stream.ended
    assert pair.greeted == [(pair.caller.aid, pair.agent.aid)]


def test_an_agent_that_is_removed_closes_its_connections_and_is_not_reached():
    pair = Pair()
    connection = pair.dial()
    assert connection.is_free
    pair.endpoints[SERVER].unhost(pair.agent.aid)
    pair.settle()
    assert not pair.endpoints[SERVER].connections
    assert not pair.dial().is_free
    assert len(pair.greeted) == 1


def test_a_stream_on_a_connection_that_has_ended_has_its_faults_at_once():
    pair = Pair()
    connection = pair.dial()
    pair.endpoints[SERVER].close("gone")
    pair.settle()
    stream = connection.open_stream()
    stream.write(b"hello")
    assert stream.readable and "gone" in stream.read_fault.reason and stream.write_fault
    stream.close()


def test_a_call_out_of_order_names_the_step_and_harms_nothing():
    pair = Pair()
    connection = pair.endpoints[CALLER].dial(pair.caller.aid, pair.agent.aid, SERVER, pair.now)
    with pytest.raises(RuntimeError, match="Welcomed"):
        connection.open_stream()
    with pytest.raises(RuntimeError, match="is_verified"):
        assert connection.peer
    pair.settle()
    stream = connection.open_stream()
    with pytest.raises(TypeError, match="`data`"):
        stream.write("hello")
    stream.write(quic.AdmissionRequest(TOKEN).encode() + b"hello")
    stream.finish()
    with pytest.raises(RuntimeError, match="`finish`"):
        stream.write(b"more")
    pair.settle()
    assert stream.read() == quic.ADMISSION_ALLOWED + b"HELLO"
