"""The parsers that live in drivers, each run as it is shipped, with the input in the place of its peer."""

import gzip
import json
import re
import struct
import warnings
import zlib
from contextlib import suppress
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import httpcore2
import httpx2
from wsproto.utilities import generate_accept_token

import a2al
from a2al._base.environment import current_environment
from a2al._base.forks import OwningProcess
from a2al._net import rpc, seeds
from a2al._net.nat.hub_server import HubServer
from a2al._net.nat.turn_client import _StreamLink
from a2al._net.nat.websocket import open_websocket
from a2al._runtime.service.asgi_http import serve_http
from a2al._runtime.service.http_fetch import build_request, fetch
from a2al._runtime.service.http_transport import ServiceTransport
from a2al.core.addresses import Scope, may_follow, pack_address
from a2al.core.errors import Malformed
from a2al.core.machine import Instant
from a2al.core.messages.letters import frame
from a2al.core.nat import signaling, stun, turn
from a2al.core.quic.engine.events import Received
from a2al.transports import StreamTransport, _http, _portmap, _stream, _turn_server
from a2al.transports._write_queue import BROKEN
from tests.fuzz.http_oracle import check_against_h11
from tests.fuzz.registry import target
from tests.fuzz.stage import PEER, PLACE, Script, ScriptedChannel, multiplexer, run


def each_run(data, *readers):
    """`each`, for readers that wait. Every one catches its own errors, and gives None if it refuses."""

    async def read():
        return [await reader(data) for reader in readers]

    if all(value is None for value in run(read)):
        raise Malformed("no parser took it")


def _frames(*frames, mask=bytes(4)):
    """WebSocket frames. A mask of zeros leaves the payload in plain sight of the mutations."""
    return b"".join(bytes([first, len(body) | (128 if mask else 0)]) + mask + body for first, body in frames)


def upgrade(path):
    return (
        b"GET %b HTTP/1.1\r\nHost: a.example\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Key: a2V5\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Protocol: a2al.ice.v1\r\n\r\n"
    ) % path


_WORD = signaling.encode(signaling.Register("name"))
_TALK = (0x82, _WORD), (0x89, b"ping"), (0x02, b"a"), (0x80, b"b"), (0x81, b"text"), (0x88, b"\x03\xe8bye")
_OURS, _THEIRS, _THIRD = (b"\xfd" + bytes([number]) * 15 for number in (1, 2, 3))


async def _hub(data):
    await HubServer(current_environment.get(), None)._handle(stream := Script(data))
    return stream.sent.startswith(b"HTTP/1.1 101") or None


class _HubScript(Script):
    """It puts the answer to our key in the place of `KEY`."""

    async def connect_tcp(self, address):
        return self

    async def send(self, item):
        if key := re.search(rb"Sec-WebSocket-Key: (\S+)", item):
            self.lines = [line.replace(b"KEY", generate_accept_token(key[1])) for line in self.lines]


async def _hubs_guest(data):
    message, hub = None, signaling.Hub.at(PLACE)
    with suppress(*BROKEN):
        async with open_websocket(_HubScript(data), hub, Scope.PUBLIC, "/signal") as (socket, _):
            while True:
                socket.send(message := await socket.receive())
                signaling.decode(message)
    return message


async def _datagrams(data):
    transport, runs = StreamTransport(), None
    transport._host = _OURS
    async with transport.open(("", 0)):
        await transport.carry(Script(data))
        if transport._arrived:
            for datagrams, source in (runs := await transport.receive()):
                may_follow(source, Scope.PRIVATE)
                transport.send(datagrams, source)
    return runs


async def _turn_link(data):
    link, messages = _StreamLink(Script(data)), []
    with suppress(*BROKEN):
        while True:
            messages += await link.receive()
    assert data.startswith(b"".join(messages))
    return messages or None


async def _sized_frame(data):
    with suppress(Malformed):
        return await rpc.read_frame(ScriptedChannel(data), 4096)


async def _credit(data):
    streams = multiplexer([Received(3, piece, False) for piece in (data[:5], data[5:])])
    streams.use_stream_credit()
    (stream := streams.open()).write(b"waiting")
    before = stream._credit
    streams.step(0)
    assert stream._credit >= before
    return stream._credit > before or None


@target(
    upgrade(b"/signal") + _frames(*_TALK),
    upgrade(b"/ice?room=r") + _frames(*_TALK),
    upgrade(b"/ice?room=r&target=a&caller=b"),
    b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: KEY\r\n"
    b"Sec-WebSocket-Protocol: a2al.ice.v1\r\n\r\n" + _frames(*_TALK, mask=b""),
    b"HTTP/1.1 503 Full\r\nContent-Length: 2\r\n\r\nno",
    _stream.HELLO
    + _THEIRS
    + b"".join(b"\0\4" + a + b + b"data" for a, b in [(_THEIRS, _OURS), (_THIRD, _OURS), (_THEIRS, _THEIRS)]),
    stun.encode(7, stun.StunKind.INDICATION, bytes(12), {0x13: b"data"}, None) * 2,
    frame({1: b"field"}),
    struct.pack(">4Q", 0, 2**20, 4, 2**63),
)
def byte_stream(data):
    each_run(data, _hub, _hubs_guest, _datagrams, _turn_link, _sized_frame, _credit)


