"""The opening programs of the coalition's two pages, run against each other as they are printed."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.docs.test_examples import ROOT, blocks


@pytest.mark.sealed
def test_the_two_programs_survive_a_restart_and_end_cleanly(tmp_path):
    @contextmanager
    def running(side, *arguments):
        program = blocks(ROOT / "docs" / "how-to" / f"coalition-{side}.md")[0]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-u", "-W", "error", "-c", program, *arguments]
        with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    with running("host") as host, running("member", *(place := host.stdout.readline().split()[2:])) as member:
        for question, answer in [("Join", "y"), ("Accept", "y"), ("Give", "n")]:
            assert question in member.stdout.readline()
            print(answer, file=member.stdin, flush=True)
        assert any("was refused" in line for line in host.stdout)
    with running("host") as host:
        assert host.stdout.readline().split()[2:] == place
        with running("member", *place) as member:
            asked, errors = member.communicate("y\ny\n", timeout=60)
            assert (member.returncode, errors, asked.count("Approve?")) == (0, "", 2)
        printed, errors = host.communicate(timeout=60)
        assert (host.returncode, errors) == (0, "") and "Bread" in printed
