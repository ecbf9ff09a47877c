"""A POST goes out before it is admitted. It must never run twice, and must survive its peer's restart."""

import random
import shutil
from collections import Counter
from contextlib import asynccontextmanager, suppress

import anyio
import httpx2
import pytest

import a2al
from a2al.core.quic import withdrawal
from tests.support import limits
from tests.support.agents import elsewhere, nodes, open_agent, until

pytestmark = pytest.mark.slow


class Ledger:
    """An app that notes the path of each request that it runs, and calls `on_run` before it answers."""

    def __init__(self):
        self.runs = []
        self.on_run = lambda: None

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            self.runs.append(scope["path"])
            self.on_run()
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": scope["path"].encode()})


def drop_sent(node):
    """Lose all that a node sends from now on."""
    node._settings.transport.send = lambda datagrams, address: None


def hold_back(node):
    """Keep what a node sends on the connections that it has now, as if their path had broken."""
    held = []
    for connection in node._services.quic.machine.connections:
        engine = connection._engine
        engine.take_datagrams = lambda take=engine.take_datagrams: held.extend(take()) or []
    return held


def deliver(node, held):
    assert held
    for datagrams, address in held:
        node._settings.transport.send(datagrams, address)


@asynccontextmanager
async def caller(network):
    network.delay_s = 0.02
    async with nodes(network, 2), network.node() as near:
        yield await near.agent("alice"), near


async def post(alice, bob, path):
    assert (await alice.fetch(bob.aid, path, content=b"x")).text == path


@pytest.mark.parametrize("where", ["same port", "another port", "another network"])
async def test_a_post_succeeds_unnoticed_after_a_restart(network, tmp_path, where):
    app = Ledger()
    async with caller(network) as (alice, _):
        async with network.node(tmp_path) as far:
            await post(alice, await open_agent(far, app=app), "/before")
            await anyio.sleep(1)
            network.kill(far)
        again = network.node(tmp_path, port=4122 if where == "another port" else 4121)
        if where == "another network":
            network.move(again)
        async with again:
            bob = await open_agent(again, app=app)
            with anyio.fail_after(1.5):
                await post(alice, bob, "/after")
    assert app.runs == ["/before", "/after"]


async def test_a_post_succeeds_unnoticed_after_a_node_with_no_folder_restarts_elsewhere(network):
    app, identity = Ledger(), a2al.Identity.generate()
    async with caller(network) as (alice, _):
        async with network.node() as far:
            await post(alice, await open_agent(far, app=app, identity=identity), "/before")
            await anyio.sleep(1)
            network.kill(far)
        async with network.node() as again:
            await post(alice, await open_agent(again, app=app, identity=identity), "/after")
    assert app.runs == ["/before", "/after"]


async def test_a_post_succeeds_unnoticed_after_a_restart_on_the_same_port_with_a_new_folder(
    network, tmp_path
):
    app = Ledger()
    async with caller(network) as (alice, _):
        async with network.node(tmp_path) as far:
            bob = await open_agent(far, app=app)
            await post(alice, bob, "/before")
            await anyio.sleep(1)
            network.kill(far)
        shutil.rmtree(tmp_path)
        async with network.node(tmp_path) as again:
            await post(alice, await open_agent(again, app=app, identity=bob.identity), "/after")
    assert app.runs == ["/before", "/after"]


async def expect_lost(alice, bob, path, match="may have acted on it"):
    with pytest.raises(a2al.ConnectionLost, match=match):
        await post(alice, bob, path)


@pytest.mark.parametrize("caller_slept", [False, True])
async def test_a_post_that_ran_just_before_a_crash_is_not_sent_to_the_restarted_node(
    network, tmp_path, caller_slept
):
    app = Ledger()
    async with caller(network) as (alice, near), anyio.create_task_group() as group:
        async with network.node(tmp_path) as far:
            bob = await open_agent(far, app=app)
            await post(alice, bob, "/before")
            drop_sent(far)
            group.start_soon(expect_lost, alice, bob, "/once")
            await until(lambda: "/once" in app.runs)
            network.kill(far)
        async with network.node(tmp_path) as again:
            if caller_slept:  # for an hour, which its monotonic clock missed and the peer has been up for
                network.set_clock(near, 3600)
                again._services.quic.machine.history._complete_since -= 1800
            await open_agent(again, app=app)
            await anyio.sleep(15)
            await post(alice, bob, "/next")
    assert app.runs == ["/before", "/once", "/next"]


@pytest.mark.parametrize("other", ["a node with the same identity", "a copy of the folder"])
async def test_a_post_is_not_moved_to_another_node_of_the_same_agent(network, tmp_path, other):
    app = Ledger()
    async with caller(network) as (alice, _), network.node(tmp_path / "first") as far:
        bob = await open_agent(far, app=app)
        await post(alice, bob, "/before")
        if other == "a copy of the folder":
            await far.backup(tmp_path / "second")
        async with network.node(tmp_path / "second") as second:
            await open_agent(second, app=app, identity=bob.identity)
            drop_sent(far)
            await expect_lost(alice, bob, "/once", match="answers for it now")
    assert app.runs.count("/once") == 1


async def test_a_post_on_a_broken_path_is_withdrawn_and_does_not_run_when_it_arrives_late(network):
    app = Ledger()
    async with caller(network) as (alice, near), network.node() as far:
        bob = await open_agent(far, app=app)
        await post(alice, bob, "/before")
        held = hold_back(near)
        with anyio.fail_after(1.5):
            async with anyio.create_task_group() as group:
                group.start_soon(post, alice, bob, "/once")
                await anyio.sleep(0.1)
                request = list(held)  # without the reset that follows it
        deliver(near, request)
        await anyio.sleep(1)
    assert app.runs == ["/before", "/once"]


