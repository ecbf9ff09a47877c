"""Every public async call lets other tasks run, so that a loop which polls one cannot freeze the node.

Each is made where it has least to wait for: on a lone node with no data folder, and several times over.
"""

import importlib
import inspect
import socket
import types
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import anyio
import httpx
import httpx2
import pytest

import a2al
import a2al.coalition
import a2al.httpx
import a2al.mcp
import a2al.tasks
from a2al.transports import StreamTransport, Transport
from tests.api.test_cancellation import can_wait
from tests.api.test_public_api import PUBLIC
from tests.support import coalition_fixtures, tasks_fixtures
from tests.support.agents import echo, mirror, open_agent
from tests.support.messages import befriend

NOBODY = a2al.Identity.generate().aid
ENDS = (StopAsyncIteration, anyio.EndOfStream)
OUTCOMES = (a2al.A2ALError, LookupError, TimeoutError, httpx2.ConnectError, *ENDS)

NOT_CALLED_BY_USERS = {
    "Facilitator.verify",
    "Facilitator.settle",
    *(f"{kind}Transport.{name}" for kind in ("", "UDP", "Stream") for name in vars(Transport)),
}
RUNS_WHOLE_NODES = {"check_transport"}


def public_calls():
    """An `async with` counts as one call, under the name of its `__aenter__`."""
    modules = [importlib.import_module(name) for name in PUBLIC]
    for name, thing in ((name, getattr(module, name)) for module in modules for name in module.__all__):
        if inspect.isfunction(thing) and can_wait(thing):
            yield name
        for member, function in (
            inspect.getmembers(thing, inspect.isroutine) if inspect.isclass(thing) else ()
        ):
            is_public = member[0] != "_" or member in ("__aenter__", "__anext__", "__call__")
            if is_public and can_wait(function):
                yield f"{name}.{member}"


@types.coroutine
def counting(call, suspensions):
    """Await the call, and add to the list each time that it lets the event loop run."""
    steps = call().__await__()
    resume, value = steps.send, None
    while True:
        try:
            awaited = resume(value)
        except StopIteration:
            return
        suspensions.append(awaited)
        try:
            resume, value = steps.send, (yield awaited)
        except BaseException as error:  # noqa: BLE001, because it is thrown into the call
            resume, value = steps.throw, error


async def those_that_never_yield(calls):
    found = set()
    for name, call in calls:
        for _ in range(3):
            with suppress(*OUTCOMES):
                await counting(call, suspensions := [])
            if not suspensions:
                found.add(name)
    return found


async def entered(block):
    async with block:
        pass


async def opened_and_closed(node):
    await node.open()
    await node.aclose()


async def consumed_briefly(inbox):
    with anyio.move_on_after(0.01):
        await inbox.consume(lambda message: anyio.sleep(1))


async def asgi_get(app, path):
    async with tasks_fixtures.stranger(app) as client:
        await client.get(path)


async def find_nothing(host):
    return []


def node_calls(s):
    yield "Node.__aenter__", lambda: entered(s.network.node())
    yield "Node.open", lambda: opened_and_closed(s.network.node())
    yield "Node.aclose", lambda: s.network.node().aclose()
    yield "Node.agent", lambda: s.node.agent("me")
    yield "Node.agents", lambda: s.node.agents()
    yield "Node.remove_agent", lambda: s.node.remove_agent("spare")
    yield "Node.backup", lambda: s.node.backup("never made")
    yield "Node.status", lambda: s.node.status()
    yield "open_server", lambda: entered(a2al.mcp.open_server(s.node))
    yield "StreamTransport.carry", lambda: s.carry()


