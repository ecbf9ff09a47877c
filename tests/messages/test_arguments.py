"""Each call about messages refuses a wrong argument by its name, and changes nothing."""

import math

import pytest

import a2al
from tests.support.messages import all_reach, befriend, past_events

BROKEN = "\ud800"
BAD_PEER = {"peer": ["nobody", 5, None]}
BAD_SECONDS = ["1", True, math.nan]
BAD_COUNTS = ["1", -1, 1.5, True, 2**63]
BAD_NAMES = [5, "x" * 65, "two\nlines", BROKEN]
BAD_NOTE = {
    "body": [{}, None, BROKEN],
    "json": [{1, 2}, b"bytes", math.nan, [math.inf], BROKEN, {(1, 2): 3}],
    "headers": ["a: b", [("a", "b")], {"a": 1}, {1: "a"}, {"Job": "a"}, {"a": "\n"}, {"traceparent": "a"}],
    "reply_to": [5, "zz"],
    "file": ["notes.txt", 5],
    "type": ["3", 256, True],
}


async def test_every_argument_is_checked_before_anything_is_done(network):
    async def state():
        inbox = [(one.id, one.state, one.attempts) for one in await alice.inbox.list()]
        history = await chat.read(), await chat.cursor()
        return inbox, history, await alice.outbox(), await alice.contacts.list(), await past_events(alice)

    async with network.node() as node:
        alice, bob, carol = [await node.agent(name) for name in ("alice", "bob", "carol")]
        await befriend(alice, bob)
        chat, contacts = alice.chat(bob.aid), alice.contacts
        sent = await alice.notes.send(bob.aid, "question")
        await all_reach([sent, await bob.notes.send(alice.aid, "a"), await bob.chat(alice.aid).send("b")])
        note, line = await alice.inbox.list()
        invite, to_bob = await carol.contacts.invite(), {"peer": bob.aid}
        bad_answer = {name: BAD_NOTE[name] for name in ("body", "json", "headers", "file")}
        bad_answer["done"] = ["no", 1, None]
        bad_consumer = {
            "handler": [None, "work", lambda: None],
            "concurrency": [*BAD_COUNTS, 0, 10_001, None],
            "timeout": [*BAD_SECONDS, 0, -1],
            "max_attempts": [*BAD_COUNTS, 0, None],
        }
        calls = [
            (alice.notes.send, to_bob, BAD_NOTE | BAD_PEER),
            (alice.notes.ask, to_bob | {"timeout": 0}, BAD_NOTE | BAD_PEER | {"timeout": BAD_SECONDS}),
            (alice.notes.send, to_bob, {"ttl": [*BAD_SECONDS, 0, -1, math.inf, 7 * 86400 + 1]}),
            (alice.notes.ask, to_bob | {"timeout": 0}, {"ttl": [*BAD_SECONDS, 0]}),
            (chat.send, {}, {"text": [b"x", None, BROKEN], "reply_to": [5, "zz"], "file": BAD_NOTE["file"]}),
            (chat.send, {"reply_to": line.id}, {"sentence": [0, "1", True]}),
            (chat.read, {}, {"after": [*BAD_COUNTS, None], "limit": BAD_COUNTS}),
            (chat.mark_read, {}, {"position": BAD_COUNTS}),
            (alice.inbox.receive, {}, {"reply_to": [sent, "zz"], "hold": ["no", 1], "timeout": BAD_SECONDS}),
            (alice.inbox.consume, {"handler": a2al.Message.done}, bad_consumer),
            (alice.inbox.list, {}, {"limit": BAD_COUNTS}),
            (note.defer, {}, {"delay": [*BAD_SECONDS, -1, math.inf]}),
            (note.reply, {"done": True}, bad_answer),
            (line.reply, {"done": True}, bad_answer | {"body": [5, BROKEN, b"\xff"]}),
            (sent.wait_file, {}, {"timeout": BAD_SECONDS}),
            (sent.wait, {}, {"until": ["failed", 5, None], "timeout": BAD_SECONDS}),
            (alice.delivery, {}, {"id": [sent, "zz"]}),
            (alice.events, {}, {"after": BAD_COUNTS}),
            (alice.chat, {}, BAD_PEER),
            (contacts.request, {"peer": carol.aid}, BAD_PEER | {"note": [None, b"x", BROKEN]}),
            *((getattr(contacts, verb), {}, BAD_PEER) for verb in ("accept", "refuse", "remove")),
            *((getattr(contacts, verb), {}, BAD_PEER) for verb in ("block", "unblock")),
            (contacts.rename, to_bob | {"name": "Bob"}, BAD_PEER | {"name": [*BAD_NAMES, None]}),
            (contacts.invite, {}, {"name": BAD_NAMES, "lifetime": [*BAD_SECONDS, 0, None]}),
            (contacts.add, {"invite": invite}, {"invite": [None, b"x"], "name": BAD_NAMES}),
        ]
        before = await state()
        for call, good, bad in calls:
            for name, value in [(name, value) for name, values in bad.items() for value in values]:
                with pytest.raises((TypeError, ValueError)) as error:
                    await call(**good | {name: value})
                is_named = (
                    error.type is a2al.InvalidAID if name == "peer" else f"`{name}`" in str(error.value)
                )
                assert is_named, (call, name, error.value)
        assert await state() == before
        await all_reach([await line.reply(bytearray(b"any bytes that are text will do"))])
