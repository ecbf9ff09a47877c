"""A run of the core's tests needs nothing from its machine."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.sealed
def test_the_cores_tests_fetch_nothing_and_make_no_namespace(tmp_path):
    """With an empty home and no programs, a run that tried to fetch a2ald or anvil would leave a cache."""
    program = (
        "import os, sys, pytest\n"
        "before = os.readlink('/proc/thread-self/ns/net')\n"
        "status = pytest.main(['-q', '-p', 'no:cacheprovider', 'tests/core/test_signature_cache.py'])\n"
        "assert os.readlink('/proc/thread-self/ns/net') == before\n"
        "sys.exit(status)\n"
    )
    env = {"CI": "true", "HOME": str(tmp_path), "PATH": ""}
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(tmp_path.iterdir()) == []
