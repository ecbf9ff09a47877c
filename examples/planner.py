"""A planner leaves jobs for a worker that is asleep, and later learns how each one ended.

The two are never running at the same time. A third node holds their mail, as any node of a network does.
One job is answered with a file, one fails, one expires, and one is cancelled.
"""

import asyncio
import logging
import tempfile
from pathlib import Path

import a2al


async def list_primes(job):
    """If this raises, the job is tried again later, and at last its sender is told that it is dead."""
    primes = [n for n in range(2, job.json()["below"]) if all(n % d for d in range(2, n))]
    file = " ".join(map(str, primes)).encode()
    answer = await job.reply(json={"count": len(primes)}, file=file, done=True)  # in one commit
    await answer.wait_file(timeout=30)  # after which this node may leave for good


async def plan(planner, worker):
    jobs = {}
    for below, ttl in [(30, None), ("many", None), (1000, 0.1), (2000, None)]:
        jobs[below] = await planner.notes.send(worker, json={"below": below}, ttl=ttl)
    await jobs[2000].wait(until="stored", timeout=30)
    await jobs[2000].cancel()
    return {below: delivery.id for below, delivery in jobs.items()}


async def work_a_shift(node):
    async with asyncio.TaskGroup() as tasks, node:  # the close waits for handlers, and ends `consume`
        inbox = (await node.agent("worker")).inbox
        tasks.create_task(inbox.consume(list_primes, concurrency=4, timeout=60, max_attempts=2))
        while True:
            await asyncio.sleep(0.1)
            if [job.state for job in await inbox.list()] == ["dead"]:  # a real worker would stay
                return


async def outcome(planner, id):
    try:
        answer = await planner.inbox.receive(reply_to=id, timeout=30)
    except a2al.DeliveryFailed:
        return await (await planner.delivery(id)).status()
    primes = (await planner.objects.get(answer.file)).read_text().split()
    await answer.done()
    return f"{answer.json()['count']} of them, the last {primes[-1]}"


async def main(folder):
    def node(name):
        return a2al.Node(folder / name, listen="127.0.0.1:0", bootstrap=holder.address)

    async with a2al.Node(listen="127.0.0.1:0") as holder:
        async with node("worker") as away:
            worker = (await away.agent("worker")).aid

        async with node("planner") as home:
            jobs = await plan(await home.agent("planner"), worker)

        await work_a_shift(node("worker"))

        async with node("planner") as home:
            planner = await home.agent("planner")
            for below, id in jobs.items():
                print(f"primes below {below!r}: {await outcome(planner, id)}")


logging.getLogger("a2al.consuming").disabled = True  # it would show the traceback of the job that fails
with tempfile.TemporaryDirectory() as name:
    asyncio.run(main(Path(name)))
