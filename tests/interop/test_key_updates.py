"""Our key updates, made frequent, with a2ald, aioquic and the released version as peers."""

import pytest
from aioquic import tls

import a2al
from tests.interop.test_released import source  # noqa: F401
from tests.support.agents import echo, echoed_by, local_node, open_agent, tcp_service
from tests.support.aioquic_peer import Aioquic, credentials_of
from tests.support.daemon import mixed
from tests.support.key_updates import update_often
from tests.support.messages import all_reach, texts
from tests.support.released import released_node

pytestmark = pytest.mark.anyio

DATA = bytes(range(256)) * 8000


@pytest.mark.a2ald
async def test_with_a2ald_as_acceptor_and_as_dialler(monkeypatch):
    changes = update_often(monkeypatch, 20)
    async with mixed() as (node, daemon), tcp_service(echo) as port:
        ours, theirs = await open_agent(node, app=None), await daemon.agent(port)
        await ours.serve_streams(echo)
        async with ours.tunnel(theirs) as tunnel:
            assert await echoed_by(tunnel.port, DATA) == DATA
        listening = (await daemon.rest("POST", f"/tunnel/{ours.aid}", local_aid=theirs))["listen"]
        assert await echoed_by(int(listening.split(":")[1]), DATA) == DATA
    assert sum(count >= 4 for count in changes.values()) == 2  # a2ald itself makes one, after 100 packets


@pytest.mark.parametrize("suite", ["AES_128_GCM_SHA256", "AES_256_GCM_SHA384", "CHACHA20_POLY1305_SHA256"])
async def test_with_aioquic_under_each_cipher_suite(suite, monkeypatch):
    changes = update_often(monkeypatch, 10)
    async with local_node() as node:
        bob = await open_agent(node, app=None)
        await bob.serve_streams(echo)
        with Aioquic(
            *credentials_of(a2al.Identity.generate()), cipher_suites=[tls.CipherSuite[suite]]
        ) as peer:
            await peer.greet(node.address, bob.aid)
            stream = peer.send(b"a2s1\x07\0\0" + DATA[:300_000], fin=True)
            await peer.until(lambda: stream in peer.ended or peer.closed)
    assert peer.received[stream].endswith(DATA[:300_000])
    assert max(changes.values()) >= 4


@pytest.mark.git
@pytest.mark.slow
async def test_with_the_released_version(source, tmp_path, monkeypatch):  # noqa: F811
    changes = update_often(monkeypatch, 3)
    bodies = [str(number).ljust(3000) for number in range(20)]
    async with released_node(source, tmp_path / "old") as old, local_node(bootstrap=old.address) as node:
        new = await node.agent("new")
        for body in bodies:
            await all_reach([await new.notes.send(old.aid, body)])
            await old.do("send", str(new.aid), [body], "delivered")
        assert await old.do("receive", 20) == await texts(new, 20) == bodies
    assert sum(count >= 4 for count in changes.values()) >= 2
