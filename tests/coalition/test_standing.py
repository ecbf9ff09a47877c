"""Who has a say in a coalition: members that have not accepted the charter, named deciders, and removal."""

from contextlib import AsyncExitStack

import anyio
import pytest

import a2al
from a2al.coalition import Charter, Refused, join, replay
from tests.support import released, released_coalition
from tests.support.agents import local_node, nodes
from tests.support.coalition_fixtures import LIST, Owner, assign, circle, hosting, seated

pytestmark = pytest.mark.slow

EVERYONE_DECIDES = Charter("A trip")


async def code_of(call):
    with pytest.raises(Refused) as caught:
        await call
    return caught.value.code


async def answer(*members):
    """Have each member's owner answer the first thing that it is asked."""
    for member in members:
        await member.decide((await member.wait_for(lambda state: state.mine.asks, timeout=30))[0])


def statuses(viewer):
    return [need.status for need in viewer.state.needs]


async def test_only_those_who_have_accepted_the_charter_decide_or_ripple(network):
    async with circle(network, 1, charter=EVERYONE_DECIDES) as (host, keen), AsyncExitStack() as stack:
        owners = Owner(), Owner()
        silent, against = [
            await stack.enter_async_context(
                join(await host.node.agent(name), host.agent.aid, host.code, None, owner=owner.ask)
            )
            for name, owner in zip(("silent", "against"), owners, strict=True)
        ]
        owners[1].answer = owners[1].key.refuse
        await answer(against)
        task = await assign(host, keen, keen)
        assert await keen.commit(task)
        for member in (silent, against):
            assert await code_of(member.ripple("No", [task])) == "not_authorized"

        await host.tension([other := await host.need("Cook")], {"a": "One", "b": "Two"})
        keen.owner.answer = lambda question: keen.owner.key.approve(question, option="a")
        await answer(keen)
        assert statuses(host) == ["committed", "no offers"]

        keen.owner.answer = keen.owner.key.approve
        await answer(silent)
        await keen.offer(other, capacity=2)
        await host.propose()
        await answer(keen)
        assert statuses(host) == ["committed", "proposed"]
        await answer(silent)
        assert statuses(host) == ["committed", "decided"]

        await host.revise(EVERYONE_DECIDES)
        await keen.wait_for(lambda state: not state.seats[0].signed, timeout=30)
        assert (
            await code_of(keen.commit(other)) == await code_of(keen.ripple("No", [task])) == "not_authorized"
        )
        await keen.withdraw(task)
        keen.owner.answer = keen.owner.key.refuse
        assert await keen.commit(other) is False
        assert replay(host.log, host=host.agent.aid).needs == host.state.needs == keen.state.needs


async def test_a_revision_names_participants_and_supersedes_the_plan_that_waits(network):
    async with circle(network, charter=EVERYONE_DECIDES) as (host, keen, absent):
        await keen.offer(task := await host.need("Shop"))
        await host.propose()
        await answer(keen)
        with pytest.raises(ValueError, match=r"`deciders` has 'p9'"):
            await host.revise(Charter("A trip", deciders="p9"))
        await host.revise(Charter("A trip", deciders=absent.participant))
        assert host.state.phase == "work"
        await answer(keen)
        with pytest.raises(Refused, match=r"No decider has accepted the charter\. It names p2"):
            await host.propose()

        await host.revise(Charter("A trip", deciders=keen.participant))
        await answer(keen)
        await absent.wait_for(lambda state: len(absent.log) == len(host.log), timeout=30)
        await answer(absent)
        await host.propose()
        await answer(keen)
        assert await keen.commit(task)


async def test_a_removed_member_is_out_for_good_and_its_work_is_planned_anew(network, tmp_path):
    async with network.node() as node:
        me, first, second = [await node.agent(name) for name in ("host", "first", "second")]
        async with (
            hosting(me, tmp_path, EVERYONE_DECIDES) as host,
            seated(first, me.aid, host.code, tmp_path / "keen", owner := Owner()) as keen,
        ):
            async with seated(second, me.aid, host.code, tmp_path) as member:
                for title in ("Shop", "Cook"):
                    await member.offer(await host.need(title), capacity=2)
                await host.propose()
                await answer(keen, member)
                finished, dropped = [need.id for need in host.state.needs]
                assert await member.commit(finished) and await member.commit(dropped)
                await member.publish(finished, "list", LIST)
                await member.done(finished)
                await keen.offer(await host.need("Wash"), capacity=2)
                await host.propose()

                await host.remove(member.participant)
                count = len(host.log)
                await host.remove(member.participant)
                assert len(host.log) == count and statuses(host) == ["done", "no offers", "negotiating"]
                assert await code_of(host.remove("p9")) == "unknown_participant"
                assert [state.seats[1].state async for state in member.follow()][-1] == "left"
                assert await code_of(member.ripple("No", [dropped])) == "unknown_participant"
                await member.leave()
                assert (await member.audit()).seats[1].state == "left"

        async with (
            hosting(me, tmp_path, EVERYONE_DECIDES) as host,
            seated(first, me.aid, host.code, tmp_path / "keen", owner) as keen,
        ):
            await keen.offer(dropped, capacity=2)
            await host.propose()
            await answer(keen)
            assert [need.status for need in (await keen.audit()).needs] == ["done", "decided", "decided"]
            assert set(await (await me.rooms.get(host.mirror)).members()) == {me.aid, first.aid}
            async with seated(second, me.aid, host.code, tmp_path) as member:
                assert len(member.log) == count


