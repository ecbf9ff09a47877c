"""A scenario for every public call that can wait. Each gives its call to `stage.cancel`."""

import sqlite3
from collections import defaultdict
from contextlib import asynccontextmanager, closing, suppress
from functools import partial

import anyio

import a2al
from a2al._base.concurrency import open_tasks
from a2al.core.quic.stream import BACKLOG_BYTES
from tests.support.agents import echo, mirror, read_all
from tests.support.cancelling import check_database
from tests.support.messages import contact_state, reaches
from tests.support.rooms import admit, said

SCENARIOS = defaultdict(list)  # by the class of the first call that each covers
COVERED = set()


def covers(*calls):
    def add(scenario):
        SCENARIOS[calls[0].partition(".")[0]].append(scenario)
        COVERED.update(calls)
        return scenario

    return add


def covers_call(name, call, prepare=None):
    """Add a scenario that is only a call on the stage, or on what `prepare` makes of it."""

    async def scenario(stage):
        made = [await prepare(stage)] if prepare else []
        await stage.cancel(partial(call, stage, *made))

    scenario.__name__ = name
    covers(name)(scenario)


class App:
    """`mirror`, with a lifespan that takes time. `running` counts start-ups without a shutdown."""

    def __init__(self):
        self.running = 0
        self.agent = None  # which its shutdown uses

    async def __call__(self, scope, receive, send):
        if scope["type"] != "lifespan":
            await anyio.sleep(0.01)
            with suppress(OSError):
                await mirror(scope, receive, send)
            return
        await receive()
        await anyio.sleep(0.01)
        self.running += 1
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await anyio.sleep(0.01)
        if self.agent:
            await self.agent.outbox()
        self.running -= 1
        await send({"type": "lifespan.shutdown.complete"})


# The node


@covers("Node.__aenter__", "Node.__aexit__")
async def open_and_close(stage):
    async def live():
        async with node:
            app.agent = agent = await node.agent("spare")
            await agent.serve(app)
            await agent.notes.send(stage.bob.aid, "last words")

    node, app = stage.network.node(stage.folder / "spare"), App()
    try:
        await stage.cancel(live)
    finally:
        assert app.running == 0
    with closing(sqlite3.connect(stage.folder / "spare" / "node.db", timeout=0)) as db:
        check_database(db)


@covers("Node.open", "Node.aclose")
async def open_and_close_without_a_block(stage):
    async def live():
        await node.open()
        await node.aclose()

    node = stage.network.node(stage.folder / "held")
    await stage.cancel(live)
    await node.aclose()  # in case the cancellation came between the two
    async with stage.network.node(stage.folder / "held"):
        pass


@covers("Node.agent")
async def new_agent(stage):
    agent = await stage.cancel(partial(stage.node.agent, stage.fresh()))
    assert await stage.node.agents() == [stage.me, agent]
    await stage.bob.wait_for(agent.aid)


@covers("Node.agent")
async def agent_with_newer_key(stage):
    identity = a2al.Identity.generate()
    stage.knows(await stage.node.agent("other", identity=identity))
    newer = identity.master_key.delegate(replacing=identity)
    agent = await stage.cancel(lambda: stage.node.agent("other", identity=newer))
    assert agent.identity.issued_at == newer.issued_at


@covers("Node.remove_agent")
async def remove_agent(stage):
    stage.knows(agent := await stage.node.agent("other"))
    await agent.serve(app := App())
    await agent.advertise("test.leaving")
    await stage.cancel(lambda: stage.node.remove_agent("other"), if_done=LookupError)
    await anyio.sleep(0.1)
    assert (await stage.node.agents(), app.running) == ([stage.me], 0)


@covers("Node.remove_agent")
async def remove_agent_that_is_served_meanwhile(stage):
    async def serve():
        await anyio.sleep(0.002)
        with suppress(a2al.NodeClosed):
            await agent.serve(app)

    stage.knows(agent := await stage.node.agent("other"))
    await agent.advertise("test.leaving")
    app = App()
    stage.node._services.tasks.start(serve)
    await stage.cancel(lambda: stage.node.remove_agent("other"), if_done=LookupError)
    await anyio.sleep(0.1)
    assert app.running == 0


@covers("Node.backup")
async def backup(stage):
    await stage.me.objects.put(b"to be copied")
    target = stage.folder / "backups" / stage.fresh()
    await stage.cancel(partial(stage.node.backup, target), if_done=FileExistsError)
    assert ((target / "node.db").exists(), list(target.parent.glob(".*"))) == (True, [])


