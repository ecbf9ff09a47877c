"""This is how another process finds the host of a data folder, starts one, and stops it.

`CONTRACT` numbers what a host and its clients must agree on. `GET /host`, `POST /host/stop`, and `api` and
`token` in host.json are the same under every contract, so that any release can find and stop any other.
"""

import hmac
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import httpx2
from attrs import field, frozen

from a2al import __version__
from a2al._runtime import node_admin
from a2al._runtime.keys import keys_admin
from a2al.core.json_depth import parse_json

CONTRACT = 2  # raise it when a proxy or a command of an earlier release could no longer work

ANSWER_TIMEOUT_S = 5.0
START_TIMEOUT_S = 60.0
STOP_TIMEOUT_S = 30.0  # beyond the time that the host gives to calls in progress
POLL_INTERVAL_S = 0.05
LOG_NAME = "host.log"
IN_USE = 3  # the exit status of `a2al run` when another node has the folder


def proof(token: str, api: str, nonce: str) -> str:
    """Compute the proof that a host knows the token.

    A host shows this before it is given the token, since any program may have taken a dead one's port.
    """
    return hmac.digest(token.encode(), f"{api} {nonce}".encode(), "sha256").hex()


class HostError(Exception):
    """The host cannot be started or used. The message says what to do."""


@frozen
class RunningHost:
    """A host that has answered, and has proved that it is the data folder's."""

    api: str
    token: str = field(repr=False)
    contract: int
    version: str
    pid: int

    def check(self) -> "RunningHost":
        """Refuse another contract, and warn of another version."""
        theirs = f"The running host is a2al-node {self.version}, and this is {__version__}"
        if self.contract != CONTRACT:
            raise HostError(
                f"{theirs}. They cannot work together: its contract is {self.contract}, and ours is "
                f"{CONTRACT}. Run `a2al stop`, and try again."
            )
        if self.version != __version__:
            print(f"{theirs}. They work together; `a2al stop` lets this version take over.", file=sys.stderr)
        return self


def find(folder: Path) -> RunningHost | None:
    """Return the folder's running host, or None if none answers with the right proof."""
    with suppress(OSError, ValueError, TypeError, KeyError, httpx2.HTTPError, httpx2.InvalidURL):
        # Not through `HostSettings`: pydantic is slow to import, and the file may be another release's.
        settings = keys_admin.load_document(folder / "host.json")
        nonce = secrets.token_hex(16)
        api = settings["api"]
        token = settings["token"]
        response = httpx2.get(
            f"{api}/host", params={"nonce": nonce}, timeout=ANSWER_TIMEOUT_S, trust_env=False, verify=False
        )
        answer = parse_json(response.content)
        if hmac.compare_digest(answer["proof"], proof(token, api, nonce)):
            return RunningHost(api, token, answer["contract"], answer["version"], answer["pid"])
    return None


def start(folder: Path, flags: Sequence[str], secret_variables: Mapping[str, str]) -> RunningHost:
    """Run a host that outlives us. If another is being started at the same moment, either will do.

    Secrets go in its environment, since every user of the machine can read a process's arguments.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    log = folder / LOG_NAME
    log.touch(mode=0o600)
    command = [sys.executable, "-P", "-m", "a2al", "run", "--data-dir", str(folder), *flags]
    environment = {**os.environ, **secret_variables}
    log_start = log.stat().st_size
    process = _launch(command, environment, log)
    deadline = time.monotonic() + START_TIMEOUT_S
    while (found := find(folder)) is None:
        if process.poll() == IN_USE:  # by a host that is starting or stopping, or by some other program
            deadline = min(deadline, time.monotonic() + 2 * ANSWER_TIMEOUT_S)
            if not node_admin.is_in_use(folder):
                process = _launch(command, environment, log)
        if process.returncode not in (None, IN_USE) or time.monotonic() > deadline:
            logged = log.read_bytes()[log_start:][-1000:].decode(errors="replace").strip()
            raise HostError(f"The host did not start. {log} says: {logged or 'nothing'}")
        time.sleep(POLL_INTERVAL_S)
    process.returncode = process.poll() or 0  # it is meant to outlive us, and Popen would warn of that
    return found


def _launch(command: Sequence[str], environment: Mapping[str, str], log: Path) -> subprocess.Popen[bytes]:
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=log.parent,
            env=environment,
            start_new_session=True,
            creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),  # the same, on Windows
        )


def require_token(host: RunningHost) -> None:
    """Have a running host ask every caller for the token. If that fails, its settings show it."""
    headers = {"authorization": f"Bearer {host.token}"}
    url = f"{host.api}/host/require-token"
    with suppress(httpx2.TransportError):
        httpx2.post(url, json={}, headers=headers, timeout=ANSWER_TIMEOUT_S, trust_env=False, verify=False)


def _is_still_running(host: RunningHost, folder: Path) -> bool:
    """Return whether the host still answers, or has closed its port but not yet its folder."""
    current = find(folder)
    if current is None:
        return node_admin.is_in_use(folder)
    return current == host


def stop(folder: Path) -> RunningHost | None:
    """Stop the folder's host, and return it once it has let go of the folder. Return None if none ran."""
    if found := find(folder):
        settings = keys_admin.load_document(folder / "host.json")
        headers = {"authorization": f"Bearer {found.token}"}
        with suppress(httpx2.TransportError):
            httpx2.post(
                f"{found.api}/host/stop",
                headers=headers,
                timeout=ANSWER_TIMEOUT_S,
                trust_env=False,
                verify=False,
            )
        timeout_s = settings.get("shutdown_timeout", 0) + STOP_TIMEOUT_S
        deadline = time.monotonic() + timeout_s
        while _is_still_running(found, folder):
            if time.monotonic() > deadline:
                raise HostError(f"The host, process {found.pid}, has not stopped in {timeout_s:.0f} s.")
            time.sleep(POLL_INTERVAL_S)
    return found
