"""What a host hands out is not lost on the way: notes that are polled, and the cursor of a chat."""

import base64
import json
import os
import sys
from contextlib import suppress

import anyio
import pytest

from a2al._host.cli import command, messages
from a2al._runtime import node_admin
from a2al._runtime.messages import inbox_sql, messages_admin
from a2al.core.messages import intake
from tests.support.agents import local_node
from tests.support.hosted import eventually, hosted
from tests.support.limits import lower
from tests.support.messages import CONFIRMED_S, DAY, all_reach
from tests.support.reference import Reference
from tests.support.shell import Shell

MANY = [str(number) for number in range(258)]
POLLED = "Notes that a host's `poll` has taken"


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """Its host has a sender, and an agent for whom more than a page of notes waits."""

    async def prepare():
        async with local_node(folder) as node:
            sender, reader = await node.agent("sender"), await node.agent("pages")
            await all_reach([await sender.notes.send(reader.aid, text) for text in MANY])

    folder = tmp_path_factory.mktemp("host") / "data"
    anyio.run(prepare)
    with hosted(folder) as api:
        yield Shell(api.folder, api)


def send(api, recipient, *texts):
    for text in texts:
        body = base64.b64encode(text.encode()).decode()
        api.tool("a2al_mailbox_send", aid="sender", recipient=recipient, body_base64=body)


def bodies(result):
    return [base64.b64decode(one["body_base64"]).decode() for one in result["messages"] or ()]


def run_into(stdout, monkeypatch, *words):
    """Return the exit status of the command, with this as its standard output."""
    with monkeypatch.context() as patched, pytest.raises(SystemExit) as ended:
        patched.setattr(sys, "stdout", stdout)
        patched.setattr(sys, "stderr", sys.stderr)  # which click wraps when a pipe breaks
        command.main([*map(str, words)])
    with suppress(OSError, AttributeError):
        stdout.close()
    return ended.value.code


def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    return open(writing, "w")


def full_disk():
    return open("/dev/full", "w")


async def taken(agent):
    return [note.body for note in await messages_admin.taken_notes(agent.inbox, 2**62, 100)]


@pytest.mark.sealed
def test_what_was_polled_by_rest_mcp_or_the_command_is_listed_again_by_each(shell):
    api, aid = shell.api, shell.api.agent("polls")
    send(api, aid, "by rest")
    assert bodies(api.rest("POST", f"/agents/{aid}/mailbox/poll")) == ["by rest"]
    send(api, aid, "by mcp")
    assert bodies(api.tool("a2al_mailbox_poll", aid=aid)) == ["by mcp"]
    send(api, aid, "by command")
    assert bodies(shell.json("note", "poll", aid)) == ["by command"]
    send(api, aid, "waits")
    for again in (
        api.rest("GET", f"/agents/{aid}/mailbox?taken=true"),
        api.tool("a2al_mailbox_list", aid=aid, taken=True),
        shell.json("note", "list", aid, "--taken"),
    ):
        assert bodies(again) == ["by rest", "by mcp", "by command"]
    assert shell("note", "list", aid, "--taken").count(", taken at 20") == 3
    assert bodies(shell.json("note", "list", aid)) == ["waits"]
    assert "`taken`" in api.get(f"/agents/{aid}/mailbox?before=1").json()["detail"]


@pytest.mark.sealed
def test_taken_notes_come_in_pages_and_the_command_reads_them_all(shell):
    api, aid = shell.api, "pages"
    assert [len(shell.json("note", "poll", aid)["messages"]) for _ in range(3)] == [256, 2, 0]
    newest = api.tool("a2al_mailbox_list", aid=aid, taken=True)
    assert (bodies(newest), newest["has_older"]) == (MANY[2:], True)
    assert bodies(shell.json("note", "list", aid, "--taken")) == MANY


@pytest.mark.sealed
@pytest.mark.parametrize("stdout", [closed_pipe, full_disk, lambda: None], ids=["pipe", "disk", "none"])
def test_notes_that_cannot_be_written_out_go_on_waiting(shell, monkeypatch, tmp_path, stdout):
    aid = shell.api.agent()
    poll = "note", "poll", aid, "--data-dir", shell.folder
    send(shell.api, aid, "one", "two")
    for flags in [(), ("--json",)]:
        assert run_into(stdout(), monkeypatch, *poll, *flags) == 1
        assert bodies(shell.json("note", "list", aid)) == ["one", "two"]
    assert run_into((tmp_path / "out").open("w"), monkeypatch, *poll, "--json") == 0
    assert bodies(json.loads((tmp_path / "out").read_text())) == ["one", "two"]
    assert bodies(shell.json("note", "list", aid)) == []


