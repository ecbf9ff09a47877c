"""A process that does not own a shared node's folder has the whole API."""

import enum
import inspect
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import anyio
import httpx2
import pytest

import a2al
from a2al import blocking
from a2al._app_support.agent_internals import AgentInternals
from a2al._runtime.sharing import link
from tests.support import limits, tasks_fixtures
from tests.support.agents import echo, echoed_by, local_node, mirror, read_all, sink, tcp_service, until
from tests.support.other_user import NOBODY, other_user
from tests.support.sharing import client_of, shared_stage

pytestmark = pytest.mark.anyio


@pytest.fixture
async def stage(tmp_path):
    async with shared_stage(tmp_path / "node") as stage:
        stage.owner, stage.me = stage.mes
        yield stage


async def test_the_processes_are_one_node(stage):
    first, second = stage.nodes
    assert stage.owner.aid == stage.me.aid
    assert first.address == second.address
    assert (await first.status()).aid == (await second.status()).aid
    helper = await second.agent("helper")
    assert [agent.name for agent in await first.agents()] == ["me", "helper"]
    assert await second.agent("helper") is helper

    before = stage.me.identity
    await stage.owner.rotate()
    await until(lambda: stage.me.identity != before)
    assert stage.me.identity == stage.owner.identity

    await helper.serve(mirror)
    events = helper.events()
    await first.remove_agent("helper")
    assert [event async for event in events] == []
    with pytest.raises(a2al.NodeClosed, match="removed"):
        await helper.notes.send(stage.bob.aid)


async def test_every_async_method_is_forwarded_or_is_meant_to_run_in_its_process(stage):
    me = stage.me
    room = await me.rooms.create()
    objects = [me, me.access, me.records, me.notes, me.contacts, me.inbox, me.rooms, me.objects, room]
    inherited = set()
    for one in [*objects, me.chat(me.aid)]:
        [real] = [kind for kind in type(one).__mro__ if kind.__module__ == "a2al"]
        for name, method in inspect.getmembers(real, inspect.isfunction):
            if name[0] != "_" and getattr(type(one), name) is method:
                inherited.add(f"{real.__name__}.{name}")
    local = "chat connect fetch http_client serve serve_streams serve_tcp stop_serving tunnel"
    assert inherited == {"Room.follow", "Inbox.consume", *(f"Agent.{name}" for name in local.split())}


async def test_calls_streams_and_tunnels(stage):
    me, bob = stage.me, stage.bob
    answer = (await me.fetch(bob.aid, "/x", json=[1])).json()
    assert (answer["caller"], answer["body"]) == (str(me.aid), "[1]")
    async with me.http_client() as client:
        assert (await client.get(f"a2al://{bob.aid}/y")).json()["path"] == "/y"

    await bob.stop_serving()
    with pytest.raises(a2al.NotServing) as caught:
        await me.fetch(bob.aid, "/")
    assert caught.value.peer == bob.aid

    data = os.urandom(3_000_000)
    await bob.serve_streams(echo)
    async with me.tunnel(bob.aid) as tunnel:
        assert await echoed_by(tunnel.port, data) == data


async def test_each_kind_of_service(stage):
    me, bob = stage.me, stage.bob
    await me.serve(mirror)
    assert (await bob.fetch(me.aid, "/")).json()["caller"] == str(bob.aid)
    with pytest.raises(a2al.AlreadyServing):
        await me.serve(mirror)
    with pytest.raises(a2al.AccessDenied):
        await (await stage.far.agent("stranger")).fetch(me.aid, "/")
    await me.stop_serving()

    await me.serve(sink)
    assert (await bob.fetch(me.aid, "/", content=bytes(5_000_000))).text == "5000000"
    await me.stop_serving()

    async with tcp_service(echo) as port:
        await me.serve_tcp("127.0.0.1", port)
        async with await bob.connect(me.aid) as stream:
            await stream.send(b"hello")
            await stream.send_eof()
            assert await read_all(stream) == b"hello"


