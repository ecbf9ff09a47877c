"""What entries that wait may cost: their sender, their holders and their recipient."""

from random import Random

import anyio
import pytest
from attrs import evolve

import a2al
from a2al._net.dht import DhtDriver
from a2al._runtime.messages import sending
from a2al._runtime.rooms import collecting
from a2al.core import Malformed
from a2al.core.dht.records import RecordType
from a2al.core.messages import intake
from a2al.core.messages.letters import NOTE_BYTES_MAX, LetterKind
from a2al.core.rooms import absence, letters, quotas
from a2al.core.rooms.entries import AuthorKey, EntryHeader, write_pairs
from a2al.core.rooms.letters import Coverage, EntriesLetter
from a2al.core.rooms.membership import MembershipState, Role
from a2al.core.rooms.scheduling import chain
from tests.core.test_room_rules import ANN, TIP
from tests.limits.test_rooms import aids, ids
from tests.support.agents import nodes
from tests.support.history import write
from tests.support.limits import lower
from tests.support.rooms import admit, agents_on, agreed, said, team
from tests.support.shifts import absent, found_room, send, warnings, workers

ROOM = bytes(range(32))


async def count(node, query):
    return await node._services.store.run(lambda db: db.execute(query).fetchone()[0])


async def letters_on(node):
    return await count(node, f"SELECT count(*) FROM messages WHERE kind = {int(LetterKind.ENTRIES)}")


@pytest.mark.limit("Letter of entries")
def test_the_largest_entry_fits_a_letter_and_a_larger_letter_is_refused():
    largest = evolve(
        write(ANN, "k" * 256, TIP, body=bytes(2048)).content,
        parents=tuple(ids(1024)),
        to=tuple(map(bytes, aids(1024))),
        reply_to=ROOM,
        ref=ROOM,
    ).sign(ANN.key)
    entries = [largest, *(write(ANN, "msg", TIP, body=bytes(size)) for size in range(0, 2048, 7)), largest]
    keys = [AuthorKey(bytes(ANN.aid), id, bytes(1000)) for id in ids(256)]
    coverage = Coverage(tuple(ids(64)), tuple(map(bytes, aids(128))))
    headed = [(EntryHeader.of(entry, 0, ROOM), entry.encode()) for entry in entries]
    packed = letters.pack(EntriesLetter(ROOM, forgets=True), headed, lambda author: keys)
    bodies = [one.letter.encode() for one in letters.with_coverage(packed, coverage)]
    assert max(map(len, bodies)) <= NOTE_BYTES_MAX
    read = [EntriesLetter.decode(body) for body in bodies]
    assert [wire for letter in read for wire in letter.wires] == [entry.encode() for entry in entries]
    assert read[-1].coverage == coverage
    for letter in (EntriesLetter(ROOM, (b"e",) * 513), EntriesLetter(ROOM, keys=write_pairs(keys[:17]))):
        with pytest.raises(Malformed):
            EntriesLetter.decode(letter.encode())
    for fields in ({1: ids(65)}, {2: list(map(bytes, aids(129)))}):
        with pytest.raises(Malformed):
            Coverage.decode(a2al.core.cbor.encode(fields))


@pytest.mark.slow
@pytest.mark.scaled
@pytest.mark.parametrize("size", [3, 6])
async def test_members_that_all_run_pay_nothing(network, monkeypatch, size, scale):
    searches = []
    searching = DhtDriver.searching
    async with nodes(network, size) as hosts:
        rooms = await team(await agents_on(hosts))
        for room in rooms:
            await room.append("so that its key is in the room")
        await anyio.sleep(5)
        before = [node._services.store.writes for node in hosts]
        with monkeypatch.context() as patch:
            patch.setattr(DhtDriver, "searching", lambda *given: searches.append(given) or searching(*given))
            for number in range(12):
                await rooms[number % size].append(str(number))
                await anyio.sleep(0.5)
        for node, writes in zip(hosts, before, strict=True):
            assert 12 <= node._services.store.writes - writes <= 12 + 3  # a node also saves its contacts
        assert [type for _, _, type, _ in searches if type == RecordType.ENDPOINT] == []
        assert len(searches) <= size  # each agent's own poll for mail
        await anyio.sleep(scale(10, 1000))
        await agreed(rooms)
        assert [await letters_on(node) for node in hosts] == [0] * size
        assert [await absent(room) for room in rooms] == [{}] * size


