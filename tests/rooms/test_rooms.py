"""Rooms between our nodes: writing, reading, joining and leaving."""

import textwrap

import anyio
import pytest

import a2al
from tests.support.agents import nodes, pair
from tests.support.messages import past_events
from tests.support.rooms import admit, agents_on, agreed, hears, said, team

pytestmark = pytest.mark.slow


@pytest.mark.anyio
async def test_create_invite_join_and_talk():
    async with pair() as (alice, bob):
        ours = await alice.rooms.create("Release é")
        await ours.append("before Bob")
        theirs = await admit(ours, bob)
        assert (theirs.id, theirs.link, theirs.title) == (
            ours.id,
            f"a2al://{alice.aid}/groups/{ours.id}",
            "Release é",
        )
        assert await theirs.members() == {alice.aid: a2al.Role.CREATOR, bob.aid: "member"}
        assert [(entry.kind, entry.target) for entry in await theirs.read()] == [
            ("meta", None),
            ("msg", None),
            ("invite", bob.aid),
        ]
        sent = await theirs.append(b"\xffhi", kind="custom", to=alice.aid)
        assert await theirs.read(after=sent.seq - 1) == [sent]
        got = await hears(ours, "\ufffdhi")
        assert (got.id, got.author, got.body, got.to, got.verified) == (
            sent.id,
            bob.aid,
            b"\xffhi",
            (alice.aid,),
            True,
        )
        assert [room.id for room in await bob.rooms.list()] == [ours.id]
        assert (await bob.rooms.get(ours.id)).link == (await bob.rooms.get(ours.link)).link == ours.link


async def test_an_entry_is_pushed_at_once_whether_the_room_is_busy_or_has_been_quiet(network):
    async with nodes(network, 7) as homes:
        rooms = await team(await agents_on(homes))
        for number, (writer, pause_s) in enumerate(zip(rooms, [1, 0, 0, 25, 100, 1000, 0], strict=True)):
            await anyio.sleep(pause_s)
            await writer.append(str(number))
            with anyio.fail_after(0.05):
                for room in rooms:
                    await hears(room, str(number))


async def test_filters_cursors_and_unread_survive_a_restart(network, tmp_path):
    async with network.node(tmp_path) as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        ours, theirs = await team([alice, bob])
        await ours.mark_read()
        job = await ours.append("job", kind="task", to=[bob.aid, str(bob.aid)])
        await hears(theirs, "job")
        for text, options in [("a", {"reply_to": job.id}), ("b", {"to": alice.aid}), ("c", {})]:
            await theirs.append(text, **options)
        await hears(ours, "c")
        assert await ours.unread() == 3
        await ours.mark_read((await hears(ours, "a")).seq)
        await ours.mark_read(0)
    async with network.node(tmp_path) as node:
        room = await (await node.agent("alice")).rooms.get(ours.id)
        for filters, texts in [
            ({"kind": "task"}, ["job"]),
            ({"author": bob.aid}, ["a", "b", "c"]),
            ({"author": bob.aid, "limit": 2}, ["a", "b"]),
            ({"to": bob.aid}, ["job"]),
            ({"to": alice.aid, "kind": "msg"}, ["b"]),
            ({"reply_to": job.id}, ["a"]),
            ({"after": await room.cursor()}, ["b", "c"]),
        ]:
            assert [entry.text for entry in await room.read(**filters)] == texts
        assert (await room.unread(), (await anext(room.follow())).text) == (2, "b")
        await room.mark_read(10**9)
        assert (await room.unread(), await room.cursor()) == (0, (await room.status()).last_seq)


async def test_a_filtered_follower_waits_misses_nothing_and_ends_with_its_node(network):
    async def follow():
        seen.extend([entry.text async for entry in theirs.follow(to=bob.aid)])

    seen = []
    async with anyio.create_task_group() as group, pair(network) as (alice, bob):
        ours, theirs = await team([alice, bob])
        group.start_soon(follow)
        for number in range(300):
            await ours.append(str(number), to=[bob.aid] * (number % 100 == 99))
        await anyio.sleep(1)
        assert await theirs.cursor() == 0
    assert seen == ["99", "199", "299"]


