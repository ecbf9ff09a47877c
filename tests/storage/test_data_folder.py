"""Data folders of every format open whole. One that cannot be used is refused, and left as it was."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from random import Random

import anyio
import pytest
from attrs import evolve

import a2al
from a2al._runtime import schema
from tests.support import write_node_fixture
from tests.support.agents import local_node, open_agent

KEPT = Path(__file__).parents[1] / "folders"
UNCHECKED = KEPT / "format-5"  # the last whose rows have no checksums
LATEST = KEPT / f"format-{schema.NODE.latest_format}"


def connect(path):
    """As any other program would, but passing over triggers of format 5 that SQLite 3.34 cannot parse."""
    db = sqlite3.connect(path, isolation_level=None)
    db.execute("PRAGMA writable_schema = ON")
    return closing(db)


def test_a_folder_of_the_present_format_is_kept_and_has_rows_in_every_table(tmp_path):
    with closing(sqlite3.connect(shutil.copy(LATEST / "ada" / "node.db", tmp_path))) as db:
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        assert [name for name in tables if not db.execute(f"SELECT 1 FROM {name}").fetchone()] == []


@pytest.mark.parametrize("kept", sorted(KEPT.glob("format-*")), ids=lambda path: path.name)
async def test_a_kept_folder_opens_whole_and_its_work_goes_on(network, kept, tmp_path):
    home, facts = shutil.copytree(kept, tmp_path / "home"), json.loads((kept / "facts.json").read_text())
    await anyio.sleep(write_node_fixture.WRITING_S)
    async with network.node(home / "ada") as node:
        assert await write_node_fixture.describe(node) == facts
        ada = await open_agent(node, "ada")
        await ada.access.forget(a2al.ANYONE)
        await ada.rotate()
        async with network.node(home / "bob") as second, network.node(home / "eve") as third:
            bob, eve = await second.agent("bob"), await third.agent("eve")
            with anyio.fail_after(600):
                for delivery in await ada.outbox():
                    await delivery.wait()
                assert (await eve.inbox.receive()).text == "held by a third node"
                file = (await bob.inbox.receive()).file
                assert (await bob.objects.get(file)).read_bytes() == b"an attachment"
                [room] = await bob.rooms.list()
                await room.sync()
                assert (await room.read(kind="msg"))[-1].text == "written while bob was away"
                assert (await eve.fetch(ada.aid, "/", token=write_node_fixture.TOKEN)).is_success
                assert (
                    await eve.contacts.add(json.loads((kept / "invite.json").read_text()))
                ).state == "mutual"


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"
    }


def overwrite(path, start, data):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(data)


DAMAGE = {
    "PRAGMA user_version = 99": "Upgrade a2al-node",
    "PRAGMA application_id = 1": "another program",
    "PRAGMA user_version = 0": "damaged",
    "PRAGMA user_version = 4": "which no release has written",
    "DROP TABLE outbox": "damaged: the table outbox",
    "UPDATE agents SET seed = zeroblob(32) WHERE name = 'ada'": "damaged: the key of the agent 'ada'",
    "UPDATE agents SET proof = x'00'": "damaged",
    "junk": "not a database",
    "cut short": "damaged",
    "empty": "damaged: it is (missing or )?empty",
    "a page of zeros": "damaged",
}


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("has_crashed", [False, True])
async def test_a_file_that_we_cannot_use_is_refused_and_untouched(
    damage, has_crashed, anyio_backend, tmp_path
):
    first, folder = shutil.copytree(UNCHECKED / "ada", tmp_path / "first"), tmp_path / "a ?#% folder"
    with connect(first / "node.db") as db:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute(damage if damage[0].isupper() else "UPDATE node SET port = 1")
        if not has_crashed:
            db.close()
        path = shutil.copytree(first, folder) / "node.db"
    match damage:
        case "junk":
            overwrite(path, 0, b"junk" * 1000)
        case "cut short" | "empty":
            path.write_bytes(path.read_bytes()[: 20_000 * (damage != "empty")])
        case "a page of zeros":
            overwrite(path, 20 * 4096, bytes(4096))
    before = contents(folder)
    assert (folder / "node.db-wal" in before) == has_crashed
    with pytest.raises(a2al.StorageFailed, match=DAMAGE[damage]):
        async with local_node(folder):
            pass
    assert contents(folder) == before


@pytest.mark.anyio
@pytest.mark.parametrize("damage", ["node SET seed = x'00'", "latest_proofs SET aid = x'ff'"])
async def test_a_row_that_cannot_be_read_is_refused_and_the_folder_is_let_go(damage, tmp_path):
    shutil.copy(UNCHECKED / "ada" / "node.db", tmp_path)
    with connect(tmp_path / "node.db") as db:
        db.execute(f"UPDATE OR REPLACE {damage}")
    for _ in range(2):
        with pytest.raises(a2al.StorageFailed, match="damaged"):
            async with local_node(tmp_path):
                pass


@pytest.mark.anyio
@pytest.mark.parametrize("damage", ["the log's head", "no database"])
async def test_a_young_folder_whose_log_cannot_be_used_is_not_taken_for_a_new_one(damage, tmp_path):
    async with local_node(tmp_path / "running") as node:
        await node.agent("bob")
        folder = shutil.copytree(tmp_path / "running", tmp_path / "crashed")
    if damage == "no database":
        (folder / "node.db").unlink()
    else:
        overwrite(folder / "node.db-wal", 0, bytes(32))
    before = contents(folder)
    with pytest.raises(a2al.StorageFailed, match="empty"):
        async with local_node(folder):
            pass
    assert contents(folder) == before


async def test_an_agent_comes_back_from_its_master_key(network, tmp_path, caplog):
    async with network.node(tmp_path) as node:
        aid = (await node.agent("bob")).aid
    (tmp_path / "node.db").unlink()
    async with network.node(tmp_path) as node:
        identity = a2al.MasterKey.load(*tmp_path.glob("master-keys/*")).delegate()
        assert (await node.agent("bob", identity=identity)).aid == aid
    assert "has master keys and no node.db" in caplog.text


async def test_a_damaged_copy_of_anothers_record_is_passed_over(network, tmp_path):
    with connect(shutil.copy(UNCHECKED / "ada" / "node.db", tmp_path)) as db:
        db.execute("UPDATE holdings SET record = x'ff'")
    async with network.node(tmp_path) as node:
        assert len(await node.agents()) == 2


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("filling", [bytes(4096), Random(0).randbytes(4096)], ids=["zeros", "noise"])
async def test_the_loss_of_any_page_is_noticed_without_checksums(filling, anyio_backend, tmp_path):
    sound = (UNCHECKED / "ada" / "node.db").read_bytes()
    for start in range(0, len(sound), len(filling)):
        (tmp_path / "node.db").write_bytes(damaged := sound[:start] + filling + sound[start + len(filling) :])
        with pytest.raises(a2al.StorageFailed, match="damaged"):
            async with local_node(tmp_path):
                pass
        assert contents(tmp_path) == {tmp_path / "node.db": damaged}


@pytest.mark.anyio
async def test_a_migration_keeps_the_data_and_a_failed_one_changes_nothing(tmp_path, monkeypatch):
    async with local_node(tmp_path) as node:
        aid = (await node.agent("bob")).aid
    steps = [*schema.NODE.migrations, "DELETE FROM agents; NOT SQL"]
    monkeypatch.setattr(schema, "NODE", evolve(schema.NODE, migrations=steps))
    with pytest.raises(a2al.StorageFailed):
        async with local_node(tmp_path):
            pass
    steps[-1] = "CREATE TABLE more (x)"
    for _ in range(2):
        async with local_node(tmp_path) as node:
            assert [agent.aid for agent in await node.agents()] == [aid]
