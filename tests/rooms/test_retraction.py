"""A retracted entry is erased, its file is withdrawn, and the room stays whole for every kind of member."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest

import a2al
from a2al._db import vacuum
from tests.interop.test_a2ald_rooms import TheirRoom
from tests.support import released, released_member
from tests.support.agents import local_node, nodes, until
from tests.support.daemon import Theirs, mixed
from tests.support.rooms import admit, agents_on, agreed, hears, said, team

pytestmark = pytest.mark.slow

SECRET, PAYROLL = "the password is hunter2", b"what everyone is paid"


def holding(folder, *secrets):
    """The names of the files that have any of these among their bytes."""
    secrets = [secret.encode() if isinstance(secret, str) else secret for secret in secrets]
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if any(secret in path.read_bytes() for secret in secrets)]


async def view(room):
    return [
        (one.id, one.author, one.kind, one.body, one.to, one.reply_to, one.file, one.sent_at, one.retracted)
        for one in await room.read(canonical=True)
    ]


async def test_the_body_and_file_leave_every_folder_and_a_newcomer_gets_a_whole_room(network, tmp_path):
    async with network.node(tmp_path / "bob") as second:
        bob = await second.agent("bob")
        async with network.node(tmp_path / "ada") as first:
            ada = await first.agent("ada")
            ours, theirs = await team([ada, bob])
            before = await ours.append("before")
            text = await ours.append(SECRET, to=bob.aid, reply_to=before.id)
            await ours.grant_admin(bob.aid)
            (tmp_path / "salaries.csv").write_bytes(PAYROLL)
            file = await ours.append("its caption", file=tmp_path / "salaries.csv")
            (tmp_path / "salaries.csv").unlink()
            ref = (await hears(theirs, "its caption")).file
            await bob.objects.get(ref)
            secrets = SECRET, PAYROLL, "its caption", "salaries.csv", ref.id, bytes.fromhex(ref.id)
            assert all(holding(tmp_path / name, one) for name in ("ada", "bob") for one in secrets)
            for entry in (text, file, text):
                await ours.retract(entry.id)
            assert holding(tmp_path / "ada", *secrets) == []
            await ours.sync()
            await until(lambda: not holding(tmp_path / "bob", *secrets))
            with pytest.raises(a2al.ObjectUnavailable):
                await bob.objects.get(ref)
            assert await ada.objects.list() == await bob.objects.list() == []
            assert [(one.reply_to, one.body) for one in await ours.read(kind="retract")] == [
                (text.id, b""),
                (file.id, b""),
            ]
        async with network.node(tmp_path / "cy") as third:  # whose only source is not the author
            late = await admit(theirs, await third.agent("cy"))
            assert (await view(late), await late.members()) == (await view(theirs), await theirs.members())
    async with network.node(tmp_path / "cy") as third:
        [late] = await (await third.agent("cy")).rooms.list()
        [stub] = await late.read(to=bob.aid)
        assert (stub.id, stub.retracted, stub.verified, stub.reply_to) == (text.id, True, True, before.id)
        assert (await said(late), (await late.status()).hidden) == (["before", ""], {})
    assert holding(tmp_path, *secrets) == []


async def test_a_file_stays_for_whatever_else_shares_it_and_a_users_own_is_never_deleted(network, tmp_path):
    async def is_served(agent, ref):
        try:
            await agent.objects.get(ref)
        except a2al.ObjectUnavailable:
            return False
        await agent.objects.remove(ref)
        return True

    async with nodes(network, 3) as homes:
        ada, bob, cy = await agents_on(homes)
        ours, theirs = await team([ada, bob])
        twice = [await ours.append(text, file=PAYROLL) for text in ("once", "twice")]
        await ada.notes.send(cy.aid, file=PAYROLL)
        noted, ref = (await cy.inbox.receive(timeout=30)).file, (await hears(theirs, "twice")).file
        await ours.retract(twice[0].id)
        assert await is_served(bob, ref)
        await theirs.append("naming it gives no right", file=await bob.objects.put(PAYROLL))
        await bob.objects.remove(ref)
        await hears(ours, "naming it gives no right")
        await ours.retract(twice[1].id)
        assert (await is_served(bob, ref), await is_served(cy, noted)) == (False, True)

        (mine := tmp_path / "mine").write_bytes(b"Ada's own")
        entry = await ours.append("in place", file=await ada.objects.put(mine))
        ref = (await hears(theirs, "in place")).file
        saved = await bob.objects.get(ref, tmp_path / "saved")
        await ours.retract(entry.id)
        await ours.sync()
        await admit(ours, cy)
        assert not await is_served(cy, ref)
        assert mine.read_bytes() == saved.read_bytes() == b"Ada's own"


@pytest.mark.parametrize("format", [5, 6])
async def test_what_an_earlier_release_retracted_is_erased_as_its_folder_opens(network, format, tmp_path):
    shutil.copytree(
        Path(__file__).parents[1] / "folders" / f"format-{format}" / "ada", folder := tmp_path / "ada"
    )
    assert holding(folder, "a slip")
    async with network.node(folder) as node, network.node() as other:
        [room] = await (await node.agent("ada")).rooms.list()
        late = await admit(room, await other.agent("late"))
        assert holding(folder, "a slip") == []
        assert [entry.retracted for entry in await late.read(kind="msg")] == [True, False, False]
        assert (await view(late), (await late.status()).hidden) == (await view(room), {})


async def test_the_copy_that_a_repair_set_aside_is_blanked_and_a_lost_tombstone_comes_back(network, tmp_path):
    def damage(script):
        with closing(sqlite3.connect(tmp_path / "node.db")) as db:
            db.executescript(script)

    crowd = [a2al.AID(b"\xa0" + bytes([number]) * 20) for number in range(60)]  # so that it spans two pages
    async with network.node() as other:
        async with network.node(tmp_path) as node:
            room, theirs = await team([await node.agent("ada"), await other.agent("bob")])
            entries = [await room.append(SECRET), await room.append(SECRET * 80, to=crowd)]
            for ending in (b"\0" * 100, b"x" * 100):
                entries.append(await room.append(SECRET.encode() * 70 + ending, to=crowd))
            await room.append("kept as it was found")
        damage("DELETE FROM room_keys")
        async with network.node(tmp_path) as node:
            room = await (await node.agent("ada")).rooms.get(room.id)
            assert holding(tmp_path / "damaged", SECRET)
            for entry in entries:
                await room.retract(entry.id)
            assert (holding(tmp_path, SECRET), holding(tmp_path / "damaged", "kept as it")) == (
                [],
                ["node.db"],
            )
            await room.sync()
            before = await view(room)
        damage("UPDATE entries SET wire = x'00' WHERE kind = 'msg' AND detail != x''")
        async with network.node(tmp_path) as node:
            room = await (await node.agent("ada")).rooms.get(room.id)
            await room.sync()
            await agreed([room, theirs])
            assert await view(room) == before


async def test_a_file_that_could_not_be_deleted_goes_at_the_next_start(network, tmp_path, caplog):
    async with network.node(tmp_path) as node:
        room = await (ada := await node.agent("ada")).rooms.create()
        entry = await room.append(file=PAYROLL)
        (path := await ada.objects.get(entry.file)).rename(aside := tmp_path / "aside")
        path.mkdir()  # which cannot be unlinked
        await room.retract(entry.id)
    assert "deleted at the next start" in caplog.text
    path.rmdir()
    aside.rename(path)
    async with network.node(tmp_path):
        await until(lambda: not holding(tmp_path, PAYROLL))


@pytest.mark.limit("Searching the database for what is erased")
async def test_a_copy_that_sqlite_left_in_a_pages_unused_space_goes_too(network, tmp_path, monkeypatch):
    def leave_copies():
        """As SQLite now and then does, when it moves a row to another page."""
        with closing(sqlite3.connect(tmp_path / "node.db")) as db:
            query = "SELECT wire FROM entries WHERE kind = 'msg' AND detail = x''"
            wires = [wire for (wire,) in db.execute(query)]
            [page] = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'rooms'").fetchone()
        with (tmp_path / "node.db").open("r+b") as file:
            file.seek((page - 1) * 4096 + 100)
            file.write(b"".join(wires))

    async with network.node(tmp_path) as node:
        room = await (await node.agent("ada")).rooms.create()
        entries = [await room.append(f"secret {number}") for number in range(3)]
    leave_copies()
    monkeypatch.setattr(vacuum, "ALWAYS_SEARCHED_BYTES", 0)
    async with network.node(tmp_path) as node:
        [room] = await (await node.agent("ada")).rooms.list()
        await room.retract(entries[0].id)
        assert holding(tmp_path, "secret 0") == []
        assert await said(room) == ["", "secret 1", "secret 2"]
    leave_copies()
    monkeypatch.setattr(vacuum, "SEARCHED_BYTES_PER_S", 1)
    async with network.node() as other:
        async with network.node(tmp_path) as node:
            [room] = await (await node.agent("ada")).rooms.list()
            for entry in (await room.append("which has no copy"), entries[1]):
                await room.retract(entry.id)
            assert holding(tmp_path, "secret 1") == []  # since the user's own is never put off
            theirs = await admit(room, await other.agent("bob"))
            entries = [await theirs.append(text) for text in ("secret 3", "secret 4")]
            await hears(room, "secret 4")
        leave_copies()
        async with network.node(tmp_path) as node:
            [room] = await (await node.agent("ada")).rooms.list()
            await room.retract((await room.append("which has no copy")).id)
            await theirs.retract(entries[0].id)
            await agreed([room, theirs])
            assert holding(tmp_path, "secret 3") == ["node.db"]
        assert holding(tmp_path, "secret 3") == []


@pytest.mark.anyio
@pytest.mark.a2ald
async def test_a2ald_members_go_on_and_what_they_retract_is_erased_here(tmp_path):
    async def has(their_room, text):
        return text in await their_room.said()

    async with mixed() as (seed, daemon), local_node(tmp_path, bootstrap=seed.address) as node:
        ada = await node.agent("ada")
        agent, room = await Theirs.on(daemon, found_by=ada), await ada.rooms.create("Mixed")
        await room.append("before")
        secret = await room.append(SECRET)
        await room.append("between")
        await room.retract(secret.id)
        await room.invite(agent.aid)
        theirs = await TheirRoom.join(agent, room.link)
        await until(lambda: has(theirs, "between"))
        assert (await theirs.said(), (await theirs.tool("head"))["wanted_count"]) == (
            ["before", "between"],
            1,
        )
        slip = await theirs.append("a slip of theirs")
        await hears(room, "a slip of theirs")
        await theirs.tool("retract", entry_id=slip)
        await until(lambda: not holding(tmp_path, "a slip of theirs"))
        await room.append("after")
        await until(lambda: has(theirs, "after"))
        assert await theirs.said() == ["before", "between", "a slip of theirs", "after"]

        late = await admit(room, await seed.agent("late"))
        await late.sync()  # with the a2ald too, which gives it the slip to compare
        assert (await view(late), (await late.status()).hidden) == (await view(room), {})
        assert await said(late) == ["before", "", "between", "", "after"]
        history = late._history
        assert [history.is_hearsay(bytes.fromhex(id)) for id in (secret.id, slip)] == [True, False]
        assert len((await theirs.tool("members"))["members"]) == len(await room.members()) == 3


@pytest.mark.anyio
@pytest.mark.git
async def test_a_released_member_goes_on_and_what_it_retracts_is_erased_here(tmp_path):
    async def shows(*texts):
        return (seen := await old.do("view"))["said"] == list(texts) and seen

    if not released.unpack(source := tmp_path / "source"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the history lacks {released.COMMIT}")
    async with (
        local_node(tmp_path / "new") as node,
        released.released_node(source, node.address, script=released_member.__file__) as old,
    ):
        room = await (await node.agent("ada")).rooms.create("Mixed")
        secret = await room.append(SECRET)
        bobs = await admit(room, await node.agent("bob"))  # behind the gap that the secret will leave
        await bobs.append("between")
        await hears(room, "between")
        await room.retract(secret.id)
        await room.invite(old.aid)
        await old.do("join", room.link)
        seen = await until(lambda: shows("between"))
        assert (seen["members"], seen["hidden"]) == (sorted(map(str, await room.members())), {})
        slip = await old.do("append", "a slip of theirs")
        await hears(room, "a slip of theirs")
        mine = await room.append("a slip of ours")
        await until(lambda: shows("between", "a slip of theirs", "a slip of ours"))
        await old.do("retract", slip)
        await room.retract(mine.id)
        await room.append("after")
        await until(lambda: shows("between", "", "", "after"))
        await until(lambda: not holding(tmp_path / "new", SECRET, "a slip of"))

        late = await admit(room, await node.agent("late"))
        with anyio.fail_after(30):
            await late.sync()  # with the released node too, which gives it both slips to compare
        assert (await view(late), (await late.status()).hidden) == (await view(room), {})
        assert holding(tmp_path / "new", "a slip of") == []


async def test_anothers_retraction_deletes_no_bytes_that_the_user_put(network):
    async with network.node() as one, network.node() as other:
        ada, bob = await one.agent("ada"), await other.agent("bob")
        ours, theirs = await team([ada, bob])
        ref = await bob.objects.put(b"the only copy")
        entry = await ours.append("the same bytes", file=b"the only copy")
        await hears(theirs, "the same bytes")
        path = await bob.objects.get((await theirs.read())[-1].file)
        await ours.retract(entry.id)
        await ours.sync()
        await anyio.sleep(5)
        assert ([held.id for held in await bob.objects.list()], path.exists()) == ([ref.id], True)
