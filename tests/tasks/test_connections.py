"""How buyers, sellers and members reuse their TCP connections to a URL, as counted at a real uvicorn."""

import asyncio
import multiprocessing
import secrets
from contextlib import asynccontextmanager
from functools import partial

import anyio
import httpx2
import psutil
import pytest
import trustme
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from a2al.coalition import join, open_host
from a2al.tasks import USDC_ON_BASE, Buyer, Payments, Refused, ServiceUnavailable, Wallet
from tests.support.agents import local_node, until
from tests.support.coalition_fixtures import CHARTER, Owner
from tests.support.tasks_fixtures import market, on_a_port, stall

HELLO = {"text": "hello"}

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]  # for uvicorn


class Front:
    """An ASGI app before another, which records each request and sets a cookie in each response.

    It closes the connection, with no answer, at the next request for each path in `cut`. Requests wait while
    `gate` is an event that is not set.
    """

    def __init__(self, app):
        self._app = app
        self.requests = []
        self.cut = set()
        self.gate = None

    async def __call__(self, scope, receive, send):
        async def send_with_cookie(message):
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"set-cookie", b"seen=1; Path=/")]
            await send(message)

        if scope["type"] != "http":
            return
        self.requests.append(scope)
        if self.gate:
            await self.gate.wait()
        if scope["path"] in self.cut:
            self.cut.remove(scope["path"])
            send.__self__.transport.abort()
            await receive()
        else:
            await self._app(scope, receive, send_with_cookie)

    def connections(self, path=""):
        """The clients' addresses on which requests came whose paths begin so."""
        return {scope["client"] for scope in self.requests if scope["path"].startswith(path)}

    def open_connections(self):
        """The sockets that this process has open to the server."""
        port = httpx2.URL(self.url).port
        return [
            one for one in psutil.Process().net_connections("tcp") if one.raddr and one.raddr.port == port
        ]


@asynccontextmanager
async def fronted(app, certificate=None):
    async with on_a_port(front := Front(app), certificate=certificate) as front.url:
        yield front


@asynccontextmanager
async def selling(seller=None, certificate=None):
    """Yield the seller's front, and a buyer that calls it."""
    async with market(None, seller or stall(sandbox=True)) as m, fronted(m.shop, certificate) as front:
        yield front, Buyer(m.bob.aid, url=front.url)


async def test_a_purchase_has_one_connection_and_leaves_none_open():
    async with selling() as (front, buyer):
        for count in (1, 2):
            assert (await buyer.buy("text.paid", HELLO, max_price=1)).output == "HELLO"
            assert (len(front.connections()), front.open_connections()) == (count, [])
        assert len(front.requests) >= 10
        assert not any(b"cookie" in dict(scope["headers"]) for scope in front.requests)


async def test_no_cookie_goes_back_to_a_seller_at_an_aid():
    async with market(None, stall(sandbox=True)) as m:
        await m.bob.stop_serving()
        await m.bob.serve(front := Front(m.shop), lifespan=False)
        await m.buyer.buy("text.paid", HELLO, max_price=1)
        assert front.requests and not any(b"cookie" in dict(scope["headers"]) for scope in front.requests)


