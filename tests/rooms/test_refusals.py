"""What a dishonest member, holder or stranger cannot do. Each is aioquic, which says what it is told."""

import hashlib
from contextlib import asynccontextmanager

import anyio
import pytest
from attrs import evolve

import a2al
from a2al.core.messages import letters
from a2al.core.messages.letters import Batch, Letter, LetterKind
from a2al.core.objects import wire
from a2al.core.objects.refs import Attachment
from a2al.core.quic import control
from a2al.core.rooms import frames, scheduling
from a2al.core.rooms.entries import AuthorKey, write_pairs
from a2al.core.rooms.frames import FrameType, Have
from tests.support.agents import local_node, until
from tests.support.aioquic_peer import Aioquic, credentials_of
from tests.support.history import write
from tests.support.rooms import hears, said

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


class Scene:
    """Bob's room, with Eve and Vic as members that have no nodes."""

    async def say(self, identity, data):
        with Aioquic(*credentials_of(identity)) as peer:
            await peer.greet(self.node.address, self.bob.aid)
            stream = peer.send(data, fin=True)
            await peer.until(lambda: stream in peer.ended or stream in peer.resets)
            return peer.received[stream]

    async def push(self, identity, *entries, wires=()):
        """As an a2ald would."""
        have = Have((entries[-1].id, b"?" * 32), 1).encode()
        give = frames.write_entries(FrameType.GIVE, [*wires, *(entry.encode() for entry in entries)])
        return await self.say(identity, self.prefix + have + frames.frame(FrameType.DONE) + give)

    async def head(self):
        return [bytes.fromhex((await self.room.read())[-1].id)]


@pytest.fixture
async def scene():
    async with local_node() as node:
        it = Scene()
        it.node, it.bob, it.eve, it.vic = (
            node,
            await node.agent("bob"),
            a2al.Identity.generate(),
            a2al.Identity.generate(),
        )
        it.room = await it.bob.rooms.create("Bob's")
        it.prefix = frames.MAGIC + bytes.fromhex(it.room.id)
        for member in (it.eve, it.vic):
            await it.room.invite(member.aid)
        yield it
        await node.remove_agent("bob")  # or the node would linger over what it has to say


def key_entry(author, owner, parents):
    key = AuthorKey(b"", owner.key.public, owner.proof)
    return write(author, "x.key", parents, body=write_pairs([key]))


async def test_a_forged_entry_reaches_no_reader_follower_or_event_and_changes_nothing(scene):
    eve, vic, bob = scene.eve._signer, scene.vic._signer, scene.bob.identity._signer
    events, follower, to = scene.bob.events(), scene.room.follow(kind="msg"), (bytes(bob.aid),)
    forged = [
        write(bob, "grant_admin", await scene.head(), about=eve, signed_by=eve),
        write(bob, "msg", await scene.head(), body=b"as Bob", to=to, signed_by=eve),
        write(vic, "msg", await scene.head(), body=b"as Vic", to=to, signed_by=eve),
    ]
    own = write(eve, "msg", forged, body=b"as Eve", to=to)
    await scene.push(scene.eve, *forged, own, wires=[b"junk"])
    assert (await said(scene.room), (await anext(follower)).text) == (["as Eve"], "as Eve")
    assert (await scene.room.members())[eve.aid] == "member"
    while not isinstance(event := await anext(events), a2al.RoomMentioned):
        assert not isinstance(event, a2al.MemberChanged | a2al.RoomAppended)
    assert event.entry == own.id.hex()
    status = await scene.room.status()
    assert (status.hidden, set(status.keys_wanted)) == ({"bad_signature": 2, "no_key": 1}, {bob.aid, vic.aid})
    doubtful = await scene.room.read(kind="msg", unverified=True)
    assert {one.text: one.verified for one in doubtful} == {"as Bob": False, "as Vic": False, "as Eve": True}


