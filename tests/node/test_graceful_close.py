"""What a clean close waits for, and holding a node with `open` and `aclose`."""

import asyncio
import subprocess
import sys

import anyio
import pytest

import a2al
from tests.sharing.test_takeover import slow_app
from tests.support.agents import echo, local_node, mirror, open_agent, tcp_service, until


async def closing_s(node):
    began = anyio.current_time()
    await node.aclose()
    return anyio.current_time() - began


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("call_s", "options"), [(25, {}), (50, {"shutdown_timeout": 60})])
@pytest.mark.slow
async def test_a_call_in_progress_is_finished(network, tmp_path, shared, call_s, options):
    async with network.node() as near, anyio.create_task_group() as group:
        far = await network.node(tmp_path, shared=shared, **options).open()
        bob, alice = await open_agent(far, app=slow_app(began := [])), await near.agent("alice")

        async def close():
            await until(lambda: began)
            assert call_s - 1 < await closing_s(far) < call_s + 3

        group.start_soon(close)
        assert (await alice.fetch(bob.aid, f"/{call_s}", method="POST")).text == "done"


async def test_a_call_is_cut_at_the_timeout_and_a_new_one_is_refused(network):
    async with network.node() as near, anyio.create_task_group() as group:
        far = await network.node(shutdown_timeout=5).open()
        bob, alice = await open_agent(far, app=slow_app(began := [])), await near.agent("alice")

        async def call():
            with pytest.raises(a2al.ConnectionLost, match="stopped serving"):
                await alice.fetch(bob.aid, "/100")

        async def call_later():
            await anyio.sleep(1)
            with pytest.raises(a2al.NotServing):
                await alice.fetch(bob.aid, "/0")

        group.start_soon(call)
        await until(lambda: began)
        group.start_soon(call_later)
        assert 5 <= await closing_s(far) < 8


@pytest.mark.parametrize(
    ("service", "sent", "limit_s"),
    [(mirror, b"GET / HTTP/1.1\r\nHost: bob\r\n\r\n", 1), (echo, b"hello", 3)],
    ids=["kept alive", "raw"],
)
async def test_an_idle_stream_is_not_waited_for(network, service, sent, limit_s):
    async with network.node() as near:
        far = await network.node().open()
        bob, alice = await open_agent(far, app=None), await near.agent("alice")
        await (bob.serve if service is mirror else bob.serve_streams)(service)
        async with await alice.connect(bob.aid) as stream:
            await stream.send(sent)
            await stream.receive()
            assert await closing_s(far) < limit_s


