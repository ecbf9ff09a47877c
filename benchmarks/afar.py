"""Calls over a long link. This module, as a process, is the link: it carries packets between two hosts."""

import asyncio
import fcntl
import heapq
import math
import os
import select
import struct
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from random import Random

from benchmarks import files, theirs
from benchmarks.rounds import BACKENDS, compare, figures_of, medians, ratio, serving
from benchmarks.workload import POSTED, measure_afar
from tests.support.natlab import PUBLIC, Host, inside
from tests.support.reference import Reference

ROUND_TRIP_S = 0.04
BYTES_PER_S = 100e6 / 8
QUEUE_S = ROUND_TRIP_S  # what would wait longer than this for the wire is dropped
# These two are by the chance of loss, each way.
STREAM_BYTES = {0: 32 * 2**20, 0.01: 2 * 2**20}
OBJECT_BYTES = {0: 64 * 2**20, 0.01: 16 * 2**20}
LATE_SHARE = 0.01  # of the packets, each way, where the link reorders
LATE_S = 0.002
ROWS = {
    "first_ms": ("First POST to a new peer, ms", 0),
    "warm_ms": ("Warm POST, p50, ms", 1),
    "mb_per_s": ("One stream, MB/s", 2),
    "object_mb_per_s": ("One object, MB/s", 2),
}
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def open_tun(pid):
    with inside(pid):
        tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH", b"wan", _TUN_WITHOUT_HEADER))
    return tun


def carry(loss, late_share, *pids):
    one, other = (open_tun(int(pid)) for pid in pids)
    across, random = {one: other, other: one}, Random()
    wires, free_at = {tun: [] for tun in across}, dict.fromkeys(across, 0.0)
    print("ready", flush=True)
    while True:
        due = min((wire[0][0] for wire in wires.values() if wire), default=time.monotonic() + 1)
        readable, _, _ = select.select(across, [], [], max(0, due - time.monotonic()))
        now = time.monotonic()
        for tun in readable:
            packet = os.read(tun, 2048)
            if random.random() >= float(loss) and free_at[tun] < now + QUEUE_S:
                free_at[tun] = max(free_at[tun], now) + len(packet) / BYTES_PER_S
                late_s = LATE_S if random.random() < float(late_share) else 0
                heapq.heappush(wires[tun], (free_at[tun] + ROUND_TRIP_S / 2 + late_s, packet))
        for tun, wire in wires.items():
            while wire and wire[0][0] <= now:
                os.write(across[tun], heapq.heappop(wire)[1])


@contextmanager
def linked(loss=0, late_share=0):
    with ExitStack() as stack:
        hosts = Host(stack), Host(stack)
        stack.enter_context(serving(__name__, loss, late_share, *(host.pid for host in hosts)))
        for number, host in enumerate(hosts, 1):
            host.address = f"{PUBLIC}.{number}"
            host.ip(f"address add {host.address}/24 dev wan", "link set wan txqueuelen 5000 up")
        yield hosts


def our_round(loss, backend):
    module = "benchmarks.ours"
    with linked(loss) as (near, far):
        with serving(module, backend, "serve", far.address, host=far) as (_, words), near.inside():
            figures = figures_of(module, backend, "afar", near.address, STREAM_BYTES[loss], *words)
        holding = serving(files.__name__, backend, "serve", far.address, OBJECT_BYTES[loss], host=far)
        with holding as (_, words), near.inside():
            transfer = figures_of(files.__name__, backend, "afar", near.address, *words)
    return {**figures, "object_mb_per_s": transfer["mb_per_s"]}


def large_response_s(late_share, backend):
    module = "benchmarks.ours"
    with linked(late_share=late_share) as (near, far):
        with serving(module, backend, "serve", far.address, host=far) as (_, [seed, web, _]), near.inside():
            return figures_of(module, backend, "large-afar", near.address, seed, web)["seconds"]


def their_round(loss):
    async def call():
        async with theirs.Caller(daemon, alice, bob) as caller:
            return await measure_afar(await caller.new_fetcher(POSTED), caller.push, STREAM_BYTES[loss])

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
            figures = asyncio.run(call())
        transfer = files.their_transfer(server, daemon, OBJECT_BYTES[loss], far.inside, near.inside)
    return {**figures, "object_mb_per_s": transfer["mb_per_s"]}


def report(count):
    """It takes half the rounds, since each is long, and the link matters more than the machine."""
    for loss in STREAM_BYTES:
        if loss:
            print()
        print(f"With {loss:.0%} loss:\n")
        compare(math.ceil(count / 2), partial(their_round, loss), partial(our_round, loss), ROWS)


def report_reordering(count):
    late_title = f"{LATE_SHARE:.0%} of datagrams {LATE_S * 1e3:.0f} ms late"
    print(f"| A 10 MB response, s | None late | {late_title} | ratio |\n|---|--:|--:|--:|")
    for backend in BACKENDS:
        rounds = [
            {share: large_response_s(share, backend) for share in (0, LATE_SHARE)} for _ in range(count)
        ]
        in_order, late = medians(rounds).values()
        print(f"| {backend} | {in_order:.2f} | {late:.2f} | {ratio(late, in_order)} |", flush=True)


if __name__ == "__main__":
    carry(*sys.argv[1:])
