"""Objects: holding files, handing them over, and who may fetch them."""

import errno
import hashlib
import os
from functools import partial, partialmethod
from pathlib import Path
from random import Random

import anyio
import pytest

import a2al
from a2al._runtime.objects import disk
from a2al._runtime.objects.server import ObjectServer
from a2al.core.objects import wire
from tests.support.agents import nodes, pair
from tests.support.messages import befriend, collect
from tests.support.rooms import admit, agents_on, agreed, hears, team

pytestmark = pytest.mark.usefixtures("files_are_fetched")

LARGE = Random(0).randbytes(9 * 2**20)


async def hand(sender, recipient, file):
    await sender.notes.send(recipient.aid, file=file)
    return (await collect(recipient, 1))[0].file


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.anyio
@pytest.mark.parametrize("way", ["note", "chat", "reply", "room"])
async def test_a_file_goes_by_every_way(way, tmp_path):
    (source := tmp_path / "report é.bin").write_bytes(LARGE)
    async with pair() as (alice, bob):
        ref = await alice.objects.put(source)
        assert ref == a2al.ObjectRef(hashlib.sha256(LARGE).hexdigest(), "report é.bin", len(LARGE))
        if way == "room":
            ours, theirs = await team([alice, bob])
            await ours.append("here", file=ref)
        elif way == "chat":
            await befriend(alice, bob)
            await alice.chat(bob.aid).send("here", file=ref)
            assert (await alice.chat(bob.aid).read())[0].file == ref
        elif way == "reply":
            await bob.notes.send(alice.aid, "send it")
            await (await alice.inbox.receive()).reply("here", file=ref, done=True)
        else:
            await alice.notes.send(bob.aid, "here", file=ref)
        got = await (hears(theirs, "here") if way == "room" else bob.inbox.receive())
        assert (got.text, got.file, await bob.objects.list()) == ("here", ref, [])
        steps = []
        path = await bob.objects.get(got.file, progress=lambda *step: steps.append(step))
        assert (path.read_bytes(), await bob.objects.list()) == (LARGE, [ref])
        assert steps == sorted(steps) and steps[-1] == (len(LARGE), len(LARGE)) and len(steps) > 1
    assert not path.exists()  # the node had no data folder


async def test_put_copies_nothing_and_a_file_option_does(network, tmp_path):
    (source := tmp_path / "draft.txt").write_text("one")
    async with network.node(tmp_path / "data") as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        in_place = await alice.objects.put(str(source))
        assert await alice.objects.get(in_place) == source
        assert not (tmp_path / "data" / "objects").exists()
        source.write_text("two")
        copied, empty = await hand(alice, bob, source), await hand(alice, bob, b"")
        source.unlink()
    async with network.node(tmp_path / "data") as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        assert (await bob.objects.get(copied.id, f"{tmp_path}/new/")) == tmp_path / "new" / "draft.txt"
        assert (await bob.objects.get(empty)).read_bytes() == b""
        assert await alice.objects.list() == [in_place, copied, empty]
        own = await alice.objects.get(copied)
        for agent in (alice, bob):
            await agent.objects.remove(copied)
        assert (own.exists(), (tmp_path / "new" / "draft.txt").read_text()) == (False, "two")
        with pytest.raises(a2al.ObjectUnavailable, match="does not share it"):
            await bob.objects.get(copied)
        await node.remove_agent("alice")
        assert not own.parent.exists()


@pytest.mark.parametrize("size", [5, len(LARGE)])
@pytest.mark.parametrize("change", ["touched", "rewritten", "deleted"])
@pytest.mark.slow
async def test_a_file_that_has_changed_is_not_served(network, tmp_path, size, change):
    (source := tmp_path / "f").write_bytes(LARGE[:size])
    async with pair(network) as (alice, bob):
        ref, before = await hand(alice, bob, await alice.objects.put(source)), source.stat()
        if change == "touched":
            os.utime(source, (1, 1))
            assert (await bob.objects.get(ref)).read_bytes() == LARGE[:size]
            return
        if change == "rewritten":
            source.write_bytes(b"S" * size)
            os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
        else:
            source.unlink()
        steps = []
        with pytest.raises(
            a2al.ObjectUnavailable, match="has changed" if source.exists() else "does not have"
        ):
            await bob.objects.get(ref, progress=lambda *step: steps.append(step))
        assert steps == []


