"""Run pytest on the oldest SQLite that we support: `python -m tests.support.old_sqlite ARGUMENTS`.

`.ci/run` installs conda-forge's build of it, which is loaded in place of the one that Python is linked to.
"""

import ctypes
import os
import sys
from pathlib import Path

PREFIX = Path.home() / ".cache" / "a2al-reference" / "sqlite-3.34"
LIBRARY = PREFIX / "lib" / "libsqlite3.so.0"
UNAVAILABLE = 77  # an exit status


def load():
    """Python's module may name later functions, which we never call, so its symbols are bound lazily."""
    ctypes.CDLL(LIBRARY, os.RTLD_GLOBAL)
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)
    import sqlite3

    sys.setdlopenflags(flags)
    return sqlite3.sqlite_version_info[:2] == (3, 34)


if __name__ == "__main__":
    if not (LIBRARY.exists() and load()):
        print(f"{LIBRARY} is missing, or this Python has an SQLite built in")
        sys.exit(UNAVAILABLE)
    import pytest

    sys.exit(pytest.main(sys.argv[1:]))
