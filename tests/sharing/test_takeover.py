"""What happens to a shared node when one of its processes leaves or crashes."""

from functools import partial

import anyio
import pytest

import a2al
from a2al._runtime.sharing.folder import ProcessFolder
from tests.support.agents import local_node, mirror, until
from tests.support.sharing import client_of, crash, lose_answers, shared_stage

ENDINGS = [a2al.Node.aclose, crash]


async def all_delivered(agent, but):
    return all(delivery.peer == but for delivery in await agent.outbox())


def slow_app(began=None):
    """An app that takes as many seconds as its path says."""

    async def app(scope, receive, send):
        if scope["type"] == "http":
            if began is not None:
                began.append(scope["query_string"])
            await anyio.sleep(float(scope["path"][1:]))
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"done"})

    return app


@pytest.mark.anyio
@pytest.mark.parametrize("end", ENDINGS)
async def test_what_was_waiting_goes_on_at_the_next_owner(tmp_path, end):
    async def keep(name, call):
        results[name] = await call()

    results = {}
    async with shared_stage(tmp_path, 3) as stage:
        _, me, other = stage.mes
        bob, address = stage.bob, stage.nodes[1].address
        room = await me.rooms.create()
        await other.serve(mirror)
        async with anyio.create_task_group() as group:
            group.start_soon(keep, "note", other.inbox.receive)
            group.start_soon(keep, "answer", partial(me.notes.ask, bob.aid, "Well?"))
            group.start_soon(keep, "entry", partial(anext, room.follow(kind="msg")))
            question = await bob.inbox.receive()
            events = me.events()

            await end(stage.nodes[0])
            await question.reply("Yes.")
            await bob.notes.send(me.aid, "By the way.")
            await room.append("Still here.")
        assert {name: result.text for name, result in results.items()} == {
            "answer": "Yes.",
            "note": "By the way.",
            "entry": "Still here.",
        }
        while not isinstance(event := await anext(events), a2al.NoteReceived):
            pass
        assert event.id == results["answer"].id
        assert (await bob.fetch(me.aid, "/there")).json()["path"] == "/there"
        assert stage.nodes[2].address == address
        assert (await stage.nodes[2].status()).duplicates == []
        assert len(await bob.inbox.list()) == 1  # the question was not sent again


@pytest.mark.anyio
@pytest.mark.parametrize("which", ["the owner", "another"])
async def test_only_the_messages_of_a_process_that_ends_are_unread_again(tmp_path, which):
    async with shared_stage(tmp_path, 3) as stage:
        index = 0 if which == "the owner" else 1
        ending, staying = stage.mes[index], stage.mes[2]
        for text in "kept", "lost", "held":
            await stage.bob.notes.send(staying.aid, text)
        kept = await staying.inbox.receive()
        await ending.inbox.receive()
        await ending.inbox.receive(hold=True)
        await crash(stage.nodes[index])

        again = await staying.inbox.receive()
        assert (again.text, again.attempts) == ("lost", 2)
        assert [message.state for message in await staying.inbox.list()] == ["taken", "taken", "held"]
        await kept.done()
        assert [message.text for message in await staying.inbox.list()] == ["lost", "held"]


@pytest.mark.anyio
async def test_a_call_whose_answer_is_lost_with_the_owner_has_its_effect_once(tmp_path):
    """The owner is ended as soon as the effects are on disk, which is before some of them are answered."""

    async def keep(call):
        results.append(await call())

    async with shared_stage(tmp_path, 2) as stage:
        me, bob = stage.mes[1], stage.bob
        room = await me.rooms.create()
        await (await bob.notes.send(me.aid, "job")).wait()
        carol = await stage.far.agent("carol")
        left, removed = await me.rooms.create(), (await stage.nodes[1].agent("removed")).aid
        await room.invite(removed)
        lost, results = lose_answers(stage.nodes[0]), []
        calls = [partial(me.notes.send, bob.aid, "once"), partial(room.append, "once"), me.rooms.create]
        calls += [left.leave, partial(room.invite, carol.aid), partial(room.remove, removed)]
        calls += [partial(stage.nodes[1].remove_agent, "removed"), me.inbox.receive]
        async with anyio.create_task_group() as group:
            for call in calls:
                group.start_soon(keep, call)
            await until(lambda: sum(type(frame).__name__ == "Answer" for frame in lost) == len(calls))
            await crash(stage.nodes[0])

        found = {type(result).__name__: result for result in results}
        await found["Delivery"].wait()
        assert [message.id for message in await bob.inbox.list()] == [found["Delivery"].id]
        assert await room.read(kind="msg") == [found["Entry"]]
        assert len(await me.rooms.list()) == 2
        assert (found["Message"].text, found["Message"].attempts) == ("job", 1)
        await until(lambda: all_delivered(me, but=removed))
        assert len(await carol.inbox.list()) == 1


