"""A program with a node can always be stopped, and keeps what it had accepted."""

import asyncio
import signal
import subprocess
import sys
from contextlib import contextmanager

import anyio
import pytest

import a2al
from a2al import blocking
from tests.support.agents import local_node
from tests.support.hosted import ENV

TIMEOUT_S = 30

PRELUDE = """
import asyncio, logging, signal, sys, time
import anyio, a2al
from a2al import blocking

signal.signal(signal.SIGINT, signal.default_int_handler)
folder, where = sys.argv[1:3]

def block():
    print("blocked", flush=True)
    time.sleep(600)

async def app(scope, receive, send):
    block()
"""

ASYNC = """
async def handler(stream=None):
    block()

async def main():
    async with a2al.Node(folder, listen="127.0.0.1:0") as node, anyio.create_task_group() as group:
        me = await node.agent("me")
        await me.access.allow(me.aid)
        await me.notes.send(me.aid, "accepted")
        if where == "app":
            await me.serve(app, lifespan=False)
            await me.fetch(me.aid, "/")
        elif where == "stream":
            await me.serve_streams(handler)
            await me.connect(me.aid)
        elif where == "task":
            group.start_soon(handler)
        elif where == "writer":
            await node._services.store.run(lambda db: block(), on_loop=True)
        await anyio.sleep_forever()

anyio.run(main, backend=sys.argv[3])
"""

BLOCKING = """
def use(node):
    me = node.agent("me")
    me.access.allow(me.aid)
    me.notes.send(me.aid, "accepted")
    me.serve((lambda environ, start_response: block()) if where == "wsgi" else app, lifespan=False)
    me.fetch(me.aid, "/")

node = blocking.Node(folder, listen="127.0.0.1:0")
if sys.argv[3] == "open":
    use(node.open())
with node:
    use(node)
"""

HOST = """
from pathlib import Path
from a2al._host import server

async def use(node):
    me = await node.agent("me")
    await me.notes.send(me.aid, "accepted")
    block()

options = server.RunOptions(Path(folder), listen="127.0.0.1:0", api_addr="127.0.0.1:0")
anyio.run(server.run, options, lambda host: host.node._services.tasks.start(use, host.node))
"""


@contextmanager
def blocked(program, *arguments):
    command = [sys.executable, "-c", PRELUDE + program, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENV) as process:
        try:
            assert process.stdout.readline() == "blocked\n"
            yield process
        finally:
            process.kill()


def check_two_presses_end(program, folder, *arguments, pause_s=0.3):
    """The pause is the user's, between the presses."""
    with blocked(program, folder, *arguments) as process:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(pause_s)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_S) != 0
    with blocking.Node(folder, listen="127.0.0.1:0") as node:
        assert node.agent("me").inbox.receive(timeout=TIMEOUT_S).text == "accepted"


@pytest.mark.slow
@pytest.mark.parametrize("where", ["app", "stream", "task", "writer"])
def test_ctrl_c_twice_ends_a_program_whose_loop_is_blocked(where, anyio_backend, tmp_path):
    check_two_presses_end(ASYNC, tmp_path, where, anyio_backend)


@pytest.mark.parametrize(
    ("where", "form", "pause_s"),
    [
        ("app", "with", 0.3),
        ("app", "with", 2),
        ("app", "open", 0.3),
        ("app", "open", 2),
        ("wsgi", "with", 0.3),
    ],
)
def test_ctrl_c_twice_ends_a_blocking_program(where, form, pause_s, tmp_path):
    check_two_presses_end(BLOCKING, tmp_path, where, form, pause_s=pause_s)


def test_ctrl_c_twice_ends_a_host_whose_loop_is_blocked(tmp_path):
    check_two_presses_end(HOST, tmp_path, "")


def test_a_node_in_a_task_that_outlives_the_main_one_closes_and_can_save_as_it_does(tmp_path):
    async def run_node(is_open):
        async with local_node(tmp_path) as node:
            me = await node.agent("me")
            try:
                is_open.set()
                await anyio.sleep_forever()
            finally:
                await me.notes.send(a2al.Identity.generate().aid, "last words")

    async def main():
        tasks.append(asyncio.create_task(run_node(is_open := asyncio.Event())))
        await is_open.wait()

    tasks = []
    asyncio.run(main())
    with blocking.Node(tmp_path, listen="127.0.0.1:0") as node:
        assert len(node.agent("me").outbox()) == 1