@pytest.mark.slow
async def test_in_a_large_room_the_relay_writes_for_a_member_that_no_author_dials(network, tmp_path):
    async with network.node():
        [ben] = await workers(network, tmp_path, "ben")
        async with network.node(nat="full-cone") as node:
            agents = {}
            for name in "abcde":
                agent = await node.agent(name)
                agents[bytes(agent.aid)] = agent
            order = []
            while order[-1:] != [bytes(ben.aid)]:
                room = await agent.rooms.create()
                everyone = MembershipState(dict.fromkeys([*agents, bytes(ben.aid)], Role.MEMBER), {})
                order = chain(bytes.fromhex(room.id), everyone)
            rooms = {aid: room if one is agent else await admit(room, one) for aid, one in agents.items()}
            await agreed(list(rooms.values()))
            await room.invite(ben.aid)
            await anyio.sleep(10)
            await rooms[order[-2]].append("from the end of the chain")
            await anyio.sleep(10)
            to_ben = (
                f"FROM room_letters JOIN rooms ON room = rooms.number WHERE member = x'{order[-1].hex()}'"
            )
            assert await count(node, f"SELECT agent {to_ben} ORDER BY room_letters.number DESC") == order[0]
            assert await count(node, f"SELECT count(*) {to_ben}") <= 3  # the others had the invitation
            network.kill(node)
        async with ben.visit(room.link) as room:
            assert await said(room) == ["from the end of the chain"]


@pytest.mark.slow
@pytest.mark.scaled
@pytest.mark.limit("Absent members written for")
async def test_entries_are_left_for_only_so_many_members(network, tmp_path, monkeypatch, caplog, scale):
    most = scale(2, 32)
    lower(monkeypatch, absence, "ABSENT_MAX", 32, most)
    async with network.node():
        ann, ben = await workers(network, tmp_path, "ann ben")
        async with ann.shift() as me:
            room = await me.rooms.create()
            for aid in [*aids(scale(4, 300)), ben.aid]:
                await room.invite(aid)
            await room.append("hello")
            await anyio.sleep(15)
            states = await absent(room)
        assert states[ben.aid] == "stored"  # which was invited last
        assert list(states.values()).count("too_many") == len(states) - most == scale(3, 269)
        assert ann.rows("SELECT count(DISTINCT member) FROM room_letters") == [(most,)]
        assert any(f"only {most} absent members" in line for line in warnings(caplog))


@pytest.mark.slow
async def test_invitees_that_cannot_be_found_do_not_hold_up_the_mail_of_one_that_can(
    network, tmp_path, monkeypatch
):
    lower(monkeypatch, sending, "HOLDER_ATTEMPTS_AT_ONCE_MAX", 16, 1)
    async with network.node():
        ann, ben = await workers(network, tmp_path, "ann ben")
        async with ann.shift() as me:
            room = await me.rooms.create()
            for aid in [*aids(20), ben.aid]:
                await room.invite(aid)
            await anyio.sleep(8)
            assert (await absent(room))[ben.aid] == "stored"


@pytest.mark.slow
@pytest.mark.scaled
@pytest.mark.limit("Entries that wait with holders")
async def test_a_room_that_outgrows_the_quotas_says_so_and_loses_nothing(
    network, tmp_path, monkeypatch, caplog, scale
):
    lower(monkeypatch, quotas, "ORDINARY_BYTES_MAX", 8 * 2**20, scale(300_000, 8 * 2**20))
    async with network.node():
        ann, ben = await workers(network, tmp_path, "ann ben")
        link = await found_room(ann, ben)
        texts = [f"{number:02048}" for number in range(scale(90, 2500))]
        async with ben.visit(link):
            pass
        async with ann.shift() as me:
            room = await me.rooms.get(link)
            for text in texts:
                await room.append(text)
            with pytest.raises(a2al.PeerUnreachable):
                await room.sync()
            assert await absent(room) == {ben.aid: "full"}
            await (await me.notes.send(ben.aid, bytes(65_536))).wait(until="stored", timeout=5)
        assert any("outgrown" in line and "`mailboxes`" in line for line in warnings(caplog))
        async with ben.visit(link) as room:
            first = await said(room)
            assert len(texts) / 2 < len(first) < len(texts)
        async with ann.visit(link) as room:
            assert await absent(room) == {ben.aid: "stored"}
        async with ben.visit(link) as room:
            assert await said(room) == texts


