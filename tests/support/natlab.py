"""A small internet with NAT routers, made of network namespaces.

No host has a default route or IPv6, so anything but the public segment and a host's own LAN is unreachable
before a packet is sent.
"""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from itertools import count

from tests.support.netns import Unavailable, is_sealed

KINDS = ["none", "full-cone", "port-restricted", "symmetric", "udp-blocked"]
PUBLIC = "198.51.100"  # set aside for documentation, and public to us and to a2ald
_NEW_NETWORK = 0x40000000

# A lab has about five nodes, and importing this library costs each more than all else that it does. So they
# are forked from a server that has done the imports. The tests' own process has threads, and cannot fork.
_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload([__name__, "tests.support.procs.remote_node", "trio"])


def program(name):
    if path := shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"):
        return path
    raise Unavailable(f"the `{name}` program is not installed")


def check_programs():
    for name in ("unshare", "sysctl", "ip", "ss", "nft", "turnserver", "miniupnpd"):
        program(name)


def _rules(kind, inner):
    inbound = f"iifname wan meta l4proto udp dnat to {inner}" if kind == "full-cone" else ""
    through = "meta l4proto udp drop" if kind == "udp-blocked" else ""
    ports = "fully-random" if kind == "symmetric" else ""
    # The input chain must drop. Otherwise a packet that arrives before the hole is punched leaves a tracked
    # flow behind, and the inner host loses its port to that flow.
    return f"""table ip router {{
        chain inbound {{ type nat hook prerouting priority dstnat; {inbound}
        }}
        chain outbound {{ type nat hook postrouting priority srcnat; oifname wan masquerade {ports}
        }}
        chain through {{ type filter hook forward priority filter; {through}
        }}
        chain local {{ type filter hook input priority filter; iifname wan drop
        }}
    }}"""


def _stop(process):
    with process:
        process.kill()


def _stop_forked(process):
    process.kill()
    process.join()
    process.close()


def _run_inside(pid, function, *arguments):
    with inside(pid):
        function(*arguments)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")


@contextmanager
def inside(pid):
    """Move the calling thread into that process's namespace. What it opens there stays there."""
    with open("/proc/thread-self/ns/net") as home, open(f"/proc/{pid}/ns/net") as here:
        _enter(here)
        try:
            yield
        finally:
            _enter(home)


class Host:
    """One network namespace. `address` is its own, and `public_address` what the public segment sees."""

    address = public_address = ""
    router = None

    def __init__(self, cleanup):
        self._cleanup = cleanup
        # The namespace lives as long as this process, which ends when its stdin closes.
        command = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        cleanup.callback(_stop, holder)
        if not holder.stdout.readline():
            raise RuntimeError("cannot create a network namespace")
        self.pid = holder.pid
        self.run("sysctl", "-qew", "net.ipv6.conf.default.disable_ipv6=1")
        self.ip("link set lo up")

    def inside(self):
        return inside(self.pid)

    def run(self, name, *arguments, stdin=""):
        with self.inside():
            return subprocess.check_output([program(name), *arguments], input=stdin, text=True, timeout=60)

    def spawn(self, name, *arguments, **options):
        """Start a program, which is killed when the lab closes."""
        with self.inside():
            process = subprocess.Popen([program(name), *map(str, arguments)], **options)
        self._cleanup.callback(_stop, process)
        return process

    def fork(self, function, *arguments):
        """Call a function in a new process, which is killed when the lab closes."""
        process = _FORK_SERVER.Process(target=_run_inside, args=[self.pid, function, *arguments])
        process.start()
        self._cleanup.callback(_stop_forked, process)
        return process

    def call_at_close(self, function):
        self._cleanup.callback(function)

    def ip(self, *commands):
        self.run("ip", "-batch", "-", stdin="\n".join(commands) + "\n")

    def drop(self, match):
        """Drop what this host sends, if it matches that nftables expression."""
        rules = f"table ip own {{ chain out {{ type filter hook output priority filter; {match} drop\n}}\n}}"
        self.run("nft", "-f", "-", stdin=rules)


class NatLab:
    """A public segment to add hosts to, for the length of its `with` block."""

    def __init__(self, public=PUBLIC):
        self.public = public
        self._numbers = count(1)

    def __enter__(self):
        if not is_sealed():
            raise RuntimeError("the lab must start in a namespace that has only loopback")
        with ExitStack() as cleanup:
            self.switch = Host(cleanup)  # its `public` bridge sees everything
            self.switch.ip("link add public type bridge mcast_snooping 0", "link set public up")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def host(self, kind="none"):
        """Add a host, behind a router of its own unless `kind` is none."""
        edge, number = Host(self._cleanup), next(self._numbers)
        edge.address = edge.public_address = f"{self.public}.{number}"
        self.switch.ip(
            f"link add port{number} type veth peer name wan netns {edge.pid}",
            f"link set port{number} master public up",
        )
        edge.ip(f"address add {edge.address}/24 dev wan", "link set wan up")
        if kind == "none":
            return edge
        edge.lan, edge.members = f"192.168.{number}", count(2)
        edge.ip("link add lan type bridge", f"address add {edge.lan}.1/24 dev lan", "link set lan up")
        edge.run("nft", "-f", "-", stdin=_rules(kind, f"{edge.lan}.2"))
        edge.run("sysctl", "-qew", "net.ipv4.ip_forward=1", "net.bridge.bridge-nf-call-iptables=0")
        return self.behind(edge)

    def behind(self, router):
        """Add a host to a router's LAN."""
        host, number = Host(self._cleanup), next(router.members)
        host.address, host.public_address, host.router = f"{router.lan}.{number}", router.address, router
        router.ip(
            f"link add jack{number} type veth peer name eth0 netns {host.pid}",
            f"link set jack{number} master lan up",
        )
        host.ip(
            f"address add {host.address}/24 dev eth0",
            "link set eth0 up",
            f"route add {self.public}.0/24 via {router.lan}.1",
        )
        return host

    def renumber(self, edge):
        """Give a public host, or a router, another public address in place of its own."""
        old, edge.address = edge.address, f"{self.public}.{next(self._numbers)}"
        edge.public_address = edge.address
        edge.ip(f"address del {old}/24 dev wan", f"address add {edge.address}/24 dev wan")

    def make_strangers(self, one, other):
        """Drop the DHT's datagrams between two hosts, or in so small a network those would open the holes."""
        for here, there in ((one, other), (other, one)):
            here.drop(f"ip daddr {there.public_address} meta l4proto udp @th,64,8 0xa4")
