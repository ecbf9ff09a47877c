"""`a2al.blocking`, against real nodes on loopback."""

import _thread
import gc
import inspect
import io
import os
import pydoc
import queue
import signal
import socket
import subprocess
import sys
import threading
import typing
from concurrent.futures import ThreadPoolExecutor
from wsgiref.validate import validator

import anyio
import httpx2
import pytest

import a2al
from a2al import blocking
from a2al.blocking import _portal, _serving, _wrapper
from tests.support.agents import mirror

if typing.TYPE_CHECKING:
    from wsgiref.types import StartResponse, WSGIEnvironment

TIMEOUT_S = 30
WRAPPED = [name for name in a2al.__all__ if getattr(blocking, name) is not getattr(a2al, name)]
RENAMED = {
    "aclose": "close",
    "__aenter__": "__enter__",
    "__aexit__": "__exit__",
    "__aiter__": "__iter__",
    "__anext__": "__next__",
}
ONLY_ASYNC = {"PeerStream": {"extra", "extra_attributes"}}  # anyio's, and always empty
OWN_DOCSTRINGS = {("Node", "open"), ("Node", "aclose")}
PLAIN_PARAMETERS = {
    ("fetch", "content"),
    ("serve", "app"),
    ("serve_streams", "handler"),
    ("consume", "handler"),
}


def local_node(data_dir=None, **options):
    return blocking.Node(data_dir, listen="127.0.0.1:0", **options)


def echo(stream):
    for data in stream:
        stream.send(data)


def befriend(one, other):
    other.contacts.add(one.contacts.invite())


@pytest.fixture
def node():
    with local_node() as node:
        yield node


@pytest.fixture
def alice(node):
    return node.agent("alice")


@pytest.fixture
def bob(node):
    agent = node.agent("bob")
    agent.access.allow(blocking.ANYONE)
    return agent


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


# Drift


def members(kind):
    protocols = {*RENAMED, *RENAMED.values()}
    return {name for name in dir(kind) if name[0] != "_" or name in protocols}