def directory_calls(s):
    yield "Agent.rotate", lambda: s.me.rotate(s.me.identity)
    yield "Agent.advertise", lambda: s.me.advertise("test.one")
    yield "Agent.withdraw", lambda: s.me.withdraw("test.one")
    yield "Agent.discover", lambda: s.me.discover("test.one")
    yield "Agent.resolve", lambda: s.me.resolve(s.bob.aid)
    yield "Agent.resolve", lambda: s.me.resolve(NOBODY)
    yield "Records.put", lambda: s.me.records.put(3, b"x")
    yield "Records.get", lambda: s.me.records.get(s.me.aid, 3)
    yield "Records.remove", lambda: s.me.records.remove(3)
    yield "Records.set_profile", lambda: s.me.records.set_profile(name="Me")
    yield "Records.profile", lambda: s.me.records.profile(s.me.aid)
    for name in ("allow", "deny", "forget"):
        yield f"Access.{name}", lambda name=name: getattr(s.me.access, name)(NOBODY)
    yield "Access.set_token", lambda: s.me.access.set_token(None)
    yield "Access.rules", lambda: s.me.access.rules()


def calling_calls(s):
    def request(peer):
        return httpx.Request("GET", f"a2al://{peer}/")

    yield "Agent.serve", lambda: s.me.serve(mirror, lifespan=False)
    yield "Agent.stop_serving", lambda: s.me.stop_serving()
    yield "Agent.serve_streams", lambda: s.me.serve_streams(echo)
    yield "Agent.serve_tcp", lambda: s.me.serve_tcp(*s.listener.getsockname())
    for peer in (lambda: s.bob.aid, lambda: NOBODY):
        yield "Agent.wait_for", lambda peer=peer: s.me.wait_for(peer(), timeout=1)
        yield "Agent.fetch", lambda peer=peer: s.me.fetch(peer(), "/")
        yield "Agent.connect", lambda peer=peer: s.me.connect(peer())
        yield "Agent.tunnel", lambda peer=peer: entered(s.me.tunnel(peer()))
    yield "Agent.http_client", lambda: s.me.http_client().get(f"a2al://{s.bob.aid}/")
    yield "AgentTransport.handle_async_request", lambda: s.classic.handle_async_request(request(s.bob.aid))
    yield "AgentTransport.aclose", lambda: s.classic.aclose()
    yield "AgentTransport.__aenter__", lambda: entered(s.classic)
    yield "PeerStream.send", lambda: s.stream.send(b"x")
    yield "PeerStream.send_eof", lambda: s.stream.send_eof()
    yield "PeerStream.receive", lambda: s.stream.receive(1)
    yield "PeerStream.__anext__", lambda: anext(s.stream)
    yield "PeerStream.aclose", lambda: s.stream.aclose()
    yield "PeerStream.__aenter__", lambda: entered(s.stream)


def message_calls(s):
    yield "Notes.send", lambda: s.me.notes.send(s.bob.aid)
    yield "Notes.ask", lambda: s.me.notes.ask(s.bob.aid, timeout=0)
    yield "Agent.delivery", lambda: s.me.delivery(s.delivery.id)
    yield "Agent.outbox", lambda: s.me.outbox()
    yield "Agent.events", lambda: anext(s.events)
    yield "Inbox.__anext__", lambda: anext(s.bob.inbox)
    yield "Inbox.receive", lambda: s.me.inbox.receive(timeout=0)
    yield "Inbox.consume", lambda: consumed_briefly(s.me.inbox)
    yield "Inbox.list", lambda: s.me.inbox.list()
    for name in ("status", "wait", "wait_file", "cancel"):
        yield f"Delivery.{name}", lambda name=name: getattr(s.delivery, name)()
    for name in ("defer", "done", "reply"):
        yield f"Message.{name}", lambda name=name: getattr(s.message, name)()
    yield "Chat.send", lambda: s.me.chat(s.bob.aid).send("hello")
    for name in ("read", "cursor", "unread", "mark_read"):
        yield f"Chat.{name}", lambda name=name: getattr(s.me.chat(s.bob.aid), name)()
    for name in ("accept", "refuse", "remove", "block", "unblock"):
        yield f"Contacts.{name}", lambda name=name: getattr(s.me.contacts, name)(NOBODY)
    yield "Contacts.request", lambda: s.me.contacts.request(s.bob.aid)
    yield "Contacts.rename", lambda: s.me.contacts.rename(s.bob.aid, "Bob")
    yield "Contacts.invite", lambda: s.me.contacts.invite()
    yield "Contacts.add", lambda: s.me.contacts.add(s.invite)
    yield "Contacts.list", lambda: s.me.contacts.list()


