"""Hosts and members over the network: the whole course, restarts, owners, the mirror, and faulty hosts."""

import json
import runpy
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import anyio
import pytest
from attrs import asdict, evolve

import a2al
from a2al.coalition import (
    Charter,
    Consent,
    HostFaulty,
    NotApproved,
    OwnerKey,
    Question,
    Refused,
    join,
    open_host,
    read_mirror,
    replay,
)
from a2al.coalition._member import sources
from a2al.coalition._storage import HOST_MIGRATIONS, MEMBER_MIGRATIONS
from a2al.testing._virtual_time import EPOCH
from tests.support.agents import elsewhere, local_node, nodes
from tests.support.coalition_fixtures import CHARTER, LIST, Owner, assign, circle, hosting, seated
from tests.support.tasks_fixtures import on_a_port

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


async def code_of(call):
    with pytest.raises(Refused) as caught:
        await call
    return caught.value.code


async def test_from_gather_to_live_with_the_host_and_a_member_restarted_partway(network, tmp_path):
    async def be_member(name):
        async with network.node(tmp_path / name) as node:
            agent, role = await node.agent(name), "organiser" if name == "Ada" else "helper"
            async with join(agent, aid, code, tmp_path / name, owner=owners[name].ask, role=role) as member:
                with anyio.CancelScope() as owners[name].scope:
                    await example["take_part"](member, example["SKILLS"][name])
                    ends.append(await member.audit(timeout=100))

    async def be_member_twice(name):
        def stop_at_commitment(question):
            return owner.scope.cancel() if question.kind == "commitment" else owner.key.approve(question)

        (owner := owners[name]).answer = stop_at_commitment
        await be_member(name)
        owner.answer = owner.key.approve
        await be_member(name)

    example, ends = runpy.run_path(str(ROOT / "examples" / "coalition.py")), []
    owners = {name: Owner() for name in example["SKILLS"]}
    async with network.node(), anyio.create_task_group() as group:
        async with (
            network.node(tmp_path / "host") as node,
            hosting(me := await node.agent("host"), tmp_path / "host", example["CHARTER"]) as host,
        ):
            aid, code = me.aid, host.code
            for name in owners:
                group.start_soon(be_member_twice if name == "Ben" else be_member, name)
            for kind, title in example["NEEDS"].items():
                await host.need(title, kind=kind)
            await host.wait_for(lambda state: sum(need.offers for need in state.needs) == 8, timeout=100)
            await host.propose()
            await host.wait_for(lambda state: state.phase == "commit", timeout=100)
        await anyio.sleep(30)
        async with (
            network.node(tmp_path / "host") as node,
            hosting(await node.agent("host"), tmp_path / "host", example["CHARTER"]) as host,
        ):
            await host.wait_for(lambda state: {need.status for need in state.needs} == {"done"}, timeout=500)
            assert host.state.phase == "live" and host.code == code
            assert sorted(result.kind for result in host.state.results) == sorted(example["NEEDS"])
            await host.dissolve()
            await anyio.sleep(100)
            assert [state.results for state in ends] == [host.state.results] * 3
    assert [question.kind for question in owners["Ben"].questions] == ["join", "charter", *["commitment"] * 3]


async def test_the_owner_is_shown_each_subject_and_nothing_is_approved_for_it(network):
    async with circle(network) as (host, lead, member):
        task, owner = await assign(host, lead, member), member.owner
        plan = lead.owner.questions[-1]
        assert (plan.summary, plan.content["assignments"]) == (
            "Give 'Shop' to p2",
            [{"task_id": task, "assignee": "p2"}],
        )
        assert [owner.questions[0].content["goal"], owner.questions[1].content["rules"]] == ["A trip", []]
        owner.answer = lambda question: None
        assert await member.commit(task) is None
        assert owner.questions[-1].content["needs"][0]["description"] == "Shop\nBefore noon"
        assert await code_of(member.publish(task, "list", LIST)) == "stage_mismatch"
        owner.answer = lambda question: True
        with pytest.raises(TypeError, match="An owner returns"):
            await member.commit(task)
        owner.answer = lambda question: owner.key.approve(owner.questions[1])
        with pytest.raises(ValueError, match="another question"):
            await member.commit(task)
        owner.answer = OwnerKey.generate().approve
        assert await code_of(member.commit(task)) == "bad_signature"
        [ask] = member.state.mine.asks

        def far_away(question):
            return Consent(
                **json.loads(
                    json.dumps(asdict(owner.key.refuse(Question(**json.loads(json.dumps(asdict(question)))))))
                )
            )

        owner.answer = far_away
        assert await member.commit(task) is False and member.state.needs[0].status == "negotiating"
        assert await member.decide(ask) is None
        assert [event["type"] for event in member.history()].count("coalition.commit") == 1