async def test_a_buyers_block_keeps_one_verified_tls_connection(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    async with selling(certificate=tmp_path / "server.pem") as (front, buyer):
        with pytest.raises(ServiceUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await buyer.quote("text.paid", HELLO)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        async with buyer as entered:
            await entered.buy("text.paid", HELLO, max_price=1)
            await buyer.collect(await buyer.order(await buyer.quote("text.paid", HELLO), max_price=1))
            assert (len(front.connections()), len(front.open_connections())) == (1, 1)
        assert not front.open_connections()


@pytest.mark.parametrize("path", ["/quote", "/execute"])
async def test_a_kept_connection_may_be_closed_just_as_it_is_used(path):
    async with selling(seller := stall(sandbox=True)) as (front, buyer), buyer:
        await buyer.quote("text.paid", HELLO)
        front.cut.add(path)
        assert (await buyer.buy("text.paid", HELLO, max_price=1)).output == "HELLO"
        assert (front.cut, seller.runs) == (set(), ["hello"])


async def test_an_order_that_was_cut_and_then_refused_keeps_its_ticket():
    """The first try may have been accepted, so the buyer has to know that there were two."""
    refusal = JSONResponse({"error": "forbidden", "message": "No."}, 403)
    async with market(None, stall(sandbox=True)) as m, fronted(refusal) as front:
        front.cut.add("/execute")
        with pytest.raises(Refused) as caught:
            await Buyer(m.bob.aid, url=front.url).order(await m.buyer.quote("text.paid", HELLO), max_price=1)
        assert caught.value.ticket


async def test_requests_never_queue_and_a_cancellation_closes_them_all():
    async with selling() as (front, buyer):
        front.gate = anyio.Event()
        async with anyio.create_task_group() as group:
            for _ in range(110):  # httpx2's default limit is 100
                group.start_soon(buyer.quote, "text.paid", HELLO)
            await until(lambda: len(front.connections()) == 110)
            group.cancel_scope.cancel()
        assert not front.open_connections()
        front.gate.set()


async def test_asyncios_own_cancellation_closes_the_idle_connections():
    async def keep_three():
        async with buyer:
            await asyncio.gather(*(buyer.quote("text.paid", HELLO) for _ in range(3)))
            assert len(front.open_connections()) == 3
            asyncio.current_task().cancel()  # which is raised while they are being closed

    async with selling() as (front, buyer):
        await asyncio.wait([task := asyncio.create_task(keep_three())])
        assert task.cancelled() and not front.open_connections()


async def quote_twice(buyer):
    async with buyer:
        for _ in range(2):
            await buyer.quote("text.paid", HELLO)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
async def test_another_event_loop_has_a_connection_of_its_own(backend):
    async with selling() as (front, buyer), buyer:
        await quote_twice(buyer)
        await anyio.to_thread.run_sync(partial(anyio.run, quote_twice, buyer, backend=backend))
        await quote_twice(buyer)
        assert (len(front.connections()), len(front.open_connections())) == (2, 1)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
async def test_a_forked_child_has_a_connection_of_its_own():
    def fork():
        child = multiprocessing.get_context("fork").Process(target=anyio.run, args=(quote_twice, buyer))
        child.daemon = True
        child.start()
        child.join(30)
        return child.exitcode

    async with selling() as (front, buyer), buyer:
        await quote_twice(buyer)
        assert await anyio.to_thread.run_sync(fork) == 0
        await quote_twice(buyer)
        assert (len(front.connections()), len(front.open_connections())) == (2, 1)


async def test_a_proxy_is_taken_from_the_environment(monkeypatch):
    async with selling() as (front, buyer), fronted(JSONResponse({}, 404)) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(Refused):
            await buyer.quote("text.paid", HELLO)
        assert (len(proxy.requests), front.requests) == (1, [])


async def test_a_seller_verifies_on_one_connection_and_settles_on_new_ones(tmp_path):
    verdict = JSONResponse({"isValid": True, "success": True, "transaction": "0x1"})
    wallet, payee = (Wallet(secrets.token_bytes(32), USDC_ON_BASE) for _ in range(2))
    async with fronted(Starlette(routes=[Route("/{step}", verdict, methods=["POST"])])) as front:
        payments = Payments(token=USDC_ON_BASE, pay_to=payee.address, facilitator=front.url)
        async with market(None, stall(payments=payments), tmp_path) as m:
            for _ in range(2):
                await Buyer(m.bob.aid, agent=m.alice, wallet=wallet).buy("text.paid", HELLO, max_price=1)
            assert (len(front.connections("/verify")), len(front.connections())) == (1, 3)
        assert not front.open_connections()


async def test_a_member_keeps_its_connections_until_its_block_ends():
    async with (
        local_node() as node,
        open_host(await node.agent("host"), CHARTER, None) as host,
        fronted(host) as front,
    ):
        async with join(await node.agent("member"), front.url, host.code, None, owner=Owner().ask) as member:
            await member.decide(member.state.mine.asks[0])
            for number in range(5):
                await member.offer(await host.need(f"Task {number}", kind="list"))
        # One asked for the seat. The long poll and the envelopes overlap, and so need two.
        assert len(front.connections()) <= 3 < 10 < len(front.requests)
        assert not front.open_connections()
