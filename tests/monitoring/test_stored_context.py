"""The headers in which a message's context is sent and stored."""

import json
import sqlite3
from contextlib import closing

import anyio
import pytest
from opentelemetry import trace

from a2al._runtime.messages import messages_admin
from a2al._runtime.messages.transactions import LetterDraft
from a2al.core.messages import mailbox
from a2al.core.messages.letters import LetterKind
from tests.support import released
from tests.support.agents import local_node, pair
from tests.support.messages import all_reach, collect, sleeper
from tests.support.released import released_node


def long_context():
    """A context whose `tracestate` is as long as may be sent."""
    state = trace.TraceState([("a", "x" * 250), ("b", "x" * 250)])
    parent = trace.SpanContext(1, 1, True, trace.TraceFlags(1), state)
    return trace.use_span(trace.NonRecordingSpan(parent))


def is_traced(message):
    """Whether it came with `long_context`."""
    with message.trace():
        return trace.get_current_span().get_span_context().trace_id == 1


def count_stored(folder):
    with closing(sqlite3.connect(folder / "node.db")) as db:
        return db.execute("SELECT count(headers) FROM messages").fetchone()[0]


async def send_with_headers(sender, peer, headers, body=b""):
    return await sender.notes._outbox.send(peer, LetterDraft(LetterKind.NOTE, body, headers=headers), None)


@pytest.mark.slow
async def test_context_outlives_restarts_and_a_mailbox_and_is_erased_with_the_body(network, spans, tmp_path):
    async with network.node():  # the seed, which holds the mail
        bob = await sleeper(network, tmp_path / "bob")
        async with network.node(tmp_path / "alice") as node:
            alice = await node.agent("alice")
            network.partition(node)
            with long_context():
                sent = [await alice.notes.send(bob, text) for text in ("done", "polled")]
            assert await sent[0].status() == "queued"
        network.heal()
        async with network.node(tmp_path / "alice") as node:
            await all_reach(await (await node.agent("alice")).outbox(), "stored")
        async with network.node(tmp_path / "bob") as node:
            for _ in sent:
                await (await node.agent("bob")).inbox.receive(timeout=60)
        assert (count_stored(tmp_path / "alice"), count_stored(tmp_path / "bob")) == (2, 2)
        async with network.node(tmp_path / "bob") as node, network.node(tmp_path / "alice") as other:
            inbox = (await node.agent("bob")).inbox
            message = await inbox.receive()
            assert is_traced(message)
            await message.done()
            assert is_traced(*await messages_admin.unread_notes(inbox, finish=True))
            await all_reach(await (await other.agent("alice")).outbox())
            await node._services.store.run(lambda db: db.execute("DELETE FROM polled"))  # as after a week
        assert (count_stored(tmp_path / "alice"), count_stored(tmp_path / "bob")) == (0, 0)


@pytest.mark.slow
async def test_context_is_left_out_of_a_parcel_that_it_would_make_too_large(network, tmp_path):
    async with network.node():  # the seed, which holds the mail
        bob = await sleeper(network, tmp_path / "bob")
        headers = json.dumps({"tracestate": "x" * 2000}, separators=(",", ":"))
        async with network.node() as node:
            alice = await node.agent("alice")
            sent = [await send_with_headers(alice, bob, headers, bytes(size)) for size in (60_000, 65_536)]
            await all_reach(sent, "stored")
        async with network.node(tmp_path / "bob") as node:
            assert [one._headers for one in await collect(await node.agent("bob"), 2)] == [headers, None]


@pytest.mark.slow
async def test_context_is_left_out_of_a_dht_note_that_it_would_make_too_large(
    network, spans, tmp_path, monkeypatch
):
    monkeypatch.setattr(mailbox, "PAIR_BYTES_MAX", 0)  # so that no mailbox takes it
    async with network.node():  # the seed, which holds the mail
        bob = await sleeper(network, tmp_path / "bob")
        async with network.node() as node:
            with long_context():
                delivery = await (await node.agent("alice")).notes.send(bob, "small")
            await delivery.wait(until="stored", timeout=60)
        async with network.node(tmp_path / "bob") as node:
            [message] = await collect(await node.agent("bob"), 1)
            assert (message.text, is_traced(message)) == ("small", False)


@pytest.mark.limit("A message's headers")
async def test_a_note_is_taken_without_headers_that_break_a_rule(network):
    def compact(headers):
        return json.dumps(headers, separators=(",", ":"))

    good = [compact({"a": "x" * 2040}), compact({str(number): "" for number in range(32)})]
    bad = [compact({"a": "x" * 2041}), compact({str(number): "" for number in range(33)})]
    bad += [compact(one) for one in ({"A": ""}, {"a": "\n"}, {"a": "\ud800"}, {"a": 1}, ["a"])]
    bad += ["[" * 2000, '{"a":"' + "é" * 1500 + '"}']
    async with pair(network) as (alice, bob):
        for headers in good + bad:
            await send_with_headers(alice, bob.aid, headers)
        messages = await collect(bob, len(good + bad))
    assert [message._headers for message in messages] == good + [None] * len(bad)


@pytest.mark.anyio
@pytest.mark.git
@pytest.mark.slow
async def test_a_released_node_takes_a_full_batch_of_traced_notes(spans, tmp_path):
    if not released.unpack(tmp_path / "source"):
        pytest.skip(f"this checkout's history does not have {released.COMMIT}")
    async with (
        released_node(tmp_path / "source", tmp_path / "old") as old,
        local_node(bootstrap=old.address) as node,
    ):
        new = await node.agent("new")
        with long_context():
            async with anyio.create_task_group() as group:  # so that they share a commit
                for _ in range(256):
                    group.start_soon(new.notes.send, old.aid, "traced")
        await all_reach(await new.outbox())
        assert await old.do("receive", 1) == ["traced"]
        assert len(spans.named("send note")) == 256