async def test_an_owner_that_will_not_join_leaves_no_trace(network):
    async with circle(network, 0) as (host,):
        for answer in (lambda question: None, OwnerKey.generate().refuse):
            (owner := Owner()).answer = answer
            with pytest.raises(NotApproved):
                async with seated(await host.node.agent("shy"), host.agent.aid, host.code, owner=owner):
                    pass
        assert len(host.log) == 1


async def test_done_waits_until_it_is_in_order_and_an_early_result_never_counts(network):
    async with circle(network) as (host, lead, member):
        task = await assign(host, lead, member)
        content = {
            "result": 1,
            "need_id": task,
            "kind": "list",
            "title": "",
            "source": "rules",
            "sources": [],
            "data": LIST,
        }
        early = await member.send("observe", {"source": "document", "content": json.dumps(content)})
        with pytest.raises(TimeoutError, match="approved commitment"):
            await member.done(task)
        assert await code_of(lead.commit(task)) == await code_of(lead.done(task)) == "not_authorized"
        async with anyio.create_task_group() as group:
            group.start_soon(member.done, task)
            assert await member.commit(task) and await member.commit(task)
            assert host.log[-3]["envelope"]["event_id"] == early and host.state.results == []
            for kind, data, error in [
                ("list", {"itmes": []}, ValueError),
                ("poem", {}, ValueError),
                ("list", {"items": [{"label": "x" * 65536}]}, a2al.TooLarge),
            ]:
                with pytest.raises(error):
                    await member.publish(task, kind, data)
            result = await member.publish(task, "list", LIST, source="model")
        assert (host.state.needs[0].status, host.state.needs[0].result, host.state.needs[0].source) == (
            "done",
            result,
            "model",
        )
        await member.done(task)


async def test_setbacks_are_planned_anew_by_a_planner_of_ones_own(network):
    def each_alone(offers, held):
        return [{offer.need_id: offer.by} for offer in offers]

    async with circle(network, planner=each_alone) as (host, lead, member):
        assert await code_of(host.propose()) == "no_plan"
        await member.commit(task := await assign(host, lead, member))
        await member.withdraw(task)
        await lead.offer(task)
        await host.propose(lifetime=60)
        await lead.wait_for(lambda state: len(state.mine.asks) == 2)
        await lead.wait_for(lambda state: state.phase == "work", timeout=70)
        plans = await host.propose()
        await host.tension([task], {id: f"By {plan[task]}" for id, plan in plans.items()})
        [mine] = [id for id, plan in plans.items() if plan[task] == "p1"]
        lead.owner.answer = lambda question: lead.owner.key.approve(question, option=mine)
        await lead.decide(
            await lead.wait_for(lambda state: next((a for a in state.mine.asks if a.kind != "plan"), None))
        )
        assert len(lead.owner.questions[-1].content["plans"]) == 2 and lead.state.needs[0].assignee == "p1"
        await member.ripple("Rain", [task])
        said = await member.say("Sorry", to="p1", intent="caveat")
        assert await code_of(member.send("leave", {}, scope={"audience": "host"})) == "scope_violation"
        await member.leave()
        await host.revise(evolve(CHARTER, goal="A walk", deadline=datetime.fromtimestamp(EPOCH + 1000, UTC)))
        assert [state.seats[1].state async for state in member.follow()] == [
            "left"
        ] and member.state.goal == "A trip"
        assert await code_of(lead.wait_for(lambda state: False)) == "stage_mismatch"
        assert lead.history()[-1]["payload"]["reason"] == "deadline" and said in [
            one["id"] for one in lead.history()
        ]


@pytest.mark.limit("A member's messages")
async def test_a_member_that_talks_too_fast_is_slowed(network):
    async with circle(network, 1) as (host, member):
        start = anyio.current_time()
        for _ in range(7):
            await member.ripple("Rain", [])
        assert 20 <= round(anyio.current_time() - start) <= 22
        assert (
            sum(
                host._sequencer._message_limiter.try_acquire(1, anyio.current_time() + 100)
                for _ in range(300)
            )
            == 200
        )


