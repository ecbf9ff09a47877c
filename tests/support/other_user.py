"""A client that runs under a second real user id."""

import os
import subprocess
import sys

import pytest

NOBODY = 65534
_CANNOT = 77

# It starts as us, since the other user may have no right to read this Python.
_CLIENT = f"""
import encodings.idna, os, socket, sys
try:
    os.setgroups([])
    os.setgid({NOBODY})
    os.setuid({NOBODY})
except OSError:
    sys.exit({_CANNOT})
port, *requests = sys.argv[1:]
for request in requests:
    try:
        with socket.create_connection(("127.0.0.1", int(port)), 30) as tcp:
            tcp.sendall(request.encode())
            print(tcp.recv(4096).decode().partition("\\r\\n")[0])
    except ConnectionError:
        print("reset")
"""


def other_user():
    """Skip the test, or give `send(port, *texts)`, which sends each text on a connection of its own.

    That returns the first line of each answer, or `reset`.
    """
    if os.geteuid() == NOBODY or _run(0).returncode == _CANNOT:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("only the real root can act as a second user")

    def send(port, *texts):
        done = _run(port, *texts)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return send


def _run(port, *texts):
    command = [sys.executable, "-I", "-S", "-c", _CLIENT, str(port), *texts]
    return subprocess.run(command, capture_output=True, text=True)