covers_call("Node.agents", lambda s: s.node.agents())
covers_call("Node.status", lambda s: s.node.status())


# Keys, the directory and access


@covers("Agent.rotate")
async def rotate(stage):
    stage.knows(agent := await stage.node.agent("other"))
    before = agent.identity.issued_at
    await stage.cancel(agent.rotate)
    assert agent.identity.issued_at > before
    assert (await agent.fetch(stage.bob.aid, "/")).json()["caller"] == str(agent.aid)


@covers("Agent.advertise")
async def advertise(stage):
    await stage.cancel(partial(stage.me.advertise, "test.one", brief=(brief := stage.fresh())))
    assert [listing.brief for listing in await stage.bob.discover("test.one")] == [brief]


@covers("Agent.withdraw")
async def withdraw(stage):
    await stage.me.advertise("test.one")
    await stage.cancel(lambda: stage.me.withdraw("test.one"))
    assert await stage.bob.discover("test.one") == []


covers_call("Agent.discover", lambda s: s.me.discover("test.one"))
covers_call("Agent.resolve", lambda s: s.me.resolve(s.bob.aid))
covers_call("Agent.wait_for", lambda s: s.me.wait_for(s.bob.aid))


@covers("Records.put")
async def put_record(stage):
    await stage.cancel(partial(stage.me.records.put, 3, payload := stage.fresh().encode()))
    assert await stage.bob.records.get(stage.me.aid, 3) == payload


@covers("Records.remove")
async def remove_record(stage):
    await stage.me.records.put(3, b"here")
    await stage.cancel(lambda: stage.me.records.remove(3))
    assert await stage.bob.records.get(stage.me.aid, 3) is None


covers_call("Records.set_profile", lambda s: s.me.records.set_profile(name=s.fresh()))
covers_call("Records.profile", lambda s: s.me.records.profile(s.bob.aid))
covers_call("Records.get", lambda s: s.me.records.get(s.bob.aid, 3))


async def allowed(stage):
    await stage.me.access.allow(peer := a2al.Identity.generate().aid)
    return peer


covers_call("Access.allow", lambda s: s.me.access.allow(a2al.Identity.generate().aid))
covers_call("Access.deny", lambda s, peer: s.me.access.deny(peer), allowed)
covers_call("Access.forget", lambda s, peer: s.me.access.forget(peer), allowed)
covers_call(
    "Access.set_token", lambda s, _: s.me.access.set_token("open"), lambda s: s.me.access.set_token(None)
)
covers_call("Access.rules", lambda s: s.me.access.rules())


# Calling and serving


class Pieces:
    """A body that, unlike a generator, needs no closing."""

    def __aiter__(self):
        self._left = [b"one ", b"two"]
        return self

    async def __anext__(self):
        await anyio.sleep(0.01)
        if not self._left:
            raise StopAsyncIteration
        return self._left.pop(0)


@covers("Agent.fetch")
async def fetch(stage):
    assert (await stage.cancel(lambda: stage.me.fetch(stage.bob.aid, "/a"))).json()["path"] == "/a"


@covers("Agent.fetch")
async def upload(stage):
    response = await stage.cancel(lambda: stage.me.fetch(stage.bob.aid, "/", content=Pieces()))
    assert response.json()["body"] == "one two"


@covers("Agent.http_client")
async def http_client(stage):
    async with stage.me.http_client(base_url=f"a2al://{stage.bob.aid}") as client:
        assert (await stage.cancel(lambda: client.post("/", content=b"hi"))).json()["body"] == "hi"


@covers("Agent.connect")
async def connect(stage):
    async with await stage.cancel(lambda: stage.me.connect(stage.bob.aid)) as stream:
        assert stream.peer == stage.bob.aid


@covers("Agent.tunnel")
async def tunnel(stage):
    async def use():
        async with stage.me.tunnel(stage.bob.aid):
            await anyio.sleep(0.01)

    await stage.cancel(use)


@covers("Agent.serve")
async def serve(stage):
    await stage.me.access.allow(stage.bob.aid)
    await stage.cancel(partial(stage.me.serve, app := App()), if_done=a2al.AlreadyServing)
    assert (await stage.bob.fetch(stage.me.aid, "/")).status_code == 200
    assert app.running == 1