async def test_events(network):
    async with pair(network) as (alice, bob):
        ours, theirs = await team([alice, bob])
        await theirs.mark_read()
        before = [(await past_events(agent))[-1].seq for agent in (alice, bob)]
        entry = await ours.append("look", to=bob.aid)
        await ours.append("no event for Bob")
        await ours.grant_admin(bob.aid)
        await agreed([ours, theirs])
        assert (await past_events(alice, before[0]))[0] == a2al.RoomAppended(
            before[0] + 1, alice.aid, ours.id, entry.id
        )
        events = {type(event): event for event in await past_events(bob, before[1])}
        mention, unread, change = (
            events.pop(kind) for kind in (a2al.RoomMentioned, a2al.RoomUnread, a2al.MemberChanged)
        )
        assert (mention.peer, mention.room, mention.entry, events) == (alice.aid, ours.id, entry.id, {})
        assert (unread.room, change.peer, change.role) == (ours.id, bob.aid, "admin")


async def test_only_its_author_retracts_an_entry(network):
    async with pair(network) as (alice, bob):
        ours, theirs = await team([alice, bob])
        oops = await ours.append("oops", file=b"secret")
        await hears(theirs, "oops")
        with pytest.raises(a2al.AccessDenied, match="Only its author"):
            await theirs.retract(oops.id)
        await ours.retract(oops.id)
        await agreed([ours, theirs])
        [entry], [notice] = await theirs.read(kind="file"), await theirs.read(kind="retract")
        assert (entry.retracted, entry.text, entry.file, notice.reply_to) == (True, "", None, oops.id)


async def test_roles_decide_who_may_invite_and_remove(network):
    async with network.node() as node:
        alice, bob, carol, dave = [await node.agent(name) for name in "abcd"]
        first, second = await team([alice, bob])
        with pytest.raises(a2al.AccessDenied, match="Only an admin"):
            await second.invite(carol.aid)
        await first.grant_admin(bob.aid)
        await second.sync()
        third = await admit(second, carol)
        for call, error in [
            (lambda: second.grant_admin(carol.aid), a2al.AccessDenied),
            (lambda: second.remove(alice.aid), ValueError),
            (lambda: second.remove(dave.aid), a2al.NotAMember),
            (lambda: third.remove(bob.aid), a2al.AccessDenied),
        ]:
            with pytest.raises(error):
                await call()
        await first.sync()
        await first.revoke_admin(bob.aid)
        await agreed([first, second, third])
        assert await third.members() == {alice.aid: "creator", bob.aid: "member", carol.aid: "member"}


@pytest.mark.parametrize("is_away", [False, True])
async def test_a_removed_member_is_told_gets_nothing_later_and_can_be_invited_back(network, is_away):
    async with nodes(network, 3) as homes:
        _, bob, _ = agents = await agents_on(homes)
        first, removed, third = await team(agents)
        if is_away:
            network.partition(homes[1])
        await first.remove(bob.aid)
        await first.append("after Bob")
        await hears(third, "after Bob")
        if is_away:
            await removed.append("not knowing", to=[agent.aid for agent in agents])
            await anyio.sleep(600)
            network.heal()
        with pytest.raises(a2al.NotAMember, match="has been removed"), anyio.fail_after(130):
            await hears(removed, "after Bob", timeout=None)
        for call in (lambda: removed.append("x"), lambda: bob.rooms.join(first.link)):
            with pytest.raises(a2al.NotAMember, match="has been removed"):
                await call()
        assert (await said(removed), (await removed.status()).role) == ([], "revoked")
        await (await admit(first, bob)).append("back")
        await agreed([first, removed, third])
        assert await said(first) == await said(removed) == ["after Bob", "back"]
        assert not any(isinstance(event, a2al.RoomMentioned) for event in await past_events(agents[2]))


