"""What the disk has changed is never served. It is repaired, or set aside by name, and the rest goes on."""

import shutil
import sqlite3
import stat
from contextlib import closing
from random import Random

import anyio
import pytest

import a2al
from a2al._db import checksums, damage, opening
from a2al._runtime import schema
from a2al._runtime.objects import store as blob_store
from a2al.coalition._storage import HOST
from a2al.coalition._wire import fingerprint
from tests.storage.test_data_folder import KEPT, connect, contents
from tests.support import flips
from tests.support.agents import elsewhere, until
from tests.support.coalition_fixtures import hosting, seated

SCRIBBLE = b"scribbled out"


def replace_bytes(path, old, new, count=1):
    """In place, as a failing disk would."""
    data = path.read_bytes()
    assert data.count(old) == count and len(old) == len(new)
    with path.open("r+b") as file:
        file.write(data.replace(old, new))


def edit(folder, script):
    with connect(folder / "node.db") as db:
        db.executescript(script)


async def replace_bytes_while_open(node, folder, old, new):
    """The node is made to read the file again, as it does whatever has left its cache."""
    store = node._services.store
    await store.run(lambda db: db.executescript("PRAGMA wal_checkpoint(TRUNCATE)"), on_loop=True)
    replace_bytes(folder / "node.db", old, new)
    await store.run(lambda db: db.execute("PRAGMA shrink_memory"), on_loop=True)


async def take_all(agent):
    texts = []
    with pytest.raises(TimeoutError):
        while True:
            message = await agent.inbox.receive(timeout=300)
            texts.append(message.text)
            await message.done()
    return texts


@pytest.mark.scaled
@pytest.mark.timeout(1800)
def test_no_flipped_bit_changes_a_result_silently_or_raises_what_is_not_public(scale, memory_path):
    outcomes = flips.run(memory_path, count := scale(15, 400))
    print(dict(outcomes))
    assert outcomes["repaired"] > count / 2


@pytest.mark.parametrize("size", [0, 20, 70_000])
def test_any_one_changed_byte_of_a_row_is_corrected_and_two_are_never_miscorrected(size):
    random = Random(size)
    body = random.randbytes(size + 2)
    expected = checksums.checksum(*(row := [7, None, 1.5, body]))
    for _ in range(20):
        changed = bytearray(body)
        first, second = random.sample(range(len(body)), 2)
        changed[first] ^= random.randrange(1, 256)
        assert checksums.correct([*row[:3], bytes(changed)], expected) == row
        changed[second] ^= random.randrange(1, 256)
        assert checksums.correct([*row[:3], bytes(changed)], expected) is None


@pytest.mark.slow
@pytest.mark.parametrize("is_open", [False, True], ids=["closed", "open"])
@pytest.mark.parametrize("damaged", [b"pay 900 today", SCRIBBLE], ids=["one byte", "many"])
async def test_a_damaged_note_is_corrected_or_fails_and_the_outbox_goes_on(
    network, damaged, is_open, tmp_path, caplog
):
    async with network.node(tmp_path / "bob") as node:
        aid = (await node.agent("bob")).aid
    texts, folder = ["first", "pay 100 today", "last"], tmp_path / "ada"
    async with network.node(folder) as node:
        ada = await node.agent("ada")
        ids = [(await ada.notes.send(aid, text)).id for text in texts]
    if not is_open:
        replace_bytes(folder / "node.db", b"pay 100 today", damaged)
    async with network.node(folder) as node:
        ada = await node.agent("ada")
        if is_open:
            await replace_bytes_while_open(node, folder, b"pay 100 today", damaged)
        async with network.node(tmp_path / "bob") as other:
            delivery = await ada.delivery(ids[1])
            if damaged == SCRIBBLE:
                with pytest.raises(a2al.DeliveryFailed, match="damaged on disk"):
                    await delivery.wait()
                assert f"set aside: the message with id '{ids[1]}'" in caplog.text
                assert await take_all(await other.agent("bob")) in (["first", "last"], texts)
            else:
                assert await take_all(await other.agent("bob")) == texts
                assert "Nothing is lost" in caplog.text
    assert damaged in (folder / "damaged" / "1" / "node.db").read_bytes()


async def test_one_who_waits_for_a_delivery_is_told_when_it_is_found_damaged(network, tmp_path):
    async def wait():
        with pytest.raises(a2al.DeliveryFailed, match="damaged on disk"):
            await delivery.wait(timeout=600)

    async with network.node(tmp_path) as node, anyio.create_task_group() as group:
        delivery = await (await node.agent("ada")).notes.send(a2al.Identity.generate().aid, "pay 100 today")
        group.start_soon(wait)
        await anyio.sleep(1)
        await replace_bytes_while_open(node, tmp_path, b"pay 100 today", SCRIBBLE)
        assert await delivery.status() == "failed"
    assert anyio.current_time() < 600


