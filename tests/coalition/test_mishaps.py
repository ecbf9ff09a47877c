"""What goes wrong in ordinary use: refusals, slow owners, mistaken arguments, and proxies."""

from functools import partial

import anyio
import pytest

import a2al
from a2al.coalition import NotApproved, OwnerKey, Refused
from tests.support.coalition_fixtures import CHARTER, Owner, assign, circle, seated


async def test_dissolving_is_safe_to_repeat(network):
    async with circle(network, 0) as (host,):
        with pytest.raises(ValueError, match="reason"):
            await host.dissolve("bored")
        await host.dissolve()
        await host.dissolve("cancelled")
        assert [one["envelope"]["payload"]["reason"] for one in host.log[1:]] == ["completed"]


async def test_another_owner_key_is_told_which_to_use(network):
    async with circle(network, 1) as (host, member):
        task = await assign(host, member, member)
        member.owner.answer = OwnerKey.generate().approve
        with pytest.raises(Refused, match="key that approved the join"):
            await member.commit(task)


async def test_an_owner_that_will_not_join_frees_the_seat_and_the_invitation(network):
    async with circle(network, 0) as (host,):
        owner, invitation = Owner(), await host.invite(role="lead")
        owner.answer = owner.key.refuse
        with pytest.raises(NotApproved):
            async with seated(await host.node.agent("shy"), host.agent.aid, invitation, owner=owner):
                pass
        async with seated(await host.node.agent("keen"), host.agent.aid, invitation) as member:
            assert [seat.role for seat in member.state.seats] == ["lead"]


async def test_a_mistyped_role_takes_no_seat(network):
    async with circle(network, 0) as (host,):
        with pytest.raises(ValueError, match=r"'hlep' is not one of the roles.*'help'"):
            async with seated(await host.node.agent("hasty"), host.agent.aid, host.code, role="hlep"):
                pass
        async with seated(await host.node.agent("next"), host.agent.aid, host.code) as member:
            assert member.state.seats[0].role == "lead"


async def test_a_host_hears_what_members_say(network):
    async with circle(network, 1) as (host, member), anyio.create_task_group() as group:
        group.start_soon(member.say, "Hello")
        [event] = await host.wait_for(lambda state: host.history(after=3), timeout=10)
        assert event["payload"]["text"] == "Hello" and host.history(after=0)[:3] == member.history()[:3]


@pytest.mark.parametrize("kind", ["plan", "commitment"])
@pytest.mark.slow
async def test_a_refused_assignment_waits_for_a_new_offer(network, kind):
    async def refuse(by):
        assert list((await host.propose()).values()) == [{task: by.participant}]
        await lead.decide((await lead.wait_for(lambda state: state.mine.asks))[0])
        if kind == "commitment":
            await by.wait_for(lambda state: state.mine.tasks)
            assert await by.commit(task) is False

    async with circle(network) as (host, lead, member):
        for one in (lead, member):
            one.owner.answer = lambda asked, key=one.owner.key: (
                key.refuse if asked.kind == kind else key.approve
            )(asked)
        await member.offer(task := await host.need("Shop"), money=1)
        await lead.offer(task, money=2)
        await refuse(member)
        await refuse(lead)
        with pytest.raises(Refused) as caught:
            await host.propose()
        assert caught.value.code == "no_plan"
        await member.offer(task)
        await refuse(member)


async def test_no_plan_says_why(network):
    async def check(words):
        with pytest.raises(Refused, match=words):
            await host.propose()

    async with circle(network, 1) as (host, member):
        await check("no need awaits")
        task = await host.need("Shop")
        await check("no offers")
        await member.offer(task, lifetime=0)
        await anyio.sleep(1)
        await check("p1's has expired")
        await member.offer(task)
        await host.revise(CHARTER)
        await check("p1 has not accepted the charter")
        await member.decide((await member.wait_for(lambda state: state.mine.asks))[0])
        await host.propose()
        await member.offer(await host.need("Cook"))
        await check("p1 has no capacity left")
        member.owner.answer = member.owner.key.refuse
        await member.decide(member.state.mine.asks[0])
        await host.propose()
        await check("to p1 was refused")


async def test_a_planner_may_be_async_and_its_plans_are_checked(network):
    async def planner(offers, held):
        return made

    async with circle(network, planner=planner) as (host, lead, _):
        await lead.offer(task := await host.need("Shop"))
        for made, error, words in [  # noqa: B007, since the planner reads it
            ({task: "p1"}, TypeError, "list of plans"),
            (None, TypeError, "list of plans"),
            ([{task: "p2"}], ValueError, "no such offer"),
            ([{}], Refused, "planner gave none"),
        ]:
            with pytest.raises(error, match=words):
                await host.propose()
        made = [{task: "p1"}]
        assert list((await host.propose()).values()) == made


