"""`a2al import`, on a folder that a real a2ald has written."""

import base64
import hashlib
import json
import shutil
import time
import zlib
from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace

import anyio
import cbor2
import pytest

import a2al
from a2al._host.api.toolbox import OPERATIONS
from a2al._host.host import open_host
from a2al._host.settings import HostSettings
from a2al._runtime import node_admin
from a2al._runtime.messages import history_sql as log
from a2al.core.messages import intake
from a2al.core.objects.refs import Attachment
from a2al.testing._virtual_time import EPOCH
from tests.support.hosted import eventually, hosted
from tests.support.messages import DAY, texts
from tests.support.reference import Reference
from tests.support.rooms import said
from tests.support.shell import Shell

pytestmark = pytest.mark.a2ald

ROUTES = {one.route: one for one in OPERATIONS}
CHAT = ["hello", "read <é>", "unread", "theirs", "ours"]
EVERYTHING = {"note": 1, "contact": 4, "chat message": 6, "room": 2, "room entry": 10, "file": 4}


def in_base64(text):
    return base64.b64encode(text.encode()).decode()


def contents(folder):
    return {one: (one.stat().st_mtime_ns, one.is_file() and one.read_bytes()) for one in folder.rglob("*")}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The `folder` of a stopped a2ald, which had `me` and `sibling`. That of their peers, `far`, runs on."""

    def put(daemon, aid, text):
        return daemon.tool("group_object_put", aid=aid, body_base64=in_base64(text))["object_id"]

    def append(daemon, aid, text, **fields):
        fields = {"kind": "msg", "body": in_base64(text)} | fields
        return daemon.tool("group_append", aid=aid, group_id=room["group_id"], **fields)["entry_id"]

    def has_entries(daemon, aid, count):
        return len(daemon.tool("group_read", aid=aid, group_id=room["group_id"])["entries"]) == count

    def send_note(text):
        far.tool("a2al_mailbox_send", aid=friend, recipient=me, msg_type=3, body_base64=in_base64(text))
        eventually(lambda: near.rest("GET", f"/agents/{me}/mailbox")["messages"])

    top = tmp_path_factory.mktemp("a2ald")
    with ExitStack() as stack:
        far = stack.enter_context(Reference())
        near = stack.enter_context(Reference([far.address]))
        eventually(lambda: near.rest("GET", "/status")["dht_peers"])
        me, sibling = near.agent(), near.agent()
        friend, asker, asked, pest = (far.agent() for _ in range(4))
        near.rest("POST", f"/agents/{me}/acl/deny", aid=pest)
        near.rest("PUT", "/node/address-book", aliases={friend: "Friend"}, favorites=[])

        far.tool("chat_request", aid=friend, peer=me)
        far.tool("chat_request", aid=asker, peer=me, note="may I?")
        near.tool("chat_request", aid=me, peer=asked)
        near.tool("chat_send", aid=me, peer=asked, text="waiting")
        near.tool("chat_block", aid=me, peer=pest)
        near.tool("chat_accept", aid=me, peer=friend)
        near.tool("chat_send", aid=me, peer=friend, text="hello")
        far.tool("chat_send", aid=friend, peer=me, text="read <é>")
        near.tool("chat_mark_read", aid=me, peer=friend, scanned_to=2)
        far.tool("chat_send", aid=friend, peer=me, text="unread")
        files = {"received": put(far, friend, "received")}
        far.tool("chat_send", aid=friend, peer=me, text="theirs", object_id=files["received"], name="r.txt")
        (outside := top / "outside.txt").write_text("outside")
        near.tool("chat_send", aid=me, peer=friend, text="ours", path=str(outside))

        own = near.tool("group_create", aid=sibling, title="Ours")
        near.tool("group_invite", aid=sibling, group_id=own["group_id"], target_aid=me)
        near.tool("group_join", aid=me, link=own["link"])
        room = far.tool("group_create", aid=friend, title="Theirs")
        far.tool("group_invite", aid=friend, group_id=room["group_id"], target_aid=me)
        append(far, friend, "seen")
        near.tool("group_join", aid=me, link=room["link"])
        near.tool("group_mark_read", aid=me, group_id=room["group_id"], seq=3)
        files |= {text: put(near, me, text) for text in ("posted", "retracted", "private")}
        append(near, me, "{}", kind="file", ref=files["posted"])
        withdrawn = append(near, me, "{}", kind="file", ref=files["retracted"])
        append(near, me, "", kind="retract", reply_to=withdrawn)
        eventually(lambda: has_entries(far, friend, 6))
        append(far, friend, "unseen")
        append(far, friend, "{}", kind="file", ref=files["received"])
        eventually(lambda: has_entries(near, me, 8))

        eventually(lambda: len(near.rest("GET", f"/agents/{me}/mailbox")["messages"]) == 2)
        near.rest("POST", f"/agents/{me}/mailbox/poll")  # the two invitations
        send_note("done")
        near.rest("POST", f"/agents/{me}/mailbox/poll")
        send_note("to do")
        while_running = Shell(top / "none").fails("import", near.data_dir)
        near.process.terminate()
        near.process.wait()
        folder = shutil.move(near.data_dir, top / "moved")
        far_folder = shutil.copytree(
            far.data_dir, top / "far", ignore=shutil.ignore_patterns("mailbox*", "*.tmp")
        )
        yield SimpleNamespace(**locals())


def test_a_folder_that_a2ald_is_running_on_is_refused(old):
    assert "a2ald is running" in old.while_running


def test_an_agent_goes_on_where_it_was_in_a2ald(old, tmp_path):
    def ours(tool, **arguments):
        return api.tool(tool, aid=old.me, **arguments)

    def theirs(tool, **arguments):
        return old.far.tool(tool, aid=old.friend, **arguments)

    def bodies(page):
        return [entry.get("body") for entry in page["entries"]]

    def notes():
        return [base64.b64decode(one["body_base64"]) for one in ours("a2al_mailbox_list")["messages"]]

    before, room = contents(old.folder), {"group_id": old.room["group_id"]}
    with hosted(tmp_path / "host", "--bootstrap", old.far.address, "--listen", old.near.address) as api:
        for route in "agent", "rooms":
            assert api.post(f"/host/import/{route}", json={"folder": str(old.folder)}).status_code == 401
        shell = Shell(api.folder, api)
        result = shell.json("import", old.folder)
        [mine] = [one for one in result["agents"] if one["aid"] == old.me]
        assert (mine["added"], mine["hidden"]) == (EVERYTHING, {})
        assert [(one["kind"], one["count"]) for one in mine["left"]] == [("retracted file", 1)]
        assert [(one["kind"], one["count"]) for one in result["left"]] == [("address book entry", 1)]
        rules = api.rest("GET", f"/agents/{old.me}/acl")
        assert (rules["default"], [one["aid"] for one in rules["deny"]]) == ("public", [old.pest])

        contacts = ours("chat_contacts")
        states = "friends", "in_pending", "out_pending", "blocked"
        peers = [[one["peer"] for one in contacts[state]] for state in states]
        assert peers == [[old.friend], [old.asker], [old.asked], [old.pest]]
        assert contacts["in_pending"][0]["note"] == "may I?"
        chat = ours("chat_read", peer=old.friend)
        assert bodies(chat) == CHAT
        assert [one["status"] for one in chat["entries"]] == ["sent", "in", "in", "in", "sent"]
        assert (chat["read_cursor"], chat["unread_count"]) == (chat["entries"][1]["idx"], 2)
        page = ours("group_read", **room)
        assert (page["read_cursor"], page["unread_count"]) == (3, 2)

        assert theirs("chat_send", peer=old.me, text="still there?")["status"] == "sent"
        ours("chat_send", peer=old.friend, text="yes")
        eventually(lambda: bodies(theirs("chat_read", peer=old.me))[-1] == "yes")
        old.far.tool("chat_accept", aid=old.asked, peer=old.me)
        eventually(lambda: bodies(old.far.tool("chat_read", aid=old.asked, peer=old.me)) == ["waiting"])
        ours("group_append", **room, body=in_base64("moved"))
        eventually(lambda: in_base64("moved") in bodies(theirs("group_read", **room)))
        theirs("group_append", **room, kind="msg", body=in_base64("welcome"))
        eventually(lambda: in_base64("welcome") in bodies(ours("group_read", **room)))
        # The seed still holds the notes that were read, and a look for new ones would find them.
        theirs("a2al_mailbox_send", recipient=old.me, msg_type=3, body_base64=in_base64("new"))
        eventually(lambda: b"new" in notes())
        assert notes() == [b"to do", b"new"]

        ours("a2al_mailbox_poll")
        ours("chat_remove", peer=old.friend)
        ours("chat_remove", peer=old.asked)
        assert [one["added"] for one in shell.json("import", old.folder)["agents"]] == [{}, {}]
        assert (notes(), ours("chat_contacts")["friends"]) == ([], [])
        assert contents(old.folder) == before

        shutil.copytree(old.folder, copy := tmp_path / "copy")
        (own_part(copy, old) / "chat" / "roster.cbor").write_bytes(b"\xa1")
        (copy / "agents" / ("a0" * 21)).mkdir()
        result = shell.run("import", copy)
        assert result.exit_code == 1
        assert "Left behind 1 unreadable file" in result.stderr and "roster.cbor is damaged" in result.stderr
        assert "Left behind 1 deleted agent" in result.stderr


def own_part(folder, old):
    return folder / "agents" / old.me.lower()


def node_of_today(network, folder=None, days_later=0):
    return network.node(folder, clock_offset_s=time.time() - EPOCH + days_later * DAY)


async def import_into(node, folder, *aids):
    """Call the routes as the command does. Return the first agent, what it gained, and what was left."""
    saved = {one["aid"]: one for one in json.loads((folder / "agents.json").read_text())["agents"]}
    results = {aid: [] for aid in aids}
    async with open_host(node, HostSettings(), None) as host:
        for route in "agent", "rooms":
            for aid in aids:
                key = {"operational_private_key_hex": saved[aid]["op_private_key_hex"]}
                fields = saved[aid] | key | {"folder": str(folder), "acl": {"default": "public"}}
                results[aid].append(await ROUTES[f"POST /host/import/{route}"].call(host, fields))
        me, (first, second) = await host.agent(aids[0]), results[aids[0]]
    left = [(one["kind"], one["count"]) for one in first["left"] + second["left"]]
    return me, first["added"] | second["added"], [one for one in left if one != ("retracted file", 1)]


async def holdings(me):
    return {
        "open": (await me.access.rules()).anyone,
        "inbox": [one.text for one in await me.inbox.list()],
        "contacts": {
            one.aid: (one.state, one.unread, [line.text for line in await me.chat(one.aid).read()])
            for one in await me.contacts.list()
        },
        "rooms": {
            room.id: ([one.id for one in await room.read(unverified=True) if one.author != me.aid])
            for room in await me.rooms.list()
        },
        "files": sorted(one.id for one in await me.objects.list()),
    }


@pytest.fixture
def copy(old, tmp_path):
    return shutil.copytree(old.folder, tmp_path / "copy")


@pytest.mark.slow
async def test_an_import_that_is_cut_short_is_finished_by_the_next(network, old, tmp_path):
    async def cut_short(commits):
        await node_admin.written(node, node_admin.writes(node) + commits)
        group.cancel_scope.cancel()

    async with node_of_today(network) as node:
        me, added, _ = await import_into(node, old.folder, old.me, old.sibling)
        whole = await holdings(me)
    assert added == EVERYTHING and whole["inbox"] == ["to do", "unread", "theirs"]
    for commits in count(0, 6):
        is_whole = False
        async with (
            node_of_today(network, tmp_path / str(commits)) as node,
            anyio.create_task_group() as group,
        ):
            group.start_soon(cut_short, commits)
            is_whole = await import_into(node, old.folder, old.me, old.sibling)
            group.cancel_scope.cancel()
        if is_whole:
            break
        async with node_of_today(network, tmp_path / str(commits)) as node:
            me, _, left = await import_into(node, old.folder, old.me, old.sibling)
            assert (await holdings(me), left) == (whole, [])
    assert commits > 6


def cut(path):
    path.write_bytes(path.read_bytes()[:-5])


def spoil_last_item(path):
    value = cbor2.loads(path.read_bytes())
    value[1][-1][2] = "neither"
    path.write_bytes(cbor2.dumps(value))


def spoil_length(path):
    path.write_bytes(b"\x7f" + path.read_bytes()[1:])


def forge_notes(path):
    notes = cbor2.loads(path.read_bytes())
    for note in notes:
        note[2][8] = bytes(64)
    path.write_bytes(cbor2.dumps(notes))


UNREADABLE = "unreadable file", 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage", "lost", "left"),
    [
        ("../../mailbox_store.cbor", cut, {"note": 1, "file": -1}, UNREADABLE),
        ("../../mailbox_store.cbor", forge_notes, {"note": 1, "file": -1}, ("note", 1)),
        ("chat/roster.cbor", cut, {"contact": 4}, UNREADABLE),
        ("chat/roster.cbor", spoil_last_item, {"contact": 1}, ("contact", 1)),
        ("chat/peers/{friend}/log.cbor", cut, {"chat message": 5}, UNREADABLE),
        ("chat/peers/{friend}/log.cbor", spoil_last_item, {"chat message": 1}, ("chat message", 1)),
        ("groups/{room}/entries.log", cut, {"room entry": 1, "file": -1}, ("room entry", 1)),
        ("groups/{room}/entries.log", spoil_length, {"room entry": 1, "file": -1}, ("room entry", 1)),
        ("groups/{room}/meta.cbor", cut, {}, UNREADABLE),
        ("groups/{room}/cursor", cut, {}, UNREADABLE),
        ("../../files/{posted}.bin", cut, {"file": 1}, ("file", 1)),
    ],
)
async def test_damage_costs_only_what_is_damaged_and_is_counted(network, old, copy, name, damage, lost, left):
    """Where entries or their author's key are lost, the retracted file is not known for one, and comes."""
    damage(
        own_part(copy, old) / name.format(friend=old.friend.lower(), room=old.room["group_id"], **old.files)
    )
    async with node_of_today(network) as node:
        _, added, was_left = await import_into(node, copy, old.me)
        assert was_left == [left]
        assert {
            kind: all - added.get(kind, 0) for kind, all in EVERYTHING.items() if added.get(kind) != all
        } == lost
        me, added, was_left = await import_into(node, old.folder, old.me)
        assert await (await me.rooms.get(old.room["link"])).unread() == 2
        assert (added, was_left) == ({kind: number for kind, number in lost.items() if number > 0}, [])


