"""Fetching an object in ranges: its speed on a lossy link, its fairness on a full one, and bad holders."""

from contextlib import AsyncExitStack, asynccontextmanager
from random import Random

import anyio
import pytest
from attrs import define

import a2al
from a2al._runtime.objects import disk
from a2al._runtime.objects.server import ObjectServer
from a2al.core.objects import wire
from tests.objects.test_objects import hand
from tests.support.agents import open_agent, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("files_are_fetched")]

MIB = 2**20
ROUND_TRIP_S = 0.04
DATA = Random(1).randbytes(16 * MIB)


@define
class Scene:
    """A fetcher, and holders on nodes of their own. `done` is how much `get` has reported."""

    home: a2al.Node
    fetcher: a2al.Agent
    nodes: list[a2al.Node]
    holders: list[a2al.Agent]
    done: int = 0

    async def offer(self, data):
        """Have every holder offer the object. The first one's reference is returned."""
        refs = [await hand(holder, self.fetcher, data) for holder in self.holders]
        return refs[0]

    async def get(self, ref):
        """Fetch it, and return the rate in MB/s."""
        start = anyio.current_time()
        await self.fetcher.objects.get(ref, progress=lambda done, _: setattr(self, "done", done))
        return ref.size / 1e6 / (anyio.current_time() - start)

    def connections(self):
        """Count those that are open to the holders, at both ends."""
        aids = {self.fetcher.aid} | {holder.aid for holder in self.holders}
        machines = [node._services.quic.machine for node in (self.home, *self.nodes)]
        ends = [one for machine in machines for one in machine.connections if one.local in aids]
        return sum(one.failure is None for one in ends) / 2

    async def most_added(self, work):
        """Run the work, and return the most connections that it had added at any moment."""

        async def watch():
            while True:
                counts.append(self.connections())
                await anyio.sleep(ROUND_TRIP_S / 2)

        counts = [self.connections()]
        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            await work
            group.cancel_scope.cancel()
        return max(counts) - counts[0]


@asynccontextmanager
async def afar(network, holders=1, *, near=None, far=None):
    """A scene on a long link, in which an object has come from each holder already."""
    network.delay_s = ROUND_TRIP_S / 2
    async with AsyncExitStack() as stack:
        for _ in range(2 if near or far else 0):
            await stack.enter_async_context(network.node())
        nodes = [await stack.enter_async_context(network.node(**far or {})) for _ in range(holders)]
        home = await stack.enter_async_context(network.node(**near or {}))
        scene = Scene(home, await home.agent("fetcher"), nodes, [await one.agent("holder") for one in nodes])
        for holder in scene.holders:
            await scene.fetcher.wait_for(holder.aid)
            await scene.fetcher.objects.get(await hand(holder, scene.fetcher, bytes(holder.aid)))
        await anyio.sleep(5)
        yield scene


@pytest.fixture
def served(monkeypatch):
    """Each holder's AID, once for every request for bytes that it has answered."""

    async def record(self, stream, request, reader):
        if request.wants_body:
            aids.append(stream.connection.local)
        await send(self, stream, request, reader)

    aids, send = [], ObjectServer._send
    monkeypatch.setattr(ObjectServer, "_send", record)
    return aids


@pytest.mark.scaled
@pytest.mark.limit("Connections for one object")
async def test_a_lossy_link_gives_four_times_what_one_connection_gets(network, scale):
    async def get():
        rates.append(await scene.get(ref))

    async with afar(network) as scene:
        ref, rates, before = await scene.offer(DATA[: scale(8, 16) * MIB]), [], scene.connections()
        network.shape(scene.home, down_kbit_s=100_000, queue_s=0.04)
        network.loss = 0.01
        assert await scene.most_added(get()) == 7
        print(f"{rates[0]:.1f} MB/s")
        assert rates[0] > 4 * 0.55
        await until(lambda: len(scene.home._services.quic.machine.connections) <= before + 1, 1)


async def test_a_small_object_takes_one_round_trip_and_a_clean_link_one_request(network, served):
    async with afar(network) as scene:
        small, large = await scene.offer(DATA[:5000]), await scene.offer(DATA[: 3 * MIB])
        served.clear()
        start = anyio.current_time()
        assert await scene.most_added(scene.get(small)) == 0
        assert anyio.current_time() - start == pytest.approx(ROUND_TRIP_S, abs=0.001)
        assert await scene.most_added(scene.get(large)) == 0
        assert len(served) == 2


