"""How many round trips each common action takes between two of our nodes. Virtual time makes them exact."""

from contextlib import asynccontextmanager

import anyio
import pytest

import a2al
from tests.support.agents import nodes, open_agent, sink

pytestmark = pytest.mark.slow

ROUND_TRIP_S = 0.1
FAR_NATS = pytest.mark.parametrize("far_nat", ["none", "port-restricted"])


async def round_trips(action):
    """Count to the nearest half, on a network that has fallen quiet."""
    await anyio.sleep(1)
    began = anyio.current_time()
    await action
    return round(2 * (anyio.current_time() - began) / ROUND_TRIP_S) / 2


@asynccontextmanager
async def strangers(network, far_nat="port-restricted", **options):
    """A caller behind NAT, and a service that it has never called."""
    network.delay_s = ROUND_TRIP_S / 2
    async with nodes(network, 3), network.node(nat=far_nat) as far:
        bob = await open_agent(far, app=sink, **options)
        await anyio.sleep(30)
        async with network.node(nat="port-restricted") as near:
            yield await near.agent("alice"), bob, near


async def post(caller, service, size=2):
    assert (await caller.fetch(service.aid, "/", content=bytes(size))).text == str(size)


async def note(sender, recipient, file=None):
    await sender.notes.send(recipient.aid, "hello", file=file)
    message = await recipient.inbox.receive()
    assert message.text == "hello"
    if file:
        assert (await recipient.objects.get(message.file)).read_bytes() == file
    await message.done()


@pytest.mark.parametrize(("far_nat", "expected"), [("none", 3), ("port-restricted", 4.5)])
async def test_a_first_post_and_one_after_ten_idle_minutes(network, far_nat, expected):
    async with strangers(network, far_nat) as (alice, bob, near):
        assert await round_trips(post(alice, bob)) == expected
        await anyio.sleep(600)
        assert bob.aid not in [connection.peer for connection in (await near.status()).connections]
        assert await round_trips(post(alice, bob)) == expected


@FAR_NATS
async def test_warm_calls(network, far_nat):
    async with strangers(network, far_nat) as (alice, bob, _):
        await post(alice, bob)
        assert await round_trips(alice.fetch(bob.aid, "/")) == 1
        assert await round_trips(post(alice, bob)) == 1
        async with alice.http_client() as client:
            assert await round_trips(client.post(f"a2al://{bob.aid}/", json={})) == 1
        assert await round_trips(post(alice, bob, 200_000)) == 4


@FAR_NATS
@pytest.mark.usefixtures("files_are_fetched")
async def test_notes_files_and_calls_back_use_the_connection_of_a_call(network, far_nat):
    async with strangers(network, far_nat) as (alice, bob, near):
        await post(alice, bob)
        assert await round_trips(note(alice, bob)) == 0.5
        assert await round_trips(note(bob, alice)) == 0.5
        assert await round_trips(note(bob, alice, file=bytes(1000))) == 1.5
        await alice.access.allow(bob.aid)
        await alice.serve(sink)
        assert await round_trips(post(bob, alice)) == 1
        assert [one.peer for one in (await near.status()).connections].count(bob.aid) == 1


async def test_a_node_that_could_restart_without_a_trace_admits_a_post_first_unless_it_was_just_heard(
    network,
):
    async with strangers(network, identity=a2al.Identity.generate()) as (alice, bob, _):

        async def two_posts():
            await post(alice, bob)
            await post(alice, bob)

        await post(alice, bob)
        assert await round_trips(two_posts()) == 2 + 1


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_an_answer_follows_a_caller_whose_address_has_just_changed(network, method):
    async with strangers(network, "none") as (alice, bob, near):

        async def move_and_call():
            network.renumber(near)
            assert (await alice.fetch(bob.aid, "/", method=method)).text == "0"

        await post(alice, bob)
        await anyio.sleep(5)
        assert await round_trips(move_and_call()) <= 4
