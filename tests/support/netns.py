"""Move this process into a network namespace that has only loopback.

a2ald contacts DNS seeds, STUN servers and an update server by default. In here it has no route to them.
"""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

_NEW_USER, _NEW_NETWORK = 0x10000000, 0x40000000


class Unavailable(Exception):
    """This system lacks something that the lab needs."""


def is_sealed():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def seal():
    """Call it before any thread starts. Threads and children inherit the namespace."""
    if sys.platform != "linux":
        raise Unavailable("network namespaces need Linux")
    if not (ip := shutil.which("ip", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")):
        raise Unavailable("the `ip` program (iproute2) is not installed")
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()
    if libc.unshare(_NEW_NETWORK):
        # Some systems grant a user namespace and then no rights in it, so it is tried in a child first.
        trial = ["unshare", "--net", "--map-root-user", ip, "link", "set", "lo", "up"]
        if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
            raise Unavailable("this user may not make a network namespace")
        if libc.unshare(_NEW_USER | _NEW_NETWORK):
            raise Unavailable(f"no namespace can be made: {os.strerror(ctypes.get_errno())}")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    subprocess.run([ip, "link", "set", "lo", "up"], check=True)
    if not is_sealed():
        raise Unavailable("the new namespace has more interfaces than loopback")