@pytest.mark.a2ald
def test_the_command_takes_a2alds_notes_only_once_they_are_written_out(monkeypatch, tmp_path):
    def send_one(text):
        body = base64.b64encode(text.encode()).decode()
        daemon.rest("POST", f"/agents/{sender}/mailbox/send", recipient=aid, msg_type=3, body_base64=body)
        eventually(lambda: text in waiting())

    def waiting():
        return bodies(daemon.rest("GET", f"/agents/{aid}/mailbox"))

    def show_as_another_comes(result, names):
        show(result, names)
        if "late" not in bodies(result):
            send_one("late")

    show = messages._show_notes
    with Reference() as first, Reference([first.address]) as daemon:
        sender, aid = daemon.agent(), daemon.agent()
        poll = "note", "poll", aid, "--api", f"127.0.0.1:{daemon.api_port}", "--data-dir", tmp_path
        send_one("early")
        assert run_into(closed_pipe(), monkeypatch, *poll) == 1
        assert waiting() == ["early"]
        monkeypatch.setattr(messages, "_show_notes", show_as_another_comes)
        said = Shell(tmp_path)(*poll)
        assert (said.count("| early"), said.count("| late"), waiting()) == (1, 1, [])
        assert "keeps no notes" in Shell(tmp_path).fails("note", "list", "--taken", *poll[2:])


@pytest.mark.limit(POLLED)
async def test_notes_of_a_command_that_was_killed_wait_again_after_a_minute(network):
    async with network.node() as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        await all_reach([sent := await alice.notes.send(bob.aid, "one")])
        assert [note.id for note in await messages_admin.reserve_notes(bob.inbox)] == [sent.id]
        await anyio.sleep(59)
        assert (
            await messages_admin.reserve_notes(bob.inbox)
            == await messages_admin.unread_notes(bob.inbox, finish=True)
            == []
        )
        await anyio.sleep(2)
        assert await node_admin.pending(node) == {str(bob.aid): {"mailbox": 1}}
        assert [note.id for note in await messages_admin.reserve_notes(bob.inbox)] == [sent.id]
        assert (await bob.inbox.receive(timeout=61)).id == sent.id
        assert await messages_admin.finish_notes(bob.inbox, [sent.id]) == []


@pytest.mark.limit(POLLED)
@pytest.mark.slow
async def test_polled_notes_are_kept_for_a_week_within_a_size_and_then_erased(network, tmp_path, monkeypatch):
    def on_disk():
        data = b"".join(path.read_bytes() for path in tmp_path.glob("node.db*"))
        return [text for text in texts if text in data]

    texts = [b"secret %d" % number for number in range(3)]
    lower(monkeypatch, inbox_sql, "POLLED_BYTES_MAX", 64 * 2**20, to=2 * intake.charge(texts[0]))
    async with network.node() as other, network.node(tmp_path) as node:
        alice, bob = await other.agent("alice"), await node.agent("bob")
        await all_reach([await alice.notes.send(bob.aid, text) for text in texts])
        await anyio.sleep(CONFIRMED_S)
    await anyio.sleep(30 * DAY)  # so that the week outlasts their ids
    async with network.node(), network.node(tmp_path) as node:
        await anyio.sleep(CONFIRMED_S)
        assert len(await messages_admin.unread_notes((await node.agent("bob")).inbox, finish=True)) == 3
    for seconds, kept in [(7 * DAY - 120, texts[1:]), (120, [])]:
        await anyio.sleep(seconds)
        async with network.node(), network.node(tmp_path) as node:
            await anyio.sleep(61)
            if kept:
                assert await taken(await node.agent("bob")) == kept
        assert on_disk() == kept


@pytest.mark.sealed
def test_every_seq_of_a_chat_works_as_its_cursor(shell):
    def after(seq):
        return [one["body"] for one in api.tool("chat_read", after_seq=seq, **chat)["entries"]]

    def say(text):
        return api.tool("chat_send", aid="sender", peer=aid, text=text)

    api, aid = shell.api, shell.api.agent("chats")
    sender = shell.json("add", shell("invite", "--aid", "sender"), "--aid", aid)["aid"]
    chat = {"aid": aid, "peer": sender}
    say("first")
    sent = api.tool("chat_send", text="mine", **chat)["seq"]
    say("second")
    entries = api.tool("chat_read", **chat)["entries"]
    events = api.tool("a2al_events_poll", aid=aid)["events"]
    first, second = [one["data"]["seq"] for one in events if one["type"] == "chat.received"]
    assert [one["seq"] for one in entries] == [first, sent, second] == sorted({first, sent, second})
    say("new")
    assert [after(seq) for seq in (first, sent, second)] == [
        ["mine", "second", "new"],
        ["second", "new"],
        ["new"],
    ]
    assert api.tool("chat_mark_read", scanned_to=second, **chat)["unread_count"] == 1
