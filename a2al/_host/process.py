"""Finding the host of a data folder, starting one, and stopping it."""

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
from a2al._host import version as contract
from a2al._runtime import lifetime_admin
from a2al._runtime.keys import keys_admin

ANSWER_S = 5.0
STARTING_S = 60.0
STOPPING_S = 30.0
LOG_NAME = "host.log"
IN_USE = 3  # the exit status of `a2al run` when another node has the folder


class HostError(Exception):
    """The host cannot be started or used. The message says what to do."""


@frozen
class Found:
    api: str
    token: str = field(repr=False)
    contract: int
    version: str
    pid: int

    def check(self) -> "Found":
        """Refuse another contract, and warn of another version."""
        theirs = f"The running host is a2al-node {self.version}, and this is {__version__}"
        if self.contract != contract.CONTRACT:
            raise HostError(
                f"{theirs}. They cannot work together: its contract is {self.contract}, and ours is "
                f"{contract.CONTRACT}. Run `a2al stop`, and try again."
            )
        if self.version != __version__:
            print(f"{theirs}. They work together; `a2al stop` lets this version take over.", file=sys.stderr)
        return self


def find(folder: Path) -> Found | None:
    with suppress(OSError, ValueError, TypeError, KeyError, httpx2.HTTPError, httpx2.InvalidURL):
        settings, nonce = keys_admin.load_document(folder / "host.json"), secrets.token_hex(16)
        api, token = settings["api"], settings["token"]
        said = httpx2.get(
            f"{api}/host", params={"nonce": nonce}, timeout=ANSWER_S, trust_env=False, verify=False
        ).json()
        if hmac.compare_digest(said["proof"], contract.proof(token, api, nonce)):
            return Found(api, token, said["contract"], said["version"], said["pid"])
    return None


def start(folder: Path, flags: Sequence[str], secret_variables: Mapping[str, str]) -> Found:
    """Run a host that outlives us. If another is being started at the same moment, either will do.

    Secrets go in its environment, since every user of the machine can read a process's arguments.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (log := folder / LOG_NAME).touch(mode=0o600)
    command = [sys.executable, "-P", "-m", "a2al", "run", "--data-dir", str(folder), *flags]
    environment = {**os.environ, **secret_variables}
    begun, process = log.stat().st_size, _launch(command, environment, log)
    deadline = time.monotonic() + STARTING_S
    while (found := find(folder)) is None:
        if process.poll() == IN_USE:  # by a host that is starting or stopping, or by some other program
            deadline = min(deadline, time.monotonic() + 2 * ANSWER_S)
            if not lifetime_admin.is_in_use(folder):
                process = _launch(command, environment, log)
        if process.returncode not in (None, IN_USE) or time.monotonic() > deadline:
            said = log.read_bytes()[begun:][-1000:].decode(errors="replace").strip()
            raise HostError(f"The host did not start. {log} says: {said or 'nothing'}")
        time.sleep(0.05)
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


def require_token(host: Found) -> None:
    """Have a running host ask every caller for the token. If that fails, its settings show it."""
    headers = {"authorization": f"Bearer {host.token}"}
    url = f"{host.api}/host/require-token"
    with suppress(httpx2.TransportError):
        httpx2.post(url, json={}, headers=headers, timeout=ANSWER_S, trust_env=False, verify=False)


def stop(folder: Path) -> Found | None:
    """Return the host that was running, once it has let go of the folder."""
    if found := find(folder):
        headers = {"authorization": f"Bearer {found.token}"}
        with suppress(httpx2.TransportError):
            httpx2.post(
                f"{found.api}/host/stop", headers=headers, timeout=ANSWER_S, trust_env=False, verify=False
            )
        deadline = time.monotonic() + STOPPING_S
        while (now := find(folder)) == found or (now is None and lifetime_admin.is_in_use(folder)):
            if time.monotonic() > deadline:
                raise HostError(f"The host, process {found.pid}, has not stopped in {STOPPING_S:.0f} s.")
            time.sleep(0.05)
    return found