async def test_the_mirror_outlives_the_host_with_its_large_records(network, tmp_path):
    long = {"items": [{"label": "é" * 5000, "who": "", "provenance": ""}]}
    async with network.node(tmp_path) as node, elsewhere(network) as (far, close):
        me, other = await node.agent("member"), await far.agent("host")
        async with hosting(other) as host, seated(me, other.aid, code := host.code, tmp_path) as member:
            await member.commit(task := await assign(host, member, member))
            await member.publish(task, "list", long)
            log = host.log
        await close()
        assert await me.inbox.list() == []
    async with network.node(tmp_path) as node:
        me, owner = await node.agent("member"), Owner()
        async with join(me, other.aid, code.lower(), tmp_path, owner=owner.ask) as member:
            assert await read_mirror(me, member.mirror) == member.log == log
            assert (await member.audit()).results[0].data == long and not owner.questions
        with pytest.raises(a2al.NodeClosed):
            await member.say("late")


@pytest.mark.parametrize("fault", ["shortened", "forked"])
async def test_a_host_that_goes_back_on_its_log_is_exposed(network, tmp_path, fault, caplog):
    async with network.node() as node:
        me, other, folder = await node.agent("member"), await node.agent("host"), tmp_path / "host"
        async with (
            hosting(other, folder) as host,
            seated(me, other.aid, code := host.code, tmp_path) as member,
        ):
            await member.say("I was here")
        with closing(sqlite3.connect(folder / "coalition-host.db")) as db, db:
            db.executescript("DELETE FROM log WHERE seq = 4; DELETE FROM _shadow_log WHERE seq = 4")
        async with hosting(other, folder) as host:
            for _ in range(2 * (fault == "forked")):
                await host.need("Something else")
            with pytest.raises(HostFaulty, match="signed for"):
                replay(host.log, host=other.aid, receipts=member.receipts)
            async with join(me, other.aid, code, tmp_path, owner=Owner().ask) as member:
                with pytest.raises(HostFaulty):
                    await member.say("Again")
                assert member.log[-1]["envelope"]["payload"]["text"] == "I was here" and "host" in caplog.text


async def test_a_member_can_follow_a_host_that_has_only_the_drafts_routes(network):
    def draft_only(app):
        async def wrapped(scope, receive, send):
            await app({**scope, "path": scope["path"].replace("/v1/log", "/gone")}, receive, send)

        return wrapped

    async with circle(network, 0, wrap=draft_only) as (host,):
        with pytest.raises(Refused, match="trust_feed"):
            async with seated(await host.node.agent("strict"), host.agent.aid, host.code, role="help"):
                pass
        async with seated(
            await host.node.agent("easy"), host.agent.aid, host.code, trust_feed=True
        ) as member:
            await member.commit(task := await assign(host, member, member))
            await anyio.sleep(700)  # past the end of one stream
            await member.publish(task, "list", LIST)
            await member.done(task)
            assert member.state.needs == host.state.needs and member.log == []
            await member.leave()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_member_joins_at_a_url_with_an_invitation(tmp_path):
    (key := OwnerKey.generate()).save(tmp_path / "owner.json")
    with pytest.raises(FileExistsError):
        key.save(tmp_path / "owner.json")
    async with (
        local_node() as far,
        local_node() as near,  # which cannot reach the host's node
        open_host(await far.agent("host"), Charter("A trip"), None, invitations_only=True) as host,
        on_a_port(host) as url,
    ):
        pasted, owner = f' "{await host.invite()}"\n', OwnerKey.load(tmp_path / "owner.json").approve
        async with join(
            me := await near.agent("member"), url + "/", pasted, None, owner=owner, name="Zoë"
        ) as member:
            assert await member.decide(member.state.mine.asks[0])
            await member.commit(await assign(host, member, member))
            assert (host.state.seats[0].label, host.state.seats[0].aid, host.code) == (
                "Zoë",
                str(me.aid),
                None,
            )
            await member.leave()


async def test_a_folder_is_for_one_coalition_and_a_charter_must_make_sense(network, tmp_path):
    for options in (
        {"required": "boss"},
        {"roles": {}},
        {"roles": {"a": 60, "b": 60}},
        {"roles": ["a"]},
        {"deadline": "soon"},
    ):
        with pytest.raises((ValueError, TypeError)):
            Charter("A trip", **options)
    async with nodes(network, 1) as [node]:
        me, other = await node.agent("member"), await node.agent("host")
        async with hosting(other, tmp_path) as host, seated(me, other.aid, host.code, tmp_path):
            pass
        for opening in (
            open_host(other, Charter("Another"), tmp_path),
            open_host(me, CHARTER, tmp_path),
            seated(me, other.aid, "ABC-DEFG", tmp_path),
        ):
            with pytest.raises(ValueError, match="a folder for each"):
                async with opening:
                    pass
        with pytest.raises(ValueError, match="not a code"):
            async with seated(me, other.aid, "ABC-DEF0"):
                pass


