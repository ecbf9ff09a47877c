"""The reference daemon, a2ald, as a peer.

Its binary comes from its makers' wheel, `a2al`. That wheel is unpacked and never installed, because it has
this project's import name.
"""

import base64
import errno
import itertools
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
import zipfile
from pathlib import Path

from tests.support.netns import Unavailable, is_sealed

VERSION = "0.3.5"
BINARY = Path.home() / ".cache" / "a2al-reference" / VERSION / "a2ald"
SIDECAR = BINARY.with_name("a2al")  # its Python package, for a process of its own


def install():
    """Put the binary in the user's cache. The first time, this needs the package index."""
    if BINARY.exists() and SIDECAR.exists():
        return
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "-q", "--no-deps", "--only-binary=:all:", "-d", folder, f"a2al=={VERSION}"]
        if subprocess.run([sys.executable, "-m", "pip", *download], capture_output=True).returncode:
            raise Unavailable(f"a2ald {VERSION} could not be downloaded")
        BINARY.parent.mkdir(parents=True, exist_ok=True)
        draft = BINARY.with_suffix(".part")
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            draft.write_bytes(wheel.read("a2al/bin/a2ald"))
            wheel.extractall(BINARY.parent, [name for name in wheel.namelist() if name.endswith(".py")])
    draft.chmod(0o755)
    draft.replace(BINARY)


# Below the range that port 0 draws from, or another socket could take one before its use. Shuffled, for
# processes that share a network.
_PORTS = itertools.cycle(random.Random().sample(range(20_000, 32_000), 12_000))


def free_port():
    """A port that is free for both TCP and UDP, as a2ald listens on both."""
    while True:
        with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
            try:
                tcp.bind(address := ("127.0.0.1", next(_PORTS)))
                udp.bind(address)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                return address[1]


class Refused(Exception):
    """The daemon's REST API answered with an error."""

    def __init__(self, status, text):
        super().__init__(f"{status} {text}")
        self.status = status


class Reference:
    """One a2ald process, as a context manager. Its calls block.

    With a `port` it is for the NAT lab, and finds its own address. `settings` are more of its TOML.
    """

    def __init__(self, bootstrap=(), *, port=None, settings=""):
        if not is_sealed():
            raise RuntimeError("a2ald must run in a network namespace of its own")
        self._scratch = tempfile.TemporaryDirectory(prefix="a2ald-")
        self.data_dir = Path(self._scratch.name)
        self.log = self.data_dir / "stderr.log"
        self._bootstrap = list(bootstrap)
        on_loopback = 'fallback_host = "127.0.0.1"\nice_stun_urls = ["stun:127.0.0.1:3478"]\n'
        self._settings = settings if port else on_loopback
        self._configure(port or free_port())

    def _configure(self, port):
        self.port, self.address, self.api_port = port, f"127.0.0.1:{port}", free_port()
        # A daemon with no seed asks DNS for public ones, so the first daemon names itself.
        seeds = json.dumps(self._bootstrap or [self.address])
        (self.data_dir / "config.toml").write_text(
            f'listen_addr = ":{self.port}"\napi_addr = "127.0.0.1:{self.api_port}"\nbootstrap = {seeds}\n'
            f"disable_upnp = true\nopen_browser = false\n{self._settings}\n[update]\nauto = false\n"
        )

    def __enter__(self):
        self._session = {}
        with self.log.open("ab") as log:
            command = [BINARY, "-data-dir", self.data_dir, "-no-open-browser"]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and self.process.poll() is None:
            try:
                self.rest("GET", "/health")
                return self
            except OSError:
                time.sleep(0.01)
        log = self.log.read_text()[-2000:]
        self.__exit__()
        raise RuntimeError(f"a2ald did not start:\n{log}")

    def __exit__(self, *_):
        self.stop()
        self._scratch.cleanup()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def restart(self, *, same_port):
        """Kill it, and start it again on the same data folder."""
        self.stop()
        self._configure(self.port if same_port else free_port())
        self.__enter__()

    def rest(self, method, path, /, **body):
        return json.loads(self._request(method, path, body, {})[1] or "null")

    def tool(self, name, /, **arguments):
        """Call one of its MCP tools, which do more with rooms than its REST API does."""

        def call(method, **params):
            message = {"jsonrpc": "2.0", "id": uuid.uuid4().hex, "method": method, "params": params}
            headers = {"Accept": "application/json, text/event-stream", **self._session}
            return self._request("POST", "/mcp/", message, headers)

        if not self._session:
            client = {"name": "lab", "version": "1"}
            headers, _ = call("initialize", protocolVersion="2025-03-26", capabilities={}, clientInfo=client)
            self._session = {"Mcp-Session-Id": headers["Mcp-Session-Id"]}
        answer = json.loads(call("tools/call", name=name, arguments=arguments)[1].split(b"data:", 1)[1])
        if "error" in answer or answer["result"].get("isError"):
            raise Refused(200, answer)
        return answer["result"]["structuredContent"]

    def _request(self, method, path, body, headers):
        data = None if method == "GET" else json.dumps(body).encode()
        url, headers = (
            f"http://127.0.0.1:{self.api_port}{path}",
            {"Content-Type": "application/json", **headers},
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(
                urllib.request.Request(url, data, headers, method=method), timeout=90
            ) as response:
                return response.headers, response.read()
        except urllib.error.HTTPError as error:
            with error:
                raise Refused(error.code, error.read().decode()) from None

    def agent(self, service_port=None, *, keys=None):
        """Register and publish an agent, by default a new one, and return its AID."""
        keys = keys or self.rest("POST", "/identity/generate")
        self.rest(
            "POST",
            "/agents",
            operational_private_key_hex=keys["operational_private_key_hex"],
            delegation_proof_hex=keys["delegation_proof_hex"],
            service_tcp=f"127.0.0.1:{service_port}" if service_port else "",
        )
        self.rest("POST", f"/agents/{keys['aid']}/publish")
        return keys["aid"]

    def fetch(self, peer, path="/", **options):
        """The status and the body."""
        answer = self.rest("POST", f"/fetch/{peer}", path=path, **options)
        return answer["status"], base64.b64decode(answer["body"] or "")