def spelled(annotation):
    """An annotation's text, the same for a class and its twin."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    names = [word.rpartition(".")[2] for word in text.replace("[", " [ ").replace(",", " ").split()]
    return "".join(names).replace("AbstractAsync", "Abstract").replace("Async", "").replace("None]", "]")


def reworded(doc):
    for old, new in _wrapper.WORDING.items():
        doc = doc and doc.replace(old, new)
    return doc


def test_every_class_with_async_methods_has_a_wrapper_and_the_rest_are_shared():
    def is_async(kind):
        return inspect.isclass(kind) and inspect.getmembers(kind, inspect.iscoroutinefunction)

    assert blocking.__all__ == a2al.__all__
    assert [name for name in a2al.__all__ if is_async(getattr(a2al, name))] == WRAPPED


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapper_has_the_same_members(name, alice):
    original, wrapper = getattr(a2al, name), getattr(blocking, name)
    expected = members(original) - ONLY_ASYNC.get(name, set())
    if name == "Chat":
        expected |= {field for field in vars(alice.chat(alice.aid)._inner) if field[0] != "_"}
    assert members(wrapper) == {RENAMED.get(one, one) for one in expected}
    assert wrapper.__doc__ == reworded(original.__doc__)


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrappers_members_have_the_same_signatures_types_and_docstrings(name):
    original, wrapper = getattr(a2al, name), getattr(blocking, name)
    for member in members(original) - ONLY_ASYNC.get(name, set()):
        if member.startswith("__"):
            continue
        theirs, ours = getattr(original, member), getattr(wrapper, RENAMED.get(member, member))
        if (name, member) not in OWN_DOCSTRINGS:
            assert ours.__doc__ == reworded(theirs.__doc__), member
        if not callable(theirs):
            is_field = not isinstance(theirs, property)
            kind = original.__annotations__[member] if is_field else theirs.fget.__annotations__["return"]
            declared = wrapper.__annotations__.get(member) or ours.fget.__annotations__["return"]
            assert spelled(declared) == spelled(kind), member
            assert_not_async(declared)
            continue
        assert not inspect.iscoroutinefunction(ours)
        wanted, found = inspect.signature(theirs), inspect.signature(ours)
        assert spelled(found.return_annotation) == spelled(wanted.return_annotation), member
        assert_not_async(found.return_annotation)
        for old, new in zip(wanted.parameters.values(), found.parameters.values(), strict=True):
            is_plain = (member, old.name) in PLAIN_PARAMETERS
            assert new == (old.replace(annotation=new.annotation) if is_plain else old), member
            assert_not_async(new.annotation if old.name != "app" else None)


def assert_not_async(annotation):
    assert annotation not in [getattr(a2al, name) for name in WRAPPED]
    assert "Async" not in str(annotation) and "Awaitable" not in str(annotation)
    for argument in typing.get_args(annotation):
        assert_not_async(argument)


def test_help_shows_the_blocking_signatures():
    assert inspect.signature(blocking.Node) == inspect.signature(a2al.Node)
    page = pydoc.plain(pydoc.render_doc(blocking.Inbox))
    assert "hold: bool = False" in page and "Take the oldest unread message" in page and "async" not in page


# Calls


def test_notes_chat_and_events_between_two_nodes(node, bob, tmp_path):
    with local_node(tmp_path, bootstrap=node.address) as near:
        alice, events = near.agent("alice"), bob.events()
        assert near.agents() == [alice] and {alice, near.agent("alice")} == {alice}
        delivery = alice.notes.send(bob.aid, "hi")
        message = next(iter(bob.inbox))
        assert (message.id, message.sender, message.text) == (delivery.id, alice.aid, "hi")
        assert isinstance(next(events), a2al.NoteReceived)
        assert message.reply("ho", done=True).wait(timeout=TIMEOUT_S) == "delivered"
        assert alice.inbox.receive(reply_to=delivery.id, timeout=TIMEOUT_S).text == "ho"
        assert alice.delivery(delivery.id) == delivery and bob.inbox.list() == []
        befriend(alice, bob)
        alice.chat(bob.aid).send("chat").wait(timeout=TIMEOUT_S)
        assert [line.text for line in bob.chat(alice.aid).read()] == ["chat"]
        with pytest.raises(AttributeError):
            message.text = "changed"


def test_errors_come_out_as_themselves(node, alice, tmp_path):
    with pytest.raises(TimeoutError):
        alice.inbox.receive(timeout=0)
    with pytest.raises(a2al.InvalidAID):
        alice.notes.send("nobody")
    with pytest.raises(a2al.NotServing), alice.tunnel(alice.aid):
        pass
    for mistake in (
        lambda: alice.notes.send(),
        lambda: alice.fetch(alice.aid, "/", content=5),
        lambda: alice.serve(None),
        lambda: alice.serve_streams(mirror),
        lambda: alice.objects.get("0" * 64, progress=mirror),
    ):
        with pytest.raises(TypeError):
            mistake()
    with pytest.raises(RuntimeError, match="open already"):
        node.open()
    with pytest.raises(ZeroDivisionError), local_node(tmp_path):
        before = threading.enumerate()
        with pytest.raises(a2al.DataDirInUse):
            local_node(tmp_path).open()
        assert threading.enumerate() == before
        raise ZeroDivisionError


def test_a_room_is_followed(alice, bob):
    room = alice.rooms.create("plans")
    room.invite(bob.aid)
    theirs = bob.rooms.join(bob.inbox.receive(timeout=TIMEOUT_S).room_link)
    entries = theirs.follow(kind="msg")
    room.append("first")
    assert (next(entries).text, [one.title for one in bob.rooms.list()]) == ("first", ["plans"])


@pytest.mark.usefixtures("files_are_fetched")
def test_progress_runs_on_the_callers_thread_and_may_call(node, alice, bob):
    def progress(done, total):
        seen.append((threading.current_thread(), node.status().aid, done, total))

    data, seen = os.urandom(300_000), []
    alice.notes.send(bob.aid, file=data)
    ref = bob.inbox.receive(timeout=TIMEOUT_S).file
    with pytest.raises(ZeroDivisionError):
        bob.objects.get(ref, progress=lambda done, total: 1 / 0)
    assert bob.objects.get(ref, progress=progress).read_bytes() == data
    assert seen[-1] == (threading.current_thread(), node.status().aid, len(data), len(data))


def test_progress_is_reported_when_nothing_is_left_to_fetch(alice, bob, tmp_path):
    alice.notes.send(bob.aid, file=b"whole").wait_file(timeout=TIMEOUT_S)
    ref, seen = bob.inbox.receive(timeout=TIMEOUT_S).file, []
    (tmp_path / f".{ref.id}.{bytes(bob.aid).hex()[-8:]}.part").write_bytes(b"whole")
    bob.objects.get(ref, tmp_path, progress=lambda *counts: seen.append(counts))
    assert seen == [(5, 5)]


def test_threads_share_an_inbox(alice, bob, pool):
    def relay(number):
        alice.notes.send(bob.aid, str(number))
        return int(bob.inbox.receive(timeout=TIMEOUT_S).text)

    assert sorted(pool.map(relay, range(40))) == list(range(40))


@pytest.mark.anyio
async def test_it_works_inside_a_running_loop():
    with local_node() as node:
        assert node.agent("me").inbox.list() == []


# HTTP and streams


def test_fetch_takes_iterables_and_files(alice, bob):
    def pieces():
        yield bob.name.encode()
        yield str(bob.access.rules().anyone).encode()

    bob.serve(mirror)
    assert alice.fetch(bob.aid, "/", content=pieces()).json()["body"] == "bobTrue"
    assert alice.fetch(bob.aid, "/", content=io.BytesIO(b"a\nb")).json()["body"] == "a\nb"
    answer = alice.fetch(bob.aid, "/x", method="PUT", headers={"a": "b"}, params={"c": 1}, json=2).json()
    assert (answer["method"], answer["headers"]["a"], answer["query"], answer["body"]) == (
        "PUT",
        "b",
        "c=1",
        "2",
    )
    with pytest.raises(ZeroDivisionError):
        alice.fetch(bob.aid, "/", content=(bytes(1 // n) for n in (1, 0)))
    with pytest.raises(a2al.TooLarge):
        alice.fetch(bob.aid, "/", max_bytes=1)


def test_the_client_and_a_wsgi_app_stream_both_ways(alice, bob):
    def app(environ, start_response):
        start_response("200 OK", [])
        for line in environ["wsgi.input"]:
            yield line.upper()
            assert heard.get(timeout=TIMEOUT_S) == line.upper()

    heard = queue.Queue()
    bob.serve(app)
    with alice.http_client(base_url=f"a2al://{bob.aid}") as client:
        assert isinstance(client, httpx2.Client)
        with client.stream("POST", "/", content=iter([b"a\n", b"b\n"])) as response:
            lines = [heard.put(piece) or piece for piece in response.iter_bytes()]
        assert lines == [b"A\n", b"B\n"]
        with pytest.raises(httpx2.ConnectError) as caught:
            client.get(f"a2al://{alice.aid}/")
        assert isinstance(caught.value.__cause__, a2al.NotServing)


def test_a_wsgi_app_follows_the_standard_and_knows_its_caller(alice, bob, caplog):
    class Request:
        def __init__(self, environ):
            self.environ = environ

    def app(environ, start_response):
        if environ["PATH_INFO"] == "/fail":
            raise ZeroDivisionError
        seen.update(environ, caller=blocking.caller(Request(environ)), rules=bob.access.rules())
        start_response("201 Created", [("Content-Type", "text/plain"), ("X-A", "b")])
        return [b"", environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))]

    seen = {}
    bob.serve(validator(app))
    headers = [("x-b", "1"), ("x-b", "2"), ("x_b", "3")]
    response = alice.fetch(bob.aid, "/é?q=1", content=b"body", headers=headers)
    assert (response.status_code, response.headers["x-a"], response.text) == (201, "b", "body")
    assert (seen["caller"], seen["QUERY_STRING"], seen["HTTP_X_B"]) == (alice.aid, "q=1", "1,2")
    assert seen["PATH_INFO"].encode("latin-1").decode() == "/é"
    assert alice.fetch(bob.aid, "/fail").status_code == 500 and "ZeroDivisionError" in caplog.text
    with pytest.raises(LookupError):
        blocking.caller(Request({"REMOTE_ADDR": str(alice.aid)}))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once before Python 3.14")
def test_a_wsgi_app_may_name_types_that_only_a_type_checker_imports(alice, bob):
    def app(environ: WSGIEnvironment, start_response: StartResponse):
        start_response("200 OK", [])
        return [b"typed"]

    bob.serve(app)
    assert alice.fetch(bob.aid, "/").text == "typed"


def test_a_call_on_the_loops_thread_is_refused(node, alice, bob):
    async def app(scope, receive, send):
        for call in (bob.outbox, node.close, local_node().open):
            with pytest.raises(RuntimeError, match="event loop"):
                call()
        await anyio.to_thread.run_sync(bob.outbox)
        await mirror(scope, receive, send)

    bob.serve(lambda scope, receive, send: app(scope, receive, send), lifespan=False)
    assert alice.fetch(bob.aid, "/").status_code == 200


def test_a_tunnel(alice, bob):
    bob.serve_streams(echo)
    with alice.tunnel(bob.aid) as tunnel, socket.create_connection(("127.0.0.1", tunnel.port)) as tcp:
        tcp.sendall(b"x")
        assert tcp.recv(1) == b"x"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", tunnel.port))


@pytest.mark.parametrize("failure", [ZeroDivisionError, SystemExit])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_handlers_failure_cuts_its_stream_only(alice, bob, failure, caplog):
    def handler(stream):
        stream.receive()
        raise failure

    bob.serve_streams(handler)
    with alice.connect(bob.aid) as stream, pytest.raises(a2al.ConnectionLost):
        stream.send(b"x")
        stream.receive()
    assert bob.outbox() == [] and "failed on a stream" in caplog.text


def test_an_exit_on_the_loop_closes_the_node_and_leaves_nobody_waiting(pool):
    async def app(scope, receive, send):
        sys.exit(3)

    node = local_node().open()
    me = node.agent("me")
    me.access.allow(me.aid)
    me.serve(app, lifespan=False)
    assert isinstance(pool.submit(me.fetch, me.aid, "/").exception(TIMEOUT_S), a2al.A2ALError)
    with pytest.raises(BaseExceptionGroup) as raised:
        node.close()
    assert raised.group_contains(SystemExit)


def test_handlers_are_bounded_and_starve_nothing(alice, bob):
    bob.serve_streams(echo)
    alice.access.allow(bob.aid)
    alice.serve_streams(echo)
    *busy, last = streams = [alice.connect(bob.aid) for _ in range(_serving.THREADS_MAX + 1)]
    for stream in streams:
        stream.send(b"x")
    assert {stream.receive() for stream in busy} == {b"x"}
    assert sum(thread.name == "a2al-handler" for thread in threading.enumerate()) == len(busy)
    with bob.connect(alice.aid) as other:
        other.send(b"y")
        assert other.receive() == b"y"
    for stream in busy:
        stream.close()
    last.send_eof()
    assert list(last) == [b"x"]


# Closing


@pytest.mark.skipif(sys.platform != "linux", reason="It counts the files in /proc")
def test_closing_ends_every_wait_and_leaves_nothing(tmp_path, pool):
    gc.collect()
    threads, files = set(threading.enumerate()), set(os.listdir("/proc/self/fd"))
    with local_node() as far:
        bob = far.agent("bob")
        bob.access.allow(blocking.ANYONE)
        bob.serve_streams(echo)
        node = local_node(tmp_path, bootstrap=far.address).open()
        me = node.agent("me")
        stream, client, tunnel = me.connect(bob.aid), me.http_client(), me.tunnel(bob.aid)
        tunnel.__enter__()
        feeds = iter(me.inbox), me.rooms.create().follow(kind="none"), me.events()
        loops = [pool.submit(list, iter(feed.__next__, None)) for feed in feeds]
        absent = a2al.Identity.generate().aid
        waits = [pool.submit(me.inbox.receive), pool.submit(stream.receive), pool.submit(me.wait_for, absent)]
        while len(node._portal.calls) < len(loops + waits) + 2:  # the node and the tunnel are calls too
            node.status()
        node.close()
        assert [loop.result(TIMEOUT_S) for loop in loops] == [[], [], []]
        assert [type(wait.exception(TIMEOUT_S)) for wait in waits] == [a2al.NodeClosed] * 3
        node.close(), stream.close(), tunnel.__exit__(None, None, None)
        for call in (node.status, me.outbox, me.events, lambda: iter(me.inbox), lambda: node.address):
            with pytest.raises(a2al.NodeClosed):
                call()
        with pytest.raises(httpx2.ConnectError):
            client.get(f"a2al://{bob.aid}/")
        with node:
            assert node.agent("me").aid == me.aid
    pool.shutdown()
    assert set(threading.enumerate()) <= threads and set(os.listdir("/proc/self/fd")) <= files


def test_a_busy_handler_is_left_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(_serving, "JOIN_TIMEOUT_S", 0)
    began, release = queue.Queue(), threading.Event()
    with pytest.raises(ZeroDivisionError), local_node() as node:
        me = node.agent("me")
        me.access.allow(me.aid)
        me.serve_streams(lambda stream: (began.put(threading.current_thread()), release.wait()))
        me.connect(me.aid)
        thread = began.get(timeout=TIMEOUT_S)
        raise ZeroDivisionError
    release.set()
    thread.join()
    assert "1 of its handlers still running" in caplog.text


# Ctrl-C

LEFT_OPEN = """
import sys, threading
from a2al import blocking as a2al

