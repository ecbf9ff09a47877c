"""Backups of a node that is running."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
import threading

import anyio
import pytest

import a2al
from a2al import blocking
from a2al._base.concurrency import open_tasks
from a2al._runtime import backup, node_admin
from a2al._runtime.backup import StagingFolder
from tests.storage.test_data_folder import KEPT
from tests.support import write_node_fixture
from tests.support.agents import local_node
from tests.support.hosted import A2AL, ENV, hosted


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.slow
async def test_a_backup_of_a_node_that_uses_every_feature_opens_as_that_node(network, tmp_path):
    await write_node_fixture.write(network, tmp_path)
    async with network.node(tmp_path / "ada") as node:
        await node.backup(copy := tmp_path / "backups" / "monday")
        facts = await write_node_fixture.describe(node)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [copy, *copy.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert names(copy / "master-keys") == names(tmp_path / "ada" / "master-keys")
    (tmp_path / "ada").rename(tmp_path / "lost")
    async with network.node(copy) as node:
        assert await write_node_fixture.describe(node) == facts
        await (await node.agents())[0].rotate()


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_backup_of_a_busy_node_is_of_one_moment(tmp_path):
    async def work():
        """Each note's file is removed only after the note is done."""
        while True:
            await me.notes.send(me.aid, file=os.urandom(3000))
            await (message := await me.inbox.receive()).done()
            await me.objects.remove(message.file)

    async with local_node(tmp_path / "data") as node, open_tasks() as tasks:
        me, keeper = await node.agent("me"), await node.agent("keeper")
        for _ in range(4):
            tasks.start(work)
        for number in range(8):
            await (await me.notes.send(keeper.aid, str(number))).wait()
            await node.backup(tmp_path / str(number))
    checked = 0
    for number in range(8):
        async with local_node(tmp_path / str(number)) as node:
            me, keeper = await node.agents()
            assert len(await keeper.inbox.list()) == number + 1
            for ref in await me.objects.list():
                assert (await me.objects.get(ref)).stat().st_size == 3000
                checked += 1
    assert checked


@pytest.mark.anyio
async def test_the_node_works_on_while_objects_are_copied_and_changes_meanwhile_count(tmp_path, monkeypatch):
    def copy_slowly(self, name, **options):
        if name.name == old.id:
            begun.set()
            assert go_on.wait(30)
        return copy_file(self, name, **options)

    copy_file, begun, go_on = backup._Copy._copy_file, threading.Event(), threading.Event()
    monkeypatch.setattr(backup._Copy, "_copy_file", copy_slowly)
    async with local_node(tmp_path / "data") as node, anyio.create_task_group() as group:
        old = await (me := await node.agent("me")).objects.put(b"old")
        group.start_soon(node.backup, tmp_path / "copy")
        await anyio.to_thread.run_sync(begun.wait)
        await me.objects.remove(old)
        new = await me.objects.put(b"new")
        assert not (tmp_path / "copy").exists()
        go_on.set()
    async with local_node(tmp_path / "copy") as node:
        me = await node.agent("me")
        assert await me.objects.list() == [new]
        assert names((await me.objects.get(new)).parent) == [new.id]


def test_the_bytes_that_sqlite_locks_are_skipped_and_the_rest_keep_their_places(tmp_path):
    (tmp_path / "file").write_bytes(b"a" * backup.BLOCK_BYTES + b"LOCKb")
    (copy := backup._Copy(tmp_path, tmp_path / "copy")).draft = tmp_path / "draft"
    skip = range(backup.BLOCK_BYTES, backup.BLOCK_BYTES + 4)
    list(copy._copy_file((tmp_path / "file").relative_to(tmp_path), skip))
    assert (copy.draft / "file").read_bytes() == b"a" * backup.BLOCK_BYTES + b"\0\0\0\0b"


def test_a_backup_overwrites_nothing_and_says_what_is_wrong(tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "empty").mkdir()
    with blocking.Node(tmp_path / "data", listen="127.0.0.1:0") as node:
        node.backup(tmp_path / "empty")
        for folder, error, said in [
            (tmp_path / "empty", FileExistsError, "not an empty folder"),
            (tmp_path / "file", FileExistsError, "not an empty folder"),
            (tmp_path / "file" / "below", a2al.StorageFailed, "No backup could be made"),
            (tmp_path / "data" / "inner", ValueError, "outside the data folder"),
            ("", ValueError, "is empty"),
            (None, TypeError, "is a path"),
        ]:
            with pytest.raises(error, match=said):
                node.backup(folder)
    with pytest.raises(a2al.NodeClosed):
        node.backup(tmp_path / "late")
    with (
        blocking.Node(listen="127.0.0.1:0") as node,
        pytest.raises(a2al.StorageFailed, match="no data folder"),
    ):
        node.backup(tmp_path / "none")
    assert (names(tmp_path), (tmp_path / "file").read_text()) == (["data", "empty", "file"], "mine")


