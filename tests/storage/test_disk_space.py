"""The space of what is deleted goes back to the disk, from the database and from its log."""

import os
import shutil
from contextlib import closing, contextmanager

import pytest

from a2al._db import opening, vacuum
from a2al._runtime import schema
from tests.storage.test_data_folder import KEPT, connect
from tests.support.agents import until

MIB = 2**20


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("node.db*"))


@pytest.mark.slow
@pytest.mark.parametrize("is_old", [False, True], ids=["a new folder", "one of format 5"])
async def test_a_running_node_shrinks_as_its_notes_are_done(network, is_old, tmp_path):
    if is_old:
        shutil.copy(KEPT / "format-5" / "ada" / "node.db", tmp_path)
    async with network.node(tmp_path) as node:
        me = await node.agent("me")
        for _ in range(200):
            delivery = await me.notes.send(me.aid, bytes(50_000))
        await delivery.wait()
        assert size(tmp_path) > 10 * MIB
        for message in await me.inbox.list(limit=None):
            await message.done()
        await until(lambda: size(tmp_path) < 4 * MIB)
    assert size(tmp_path) < 2 * MIB


async def test_the_space_that_an_earlier_release_freed_goes_back_at_the_opening(network, tmp_path):
    shutil.copy(KEPT / "format-5" / "ada" / "node.db", tmp_path)
    with connect(tmp_path / "node.db") as db:
        db.executescript(f"CREATE TABLE gone AS SELECT zeroblob({10 * MIB}); DROP TABLE gone")
    assert size(tmp_path) > 10 * MIB
    async with network.node(tmp_path) as node:
        assert len(await node.agents()) == 2 and size(tmp_path) < MIB


@contextmanager
def files_limited_to(limit):
    """A write beyond the limit fails, as on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_rewrite_that_finds_no_room_gives_back_what_it_took(tmp_path, caplog):
    opening.Database(tmp_path, schema.NODE).close()
    with connect(path := tmp_path / "node.db") as db:
        db.executescript("PRAGMA auto_vacuum = NONE; VACUUM; CREATE TABLE filler (data)")
        db.executemany("INSERT INTO filler VALUES (?)", [(os.urandom(MIB),), (bytes(2 * MIB),)])
        db.executescript("DELETE FROM filler WHERE rowid = 2")
    with files_limited_to(MIB), closing(opening.Database(tmp_path, schema.NODE)) as database:
        assert size(tmp_path) == path.stat().st_size
        assert not vacuum.is_worth_reclaiming(database.connection)  # or every commit would try in vain
    assert "cannot give space back" in caplog.text
    opening.Database(tmp_path, schema.NODE).close()
    assert size(tmp_path) < 2 * MIB


def test_a_database_on_a_full_disk_can_be_read_and_so_backed_up(tmp_path):
    opening.Database(tmp_path, schema.NODE).close()
    with files_limited_to(0), closing(opening.Database(tmp_path, schema.NODE)) as database:
        assert database.connection.execute("SELECT count(*) FROM agents").fetchone() == (0,)