async def test_entries_pass_the_checks_that_a_peers_do(network, old, copy):
    """The sibling's room gains an entry in its creator's name, which a2ald would store and show."""
    path = own_part(copy, old) / "groups" / old.own["group_id"] / "entries.log"
    data = path.read_bytes()
    invite = cbor2.loads(data[16 + int.from_bytes(data[:4]) :])
    core = {1: invite[2], 2: [invite[1]], 3: invite[5], 4: "msg", 7: b"forged"}
    id = hashlib.sha256(cbor2.dumps(core)).digest()
    wire = cbor2.dumps({1: id, 2: core[1], 3: invite[3], 4: core[2], 5: core[3], 6: "msg", 9: b"forged"})
    path.write_bytes(data + len(wire).to_bytes(4) + zlib.crc32(wire).to_bytes(4) + wire)
    async with node_of_today(network) as node:
        me, _, _ = await import_into(node, copy, old.me, old.sibling)
        room = await me.rooms.get(old.own["link"])
        assert (await said(room), (await room.status()).hidden) == ([], {"bad_signature": 1})
        theirs = await me.rooms.get(old.room["link"])
        assert await said(theirs) == ["seen", "unseen"]  # verified by the key in their author's notes
        assert await room.members() == {a2al.AID(old.sibling): "creator", me.aid: "member"}