@pytest.mark.slow
@pytest.mark.parametrize("named_by", ["ann", "ben"])
async def test_a_named_mailbox_takes_what_the_ordinary_quotas_would_not(
    network, tmp_path, monkeypatch, named_by
):
    lower(monkeypatch, quotas, "ORDINARY_BYTES_MAX", 8 * 2**20, 10_000)
    async with network.node(tmp_path / "mailbox", mailbox_for=a2al.ANYONE) as mailbox:
        options = {"ann": {}, "ben": {}} | {named_by: {"mailboxes": [mailbox.address]}}
        [ann], [ben] = [await workers(network, tmp_path, name, **options[name]) for name in options]
        async with ann.shift() as me:
            room = await me.rooms.create()
            for _ in range(10):
                await room.append(bytes(2048))
            await room.invite(ben.aid)
        async with ben.visit(room.link) as room:
            assert len(await said(room)) == 10


@pytest.mark.slow
@pytest.mark.limit("Entries kept for a room that is not joined")
async def test_a_stranger_can_leave_only_so_much_for_so_long(network, monkeypatch):
    lower(monkeypatch, intake, "SENDER_BYTES_MAX", 64 * 2**20, 400_000)
    lower(monkeypatch, collecting, "UNKNOWN_SENDERS_MAX", 256, 2)
    async with nodes(network, 2) as (home, away):
        bob, eve = await home.agent("bob"), await away.agent("eve")
        wires = tuple(write(ANN, "msg", TIP, body=Random(n).randbytes(2000)).encode() for n in range(25))
        room = await bob.rooms.create()
        for _ in range(4):
            assert await send(eve, bob, EntriesLetter(bytes.fromhex(room.id), wires[:1])) == 1
        await anyio.sleep(1)
        assert ((await room.status()).entries, await count(home, "SELECT count(*) FROM kept_letters")) == (
            2,
            2,
        )
        assert [await send(eve, bob, EntriesLetter(ROOM, wires)) for _ in range(4)] == [1, 1, 1, 25]
        await (await eve.notes.send(bob.aid, bytes(65_536))).wait(timeout=5)
        assert [one.id for one in await bob.rooms.list()] == [room.id]
        with pytest.raises(a2al.A2ALError):
            await bob.rooms.join(f"a2al://{eve.aid}/groups/{ROOM.hex()}")
        assert [one.id for one in await bob.rooms.list()] == [room.id]
        age = "UPDATE kept_letters SET received_at = received_at - 31 * 24 * 3600 WHERE room = ?"
        await home._services.store.run(lambda db: db.execute(age, [ROOM]))
        await anyio.sleep(70)
        assert await count(home, "SELECT count(*) FROM kept_entries") == 2


@pytest.mark.slow
async def test_what_a_stranger_left_first_stays_out_of_the_replica_of_an_admins_invitee(network, tmp_path):
    async with network.node(), network.node() as node:
        ann, ben = await workers(network, tmp_path, "ann ben")
        cat, eve = await node.agent("cat"), await node.agent("eve")
        async with ann.shift() as me:
            room = await me.rooms.create()
            await room.invite(ben.aid)
            await room.grant_admin(ben.aid)
        await send(eve, cat, EntriesLetter(bytes.fromhex(room.id), (write(ANN, "msg", TIP).encode(),)))
        async with ben.visit(room.link) as theirs:
            await theirs.invite(cat.aid)
        assert (await (await cat.rooms.join(room.link)).status()).hidden == {}


@pytest.mark.slow
async def test_a_member_of_an_earlier_release_is_written_to_once_and_again_when_upgraded(
    network, tmp_path, monkeypatch, caplog
):
    async with network.node():
        ann, old = await workers(network, tmp_path, "ann old")
        with monkeypatch.context() as patch:
            for module in ("messages.store_and_forward", "rooms.forwarding"):
                patch.setattr(f"a2al._runtime.{module}.takes_all_letters", lambda payload: False)
            link = await found_room(ann, old)
            for number in range(2):
                async with ann.shift() as me:
                    room = await me.rooms.get(link)
                    await room.append(str(number))
                    await anyio.sleep(60)
                    assert await absent(room) == {old.aid: "unsupported"}
            assert ann.letters() <= 1
            assert any("not stored" in line for line in warnings(caplog))
        async with ann.shift():
            pass
        async with old.visit(link) as room:
            assert await said(room) == ["0", "1"]