@pytest.mark.parametrize("way", ["an entry", "its record", "a true copy"])
async def test_an_entry_that_is_verified_later_is_not_missed(scene, way):
    eve, vic = scene.eve._signer, scene.vic._signer
    entry = write(vic, "msg", await scene.head(), body=b"late")
    first = evolve(entry, signature=bytes(64)) if way == "a true copy" else entry
    keys = [key_entry(eve, vic, [entry])] * (way == "a true copy")
    await scene.push(scene.eve, first, *keys, write(eve, "msg", [entry], body=b"early"))
    await scene.room.mark_read()
    assert await said(scene.room) == ["early"]
    follower = scene.room.follow(kind="msg")
    async with local_node(bootstrap=scene.node.address) as other:
        if way == "its record":
            await other.agent("vic", identity=scene.vic)
        else:
            await scene.push(scene.eve, entry if keys else key_entry(eve, vic, [entry]))
        with anyio.fail_after(30):
            assert (await anext(follower)).text == "late"
    assert (await scene.room.unread(), (await scene.room.status()).hidden) == (1, {})


async def test_a_key_that_the_log_lacks_is_put_there(scene, monkeypatch):
    monkeypatch.setattr(scheduling, "LOG_DELAY_S", (0, 0.01))
    await scene.push(scene.eve, write(scene.eve._signer, "msg", await scene.head()))
    before = (await scene.room.read())[-1]

    async def log_has_key():
        want = Have((), 0).encode() + frames.write_want(scene.room._history.graph.heads)
        return scene.eve._signer.proof in await scene.say(
            scene.vic, scene.prefix + want + frames.write_entries(FrameType.GIVE, [])
        )

    await until(log_has_key)
    assert (await scene.room.read())[-1] == before


async def test_a_removed_members_write_is_not_taken_from_it_or_shown_from_another(scene):
    eve, before = scene.eve._signer, await scene.head()
    await scene.push(scene.eve, key_entry(eve, eve, before))
    await scene.room.remove(eve.aid)
    await scene.room.append("after Eve")
    late = [write(eve, "msg", parents, body=b"Eve") for parents in (before, await scene.head())]
    size = (await scene.room.status()).entries
    assert b"after Eve" not in await scene.push(scene.eve, *late)
    for have in (Have((), 0), Have((), 0, ())):
        want = frames.write_want(await scene.head())
        assert b"after Eve" not in await scene.say(scene.eve, scene.prefix + have.encode() + want)
    assert (await scene.room.status()).entries <= size + 1  # Eve's key may have been logged
    await scene.push(scene.vic, *late)
    assert (await said(scene.room), (await scene.room.status()).hidden) == (["after Eve"], {"not_allowed": 2})


async def test_a_stranger_gets_no_entry_and_no_object(scene):
    stranger, ref = a2al.Identity.generate(), (await scene.room.append(file=b"for members")).file
    assert await scene.push(stranger, write(stranger._signer, "msg", await scene.head())) == b""
    assert await scene.say(scene.eve, frames.MAGIC + bytes(32) + Have((), 0).encode()) == b""
    forbidden, unknown = [
        await scene.say(stranger, wire.write_request(id, "ab" * 32, 0)) for id in (ref.id, "0" * 64)
    ]
    assert forbidden == unknown and b" 403 " in forbidden
    assert (await scene.say(scene.eve, wire.write_request(ref.id, "", 4))).endswith(b"\r\n\r\nmembers")
    assert (await scene.room.status()).hidden == {}


async def test_malformed_frames_cost_only_their_stream(scene):
    ours, plain = Have((), 0, ()).encode(), Have((), 0).encode()
    for data in [
        b"\x01\xff\xff\xff\xff",
        frames.frame(FrameType.GIVE),
        frames.frame(FrameType.HAVE, b"junk"),
        plain + frames.frame(FrameType.GIVE),
        ours + frames.frame(FrameType.KEYS, b"\xa1\x01\x81\x80"),
        ours + frames.frame(FrameType.ENTRIES, b"\xa1\x02\x01"),
        ours + b"\x7f\0\0\0\0" + frames.frame(FrameType.STORED, b"junk"),
    ]:
        await scene.say(scene.eve, scene.prefix + data)
    await scene.push(scene.eve, write(scene.eve._signer, "msg", await scene.head(), body=b"fine"))
    assert await said(scene.room) == ["fine"]


