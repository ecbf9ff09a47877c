"""The notes and envelopes that were captured from a2ald, replayed to a node on loopback."""

import json
from contextlib import asynccontextmanager

import pytest

from tests.core.test_message_vectors import identity
from tests.support.agents import local_node
from tests.support.aioquic_peer import Aioquic, credentials_of
from tests.support.messages import clock_at, contact_state
from tests.vectors import CHAT, CONNECTIONS, each

STRICTER = {"zero/chat.msg": "030000"}  # a message needs a number


@asynccontextmanager
async def replay(vectors, sender, recipient):
    """The recipient as our agent at the time of the capture, and a way to send it the sender's bytes."""

    async def answer(data):
        stream = peer.send(bytes.fromhex(data))
        await peer.until(lambda: stream in peer.ended)
        return peer.received[stream].hex()

    with clock_at(vectors["captured_at"]), Aioquic(*credentials_of(identity(vectors, sender))) as peer:
        async with local_node() as node:
            agent = await node.agent(recipient, identity=identity(vectors, recipient))
            await peer.greet(node.address, agent.aid)
            yield agent, answer
            await node.remove_agent(recipient)  # or the node would linger over what it has to say


@pytest.mark.anyio
async def test_a2alds_envelopes_make_a_whole_conversation():
    sent = {case["name"]: case["bytes"] for case in CHAT["from_a2ald"]}
    async with replay(CHAT, "alice", "python") as (agent, answer):
        assert await answer(sent.pop("invite")) == "020000"
        [contact] = await agent.contacts.list()
        assert contact.note == "hello"
        await agent.contacts.accept(contact.aid)
        for name in ("accept", "msg", "file", "ding", "pull", "refuse"):
            assert await answer(sent.pop(name)) == "010000"
        assert [message.text for message in await agent.inbox.list()] == ["héllo <b>&", "cap"]
        assert (sent, await agent.contacts.list()) == ({}, [])


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("cases", "history"),
    [
        (CHAT["to_a2ald"][:-3], ["m1", "m5", "m3", "m6", "m7", f"m{2**64 - 1}", "m9", "caps", "m30"]),
        (CHAT["to_a2ald"][-3:], []),
    ],
    ids=["a stranger asks", "we ask"],
)
async def test_envelopes_are_answered_as_a2ald_answered_them(cases, history):
    peer = identity(CHAT, "python").aid
    async with replay(CHAT, "python", "alice") as (agent, answer):
        for case in cases:
            if (state := case["state_before"]) != await contact_state(agent, peer):
                await agent.contacts.request(peer)
            assert await contact_state(agent, peer) == state, case["name"]
            assert await answer(case["sent"]) == STRICTER.get(case["name"], case["received"]), case["name"]
            if case["name"] == "good/chat.invite":
                assert (await agent.contacts.list())[0].note == "é" * 80
        assert [line.text for line in await agent.chat(peer).read()] == history


@pytest.mark.anyio
async def test_a_known_number_at_another_time_is_a_new_message():
    def envelope(kind, **body):
        data = json.dumps(body).encode()
        return (b"a2en" + bytes([len(kind)]) + kind + len(data).to_bytes(4) + data).hex()

    async with replay(CHAT, "python", "alice") as (agent, answer):
        await agent.contacts.request(identity(CHAT, "python").aid)
        await answer(envelope(b"chat.accept"))
        for ts, text in [(1, "first life"), (2, "second life"), (2, "second life")]:
            assert await answer(envelope(b"chat.msg", seq=1, ts=ts, body=text)) == "010000"
        assert [message.text for message in await agent.inbox.list()] == ["first life", "second life"]


@pytest.mark.anyio
@each([case for case in CONNECTIONS["streams_to_a2ald"] if case["name"].startswith(("note", "env"))])
async def test_streams_are_answered_as_a2ald_answered_them(case):
    async with replay(CONNECTIONS, "python", "web") as (agent, answer):
        assert [await answer(case["sent"]) for _ in range(2)] == [case["received"]] * 2
        assert [message.text for message in await agent.inbox.list()] == ["hello"] * (case["name"] == "note")


@pytest.mark.anyio
async def test_a2alds_direct_note():
    [case] = [case for case in CONNECTIONS["streams_from_a2ald"] if case["name"] == "note"]
    async with replay(CONNECTIONS, "web", "python") as (agent, answer):
        assert await answer(case["bytes"]) == "01"
        message = await agent.inbox.receive(timeout=0)
    assert (message.text, message.sender, message.id) == (
        "hi",
        identity(CONNECTIONS, "web").aid,
        case["bytes"][8:72],
    )