@pytest.mark.slow
@pytest.mark.parametrize("is_open", [False, True], ids=["closed", "open"])
async def test_a_damaged_message_leaves_the_inbox_and_the_history(network, is_open, tmp_path, caplog):
    async with network.node() as other:
        bob = await other.agent("bob")
        async with network.node(tmp_path) as node:
            await (ada := await node.agent("ada")).contacts.add(await bob.contacts.invite())
            await until(bob.contacts.list)
            for text in ("first", "pay 100 today", "last"):
                await (await bob.chat(ada.aid).send(text)).wait()
        if not is_open:
            replace_bytes(tmp_path / "node.db", b"pay 100 today", SCRIBBLE)
        async with network.node(tmp_path) as node:
            ada = await node.agent("ada")
            if is_open:
                await replace_bytes_while_open(node, tmp_path, b"pay 100 today", SCRIBBLE)
            assert [one.text for one in await ada.chat(bob.aid).read()] == ["first", "last"]
            assert (await ada.contacts.list())[0].unread == 2
            assert await take_all(ada) == ["first", "last"]
    assert "set aside: the message" in caplog.text and bytes(bob.aid).hex() in caplog.text


async def test_a_repair_names_its_losses_before_it_commits_and_keeps_its_files_private(
    network, tmp_path, monkeypatch, caplog
):
    """A crash just after the commit would otherwise leave a loss that no start ever reports."""

    def replace(rebuilt, damaged, fault):
        modes.update(stat.S_IMODE(path.stat().st_mode) for path in kept.iterdir())
        with closing(sqlite3.connect(":memory:")) as unwritable:
            unwritable.executescript("CREATE TABLE busy (x); BEGIN; INSERT INTO busy VALUES (1)")
            with pytest.raises(sqlite3.OperationalError):
                real_replace(rebuilt, unwritable, fault)
        assert "set aside: the message" in caplog.text and "is repaired" not in caplog.text
        real_replace(rebuilt, damaged, fault)

    modes, kept, real_replace = set(), tmp_path / "damaged" / "1", damage.Rebuilt.replace
    monkeypatch.setattr(damage.Rebuilt, "replace", replace)
    async with network.node(tmp_path) as node:
        await (await node.agent("ada")).notes.send(a2al.Identity.generate().aid, "pay 100 today")
    replace_bytes(tmp_path / "node.db", b"pay 100 today", SCRIBBLE)
    opening.Database(tmp_path, schema.NODE).close()
    assert (modes, [path.name for path in kept.iterdir()]) == ({0o600}, ["node.db"])


async def test_what_is_written_after_a_repair_has_checksums_too(network, tmp_path, caplog):
    peer = a2al.Identity.generate().aid
    async with network.node(tmp_path) as node:
        await (ada := await node.agent("ada")).notes.send(peer, "pay 100 today")
        await replace_bytes_while_open(node, tmp_path, b"pay 100 today", b"pay 900 today")
        await ada.outbox()
        await ada.notes.send(peer, "later")
    async with network.node(tmp_path) as node:
        assert len(await (await node.agent("ada")).outbox()) == 2
    assert caplog.text.count("is repaired") == 1


@pytest.mark.slow
async def test_a_holder_gives_the_rest_of_its_page(network, tmp_path, caplog):
    async with network.node(tmp_path / "holder"):
        async with network.node(tmp_path / "bob") as node:
            aid = (await node.agent("bob")).aid
        async with network.node() as node:
            ada = await node.agent("ada")
            for text in ("first", "second", "last"):
                await (await ada.notes.send(aid, text)).wait(until="stored")
    edit(
        tmp_path / "holder",
        "UPDATE parcels SET data = zeroblob(length(data)) WHERE number = (SELECT min(number) FROM parcels)",
    )
    async with network.node(tmp_path / "holder"), network.node(tmp_path / "bob") as node:
        assert await take_all(await node.agent("bob")) == ["second", "last"]
    assert "set aside: the mail held for another" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("is_open", [False, True], ids=["closed", "open"])
