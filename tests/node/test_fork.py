"""A forked child holds nothing of its parent's node, cannot use it, and cannot harm it."""

import os
import subprocess
import sys

import pytest

from a2al import blocking
from tests.support.hosted import ENV

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks at /proc")

PRELUDE = """
import asyncio, multiprocessing, os, socket, sys, warnings
from pathlib import Path
import anyio, a2al
from a2al import blocking
from tests.support.agents import echo, local_node, open_agent, until

warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
folder, way = Path(sys.argv[1]), sys.argv[2]

def internet_sockets():
    found = []
    for name in os.listdir("/proc/self/fd"):
        if Path("/proc/self/fd", name).is_socket():
            with socket.socket(fileno=os.dup(int(name))) as one:
                if one.family != socket.AF_UNIX:
                    found.append(repr(one))
    return found

def check_child(child):
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
"""


def run(program, *arguments):
    """It must succeed in silence, and so must its children."""
    command = [sys.executable, "-c", PRELUDE + program, *arguments]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=ENV, start_new_session=True
    ) as process:
        try:
            assert (process.communicate(timeout=40)[1], process.returncode) == ("", 0)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, 9)


SOCKETS = """
async def main():
    async with local_node(folder) as node:
        port = int(node.address.rpartition(":")[2])
        async with local_node(bootstrap=node.address, hubs=f"ws://{node.address}") as other:
            bob, alice = await open_agent(node, app=None), await other.agent("alice")
            await bob.serve_tcp("127.0.0.1", port)  # the hub, which waits for a request
            async def has_hub():
                return (await other.status()).hubs
            await until(has_hub)
            async with alice.tunnel(bob.aid) as tunnel:
                with socket.create_connection(("127.0.0.1", tunnel.port)) as ours:
                    await until(lambda: len(internet_sockets()) >= 11)
                    waiting, release = os.pipe()
                    if not (child := os.fork()):
                        ours.close()
                        print(*internet_sockets(), end="", file=sys.stderr, flush=True)
                        os.read(waiting, 1)
                        with blocking.Node(folder, listen=f"127.0.0.1:{port}") as again:
                            os._exit(again.agent("bob").aid != bob.aid)
    async with local_node(folder, listen=f"127.0.0.1:{port}"):
        socket.create_connection(("127.0.0.1", port)).close()
    os.write(release, b"x")
    check_child(child)

anyio.run(main, backend=way)
"""


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_child_has_none_of_the_sockets_and_may_take_over_the_folder_and_port(backend, tmp_path):
    run(SOCKETS, tmp_path, backend)


LEAVING = """
async def main():
    async def chatter():
        while True:
            await (await alice.notes.send(bob.aid, "chatter", file=os.urandom(99))).wait()

    async with local_node(folder) as node, local_node(bootstrap=node.address) as other:
        bob, alice = await open_agent(node), await other.agent("alice")
        kept = await alice.objects.put(b"in a temporary folder")
        await (await alice.notes.send(bob.aid, "before")).wait()
        for start in (chatter, lambda: bob.objects.put(bytes(2**24))):
            node._services.tasks.start(start)
        await until(lambda: node._services.store._jobs)
        if not (child := os.fork()):
            if sys.argv[3] == "exit":
                sys.exit(0)
            return
        await anyio.to_thread.run_sync(check_child, child)
        with anyio.fail_after(20):
            assert (await alice.fetch(bob.aid, "/")).status_code == 200
            await (await alice.notes.send(bob.aid, "after")).wait()
            assert (await alice.objects.get(kept)).read_bytes() == b"in a temporary folder"
            await bob.objects.put(bytes(2**24))
        os._exit(0)  # so that only what is on disk counts

anyio.run(main, backend=way)
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["exit", "return"])
def test_a_child_that_leaves_the_block_of_a_busy_node_does_it_no_harm(how, anyio_backend, tmp_path):
    run(LEAVING, tmp_path, anyio_backend, how)
    with blocking.Node(tmp_path, listen="127.0.0.1:0") as node:
        assert {message.text for message in node.agent("bob").inbox.list()} >= {"before", "after"}


BLOCKING = """
def use(node):
    me = node.agent("me")
    kept = me.objects.put(b"kept")
    if not (child := os.fork()):
        for call in (node.status, node.open, lambda: me.notes.send(me.aid), lambda: iter(me.inbox)):
            try:
                call()
            except a2al.NodeClosed as error:
                assert "forked child" in str(error), error
            else:
                raise AssertionError(call)
        with blocking.Node(folder / "child", listen="127.0.0.1:0") as own:
            own.agent("child")
        sys.exit(0)
    check_child(child)
    me.notes.send(me.aid, "after").wait(timeout=20)
    assert me.objects.get(kept).read_bytes() == b"kept"
    os._exit(0)

node = blocking.Node(folder, listen="127.0.0.1:0")
if way == "open":
    use(node.open())
with node:
    use(node)
"""


@pytest.mark.parametrize("form", ["with", "open"])
def test_a_blocking_node_says_why_a_child_cannot_use_it_and_outlives_the_child(form, tmp_path):
    run(BLOCKING, tmp_path, form)
    with blocking.Node(tmp_path, listen="127.0.0.1:0") as node:
        assert [message.text for message in node.agent("me").inbox.list()] == ["after"]


WORKER = """
async def work(me):
    try:
        await me.notes.send(me.aid)
    except a2al.NodeClosed as error:
        assert "forked child" in str(error)
    else:
        raise AssertionError
    async with local_node(folder / "child", bootstrap=address) as node:
        await (await (await node.agent("child")).notes.send(me.aid, "from the child")).wait()

async def main():
    global address
    async with local_node(folder) as node:
        me, address = await node.agent("me"), node.address
        child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(work(me)))
        child.start()
        assert (await me.inbox.receive(timeout=20)).text == "from the child"
        await anyio.to_thread.run_sync(child.join)
        assert child.exitcode == 0

asyncio.run(main())
"""


def test_a_worker_process_opens_a_node_of_its_own(tmp_path):
    run(WORKER, tmp_path, "")


EVERY_CALL = """
import a2al.testing
from tests.api import test_checkpoints as calls

async def main(network):
    async with calls.lone_node(network) as stage:
        if child := os.fork():
            return check_child(child)
        for part in [part for part, opener in calls.PARTS.items() if opener is calls.lone_node]:
            for name, call in part(stage):
                if name.endswith(("__aenter__", "Node.open", "aclose", "carry")):
                    continue
                if name == "Inbox.consume":  # without its deadline, which itself needs a loop
                    call = lambda: stage.me.inbox.consume(a2al.Message.done)
                try:
                    await call()
                    said = "nothing"
                except Exception as error:
                    said = repr(error)
                if "forked child" not in said:
                    print(name, "said", said, file=sys.stderr, flush=True)
        os._exit(0)

a2al.testing.run(main, backend=way)
"""


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_every_call_in_a_child_says_why_it_fails(backend, tmp_path):
    run(EVERY_CALL, tmp_path, backend)