def room_calls(s):
    yield "Rooms.create", lambda: s.me.rooms.create()
    yield "Rooms.get", lambda: s.me.rooms.get(s.room.id)
    yield "Rooms.get", lambda: s.me.rooms.get("0" * 64)
    yield "Rooms.join", lambda: s.me.rooms.join(s.room.link)
    yield "Rooms.list", lambda: s.me.rooms.list()
    for name in ("append", "read", "mark_read", "cursor", "unread", "members", "status", "sync"):
        yield f"Room.{name}", lambda name=name: getattr(s.room, name)()
    yield "Room.follow", lambda: anext(s.entries)
    yield "Room.retract", lambda: s.room.retract(s.entry.id)
    yield "Room.retract", lambda: s.room.retract("0" * 64)
    for name in ("invite", "grant_admin", "revoke_admin", "remove"):
        yield f"Room.{name}", lambda name=name: getattr(s.room, name)(s.bob.aid)
    yield "Room.leave", lambda: s.room.leave()
    yield "Objects.put", lambda: s.me.objects.put(b"x")
    yield "Objects.get", lambda: s.me.objects.get(s.ref)
    yield "Objects.list", lambda: s.me.objects.list()
    yield "Objects.remove", lambda: s.me.objects.remove(s.ref)


@asynccontextmanager
async def lone_node(network):
    async def carry():
        async with (transport := StreamTransport()).open(("", 0)):
            pass
        await transport.carry(await s.me.connect(s.echoer.aid))

    async with network.node() as node:
        s = SimpleNamespace(network=network, node=node, carry=carry)
        s.me, s.bob, s.echoer = (
            await node.agent("me"),
            await open_agent(node),
            await open_agent(node, "e", None),
        )
        await node.agent("spare")
        await s.echoer.serve_streams(echo)
        await befriend(s.me, s.bob)
        s.classic, s.stream = a2al.httpx.AgentTransport(s.me), await s.me.connect(s.echoer.aid)
        s.delivery, s.message = await s.me.notes.send(s.bob.aid), await s.bob.inbox.receive()
        s.events, s.invite = s.me.events(0), await s.echoer.contacts.invite()
        s.room, s.ref = await s.me.rooms.create(), await s.me.objects.put(b"x")
        s.entry, s.entries = await s.room.append(), s.room.follow(after=0)
        with socket.create_server(("127.0.0.1", 0)) as s.listener:
            yield s


def task_calls(s):
    yield "Seller.open", lambda: entered(tasks_fixtures.stall().open(s.alice, None))
    yield "Buyer.__aenter__", lambda: entered(s.buyer)
    yield "Buyer.quote", lambda: s.buyer.quote("text.shout", {"text": "a"})
    yield "Buyer.order", lambda: s.buyer.order(s.quote)
    yield "Buyer.collect", lambda: s.buyer.collect(s.ticket)
    yield "Buyer.buy", lambda: s.buyer.buy("text.shout", {"text": "a"})
    yield "Job.report", lambda: s.job.report(0)
    yield "Job.notify", lambda: s.job.notify("a word")
    yield "Shop.__call__", lambda: asgi_get(s.shop, "/nothing")
    yield "Shop.issue_key", lambda: s.shop.issue_key(f"key {next(s.numbers)}")
    yield "Shop.revoke_key", lambda: s.shop.revoke_key("key 0")
    yield "Shop.ledger", lambda: anext(s.ledger)
    for name in ("stats", "kill", "resume"):
        yield f"Shop.{name}", lambda name=name: getattr(s.shop, name)()
    yield "guarded_client", lambda: a2al.tasks.guarded_client(resolver=find_nothing).get("http://a.invalid/")