async def test_a_cut_reaches_the_other_end(stage):
    async def handler(stream):
        await stream.send(b"part")
        if await stream.receive() == b"fail":
            raise RuntimeError("The handler fails.")
        with pytest.raises(a2al.ConnectionLost):
            await stream.receive()
        cut.set()

    me, bob, cut = stage.me, stage.bob, anyio.Event()
    await me.serve_streams(handler)
    async with await bob.connect(me.aid) as stream:
        await stream.send(b"fail")
        with pytest.raises(a2al.ConnectionLost, match="handler raised"):
            await read_all(stream)
    async with await bob.connect(me.aid) as stream:
        assert await stream.receive() == b"part"
        await stream.send(b"go on")
        await (await bob.notes.send(me.aid)).wait()  # by when the handler has had that
        await stage.owner.access.deny(bob.aid)
        await cut.wait()


@pytest.mark.limit("A stream in a process that does not own its shared node")
async def test_a_reader_that_stops_holds_back_its_sender_in_both_directions(network, tmp_path):
    async def flood(stream):
        while True:
            await stream.send(bytes(2**16))
            sent.append(2**16)

    async with shared_stage(tmp_path, network=network) as stage:
        me, bob = stage.mes[1], stage.bob
        await bob.stop_serving()
        for sender, reader in (me, bob), (bob, me):
            sent = []
            await sender.serve_streams(flood)
            async with await reader.connect(sender.aid) as stream:
                await anyio.sleep(5)
                stalled_at = sum(sent)
                assert 0 < stalled_at < 3 * 2**20
                while sum(sent) < stalled_at + 2**20:
                    await stream.receive()


@pytest.mark.limit("A stream in a process that does not own its shared node")
@pytest.mark.slow
async def test_the_owner_keeps_little_for_a_process_that_has_stopped_reading(network, tmp_path, monkeypatch):
    async def upload():
        assert (await stage.bob.fetch(me.aid, "/", content=bytes(400_000))).text == "400000"

    limits.lower(monkeypatch, link, "BACKLOG_BYTES", 4 * 2**20, 2**18)
    async with shared_stage(tmp_path, network=network) as stage, anyio.create_task_group() as group:
        me = stage.mes[1]
        await me.serve(sink)
        to_process = client_of(stage.nodes[0]).owner._sessions[-1].link
        socket = to_process._socket
        socket.send_nowait, socket.wait_writable = lambda data: 0, partial(anyio.sleep, 0.5)  # it is full
        for _ in range(6):
            group.start_soon(upload)
        await anyio.sleep(3)
        kept = len(to_process._unsent)
        del socket.send_nowait, socket.wait_writable
    assert 2**18 < kept < 2**20


async def test_calls_are_spread_over_the_processes_that_serve(tmp_path):
    def app(name):
        async def answer(scope, receive, send):
            if scope["path"] == "/slow":
                slow.append(name)
                await anyio.sleep_forever()
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": name.encode()})

        return answer

    async def names():
        return {(await stage.bob.fetch(stage.mes[0].aid, "/")).text for _ in range(9)}

    slow = []
    async with shared_stage(tmp_path, 4) as stage, anyio.create_task_group() as group:
        for name, me in zip("abc", stage.mes, strict=False):
            await me.serve(app(name), lifespan=False)
        assert await names() == set("abc")
        await stage.mes[0].stop_serving()
        assert await names() == set("bc")
        group.start_soon(stage.bob.fetch, stage.mes[0].aid, "/slow")
        await until(lambda: slow)
        async with anyio.create_task_group() as more:
            more.start_soon(stage.bob.fetch, stage.mes[0].aid, "/slow")
            await until(lambda: len(slow) == 2)
            assert sorted(slow) == ["b", "c"]
            more.cancel_scope.cancel()
        group.cancel_scope.cancel()