async def test_a_destination_is_replaced_only_if_the_caller_named_it(network, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "x").write_text("mine")
    async with pair(network) as (alice, bob):
        ref = await hand(alice, bob, await alice.objects.put(b"theirs", name="../x"))
        assert await bob.objects.get(ref, folder) == await bob.objects.get(ref, folder) == folder / "x (2)"
        assert (folder / "x").read_text() == "mine"
        assert (await bob.objects.get(ref, folder / "x")).read_text() == "theirs"
    assert (names_in(tmp_path), names_in(folder)) == (["in"], ["x", "x (2)"])


async def test_no_file_is_renamed_or_removed_while_it_is_open(network, tmp_path, monkeypatch):
    """Windows refuses that."""

    def only_if_closed(act, path, *arguments, **options):
        assert path not in [one.resolve() for one in descriptors.iterdir()]
        return act(path, *arguments, **options)

    if not (descriptors := Path("/proc/self/fd")).exists():
        pytest.skip("open files are listed in /proc")
    async with pair(network) as (alice, bob):
        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, partialmethod(partial(only_if_closed, getattr(Path, name))))
            ref = await hand(alice, bob, await alice.objects.put(b"theirs", name="x"))
            for dest in (tmp_path, tmp_path / "y"):
                assert (await bob.objects.get(ref, dest)).read_text() == "theirs"


async def test_the_error_says_why_a_holder_was_not_reached(network):
    async with network.node() as near:
        bob = await near.agent("bob")
        async with network.node() as far:
            ref = await hand(alice := await far.agent("alice"), bob, await alice.objects.put(b"theirs"))
        with pytest.raises(a2al.ObjectUnavailable, match=r"cannot be reached: at .* no answer"):
            await bob.objects.get(ref)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("CONIN$", "_CONIN$"),
        ("con .txt", "_con .txt"),
        ("../x", "x"),
        ("/etc/passwd", "passwd"),
        ("..\\..\\x.txt", "x.txt"),
        ("..", "file"),
        ("", "file"),
        (".bashrc", "bashrc"),
        ("-rf", "rf"),
        ("a\nb\0\u202e.txt", "a_b__.txt"),
        ("C:NUL", "C_NUL"),
        ("nul.txt", "_nul.txt"),
        ("\udc80" + "é" * 300, "_" + "é" * 127),
        ("x" * 300 + ".txt", "x" * 251 + ".txt"),
        ("\u200c.git", "git"),
        ("\u200b\u3000", "file"),
        ("a\u2067b\u2028\x85\ufeff", "ab___"),
        ("a\U000e0068\U000e0069.txt", "a__.txt"),
        ("\U0001f3f4" + "\U000e0061" * 8 + "\U000e007f", "\U0001f3f4" + "_" * 9),
        ("caf\udcc3\udca9\ud800", "café_"),
    ],
    ids=ascii,
)
@pytest.mark.limit("Object's name")
def test_a_name_is_only_ever_one_plain_file(given, kept):
    assert a2al.ObjectRef("0" * 64, given).name == a2al.ObjectRef("0" * 64, kept).name == kept


async def test_any_member_that_holds_it_serves_it_and_a_removed_one_is_refused(network):
    async with nodes(network, 4) as homes:
        _, bob, carol, dave = agents = await agents_on(homes)
        rooms = await team(agents)
        ref = (await rooms[0].append(file=LARGE[:100_000])).file
        await agreed(rooms)
        await carol.objects.get(ref)
        await rooms[0].remove(dave.aid)
        await agreed(rooms)
        with pytest.raises(a2al.ObjectUnavailable, match="does not share it"):
            await dave.objects.get(ref)
        network.partition(homes[0])
        with anyio.fail_after(3):
            assert (await bob.objects.get(ref)).read_bytes() == LARGE[:100_000]


async def test_a_reference_is_not_a_right(network):
    async with nodes(network, 3) as homes:
        alice, bob, eve = await agents_on(homes)
        secret = await hand(alice, bob, b"for Bob")
        await bob.objects.get(secret)
        room = await eve.rooms.create("Bait")
        rooms = [room, await admit(room, alice), await admit(room, bob)]
        await eve.objects.put(b"for Bob")  # only so that her node lets her refer to it
        await room.append(file=secret)
        await eve.objects.remove(secret)
        await agreed(rooms)
        await bob.objects.get(secret)
        with pytest.raises(a2al.ObjectUnavailable, match=r"(does not share it.*){2}"):
            await eve.objects.get(secret)


