"""Whole nodes on a path that loses nothing, but delivers a few datagrams late."""

from random import Random

import anyio
import pytest

import a2al
from tests.support.agents import open_agent

BODY = bytes(10_000_000)


async def download(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": BODY})


class Delayer:
    """Makes transports on which a share of the datagrams leave 2 ms late."""

    def __init__(self, network, group):
        self.share = 0.0
        self.random = Random(0)
        self._network = network
        self._group = group

    def transport(self):
        async def send_late(datagram, address):
            await anyio.sleep(0.002)
            send([datagram], address)

        def send_most(datagrams, address):
            punctual = []
            for datagram in datagrams:
                if self.random.random() < self.share:
                    self._group.start_soon(send_late, datagram, address)
                else:
                    punctual.append(datagram)
            send(punctual, address)

        transport = self._network.transport()
        send, transport.send = transport.send, send_most
        return transport


@pytest.mark.slow
async def test_one_late_datagram_in_a_hundred_hardly_slows_a_large_response(network):
    async def seconds_to_fetch(name):
        caller, began = await near.agent(name), anyio.current_time()
        assert len((await caller.fetch(bob.aid, "/", timeout=None)).content) == len(BODY)
        return anyio.current_time() - began

    network.delay_s = 0.02
    async with anyio.create_task_group() as group:
        delayer = Delayer(network, group)
        async with (
            a2al.Node(transport=delayer.transport()) as far,
            a2al.Node(transport=delayer.transport(), bootstrap=far.address) as near,
        ):
            bob = await open_agent(far, app=download)
            punctual_s = await seconds_to_fetch("punctual")
            delayer.share = 0.01
            late_s = [await seconds_to_fetch(f"late-{number}") for number in range(2)]
            print(f"{punctual_s:.2f} s with none late, and at most {max(late_s):.2f} s with 1% late")
            assert max(late_s) <= 2 * punctual_s
            delayer.share = 0
        group.cancel_scope.cancel()