@pytest.mark.parametrize("call_s", [0.01, 6, 25])
@pytest.mark.slow
async def test_no_call_fails_while_every_process_is_replaced(network, tmp_path, call_s):
    async def keep_calling(caller, peer, name):
        number = 0
        while not is_over:
            number += 1
            made.append(f"{name}{number}".encode())
            assert (
                await caller.fetch(peer, f"/{call_s}?{name}{number}", method="POST", timeout=None)
            ).text == "done"
            await anyio.sleep(0.3)

    made, began, is_over = [], [], False
    async with shared_stage(tmp_path, 2, network) as stage, anyio.create_task_group() as group:
        await stage.bob.stop_serving()
        for agent in [stage.bob, *stage.mes]:
            await agent.serve(slow_app(began))
        outlaster = await stage.join()
        for name in "abc":
            group.start_soon(keep_calling, stage.bob, outlaster.aid, name)
            await anyio.sleep(call_s / 3)
        group.start_soon(keep_calling, outlaster, stage.bob.aid, "out")
        async with anyio.create_task_group() as closing:
            for node in stage.nodes[:2]:
                closing.start_soon(node.aclose)
            await anyio.sleep(1)
            await (await stage.join()).serve(slow_app(began))
        count = len(began)
        await until(lambda: len(began) > count + 8, timeout=300)
        is_over = True
    assert sorted(began) == sorted(made)


@pytest.mark.anyio
@pytest.mark.slow
async def test_no_post_fails_or_runs_twice_when_processes_leave_under_load(tmp_path):
    async def keep_calling():
        while not is_over:
            made.append(b"%d" % len(made))
            await stage.bob.fetch(stage.mes[0].aid, f"/0.01?{len(made) - 1}", method="POST")

    made, began, is_over = [], [], False
    async with shared_stage(tmp_path, 1) as stage, anyio.create_task_group() as group:
        await stage.mes[0].serve(slow_app(began))
        for _ in range(16):
            group.start_soon(keep_calling)
        for _ in range(3):
            await (await stage.join()).serve(slow_app(began))
            await (await stage.join()).serve(slow_app(began))
            await stage.nodes.pop().aclose()
            await stage.nodes.pop(0).aclose()  # the owner
            goal = len(began) + 32
            await until(lambda goal=goal: len(began) > goal)
        is_over = True
    assert sorted(began) == sorted(made)


async def test_a_call_that_the_owner_lets_in_as_it_leaves_is_finished_past_the_timeout(network, tmp_path):
    async def call():
        assert (await stage.bob.fetch(me.aid, "/20", method="POST")).text == "done"

    async with shared_stage(tmp_path, 2, network) as stage, anyio.create_task_group() as group:
        me = stage.mes[1]
        await me.serve(slow_app(began := []))
        group.start_soon(call)
        await until(lambda: began)
        group.start_soon(stage.nodes[0].aclose)
        await anyio.sleep(19)
        await call()


@pytest.mark.parametrize("is_older", [True, False])
@pytest.mark.slow
async def test_an_endless_stream_does_not_keep_new_calls_waiting_for_long(network, tmp_path, is_older):
    async def endless():
        with pytest.raises(a2al.ConnectionLost):
            await stage.bob.fetch(me.aid, "/1000", timeout=None)

    async with shared_stage(tmp_path, 2, network) as stage, anyio.create_task_group() as group:
        me = stage.mes[1]
        await me.serve(slow_app(began := []))
        group.start_soon(endless if is_older else partial(stage.bob.fetch, me.aid, "/1"))
        await until(lambda: began)
        group.start_soon(stage.nodes[0].aclose)
        if not is_older:
            await anyio.sleep(0.5)
            group.start_soon(endless)
        until_s = anyio.current_time() + 35
        while anyio.current_time() < until_s:
            await stage.bob.fetch(me.aid, "/0.1", method="POST", timeout=6)
            await anyio.sleep(0.5)


@pytest.mark.limit("A peer that says that it is restarting")
async def test_a_caller_does_not_wait_for_ever_for_a_restart(network, tmp_path):
    async with shared_stage(tmp_path, 1, network, shutdown_timeout=500) as stage:
        [me] = stage.mes
        await me.serve(slow_app(began := []))
        async with anyio.create_task_group() as group:
            group.start_soon(partial(stage.bob.fetch, me.aid, "/200", timeout=None))
            await until(lambda: began)
            group.start_soon(stage.nodes[0].aclose)
            await anyio.sleep(1)
            since = anyio.current_time()
            with pytest.raises(a2al.ConnectionLost, match="restarting, and has not acted"):
                await stage.bob.fetch(me.aid, "/0", method="POST", timeout=None)
            assert anyio.current_time() - since == pytest.approx(25 * 5, abs=2)
        assert len(began) == 1


async def test_a_post_that_a_crashed_owner_may_have_sent_is_not_sent_again(network, tmp_path):
    async def post():
        with pytest.raises(a2al.ConnectionLost):
            await stage.mes[1].fetch(stage.bob.aid, "/1", method="POST")

    async with shared_stage(tmp_path, 2, network) as stage:
        await stage.bob.stop_serving()
        await stage.bob.serve(slow_app(began := []))
        await stage.mes[1].fetch(stage.bob.aid, "/0")
        async with anyio.create_task_group() as group:
            group.start_soon(post)
            await until(lambda: len(began) == 2)
            await crash(stage.nodes[0])
        await stage.mes[1].fetch(stage.bob.aid, "/0")
        assert len(began) == 3


