"""Who is refused at the handshake, in both roles, with aioquic as the other side."""

import os
import socket
import time

import anyio
import pytest
from aioquic import tls
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import a2al
from a2al.core import Closed, Transmit
from a2al.core.identity.delegation import Delegation
from tests.support.agents import local_node, open_agent
from tests.support.aioquic_peer import Aioquic, certificate, credentials_of, key_of
from tests.support.link import CLIENT, SERVER, Link

pytestmark = pytest.mark.anyio

CAUSES = {
    "no certificate": "no certificate",
    "wrong key": "without its key",
    "proof for another AID": "not for",
    "proof for another key": "names another key",
    "expired proof": "expired",
    "forged proof": "not signed by",
    "damaged extension": "cannot be read",
}


def credentials(fault, victim):
    """A certificate and a key that claim to be the victim."""
    key, proof, other = key_of(victim), victim._signer.proof, a2al.Identity.generate()
    match fault:
        case "no certificate":
            return None, key
        case "wrong key":
            return certificate(key, victim.aid, proof), key_of(other)
        case "proof for another AID":
            key, proof = key_of(other), other._signer.proof
        case "proof for another key":
            key = key_of(other)
        case "expired proof":
            key = Ed25519PrivateKey.generate()
            grant = Delegation(
                victim.aid, key.public_key().public_bytes_raw(), victim.issued_at, int(time.time()) - 120
            )
            proof = victim.master_key._master.prove(grant)
        case "forged proof":
            key = key_of(other)
            proof = other.master_key._master.prove(
                Delegation(victim.aid, other._signer.key.public, victim.issued_at)
            )
        case "damaged extension":
            return certificate(key, extension=b"\x04\x02\xa0"), key
    return certificate(key, victim.aid, proof), key


@pytest.mark.parametrize("fault", [None, *CAUSES])
async def test_as_acceptor(fault):
    async def record(stream):
        callers.append(stream.peer)

    victim, callers = a2al.Identity.generate(), []
    async with local_node() as node:
        bob = await open_agent(node, app=None)
        await bob.serve_streams(record)
        with Aioquic(*credentials(fault, victim)) as peer:
            peer.dial(node.address, str(bob.aid))
            peer.send(b"a2r2" + bytes(bob.aid), fin=True)
            stream = peer.send(b"a2s1\x07\0\0hello")
            await peer.until(lambda: peer.closed or stream in peer.ended)
            connections = (await node.status()).connections
    if fault is None:
        assert callers == [connection.peer for connection in connections] == [victim.aid]
    else:
        assert CAUSES[fault] in peer.closed.reason_phrase
        assert (callers, connections, any(peer.received.values())) == ([], [], False)


@pytest.mark.parametrize("fault", [None, *CAUSES, "another agent"])
@pytest.mark.slow
async def test_as_dialler(fault, monkeypatch):
    async def answer():
        await peer.until(lambda: peer.closed or 0 in peer.ended)
        if not peer.closed:
            peer.send(b"\x06\0\0", fin=True, stream=0)
            await peer.until(lambda: peer.received[4])
            peer.send(b"\x05\0\x01\x01HTTP/1.1 204 \r\n\r\n", fin=True, stream=4)
            await peer.until(lambda: True)

    victim = a2al.Identity.generate()
    presented = credentials(fault, victim)
    if fault == "another agent":
        presented = credentials_of(a2al.Identity.generate())
    elif fault == "no certificate":  # aioquic insists on having one, so it is emptied as it is written
        presented, push = credentials_of(victim), tls.push_certificate
        monkeypatch.setattr(tls, "push_certificate", lambda out, _: push(out, tls.Certificate()))
    with Aioquic(*presented) as peer:
        async with peer.published_as(victim) as alice, anyio.create_task_group() as group:
            group.start_soon(answer)
            if fault is None:
                assert (await alice.fetch(victim.aid, "/")).status_code == 204
            else:
                with pytest.raises(a2al.PeerUnreachable, match=CAUSES.get(fault, "answered in its place")):
                    await alice.fetch(victim.aid, "/", token="secret")
    assert peer.secured == any(peer.received.values()) == (fault is None)


async def test_a_route_to_another_aid_than_the_certificates_is_closed():
    async with local_node() as node:
        shown, hidden = await open_agent(node, "shown"), await open_agent(node, "hidden")
        with Aioquic(*credentials_of(a2al.Identity.generate())) as peer:
            peer.dial(node.address, str(shown.aid))
            peer.send(b"a2r2" + bytes(hidden.aid), fin=True)
            await peer.until(lambda: peer.closed)
    assert "names another AID" in peer.closed.reason_phrase


