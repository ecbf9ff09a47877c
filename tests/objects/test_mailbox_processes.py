"""A large file that waits at a mailbox, with each of the three parties in a process of its own."""

import filecmp
import time
from random import Random

import anyio
import pytest

from tests.support.agents import local_node, until
from tests.support.process import Process

GROWTH_MAX_MB = 64


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_worker_s_answer_outlives_it_and_a_restart_of_the_mailbox(anyio_backend, tmp_path, scale):
    def held():
        return sum(path.stat().st_size for path in (tmp_path / "mailbox" / "mailbox").glob("*"))

    def process(role):
        return Process(group, "large_file", role, anyio_backend, tmp_path / role, seed.address)

    megabytes = scale(24, 200)
    samples = []
    with (tmp_path / "answer").open("wb") as file:
        for number in range(megabytes):
            block = Random(number).randbytes(10**6)
            file.write(block)
            samples.append(block[:32])
    async with local_node() as seed, anyio.create_task_group() as group:
        mailbox, worker, planner = map(process, ["mailbox", "worker", "planner"])
        try:
            await mailbox.start()
            address = f"127.0.0.1:{mailbox.numbers('ready')[0]}"
            async with local_node(tmp_path / "worker", bootstrap=seed.address, mailboxes=address) as node:
                worker_aid = (await node.agent("worker")).aid
            async with local_node(tmp_path / "planner", bootstrap=seed.address) as node:
                await (await (await node.agent("planner")).notes.send(worker_aid, "Work")).wait(
                    until="stored"
                )

            await worker.start(address, tmp_path / "answer")
            began = time.monotonic()
            await until(lambda: held() > megabytes * 10**6 / 3, timeout=60)
            growths_mb = [mailbox.growth_mb()]
            await mailbox.kill()
            assert held() < megabytes * 10**6
            await mailbox.start()
            await until(lambda: worker.numbers("grew"), timeout=60)
            upload_s = time.monotonic() - began
            assert held() > megabytes * 10**6
            for path in (tmp_path / "mailbox").rglob("*"):
                stored = path.read_bytes() if path.is_file() else b""
                assert not any(sample in stored for sample in samples[:: megabytes // 8])

            await planner.start(address, tmp_path / "fetched")
            began = time.monotonic()
            await until(lambda: planner.numbers("grew"), timeout=120)
            fetch_s = time.monotonic() - began
            growths_mb.append(mailbox.growth_mb())
        finally:
            for one in (mailbox, worker, planner):
                one.kill_if_running()
    growths_mb += [one.numbers("grew")[0] / 1000 for one in (worker, planner)]
    print(f"{upload_s=:.1f} {fetch_s=:.1f} {growths_mb=}")
    assert filecmp.cmp(tmp_path / "answer", tmp_path / "fetched", shallow=False)
    assert not held()
    assert max(growths_mb) < GROWTH_MAX_MB
