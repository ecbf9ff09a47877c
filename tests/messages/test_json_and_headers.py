"""`json=` and `headers=`: what is sent arrives whole by every path, or its sender is told."""

import math

import anyio
import pytest

import a2al
from a2al import blocking
from a2al.core.messages import headers as message_headers
from a2al.core.messages import mailbox
from a2al.core.messages.letters import NOTE_BYTES_MAX
from tests.support import released
from tests.support.agents import local_node, nodes, pair
from tests.support.messages import befriend, collect, sleeper
from tests.support.sharing import shared_stage

MOST_HEADERS = {"a": "x" * 1392}  # 1,400 bytes as JSON


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


async def test_json_and_headers_go_with_notes_answers_chat_and_entries(network):
    async def answer():
        question = await bob.inbox.receive()
        await question.reply(json=[question.json(), question.headers], headers={"b": "2"}, done=True)

    values = [None, "", 0, {"é": [1.5, True]}, nested(200)]
    async with pair(network) as (alice, bob):
        for value in values:
            await alice.notes.send(bob.aid, json=value)
        notes = await collect(bob, len(values))
        assert [(note.json(), note.headers) for note in notes] == [(value, {}) for value in values]
        assert (notes[0].text, notes[3].text) == ("null", '{"é":[1.5,true]}')

        async with anyio.create_task_group() as group:
            group.start_soon(answer)
            reply = await alice.notes.ask(bob.aid, json=None, headers={"a": "ü"})
        assert (reply.json(), reply.headers) == ([None, {"a": "ü"}], {"b": "2"})

        await befriend(alice, bob)
        await alice.chat(bob.aid).send("7")
        await answer()
        [line] = await collect(alice, 1)
        assert (line.channel, line.json(), line.headers) == ("chat", [7, {}], {"b": "2"})

        room = await alice.rooms.create("Ours")
        await room.append(json={"step": 1})
        assert [entry.json() for entry in await room.read(kind="msg")] == [{"step": 1}]


async def test_what_json_cannot_hold_is_refused_and_a_peers_bad_json_is_a_value_error(network):
    loop = []
    loop.append(loop)
    async with network.node() as node:
        me = await node.agent("me")
        room = await me.rooms.create("Ours")
        for call in (lambda *body, **options: me.notes.send(me.aid, *body, **options), room.append):
            with pytest.raises(ValueError, match="not both"):
                await call("text", json=None)
            for value in (loop, nested(201), math.nan):
                with pytest.raises(ValueError, match="`json`"):
                    await call(json=value)
        for body in (b"", b"\xff", b"[" * 60_000):
            await me.notes.send(me.aid, body)
            with pytest.raises(ValueError):
                (await me.inbox.receive()).json()


@pytest.mark.slow
@pytest.mark.limit("A message's headers")
async def test_the_largest_note_keeps_its_headers_with_holders_and_in_an_inbox_copy(network):
    body = bytes(NOTE_BYTES_MAX - 1400)
    identity = a2al.Identity.generate()
    async with nodes(network, 3), network.node() as home:
        alice = await home.agent("alice", identity=a2al.MasterKey.generate(kind="ethereum").delegate())
        async with network.node() as away:
            await away.agent("bob", identity=identity)
        with pytest.raises(a2al.TooLarge, match="with its `headers`"):
            await alice.notes.send(identity.aid, body + b"x", headers=MOST_HEADERS)
        with pytest.raises(a2al.TooLarge, match="1401 bytes"):
            await alice.notes.send(identity.aid, headers={"a": "x" * 1393})
        with pytest.raises(ValueError, match="up to 30"):
            await alice.notes.send(identity.aid, headers={str(number): "" for number in range(31)})
        file = await alice.objects.put(bytes(2**20 + 1), name="n" * 255)
        sent = await alice.notes.send(identity.aid, body, headers=MOST_HEADERS, file=file)
        await sent.wait(until="stored", timeout=30)
        network.kill(home)
        for _ in ("from the mailbox", "from the copy"):
            async with network.node() as away:
                message = await (await away.agent("bob", identity=identity)).inbox.receive(timeout=60)
                assert (message.body, message.headers) == (body, MOST_HEADERS)


@pytest.mark.slow
async def test_a_note_does_not_shed_its_headers_to_fit_the_dht(network, tmp_path, monkeypatch):
    monkeypatch.setattr(mailbox, "PAIR_BYTES_MAX", 0)  # so that no mailbox takes it
    async with network.node(), network.node() as home:
        alice = await home.agent("alice")
        delivery = await alice.notes.send(await sleeper(network, tmp_path), "small", headers=MOST_HEADERS)
        with pytest.raises(TimeoutError, match="is queued"):
            await delivery.wait(until="stored", timeout=20)


def test_a_trace_has_space_beside_the_most_headers_and_is_hidden():
    trace = {"traceparent": "0" * 55, "tracestate": "a=" + "b" * 510}
    most = message_headers.encode_users(MOST_HEADERS)
    assert message_headers.decode(message_headers.with_trace(most, trace)) == MOST_HEADERS | trace
    escaped = message_headers.with_trace(most, trace | {"tracestate": "a=" + '"' * 510})
    assert list(message_headers.decode(escaped)) == ["a", "traceparent"]
    assert message_headers.users(escaped) == MOST_HEADERS


async def test_json_is_the_same_from_another_process_of_a_shared_node(network, tmp_path):
    async with shared_stage(tmp_path, network=network) as stage:
        me = stage.mes[1]
        for value in (None, nested(50)):
            await me.notes.send(me.aid, json=value, headers={"a": "1"})
            [message] = await collect(me, 1)
            await message.reply(json=value)
            assert (message.headers, (await collect(me, 1))[0].json()) == ({"a": "1"}, value)
            assert (await (await me.rooms.create("Ours")).append(json=value)).json() == value
        with pytest.raises(TypeError, match="`json`"):
            await me.notes.send(me.aid, json={1, 2})


def test_the_blocking_api_has_both():
    with blocking.Node(listen="127.0.0.1:0") as node:
        me = node.agent("me")
        me.notes.send(me.aid, json=None, headers={"a": "1"})
        message = me.inbox.receive(timeout=30)
        assert (message.json(), message.headers) == (None, {"a": "1"})


@pytest.mark.anyio
@pytest.mark.git
@pytest.mark.slow
async def test_a_released_node_takes_json_and_is_sent_no_message_with_headers(tmp_path):
    if not released.unpack(tmp_path / "source"):
        pytest.skip(f"this checkout's history does not have {released.COMMIT}")
    async with (
        released.released_node(tmp_path / "source", tmp_path / "old") as old,
        local_node(bootstrap=old.address) as node,
    ):
        new = await node.agent("new")
        with pytest.raises(a2al.DeliveryFailed, match=r"has headers.*0\.1\.0"):
            await (await new.notes.send(old.aid, "first", headers={"a": "1"})).wait(timeout=30)
        await new.notes.send(old.aid, json=[2])
        assert await old.do("receive", 1) == ["[2]"]