@covers("Agent.stop_serving")
async def stop_serving(stage):
    await stage.me.access.allow(stage.bob.aid)
    await stage.me.serve(app := App())
    async with await stage.bob.connect(stage.me.aid):
        await stage.cancel(stage.me.stop_serving)
        await anyio.sleep(0.1)
        assert (app.running, stage.me._services.server._admitted) == (0, {})


covers_call("Agent.serve_streams", lambda s: s.me.serve_streams(echo))
covers_call("Agent.serve_tcp", lambda s: s.me.serve_tcp("127.0.0.1", 8000))  # which nobody calls


@asynccontextmanager
async def echoed(stage):
    await stage.carol.access.allow(stage.me.aid)
    with suppress(a2al.AlreadyServing):
        await stage.carol.serve_streams(echo)
    async with await stage.me.connect(stage.carol.aid) as stream:
        yield stream


@covers("PeerStream.receive", "PeerStream.__anext__")
async def receive_bytes(stage):
    async def read():
        if not got:
            got.append(await stream.receive(2))
        async for data in stream:
            got.append(data)

    async with echoed(stage) as stream:
        got = []
        await stream.send(b"every byte")
        await stream.send_eof()
        await stage.cancel(read)
        assert b"".join(got) == b"every byte"


@covers("PeerStream.send")
async def send_bytes(stage):
    async with echoed(stage) as stream:
        await stage.cancel(partial(stream.send, data := bytes(BACKLOG_BYTES + 20_000)))
        await stream.send_eof()
        assert len(await read_all(stream)) in (len(data), 2 * len(data))


@covers("PeerStream.send_eof")
async def send_eof(stage):
    async with echoed(stage) as stream:
        await stage.cancel(stream.send_eof)
        assert await read_all(stream) == b""


@covers("PeerStream.aclose")
async def close_stream(stage):
    async with echoed(stage) as stream:
        await stage.cancel(stream.aclose)


@covers("PeerStream.__aenter__", "PeerStream.__aexit__")
async def stream_block(stage):
    async def use():
        async with echoed(stage) as stream:
            await stream.send(b"hi")

    await stage.cancel(use)


# Messages


async def sent(stage):
    return await stage.me.notes.send(stage.bob.aid, "hello")


async def taken(stage):
    await stage.bob.notes.send(stage.me.aid, "hello")
    return await stage.me.inbox.receive()


async def chatted(stage):
    await (await stage.bob.chat(stage.me.aid).send("hello")).wait()
    return stage.me.chat(stage.bob.aid)


@covers("Notes.send")
async def send_note(stage):
    await (await stage.cancel(partial(sent, stage))).wait()


@covers("Notes.send")
async def send_file(stage):
    (path := stage.folder / "file").write_text(text := stage.fresh())
    await stage.cancel(lambda: stage.me.notes.send(stage.bob.aid, file=path))
    message = await stage.bob.inbox.receive()
    assert (await stage.bob.objects.get(message.file)).read_text() == text


covers_call("Agent.delivery", lambda s, delivery: s.me.delivery(delivery.id), sent)
covers_call("Agent.outbox", lambda s, _: s.me.outbox(), sent)
covers_call("Delivery.status", lambda s, delivery: delivery.status(), sent)
covers_call("Delivery.wait", lambda s, delivery: delivery.wait(), sent)
covers_call("Delivery.cancel", lambda s, delivery: delivery.cancel(), sent)
covers_call("Delivery.wait_file", lambda s, delivery: delivery.wait_file(), sent)
covers_call("Chat.send", lambda s: s.me.chat(s.bob.aid).send("hello"))
covers_call("Chat.read", lambda s: s.me.chat(s.bob.aid).read())
covers_call("Chat.cursor", lambda s: s.me.chat(s.bob.aid).cursor())
covers_call("Chat.unread", lambda s: s.me.chat(s.bob.aid).unread())
covers_call("Chat.mark_read", lambda s, chat: chat.mark_read(), chatted)
covers_call("Inbox.list", lambda s: s.me.inbox.list())


async def take_first(stage, take, first):
    try:
        message = await stage.cancel(take)
    except Exception:
        await anyio.sleep(0.1)
        assert {(one.state, one.attempts) for one in await stage.me.inbox.list()} == {("unread", 0)}
        raise
    assert (message.id, message.attempts) == (first.id, 1)


@covers("Inbox.receive")
async def receive_what_waits(stage):
    assert await stage.me.inbox.list() == []
    first = await stage.bob.notes.send(stage.me.aid, "first")
    await (await stage.bob.notes.send(stage.me.aid, "second")).wait()
    await take_first(stage, lambda: stage.me.inbox.receive(hold=True, timeout=0), first)


