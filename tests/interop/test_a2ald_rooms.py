"""Rooms and objects with a live a2ald, in both directions."""

import base64
import json
from contextlib import AsyncExitStack
from pathlib import Path
from random import Random

import anyio
import pytest

import a2al
from a2al.core.rooms import scheduling
from tests.support.agents import local_node, until
from tests.support.daemon import Theirs, daemon_at, mixed
from tests.support.rooms import admit, said

pytestmark = [pytest.mark.anyio, pytest.mark.a2ald, pytest.mark.slow]
FILE = Random(0).randbytes(3 * 2**20)


class TheirRoom:
    def __init__(self, agent, id):
        self.agent, self.id = agent, id

    @classmethod
    async def create(cls, agent, title="Theirs"):
        return cls(agent, (await agent.tool("group_create", title=title))["group_id"])

    @classmethod
    async def join(cls, agent, link):
        return cls(agent, (await agent.tool("group_join", link=link))["group_id"])

    async def tool(self, name, **arguments):
        return await self.agent.tool(f"group_{name}", group_id=self.id, **arguments)

    async def append(self, text, **options):
        return (await self.tool("append", body=base64.b64encode(text.encode()).decode(), **options))[
            "entry_id"
        ]

    async def admit(self, ours):
        await self.tool("invite", target_aid=str(ours.aid))
        invitation = await ours.inbox.receive(timeout=30)
        return await ours.rooms.join(invitation.room_link)

    async def entries(self, **filters):
        found, page = [], {"has_more": True, "scanned_to_seq": 0}
        while page["has_more"]:
            page = await self.tool("read", after_seq=page["scanned_to_seq"], limit=200, **filters)
            found += page["entries"] or []
        return found

    async def said(self):
        return [base64.b64decode(entry["body"]).decode() for entry in await self.entries(kind="msg")]

    async def has_all_of(self, room):
        async def is_so():
            head = await self.tool("head")
            return (head["entry_count"], head["wanted_count"]) == ((await room.status()).entries, 0)

        await until(is_so, timeout=60)


async def test_we_join_their_room_of_a_thousand_entries():
    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        theirs = await TheirRoom.create(await Theirs.on(daemon, found_by=ours), "Long é")
        for number in range(1000):
            await theirs.append(str(number))
        room = await theirs.admit(ours)
        assert (room.title, await said(room)) == ("Long é", [str(number) for number in range(1000)])
        assert (await room.status()).hidden == {}


@pytest.mark.parametrize(
    ("count", "size"), [(1000, 1), (2500, 2000)], ids=["a thousand", "more than one frame"]
)
async def test_they_join_our_long_room(count, size):
    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        agent, room = await Theirs.on(daemon, found_by=ours), await ours.rooms.create("Long")
        for text in (texts := [str(number).ljust(size, ".") for number in range(count)]):
            await room.append(text)
        await room.invite(agent.aid)
        [invitation] = map(json.loads, await agent.notes(1))
        assert (invitation["title"], invitation["member_hints"]) == ("Long", [str(ours.aid)])
        await (theirs := await TheirRoom.join(agent, invitation["link"])).has_all_of(room)
        assert await theirs.said() == texts


async def test_a_gap_from_an_a2ald_that_is_stuck_is_filled_later_and_mended_for_it_too(monkeypatch):
    async def has_gap():
        return "gap" in (await room.status()).hidden

    async def is_mended():
        await room.sync()
        return not (await room.status()).hidden

    async def is_stuck():
        return (await stuck.tool("head"))["entry_count"] >= 200

    monkeypatch.setattr(scheduling, "GAP_TIMEOUT_S", 0.5)
    async with mixed() as (node, first), daemon_at(node.address) as second:
        ours = await node.agent("ours")
        creator, member = [await Theirs.on(daemon, found_by=ours) for daemon in (first, second)]
        whole = await TheirRoom.create(creator)
        for number in range(500):
            await whole.append(str(number))
        for aid in (member.aid, str(ours.aid)):
            await whole.tool("invite", target_aid=aid)
        link = (await ours.inbox.receive(timeout=30)).room_link
        stuck = await TheirRoom.join(member, link)
        await until(is_stuck)
        await first.stop()
        room = await ours.rooms.join(link)
        await until(has_gap)
        await first.restart(same_port=True)
        await creator.post("publish")
        await until(is_mended, timeout=60)
        assert (await said(room), (await room.status()).hidden) == (
            [str(number) for number in range(500)],
            {},
        )
        await stuck.has_all_of(room)