@pytest.mark.parametrize("step", ["_copy_file", "finish"])
def test_a_backup_that_fails_leaves_nothing_and_the_node_goes_on(step, tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with blocking.Node(tmp_path / "data", listen="127.0.0.1:0") as node:
        monkeypatch.setattr(backup._Copy, step, fail)
        with pytest.raises(a2al.StorageFailed, match=os.strerror(errno.ENOSPC)):
            node.backup(tmp_path / "copy")
        assert (names(tmp_path), node.agent("me").name) == (["data"], "me")


def command(folder, target):
    line = [*A2AL, "backup", target, "--data-dir", folder]
    done = subprocess.run(line, capture_output=True, text=True, env=ENV, check=False)
    return done.returncode, done.stdout + done.stderr


def test_the_command_backs_up_a_folder_whose_host_is_running_or_is_not(tmp_path):
    data, files = tmp_path / "data", tmp_path / "files"
    assert ("not a data folder" in command(data, tmp_path / "none")[1], data.exists()) == (True, False)
    with hosted(data, "--files", files) as host:
        aid, body = host.agent("ada"), {"folder": str(tmp_path / "stolen")}
        assert command(data, tmp_path / "running")[0] == 0
        assert "not an empty folder" in command(data, tmp_path / "running")[1]
        assert "Tools can read" in command(data, files / "copy")[1]
        assert host.post("/host/backup", json=body).status_code == 401
        from_afar = {"authorization": f"Bearer {host.token}", "x-forwarded-for": "192.0.2.1"}
        assert host.post("/host/backup", json=body, headers=from_afar).status_code == 403
        assert "backup" not in host.get("/host/tools").text
        token = host.token
    assert command(data, tmp_path / "stopped")[0] == 0
    with blocking.Node(data, listen="127.0.0.1:0"):
        assert "have it call `node.backup`" in command(data, tmp_path / "in use")[1]
    assert names(tmp_path) == ["data", "data.log", "files", "running", "stopped"]
    for copy in (tmp_path / "running", tmp_path / "stopped"):
        settings = json.loads((copy / "host.json").read_text())
        with blocking.Node(copy, listen="127.0.0.1:0") as node:
            assert (str(node.agent("ada").aid), settings["token"], settings["api"]) == (aid, token, "")


def test_a_closed_folder_of_an_earlier_release_and_its_copy_keep_their_format(tmp_path):
    data, copy = shutil.copytree(KEPT / "format-5" / "ada", tmp_path / "data"), tmp_path / "copy"
    before = (data / "node.db").read_bytes()
    anyio.run(node_admin.back_up_folder, data, copy, lambda draft: None)
    assert (data / "node.db").read_bytes() == (copy / "node.db").read_bytes() == before
    with blocking.Node(copy, listen="127.0.0.1:0") as node:
        assert len(node.agents()) == 2


CRASH = """
import os, sys
from a2al import blocking
from a2al._runtime import backup
backup._Copy.finish = lambda self: os._exit(9)
with blocking.Node(sys.argv[1], listen="127.0.0.1:0") as node:
    node.agent("me")
    node.backup(sys.argv[2])
"""


def test_what_a_crash_leaves_goes_at_the_next_start_or_the_next_backup_there(tmp_path):
    data, blob_store, elsewhere = tmp_path / "data", tmp_path / "backups", tmp_path / "elsewhere"
    crashed = subprocess.run([sys.executable, "-c", CRASH, data, blob_store / "monday"], env=ENV, check=False)
    [left] = blob_store.iterdir()
    assert (crashed.returncode, len(list(left.rglob("master-keys/*.json")))) == (9, 1)
    shutil.copytree(left, elsewhere / left.name)  # as another node's crash would have left it
    in_use = StagingFolder(tmp_path, elsewhere)
    in_use_name = in_use.begin().parent.name
    with blocking.Node(data, listen="127.0.0.1:0") as node:
        assert names(blob_store) == []
        node.backup(elsewhere / "tuesday")
    assert names(elsewhere) == [in_use_name, "tuesday"]
    assert list(data.glob(".unfinished*")) == []
    in_use.close()
