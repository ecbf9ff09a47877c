"""The docs' shell blocks, typed a line at a time, with our seed and ports in the place of the page's."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import a2al
from a2al import blocking
from tests.support.hosted import ENV, ROOT, eventually, hosted
from tests.support.reference import Reference, free_port
from tests.support.shell import Shell, tcp_service

pytestmark = pytest.mark.sealed

BLOCKS = {
    "README": 1,  # `.ci/run` runs these
    "a2ald": 1,
    "command": 2,
    "host": 3,
    "mailboxes": 1,
    "mcp": 1,
    "testing": 1,
    "web-page": 1,
}
NOT_TYPED = ("pip install", "systemctl")  # `make check-install` does the one; the other needs a user's login


def blocks(page):
    return re.findall(r"^```sh\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


class Terminal(ExitStack):
    """A new user's shell. `a2al run` goes on in the background, and the next line waits until it is up."""

    def __init__(self, home, seed="none"):
        super().__init__()
        home.mkdir()
        self.home, self.functions, api = home, "", f"127.0.0.1:{free_port()}"
        self.shell = Shell(home / "data")
        self.places = {"--bootstrap public": f"--bootstrap {seed}", "127.0.0.1:2121": api}
        path = os.pathsep.join([str(Path(sys.executable).parent), ENV["PATH"]])
        self.env = {
            "PATH": path,
            "PYTHONPATH": ENV["PYTHONPATH"],
            "HOME": str(home),
            "A2AL_DATA_DIR": f"{home}/data",
        }

    def type(self, page, number=0, lines=slice(None), **variables):
        """Return what each line printed."""
        block = blocks(ROOT / "docs" / "how-to" / f"{page}.md")[number]
        for theirs, ours in self.places.items():
            block = block.replace(theirs, ours)
        typed = [line for line in block.splitlines() if line and not line.startswith(NOT_TYPED)]
        return [self._enter(line, variables) for line in typed[lines]]

    def _enter(self, line, variables):
        if line.startswith("a2al run"):
            flags = [*re.split("[&#]", line)[0].split()[2:], "--api-addr", self.places["127.0.0.1:2121"]]
            return self.enter_context(hosted(self.shell.folder, *flags)).url
        if re.match(r"\w+\(\) \{", line):
            self.functions += f"{line}\n"
        command, env = ["bash", "-ec", self.functions + line], self.env | variables
        done = subprocess.run(command, cwd=self.home, env=env, capture_output=True, text=True)
        assert done.returncode == 0, (line, done.stderr)
        return done.stdout


@pytest.fixture
def bob(tmp_path):
    """An agent on the host that is the seed."""
    with hosted(tmp_path / "seed") as api:
        shell = Shell(api.folder, api)
        shell.aid = api.agent("bob")
        yield shell


def test_no_block_is_left_out():
    pages = [ROOT / "README.md", ROOT / "docs" / "llms.txt", *ROOT.glob("docs/**/*.md")]
    assert {page.stem: len(blocks(page)) for page in pages if blocks(page)} == BLOCKS


def test_serving_calling_and_chat(bob, tmp_path):
    with Terminal(tmp_path / "me", bob.api.address) as terminal, tcp_service() as service:
        terminal.places |= {"127.0.0.1:8000": service.address, "/translate": "/echo"}
        terminal.type("command", 0, slice(4))
        aid = terminal.shell("agents", "--quiet")
        found, answer = terminal.type("command", 0, slice(4, None), AID=aid, A2AL_DATA_DIR=str(bob.folder))
        assert aid in found and json.loads(answer) == {"text": "bonjour"}

        [invite] = terminal.type("command", 1, slice(1))
        bob("add", invite.splitlines()[0])
        eventually(lambda: bob.aid in terminal.shell("chat", "contacts"))
        (terminal.home / "draft.pdf").write_bytes(draft := os.urandom(5000))
        terminal.type("command", 1, slice(1, 2))
        (terminal.home / "draft.pdf").unlink()
        eventually(lambda: "The draft" in bob("chat", "read", "--peer", aid))
        [read] = terminal.type("command", 1, slice(2, 3), A2AL_DATA_DIR=str(bob.folder))
        [file] = set(re.findall(r"\b[0-9a-f]{64}\b", read))
        terminal.type("command", 1, slice(3, 4), ID=file, A2AL_DATA_DIR=str(bob.folder))
        assert (terminal.home / "draft.pdf").read_bytes() == draft


@pytest.mark.curl
def test_rest(bob, tmp_path):
    with Terminal(tmp_path / "me", bob.api.address) as terminal:
        assert "node_aid" in json.loads(terminal.type("host")[-1])
        aid = json.loads(terminal.type("host", 1, slice(2))[-1])["aid"]
        terminal.type("host", 1, slice(2, 3), AID=aid, PEER=bob.aid)
        [note] = eventually(lambda: bob.api.rest("GET", f"/agents/{bob.aid}/mailbox")["messages"])
        assert (note["sender"], note["body_base64"]) == (aid, "aGk=")


def test_a_teams_mailbox(tmp_path):
    ada, ben = (a2al.Identity.generate() for _ in range(2))
    with Terminal(tmp_path / "server") as terminal:
        address = f"127.0.0.1:{free_port()}"
        terminal.places |= {":4121": address, "$ADA": str(ada.aid), "$BEN": str(ben.aid)}
        assert "0.0 MiB of 20,480.0 MiB" in terminal.type("mailboxes")[-1]
        with blocking.Node(tmp_path / "ben", listen="127.0.0.1:0", bootstrap=address) as node:
            node.agent("ben", identity=ben)
        with hosted(tmp_path / "other", "--bootstrap", address, "--mailboxes", address) as api:
            api.agent("carol")
            eventually(lambda: f"{address} (refusing)" in Shell(api.folder, api)("status"))
            assert "--mailbox-for" in Shell(api.folder, api).run("doctor").stdout
        with blocking.Node(listen="127.0.0.1:0", bootstrap=address, mailboxes=address) as node:
            node.agent("ada", identity=ada).notes.send(ben.aid, bytes(60_000)).wait(until="stored")
        assert "0.1 MiB of" in terminal.shell("status")


@pytest.mark.a2ald
def test_moving_from_a2ald(tmp_path):
    with Terminal(tmp_path / "me") as terminal, Reference() as daemon:
        aid, terminal.places["PATH/TO/ITS/DATA/FOLDER"] = daemon.agent(), str(daemon.data_dir)
        daemon.stop()
        terminal.type("a2ald")
        assert terminal.shell("agents", "--quiet") == str(aid)


def test_the_blocks_that_need_no_peer(tmp_path):
    with Terminal(tmp_path / "me") as terminal:
        terminal.type("host", 2)
        assert "ExecStart=" in (terminal.home / ".config/systemd/user/a2al-node.service").read_text()
        assert "alice" in json.dumps(json.loads(terminal.type("mcp")[0]))
        assert terminal.type("testing")[0].endswith("1 passed, 0 failed\n")
        assert terminal.type("web-page")[0].startswith("http://127.0.0.1:")
