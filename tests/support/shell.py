"""The `a2al` command in this process, and a TCP service for it to bind and call."""

import json
import os
import pty
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from a2al._host.cli import command

HOSTILE = "\x1b]0;owned\x07\x9b2J\r\u202e[red]x[/]\n#9 forged"
CARD = {"name": "Carded", "description": "From a card", "skills": [{"id": "sum", "tags": ["maths"]}, 7]}
UNSET = dict.fromkeys(["A2AL_API", "A2AL_TOKEN", "A2AL_DATA_DIR"])


class Service(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers)
        pages = {
            "/": b"hello",
            "/hostile": HOSTILE.encode() + b"\xff",
            "/echo": self.rfile.read(int(self.headers.get("content-length", 0))),
            "/.well-known/agent.json": json.dumps(CARD).encode(),
        }
        body = pages.get(self.path, b"missing")
        self.send_response_only(200 if self.path in pages else 404)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET


class Shell:
    """The command, on one data folder."""

    def __init__(self, folder, api=None):
        self.folder, self.api = folder, api

    def run(self, *words, env=(), **options):
        env = UNSET | {"A2AL_DATA_DIR": str(self.folder), **dict(env)}
        return CliRunner().invoke(command, [*map(str, words)], env=env, catch_exceptions=False, **options)

    def __call__(self, *words, **options):
        result = self.run(*words, **options)
        assert result.exit_code == 0, result.output
        return result.stdout.strip()

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options))

    def fails(self, *words, **options):
        """Return the one line that it said."""
        result = self.run(*words, **options)
        assert result.exit_code == 1, result.output
        [line] = result.stderr.splitlines()
        return line

    def on_terminal(self, *words):
        """Return all that a real terminal is sent."""

        def watch():
            said = b""
            with open(ours, "rb", 0) as screen, suppress(OSError):  # which is how a terminal ends
                while piece := screen.read(2**16):
                    said += piece
            return said.decode().replace("\r\n", "\n")

        ours, theirs = pty.openpty()
        with ThreadPoolExecutor() as pool, pytest.MonkeyPatch.context() as patch:
            shown = pool.submit(watch)
            with open(theirs, "w", encoding="utf-8") as terminal, pytest.raises(SystemExit) as end:
                patch.setattr(sys, "stdout", terminal)
                patch.setattr(sys, "stderr", terminal)
                patch.setattr(os, "environ", {"TERM": "xterm", "COLUMNS": "80"})
                command(["--data-dir", str(self.folder), *map(str, words)])
        assert end.value.code == 0, shown.result()
        return shown.result()


@contextmanager
def tcp_service():
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.seen, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
