"""The limits on rooms and objects."""

import json
import tracemalloc
from collections import Counter
from contextlib import nullcontext
from itertools import pairwise, product

import anyio
import pytest
from attrs import evolve

import a2al
from a2al._runtime.objects import server
from a2al._runtime.rooms import replica as replicas
from a2al._runtime.rooms import rooms_sql
from a2al._runtime.rooms.stream import SyncStream
from a2al._runtime.service import http_transport
from a2al.core import Malformed, cbor
from a2al.core.machine import Instant
from a2al.core.messages import letters
from a2al.core.objects import transfer, wire
from a2al.core.objects.refs import Attachment, ObjectSource
from a2al.core.rooms import frames, history, membership, sessions
from a2al.core.rooms.entries import AuthorKey, EntryHeader, SignedEntry, read_pairs, write_pairs
from a2al.core.rooms.frames import FrameType
from a2al.core.rooms.replica import Authors
from a2al.core.rooms.sessions import LiveSession, LoadEntries, PeerSyncState
from a2al.core.rooms.values import INVITATION_NOTE, RoomLink
from tests.core.test_room_rules import ANN, BASE, BOSS, CAT, TIP, copy
from tests.objects.test_objects import hand
from tests.support.agents import nodes, pair
from tests.support.history import Copy, signer, write
from tests.support.limits import lower
from tests.support.rooms import agents_on, said, team

pytestmark = pytest.mark.usefixtures("files_are_fetched")

ENTRY = "Entry: body; kind; parents; mentions"
FRAME = "Frame; ids in a Have or Want"
ITEMS = "CBOR from a peer; a file's description"
SERVED = "Objects being served by an agent"


def ids(count, start=1):
    return [number.to_bytes(32) for number in range(start, start + count)]


def aids(count):
    return [a2al.AID(b"\xa0" + number.to_bytes(20)) for number in range(count)]


def header(id, parents):
    return EntryHeader(0, id, tuple(parents), 0, bytes(ANN.aid), "", b"")


@pytest.mark.limit(ENTRY)
@pytest.mark.parametrize(
    ("entry", "limit"),
    [
        (lambda size: write(ANN, "msg", TIP, body=bytes(size)), 2048),
        (lambda size: write(ANN, "é" + "k" * (size - 2), TIP), 256),
        (lambda size: write(ANN, "msg", ids(size)), 1024),
        (lambda size: write(ANN, "msg", TIP, to=tuple(map(bytes, aids(size)))), 1024),
    ],
    ids=["body", "kind", "parents", "mentions"],
)
def test_a_peers_entry_may_reach_each_limit_and_no_more(entry, limit):
    assert SignedEntry.decode(entry(limit).encode()) == entry(limit)
    with pytest.raises(Malformed, match=r"too (long|many)"):
        SignedEntry.decode(entry(limit + 1).encode())


@pytest.mark.limit(ENTRY)
async def test_an_entry_beyond_a_limit_is_not_written_and_a_peers_is_dropped(network):
    async with network.node() as node:
        room = await (alice := await node.agent("alice")).rooms.create()
        last = await room.append(kind="k" * 256, to=aids(1024))
        with pytest.raises(a2al.TooLarge):
            await room.append(kind="k" * 257)
        with pytest.raises(ValueError, match="up to 1024"):
            await room.append(to=aids(1025))
        author, parents = alice.identity._signer, [bytes.fromhex(last.id)]
        wires = [write(author, "msg", parents, body=body).encode() for body in (bytes(2049), b"fine")]
        await (await room._replica()).take(wires)
        assert await said(room) == ["fine"]


@pytest.mark.limit("Title")
def test_a_peers_long_title_is_cut():
    genesis = write(BOSS, "meta", [], body="é".encode() * 101)
    assert Copy(genesis.id, BOSS.aid).take([genesis]).history.title == "é" * 100