async def test_mentions_wake_each_side_and_rounds_use_up_no_streams():
    def dialled():
        return {one for one in node._services.quic.machine.connections if one.dialled}

    async def their_mentions():
        events = (await agent.tool("a2al_events_poll", after_seq=0))["events"]
        return [event["data"]["entry_id"] for event in events if event["type"] == "group.mentioned"]

    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        theirs = await TheirRoom.create(agent := await Theirs.on(daemon, found_by=ours))
        room, events = await theirs.admit(ours), ours.events()
        id = await theirs.append("for you", to=[str(ours.aid)])
        with anyio.fail_after(30):
            while not isinstance(event := await anext(events), a2al.RoomMentioned):
                pass
        assert (event.room, event.entry, event.peer) == (room.id, id, a2al.AID(agent.aid))
        answer = await room.append("and you", to=agent.aid, reply_to=id)
        assert await until(their_mentions) == [answer.id]
        before = dialled()
        for number in range(150):
            await room.append(str(number))
            await theirs.has_all_of(room)
        assert dialled() <= before


async def test_a_mixed_room_of_six_converges():
    async with AsyncExitStack() as stack:
        seed = await stack.enter_async_context(local_node())
        homes = [
            seed,
            *[await stack.enter_async_context(local_node(bootstrap=seed.address)) for _ in range(2)],
        ]
        first, *others = [await home.agent("ours") for home in homes]
        ours = [room := await first.rooms.create("Mixed"), *[await admit(room, agent) for agent in others]]
        theirs = []
        for _ in range(3):
            agent = await Theirs.on(await stack.enter_async_context(daemon_at(seed.address)), found_by=first)
            await room.invite(agent.aid)
            theirs.append(await TheirRoom.join(agent, room.link))
        for turn in range(3):
            for number, replica in enumerate([*ours, *theirs]):
                await replica.append(f"{number}.{turn}")
        everything = sorted(f"{number}.{turn}" for number in range(6) for turn in range(3))

        async def converged():
            views = [*[await said(one) for one in ours], *[await one.said() for one in theirs]]
            return all(sorted(view) == everything for view in views)

        await until(converged, timeout=120)
        members = {str(aid): role for aid, role in (await room.members()).items()}
        for replica in theirs:
            assert {one["aid"]: one["role"] for one in (await replica.tool("members"))["members"]} == members


async def test_our_keys_cross_an_a2ald_and_a_departure_reaches_it(tmp_path):
    async with daemon_at() as daemon, local_node(bootstrap=daemon.address) as node:
        late = await node.agent("late")
        theirs = await TheirRoom.create(await Theirs.on(daemon, found_by=late))
        async with local_node(tmp_path, bootstrap=daemon.address) as away:
            room = await theirs.admit(early := await away.agent("early"))
            await room.append("under a key that is then replaced")
            await early.rotate()
            await room.leave()
        room = await theirs.admit(late)
        assert (await said(room), (await room.status()).hidden) == (["under a key that is then replaced"], {})
        assert early.aid not in await room.members()


@pytest.mark.parametrize("way", ["room", "chat"])
async def test_files_go_both_ways(way, tmp_path):
    (source := tmp_path / "theirs.bin").write_bytes(FILE[::-1])
    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        agent = await Theirs.on(daemon, found_by=ours)
        id = (await agent.tool("group_object_put", path=str(source)))["object_id"]
        if way == "room":
            room = await (theirs := await TheirRoom.create(agent)).admit(ours)
            await agent.post(f"groups/{room.id}/append", object_id=id, name="theirs.bin")
            with anyio.fail_after(30):
                file = (await anext(room.follow(kind="file"))).file
            ref = (await room.append("ours", file=FILE)).file
            await theirs.has_all_of(room)
        else:
            await agent.befriend(ours)
            await agent.post("chat/send", ours, object_id=id, name="theirs.bin")
            file = (await ours.inbox.receive(timeout=30)).file
            ref = await ours.objects.put(FILE)
            delivery = await ours.chat(agent.aid).send("ours", file=ref)
            await delivery.wait(timeout=30)
        assert file == a2al.ObjectRef(id, "theirs.bin", len(FILE))
        with anyio.CancelScope() as scope:  # a2ald cannot resume, so the next fetch gets the start again
            await ours.objects.get(file, progress=lambda *_: scope.cancel())
        assert (await ours.objects.get(file)).read_bytes() == FILE[::-1]
        fetched = await agent.tool("group_object_get", object_id=ref.id, hint_aid=str(ours.aid))
        assert Path(fetched["path"]).read_bytes() == FILE
        if way == "chat":
            await delivery.wait_file(timeout=30)


async def test_a_note_with_a_file_fails_and_joining_uninvited_says_so():
    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        agent = await Theirs.on(daemon, found_by=ours)
        with pytest.raises(a2al.DeliveryFailed, match="only in chat and rooms"):
            await (await ours.notes.send(agent.aid, file=b"x")).wait(timeout=30)
        with pytest.raises(a2al.NotAMember, match="not invited"):
            await ours.rooms.join((await agent.tool("group_create", title="Closed"))["link"])
