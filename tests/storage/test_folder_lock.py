"""One process at a time has a database, whatever that process reads or forks."""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import a2al
from a2al import blocking
from a2al._db import opening
from a2al._runtime import schema
from tests.support import flips, released
from tests.support.startup import python_path

ROOT = Path(__file__).parents[2]
OPEN_NODE = """
import sys, a2al.blocking
try:
    a2al.blocking.Node(sys.argv[1], listen="127.0.0.1:0").open().close()
except a2al.A2ALError as error:
    print(type(error).__name__)
"""
OPEN_WITH_SQLITE = """
import sqlite3, sys
try:
    sqlite3.connect(sys.argv[1], timeout=0).execute("PRAGMA wal_checkpoint")
except sqlite3.Error as error:
    print(error.sqlite_errorname)
"""
FORK_AND_CRASH = """
import gc, os, sys
from pathlib import Path
from a2al._db import opening
from a2al._runtime import schema

def add_peer(port):
    database.connection.execute("INSERT INTO peers VALUES ('192.0.2.1', ?, 1, NULL)", [port])

database = opening.Database(Path(sys.argv[1]), schema.NODE)
add_peer(1)
if os.fork() == 0:
    del database
    gc.collect()
    sys.exit()
os.wait()
add_peer(2)
started, starting = os.pipe()
if os.fork() == 0:
    os.write(starting, b".")
    sys.stdin.read()  # it outlives its parent
else:
    os.read(started, 1)
os._exit(0)
"""


def run(script, path, source=ROOT):
    command = [sys.executable, "-c", script, str(path)]
    environment = os.environ | {"PYTHONPATH": python_path(source)}
    return subprocess.check_output(command, cwd=source, env=environment, text=True).strip()


def read_every_file(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            path.read_bytes()


@pytest.fixture
def release(tmp_path):
    if not released.unpack(tmp_path / "release"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the history lacks {released.COMMIT}")
    return tmp_path / "release"


@pytest.mark.parametrize("layout", flips.LAYOUTS.values(), ids=flips.LAYOUTS)
def test_reading_the_folder_lets_nobody_else_in(layout, tmp_path):
    with closing(opening.Database(tmp_path, layout)):
        read_every_file(tmp_path)
        with pytest.raises(a2al.DataDirInUse, match=f"Another {layout.owner}"):
            opening.Database(tmp_path, layout)
        assert run(OPEN_WITH_SQLITE, tmp_path / layout.file_name) == "SQLITE_BUSY"
    assert run(OPEN_WITH_SQLITE, tmp_path / layout.file_name) == ""


@pytest.mark.git
def test_a_node_that_copies_its_folder_keeps_out_ours_and_released_ones(release, tmp_path):
    peer, folder = a2al.Identity.generate().aid, tmp_path / "node"
    with blocking.Node(folder, listen="127.0.0.1:0") as node:
        node.agent("ada").notes.send(peer, "before")
        read_every_file(folder)
        assert run(OPEN_NODE, folder) == run(OPEN_NODE, folder, release) == "DataDirInUse"
        node.agent("ada").notes.send(peer, "after")
        crashed = shutil.copytree(folder, tmp_path / "crashed")
    with closing(opening.Database(crashed, schema.NODE)) as database:
        assert database.connection.execute("SELECT count(*) FROM outbox").fetchone() == (2,)


@pytest.mark.git
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_released_node_keeps_ours_out_and_its_folder_then_opens(release, anyio_backend, tmp_path):
    folder = tmp_path / "node"
    async with released.released_node(release, folder) as old:
        with pytest.raises(a2al.DataDirInUse):
            async with a2al.Node(folder, listen="127.0.0.1:0"):
                pass
    async with a2al.Node(folder, listen="127.0.0.1:0") as node:
        assert old.aid in [str(agent.aid) for agent in await node.agents()]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_a_forked_child_neither_keeps_the_lock_nor_harms_the_file_as_it_exits(tmp_path):
    command = [sys.executable, "-c", FORK_AND_CRASH, str(tmp_path)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE) as parent:
        assert parent.wait() == 0
        with closing(opening.Database(tmp_path, schema.NODE)) as database:
            assert database.connection.execute("SELECT port FROM peers").fetchall() == [(1,), (2,)]


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root gives files away")
def test_a_lock_file_that_root_makes_belongs_to_the_owner_of_the_database(tmp_path):
    opening.Database(tmp_path, schema.NODE).close()
    (lock := tmp_path / "node.db.lock").unlink()
    os.chown(tmp_path / "node.db", 1234, 5678)
    opening.Database(tmp_path, schema.NODE).close()
    assert (lock.stat().st_uid, lock.stat().st_gid) == (1234, 5678)
