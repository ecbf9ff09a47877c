"""The space of what is deleted goes back to the disk, from the database and from its log."""

import shutil

import pytest

from tests.lab.agents import until
from tests.test_data_folder import KEPT, connect

MIB = 2**20


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("node.db*"))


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