async def test_joining_uninvited_says_so_and_leaves_nothing(network):
    async with pair(network) as (alice, bob):
        room = await alice.rooms.create("Private")
        with pytest.raises(a2al.NotAMember, match="not invited"):
            await bob.rooms.join(room.link)
        with pytest.raises(a2al.PeerUnreachable, match="No member"):
            await bob.rooms.join(room.link.replace(str(alice.aid), str(a2al.Identity.generate().aid)))
        with pytest.raises(a2al.NotAMember):
            await bob.rooms.get(room.id)
        assert await bob.rooms.list() == []
        await room.invite(bob.aid)
        pasted = "Join <" + "\n> ".join(textwrap.wrap(room.link, 50)) + ">, 2 pm\u200b"
        assert (await bob.rooms.join(pasted)).id == room.id


async def test_a_newcomer_joins_through_a_hint_after_the_creator_has_rotated_and_gone(network, tmp_path):
    async with nodes(network, 3) as (home, away, _):
        bob, carol = await home.agent("bob"), await away.agent("carol")
        async with network.node(tmp_path) as node:
            room = await (alice := await node.agent("alice")).rooms.create("Old")
            await room.append("first key")
            await admit(room, bob)
            await anyio.sleep(5)
            await alice.rotate()
            await room.append("second key")
            await room.invite(carol.aid)
        with anyio.fail_after(2):
            theirs = await carol.rooms.join((await carol.inbox.receive()).room_link)
        assert (await said(theirs), (await theirs.status()).hidden) == (["first key", "second key"], {})
        await theirs.append("no creator needed")
        await hears(await bob.rooms.get(room.id), "no creator needed", timeout=1)


async def test_leaving_is_heard_even_if_it_must_wait_for_a_restart(network, tmp_path):
    async with network.node() as home:
        alice = await home.agent("alice")
        async with network.node(tmp_path) as node:
            bob, carol = await node.agent("bob"), await node.agent("carol")
            (first, second), (other, third) = await team([alice, bob]), await team([alice, carol])
            await second.append("bye")
            await second.leave()
            assert (await first.members(), await said(first)) == ({alice.aid: "creator"}, ["bye"])
            network.partition(node)
            await third.leave()
            with pytest.raises(a2al.PeerUnreachable):
                await carol.rooms.join(third.link)
            for agent, room in [(bob, second), (carol, third)]:
                assert await agent.rooms.list() == []
                with pytest.raises(a2al.NotAMember, match="has left"):
                    await room.read()
        network.heal()
        async with network.node(tmp_path) as node:
            await anyio.sleep(1)
            assert await other.members() == {alice.aid: "creator"}
            assert await said(await admit(first, await node.agent("bob"))) == ["bye"]
        await other.leave()
        assert [room.id for room in await alice.rooms.list()] == [first.id]


async def test_a_creator_that_has_left_comes_back_by_a_members_invitation(network):
    async with pair(network) as (alice, bob):
        ours, theirs = await team([alice, bob])
        await ours.append("before")
        await ours.leave()
        with pytest.raises(a2al.PeerUnreachable, match="has not joined"):
            await theirs.sync()
        back = await admit(theirs, alice)
        assert (await said(back), (await back.status()).role) == (["before"], "creator")