@pytest.mark.slow
async def test_files_and_unsent_chat_reach_only_those_they_were_for(network, old, copy):
    """The friend has moved too. At first the list of objects is damaged, with the outside file's path."""
    path = own_part(copy, old) / "chat" / "peers" / old.friend.lower() / "log.cbor"
    chat = cbor2.loads(path.read_bytes())
    chat[1].append({1: 3, 2: "out", 3: chat[1][-1][3], 4: "text", 5: "unsent", 9: "local"})
    chat[1].append({1: 4, 2: "out", 3: chat[1][-1][3], 4: "text", 5: "x" * 20_000, 9: "local"})
    path.write_bytes(cbor2.dumps(chat))
    cut(own_part(copy, old) / "cas-map.json")
    async with node_of_today(network) as node, node_of_today(network) as other:
        friend, _, _ = await import_into(other, old.far_folder, old.friend)
        me, added, left = await import_into(node, copy, old.me)
        assert (added["file"], left) == (1, [UNREADABLE, ("file", 1)])
        await import_into(node, old.folder, old.me)
        shutil.rmtree(copy)
        assert await texts(friend, 3) == ["hello", "ours", "unsent"]
        *_, outside, _, too_large = await me.chat(old.friend).read()
        assert too_large.status == "failed"
        for name, id in (old.files | {"outside": outside.file.id}).items():
            await friend.objects.remove(id)
            offer = Attachment(a2al.ObjectRef(id), "").given_by(me.aid)
            if name in ("posted", "outside"):
                assert (await friend.objects.get(offer)).read_text() == name
            else:
                with pytest.raises(a2al.ObjectUnavailable, match="does not share it"):
                    await friend.objects.get(offer)
        held = {one.id for one in await me.objects.list()}
        assert [name for name, id in old.files.items() if id not in held] == ["retracted"]