async def test_another_application_protocol_is_refused():
    async with local_node() as node:
        with Aioquic(*credentials_of(a2al.Identity.generate()), alpn="h3") as peer:
            await peer.greet(node.address, (await node.status()).aid)
    assert peer.closed.error_code == 0x178


async def test_junk_on_the_port_does_no_harm():
    async with local_node() as node, local_node(bootstrap=node.address) as other:
        bob, alice = await open_agent(node), await other.agent("alice")
        await alice.fetch(bob.aid, "/")
        with socket.socket(type=socket.SOCK_DGRAM) as junk:
            for start in [
                b"",
                b"\xa4",
                b"\x40",
                b"\xc0",
                b"\xc0\0\0\0\x01\x08",
                b"\xc0\0\0\0\x01\xff",
                b"\0\xec",
            ]:
                for size in (0, 5, 40, 1300, 9000):
                    junk.sendto(start + os.urandom(size), ("127.0.0.1", int(node.address.split(":")[1])))
        assert (await alice.fetch(bob.aid, "/")).status_code == 200
        assert len((await node.status()).connections) == 1


@pytest.mark.limit("Streams")
async def test_a_caller_that_resets_streams_cannot_start_handlers_without_end():
    async def hold(stream):
        started.append(stream)
        await anyio.sleep_forever()

    started = []
    async with local_node() as node:
        bob = await open_agent(node, app=None)
        await bob.serve_streams(hold)
        with Aioquic(*credentials_of(a2al.Identity.generate())) as peer:
            await peer.greet(node.address, bob.aid)
            for _ in range(300):
                stream = peer.send(b"a2s1\x07\0\0")
                await peer.until(lambda stream=stream: peer.received[stream] or stream in peer.resets)
                if stream not in peer.resets:
                    peer.quic.reset_stream(stream, 1)
                    peer.quic.stop_stream(stream, 1)
    assert len(started) == 256


def test_a_peer_that_closes_as_the_handshake_ends_is_only_a_failed_dial():
    def datagrams(endpoint):
        outputs = endpoint.drain(link.now)
        return [
            datagram for output in outputs if isinstance(output, Transmit) for datagram in output.datagrams
        ]

    link = Link()
    connection, client, server = link.dial(), link.endpoints[CLIENT], link.endpoints[SERVER]
    server.handle_datagrams(datagrams(client), CLIENT, link.now)
    flight = datagrams(server)
    server.close("going")
    client.handle_datagrams(flight + datagrams(server), SERVER, link.now)
    assert [output.connection for output in client.drain(link.now) if isinstance(output, Closed)] == [
        connection
    ]


async def test_an_odd_handshake_message_is_only_a_failed_dial(monkeypatch):
    victim, push = a2al.Identity.generate(), tls.push_encrypted_extensions
    no_protocols = tls.EncryptedExtensions(other_extensions=[(tls.ExtensionType.ALPN, b"\0\0")])
    monkeypatch.setattr(tls, "push_encrypted_extensions", lambda out, _: push(out, no_protocols))
    with Aioquic(*credentials_of(victim)) as peer:
        async with peer.published_as(victim) as alice, anyio.create_task_group() as group:
            group.start_soon(peer.until, lambda: peer.closed)
            with pytest.raises(a2al.PeerUnreachable, match="cannot be read"):
                await alice.fetch(victim.aid, "/")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("no one-way streams", "limit"), ("past its credit", "credit"), ("early", "before stream 0")],
)
@pytest.mark.limit("Unread bytes")
async def test_a_peer_that_breaks_flow_control_loses_only_its_connection(fault, cause):
    async def hold(stream):
        await anyio.sleep_forever()

    async with local_node() as node:
        bob = await open_agent(node, app=None)
        await bob.serve_streams(hold)
        with Aioquic(*credentials_of(a2al.Identity.generate())) as peer:
            peer.dial(node.address, str(bob.aid), one_way_streams=0 if fault == "no one-way streams" else 1)
            peer.send(b"a2r2" + bytes(bob.aid) + b"\x80\0\0", fin=fault != "early")
            await peer.until(lambda: 0 in peer.ended or fault == "early")
            skipped = (b"\x70\x10\x00" + bytes(4096)) * 25
            peer.send(b"a2s1" + (skipped if fault == "no one-way streams" else b"\x07\0\0" + bytes(200_000)))
            await peer.until(lambda: peer.closed)
        assert cause in peer.closed.reason_phrase
        assert (await node.status()).connections == []