@pytest.mark.anyio
async def test_a_script_that_takes_over_keeps_the_node_on_its_network_and_port(tmp_path):
    key = "k" * 32
    async with local_node(network_key=key) as seed:
        server = await local_node(tmp_path, shared=True, bootstrap=seed.address, network_key=key).open()
        address = server.address
        async with a2al.Node(tmp_path, shared=True) as script:
            me = await script.agent("me")
            await server.aclose()
            await me.wait_for((await seed.agent("bob")).aid, timeout=30)
            assert script.address == address


async def test_a_script_that_comes_between_two_owners_does_not_take_over(network, tmp_path, monkeypatch):
    try_to_own = ProcessFolder.try_to_own
    async with shared_stage(tmp_path, 2, network, announce="192.0.2.1:9") as stage:
        async with anyio.create_task_group() as group:
            # The worker is slow to notice, and the script is not.
            monkeypatch.setattr(
                ProcessFolder, "try_to_own", lambda one: None if one._lock else try_to_own(one)
            )
            await crash(stage.nodes[0])
            group.start_soon(partial(stage.join, announce=()))
            await anyio.sleep(1)
            monkeypatch.undo()
        assert stage.nodes[2].address == "192.0.2.1:9"


async def test_an_owner_that_does_not_answer_holds_up_no_timeout_and_no_close(network, tmp_path):
    async with shared_stage(tmp_path, 2, network) as stage:
        owner, node = stage.nodes
        lose_answers(owner)
        began = anyio.current_time()
        with pytest.raises(TimeoutError, match=r"2 s .* not answering"):
            await stage.mes[1].inbox.receive(timeout=2)
        await node.aclose()
        assert anyio.current_time() - began == pytest.approx(2 + 5 + 10, abs=0.5)


async def test_a_timeout_runs_on_across_a_takeover(network, tmp_path):
    async def crash_later():
        await anyio.sleep(6)
        await crash(stage.nodes[0])

    async with shared_stage(tmp_path, 2, network) as stage, anyio.create_task_group() as group:
        group.start_soon(crash_later)
        began = anyio.current_time()
        with pytest.raises(TimeoutError, match="came in 10 s"):
            await stage.mes[1].inbox.receive(timeout=10)
        assert anyio.current_time() - began == pytest.approx(10, abs=0.5)


@pytest.mark.anyio
async def test_a_backup_that_the_owners_crash_has_cut_says_so(tmp_path):
    async def back_up():
        with pytest.raises(a2al.StorageFailed, match="has ended"):
            await stage.nodes[1].backup(tmp_path / "backup")

    async with shared_stage(tmp_path / "node") as stage, anyio.create_task_group() as group:
        await stage.nodes[1].backup(tmp_path / "earlier")
        lost = lose_answers(stage.nodes[0])
        group.start_soon(back_up)
        await until(lambda: lost)
        await crash(stage.nodes[0])
    async with local_node(tmp_path / "earlier") as restored:
        assert (await restored.agent("me")).aid == stage.mes[0].aid


async def test_a_call_that_a_busy_process_has_not_yet_read_is_waited_for(network, tmp_path):
    async def be_busy_and_then_serve(stream):
        await anyio.sleep(5)
        await serve(stream)

    async with shared_stage(tmp_path, 2, network) as stage, anyio.create_task_group() as group:
        me = stage.mes[1]
        await me.serve(slow_app())
        client = client_of(stage.nodes[1])
        serve, client._serve = client._serve, be_busy_and_then_serve

        async def close_soon():
            await until(lambda: client._streams)
            await stage.nodes[0].aclose()

        group.start_soon(close_soon)
        assert (await stage.bob.fetch(me.aid, "/0", method="POST")).text == "done"


@pytest.mark.anyio
async def test_what_was_sent_leaves_although_all_the_processes_close_at_once(tmp_path):
    async def send_and_close(node, me):
        await me.notes.send(stage.bob.aid)
        await node.aclose()

    async with shared_stage(tmp_path, 4) as stage:
        async with anyio.create_task_group() as group:
            for node, me in zip(stage.nodes, stage.mes, strict=True):
                group.start_soon(send_and_close, node, me)
        assert len(await stage.bob.inbox.list()) == 4
    assert list(tmp_path.glob("processes/*.process")) == []


@pytest.mark.anyio
@pytest.mark.slow
async def test_calls_fail_while_no_process_can_take_over_and_then_work_again(tmp_path, caplog):
    async with shared_stage(tmp_path / "node", 2) as stage:
        lock = tmp_path / "node/processes/owner.lock"
        lock.unlink()
        lock.mkdir()
        await crash(stage.nodes[0])
        with pytest.raises(IsADirectoryError):
            await stage.mes[1].outbox()
        assert "has no owner" in caplog.text
        lock.rmdir()
        assert await stage.mes[1].outbox() == []