async def test_a_raw_stream_that_awaits_its_answer_is_waited_for(network):
    async def think(stream):
        question = await stream.receive()
        group.start_soon(far.aclose)
        await anyio.sleep(20)
        await stream.send(question)

    async with network.node() as near, anyio.create_task_group() as group:
        far = await network.node().open()
        bob, alice = await open_agent(far, app=None), await near.agent("alice")
        await bob.serve_streams(think)
        async with await alice.connect(bob.aid) as stream:
            await stream.send(b"Well?")
            assert await stream.receive() == b"Well?"


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_tcp_service_that_pauses_in_its_answer_is_waited_for():
    async def think(tcp):
        await tcp.receive()
        await tcp.send(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n")
        group.start_soon(far.aclose)
        await anyio.sleep(2.5)
        await tcp.send(b"done")

    async with local_node() as near, tcp_service(think) as port, anyio.create_task_group() as group:
        far = await local_node(bootstrap=near.address).open()
        bob, alice = await open_agent(far, app=None), await near.agent("alice")
        await bob.serve_tcp("127.0.0.1", port)
        assert (await alice.fetch(bob.aid, "/")).text == "done"


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.slow
async def test_a_file_that_is_being_fetched_is_waited_for(network, tmp_path, shared):
    def close_at_first_bytes(done, total):
        if done and not closing:
            closing.extend(group.start_soon(node.aclose) for node in processes)

    data, closing = bytes(3_000_000), []
    async with network.node() as near, anyio.create_task_group() as group:
        processes = [await network.node(tmp_path, shared=shared).open() for _ in range(1 + shared)]
        far = processes[0]
        bob, alice = await far.agent("bob"), await near.agent("alice")
        await bob.notes.send(alice.aid, file=data)
        message = await alice.inbox.receive()
        network.shape(far, up_kbit_s=1500)
        began = anyio.current_time()
        assert (await alice.objects.get(message.file, progress=close_at_first_bytes)).read_bytes() == data
        assert anyio.current_time() - began > 10


@pytest.mark.anyio
async def test_any_task_may_open_a_node_and_any_other_may_close_it(tmp_path):
    node = local_node(tmp_path)
    await node.aclose()  # which is no error
    for _ in range(2):
        async with anyio.create_task_group() as group:
            group.start_soon(node.open)
        me = await node.agent("me")
        with pytest.raises(RuntimeError, match="open already"):
            await node.open()
        with pytest.raises(a2al.DataDirInUse):
            await local_node(tmp_path).open()
        async with anyio.create_task_group() as group:
            group.start_soon(node.aclose)
            group.start_soon(node.aclose)
        with pytest.raises(a2al.NodeClosed):
            await me.outbox()
    async with node:
        with pytest.raises(RuntimeError, match="async with"):
            await node.aclose()


@pytest.mark.parametrize("shared", [False, True])
async def test_a_handler_may_close_its_own_node(network, tmp_path, shared):
    async def app(scope, receive, send):
        await far.aclose()
        await slow_app()(scope, receive, send)

    async with network.node() as near:
        far = await network.node(tmp_path, shared=shared).open()
        bob, alice = await open_agent(far, app=None), await near.agent("alice")
        await bob.serve(app, lifespan=False)
        assert (await alice.fetch(bob.aid, "/1")).text == "done"
        assert await closing_s(far) < 3


@pytest.mark.anyio
async def test_an_open_that_is_cancelled_leaves_nothing(tmp_path):
    with anyio.CancelScope() as scope:
        scope.cancel()
        await local_node(tmp_path).open()
    assert scope.cancelled_caught
    async with local_node(tmp_path):
        pass


def test_a_node_that_is_left_open_ends_with_its_loop_or_at_an_interrupt(tmp_path):
    program = """if True:
        import anyio, a2al, contextlib, signal

        async def app(scope, receive, send):
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()

        async def main(shared):
            me = await (await a2al.Node("data", listen="127.0.0.1:0", shared=shared).open()).agent("me")
            await me.serve(app)
            await me.access.allow(a2al.Identity.generate().aid)
            print(len((await me.access.rules()).allowed))

        for backend in "asyncio", "trio":
            for shared in False, True:
                anyio.run(main, shared, backend=backend)

        async def interrupt(stream):
            raise KeyboardInterrupt

        async def interrupted():
            me = await (await a2al.Node(listen="127.0.0.1:0").open()).agent("me")
            await me.access.allow(me.aid)
            await me.serve_streams(interrupt)
            with contextlib.suppress(a2al.A2ALError):
                await me.connect(me.aid)
            await anyio.sleep_forever()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            anyio.run(interrupted, backend="trio")
    """
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], cwd=tmp_path, capture_output=True)
    print(done.stderr.decode())
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, [b"1", b"2", b"3", b"4"], b"")


def test_a_node_says_that_it_is_used_on_another_loop_of_its_thread():
    with asyncio.Runner() as own, asyncio.Runner() as other:
        node = own.run(local_node().open())
        me = own.run(node.agent("me"))
        with pytest.raises(RuntimeError, match="loop_scope"):
            other.run(me.notes.send(me.aid))
        own.run(node.aclose())


@pytest.mark.parametrize("timeout", [-1, float("nan"), "30", None])
def test_the_timeout_is_checked(timeout):
    with pytest.raises((TypeError, ValueError), match="shutdown_timeout"):
        a2al.Node(shutdown_timeout=timeout)
