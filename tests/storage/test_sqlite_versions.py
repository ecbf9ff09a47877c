"""SQLite 3.34 is enough, and an earlier one is refused in plain words."""

import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import a2al
from tests.support import old_sqlite

ON_OLD_SQLITE = [
    "tests/storage/test_data_folder.py::test_a_kept_folder_opens_whole_and_its_work_goes_on",
    "tests/tasks/test_books.py::test_books_of_every_format_open_whole",
    "tests/coalition/test_coalition.py::test_a_host_and_a_member_of_every_format_go_on",
    "tests/storage/test_backup.py::test_a_closed_folder_of_an_earlier_release_and_its_copy_keep_their_format",
    "tests/storage/test_damage.py::test_a_damaged_entry_hides_no_other_and_is_fetched_again",
    "tests/storage/test_damage.py::test_a_holder_gives_the_rest_of_its_page",
    "tests/storage/test_disk_space.py::test_the_space_that_an_earlier_release_freed_goes_back_at_the_opening",
]


def test_folders_of_every_format_open_and_work_on_sqlite_3_34():
    options = ["-q", "-p", "no:cacheprovider", "-k", "not trio"]
    command = [sys.executable, "-m", "tests.support.old_sqlite", *options, *ON_OLD_SQLITE]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    if done.returncode == old_sqlite.UNAVAILABLE:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(done.stdout.strip())
    assert done.returncode == 0, done.stdout + done.stderr


async def test_an_earlier_sqlite_is_refused_before_anything_is_written(network, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.31.1")
    with pytest.raises(a2al.StorageFailed, match=r"has SQLite 3\.31\.1, and a2al needs 3\.34"):
        async with network.node(tmp_path / "new"):
            pass
    assert not (tmp_path / "new").exists()