@pytest.mark.parametrize("number", range(1, max(len(HOST_MIGRATIONS), len(MEMBER_MIGRATIONS)) + 1))
async def test_a_host_and_a_member_of_every_format_go_on(network, number, tmp_path):
    shutil.copytree(ROOT / "tests" / "folders" / f"coalition-format-{number}", folder := tmp_path / "kept")
    facts = json.loads((folder / "facts.json").read_text())
    await anyio.sleep(100)
    async with network.node() as node:
        other, me = [
            await node.agent(name, identity=a2al.Identity.load(folder / f"{name}.json"))
            for name in ("host", "member")
        ]
        async with hosting(other, folder) as host, seated(me, other.aid, facts["code"], folder) as member:
            assert member.state.model_dump() == facts["state"]
            await member.done(host.state.needs[0].id)
            assert (await member.audit()).needs[0].status == "done"


async def test_a_plan_that_is_still_open_counts_against_capacity(network):
    async with circle(network, 1) as (host, member):
        for title in ("Shop", "Cook"):
            await member.offer(await host.need(title), capacity=1)
        await host.propose(lifetime=10)
        assert await code_of(host.propose()) == "no_plan"
        await host.wait_for(lambda state: "proposed" not in [need.status for need in state.needs])
        assert [len(plan) for plan in (await host.propose()).values()] == [1]


async def test_a_ripple_does_not_shut_the_door(network):
    async with circle(network, 1) as (host, member):
        await member.ripple("Rain", [await host.need("Shop")])
        async with seated(await host.node.agent("late"), host.agent.aid, host.code) as late:
            assert late.state.stage == "gather"


async def test_a_tension_shows_the_needs_of_the_plans_that_it_can_decide(network):
    async with circle(network, 1) as (host, member):
        await member.offer(await host.need("Pay for all"))
        [plan] = await host.propose()
        await host.tension([await host.need("Pick a colour")], {plan: "Red", "other": "Blue"})
        member.owner.answer = lambda question: None
        await member.decide((await member.wait_for(lambda state: state.mine.asks[1:]))[0])
        needs = member.owner.questions[-1].content["needs"]
        assert [need["description"] for need in needs] == ["Pick a colour", "Pay for all"]


async def test_a_mirror_that_lags_or_has_been_left_is_no_fault_of_the_hosts(network, monkeypatch):
    async def fail(*arguments, **options):
        raise a2al.StorageFailed("The disk is full.")

    async with circle(network, 1) as (_, member):
        await member.audit()
        with monkeypatch.context() as patch:
            patch.setattr(a2al.Room, "append", fail)
            await member.say("Hello")
            with pytest.raises(TimeoutError, match="3 of the 4"):
                await member.audit(timeout=1)
        await member.leave()
        assert (await member.audit()).seats[0].state == "left"


async def test_a_message_too_deep_for_its_request_is_not_the_hosts_fault(network):
    async with circle(network, 1) as (_, member):
        with pytest.raises(ValueError, match="nested"):
            await member.send("observe", {"content": json.loads("[" * 28 + "]" * 28)})
        await member.say("Still here")


class Proxy:
    """It gives the host's JSON to `change(path, answer)`, and passes on what that returns."""

    def __init__(self):
        self.change, self.headers = lambda path, answer: answer, None

    def wrap(self, app):
        async def wrapped(scope, receive, send):
            async def relay(message):
                if message["type"] == "http.response.start":
                    message["headers"] = []  # since the length may change
                else:
                    answer = self.change(scope["path"], json.loads(message["body"]))
                    message["body"] = answer if type(answer) is bytes else json.dumps(answer).encode()
                await send(message)

            await app({**scope, "headers": self.headers or scope["headers"]}, receive, relay)

        return wrapped


async def test_a_proxys_own_page_is_waited_out(network):
    async with circle(network, 1, wrap=(proxy := Proxy()).wrap) as (_, member):
        pages = dict.fromkeys(["/a2a", "/v1/log"], b"<h1>Back soon</h1>")
        proxy.change = pages.pop
        await member.say("Hello")
        assert not pages


async def test_a_host_that_promises_more_and_gives_none_is_not_asked_for_ever(network):
    def promise(path, page):
        pages.append(page)
        return page | {"end": page["end"] + (len(pages) < 50)}

    async with circle(network, 1, wrap=(proxy := Proxy()).wrap) as (host, member):
        pages, proxy.change = [], promise
        await host.need("Shop")
        with pytest.raises(HostFaulty, match="gives none"):
            await member.wait_for(lambda state: False, timeout=10)
        assert len(pages) < 4


