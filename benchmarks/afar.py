"""Calls over a long link. This module, as a process, is the link: it carries packets between two hosts."""

import asyncio
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial
from random import Random

from benchmarks import theirs
from benchmarks.rounds import compare, figures_of, serving
from benchmarks.workload import measure_afar
from tests.support.natlab import PUBLIC, Host, inside
from tests.support.reference import Reference

ROUND_TRIP_S = 0.04
BYTES_PER_S = 100e6 / 8
QUEUE_S = ROUND_TRIP_S  # what would wait longer than this for the wire is dropped
BULK_BYTES = {0: 64 * 2**20, 0.01: 4 * 2**20}  # by the chance of loss, each way
ROWS = {
    "first_ms": ("First call to a new peer, ms", 0),
    "warm_ms": ("Warm call, p50, ms", 1),
    "mb_per_s": ("One stream, MB/s", 2),
}
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def open_tun(pid):
    with inside(pid):
        tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH", b"wan", _TUN_WITHOUT_HEADER))
    return tun


def carry(loss, *pids):
    one, other = (open_tun(int(pid)) for pid in pids)
    across, random = {one: other, other: one}, Random()
    wires, free_at = {tun: deque() for tun in across}, dict.fromkeys(across, 0.0)
    print("ready", flush=True)
    while True:
        due = min((wire[0][0] for wire in wires.values() if wire), default=time.monotonic() + 1)
        readable, _, _ = select.select(across, [], [], max(0, due - time.monotonic()))
        now = time.monotonic()
        for tun in readable:
            packet = os.read(tun, 2048)
            if random.random() >= float(loss) and free_at[tun] < now + QUEUE_S:
                free_at[tun] = max(free_at[tun], now) + len(packet) / BYTES_PER_S
                wires[tun].append((free_at[tun] + ROUND_TRIP_S / 2, packet))
        for tun, wire in wires.items():
            while wire and wire[0][0] <= now:
                os.write(across[tun], wire.popleft()[1])


@contextmanager
def linked(loss):
    with ExitStack() as stack:
        hosts = Host(stack), Host(stack)
        stack.enter_context(serving(__name__, loss, *(host.pid for host in hosts)))
        for number, host in enumerate(hosts, 1):
            host.address = f"{PUBLIC}.{number}"
            host.ip(f"address add {host.address}/24 dev wan", "link set wan txqueuelen 5000 up")
        yield hosts


def our_round(loss, backend):
    module = "benchmarks.ours"
    with linked(loss) as (near, far), serving(module, backend, "serve", far.address, host=far) as (_, words):
        with near.inside():
            return figures_of(module, backend, "afar", near.address, BULK_BYTES[loss], *words)


def their_round(loss):
    async def call():
        async with theirs.Caller(daemon, alice, bob) as caller:
            return await measure_afar(await caller.new_fetcher(), caller.push, BULK_BYTES[loss])

    with linked(loss) as (near, far), ExitStack() as stack:
        _, [port] = stack.enter_context(serving(theirs.__name__, host=far))
        seed = f"{far.address}:4121"
        server = Reference([seed], port=4121, settings=f'fallback_host = "{far.address}"')
        daemon = Reference([seed], port=4121, settings=f'fallback_host = "{near.address}"')
        with far.inside():
            stack.enter_context(server)
        with near.inside():
            stack.enter_context(daemon)
            theirs.wait_until_joined(daemon)
            alice = daemon.agent()
        with far.inside():
            bob = server.agent(int(port))
        with near.inside():
            return asyncio.run(call())


def report(count):
    for loss in BULK_BYTES:
        print(f"With {loss:.0%} loss:\n")
        compare(min(count, 5), partial(their_round, loss), partial(our_round, loss), ROWS)
        print()


if __name__ == "__main__":
    carry(*sys.argv[1:])
