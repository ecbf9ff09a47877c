"""What runs in the NAT lab: our nodes, a2ald, coturn and miniupnpd. Every call here blocks."""

import json
import multiprocessing
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.procs import remote_node
from tests.support.reference import Reference

PORT = 4121
USER, PASSWORD, SECRET = "lab", "sesame", "shared-secret"


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} did not come true")
        time.sleep(0.02)
    return value


class Remote:
    """One of our nodes, in a process of its own on a host. Its methods are those of `RemoteNode`.

    `env` has variables to add to the process's environment.
    """

    def __init__(self, host, backend="asyncio", env=None):
        self.host, self.address = host, f"{host.public_address}:{PORT}"
        self._pipe, far_end = multiprocessing.Pipe()
        host.call_at_close(self._pipe.close)
        with far_end:
            self.process = host.fork(remote_node.run, far_end, backend, env or {})

    def __getattr__(self, name):
        return partial(self._call, name)

    def start(self, *seeds, port=PORT, agent=True, **options):
        self.open(listen=f":{port}", bootstrap=[getattr(seed, "address", seed) for seed in seeds], **options)
        self.aid = agent and self.agent()
        return self

    def begin(self, name, *arguments, **options):
        """Start a call, whose result `finish` waits for."""
        self._pipe.send(json.dumps([name, arguments, options], default=str))

    def finish(self):
        try:
            return json.loads(self._pipe.recv())
        except EOFError:
            raise AssertionError("the node's process has ended") from None

    def _call(self, name, *arguments, **options):
        self.begin(name, *arguments, **options)
        return self.finish()


def network_of(lab, *hosts, seeds=2, **options):
    """Seeds, and then a node on each host, by turns on trio and asyncio. The first two are strangers."""
    lab.make_strangers(*hosts[:2])
    public = [Remote(lab.host()) for _ in range(seeds)]
    nodes = [Remote(host, ["trio", "asyncio"][number % 2]) for number, host in enumerate(hosts)]
    for seed in public:
        seed.start(*public, agent=False)
    return public, *(node.start(*public, **options) for node in nodes)


def befriend(alice, bob):
    assert alice.add(bob.invite()) == "mutual"


class Away:
    """An a2ald on a host, with an agent whose service answers any GET."""

    def __init__(self, stack, host, seeds, settings=""):
        self.host, self.address = host, f"{host.public_address}:{PORT}"
        seeds = [seed.address for seed in seeds] or [self.address]
        self._reference = Reference(seeds, port=PORT, settings=settings)
        with host.inside():
            stack.enter_context(self._reference)

    def __getattr__(self, name):
        def call(*arguments, **options):
            with self.host.inside():
                return getattr(self._reference, name)(*arguments, **options)

        return call

    def serve(self, stack):
        self.aid = self.agent(stack.enter_context(web_server(self.host, lambda _: (200, b"a2ald"))))
        return self.aid


@contextmanager
def web_server(host, respond):
    """Yield the port of a server on the host's loopback. `respond` gives a request's status and body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = respond(self)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with host.inside():
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    thread = threading.Thread(target=server.serve_forever, args=[0.02])
    thread.start()
    try:
        yield server.server_port
    finally:
        server.shutdown()
        thread.join()
        server.server_close()


def is_listening(host, address):
    with host.inside(), socket.socket() as probe:
        return probe.connect_ex(address) == 0


def coturn(host, folder, *options, hmac=False, certificate=None):
    """STUN and TURN at port 3478, and with a certificate TLS at 5349. Return the process."""
    access = (
        ["--use-auth-secret", f"--static-auth-secret={SECRET}"]
        if hmac
        else ["-a", f"--user={USER}:{PASSWORD}"]
    )
    tls = [f"--cert={certificate}", f"--pkey={certificate}"] if certificate else ["--no-tls"]
    files = [f"--db={folder}/turn.db", f"--pidfile={folder}/turn.pid", f"--log-file={folder}/turn.log"]
    # It ends an allocation that sends to an address with no route, as a2ald's do to LAN candidates.
    places = ["-L", host.address, "-E", host.address, "--denied-peer-ip=192.168.0.0-192.168.255.255"]
    plain = ["-n", "--no-cli", "--no-dtls", "--realm=lab", "--relay-threads=1", "--simple-log"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = host.spawn("turnserver", *plain, *access, *tls, *files, *places, *options, **quiet)
    wait_until(lambda: is_listening(host, (host.address, 5349 if certificate else 3478)))
    return process


def miniupnpd(router, folder, protocol):
    """Have a router map ports by "upnp" or by "natpmp"."""
    router.run("nft", "-f", "-", stdin=_MAPPING_CHAINS)
    switches = "".join(
        f"enable_{name}={'yes' if name == protocol else 'no'}\n" for name in ("upnp", "natpmp")
    )
    (settings := folder / "miniupnpd.conf").write_text(
        f"ext_ifname=wan\nlistening_ip=lan\nhttp_port=5000\nipv6_disable=yes\nsecure_mode=yes\n{switches}"
        "uuid=00000000-0000-4000-8000-000000000001\nupnp_table_name=mapping\nupnp_nat_table_name=mapping\n"
        "allow 1024-65535 192.168.0.0/16 1024-65535\n"
    )
    with (folder / "miniupnpd.log").open("w") as log:
        router.spawn(
            "miniupnpd", "-d", "-f", settings, "-P", folder / "miniupnpd.pid", stdout=log, stderr=log
        )
    wait_until(lambda: f":{1900 if protocol == 'upnp' else 5351} " in router.run("ss", "-uln"))


def mappings(router):
    listed = router.run("nft", "list", "chain", "inet", "mapping", "prerouting_miniupnpd")
    return [line.split()[-1] for line in listed.splitlines() if "dnat" in line]


_MAPPING_CHAINS = """table inet mapping {
    chain miniupnpd {
    }
    chain prerouting_miniupnpd {
    }
    chain postrouting_miniupnpd {
    }
    chain prerouting { type nat hook prerouting priority -101; jump prerouting_miniupnpd
    }
}"""