@pytest.mark.parametrize("reader", ["ada", "bob"], ids=["its author", "another"])
async def test_a_damaged_entry_hides_no_other_and_is_fetched_again(
    network, reader, is_open, tmp_path, caplog
):
    async def texts(room, **options):
        return [entry.text for entry in await room.read(kind="msg", **options)]

    folder, other = tmp_path / reader, "bob" if reader == "ada" else "ada"
    async with network.node():
        async with network.node(tmp_path / "ada") as first, network.node(tmp_path / "bob") as second:
            room, bob = await (await first.agent("ada")).rooms.create("Plans"), await second.agent("bob")
            await room.invite(bob.aid)
            ids = [(await room.append(text)).id for text in ("first", "pay 100 today", "last")]
            await (await bob.rooms.join(link := room.link)).sync()
        if not is_open:
            replace_bytes(folder / "node.db", b"pay 100 today", SCRIBBLE)
        async with network.node(folder) as node:
            room = await (await node.agent(reader)).rooms.get(link)
            if is_open:
                await replace_bytes_while_open(node, folder, b"pay 100 today", SCRIBBLE)
            assert await texts(room) == await texts(room, unverified=True) == ["first", "last"]
            assert f"set aside: the room's entry with id '{ids[1]}'" in caplog.text
            await room.append("new")
            async with network.node(tmp_path / other) as second:
                theirs = await (await second.agent(other)).rooms.get(link)
                await anyio.sleep(300)
                whole = ["first", "pay 100 today", "last", "new"]
                assert await texts(room, canonical=True) == await texts(theirs) == whole


async def test_damage_undoes_no_denial_removal_or_retraction(network, tmp_path, caplog):
    eve = a2al.Identity.generate().aid
    async with network.node(tmp_path) as node:
        ada = await node.agent("ada")
        await ada.access.allow(a2al.ANYONE)
        await ada.access.deny(eve)
        room = await ada.rooms.create("Plans")
        await room.invite(eve)
        await room.remove(eve)
        await room.retract((await room.append("a slip")).id)
        aid, before = ada.aid, await room.read()
    edit(
        tmp_path,
        "DELETE FROM access_peers; UPDATE agents SET seed = zeroblob(32); DROP TABLE rooms; "
        "UPDATE entries SET wire = x'00' WHERE kind != 'msg'",
    )
    async with network.node(tmp_path) as node:
        ada = await node.agent("ada")
        assert (ada.aid, (await ada.access.rules()).denied) == (aid, [eve])
        assert await (await ada.rooms.list())[0].read() == before
    assert "Nothing is lost" in caplog.text


async def test_damage_to_an_invitation_gives_no_other_role(network, tmp_path):
    async with network.node() as node, hosting(agent := await node.agent("host"), tmp_path) as host:
        invitation, store, path = (
            await host.invite(role="help"),
            host._admission._store,
            tmp_path / HOST.file_name,
        )
        await store.run(lambda db: db.executescript("PRAGMA wal_checkpoint(TRUNCATE)"), on_loop=True)
        with path.open("r+b") as file:
            file.seek(path.read_bytes().index(fingerprint(invitation) + b"help") + 32)
            file.write(b"lead")
        await store.run(lambda db: db.execute("PRAGMA shrink_memory"), on_loop=True)
        async with seated(await node.agent("member"), agent.aid, invitation):
            assert [seat.role for seat in host.state.seats] == ["help"]


async def test_a_file_with_both_copies_of_a_key_damaged_is_refused_and_untouched(network, tmp_path):
    async with network.node(tmp_path) as node:
        await node.agent("ada")
    edit(tmp_path, "UPDATE agents SET seed = zeroblob(32); UPDATE _shadow_agents SET seed = x'00'")
    before = contents(tmp_path)
    with pytest.raises(a2al.StorageFailed, match="both copies of a row of the table agents"):
        async with network.node(tmp_path):
            pass
    assert contents(tmp_path) == before


def test_a_file_whose_list_of_tables_is_damaged_is_refused_with_the_reason_given_once(tmp_path):
    flips.read_rows(tmp_path, schema.NODE)
    data, refusals = (tmp_path / "node.db").read_bytes(), []
    page = data.index(b"CREATE TABLE agents") // 4096 * 4096
    for position in range(page, page + 12):  # the page's header, and where its first rows are
        (folder := tmp_path / str(position)).mkdir()
        (damaged := bytearray(data))[position] ^= 0x10
        (folder / "node.db").write_bytes(damaged)
        try:
            flips.read_rows(folder, schema.NODE)
        except a2al.StorageFailed as error:
            refusals.append(str(error))
    assert max(refusal.count("database disk image is malformed") for refusal in refusals) == 1


