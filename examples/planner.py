"""A planner leaves jobs for a worker that is asleep, and collects each one's answer.

The two are never running at the same time. A third node holds their mail, as any node of a network does.
"""

import asyncio
import tempfile
from pathlib import Path

import a2al

ATTEMPTS_MAX = 3


async def work(worker, count):
    """`attempts` is on disk before each take, so it also counts a job that kills the process."""
    async for job in worker.inbox:
        if job.attempts > ATTEMPTS_MAX:
            answer = f"gave up after {ATTEMPTS_MAX} attempts"
        else:
            try:
                answer = str(sum(map(int, job.text.split("+"))))
            except ValueError:
                await job.defer(delay=0.1)  # later jobs go first
                continue
        await job.reply(answer, done=True)  # one commit: answered and finished, or neither
        if (count := count - 1) == 0:
            return


async def main(folder):
    def node(name):
        return a2al.Node(folder / name, listen="127.0.0.1:0", bootstrap=holder.address)

    async with a2al.Node(listen="127.0.0.1:0") as holder:
        async with node("worker") as away:
            worker_aid = (await away.agent("worker")).aid

        async with node("planner") as home:
            planner = await home.agent("planner")
            jobs = {text: await planner.notes.send(worker_aid, text) for text in ("1+2", "two+2", "20+22")}
            for text, delivery in jobs.items():
                print(f"{text} is {await delivery.wait(until='stored', timeout=30)}")

        async with node("worker") as away:
            await work(await away.agent("worker"), len(jobs))

        async with node("planner") as home:
            planner = await home.agent("planner")
            for text, delivery in jobs.items():
                answer = await planner.inbox.receive(reply_to=delivery.id, timeout=30)
                print(f"{text}: {answer.text}")
                await answer.done()


with tempfile.TemporaryDirectory() as name:
    asyncio.run(main(Path(name)))