@pytest.mark.parametrize(
    ("near", "far"),
    [
        ({"nat": "port-restricted"}, {"nat": "port-restricted"}),
        ({"nat": "symmetric", "turn": True}, {"nat": "symmetric"}),
        ({"nat": "symmetric"}, {"nat": "symmetric", "turn": True}),
    ],
    ids=["punched", "our relay", "their relay"],
)
async def test_more_connections_take_the_first_ones_way_through_nat(network, served, near, far):
    async with afar(network, near=near, far=far) as scene:
        ref = await scene.offer(DATA[: 3 * MIB])
        network.loss = 0.02
        assert await scene.most_added(scene.get(ref)) >= 3
        assert len(served) > 6


@pytest.mark.limit("Connections for one object")
async def test_only_one_of_a_nodes_fetches_adds_connections(network):
    async def get_all():
        async with anyio.create_task_group() as group:
            for ref in refs:
                group.start_soon(scene.get, ref)

    async with afar(network) as scene:
        refs = [await scene.offer(DATA[number : 3 * MIB]) for number in range(2)]
        network.loss = 0.02
        assert 3 <= await scene.most_added(get_all()) <= 7


async def test_ranges_cost_the_holder_one_hash_and_one_more_thread(network, served, monkeypatch):
    async def count_hash(reader):
        hashes.append(reader)
        return await hash(reader)

    async def note_worker(reader, *arguments, **options):
        workers.add(reader._worker)
        return await read(reader, *arguments, **options)

    hashes, hash, workers, read = [], disk.FileReader.hash, set(), disk.FileReader.read
    async with afar(network) as scene:
        ref = await scene.offer(DATA[: 3 * MIB])
        monkeypatch.setattr(disk.FileReader, "hash", count_hash)
        monkeypatch.setattr(disk.FileReader, "read", note_worker)
        network.loss = 0.02
        await scene.get(ref)
        assert (len(hashes), len(workers), len(served) > 6) == (1, 2, True)


async def test_a_cancelled_fetch_closes_its_connections_and_goes_on_until_it_loses_the_right(network):
    async def refused():
        with pytest.raises(a2al.ObjectUnavailable, match="does not share it"):
            await scene.fetcher.objects.get(ref, progress=lambda done, _: steps.append(done))

    async with afar(network) as scene:
        ref, before, steps = await scene.offer(DATA[: 8 * MIB]), scene.connections(), []
        network.loss = 0.02
        async with anyio.create_task_group() as group:
            group.start_soon(scene.get, ref)
            await until(lambda: scene.connections() >= before + 3 and scene.done)
            network.loss = 0
            group.cancel_scope.cancel()
        await until(lambda: scene.connections() == before, 1)
        network.loss = 0.02
        async with anyio.create_task_group() as group:
            group.start_soon(refused)
            await until(lambda: scene.connections() >= before + 3)
            await scene.holders[0].objects.remove(ref)
        assert steps[0] > scene.done


@pytest.mark.parametrize("manner", ["junk", "mute", "trickle", "gone", "no ranges"])
@pytest.mark.limit("Holders asked for one object")
async def test_a_bad_second_holder_does_not_keep_us_from_an_honest_one(network, monkeypatch, manner):
    async def misbehave(self, stream, request, reader):
        if stream.connection.local != scene.holders[1].aid:
            return await send(self, stream, request, reader)
        asked.append(request.wants_body)
        head, span = wire.write_head(request, reader.size, ROUND_TRIP_S)
        stream.write(head.replace(b"Accept-Ranges", b"X") if manner == "no ranges" else head)
        if request.wants_body and manner == "junk":
            stream.write(bytes(len(span)))
        elif request.wants_body:
            if manner == "gone":
                network.kill(scene.nodes[1])
            for position in span[::1000]:
                stream.write(DATA[position : position + 1000] * (manner == "trickle"))
                await anyio.sleep(0.5)
        return None

    send, asked = ObjectServer._send, []
    async with afar(network, 2) as scene:
        ref = await scene.offer(DATA[: 6 * MIB])
        monkeypatch.setattr(ObjectServer, "_send", misbehave)
        network.loss = 0.02
        with anyio.fail_after(16):
            assert (await scene.fetcher.objects.get(ref)).read_bytes() == DATA[: 6 * MIB]
        assert asked and any(asked) == (manner != "no ranges")


