"""`kill -9` of real processes, in the middle of a stream of messages or of a file."""

import hashlib
from random import Random

import anyio
import pytest

from tests.support.agents import local_node, until
from tests.support.messages import all_reach, befriend
from tests.support.process import Process
from tests.support.procs.server import pieces


@pytest.mark.anyio
@pytest.mark.scaled
@pytest.mark.slow
async def test_nothing_sent_is_lost_and_nothing_done_comes_back(anyio_backend, tmp_path, scale):
    random, folders = Random(anyio_backend), {role: tmp_path / role for role in ("sender", "receiver")}
    async with local_node() as seed, anyio.create_task_group() as group:
        async with (
            local_node(folders["sender"], bootstrap=seed.address) as home,
            local_node(folders["receiver"], bootstrap=seed.address) as away,
        ):
            await befriend(alice := await home.agent("sender"), bob := await away.agent("receiver"))
        sender = Process(group, "messages", "sender", anyio_backend, folders["sender"], seed.address, bob.aid)
        receiver = Process(
            group, "messages", "receiver", anyio_backend, folders["receiver"], seed.address, alice.aid
        )
        await receiver.start()
        await sender.start(0)
        for life in range(1, 1 + scale(5, 100)):
            victims = random.choice([[sender], [receiver], [sender, receiver]])
            watched = random.choice(victims)
            steps = len(watched.log) + random.randrange(60)  # with none, it dies as it starts
            await until(lambda: len(watched.log) >= steps)  # noqa: B023, because it is awaited here
            for victim in victims:
                await victim.kill()
            for victim in victims:
                await victim.start(*[life * 1_000_000] * (victim is sender))
        await sender.kill()
        async with local_node(folders["sender"], bootstrap=seed.address) as home:
            await all_reach(await (await home.agent("sender")).outbox(), timeout=60)
        await until(lambda: set(sender.numbers("sent")) <= set(receiver.numbers("took")), timeout=60)
        await receiver.kill()

    done, in_this_life = set(), set()
    for word, number in receiver.log:
        if word == "ready":
            in_this_life = set()
        elif word == "done":
            done.add(number)
        else:
            assert number not in done and number not in in_this_life
            in_this_life.add(number)
    firsts = list(dict.fromkeys(receiver.numbers("took")))
    assert firsts == sorted(firsts)
    print(f"{len(sender.numbers('sent'))} sent; {len(receiver.numbers('took')) - len(firsts)} taken again.")


@pytest.mark.anyio
@pytest.mark.scaled
@pytest.mark.slow
async def test_a_transfer_goes_on_after_its_holder_and_then_its_fetcher_are_killed(
    anyio_backend, tmp_path, scale
):
    size, source, dest = scale(400 * 10**6, 10**9), tmp_path / "source", tmp_path / "dest"
    with source.open("wb") as file:
        file.writelines(pieces(size))
    async with local_node() as seed, anyio.create_task_group() as group:
        async with (
            local_node(tmp_path / "holder", bootstrap=seed.address) as home,
            local_node(tmp_path / "fetcher", bootstrap=seed.address) as away,
        ):
            ref = await (alice := await home.agent("alice")).objects.put(source)
            await (await alice.notes.send((await away.agent("bob")).aid, file=ref)).wait()
        holder = Process(group, "transfer", anyio_backend, tmp_path / "holder", seed.address)
        fetcher = Process(group, "transfer", anyio_backend, tmp_path / "fetcher", seed.address, ref.id, dest)
        growths = []
        await holder.start()
        await fetcher.start()
        for victim, share in [(holder, 0.5), (fetcher, 0.75)]:
            await until(lambda: max(fetcher.numbers("has"), default=0) > share * size, 60)  # noqa: B023
            growths.append(victim.growth_mb())
            await victim.kill()
            assert not dest.exists()
            await victim.start()
        await until(lambda: fetcher.numbers("whole"), 60)
        for process in (holder, fetcher):
            growths.append(process.growth_mb())
            await process.kill()
    assert fetcher.numbers("has") == sorted(fetcher.numbers("has"))  # so nothing began again
    with dest.open("rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() == ref.id
    for path in (source, dest):
        path.unlink()
    print(f"Memory grew by at most {max(growths):.0f} MB.")
    assert max(growths) < 64
