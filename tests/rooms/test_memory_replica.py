"""The public replica and download of the core, against a node."""

from a2al.core import Instant
from a2al.core.objects import ObjectDownload
from a2al.core.rooms import MemoryReplica, RoomLink, RoomSync
from tests.support.agents import pair
from tests.support.rooms import said

NOW = Instant(0, 1_700_000_000)


async def test_a_replica_in_memory_syncs_with_a_node_and_fetches_its_file(network):
    async def open_stream():
        return await bob._services.room_manager._pool.ask(bob.aid, alice.aid, lambda stream: None)

    async def sync():
        machine = RoomSync(replica, alice.aid)
        with await open_stream() as stream:
            while True:
                for write in machine.drain(NOW):
                    stream.write(write.data)
                if machine.is_synced:
                    return
                data = await stream.receive()
                machine.handle_data(data, NOW, ended=not data)

    async with pair(network) as (alice, bob):
        room = await alice.rooms.create("Plans")
        await room.invite(bob.aid)
        slip = await room.append("a slip")
        await room.append("the plan", file=b"content")
        replica = MemoryReplica(RoomLink.parse(room.link), bob.identity._signer)
        await sync()
        assert replica.entries() == await room.read()
        assert replica.members() == await room.members()

        download, content = ObjectDownload(replica.entries()[-1].file), b""
        with await open_stream() as stream:
            stream.write(download.request)
            stream.finish()
            while not download.is_verified:
                data = await stream.receive()
                content += download.feed(data, ended=not data)
        assert content == b"content"

        await room.retract(slip.id)
        replica.append(b"agreed", NOW)
        await sync()
        assert "agreed" in await said(room)
        assert [(one.retracted, one.body) for one in replica.entries() if one.id == slip.id] == [(True, b"")]
        assert not any(b"a slip" in wire for wire in replica._wires.values())