async def test_what_is_written_on_the_way_out_arrives_and_positions_are_remembered(network, tmp_path):
    async with network.node() as home:
        alice = await home.agent("alice")
        async with network.node(tmp_path) as node:
            ours, theirs = await team([alice, bob := await node.agent("bob")])
            await anyio.sleep(200)
            await theirs.append("last words")
        assert await said(ours) == ["last words"]
        await ours.append("missed")
        with pytest.raises(a2al.PeerUnreachable):
            await ours.sync()
        size = (await ours.status()).entries
        assert (await ours.status()).entries_at == {alice.aid: size, bob.aid: size - 1}
        async with network.node(tmp_path) as node:
            await hears(await (await node.agent("bob")).rooms.get(ours.id), "missed", timeout=1)
            await ours.sync()
            assert (await ours.status()).entries_at == {alice.aid: size, bob.aid: size}


@pytest.mark.limit("Entry: body; kind; parents; mentions", "Title")
async def test_bad_arguments_say_what_is_wrong_and_store_nothing(network):
    async with network.node() as node:
        room = await (alice := await node.agent("alice")).rooms.create()
        entry = await room.append(bytes(2048))
        for call, error, words in [
            (lambda: room.append(bytes(2049)), a2al.TooLarge, "file="),
            (lambda: room.append("x" * 1537, file=b"x"), a2al.TooLarge, "caption"),
            (lambda: room.append({}), TypeError, "text or bytes"),
            (lambda: room.append("x", kind="invite"), ValueError, "its method"),
            (lambda: room.append("x", to="nobody"), a2al.InvalidAID, "nobody"),
            (lambda: room.append("x", reply_to=entry), TypeError, "`id`"),
            (lambda: room.append("x", file="notes.txt"), TypeError, "a Path"),
            (lambda: room.append("x", file=a2al.ObjectRef("0" * 64)), LookupError, "does not hold"),
            (lambda: room.retract("0" * 64), LookupError, "no entry"),
            (lambda: room.read(after=-1), ValueError, "after"),
            (lambda: alice.rooms.create("x" * 201), a2al.TooLarge, "title"),
            (lambda: alice.rooms.join(room.link[:-1]), ValueError, "cut short"),
            (lambda: alice.rooms.join(None), TypeError, "link"),
            (lambda: alice.rooms.join("a2al://a0/groups/" + room.id), a2al.InvalidAID, "`link`"),
            (lambda: alice.rooms.get("Plans"), ValueError, "`id_or_link`"),
            (lambda: alice.rooms.create(b"Plans"), TypeError, "`title`"),
            (lambda: room.append(7), TypeError, "`body`"),
            (lambda: room.append("\ud800", file=b"x"), ValueError, "`body`"),
            (lambda: room.append(b"\xff", file=False), TypeError, "`file`"),
            (lambda: room.append("x", kind=None, file=b"x"), TypeError, "`kind`"),
            (lambda: room.append("x", to=[alice.aid, None], file=b"x"), a2al.InvalidAID, "`to`"),
            (lambda: room.read(author=alice), a2al.InvalidAID, "`author`"),
            (lambda: room.read(limit="10"), TypeError, "`limit`"),
            (lambda: room.read(canonical="false"), TypeError, "`canonical`"),
            (lambda: room.read(unverified="false"), TypeError, "`unverified`"),
            (lambda: room.follow(unverified="false"), TypeError, "`unverified`"),
            (lambda: room.follow(to=[alice.aid]), a2al.InvalidAID, "`to`"),
            (lambda: room.follow(after=1.5), TypeError, "`after`"),
            (lambda: room.mark_read(entry), TypeError, "`seq`"),
            (lambda: room.retract(entry.seq), TypeError, "`id`"),
            (lambda: room.invite([alice.aid]), a2al.InvalidAID, "`peer`"),
            (lambda: room.remove("bob"), a2al.InvalidAID, "`peer`"),
            (lambda: room.grant_admin(None), a2al.InvalidAID, "`peer`"),
            (lambda: room.revoke_admin(7), a2al.InvalidAID, "`peer`"),
        ]:
            with pytest.raises(error, match=words):
                await call()
        assert ((await room.read())[-1], await alice.objects.list(), len(await alice.rooms.list())) == (
            entry,
            [],
            1,
        )
