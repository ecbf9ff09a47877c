"""Test agents through a partition and an hour of waiting, in a moment, with no socket."""

import anyio

import a2al
import a2al.testing


async def echo(stream):
    async for data in stream:
        await stream.send(data)


async def story(network):
    network.loss, network.delay_s = 0.02, 0.04
    async with network.node() as first, network.node() as second:
        bob, alice = await first.agent("bob"), await second.agent("alice")
        await bob.access.allow(alice.aid)
        await bob.serve_streams(echo)

        network.partition(first)
        try:
            await alice.connect(bob.aid)
        except a2al.A2ALError as error:
            print(type(error).__name__)
        await anyio.sleep(3600)
        network.heal()

        await alice.wait_for(bob.aid)
        async with await alice.connect(bob.aid) as stream:
            await stream.send(b"back again")
            print((await stream.receive()).decode())


a2al.testing.run(story, seed=7)