@pytest.mark.parametrize("seat", ["p1", "p2"])
async def test_a_receipt_for_another_members_join_gives_no_seat(network, seat):
    async def log_nothing(*arguments):
        token = first._source._client.welcome.token
        proxy.headers = [(b"authorization", f"Bearer {token}".encode())]
        return 2

    async with circle(network, 1, wrap=(proxy := Proxy()).wrap) as (host, first):
        host._sequencer.submit = log_nothing
        proxy.change = lambda path, answer: answer | {"participant": seat}
        with anyio.fail_after(30), pytest.raises(HostFaulty, match="lacks this member"):
            async with seated(await host.node.agent("second"), host.agent.aid, host.code):
                pass


async def test_a_member_goes_on_once_its_full_disk_is_mended(network, monkeypatch):
    def fail_once(*arguments):
        monkeypatch.undo()
        raise sqlite3.OperationalError("database or disk is full")

    async with circle(network, 1) as (host, member):
        monkeypatch.setattr("a2al.coalition._storage.add_receipt", fail_once)
        await host.need("Shop")
        await member.wait_for(lambda state: state.needs, timeout=10)


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("is_compared", [False, True])
async def test_a_feed_that_nests_without_end_is_the_hosts_fault(network, is_compared, is_moved):
    def deepening(app):
        async def wrapped(scope, receive, send):
            async def relay(message):
                if b"STATE_DELTA" in message.get("body", b""):
                    message["body"] = (
                        f"data: {json.dumps({'type': 'STATE_DELTA', 'delta': delta})}\n\n".encode()
                    )
                await send(message)

            await app(scope, receive, relay)

        return wrapped

    place, nest = "/room/deep", json.loads("[" * 25 + "]" * 25)
    delta = [{"op": "add", "path": place + "/0" * 25 * level, "value": nest} for level in range(60)]
    if is_moved:
        wrapping = [
            {"op": "add", "path": "/room/outer", "value": nest},
            {"op": "move", "from": place, "path": "/room/outer" + "/0" * 25},
            {"op": "move", "from": "/room/outer", "path": place},
        ]
        delta = delta[:1] + wrapping * 4000
    delta += [{"op": "test", "path": place, "value": 0}] * is_compared
    async with circle(network, 0, wrap=deepening) as (host,):
        me = await host.node.agent("easy")
        async with join(me, host.agent.aid, host.code, None, owner=Owner().ask, trust_feed=True) as member:
            await host.need("Shop")
            with pytest.raises(HostFaulty, match="malformed"):
                await member.wait_for(lambda state: False, timeout=10)


@pytest.mark.limit("Reads of the feed and the log")
async def test_a_feed_that_grows_without_end_is_the_hosts_fault(network, monkeypatch):
    assert sources.STREAM_CHARACTERS_MAX == 256 * 2**20
    monkeypatch.setattr(sources, "STREAM_CHARACTERS_MAX", 20_000)
    async with circle(network, 0) as (host,):
        me = await host.node.agent("easy")
        async with join(me, host.agent.aid, host.code, None, owner=Owner().ask, trust_feed=True) as member:
            for _ in range(50):
                await host.need("Shop", detail="x" * 200)
                await anyio.sleep(1)
            with pytest.raises(HostFaulty, match="too large"):
                await member.wait_for(lambda state: False, timeout=10)


@pytest.mark.limit("A coalition's mirror")
async def test_a_record_of_the_mirror_is_not_fetched_if_it_is_too_large(network):
    async with nodes(network, 2) as (near, far):
        host, member = await near.agent("host"), await far.agent("member")
        await (room := await host.rooms.create("Mirror")).invite(member.aid)
        await room.append(kind="coalition", file=b"{}".ljust(256 * 1024))
        entries = (await member.rooms.join(room.link)).follow(after=0, kind="coalition")
        await anext(entries)
        assert await read_mirror(member, room.link) == [{}]
        await room.append(kind="coalition", file=b"{}".ljust(256 * 1024 + 1))
        await anext(entries)
        with pytest.raises(a2al.A2ALError, match=r"262,?144"):
            await read_mirror(member, room.link)


@pytest.mark.limit("A coalition's mirror")
async def test_a_member_follows_only_so_many_mirrors(network):
    async with circle(network, 1, wrap=(proxy := Proxy()).wrap) as (host, member):
        links = {member.mirror}
        for _ in range(6):
            room = await host.agent.rooms.create("Another")
            proxy.change = lambda path, page, link=room.link: page | {"mirror": link}
            await member.say("Hello")
            links.add(member.mirror)
        assert len(links) == 4