_ROUTER, _LOCAL = "192.168.1.1", ("192.168.1.2", 4121)
_SSDP = (
    b"HTTP/1.1 200 OK\r\nST: urn:schemas-upnp-org:device:InternetGatewayDevice:1\r\n"
    b"LOCATION: http://192.168.1.1:5000/root.xml\r\n\r\n"
)
_SERVICE = (
    b"<service><serviceType>urn:schemas-upnp-org:service:WANIPConnection:1</serviceType>"
    b"<controlURL>/ctl?a&amp;b</controlURL></service>"
)
_OUTSIDE = b"<u:NewExternalIPAddress a='b'>203.0.113.7</u:NewExternalIPAddress>"


def _asked(source, *answers):
    async def ask(local, to, question, read, waits_s):
        for answer in answers:
            if (value := read(answer[:2048], source)) is not None:
                return value
        raise OSError("no router answered")

    return ask


async def _mapped(router):
    outside, granted_s = await router.map(_LOCAL[1], 3600)
    may_follow(outside, Scope.PUBLIC)
    await router.unmap(outside[1])
    return pack_address(outside), granted_s / 2


async def _upnp(data):
    """The input is the router's answer to the search, and also the body of its every answer in HTTP."""

    async def request(method, url, headers, body, bytes_max):
        assert re.match(r"http://192\.168\.1\.1(:[0-9]+)?/", url), "it was led to another host"
        return 500 if b"errorCode" in data and b"AddPortMapping" in body else 200, data[:bytes_max]

    with (
        patch.multiple(_portmap, ask=_asked((_ROUTER, 1900), data, _SSDP), request=request),
        suppress(OSError),
    ):
        return await _mapped(await _portmap.UpnpRouter.find(_LOCAL))


async def _pmp(data):
    with (
        patch.object(_portmap, "ask", _asked((_ROUTER, _portmap.PMP_PORT), data[:12], data[12:])),
        suppress(OSError),
    ):
        return await _mapped(_portmap.PmpRouter(_LOCAL, _ROUTER))


async def _small_http(data):
    transport = httpx2.AsyncHTTPTransport.__new__(httpx2.AsyncHTTPTransport)  # with no TLS context to make
    transport._pool = httpcore2.AsyncConnectionPool(network_backend=httpcore2.AsyncMockBackend([data]))
    with patch.object(httpx2, "AsyncHTTPTransport", lambda verify: transport), suppress(OSError):
        status, body = await _http.request("GET", f"http://{_ROUTER}/", {}, b"", 64)
        assert len(body) <= 64
        return status


async def _allocation(server):
    """The request in which the credentials are first used."""
    user = await _turn_server.credentials(server, 0)
    allocation = turn.Allocation(*user, Random(0), Instant(0, 0), reliable=True, first_timeout_s=1)
    challenge = {**stun.error(401, "no"), 0x14: b"realm", 0x15: b"nonce"}
    allocation.handle_frame(
        stun.encode(3, stun.StunKind.ERROR, allocation.drain(Instant(0, 0))[0][8:20], challenge, None),
        Instant(0, 0),
    )
    return allocation.drain(Instant(0, 0))


_FETCHING = a2al.TurnServer("turn:192.0.2.7", credential_url="http://192.0.2.7/")


async def _credential_answer(data):
    async def request(method, url, headers, body, bytes_max):
        return 200, data[:bytes_max]

    with patch.object(_http, "request", request), suppress(OSError):
        return await _allocation(_FETCHING)


async def _turn_urls(data):
    try:
        servers = _turn_server.turn_servers(data.decode(errors="surrogateescape"))
    except ValueError as error:  # ours are sentences, and a library's are not
        assert type(error) is ValueError and str(error)[-1] == "."
        return None
    return [(_turn_server.endpoints(server), await _allocation(server)) for server in servers] or None


async def _txt_seeds(data):
    async def resolve_txt(name):
        return data.decode(errors="replace").split("\0")

    async def resolve_host(name):
        return [PLACE[0]]

    found, names = seeds.Seeds("dns:a.example"), {"resolve_txt": resolve_txt, "resolve_host": resolve_host}
    await found.look_up("dns:a.example", SimpleNamespace(**names))
    assert len(found.seeds) <= seeds.LISTED_MAX
    return [(pack_address(seed), found.hub_at(seed).url) for seed in found.seeds] or None


