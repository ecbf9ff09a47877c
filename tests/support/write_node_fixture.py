"""Write data folders that use every table: `python -m tests.support.write_node_fixture FOLDER`.

They are written and read in virtual time, so nothing in them expires. Their keys come from a public seed.
"""

import json
import sys
from functools import partial
from pathlib import Path

import anyio

import a2al
import a2al.testing
from a2al._runtime.forwarded import ForwardedCall, call_key
from a2al._runtime.mailbox import files_sql
from a2al._runtime.messages import cancelling, messages_admin, withdrawals_sql
from a2al._runtime.objects import uploads_sql
from a2al.core.addresses import parse_address
from a2al.core.messages.letters import LetterVerdict
from a2al.core.messages.mailbox_files import PutFile
from a2al.core.objects.refs import Attachment, ObjectHasher
from a2al.core.objects.sealing import SealedFile
from tests.support.agents import elsewhere

WRITING_S = 600
TOKEN = "open sesame"
NO_MAILBOX = "203.0.113.99:4121"  # an address to remember, at which nobody answers


async def write(network, home):
    async with (
        network.node(home / "ada", mailboxes=NO_MAILBOX) as node,
        elsewhere(network, home / "bob") as (second, close_second),
        elsewhere(network, home / "eve") as (third, close_third),
    ):
        ada, bob, eve = await node.agent("ada"), await second.agent("bob"), await third.agent("eve")
        wallet = a2al.MasterKey.generate(kind="ethereum")
        trader = await node.agent("trader ünï", identity=wallet.delegate())
        await publish(ada, bob, trader)
        await converse(ada, bob, eve)
        room = await share(ada, bob)
        await hold_and_release(network, bob)
        await close_third()
        await (await bob.notes.send(eve.aid, "held by a third node")).wait(until="stored")
        async with network.node():
            network.cut(node, second)
            await anyio.sleep(100)
            events = ada.events()
            await bob.notes.send(ada.aid, "not yet acknowledged")
            await anext(events)
            network.partition(node)
        await close_second()
        last = await ada.notes.send(bob.aid, "still in the outbox", file=b"an attachment")
        await expire_and_cancel(ada, bob)
        call = ForwardedCall(call_key("gone", 1))  # as a process of a shared node leaves it
        await node._services.store.run(lambda db: call.record(db, last.id))
        await node._services.store.run(
            partial(leave_large_file, ada=ada, bob=bob, at=parse_address(node.address))
        )
        await room.append("written while bob was away")
        (home / "invite.json").write_text(json.dumps(await ada.contacts.invite(name="Eve")))
    network.heal()
    await anyio.sleep_until(WRITING_S)
    return {path: path.read_bytes() for path in home.glob("*/node.db")}


async def publish(ada, bob, trader):
    await ada.rotate()
    await ada.advertise("demo.keep", name="Ada", brief="Keeps things", tags=["a"], meta={"price": 2})
    await ada.records.set_profile(name="Ada", skills=["demo.keep"])
    await ada.records.put(5, b"\0custom")
    await ada.access.allow(bob.aid)
    await ada.access.deny(trader.aid)
    await ada.access.set_token(TOKEN, enrol=True)
    await trader.access.allow(a2al.ANYONE)


async def converse(ada, bob, eve):
    await bob.contacts.add(await ada.contacts.invite(name="Bob"))
    question = await ada.chat(bob.aid).send("Ready? Say so.")
    await (await bob.inbox.receive()).reply("Ready", done=True)
    await (await ada.inbox.receive(reply_to=question.id)).done()
    await ada.chat(bob.aid).mark_read()
    await (await eve.notes.send(ada.aid, "polled")).wait()
    await messages_admin.unread_notes(ada.inbox, finish=True)
    for text in ("held", "deferred", "unread"):
        await (await eve.notes.send(ada.aid, text, type=7)).wait()
    await ada.inbox.receive(hold=True)
    await (await ada.inbox.receive()).defer(delay=86400)
    await (await bob.chat(ada.aid).send("A file", file=b"bob's bytes")).wait()
    await (await eve.rooms.create("Never joined")).invite(ada.aid)


async def share(ada, bob):
    room = await ada.rooms.create("Plans")
    await room.invite(bob.aid)
    theirs = await bob.rooms.join((invitation := await bob.inbox.receive()).room_link)
    await invitation.done()
    await room.grant_admin(bob.aid)
    task = await room.append("Who?", kind="task", to=[bob.aid], file=b"a brief")
    await room.retract((await room.append("a slip")).id)
    await room.sync()
    await room.mark_read()
    await theirs.append("I", reply_to=task.id, to=[ada.aid])
    await theirs.sync()
    return room