@pytest.mark.parametrize("how", ["block", "deny"])
async def test_shutting_a_peer_out_ends_its_right(network, how):
    async with pair(network) as (alice, bob):
        ref = await hand(alice, bob, b"x")
        await (alice.contacts.block if how == "block" else alice.access.deny)(bob.aid)
        with pytest.raises(a2al.ObjectUnavailable, match=r"does not share it|denies"):
            await bob.objects.get(ref)


@pytest.mark.slow
async def test_a_cancelled_fetch_leaves_no_final_name_and_goes_on_after_a_restart(network, tmp_path):
    def stop_halfway(done, total):
        if done > total / 2:
            scope.cancel()

    async with network.node() as home:
        alice, dest = await home.agent("alice"), tmp_path / "out" / "big"
        async with network.node(tmp_path / "bob") as node:
            ref = await hand(alice, bob := await node.agent("bob"), LARGE)
            with anyio.CancelScope() as scope:
                await bob.objects.get(ref, dest, progress=stop_halfway)
        assert not dest.exists()
        async with network.node(tmp_path / "bob") as node:
            steps = []
            await (await node.agent("bob")).objects.get(
                ref, dest, progress=lambda done, _: steps.append(done)
            )
    assert (dest.read_bytes(), names_in(dest.parent)) == (LARGE, ["big"])
    assert steps[0] > len(LARGE) / 2


async def test_a_damaged_part_is_discarded_without_blaming_the_holder(network, tmp_path):
    async with pair(network) as (alice, bob):
        ref = await hand(alice, bob, LARGE[: 2**21])
        with anyio.CancelScope() as scope:
            await bob.objects.get(ref, tmp_path, progress=lambda *_: scope.cancel())
        [part] = tmp_path.iterdir()
        part.write_bytes(b"damaged")
        assert (await bob.objects.get(ref, tmp_path)).read_bytes() == LARGE[: 2**21]


@pytest.mark.anyio
async def test_files_of_one_name_fetched_at_once_and_equal_files_of_two_names_all_land(tmp_path):
    async with pair() as (alice, bob):
        named = [(b"%d" % number, "result.txt") for number in range(16)] + [(b"", "a"), (b"", "b")]
        refs = [await hand(alice, bob, await alice.objects.put(data, name=name)) for data, name in named]
        for _ in range(2):
            async with anyio.create_task_group() as group:
                for ref in refs:
                    group.start_soon(bob.objects.get, ref, tmp_path)
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == sorted(data for data, _ in named)


async def test_an_object_is_served_while_any_of_its_files_is_sound(network, tmp_path):
    async with pair(network) as (alice, bob):
        for path in (paths := [tmp_path / name for name in "abc"]):
            path.write_bytes(b"same")
            ref = await hand(alice, bob, await alice.objects.put(path))
        paths[0].unlink()
        paths[2].write_bytes(b"else")
        assert (await bob.objects.get(ref)).read_bytes() == b"same"
        paths[1].unlink()
        with pytest.raises(LookupError, match="its file has changed"):
            await alice.notes.send(bob.aid, file=ref)


async def test_naming_an_id_in_another_room_does_not_draw_it_there(network):
    async with nodes(network, 4) as homes:
        carol, alice, bob, eve = await agents_on(homes)
        bait, private = await team([eve, alice, bob]), await team([carol, alice, bob])
        await bait[0].append(file=b"secret")
        await private[0].append("real", file=b"secret")
        await eve.objects.remove(ref := (await hears(private[1], "real")).file)
        await alice.objects.get(ref)
        network.partition(homes[0])
        for wanted in (ref.id, (await hears(private[2], "real")).file):
            await bob.objects.remove(ref)
            assert (await bob.objects.get(wanted)).read_bytes() == b"secret"
            with pytest.raises(a2al.ObjectUnavailable, match="does not share it"):
                await eve.objects.get(ref.id)