node = a2al.Node(sys.argv[1], listen="127.0.0.1:0").open()
me, idle = node.agent("me"), node.agent("idle")
threading.Thread(target=lambda inbox: print(list(inbox)), args=[iter(idle.inbox)]).start()
me.notes.send(me.aid, file=b"x")
try:
    me.objects.get(me.inbox.receive().file, progress=lambda *_: print("waiting", flush=True))
    me.inbox.receive()
except KeyboardInterrupt:
    me.notes.send(me.aid, "still works")
    print(me.inbox.receive().text)
"""


def test_a_real_sigint_and_then_an_exit_with_the_node_left_open(tmp_path):
    program = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){LEFT_OPEN}"
    command = [sys.executable, "-W", "error", "-c", program, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "waiting\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=TIMEOUT_S) == ("still works\n[]\n", "")
            assert process.returncode == 0
        finally:
            process.kill()


def test_an_interrupted_wait_is_cancelled(node, alice, pool):
    def interrupt():
        while not any(call._work.__name__ == "work" for call in list(node._portal.calls)):
            assert node.address
        _thread.interrupt_main()

    assert node.address
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        alice.inbox.receive()
    signal.signal(signal.SIGINT, previous)
    alice.notes.send(alice.aid, "later").wait(timeout=TIMEOUT_S)
    assert [(message.state, message.attempts) for message in alice.inbox.list()] == [("unread", 0)]


def interrupted_too_late(call):
    """Strike once the work is done, as its result is about to be returned."""

    def strike(frame, event, argument):
        if frame.f_code is _portal.PortalCall.result.__code__:
            raise KeyboardInterrupt  # which also ends the tracing

    previous = sys.gettrace()
    with pytest.raises(KeyboardInterrupt):
        sys.settrace(strike)
        call()
    sys.settrace(previous)


def test_what_was_taken_at_the_moment_of_an_interrupt_goes_back(alice, bob):
    events, inbox = bob.events(), iter(bob.inbox)
    sent = [alice.notes.send(bob.aid, text) for text in "ab"]
    sent[-1].wait(timeout=TIMEOUT_S)
    for call in (lambda: next(inbox), lambda: bob.inbox.receive(hold=True), lambda: next(events)):
        interrupted_too_late(call)
    assert [bob.inbox.receive(timeout=0).text for _ in sent] == ["a", "b"]
    assert next(events) == next(bob.events(0))

    bob.serve_streams(echo)
    interrupted_too_late(lambda: alice.connect(bob.aid))
    with alice.connect(bob.aid) as stream:
        stream.send(b"abc")
        stream.send_eof()
        interrupted_too_late(stream.receive)
        assert (stream.receive(1), b"".join(stream)) == (b"a", b"bc")