async def test_a_gap_that_nobody_fills_is_reported_and_holds_nothing_back(scene, monkeypatch):
    monkeypatch.setattr(scheduling, "GAP_TIMEOUT_S", 0.2)
    eve = scene.eve._signer
    adrift = write(eve, "msg", [b"x" * 32], body=b"adrift")
    entries = adrift, write(eve, "msg", [adrift, *await scene.head()], body=b"behind it")
    await scene.push(scene.eve, *entries)
    await scene.push(scene.eve, *entries)
    await hears(scene.room, "behind it")
    assert (await said(scene.room), (await scene.room.status()).hidden) == (["behind it"], {"gap": 1})


@asynccontextmanager
async def holder_that_sends(response, ref, *, endless=False):
    """Yield an agent that has been offered `ref`, and what its holder has managed to send."""

    async def serve():
        await peer.until(lambda: 0 in peer.ended)
        peer.send(control.Welcome()._encode(), fin=True, stream=0)
        await peer.until(lambda: 4 in peer.ended)
        peer.send(control.ADMISSION_ALLOWED + response, fin=not endless, stream=4)
        while endless and not (4 in peer.stops or peer.closed):
            peer.send(bytes(10_000), stream=4)
            await peer.until(lambda: peer.quic._streams[4].sender.buffer_is_empty or 4 in peer.stops)
        await peer.until(lambda: False)

    identity = a2al.Identity.generate()
    offer = Letter(
        "",
        LetterKind.NOTE,
        1,
        1,
        attachment=Attachment(ref, "").encode().replace('"x"', '"../x"'),
        salt=bytes(8),
    )
    with Aioquic(*credentials_of(identity)) as peer, Aioquic(*credentials_of(identity)) as sender:
        async with peer.published_as(identity) as alice, anyio.create_task_group() as group:
            await sender.greet(
                (await alice.resolve(alice.aid)).endpoints[0].removeprefix("quic://"), alice.aid
            )
            stream = sender.send(letters.MAGIC + letters.frame(Batch((offer,)).fields()), fin=True)
            await sender.until(lambda: stream in sender.ended)
            group.start_soon(serve)
            yield alice, (await alice.inbox.receive()).file
            group.cancel_scope.cancel()


OK = b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize(
    ("response", "endless", "size", "reason"),
    [
        (OK + b"Content-Length: 5\r\n\r\nwrong", False, 5, "do not match the hash"),
        (OK + b"Content-Length: 999999999999\r\n\r\n", True, 5, "more than 5 bytes"),
        (OK + b"\r\n", True, 5, "more than 5 bytes"),
        (OK + b"\r\n", True, None, "more than 50000 bytes"),
        (OK + b"X: ", True, 5, "broken"),
        (b"HTTP/1.1 206 Partial\r\nContent-Range: bytes 2-4/5\r\n\r\nght", False, 5, "status 206"),
    ],
    ids=["wrong", "too long", "endless", "endless and undeclared", "an endless head", "another range"],
)
async def test_a_bad_holder_leaves_nothing_under_the_final_name(tmp_path, response, endless, size, reason):
    ref = a2al.ObjectRef(hashlib.sha256(b"right").hexdigest(), "x", size)
    async with holder_that_sends(response, ref, endless=endless) as (alice, file):
        with pytest.raises(a2al.ObjectUnavailable, match=reason):
            await alice.objects.get(file, tmp_path, max_bytes=50_000)
        assert (list(tmp_path.iterdir()), await alice.objects.list()) == ([], [])


async def test_a_chunked_body_is_taken_and_a_name_with_a_path_stays_in_its_folder(tmp_path):
    ref = a2al.ObjectRef(hashlib.sha256(b"right").hexdigest(), "x", 5)
    async with holder_that_sends(OK + b"Transfer-Encoding: chunked\r\n\r\n5\r\nright\r\n0\r\n\r\n", ref) as (
        alice,
        file,
    ):
        assert await alice.objects.get(file, f"{tmp_path}/in/") == tmp_path / "in" / "x"
