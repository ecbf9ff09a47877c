"""The jobs of the `shifts` scenario: what a planner and its workers do, and what must hold of each job."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from random import Random
from typing import Literal

import anyio
from attrs import define

import a2al
from a2al import AID, Agent, Message, ObjectRef
from a2al._base.concurrency import open_tasks
from a2al.testing._simulator.checks import PLAINTEXT, Violation, require
from a2al.testing._simulator.participant import SimulatedNode

Behaviour = Literal["works", "raises once", "hangs once", "always raises", "kills its process"]

BEHAVIOURS: dict[Behaviour, int] = {  # each with its weight
    "works": 12,
    "raises once": 2,
    "hangs once": 2,
    "always raises": 1,
    "kills its process": 1,
}
SMALL_FILE_BYTES = (1, 5000, 100_000)
LARGE_FILE_BYTES = 2**20 + 1
TTLS_S = (5, 100, 3000)
TTL_SLACK_S = 10.0  # by which a node may misjudge the time, since it has only its peers to go by
CONCURRENCY = 4
HANDLER_TIMEOUT_S = 3.0
ATTEMPTS_MAX = 3
ENDS = ("cancelled", "expired", "dead")


class JobFailed(Exception):
    """What a handler raises on purpose."""


@define
class Job:
    """One job, and all that has been seen of it.

    Attributes:
        number: Its place among the jobs, which its body and its headers give.
        file: What its worker answers with, if anything.
        stale_at: When its `ttl` runs out, on the loop's clock.
        id: Its id, once the planner's node has taken it.
        runs: How many times a handler has begun it.
        is_running: Whether a handler is at it now.
        was_at_crash: Whether a job killed the process while it ran, and it has not run through since.
        kills: How many of its runs have killed the process.
        setbacks: How many of those runs have failed, or were ended by a crash from outside.
        is_done: Whether its worker has been told that the answer is committed.
        answer_id: That answer's id.
        is_file_handed_over: Whether its worker has been told that the file needs its node no more.
        may_be_cancelled: Whether the planner has called `cancel`.
        is_answered: Whether the planner has had the answer.
        ref: The reference to the file that came with it.
        is_fetched: Whether the planner has that file.
        status: The last status that the planner has seen.
    """

    number: int
    worker: AID
    behaviour: Behaviour
    file: bytes | None
    stale_at: float | None = None
    id: str | None = None
    runs: int = 0
    is_running: bool = False
    was_at_crash: bool = False
    kills: int = 0
    setbacks: int = 0
    is_done: bool = False
    answer_id: str | None = None
    is_file_handed_over: bool = False
    may_be_cancelled: bool = False
    is_answered: bool = False
    ref: ObjectRef | None = None
    is_fetched: bool = False
    status: str = "queued"

    def __str__(self) -> str:
        return f"job {self.number} ({self.behaviour})"


class JobWorkload:
    """One planner's jobs. Its workers fail in every way, and answer with files.

    `is_calm` says that the faults have ended, so that a file which has been handed over must be there.
    With `has_had_wrong_clock`, a job may expire early: a run can end before peers have said the time.
    """

    def __init__(self, counts: Counter[str], random: Random) -> None:
        self.is_calm = False
        self.has_had_wrong_clock = False
        self._counts = counts
        self._random = random
        self._jobs: list[Job] = []

    async def send(self, planner: Agent, worker: AID) -> None:
        [behaviour] = self._random.choices(list(BEHAVIOURS), list(BEHAVIOURS.values()))
        job = Job(len(self._jobs), worker, behaviour, self._draw_file())
        self._jobs.append(job)
        ttl = self._random.choice(TTLS_S) if self._random.random() < 0.3 else None
        body = {"number": job.number, "text": PLAINTEXT.decode()}
        delivery = await planner.notes.send(worker, json=body, headers={"number": str(job.number)}, ttl=ttl)
        job.id = delivery.id
        if ttl:
            job.stale_at = anyio.current_time() + ttl
        self._counts["jobs"] += 1

    async def cancel_one(self, planner: Agent) -> None:
        """Cancel one of the latest jobs, however far it has got."""
        if ids := [(job, job.id) for job in self._jobs[-8:] if job.id]:
            job, id = self._random.choice(ids)
            job.may_be_cancelled = True
            self._see_status(job, await (await planner.delivery(id)).cancel())

    async def keep_planning(self, participant: SimulatedNode, planner: Agent) -> None:
        """Take the answers, fetch their files, and check each change of a job's status."""
        async with open_tasks() as tasks:
            tasks.start(self._keep_fetching, participant, planner)
            tasks.start(partial(planner.inbox.consume, self._take_answer))
            async for event in planner.events(after=0):
                if isinstance(event, a2al.DeliveryChanged):
                    for job in self._jobs:
                        if job.id == event.id:
                            self._see_status(job, event.status)

    async def keep_working(
        self, participant: SimulatedNode, worker: Agent, on_invitation: Callable[[], None]
    ) -> None:
        """Run the jobs, and learn which files have been handed over."""

        async def handle(message: Message) -> None:
            if message.room_link:
                on_invitation()
            else:
                await self._run(participant, message)

        async with open_tasks() as tasks:
            tasks.start(self._keep_watching_files, participant, worker)
            await worker.inbox.consume(
                handle, concurrency=CONCURRENCY, timeout=HANDLER_TIMEOUT_S, max_attempts=ATTEMPTS_MAX
            )

    def handle_crash(self, worker: AID) -> None:
        """A worker is about to be killed from outside, which may rightly count against a job."""
        for job in self._jobs:
            if job.worker == worker and not job.is_done and job.status not in ENDS:
                job.setbacks += 1

    def find_unfinished(self) -> str | None:
        """Describe a job that has yet to end as answered, cancelled, expired or dead."""
        for job in self._jobs:
            if job.is_done and not job.is_answered:
                return f"the answer to {job} has not arrived"
            if job.id and not job.is_answered and job.status not in ENDS:
                return f"{job} is still {job.status}"
            if job.is_answered and job.file and not job.is_fetched:
                return f"the file of {job} has not been fetched"
        return None

    def find_file_with_worker(self) -> AID | None:
        """Name a worker that still has the only copy of a file, so that the planner must meet it."""
        waiting = (job for job in self._jobs if job.is_answered and job.file and not job.is_fetched)
        return next((job.worker for job in waiting if not job.is_file_handed_over), None)

    def count_ends(self) -> None:
        for job in self._jobs:
            if job.id:
                self._counts[f"jobs {'answered' if job.is_answered else job.status}"] += 1

    def _draw_file(self) -> bytes | None:
        draw = self._random.random()
        if draw < 0.6:
            return None
        size = LARGE_FILE_BYTES if draw > 0.93 else self._random.choice(SMALL_FILE_BYTES)
        return (PLAINTEXT + self._random.randbytes(size))[:size]

    async def _run(self, participant: SimulatedNode, message: Message) -> None:
        job = self._jobs[message.json()["number"]]
        require(message.headers == {"number": str(job.number)}, f"{job} came with other headers")
        require(participant.aid == job.worker, f"{job} reached another agent than its worker")
        require(job.status != "cancelled", f"{job} ran after it was reported cancelled")
        require(not job.is_done, f"{job} came back after it was done")
        is_stale = job.stale_at is not None and anyio.current_time() > job.stale_at + TTL_SLACK_S
        require(not is_stale, f"{job} was handed out after its ttl")
        job.runs += 1
        beside = [one for one in self._jobs if one.is_running and one.worker == job.worker]
        if beside and (job.was_at_crash or any(one.was_at_crash for one in beside)):
            raise Violation(f"{job} ran beside {beside[0]}, though one of them was at a crash")
        job.is_running = True
        try:
            await anyio.sleep(self._random.random())
            await self._behave(participant, job)
            delivery = await message.reply(json=job.number, file=job.file, done=True)
        except participant.expected_errors as error:
            job.setbacks += 1
            raise JobFailed from error
        finally:
            job.is_running = False
        job.is_done = True
        job.answer_id = delivery.id

    async def _behave(self, participant: SimulatedNode, job: Job) -> None:
        if job.behaviour == "kills its process":
            self._counts["processes killed by a job"] += 1
            job.kills += 1
            require(job.kills <= 1 + ATTEMPTS_MAX + job.setbacks, f"{job} is never set aside")
            for one in self._jobs:
                one.was_at_crash |= one.is_running and one.worker == job.worker
            if participant.agent:  # or else another job has just done it
                participant.crash(downtime_s=0)
            await anyio.sleep_forever()
        job.was_at_crash = False
        if job.behaviour == "always raises" or (job.behaviour == "raises once" and job.runs == 1):
            job.setbacks += 1
            raise JobFailed
        if job.behaviour == "hangs once" and job.runs == 1:
            job.setbacks += 1
            await anyio.sleep_forever()
        if participant.disk.failure_rate:  # the answer may then outlast the handler's time
            job.setbacks += 1

    def _see_status(self, job: Job, status: str) -> None:
        require(status != "failed", f"{job} has failed")
        if status == "cancelled":
            require(job.may_be_cancelled and not job.runs, f"{job} was reported cancelled, and has run")
        if status == "expired":
            is_due = job.stale_at is not None and anyio.current_time() > job.stale_at - TTL_SLACK_S
            require(is_due or self.has_had_wrong_clock, f"{job} has expired before its ttl")
        if status == "dead" and job.behaviour != "kills its process":
            require(job.setbacks >= ATTEMPTS_MAX, f"{job} is dead after {job.setbacks} failures of its own")
        if job.status != "cancelled":  # the events of earlier runs are seen again
            job.status = status

    async def _take_answer(self, message: Message) -> None:
        job = self._jobs[message.json()]
        require(
            message.sender == job.worker and job.id in (None, message.reply_to), f"{job} got another's answer"
        )
        require((message.file is None) == (job.file is None), f"the answer to {job} came without its file")
        job.is_answered = True
        job.ref = message.file

    async def _keep_watching_files(self, participant: SimulatedNode, worker: Agent) -> None:
        while True:
            for job in self._jobs:
                if job.worker == worker.aid and job.file and job.answer_id and not job.is_file_handed_over:
                    with suppress(TimeoutError), participant.ignoring_expected_errors():
                        await (await worker.delivery(job.answer_id)).wait_file(timeout=0)
                        job.is_file_handed_over = True
            await anyio.sleep(2)

    async def _keep_fetching(self, participant: SimulatedNode, planner: Agent) -> None:
        while True:
            for job in self._jobs:
                if job.ref and not job.is_fetched:
                    with participant.ignoring_expected_errors():
                        await self._fetch(planner, job, job.ref)
            await anyio.sleep(2)

    async def _fetch(self, planner: Agent, job: Job, ref: ObjectRef) -> None:
        must_be_there = job.is_file_handed_over and self.is_calm
        try:
            path = await planner.objects.get(ref)
        except a2al.ObjectUnavailable as error:
            if must_be_there:
                raise Violation(f"the file of {job} was handed over, and cannot be fetched") from error
            return
        require(path.read_bytes() == job.file, f"the file of {job} came altered")
        job.is_fetched = True
        self._counts["large files" if ref.size == LARGE_FILE_BYTES else "small files"] += 1