@pytest.mark.parametrize("event", ["expiry", "ripple", "end"])
async def test_an_answer_that_comes_too_late_is_none(network, event):
    async def slowly(question):
        await {
            "expiry": partial(anyio.sleep, 11),
            "ripple": partial(member.ripple, "Rain", [task]),
            "end": host.dissolve,
        }[event]()
        return member.owner.key.approve(question)

    async with circle(network, 1) as (host, member):
        await member.offer(task := await host.need("Shop"))
        await host.propose(lifetime=10)
        member.owner.answer = slowly
        assert await member.decide((await member.wait_for(lambda state: state.mine.asks))[0]) is None


async def test_a_commitment_shows_the_members_latest_offer(network):
    async with circle(network) as (host, lead, member):
        await lead.offer(task := await host.need("Shop"), money=1)
        await lead.offer(task, money=500, minutes=30)
        await member.offer(task, money=900)
        await host.propose()
        await lead.decide((await lead.wait_for(lambda state: state.mine.asks))[0])
        await lead.commit(task)
        assert lead.owner.questions[-1].content["offer"]["cost"] == {
            "money": 500,
            "minutes": 30,
            "effort": "low",
        }


async def test_a_result_must_be_of_the_needs_kind(network):
    async with circle(network, 1) as (host, member):
        await member.commit(task := await assign(host, member, member))
        with pytest.raises(ValueError, match="kind 'list'"):
            await member.publish(task, "draft", {"subject": "", "body": ""})
        assert host.state.results == []


async def test_a_schedule_has_only_times_that_every_python_reads(network):
    def schedule(end):
        return {"items": [{"title": "Party", "start": "2030-01-01", "end": end, "where": ""}], "steps": []}

    async with circle(network, 1) as (host, member):
        await member.commit(task := await assign(host, member, member, kind="schedule"))
        for end in "T24:00", "T12:30.5", "T12:00:00.Z", "T12:00+05:99":
            with pytest.raises(ValueError, match="a time is such as"):
                await member.publish(task, "schedule", schedule(f"2030-01-01{end}"))
        for end in "2030-01-01 23:59", "20300101T120000Z", "2030-01-01T12:00:00.5+05:30":
            await member.publish(task, "schedule", schedule(end))
            assert member.state.results[-1].data == schedule(end)


async def test_a_wait_for_the_log_ends_when_its_client_goes(network):
    def spy(app):
        async def wrapped(scope, receive, send):
            scopes.append(dict(scope))
            await app(scope, receive, send)

        return wrapped

    async def gone():
        return {"type": "http.disconnect"}

    async def ignore(message):
        pass

    scopes = []
    async with circle(network, 1, wrap=spy) as (host, _):
        scope = next(one for one in scopes if one["path"] == "/v1/log")
        with anyio.fail_after(1):
            await host(scope | {"query_string": b"after=3&wait=60"}, gone, ignore)


async def test_a_shut_door_gives_out_nothing(network):
    async with circle(network, 0, invitations_only=True) as (host,):
        with pytest.raises(ValueError, match="invitations_only"):
            await host.change_code()
        await host.dissolve()
        with pytest.raises(Refused, match="no more members"):
            await host.invite()
        assert host.code is None


async def test_a_mistaken_argument_is_explained(network):
    async with circle(network) as (host, lead, member):
        taken, task = await assign(host, lead, member), await host.need("Cook")
        [_, need] = await lead.wait_for(lambda state: state.needs[1:] and state.needs)
        for call, error, words in [
            (partial(host.need, "Cook", window=3600), TypeError, "two datetimes"),
            (partial(lead.offer, need), TypeError, "need's `id`"),
            (partial(lead.offer, need.title), ValueError, "need's `id`"),
            (partial(lead.commit, need.title), ValueError, "task_id"),
            (partial(lead.commit, task), Refused, "until a plan"),
            (partial(lead.commit, taken), Refused, "p2's task"),
            (seated(host.agent, "127.0.0.1:8471", host.code).__aenter__, a2al.InvalidAID, "http://"),
        ]:
            with pytest.raises(error, match=words):
                await call()
        await host.dissolve()
        await member.wait_for(lambda state: state.phase == "ended")
        with pytest.raises(Refused, match="has ended"):
            await member.commit(taken)


async def test_a_folder_whose_join_was_refused_takes_another_invitation(network, tmp_path):
    async def slowly(question):
        await anyio.sleep(301)
        return owner.key.approve(question)

    async with circle(network, 0) as (host,):
        me, owner = await host.node.agent("slow"), Owner()
        owner.answer = slowly
        with pytest.raises(Refused, match="lapses"):
            async with seated(me, host.agent.aid, host.code, tmp_path, owner):
                pass
        async with seated(me, host.agent.aid, await host.invite(), tmp_path) as member:
            assert member.state.seats[0].signed
        with pytest.raises(ValueError, match="a folder for each"):
            async with seated(me, host.agent.aid, host.code, tmp_path):
                pass


async def test_a_proxys_404_is_waited_out(network):
    def proxy(app):
        async def wrapped(scope, receive, send):
            await app(scope | {"path": lost.pop(scope["path"], scope["path"])}, receive, send)

        return wrapped

    lost = {}
    async with circle(network, 1, wrap=proxy) as (_, member):
        lost |= dict.fromkeys(["/a2a", "/v1/log"], "/gone")
        for _ in range(3):
            await member.say("Hello")
        assert not lost