@pytest.mark.limit("Room")
@pytest.mark.parametrize(("name", "shipped", "to"), [("ENTRIES_MAX", 10**6, 7), ("BYTES_MAX", 2**30, 8000)])
async def test_a_full_room_takes_nothing_from_its_agent_or_a_peer(network, monkeypatch, name, shipped, to):
    lower(monkeypatch, history, name, shipped, to)
    async with pair(network) as agents:
        both = await team(agents)
        network.loss = 1  # so that neither hears of the other until it is full
        for room, letter in zip(both, "ab", strict=True):
            with pytest.raises(a2al.TooLarge, match="is full") as error:
                for _ in range(8):
                    await room.append(letter * 2000)
            assert error.value.limit == to < error.value.size
        before = [await said(room) for room in both]
        network.loss = 0
        await anyio.sleep(30)
        assert all(before) and [await said(room) for room in both] == before


@pytest.mark.limit("Room")
@pytest.mark.parametrize(("name", "shipped", "to"), [("ENTRIES_MAX", 10**6, 20), ("BYTES_MAX", 2**30, 8000)])
@pytest.mark.slow
async def test_a_removal_reaches_replicas_that_are_each_full_of_other_entries(
    network, monkeypatch, caplog, name, shipped, to
):
    lower(monkeypatch, history, name, shipped, to)
    lower(monkeypatch, sessions, "BATCH_ENTRIES", 2048, to=2)
    async with nodes(network, 3) as three:
        everyone = await team(agents := await agents_on(three))
        network.loss = 1
        for room in everyone:
            with pytest.raises(a2al.TooLarge, match="is full"):
                for _ in range(40):
                    await room.append("x")
        await everyone[0].remove(agents[2].aid)
        network.loss = 0
        await anyio.sleep(150)
        assert [set(await room.members()) for room in everyone] == [{agents[0].aid, agents[1].aid}] * 3
        with pytest.raises(a2al.TooLarge, match="is full"):
            await everyone[1].sync()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.limit("Room")
async def test_a_full_room_takes_only_removals_that_are_signed_and_allowed(network, monkeypatch):
    lower(monkeypatch, membership, "CREATORS_CHANGES_MAX", 10_000, to=3)
    async with network.node() as node:
        room = await (alice := await node.agent("alice")).rooms.create()
        await room.invite(ANN.aid)
        replica, boss = await room._replica(), alice.identity._signer
        await replica.learn([AuthorKey.proven(ANN.key.public, b"")])
        lower(monkeypatch, history, "ENTRIES_MAX", 10**6, to=len(replica.history.graph))
        bad = [write(ANN, "revoke", [], about=CAT), write(boss, "revoke", [], about=CAT, signed_by=ANN)]
        good = [write(boss, "revoke", [], about=ANN, ts=ts) for ts in range(5)]
        for entries in ([*bad, *good[:2]], good[2:]):
            with pytest.raises(a2al.TooLarge):
                await replica.take([entry.encode() for entry in entries])
        assert [entry for entry in [*bad, *good] if entry.id in replica.history.graph] == good[:3]


@pytest.mark.limit("Room")
def test_a_header_takes_under_600_bytes_for_each_entry():
    replica, count = copy(), 5000
    tracemalloc.start()
    try:
        parents = [TIP[0].id, *ids(count - 1)]  # each id is a separate object, as when it is decoded
        replica.history.add([header(id, [parent]) for id, parent in zip(ids(count), parents, strict=True)])
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(replica.history.graph.placed) > count
    assert used / count < 600


@pytest.mark.limit("Changes of membership")
@pytest.mark.parametrize(
    ("author", "name", "shipped", "allowed"),
    [(BOSS, "CREATORS_CHANGES_MAX", 10_000, 8 - len(BASE[1:])), (ANN, "ADMINS_CHANGES_MAX", 2000, 8)],
    ids=["creator", "admin"],
)
def test_changes_beyond_an_allowance_count_for_nothing(monkeypatch, author, name, shipped, allowed):
    lower(monkeypatch, membership, name, shipped, to=8)
    invites = [write(author, "invite", TIP, about=signer(str(number))) for number in range(10)]
    assert sum(map(copy([*BASE, *invites]).shows, invites)) == allowed


@pytest.mark.limit("Changes of membership")
def test_departures_beyond_the_allowance_count_for_nothing():
    departures = [write(CAT, "revoke", TIP, about=CAT, ts=ts) for ts in range(33)]
    assert sum(map(copy([*BASE, *departures]).shows, departures)) == 32