async def test_a_removal_before_the_first_plan_frees_the_seat(network):
    charter = Charter("A trip", roles={"lead": 1, "help": 1}, required=["lead", "help"])
    async with circle(network, 0, charter=charter) as (host,):
        idle, keen = await host.node.agent("idle"), await host.node.agent("keen")
        async with seated(idle, host.agent.aid, host.code, trust_feed=True) as member:
            await host.remove("p1")
            assert [state.seats[0].state async for state in member.follow()][-1] == "left"
        with pytest.raises(Refused, match="nobody joins twice"):
            async with seated(idle, host.agent.aid, host.code):
                pass
        async with seated(keen, host.agent.aid, await host.invite(role="lead")) as member:
            assert member.state.seats[1].role == "lead"


async def test_dissolve_returns_as_soon_as_the_members_have_heard(network):
    async with (
        nodes(network, 2) as (near, far),
        hosting(me := await far.agent("host")) as host,
        seated(await near.agent("member"), me.aid, host.code) as member,
    ):
        began = anyio.current_time()
        await host.dissolve()
        assert member.state.phase == "ended" and anyio.current_time() - began < 1


@pytest.mark.anyio
@pytest.mark.git
async def test_hosts_and_members_of_the_released_version_work_with_ours(tmp_path):
    if not released.unpack(source := tmp_path / "source"):
        pytest.skip(f"this checkout's history does not have {released.COMMIT}")
    kept, owners = tmp_path / "old", {"keen": Owner(), "silent": Owner()}

    def enter(agent, code):
        return join(agent, old.aid, code, tmp_path / agent.name, owner=owners[agent.name].ask)

    async with (
        local_node() as node,
        released.released_node(source, kept, node.address, script=released_coalition.__file__) as old,
    ):
        # Under its host, a member that has not accepted the charter decides and ripples. Ours follow that.
        agents = [await node.agent(name) for name in owners]
        code, task = await old.do("host")
        async with enter(agents[0], code) as keen, enter(agents[1], code) as silent:
            await answer(keen)
            await keen.offer(task)
            await old.do("propose")
            await answer(keen)
            await silent.decide((await silent.wait_for(lambda state: state.mine.asks[1:], timeout=30))[0])
            await keen.wait_for(lambda state: state.mine.tasks, timeout=30)
            assert await keen.commit(task)
            await silent.ripple("No", [task])
            stored = await old.do("state")
            assert silent.state.model_dump()["needs"] == stored["needs"] and statuses(silent) == [
                "negotiating"
            ]

        # Our host writes nothing that its member cannot check, until it is told to remove somebody.
        async with (
            hosting(me := await node.agent("host"), tmp_path / "new", EVERYONE_DECIDES) as host,
            seated(agents[0], me.aid, ours := host.code) as keen,
            join(agents[1], me.aid, ours, None, owner=owners["silent"].ask) as silent,
        ):
            await old.do("join", str(me.aid), ours)
            assert await old.do("decide")
            await keen.offer(await host.need("Cook"))
            await host.propose()
            plan = (await silent.wait_for(lambda state: state.mine.asks[1:], timeout=30))[0]
            assert await code_of(silent.decide(plan)) == "not_authorized"
            await answer(silent, silent, keen)
            assert await old.do("decide") and statuses(host) == ["decided"]
            await host.revise(Charter("A trip", deciders=["p2", "p3"]))
            assert await old.do("decide")
            await keen.wait_for(lambda state: state.mine.asks and state.mine.asks[0].kind == "charter")
            await answer(keen)
            owners["silent"].answer = owners["silent"].key.refuse
            await silent.wait_for(lambda state: state.mine.asks and state.mine.asks[0].kind == "charter")
            await answer(silent)
            await keen.offer(await host.need("Wash up"), capacity=2)
            with pytest.raises(Refused, match="wait for p2, who refused"):
                await host.propose()
            count = len(host.log)
            assert await old.do("read", count) == host.state.model_dump()["needs"]
            await host.remove(silent.participant)
            assert await old.do("read", count + 1) == ["Refused", "upgrade_needed", count]
        identities = [agent.identity for agent in (agents[0], me)]

    # Its stored coalition opens as it stood, and goes on without the silent member.
    async with local_node() as node:
        me = await node.agent("host", identity=a2al.Identity.load(kept / "identity.json"))
        async with hosting(me, kept, EVERYONE_DECIDES) as host:
            assert host.state.model_dump() == stored
            async with enter(await node.agent("keen", identity=identities[0]), code) as keen:
                await host.propose()
                await answer(keen)
                assert statuses(host) == ["decided"]

        # Its member, once upgraded, reads on from where it was stopped.
        new = await node.agent("new", identity=identities[1])
        async with (
            hosting(new, tmp_path / "new", EVERYONE_DECIDES) as host,
            seated(me, new.aid, ours, kept) as member,
        ):
            await member.say("Back again")
            assert member.log == host.log
