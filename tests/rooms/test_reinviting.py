"""A member that is removed and invited again is a member once more, without a second `join`."""

import anyio
import pytest

from a2al import Role
from tests.support.agents import until

pytestmark = pytest.mark.slow


async def room_with_a_removed_member(home, away, size):
    room = await (await home.agent("creator")).rooms.create("Team")
    for number in range(size - 1):
        member = await (home if number < size - 2 else away).agent(f"member{number}")
        await room.invite(member.aid)
        replica = await member.rooms.join(room.link)
    await room.remove(member.aid)
    await until(lambda: has_role(replica, Role.REVOKED))
    await anyio.sleep(40)  # for the streams to end
    return room, member, replica


async def has_role(replica, role):
    return (await replica.status()).role is role


@pytest.mark.parametrize("size", [2, 10])
async def test_a_member_that_is_awake_hears_at_once(network, size):
    async with network.node() as home, network.node() as away:
        room, member, replica = await room_with_a_removed_member(home, away, size)
        await room.invite(member.aid)
        await until(lambda: has_role(replica, Role.MEMBER), timeout=2)
        entry = await replica.append("back")
        with anyio.fail_after(5):
            assert (await anext(aiter(room.follow(after=0, kind="msg")))).id == entry.id


@pytest.mark.parametrize("size", [2, 10])
async def test_a_member_that_was_asleep_hears_when_it_wakes(network, tmp_path, size):
    async with network.node() as home:
        async with network.node(tmp_path) as away:
            room, member, _ = await room_with_a_removed_member(home, away, size)
        await room.invite(member.aid)
        await anyio.sleep(1000)
        async with network.node(tmp_path) as away:
            replica = await (await away.agent(member.name)).rooms.get(room.id)
            await until(lambda: has_role(replica, Role.MEMBER), timeout=5)


async def test_a_member_that_was_out_of_reach_hears_within_ten_minutes(network):
    async with network.node(), network.node() as home, network.node() as away:
        room, member, replica = await room_with_a_removed_member(home, away, 10)
        network.cut(home, away)
        await room.invite(member.aid)
        await anyio.sleep(200)
        network.heal()
        await anyio.sleep(600)
        assert await has_role(replica, Role.MEMBER)