@covers("Inbox.receive")
async def receive_an_answer(stage):
    await (question := await sent(stage)).wait()
    answer = await stage.bob.notes.send(stage.me.aid, "yes", reply_to=question.id)
    await take_first(stage, lambda: stage.me.inbox.receive(reply_to=question.id, timeout=30), answer)


@covers("Notes.ask")
async def ask(stage):
    async def answer():
        async for question in stage.bob.inbox:
            await question.reply(question.text, done=True)

    async with open_tasks() as tasks:
        tasks.start(answer)
        text = stage.fresh()
        assert (await stage.cancel(lambda: stage.me.notes.ask(stage.bob.aid, text))).text == text


@covers("Inbox.__anext__")
async def next_message(stage):
    await take_first(stage, partial(anext, stage.me.inbox), await stage.bob.notes.send(stage.me.aid, "hi"))


@covers("Inbox.consume")
async def consume(stage):
    async def handle(message):
        await anyio.sleep(0.01)
        finished.set()

    async def consume_one():
        async with open_tasks() as tasks:
            tasks.start(partial(stage.me.inbox.consume, handle, concurrency=2, max_attempts=1))
            await finished.wait()
            await anyio.sleep(0.01)

    finished = anyio.Event()
    await stage.bob.notes.send(stage.me.aid, "job")
    await stage.cancel(consume_one)
    assert await stage.me.inbox.list() == []


@covers("Message.done")
async def done(stage):
    await stage.cancel((await taken(stage)).done)
    assert await stage.me.inbox.list() == []


@covers("Message.defer")
async def defer(stage):
    await stage.cancel((await taken(stage)).defer)
    assert (await stage.me.inbox.receive()).attempts == 2


@covers("Message.reply")
async def reply(stage):
    message = await taken(stage)
    await stage.cancel(lambda: message.reply("yes", done=True))
    assert ((await stage.bob.inbox.receive()).reply_to, await stage.me.inbox.list()) == (message.id, [])


@covers("Agent.events")
async def next_event(stage):
    events, twin = stage.me.events(), stage.me.events()
    await stage.bob.notes.send(stage.me.aid, "hello")
    assert await stage.cancel(partial(anext, events)) == await anext(twin)


async def stranger(stage):
    await anyio.sleep(0.1)
    await stage.me.contacts.unblock(stage.carol.aid)
    await stage.me.contacts.remove(stage.carol.aid)
    await stage.carol.contacts.remove(stage.me.aid)
    await anyio.sleep(1)
    return stage.carol.aid


async def asking(stage):
    await stranger(stage)
    await stage.carol.contacts.request(stage.me.aid)
    await reaches(stage.me, stage.carol.aid, "in_pending")
    return stage.carol.aid


async def friend(stage):
    await stranger(stage)
    return (await stage.me.contacts.add(await stage.carol.contacts.invite())).aid


async def blocked(stage):
    await stage.me.contacts.block(stage.carol.aid)
    return stage.carol.aid


def contact_move(name, prepare, ours, theirs=None):
    async def scenario(stage):
        peer = await prepare(stage)
        await stage.cancel(lambda: getattr(stage.me.contacts, name)(peer))
        assert await contact_state(stage.me, peer) == ours
        if theirs:
            await reaches(stage.carol, stage.me.aid, theirs)

    scenario.__name__ = name
    covers(f"Contacts.{name}")(scenario)


contact_move("request", stranger, "out_pending", "in_pending")
contact_move("accept", asking, "mutual", "mutual")
contact_move("refuse", asking, "none", "none")
contact_move("remove", friend, "none", "none")
contact_move("block", stranger, "blocked")
contact_move("unblock", blocked, "none")


@covers("Contacts.add")
async def add_contact(stage):
    await stranger(stage)
    invite = await stage.carol.contacts.invite()
    await stage.cancel(lambda: stage.me.contacts.add(invite), if_done=a2al.InvalidInvite)
    assert await contact_state(stage.me, stage.carol.aid) == "mutual"


covers_call("Contacts.rename", lambda s: s.me.contacts.rename(s.bob.aid, s.fresh()))
covers_call("Contacts.invite", lambda s: s.me.contacts.invite())
covers_call("Contacts.list", lambda s: s.me.contacts.list())


# Rooms