def leave_large_file(db, ada, bob, at):
    """Write the rows of one that waits, without the megabytes that would go with them."""
    wall = db.execute("SELECT max(logged_at) FROM messages").fetchone()[0]
    attachment = Attachment(a2al.ObjectRef("0" * 64, "large", 2**21), "1" * 64).waiting_at([at])
    file = SealedFile.of(ada.aid, attachment)
    uploads_sql.add(db, bytes(ada.aid), uploads_sql.Upload(attachment, bytes(bob.aid), "0" * 32), wall)
    uploads_sql.owe_releases(
        db, bytes(ada.aid), [(file, at)], wall, waits_for=ObjectHasher(b"bob's bytes").id
    )
    files_sql.add(db, ada.aid, PutFile(file.handle, file.sealed_size, (bob.aid,)), "", wall, is_guest=False)
    files_sql.add_release(db, bob.aid, file.handle, ada.aid, wall)


async def expire_and_cancel(ada, bob):
    """Bob is away, and no holder can be reached."""

    def work(tx):
        cancelling.mark(tx, bob.aid, "ab" * 16, LetterVerdict.CANCELLED, route=())
        withdrawals_sql.add(tx.db, tx.agent, bob.aid, [bytes(16)], tx.wall)

    await ada.notes.send(bob.aid, "for a day", ttl=86400)
    await ada._services.messaging.store.run(work)


async def hold_and_release(network, bob):
    identity = a2al.Identity.generate()
    async with network.node() as node:
        await node.agent("sleeper", identity=identity)
    delivery = await bob.notes.send(identity.aid, "collected from its holders")
    await delivery.wait(until="stored")
    async with network.node() as node:
        await (await (await node.agent("sleeper", identity=identity)).inbox.receive()).done()
        await anyio.sleep(10)


async def describe(node):
    """What a node that has just opened shows, as JSON. Name each field, so that new ones change nothing."""
    status = await node.status()
    facts = {"aid": status.aid, "records_held": status.records_held}
    for agent in await node.agents():
        facts[agent.name] = await _describe_agent(agent)
    return json.loads(json.dumps(facts, default=_plain))


async def _describe_agent(me):
    contacts, events = await me.contacts.list(), []
    with anyio.move_on_after(0.01):
        async for event in me.events(after=0):
            events.append([type(event).__name__, event.seq, event.peer])
    return {
        "identity": _pick([me.identity], "aid issued_at expires_at"),
        "rules": _pick([await me.access.rules()], "anyone allowed denied has_token enrol"),
        "listings": _pick(await me.discover("demo.keep"), "aid name brief tags meta"),
        "profile": _pick(filter(None, [await me.records.profile(me.aid)]), "name skills"),
        "record": await me.records.get(me.aid, 5),
        "contacts": _pick(contacts, "aid name state unread"),
        "chats": [
            _pick(await me.chat(one.aid).read(), "position id sender text sent_at reply_to status file")
            for one in contacts
        ],
        "inbox": _pick(await me.inbox.list(), "id sender channel body type state attempts file room_link"),
        "outbox": _pick(await me.outbox(), "id peer"),
        "events": events,
        "objects": [(ref, (await me.objects.get(ref)).read_bytes()) for ref in await me.objects.list()],
        "rooms": [
            [
                *_pick([room], "link title"),
                sorted((str(aid), role) for aid, role in (await room.members()).items()),
                [await room.cursor(), await room.unread()],
                _pick(
                    await room.read(), "id seq author kind body to reply_to file sent_at verified retracted"
                ),
            ]
            for room in await me.rooms.list()
        ],
    }


def _pick(values, names):
    return [{name: getattr(value, name) for name in names.split()} for value in values]


def _plain(value):
    match value:
        case bytes():
            return value.decode("latin-1")
        case set() | frozenset():
            return sorted(map(str, value))
        case a2al.ObjectRef():
            return [value.id, value.name, value.size]
        case a2al.AID():
            return str(value)
    raise TypeError(value)


async def main(network, home):
    files = await write(network, home)
    async with network.node(home / "ada") as node:
        (home / "facts.json").write_text(json.dumps(await describe(node), indent=1) + "\n")
    for path, data in files.items():  # as they were before that look
        path.write_bytes(data)


if __name__ == "__main__":
    a2al.testing.run(lambda network: main(network, Path(sys.argv[1])))