@pytest.mark.parametrize("manner", ["mute", "trickle", "junk", "empty"])
@pytest.mark.limit("Holders asked for one object")
async def test_a_bad_holder_that_is_asked_first_does_not_keep_us_from_an_honest_one(
    network, monkeypatch, manner
):
    async def misbehave(self, channel, request, reader):
        if channel.connection.local != eve.aid:
            return await send(self, channel, request, reader)
        if manner != "mute":
            channel.write(wire.write_head(request, 0 if manner == "empty" else len(data), 0)[0])
        channel.write(bytes(len(data) * (manner == "junk")))
        while manner in ("mute", "trickle"):
            await anyio.sleep(1)
            channel.write(b"x" * (manner == "trickle"))
        return None

    send, data = ObjectServer._send, LARGE[:500_000]
    monkeypatch.setattr(ObjectServer, "_send", misbehave)
    async with nodes(network, 3) as homes:
        alice, bob, eve = await agents_on(homes)
        await hand(eve, bob, await eve.objects.put(data, name="evil.sh"))
        ref = await hand(alice, bob, await alice.objects.put(data, name="data"))
        with anyio.fail_after(5):
            assert (await bob.objects.get(ref.id)).read_bytes() == data
        assert [one.name for one in await bob.objects.list()] == ["file"]


async def test_losing_the_right_cuts_a_transfer_under_way(network):
    async def get():
        with pytest.raises(a2al.ObjectUnavailable, match="does not share it"):
            await bob.objects.get(ref, progress=lambda *_: begun.set())

    async with pair(network) as (alice, bob), anyio.create_task_group() as group:
        ref, begun, network.delay_s = await hand(alice, bob, LARGE), anyio.Event(), 0.1
        group.start_soon(get)
        await begun.wait()
        await alice.objects.remove(ref)


async def test_calls_at_once_share_one_fetch(network):
    async def get():
        paths.append(await bob.objects.get(ref, progress=lambda done, total: partway.append(done < total)))
        fetched.append(any(partway))
        partway.clear()

    async with pair(network) as (alice, bob):
        ref, paths, partway, fetched = await hand(alice, bob, LARGE[: 2**21]), [], [], []
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(get)
        assert [path.read_bytes() for path in paths] == [LARGE[: 2**21]] * 3
        assert fetched == [True, False, False]


async def test_a_disk_that_fills_gives_a_clear_error_and_keeps_what_came(network, tmp_path, monkeypatch):
    class Small(disk.FileIO):
        def write(self, data):
            if self.tell() > 2**20:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data)

    async with pair(network) as (alice, bob):
        ref = await hand(alice, bob, LARGE)
        with pytest.raises(a2al.StorageFailed, match="too full"):
            await bob.objects.get(a2al.ObjectRef(ref.id, size=2**60), tmp_path)
        with (
            monkeypatch.context() as patch,
            pytest.raises(a2al.StorageFailed, match="No space left on device"),
        ):
            patch.setattr(disk, "FileIO", Small)
            await bob.objects.get(ref, tmp_path / "big")
        assert [path.suffix for path in tmp_path.iterdir()] == [".part"]
        assert (await bob.objects.get(ref, tmp_path / "big")).read_bytes() == LARGE


async def test_bad_arguments_say_what_is_wrong(network, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    async with pair(network) as (alice, bob):
        ref = await hand(alice, bob, b"four")
        for call, error, words in [
            (lambda: bob.objects.put(tmp_path / "nothing"), FileNotFoundError, "nothing"),
            (lambda: bob.objects.put(tmp_path), OSError, "not a regular file"),
            (lambda: bob.objects.put(tmp_path / "pipe"), OSError, "not a regular file"),
            (lambda: bob.objects.put(7), TypeError, "a path"),
            (lambda: bob.notes.send(alice.aid, file=Path("nothing")), FileNotFoundError, "nothing"),
            (lambda: bob.chat(alice.aid).send(file=b"x"), a2al.NotAContact, "not a contact"),
            (lambda: bob.objects.get(ref, tmp_path / "pipe"), ValueError, "neither"),
            (lambda: bob.objects.get(ref, progress=anyio.sleep), TypeError, "async"),
            (lambda: bob.objects.get(None), TypeError, "ObjectRef"),
            (lambda: bob.objects.get("abc"), ValueError, "64 hex digits"),
            (lambda: bob.objects.get("0" * 64), a2al.ObjectUnavailable, "No message or room"),
            (lambda: bob.objects.get(ref, max_bytes=3), a2al.TooLarge, "max_bytes"),
            (lambda: bob.objects.get(ref, tmp_path / "pipe" / "x"), a2al.StorageFailed, "cannot be written"),
        ]:
            with pytest.raises(error, match=words):
                await call()
        assert await bob.objects.list() == await bob.outbox() == []