async def own_room(stage):
    return await stage.me.rooms.create("Ours")


async def shared_room(stage):
    await admit(room := await own_room(stage), stage.bob)
    return room


async def their_room(stage):
    await (room := await stage.bob.rooms.create("Theirs")).append("welcome")
    await room.invite(stage.me.aid)
    return room


@covers("Rooms.create")
async def create_room(stage):
    await (await stage.cancel(partial(own_room, stage))).append("first")


@covers("Rooms.join")
async def join_room(stage):
    room = await stage.cancel(partial(stage.me.rooms.join, (await their_room(stage)).link))
    assert await said(room) == ["welcome"]


@covers("Room.leave")
async def leave_room(stage):
    room = await stage.me.rooms.join((theirs := await their_room(stage)).link)
    await stage.cancel(room.leave, if_done=a2al.NotAMember)
    await anyio.sleep(3)
    assert (await stage.me.rooms.list(), list(await theirs.members())) == ([], [stage.bob.aid])


@covers("Room.append")
async def append(stage):
    room = await own_room(stage)
    entry = await stage.cancel(partial(room.append, "hello", file=stage.fresh().encode()))
    assert (await room.read())[-1] == entry


@covers("Room.follow")
async def follow(stage):
    room = await stage.me.rooms.join((theirs := await their_room(stage)).link)
    entries = room.follow(after=(await room.status()).last_seq, kind="msg")
    await theirs.append("news")
    assert (await stage.cancel(partial(anext, entries))).text == "news"


@covers("Room.retract")
async def retract(stage):
    entry = await (room := await own_room(stage)).append("oops")
    await stage.cancel(lambda: room.retract(entry.id))
    assert [one.retracted for one in await room.read(kind="msg")] == [True]


@covers("Room.invite")
async def invite(stage):
    room = await own_room(stage)
    await stage.cancel(lambda: room.invite(stage.bob.aid))
    await stage.bob.rooms.join((await stage.bob.inbox.receive()).room_link)


def role_change(name, outcome, *, from_admin=False):
    async def scenario(stage):
        await (room := await own_room(stage)).invite(stage.bob.aid)
        if from_admin:
            await room.grant_admin(stage.bob.aid)
        await stage.cancel(lambda: getattr(room, name)(stage.bob.aid), if_done=a2al.NotAMember)
        assert (await room.members()).get(stage.bob.aid) == outcome

    scenario.__name__ = name
    covers(f"Room.{name}")(scenario)


role_change("remove", None)
role_change("grant_admin", a2al.Role.ADMIN)
role_change("revoke_admin", a2al.Role.MEMBER, from_admin=True)
covers_call("Rooms.get", lambda s, room: s.me.rooms.get(room.id), own_room)
covers_call("Rooms.list", lambda s: s.me.rooms.list())
covers_call("Room.sync", lambda s, room: room.sync(), shared_room)
for name in ("read", "mark_read", "cursor", "unread", "members", "status"):
    covers_call(f"Room.{name}", lambda s, room, name=name: getattr(room, name)(), own_room)


# Objects


async def offered(stage):
    await stage.bob.notes.send(stage.me.aid, file=stage.fresh().encode())
    return (await stage.me.inbox.receive()).file


@covers("Objects.put")
async def put_bytes(stage):
    ref = await stage.cancel(partial(stage.me.objects.put, data := stage.fresh().encode()))
    assert (await stage.me.objects.get(ref)).read_bytes() == data


@covers("Objects.put")
async def put_file(stage):
    (path := stage.folder / "file").write_text(stage.fresh())
    assert await stage.me.objects.get(await stage.cancel(lambda: stage.me.objects.put(path))) == path


@covers("Objects.get")
async def get_object(stage):
    path = await stage.cancel(partial(stage.me.objects.get, await offered(stage)))
    assert list(path.parent.iterdir()) == [path]


@covers("Objects.get")
async def copy_into_folder(stage):
    ref = await stage.me.objects.put(stage.fresh().encode(), name="a.txt")
    await stage.cancel(lambda: stage.me.objects.get(ref, f"{stage.downloads}/"))
    assert [path.name for path in stage.downloads.iterdir()] == ["a.txt"]


@covers("Objects.remove")
async def remove_object(stage):
    await stage.cancel(partial(stage.me.objects.remove, await stage.me.objects.put(b"brief")))
    assert await stage.me.objects.list() == []


covers_call("Objects.list", lambda s: s.me.objects.list())
