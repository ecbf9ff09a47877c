"""Some network shares refuse to sync a folder."""

import errno
import os
import stat

import pytest

import a2al
from a2al import blocking


@pytest.fixture
def refuse(monkeypatch):
    """`refuse(code)` makes the sync of any folder fail so from then on."""
    true_fsync = os.fsync

    def install(code):
        def fsync(descriptor):
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                raise OSError(code, os.strerror(code))
            true_fsync(descriptor)

        monkeypatch.setattr(os, "fsync", fsync)

    return install


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP])
def test_a_share_that_cannot_sync_a_folder_works(code, refuse, tmp_path):
    refuse(code)
    with blocking.Node(tmp_path / "data", listen="127.0.0.1:0") as node:
        alice, bob = node.agent("alice"), node.agent("bob")
        alice.notes.send(bob.aid, file=alice.objects.put(b"report", name="report.txt"))
        path = bob.objects.get(bob.inbox.receive(timeout=30).file, f"{tmp_path}/out/")
        alice.identity.save(tmp_path / "alice.json")
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"report")
    assert a2al.Identity.load(tmp_path / "alice.json").aid == alice.aid


def test_a_failed_write_of_a_folder_is_an_error(refuse, tmp_path):
    with blocking.Node(tmp_path, listen="127.0.0.1:0") as node:
        alice = node.agent("alice")
        refuse(errno.EIO)
        for call in (lambda: node.agent("bob"), lambda: alice.objects.put(b"report")):
            with pytest.raises(a2al.StorageFailed, match=os.strerror(errno.EIO)):
                call()