@pytest.mark.limit("Changes of membership")
async def test_a_change_beyond_our_own_allowance_raises(network, monkeypatch):
    lower(monkeypatch, membership, "CREATORS_CHANGES_MAX", 10_000, to=1)
    async with network.node() as node:
        room = await (await node.agent("alice")).rooms.create()
        await room.invite((bob := await node.agent("bob")).aid)
        with pytest.raises(a2al.TooLarge, match="which is the limit"):
            await room.grant_admin(bob.aid)


@pytest.mark.limit("Entries that wait for parents; parents missing")
@pytest.mark.parametrize("excess", ["entries", "parents"])
def test_too_much_waiting_is_a_gap_at_once(monkeypatch, excess):
    lower(monkeypatch, history, "WAITING_MAX", 200_000, to=20)
    lost = ids(10_001, start=100)
    if excess == "entries":
        *most, last = [header(id, lost[:1]) for id in ids(21)]
    else:
        *most, last = [header(id, lost[1000 * n :][:1000]) for n, id in enumerate(ids(11))]
    replica = copy().history
    assert replica.add(most) == []
    assert [state for _, state in replica.add([last])] == [history.EntryState.ORPHANED] * (len(most) + 1)
    assert (replica.graph.waiting, replica.graph.missing) == ({}, {})


@pytest.mark.limit("Entries that wait for parents; parents missing")
def test_a_further_gap_has_only_its_own_entries_judged(monkeypatch):
    replica, judged, judge = copy().history, [], history._Verdicts._judge
    first, second = (header(id, ids(10_001, start=n * 20_000)) for n, id in enumerate(ids(2), start=1))
    replica.add([first])
    monkeypatch.setattr(history._Verdicts, "_judge", lambda *given: judged.append(given[1]) or judge(*given))
    assert (replica.add([second]), judged) == ([(second, history.EntryState.ORPHANED)], [second])


@pytest.mark.limit("Room")
async def test_missing_parents_count_as_entries(network, monkeypatch):
    lower(monkeypatch, history, "ENTRIES_MAX", 10**6, to=100)
    async with network.node() as node:
        replica = await (await (await node.agent("alice")).rooms.create())._replica()
        await replica.take([write(ANN, "msg", ids(60)).encode()])
        replica.abandon_missing()
        await replica.take([write(ANN, "msg", ids(90)).encode()])
        with pytest.raises(a2al.TooLarge, match="is full"):
            await replica.take([write(ANN, "msg", ids(100)).encode()])


@pytest.mark.limit("Judging a whole room again")
@pytest.mark.parametrize("cause", ["a gap is filled", "a change is verified"])
async def test_entries_that_have_the_room_judged_again_take_turns(network, monkeypatch, cause):
    lower(monkeypatch, replicas, "REJUDGED_PER_S", 20_000, to=1)
    async with network.node() as node:
        replica = await (await (alice := await node.agent("alice")).rooms.create())._replica()
        late = [write(alice.identity._signer, "invite", [], about=ANN, ts=ts) for ts in range(2)]
        forged = [evolve(entry, signature=bytes(64)) for entry in late]
        early = [write(ANN, "msg", late)] if cause == "a gap is filled" else forged
        await replica.take([entry.encode() for entry in early])
        replica.abandon_missing()
        size, start, times = len(replica.history.graph), anyio.current_time(), []
        for entry in (late[0], write(ANN, "msg", []), late[1]):
            await replica.take([entry.encode()])
            times.append(round(anyio.current_time() - start))
        assert times == [0, 0, size]


@pytest.mark.limit("Keys")
def test_keys_are_limited_for_an_author_for_strangers_and_in_a_frame():
    authors, own = Authors(), [AuthorKey(bytes(ANN.aid), public, b"proof") for public in ids(257)]
    assert [authors.add(key, is_listed=True) for key in own] == [True] * 256 + [False]
    strangers = [AuthorKey.proven(public, b"") for public in ids(4096, start=1000)]
    assert sum(authors.add(key, is_listed=False) for key in strangers) == 4096 - 256
    assert authors.add(strangers[-1], is_listed=True)
    assert len(read_pairs(write_pairs(strangers[:1025]))) == 1024