@pytest.mark.limit("Chat history")
async def test_what_does_not_fit_is_counted_and_comes_when_there_is_room(network, old, monkeypatch):
    monkeypatch.setattr(intake, "SENDER_BYTES_MAX", 3 * intake.OVERHEAD_BYTES)
    monkeypatch.setattr(log, "HISTORY_MAX", 4)
    async with node_of_today(network) as node:
        me, _, left = await import_into(node, old.folder, old.me)
        assert left == [("chat message", 1), ("chat message", 2)]
        assert await texts(me, 2) == ["to do", "unread"]
        _, added, left = await import_into(node, old.folder, old.me)
        assert (added, left) == ({"chat message": 2}, [("chat message", 1)])
        assert [line.text for line in await me.chat(old.friend).read()] == CHAT[1:]


@pytest.mark.slow
async def test_an_old_note_is_brought_only_where_it_cannot_be_a_repeat(network, old, copy):
    async with node_of_today(network, days_later=40) as node:
        me, added, left = await import_into(node, old.folder, old.me)
        assert (await texts(me, 1), added["contact"], left) == (["to do"], 3, [("contact", 1)])
        await node.remove_agent(me.name)
        (copy / "mailbox_store.cbor").unlink()  # so the agent lacks the note's id, as it does after a month
        await import_into(node, copy, old.me)
        _, added, left = await import_into(node, old.folder, old.me)
        assert (added, left) == ({}, [("note", 1), ("contact", 1)])