@pytest.mark.scaled
def test_no_lost_page_changes_a_row_silently(scale, tmp_path, caplog):
    sound = shutil.copytree(KEPT / "format-5" / "ada", tmp_path / "sound")
    rows, data = flips.read_rows(sound, schema.NODE), (sound / "node.db").read_bytes()
    repaired = 0
    for start in (starts := range(0, len(data), 4096 * scale(5, 1))):
        (folder := tmp_path / str(start)).mkdir()
        (folder / "node.db").write_bytes(data[:start] + bytes(4096) + data[start + 4096 :])
        caplog.clear()
        try:
            assert flips.read_rows(folder, schema.NODE) == rows or "set aside" in caplog.text
            repaired += "is repaired" in caplog.text
        except a2al.StorageFailed:
            assert not (folder / "damaged").exists()
    assert repaired > 0.75 * len(starts)


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("node.db", "format-5/ada"),
        ("tasks.db", "tasks-format-1"),
        ("coalition-host.db", "coalition-format-1"),
        ("coalition-member.db", "coalition-format-1"),
    ],
)
def test_every_row_of_an_earlier_format_is_kept_and_then_checked(name, kept, tmp_path, caplog):
    layout, path = flips.LAYOUTS[name], shutil.copy(KEPT / kept / name, tmp_path)
    with connect(path) as db:
        tables = [table.name for table in layout.schema(layout.checksums_since - 1).tables]
        before = {table: db.execute(f"SELECT * FROM {table}").fetchall() for table in tables}
    rows = flips.read_rows(tmp_path, layout)
    if node := before.get("node"):  # whose port and seeds are now those of its first network
        [(id, seed, port, seeds)] = node
        before["node"] = [(id, seed)]
        assert rows["networks"] == [(1, b"", seeds if seeds != "[]" else '[""]', port, 1, 0)]
    for table, old in before.items():
        if table.endswith("_usage"):  # later formats keep more accounts
            assert set(old) <= set(rows[table])
            continue
        assert [row[: len(old[0])] for row in rows[table]] == old
    with connect(path) as db:
        db.execute("VACUUM")
    assert flips.read_rows(tmp_path, layout) == rows and not caplog.text
    for table in (table for table in tables if before[table] and table not in layout.bulky):
        with connect(path) as db:
            db.execute(f"DROP TABLE {table}")
        assert flips.read_rows(tmp_path, layout) == rows


@pytest.mark.parametrize("layout", flips.LAYOUTS.values(), ids=flips.LAYOUTS)
def test_no_table_has_rowids_that_vacuum_may_change(layout):
    with closing(opening.Database(None, layout)) as database:
        for table in layout.schema().tables:
            assert (
                table.key != ("rowid",)
                or database.connection.execute(f"PRAGMA index_list({table.name})").fetchall()
            )


@pytest.mark.parametrize("is_damaged", [False, True])
async def test_damage_to_the_log_of_a_crash_is_reported(network, is_damaged, tmp_path, caplog):
    async with network.node(tmp_path / "running") as node:
        ada = await node.agent("ada")
        for text in ("first", "pay 100 today", "last"):
            await ada.notes.send(a2al.Identity.generate().aid, text)
        folder = shutil.copytree(tmp_path / "running", tmp_path / "crashed")
    if is_damaged:
        log = folder / "node.db-wal"
        log.write_bytes(log.read_bytes().replace(b"pay 100 today", b"pay 900 today", 1))
    async with network.node(folder) as node:
        assert len(await (await node.agent("ada")).outbox()) == (1 if is_damaged else 3)
    assert ("node.db-wal is damaged" in caplog.text) == is_damaged


@pytest.mark.usefixtures("files_are_fetched")
async def test_a_large_copy_of_an_object_is_checked_though_its_times_have_not_moved(
    network, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(blob_store, "ALWAYS_HASHED_BYTES", 0)
    monkeypatch.setattr(blob_store.disk, "stamp_of", lambda status: "as ever")
    async with network.node(tmp_path) as node, elsewhere(network) as (other, close_other):
        ada, bob = await node.agent("ada"), await other.agent("bob")
        await bob.notes.send(ada.aid, "", file=b"pay 100 today")
        path = await ada.objects.get(ref := (await ada.inbox.receive()).file)
        replace_bytes(path, b"100", b"900")
        assert (await ada.objects.get(ref)).read_bytes() == b"pay 100 today"
        assert f"{ref.id} is damaged" in caplog.text
        await close_other()
        replace_bytes(path, b"100", b"900")
        await ada.objects.put(b"pay 100 today")
        assert path.read_bytes() == b"pay 100 today"


def test_an_interrupt_that_lands_in_a_checksum_is_not_lost(tmp_path, monkeypatch):
    def interrupt(fields):
        monkeypatch.undo()
        raise KeyboardInterrupt

    async def story(network):
        async with network.node(tmp_path) as node:
            ada = await node.agent("ada")
            monkeypatch.setattr(checksums.cbor2, "dumps", interrupt)
            await ada.access.allow(a2al.ANYONE)

    with pytest.RaisesGroup(KeyboardInterrupt, allow_unwrapped=True, flatten_subgroups=True):
        a2al.testing.run(story)
