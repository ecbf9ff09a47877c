"""`a2al run` in a process of its own, and a client for its API or for a2ald's."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2

from tests.support.startup import python_path

ROOT = Path(__file__).parents[2]
A2AL = [sys.executable, "-m", "a2al"]
ON_LOOPBACK = ["--listen", "127.0.0.1:0", "--api-addr", "127.0.0.1:0"]
SECRET_VARIABLES = ["A2AL_NETWORK_KEY", "A2AL_TURN", "A2AL_API_TOKEN"]
ENV = {name: value for name, value in os.environ.items() if name not in SECRET_VARIABLES}
ENV["PYTHONPATH"] = python_path(ROOT)


def eventually(condition, timeout=30):
    """Wait for something that gives no signal, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not come about"
        time.sleep(0.02)
    return value


class Api(httpx2.Client):
    def __init__(self, url, address, folder):
        headers = {"content-type": "application/json"}
        super().__init__(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False)
        self.url, self.address, self.folder = url, address, folder

    @property
    def token(self):
        return json.loads((self.folder / "host.json").read_text())["token"]

    def rest(self, method, path, /, **body):
        response = self.request(method, path, json=None if method == "GET" else body)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def tool(self, tool, /, **arguments):
        return self.rest("POST", "/mcp/call", tool=tool, args=arguments)

    def agent(self, name="", **options):
        """Register a new agent, and return its AID."""
        return self.rest("POST", "/agents", **self.rest("POST", "/identity/generate"), name=name, **options)[
            "aid"
        ]


@contextmanager
def hosted(folder, *flags):
    """Yield its `Api`, which has the `process`. It must stop cleanly, and log no error."""
    command, log = [*A2AL, "run", "--data-dir", folder, *ON_LOOPBACK, *flags], Path(f"{folder}.log")
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=ENV) as process,
    ):
        try:
            said = [process.stdout.readline().split()[-1:] for _ in range(2)]
            assert all(said), log.read_text()
            with Api(said[0][0], said[1][0], Path(folder)) as api:
                api.process = process
                yield api
        finally:
            process.terminate()
    assert "ERROR" not in log.read_text() and "Traceback" not in log.read_text(), log.read_text()