async def test_messages_and_events(stage):
    me, bob = stage.me, stage.bob
    events = me.events()
    sent = await me.notes.send(bob.aid, "hello", file=b"a file")
    await sent.wait_file(timeout=30)
    assert await sent.wait() == "delivered"
    assert sent == await stage.owner.delivery(sent.id)
    assert (await bob.objects.get((await bob.inbox.receive()).file)).read_bytes() == b"a file"
    assert (await anext(events)).id == sent.id

    async def answer():
        question = await me.inbox.receive()
        await question.defer(delay=0)
        async for question in me.inbox:
            await question.reply(f"attempt {question.attempts}", done=True)
            return

    async with anyio.create_task_group() as group:
        group.start_soon(answer)
        assert (await bob.notes.ask(me.aid, "Which?")).text == "attempt 2"
    assert await me.inbox.list() == []
    with pytest.raises(a2al.NoAnswer):
        await me.notes.ask(bob.aid, timeout=0)

    await me.contacts.add(await bob.contacts.invite())
    await (await me.chat(bob.aid).send("hi")).wait()
    assert [message.text for message in await stage.owner.chat(bob.aid).read()] == ["hi"]


async def test_a_cancelled_receive_takes_nothing(stage):
    me = stage.me
    await (await stage.bob.notes.send(me.aid, "one")).wait()
    for turns in range(0, 60, 3):
        async with anyio.create_task_group() as group:
            taken = []

            async def take(taken=taken):
                taken.append(await me.inbox.receive(hold=True))

            group.start_soon(take)
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()
        message = taken[0] if taken else await stage.owner.inbox.receive(timeout=30)
        assert message.attempts == turns // 3 + 1
        await message.defer(delay=0)


async def test_rooms_and_objects(stage, tmp_path):
    me, bob = stage.me, stage.bob
    room = await me.rooms.create("Plans")
    await room.invite(bob.aid)
    theirs = await bob.rooms.join((await bob.inbox.receive()).room_link)
    assert (room.id, room.title, [room]) == (theirs.id, "Plans", await me.rooms.list())
    entries = room.follow(kind="file")
    await theirs.append("data", file=bytes(300_000))
    entry = await anext(entries)

    reports = []
    path = await me.objects.get(entry.file, tmp_path / "copy", progress=lambda *sizes: reports.append(sizes))
    assert (path.stat().st_size, reports[-1]) == (300_000, (300_000, 300_000))
    await room.leave()
    assert [entry async for entry in entries] == []
    with pytest.raises(a2al.NotAMember):
        await room.read()


async def test_a_method_that_a_library_has_wrapped_is_still_forwarded(stage, monkeypatch):
    async def wrapper(self):
        return await original(self)

    original = a2al.Agent.outbox
    monkeypatch.setattr(a2al.Agent, "outbox", wrapper)
    assert await stage.me.outbox() == []


async def test_a_seller_and_a_buyer_run_in_processes_that_do_not_own_their_node(stage):
    buyer = await stage.nodes[1].agent("buyer")
    async with tasks_fixtures.trading(tasks_fixtures.stall(), stage.me, buyer) as trade:
        bought = await trade.buyer.buy("text.shout", {"text": "a"})
    assert "A" in str(bought.output)


async def test_a_process_knows_what_peers_say_of_the_clock(network, tmp_path):
    async with shared_stage(tmp_path, network=network) as stage:
        clock = AgentInternals(stage.mes[1]).clock
        await until(lambda: clock.is_confirmed)
        an_hour_on = clock.read().wall + 3600
        network.set_clock(stage.nodes[0], 86400)
        assert not clock.has_passed(an_hour_on)
        await until(lambda: clock.is_wrong, timeout=600)
        assert an_hour_on - 3600 < clock.best_guess() < an_hour_on