@pytest.mark.limit(FRAME)
def test_a_large_frame_is_refused_and_surplus_ids_are_left_out():
    assert frames.read_header(b"\1" + (2**22).to_bytes(4)) == (1, 2**22)
    with pytest.raises(Malformed, match="too large"):
        frames.read_header(b"\1" + (2**22 + 1).to_bytes(4))
    many = tuple(ids(1025))
    have = frames.Have.read(payload := cbor.encode({1: many, 64: {1: 1, 2: many}}))
    assert have.heads == have.landmarks == frames.read_want(payload) == many[:1024]
    for frame in (frames.Have(many, 0).encode(), frames.write_want(many)):
        assert len(cbor.Fields.decode(frame[frames.HEADER_BYTES :]).items(1, bytes)) == 1024


@pytest.mark.limit(ITEMS)
@pytest.mark.parametrize(
    "item", [b"\x80", b"\xa0", b"\0", b"\x58\x1f" + bytes(31)], ids=lambda item: item[:1].hex()
)
def test_cbor_of_too_many_items_is_refused_before_they_are_made(item):
    def array(count):
        return b"\x9a" + count.to_bytes(4) + item * count

    assert len(cbor.decode(array(8191))) == 8191
    floods = array(8192), array(2**22 // len(item))
    tracemalloc.start()
    try:
        for flood in floods:
            with pytest.raises(Malformed, match="too many items"):
                cbor.decode(flood)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.limit(ITEMS)
def test_keys_that_share_a_hash_and_a_long_description_are_refused():
    with pytest.raises(Malformed, match="a key is an array"):
        cbor.decode(cbor.encode({1: dict.fromkeys(product((-1, -2), repeat=8))}))
    text = json.dumps({"ref": "00" * 32})
    assert Attachment.decode(text.ljust(4096)) and not Attachment.decode(text.ljust(4097))


@pytest.mark.limit(ITEMS)
def test_the_fullest_honest_cbor_is_taken():
    least = write(ANN, "", []).encode()
    letter = letters.Letter("", letters.LetterKind.CHAT, 1, 1, b"x", 1, "00" * 16, 1, "{}", bytes(8), "{}")
    batch = letters.Batch(
        (letter,) * 256, (letters.LetterReceipt("00" * 16, letters.LetterVerdict.TAKEN),) * 256
    )
    for value in ({2: [least] * (2**22 // len(least))}, {1: ids(2**22 // 34)}, batch.fields()):
        assert cbor.decode(cbor.encode(value)) == value


async def on_new_stream(caller, peer, use):
    with await caller._services.messaging._delivery_network.pool.ask(
        caller.aid, peer.aid, lambda stream: None
    ) as channel:
        await use(channel)


@pytest.mark.limit("Sync streams from one member of a room")
async def test_only_so_many_of_a_members_streams_are_read_and_the_rest_wait(network):
    async def hoard(channel):
        channel.write(frames.MAGIC + bytes.fromhex(room.id) + b"\1" + (2**22).to_bytes(4) + bytes(300_000))
        await anyio.sleep(5)
        were_read.append(not channel.raw.unsent)
        await anyio.sleep(1)

    async with pair(network) as (alice, bob):
        room, were_read = await alice.rooms.create(), []
        await room.invite(bob.aid)
        async with anyio.create_task_group() as group:
            for _ in range(7):
                group.start_soon(on_new_stream, bob, alice, hoard)
        assert sum(were_read) == 4
        theirs = await bob.rooms.join(room.link)
        with anyio.fail_after(5):
            async with anyio.create_task_group() as group:
                for _ in range(20):
                    group.start_soon(theirs.sync)


@pytest.mark.limit("Bursts that a peer has not confirmed")
def test_a_peer_that_never_says_stored_is_owed_only_so_many_marks():
    def caught_ups_after(type, fields):
        exchange.handle_frame(type, cbor.encode(fields))
        count = 0
        while steps := exchange.drain(Instant(0, 0)):
            [step] = steps
            if isinstance(step, LoadEntries):
                exchange.handle_loaded([b"entry"] * len(step.ids))
            else:
                count += step.data.endswith(frames.write_count(FrameType.CAUGHT_UP, len(BASE)))
        return count

    exchange = LiveSession(copy().history, Authors(), bytes(ANN.aid), PeerSyncState(), frames.Have((), 0, ()))
    assert sum(caught_ups_after(FrameType.WANT, {1: [TIP[0].id]}) for _ in range(1100)) == 1024
    assert [caught_ups_after(FrameType.STORED, {1: 0}) for _ in range(2)] == [1, 0]


@pytest.mark.limit("A sync stream with nothing on it")
async def test_an_idle_stream_ends_and_the_members_then_poll(network, monkeypatch):
    async def timed(self, *arguments):
        start = anyio.current_time()
        await run(self, *arguments)
        spans.extend([(start, anyio.current_time())] * self.dialled)

    spans, run = [], SyncStream.run
    monkeypatch.setattr(SyncStream, "run", timed)
    async with pair(network) as agents:
        await team(agents)
        await anyio.sleep(800)
        quiet = spans[-4:]
    assert [round(end - start) for start, end in quiet] == [20] * 4
    assert 90 < max(start - end for (_, end), (start, _) in pairwise(quiet)) < 120.1


@pytest.mark.limit("Invitations remembered; hints in one")
async def test_only_the_last_invitations_and_their_first_hints_are_kept(network, monkeypatch):
    def hints(change):
        return [rooms_sql.add(change.db, change.agent, link).hints for link in links]

    lower(monkeypatch, rooms_sql, "INVITATIONS_MAX", 1024, to=2)
    async with network.node() as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        for link in (links := [RoomLink(alice.aid, id) for id in ids(3)]):
            body = json.dumps({"link": str(link), "member_hints": list(map(str, aids(20)))})
            await (await alice.notes.send(bob.aid, body, type=INVITATION_NOTE)).wait()
        kept = tuple(map(bytes, [alice.aid, *aids(15)]))
        assert await bob._services.messaging.agent_store.run(hints) == [(), kept, kept]


@pytest.mark.limit("Holders asked for one object")
def test_only_so_many_holders_get_a_turn():
    machine = transfer.Transfer(map(ObjectSource, aids(65)))
    attempts = [attempt for _ in range(65) for attempt in machine.drain(Instant(0, 0))]
    assert [(one.source.peer, one.timeout_s) for one in attempts] == [(aid, 2) for aid in aids(64)]
    assert transfer.BYTES_PER_S_MIN == 16_000


@pytest.mark.limit("Holders asked for one object")
@pytest.mark.parametrize(("manner", "patience_s"), [("mute", 120), ("a slow head", 120), ("no body", 5)])
async def test_the_last_holder_is_given_up_in_the_end(network, monkeypatch, manner, patience_s):
    async def misbehave(self, channel, request, reader):
        head, _ = wire.write_head(request, reader.size, 0)
        for piece in {"mute": [b""], "a slow head": [b"H", b"T", b"T"], "no body": [head]}[manner]:
            channel.write(piece)
            await anyio.sleep(50)
        await anyio.sleep_forever()

    monkeypatch.setattr(server.ObjectServer, "_send", misbehave)
    async with pair(network) as (alice, bob):
        ref, start = await hand(alice, bob, b"x"), anyio.current_time()
        with anyio.fail_after(200), pytest.raises(a2al.ObjectUnavailable, match="cut off"):
            await bob.objects.get(ref)
        assert round(anyio.current_time() - start) == patience_s


@pytest.mark.limit(SERVED)
async def test_only_so_many_objects_are_served_at_once_and_the_rest_wait(network, monkeypatch):
    async def dawdle(self, channel, *arguments):
        begun[channel.peer] += 1
        await anyio.sleep(10)
        await send(self, channel, *arguments)

    begun, send = Counter(), server.ObjectServer._send
    monkeypatch.setattr(server.ObjectServer, "_send", dawdle)
    lower(monkeypatch, server, "AT_ONCE_MAX", 32, to=6)
    async with network.node() as node:
        alice, bob, carol = [await node.agent(name) for name in ("alice", "bob", "carol")]
        async with anyio.create_task_group() as group:
            for peer in (bob, carol):
                for number in range(5):
                    group.start_soon(peer.objects.get, await hand(alice, peer, bytes([number])))
                await anyio.sleep(1)
            assert begun == {bob.aid: 4, carol.aid: 2}
        assert begun.total() == 10


@pytest.mark.limit(SERVED)
@pytest.mark.parametrize("pause_s", [59, 62])
async def test_a_fetcher_that_stops_reading_for_a_minute_is_cut(network, pause_s):
    async def stall(channel):
        channel.write(wire.write_request(ref.id, "", 0))
        channel.finish()
        await anyio.sleep(pause_s)
        with pytest.raises(a2al.ConnectionLost) if pause_s > 60 else nullcontext():
            while await channel.receive():
                pass

    async with pair(network) as (alice, bob):
        ref = await hand(alice, bob, bytes(2**20 + 1))
        await on_new_stream(bob, alice, stall)


@pytest.mark.limit("Head of an object's request or response")
@pytest.mark.parametrize("ending", [b"\r\n\r\n", b""], ids=["whole", "unfinished"])
def test_a_long_head_is_refused_whether_or_not_its_end_has_come(ending):
    def head(start, size):
        return (start + b"\r\nHost: cas\r\nX: ").ljust(size - len(ending), b"x") + ending

    request, response, body = b"GET / HTTP/1.1", b"HTTP/1.1 200 OK", b"body" * bool(ending)
    assert bool(wire.read_request(head(request, 8192) + body, False)) == bool(ending)
    assert b"".join(wire.ObjectResponse(0, 4, 4).feed(head(response, 8192) + body)) == body
    with pytest.raises(Malformed):
        wire.read_request(head(request, 8193), False)
    with pytest.raises(wire.ObjectRefused):
        wire.ObjectResponse(0, 4, 4).feed(head(response, 8193))


def setting(*values):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": dict(scope["headers"]).get(b"cookie", b"")})

    headers = [(b"set-cookie", value) for value in values]
    return app


@pytest.mark.limit("Cookies")
async def test_a_cookie_that_would_break_the_client_or_go_to_other_peers_is_dropped(network):
    attributes = (
        b"Max-Age",
        b"Max-Age=" + b"9" * 400,
        b"Expires=Fri, 01 Jxx 2100 00:00:00 GMT",
        b"Domain=.local",
    )
    bad = "a=é".encode(), b"a=\xff", b"a=".ljust(4097, b"x"), *(b"a=b; " + one for one in attributes)
    async with (
        pair(network, setting(*bad, b"good=1; Max-Age=60")) as (alice, bob),
        alice.http_client(base_url=f"a2al://{bob.aid}") as client,
    ):
        assert [(await client.get("/")).text for _ in range(2)] == ["", "good=1"]


@pytest.mark.limit("Cookies")
@pytest.mark.parametrize(("in_all", "kept"), [(3000, 50), (10, 10)])
async def test_only_the_last_cookies_are_kept(network, monkeypatch, in_all, kept):
    lower(monkeypatch, http_transport, "COOKIES_MAX", 3000, to=in_all)
    names = [f"c{number:02}" for number in range(60)]
    async with (
        pair(network, setting(*(f"{name}=1".encode() for name in names))) as (alice, bob),
        alice.http_client() as client,
    ):
        await client.get(f"a2al://{bob.aid}/")
        assert list(client.cookies) == names[-kept:]


async def test_attaching_a_file_again_replaces_its_copy_only_if_that_is_spoilt(network):
    async with pair(network) as (alice, bob):
        ref = await hand(alice, bob, data := b"right")
        (path := await alice.objects.get(ref)).write_bytes(b"wrong")
        await hand(alice, bob, data)
        before = path.stat()
        await hand(alice, bob, data)
        assert (path.stat().st_ino, list(path.parent.iterdir())) == (before.st_ino, [path])
        assert (await bob.objects.get(ref)).read_bytes() == data