@target(
    _SSDP + _SERVICE + _OUTSIDE,
    _SERVICE + _OUTSIDE + b"<errorCode>718</errorCode>",
    _SERVICE + _OUTSIDE + b"<errorCode>725</errorCode>",
    struct.pack(">BBHI4BBBHIHHI", 0, 128, 0, 1, 203, 0, 113, 7, 0, 129, 0, 1, 4121, 4121, 3600),
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\n\r\n",
    json.dumps({"username": "name", "password": "word"}).encode(),
    json.dumps({"username": "name", "credential": "word"}).encode(),
    b"turn:name:w%40rd@relay.example:3478?transport=tcp, turns://a:b@[2001:db8::1]",
    b"turn:name:\xff@relay.example",
    b"192.0.2.7:4121,quic://[2001:db8::1]:443\0seed.example:4121",
)
def small_answer(data):
    each_run(data, _upnp, _pmp, _small_http, _credential_answer, _turn_urls, _txt_seeds)


async def _echo(scope, receive, send):
    """An app with no fault of its own, so any that is logged is ours."""
    if scope["type"] == "websocket":
        await receive()
        await send(
            {"type": "websocket.accept", "subprotocol": next(filter(None, scope["subprotocols"]), None)}
        )
        while (message := await receive())["type"] == "websocket.receive":
            await send(message | {"type": "websocket.send"})
        return
    assert scope["path"].startswith(("/", "*"))
    while (message := await receive()).get("more_body"):
        pass
    if message["type"] == "http.request":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": scope["raw_path"]})


async def _served(data):
    await serve_http(_echo, {}, channel := ScriptedChannel(data))
    return channel.sent.startswith((b"HTTP/1.1 1", b"HTTP/1.1 2")) or None


def _caller(*answers):
    """The first call gets the first answer, and so on."""
    channels = map(ScriptedChannel, answers)

    async def open(peer, token, request, **options):
        return next(channels)

    return SimpleNamespace(open=open)


async def _fetched(data):
    request = build_request(PEER, "/", None, None, None, None, None)
    with suppress(a2al.BadResponse, a2al.ConnectionLost, a2al.TooLarge):
        return await fetch(request, PEER, b"", _caller(data), None, timeout=None, max_bytes=100_000)


async def _redirected(data):
    caller = _caller(data, *[b"HTTP/1.1 204 OK\r\n\r\n"] * 2)
    transport = ServiceTransport(caller, {}, SimpleNamespace(process=OwningProcess()))
    async with transport.client(follow_redirects=True) as client:
        with suppress(httpx2.HTTPError), warnings.catch_warnings(action="error"):
            response = await client.get(url := f"a2al://{PEER}/a/b")
            return await client.get(url) if client.cookies else response


def _moved(place):
    return b"HTTP/1.1 307 Moved\r\nLocation: %b\r\n\r\n" % place


@target(
    b"GET /a%20b?c=d HTTP/1.1\r\nHost: a\r\n\r\nHEAD http://a/b HTTP/1.0\r\n\r\n",
    b"POST / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\nbody",
    b"PUT * HTTP/1.1\r\nHost: a\r\nUpgrade: h2c\r\n"
    b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nA: b\r\n\r\n",
    b"PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 1, 1\r\nTransfer-Encoding : chunked\r\n\r\na",
    b"CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n",
    upgrade(b"/ws") + _frames(*_TALK),
    upgrade(b"/ws").replace(b"1.1\r\nHost: a.example", b"1.0"),
    b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(b"body", mtime=0),
    b"HTTP/1.0 200 OK\r\nContent-Encoding: deflate\r\nContent-Length: 12\r\n\r\n" + zlib.compress(b"body"),
    b"HTTP/1.1 204 OK\r\nSet-Cookie: a=b; Max-Age=60; Path=/a; Port=80; Version=1; Secure\r\n"
    b'Set-Cookie: c="d"; Expires=Fri, 01 Jan 2100 00:00:00 GMT; Domain=%b\r\n\r\n' % str(PEER).encode(),
    _moved(b"/c\r\nSet-Cookie: a=b; Path=/\r\nSet-Cookie2: c=d; Max-Age=1\r\nSet-Cookie: e; Max-Age=0"),
    *map(
        _moved,
        [
            b"../c?d#e",
            b"http://%b:80/" % str(PEER).encode(),
            b"//xn--a.example/",
            b"//xn--a..example/",
            b"x:y",
            b"//[::1]",
        ],
    ),
)
def peer_http(data):
    check_against_h11(data)
    # A client costs more to make than all the rest, and adds nothing unless there is a response.
    each_run(data, _served, _fetched, *[_redirected] * data.startswith(b"HTTP/"))