async def test_arguments_of_the_users_own_classes_are_taken_or_refused_as_ever(stage):
    class Word(enum.StrEnum):
        TAG = "fast"

    class Odd:
        pass

    me = stage.me
    await me.advertise("work", tags=(tag for tag in Word), meta={"sizes": (1, 2)})
    [listing] = await me.discover("work", tags={"fast": 1}.keys())
    assert list(listing.meta["sizes"]) == [1, 2]
    with pytest.raises(TypeError, match="text or bytes, not Odd"):
        await me.notes.send(me.aid, Odd())
    with pytest.raises(TypeError, match="not Delivery"):
        await me.inbox.receive(reply_to=await me.notes.send(me.aid))
    with pytest.raises(TypeError, match="not Inbox"):
        await me.notes.send(me.aid, me.inbox)
    with pytest.raises(TypeError, match="progress"):
        await me.objects.get("0" * 64, progress=lambda done: None)
    with pytest.raises(TypeError, match="colour"):
        await me.notes.send(me.aid, colour="red")


def test_a_blocking_process_with_a_working_directory_of_its_own(tmp_path):
    script = """if True:
        import pathlib, sys
        from a2al import blocking
        with blocking.Node(sys.argv[1], shared=True) as node:
            me = node.agent("me")
            print(me.fetch(me.aid, "/there").json()["path"])
            me.notes.send(me.aid, file=pathlib.Path("report.txt"))
    """
    folder = tmp_path / ("a-long-name-" * 10) / "node"  # which does not fit in a socket's address
    (tmp_path / "report.txt").write_text("All is well.")
    with blocking.Node(folder, listen="127.0.0.1:0", shared=True) as node:
        me = node.agent("me")
        me.access.allow(me.aid)
        me.serve(mirror)
        environment = os.environ | {"PYTHONPATH": str(Path(a2al.__file__).parents[1])}
        command = [sys.executable, "-c", script, folder]
        assert subprocess.check_output(command, cwd=tmp_path, env=environment, text=True) == "/there\n"
        assert me.objects.get(me.inbox.receive().file).read_text() == "All is well."


async def test_a_node_that_is_not_shared_keeps_others_out_and_names_the_option(tmp_path):
    for first, second in (False, False), (False, True), (True, False):
        async with local_node(tmp_path, shared=first):
            with pytest.raises(a2al.DataDirInUse, match="give each `shared=True`"):
                await local_node(tmp_path, shared=second).open()
    with pytest.raises(ValueError, match="data_dir"):
        a2al.Node(shared=True)


async def test_options_that_differ_from_the_owners(stage, tmp_path, caplog):
    with pytest.raises(a2al.DataDirInUse, match="network_key"):
        await stage.join(network_key="k" * 32)
    await stage.join(announce="127.0.0.1:9")
    assert "open with another `announce`" in caplog.text


async def test_another_user_cannot_join(tmp_path):
    other_user()
    script = f"""if True:
        import os, socket, sys
        os.chdir(sys.argv[1])
        os.setuid({NOBODY})
        with socket.socket(socket.AF_UNIX) as link:
            print(link.connect_ex(sys.argv[2]) or link.recv(1))
    """

    async def attempt():
        done = await anyio.run_process([sys.executable, "-I", "-S", "-c", script, path.parent, path.name])
        return done.stdout.decode().strip()

    async with local_node(tmp_path, shared=True):
        [path] = tmp_path.glob("processes/*.sock")
        assert await attempt() == "13"  # EACCES
        path.parent.chmod(0o777)
        path.chmod(0o777)
        assert await attempt() == "b''"  # it is hung up on
        os.chown(path.parent, NOBODY, -1)
        with pytest.raises(a2al.StorageFailed, match="another user's"):
            await local_node(tmp_path, shared=True).open()


async def test_a_clients_timeouts(network, tmp_path):
    async with (
        shared_stage(tmp_path, network=network) as stage,
        stage.mes[1].http_client(timeout=3) as client,
    ):
        url = f"a2al://{stage.bob.aid}/"
        await stage.bob.stop_serving()
        await stage.bob.serve_streams(lambda stream: anyio.sleep_forever())
        with pytest.raises(httpx2.WriteTimeout):
            await client.post(url, content=bytes(2_000_000))
        network.loss = 1
        with pytest.raises(httpx2.ConnectTimeout):
            await client.get(url)
        with pytest.raises(httpx2.ReadTimeout):  # which does not say that it is safe to try again
            await client.post(url)