async def test_an_honest_holder_that_is_slow_to_begin_is_not_blamed_for_anothers_bytes(network, monkeypatch):
    async def serve(self, stream, request, reader):
        if stream.connection.local == scene.holders[0].aid:
            await anyio.sleep(3)
            return await send(self, stream, request, reader)
        head, span = wire.write_head(request, reader.size, ROUND_TRIP_S)
        stream.write(head + bytes(0 if span.start else 1000))
        await anyio.sleep(0.3)
        return stream.abort()

    send = ObjectServer._send
    async with afar(network, 2) as scene:
        ref = await scene.offer(DATA[:200_000])
        monkeypatch.setattr(ObjectServer, "_send", serve)
        assert (await scene.fetcher.objects.get(ref)).read_bytes() == DATA[:200_000]


async def test_a_mute_second_holder_does_not_keep_us_from_a_first_that_comes_back(network, monkeypatch):
    async def serve(self, stream, request, reader):
        if stream.connection.local == scene.holders[1].aid and request.wants_body:
            is_asked.set()
            await anyio.sleep(1000)
        await send(self, stream, request, reader)

    send, is_asked = ObjectServer._send, anyio.Event()
    async with afar(network, 2) as scene:
        ref = await scene.offer(DATA[: 6 * MIB])
        monkeypatch.setattr(ObjectServer, "_send", serve)
        network.loss = 0.02
        with anyio.fail_after(40):
            async with anyio.create_task_group() as group:
                group.start_soon(scene.get, ref)
                await is_asked.wait()
                network.cut(scene.home, scene.nodes[0])
                await anyio.sleep(10)
                network.heal()
        assert scene.done == ref.size


async def test_a_refusal_of_a_later_range_keeps_what_has_come(network):
    async def stop_sharing():
        await until(lambda: scene.done > MIB)
        await scene.holders[0].objects.remove(ref)

    async with afar(network) as scene, anyio.create_task_group() as group:
        ref = await scene.offer(DATA)
        network.loss = 0.02
        group.start_soon(stop_sharing)
        with pytest.raises(a2al.ObjectUnavailable, match=r"does not share it.* Calling again goes on"):
            await scene.get(ref)


async def test_two_holders_whose_own_links_are_full_both_give_parts(network, served):
    async with afar(network, 2) as scene:
        ref = await scene.offer(DATA[: 4 * MIB])
        for node in scene.nodes:
            network.shape(node, up_kbit_s=2000)
        assert await scene.get(ref) > 1.2 * 0.25
        assert served.count(scene.holders[1].aid) > 3


async def share_of_a_full_link(network, *, kbit_s, queue_s, is_late, holders, seconds):
    """Return how many times a competitor's bytes a fetch gets, while both are running."""

    async def pour(stream):
        while True:
            await stream.send(bytes(65_536))

    async def compete():
        nonlocal competed
        async with await scene.fetcher.connect(competitor.aid) as stream:
            await stream.send(b"go")
            async for data in stream:
                competed += len(data)

    competed = 0
    async with afar(network, holders) as scene, network.node() as node, anyio.create_task_group() as group:
        competitor = await open_agent(node, app=None)
        await competitor.serve_streams(pour)
        ref, before = await scene.offer(bytes(kbit_s * 125 * (seconds + 2))), scene.connections()
        network.shape(scene.home, down_kbit_s=kbit_s, queue_s=queue_s)
        if is_late:  # the fetch has its extra connections by then, from a spell of loss
            network.loss = 0.03
            group.start_soon(scene.get, ref)
            await until(lambda: scene.connections() >= before + 3)
            network.loss = 0
            group.start_soon(compete)
        else:
            group.start_soon(compete)
            await until(lambda: competed > kbit_s * 125 * 2)
            group.start_soon(scene.get, ref)
        done_before, competed_before = scene.done, competed
        await anyio.sleep(seconds)
        group.cancel_scope.cancel()
        return (scene.done - done_before) / (competed - competed_before)


@pytest.mark.scaled
@pytest.mark.parametrize("is_late", [False, True], ids=["competitor first", "competitor late"])
@pytest.mark.parametrize("queue_s", [0.005, 0.2], ids=["shallow", "deep"])
async def test_on_a_full_link_a_fetch_takes_at_most_twice_a_competitors_share(
    network, scale, queue_s, is_late
):
    share = await share_of_a_full_link(
        network, kbit_s=scale(8000, 25_000), queue_s=queue_s, is_late=is_late, holders=2, seconds=scale(8, 20)
    )
    print(f"{share:.2f} times the competitor's bytes")
    assert 0.1 < share < 2