async def test_a_post_whose_answer_is_held_up_is_waited_for(network):
    app = Ledger()
    async with caller(network) as (alice, near), network.node() as far, anyio.create_task_group() as group:
        bob = await open_agent(far, app=app)
        await post(alice, bob, "/before")
        held = hold_back(far)
        group.start_soon(post, alice, bob, "/once")
        await anyio.sleep(2)
        assert [one.peer for one in (await near.status()).connections].count(bob.aid) == 2
        deliver(far, held)
        await anyio.sleep(1)
    assert app.runs == ["/before", "/once"]


@pytest.mark.limit("Closed connections remembered")
@pytest.mark.parametrize(("was_seen", "remembered"), [(False, 4096), (True, 4096), (True, 0)])
async def test_a_post_on_a_connection_that_the_peer_has_dropped(network, monkeypatch, was_seen, remembered):
    limits.lower(monkeypatch, withdrawal, "CLOSED_REMEMBERED", 4096, remembered)
    app = Ledger()
    async with caller(network) as (alice, _), network.node() as far:
        bob = await open_agent(far, app=app)
        await post(alice, bob, "/before")
        await anyio.sleep(1)
        hold_back(far)

        def close_unheard():
            for connection in far._services.quic.machine.connections:
                connection.close("this is lost")

        if was_seen:
            app.on_run = close_unheard
            await expect_lost(alice, bob, "/once")
        else:
            close_unheard()
            await post(alice, bob, "/once")
    assert app.runs == ["/before", "/once"]


async def test_a_post_that_crosses_the_peers_clean_close_goes_to_its_next_run(network, tmp_path):
    app = Ledger()
    async with caller(network) as (alice, _), anyio.create_task_group() as group:
        async with elsewhere(network, tmp_path) as (far, close):
            bob = await open_agent(far, app=app)
            await post(alice, bob, "/before")
            await close()
            group.start_soon(post, alice, bob, "/after")  # the close is still on its way
        await anyio.sleep(1)
        async with network.node(tmp_path) as again:
            await open_agent(again, app=app)
            await until(lambda: "/after" in app.runs)
            await anyio.sleep(1)
    assert app.runs == ["/before", "/after"]


@pytest.mark.parametrize("why", ["denied", "stopped"])
async def test_a_post_that_is_cut_after_its_admission_was_lost_is_not_taken_for_refused(network, why):
    async def app(scope, receive, send):
        running.set()
        await anyio.sleep_forever()

    running = anyio.Event()
    async with caller(network) as (alice, _), network.node() as far, anyio.create_task_group() as group:
        bob = await open_agent(far, app=None)
        await bob.serve(app, lifespan=False)
        await alice.wait_for(bob.aid)
        await anyio.sleep(1)
        drop_sent(far)
        group.start_soon(expect_lost, alice, bob, "/once", "withdrawn our access|stopped serving")
        await running.wait()
        del far._settings.transport.send
        await (bob.access.deny(alice.aid) if why == "denied" else bob._services.service.stop(grace_s=0))
        await anyio.sleep(1)


async def test_a_client_is_not_told_that_it_failed_to_connect_when_its_node_closes_under_a_post(network):
    async def post_and_fail(client):
        with pytest.raises(httpx2.ReadError):
            await client.post(f"a2al://{bob.aid}/once")

    app = Ledger()
    async with network.node() as far, anyio.create_task_group() as group:
        bob = await open_agent(far, app=app)
        async with network.node() as near:
            alice = await near.agent("alice")
            await post(alice, bob, "/before")
            drop_sent(far)
            group.start_soon(post_and_fail, alice.http_client())
            await until(lambda: "/once" in app.runs)


async def test_errors_that_invite_another_try_are_not_raised_for_a_post_that_has_left(network):
    app = Ledger()
    async with caller(network) as (alice, _), network.node() as far:
        bob = await open_agent(far, app=app)
        await post(alice, bob, "/before")
        drop_sent(far)
        async with alice.http_client(timeout=2) as client, anyio.create_task_group() as group:
            group.start_soon(expect_lost, alice, bob, "/fetched")
            with pytest.raises(httpx2.ReadTimeout):
                await client.post(f"a2al://{bob.aid}/posted")
        with pytest.raises(a2al.PeerUnreachable):  # the connection is known to be silent by now
            await post(alice, bob, "/unsent")
    assert sorted(app.runs) == ["/before", "/fetched", "/posted"]


async def test_no_post_runs_twice_among_losses_crashes_and_moves(network, tmp_path):
    app, rng, answered = Ledger(), random.Random(1), []

    async def keep_posting(name):
        for number in range(10_000):
            with suppress(a2al.ConnectionLost):
                try:
                    await post(alice, bob, f"/{name}{number}")
                    answered.append(f"/{name}{number}")
                except (a2al.PeerUnreachable, a2al.NotServing):
                    refused.append(f"/{name}{number}")
            await anyio.sleep(rng.uniform(0, 0.5))

    refused = []
    async with caller(network) as (alice, near), anyio.create_task_group() as group:
        for run in range(12):
            async with network.node(tmp_path) as far:
                bob = await open_agent(far, app=app)
                network.loss, network.duplicates, network.jitter_s = 0.25, 0.05, 0.05
                for name in "abc" * (run == 0):
                    group.start_soon(keep_posting, name)
                await anyio.sleep(rng.uniform(2, 6))
                if run % 4 == 3:
                    network.move(near)
                await anyio.sleep(rng.uniform(0, 2))
                network.kill(far)
        group.cancel_scope.cancel()
    counts = Counter(app.runs)
    assert len(answered) > 100
    assert max(counts.values()) == 1
    assert counts.keys().isdisjoint(refused)
