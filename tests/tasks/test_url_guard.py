"""The guarded client, with a resolver of the tests' own. Only 127.0.0.1 is allowed, and only servers here."""

import gzip
import ssl
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest
import trustme
from anyio.streams.tls import TLSStream

from a2al.tasks import URLRefused, guarded_client
from tests.support.agents import tcp_service

pytestmark = [pytest.mark.anyio, pytest.mark.sealed]
INWARD = [
    "0.0.0.0",
    "10.0.0.1",
    "100.64.0.1",
    "127.0.0.2",
    "169.254.0.1",
    "172.16.0.1",
    "192.0.0.8",
    "192.0.2.1",
    "192.168.0.1",
    "198.18.0.1",
    "224.0.0.1",
    "240.0.0.1",
    "255.255.255.255",
    "::",
    "::1",
    "::ffff:10.0.0.1",
    "::10.0.0.1",
    "64:ff9b::a00:1",
    "2002:a00:1::",
    "2001::1",
    "2001:db8::1",
    "fc00::1",
    "fe80::1",
    "fec0::1",
    "ff0e::1",
]


@pytest.fixture(autouse=True)
def dialled(monkeypatch):
    """Every address that a connection is asked for. None but 127.0.0.1 goes any further."""

    async def connect(remote_host, remote_port, **options):
        hosts.append(remote_host)
        if remote_host != "127.0.0.1":
            raise OSError("not dialled")
        return await real(remote_host, remote_port, **options)

    async def connect_on_any_loop(self, host, port, **options):
        from httpcore2._backends.anyio import AnyIOBackend

        return await AnyIOBackend().connect_tcp(host, port, **options)

    hosts, real = [], anyio.connect_tcp
    monkeypatch.setattr(anyio, "connect_tcp", connect)
    monkeypatch.setattr("httpcore2._backends.auto.AutoBackend.connect_tcp", connect_on_any_loop)
    return hosts


def client(names=(), **options):
    async def resolve(host):
        answers = dict(names).get(host, [["127.0.0.1"]])
        return answers.pop(0) if answers[1:] else answers[0]

    return guarded_client(resolver=resolve, **{"allow": ["127.0.0.1"], **options})


@asynccontextmanager
async def site(answers, tls=None):
    """Yield a URL with no path, and the requests. An answer is what follows `HTTP/1.1`, or a function."""

    async def serve(stream):
        try:
            stream = await TLSStream.wrap(stream, server_side=True, ssl_context=tls) if tls else stream
        except ssl.SSLError:
            return
        requests.append(request := await stream.receive())
        answer = answers[request.split()[1].decode()]
        await (answer(stream) if callable(answer) else stream.send(b"HTTP/1.1 " + answer))

    requests = []
    async with tcp_service(serve) as port:
        yield f"http{'s' * bool(tls)}://site.example:{port}", requests


def moved(url):
    return b"302 Found\r\nContent-Length: 0\r\nSet-Cookie: a=b\r\nLocation: %b\r\n\r\n" % url.encode()


OK = b"200 OK\r\nContent-Length: 2\r\n\r\nok"


async def test_no_connection_is_made_to_an_address_that_is_not_public(dialled):
    names = {f"n{number}.example": [["8.8.8.8", address]] for number, address in enumerate(INWARD)}
    urls = [f"http://{name}/" for name in names] + [
        f"https://{f'[{one}]' if ':' in one else one}/" for one in INWARD
    ]
    urls += ["http://127.0.0.1/", "http://localhost/", "http://2130706433/", "http://8.8.8.8@10.0.0.1/"]
    urls += [
        "file:///etc/passwd",
        "ftp://8.8.8.8/",
        "8.8.8.8",
        "http://",
        "http://8.8.8.8:99999/",
        "http://[/",
        "\0",
    ]
    async with client(names, allow=[]) as http:
        for url in urls:
            with pytest.raises(URLRefused):
                await http.get(url)
    assert dialled == []


async def test_public_addresses_are_tried_in_turn(dialled):
    async with client({"a.example": [["2606:4700::1", "8.8.8.8"]], "b.example": [[]]}, allow=[]) as http:
        for host in ("a.example", "b.example"):
            with pytest.raises(httpx2.ConnectError):
                await http.get(f"http://{host}/")
    assert dialled == ["2606:4700::1", "8.8.8.8"]


async def test_each_redirect_is_checked_and_the_checked_address_is_the_one_dialled(dialled):
    answers = {"/": OK, "/here": moved("/"), "/loop": moved("/loop"), "/in": moved("http://10.0.0.1/")}
    answers |= {"/file": moved("file:///etc/passwd"), "/name": moved("http://inner.example/")}
    answers |= {"/odd": moved(":a:1//")}
    async with site(answers) as (url, requests):
        async with client({"inner.example": [["10.0.0.1"]]}) as http:
            response = await http.get(f"{url}/here")
            assert (response.text, str(response.url)) == ("ok", f"{url}/")
            assert b"Host: site.example:" in requests[1] and b"a=b" not in requests[1]
            for path in ("/in", "/file", "/name", "/odd"):
                with pytest.raises(URLRefused):
                    await http.get(url + path)
            with pytest.raises(httpx2.TooManyRedirects):
                await http.get(f"{url}/loop")
            assert sum(b"/loop" in request for request in requests) == 6
        async with client(
            {"site.example": [["127.0.0.1"], ["10.0.0.1"]]}
        ) as http:  # which changes its answer
            with pytest.raises(URLRefused):
                await http.get(f"{url}/here")
    assert set(dialled) == {"127.0.0.1"}


async def test_a_certificate_is_checked_against_the_name_and_not_the_address():
    authority, ours, theirs = (
        trustme.CA(),
        ssl.create_default_context(),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    authority.configure_trust(ours)
    authority.issue_cert("site.example").configure_cert(theirs)
    async with site({"/": OK}, theirs) as (url, _), client(verify=ours) as http:
        assert (await http.get(f"{url}/")).text == "ok"
        with pytest.raises(httpx2.ConnectError, match="CERTIFICATE"):
            await http.get(f"{url}/".replace("site", "other"))


@pytest.mark.limit("The guarded client")
async def test_size_and_time_are_limited():
    async def endless(stream):
        await stream.send(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            await stream.send(bytes(65536))

    async def trickle(stream):
        await stream.send(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            await stream.send(b"x")
            await anyio.sleep(0.05)

    bomb = b"200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(bytes(10**7))
    async with site({"/endless": endless, "/trickle": trickle, "/bomb": bomb}) as (url, _):
        async with client() as http:
            for path, words in (("/endless", "over 2097152 bytes"), ("/bomb", "compressed")):
                with pytest.raises(URLRefused, match=words):
                    await http.get(url + path)
        async with client(timeout=0.3) as http:
            with pytest.raises(httpx2.TimeoutException):
                await http.get(f"{url}/trickle")