@asynccontextmanager
async def open_shop(network):
    seller, jobs, begun = tasks_fixtures.stall(), [], anyio.Event()

    @seller.service("job.keep")
    async def keep(job: a2al.tasks.Job) -> str:
        """Runs on, so that its job can be used."""
        jobs.append(job)
        begun.set()
        await anyio.sleep_forever()

    async with (
        network.node() as node,
        tasks_fixtures.trading(seller, await node.agent("alice"), await node.agent("bob")) as s,
    ):
        s.quote = await s.buyer.quote("text.shout", {"text": "a"})
        s.ticket = await s.buyer.order(s.quote)
        await s.buyer.order(await s.buyer.quote("job.keep", {}))
        await begun.wait()
        s.job, s.ledger, s.numbers = jobs[0], s.shop.ledger(), iter(range(9))
        yield s
        await s.ledger.aclose()


def coalition_calls(s):
    def join():
        return a2al.coalition.join(
            s.spare, s.host.agent.aid, s.host.code, None, owner=coalition_fixtures.Owner().ask
        )

    yield "open_host", lambda: entered(a2al.coalition.open_host(s.spare, coalition_fixtures.CHARTER, None))
    yield "join", lambda: entered(join())
    yield "read_mirror", lambda: a2al.coalition.read_mirror(s.host.agent, s.host.mirror)
    yield "Host.__call__", lambda: asgi_get(s.host, "/nothing")
    yield "Host.invite", lambda: s.host.invite()
    yield "Host.change_code", lambda: s.host.change_code()
    yield "Host.propose", lambda: s.host.propose()
    yield "Host.follow", lambda: anext(s.host.follow())
    yield "Host.wait_for", lambda: s.host.wait_for(lambda state: True)
    yield "Member.follow", lambda: anext(s.member.follow())
    yield "Member.wait_for", lambda: s.member.wait_for(lambda state: True)
    yield "Member.commit", lambda: s.member.commit(s.task)
    yield "Member.decide", lambda: s.member.decide(s.ask)
    yield "Member.publish", lambda: s.member.publish(s.task, "list", coalition_fixtures.LIST)
    yield "Member.done", lambda: s.member.done(s.task)
    yield "Member.audit", lambda: s.member.audit()
    yield "Member.offer", lambda: s.member.offer(s.task)
    yield "Member.say", lambda: s.member.say("hello")
    yield "Member.send", lambda: s.member.send("say", {"to": "room", "text": "hello", "intent": "answer"})
    yield "Member.ripple", lambda: s.member.ripple("late", [s.task])
    yield "Member.withdraw", lambda: s.member.withdraw(s.task)
    yield "Host.need", lambda: s.host.need("Cook")
    yield "Host.tension", lambda: s.host.tension([s.task], {"a": "One", "b": "Two"})
    yield "Host.revise", lambda: s.host.revise(coalition_fixtures.CHARTER)
    yield "Member.leave", lambda: s.member.leave()
    yield "Host.remove", lambda: s.host.remove(s.member.participant)
    yield "Host.dissolve", lambda: s.host.dissolve()


@asynccontextmanager
async def open_coalition(network):
    async with coalition_fixtures.circle(network, 1) as (host, member):
        task = await coalition_fixtures.assign(host, member, member)
        ask = a2al.coalition.Ask(kind="charter", id="settled", revision=1, summary="")
        yield SimpleNamespace(
            host=host, member=member, task=task, ask=ask, spare=await host.node.agent("spare")
        )


PARTS = {
    **dict.fromkeys([node_calls, directory_calls, calling_calls, message_calls, room_calls], lone_node),
    task_calls: open_shop,
    coalition_calls: open_coalition,
}


def test_every_public_async_call_is_checked():
    checked = {name for calls in PARTS for name, _ in calls(None)}
    assert set(public_calls()) - NOT_CALLED_BY_USERS - RUNS_WHOLE_NODES == checked


@pytest.mark.parametrize("calls", PARTS)
async def test_a_public_call_lets_other_tasks_run(network, calls):
    async with PARTS[calls](network) as stage:
        assert " ".join(sorted(await those_that_never_yield(calls(stage)))) == ""
