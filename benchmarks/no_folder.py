"""What inbox copies add to a note's delivery, for an agent whose key outlives a node with no data folder."""

import time
from contextlib import AsyncExitStack
from statistics import median

import anyio

import a2al
import a2al.testing

HOLDERS = 4
NOTES = 50
BODY = bytes(200)
ROUND_TRIP_S = 0.1


async def times_ms(make_node, clock, *, has_copies, finishes_at_once):
    """The median times from `send` until a consumer has the note, and until its sender has the receipt."""
    to_consumer, to_receipt = [], []

    async def consume(began):
        message = await bob.inbox.receive()
        to_consumer.append(clock() - began)
        if finishes_at_once:
            await message.done()

    async with AsyncExitStack() as stack:
        nodes = []
        for _ in range(HOLDERS + 2):
            nodes.append(await stack.enter_async_context(make_node([node.address for node in nodes])))
        alice = await nodes[-2].agent("alice")
        bob = await nodes[-1].agent("bob", identity=a2al.Identity.generate() if has_copies else None)
        for _ in range(NOTES):
            async with anyio.create_task_group() as group:
                began = clock()
                group.start_soon(consume, began)
                await (await alice.notes.send(bob.aid, BODY)).wait()
                to_receipt.append(clock() - began)
            await anyio.sleep(0.02)
    return median(to_consumer) * 1e3, median(to_receipt) * 1e3


def on_loopback(**options):
    def make_node(seeds):
        return a2al.Node(listen="127.0.0.1:0", bootstrap=seeds)

    return anyio.run(lambda: times_ms(make_node, time.perf_counter, **options))


def in_virtual_time(**options):
    async def measure(network):
        network.delay_s = ROUND_TRIP_S / 2
        return await times_ms(lambda seeds: network.node(), anyio.current_time, **options)

    return a2al.testing.run(measure)


def report(count):
    rows = {
        "A generated key, so no copies": {"has_copies": False, "finishes_at_once": False},
        "`identity=`, done at once": {"has_copies": True, "finishes_at_once": True},
        "`identity=`, not yet done": {"has_copies": True, "finishes_at_once": False},
    }
    print("| p50, ms | Loopback: taken | Loopback: `delivered` | 100 ms: taken | 100 ms: `delivered` |")
    print("|---|--:|--:|--:|--:|")
    for title, options in rows.items():
        taken, delivered = map(median, zip(*(on_loopback(**options) for _ in range(count)), strict=True))
        far_taken, far_delivered = in_virtual_time(**options)
        print(f"| {title} | {taken:.1f} | {delivered:.1f} | {far_taken:.0f} | {far_delivered:.0f} |")
