"""The manual's recipes under real uvicorn, gunicorn and multiprocessing."""

import os
import random
import signal
import sys
from contextlib import asynccontextmanager, suppress

import anyio
import httpx2
import psutil
import pytest

import a2al
from tests.docs.test_examples import ROOT, blocks
from tests.support.agents import local_node, until
from tests.support.reference import free_port
from tests.support.startup import python_path

pytestmark = [pytest.mark.anyio, pytest.mark.sealed]

APP = "tests.support.procs.web:app"


@pytest.fixture
def anyio_backend():
    return "asyncio"  # as the servers are


class Server:
    """A running server, and what its workers have logged."""

    def __init__(self, process, folder):
        self.process = process
        self._log = folder / "workers.log"

    def lines(self, word=None):
        lines = [line.split() for line in self._log.read_text().splitlines()] if self._log.exists() else []
        return [(int(pid), said, detail) for pid, said, detail in lines if word in (None, said)]

    @property
    def workers(self):
        children = {child.pid for child in psutil.Process(self.process.pid).children()}
        return [pid for pid, _, _ in self.lines("ready") if pid in children]

    @property
    def owner(self):
        for pid in self.workers:
            with suppress(psutil.Error):
                if psutil.Process(pid).net_connections("udp"):
                    return pid
        return None

    async def wait_for_starts(self, count):
        await until(lambda: len(self.lines("ready")) >= count, timeout=120)
        return a2al.AID(self.lines("ready")[0][2])


@asynccontextmanager
async def running(folder, seed, *arguments):
    environment = os.environ | {"SEEDS": seed.address, "PYTHONPATH": python_path(ROOT), "HOME": str(folder)}
    with (folder / "server.log").open("w") as output:
        process = await anyio.open_process(
            [sys.executable, "-m", *map(str, arguments)],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield Server(process, folder)
        process.terminate()
        assert await process.wait() == 0
        assert "Traceback" not in (folder / "server.log").read_text()
    finally:
        print((folder / "server.log").read_text())
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.aclose()


@pytest.mark.scaled
async def test_four_uvicorn_workers_are_killed_in_a_stream_of_notes(tmp_path, scale):
    async def keep_sending():
        while not is_over:
            questions.append(await me.notes.send(aid, f"n{len(questions)}"))
            await anyio.sleep(0.01)

    seeded, port = random.Random(20), free_port()
    # uvicorn waits this long for a worker that is killed while it is being checked.
    arguments = ["uvicorn", APP, "--workers", 4, "--port", port, "--timeout-worker-healthcheck", 20]
    async with local_node() as node, running(tmp_path, node, *arguments) as server:
        me, aid = await node.agent("me"), await server.wait_for_starts(4)
        answers = [(await me.fetch(aid, "/hello")).json() for _ in range(8)]
        assert {answer["hello"] for answer in answers} == {str(me.aid)}
        assert {answer["from"] for answer in answers} == set(server.workers)
        async with httpx2.AsyncClient(trust_env=False) as client:
            assert (await client.get(f"http://127.0.0.1:{port}/health")).json() == {"peers": 1}

        questions, killed, is_over = [], [], False
        async with anyio.create_task_group() as group:
            group.start_soon(keep_sending)
            for turn in range(scale(3, 40)):
                goal = len(server.lines("done")) + seeded.randrange(5, 30)
                await until(lambda goal=goal: len(server.lines("done")) >= goal, timeout=120)
                await until(lambda: len(set(server.workers) - set(killed)) > 1, timeout=120)
                owner = await until(lambda: server.owner not in killed and server.owner)
                others = sorted(set(server.workers) - {owner, *killed})
                killed.append(seeded.choice(others) if turn % 3 == 1 else owner)
                os.kill(killed[-1], signal.SIGKILL)
            is_over = True

        for number, question in enumerate(questions):
            answer = await me.inbox.receive(reply_to=question.id, timeout=120)
            assert answer.text == f"N{number}"
        assert len(await me.inbox.list()) == len(questions)  # so none was answered twice
        await server.wait_for_starts(4 + len(killed))

    holders, done = {}, set()
    for pid, word, text in server.lines():
        if word == "took":
            assert text not in done
            assert text not in holders or holders[text] in killed
            holders[text] = pid
        elif word == "done":
            done.add(text)
    assert len(holders) == len(questions)
    print(len(questions), "notes,", len(killed), "kills,", len(server.lines("took")), "takes")


async def test_gunicorn_is_reloaded_during_calls_of_six_seconds(tmp_path):
    async def call(seconds):
        served_by.append((await me.fetch(aid, "/slow", method="POST", params={"seconds": seconds})).json())

    async def keep_calling():
        while set(old) & set(server.workers) or not set(served_by) - set(old):
            await call(0.05)

    arguments = ["gunicorn", APP, "--workers", 2, "--bind", "127.0.0.1:0", "--preload"]
    arguments += ["--worker-class", "uvicorn_worker.UvicornWorker"]
    async with local_node() as node, running(tmp_path, node, *arguments) as server:
        me, aid = await node.agent("me"), await server.wait_for_starts(2)
        old, served_by = server.workers, []
        async with anyio.create_task_group() as group:
            group.start_soon(call, 6)
            group.start_soon(call, 6)
            await until(lambda: len(server.lines("began")) == 2)
            assert {pid for pid, _, _ in server.lines("began")} == set(old)  # the owner, and the other
            server.process.send_signal(signal.SIGHUP)
            for _ in range(4):
                group.start_soon(keep_calling)
        assert len(server.lines("began")) == len(served_by)
        assert (await me.notes.ask(aid, "hello", timeout=60)).text == "HELLO"
        assert len(server.workers) == 2


async def test_a_pool_of_blocking_workers_sends_as_one_agent(tmp_path):
    [recipe] = [block for block in blocks(ROOT / "docs/how-to/deploying.md") if "def start_worker" in block]
    program = f"""{recipe}
import multiprocessing, os, sys

def work(number):
    everyone.wait()
    notify(sys.argv[1], str(os.getpid()))

context = multiprocessing.get_context("fork")
everyone = context.Barrier(3)
with blocking.Node("web-data", shared=True, listen="127.0.0.1:0", bootstrap=sys.argv[2]) as node:
    print(node.agent("web").aid)
    with context.Pool(3, start_worker) as pool:
        pool.map(work, range(12), chunksize=1)
"""
    async with local_node() as node:
        me = await node.agent("me")
        command = [
            sys.executable,
            "-W",
            "ignore::DeprecationWarning",
            "-c",
            program,
            str(me.aid),
            node.address,
        ]
        done = await anyio.run_process(
            command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": python_path(ROOT)}
        )
        notes = await me.inbox.list()
    assert done.stderr == b""
    assert {note.sender for note in notes} == {a2al.AID(done.stdout.decode())}
    assert (len(notes), len({note.text for note in notes})) == (12, 3)
