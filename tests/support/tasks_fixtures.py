"""Sellers and buyers that many tests begin with."""

import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import httpx2
import pytest
import uvicorn

import a2al
from a2al.tasks import Buyer, Job, Price, Refused, Seller, TaskFailed
from tests.support.agents import pair, until

ADMIN_TOKEN = "a-secret-of-some-length"
ADMIN = {"x-admin-token": ADMIN_TOKEN}


def stall(**options):
    """A seller with a free service, and a paid one if it can be paid. `seller.runs` has each run's text."""
    service = options.pop("service", {})
    seller = Seller("Stall", description="Words <b>worked</b>.", admin_token=ADMIN_TOKEN, **options)
    seller.runs = []

    @seller.service("text.shout", **service)
    async def shout(job: Job, text: str, seconds: float = 0, units: float = 0) -> str:
        """Says it louder."""
        seller.runs.append(text)
        if units:
            await job.report(units)
        await anyio.sleep(seconds)
        if text == "fail":
            raise TaskFailed("It would not be shouted.", "too_quiet")
        return text.upper()

    if options.get("sandbox") or options.get("payments"):
        seller.service("text.paid", price=Price("0.01", per={"text": "0.001"}), **service)(shout)
    return seller


@asynccontextmanager
async def trading(seller, alice, bob, folder=None):
    """Bob sells at his AID. `http` and `buyer` are Alice's."""
    async with seller.open(bob, folder) as shop, alice.http_client(base_url=f"a2al://{bob.aid}") as http:
        await bob.access.allow(a2al.ANYONE)
        await bob.serve(shop)
        try:
            yield SimpleNamespace(
                shop=shop, http=http, alice=alice, bob=bob, buyer=Buyer(bob.aid, agent=alice)
            )
        finally:
            await bob.stop_serving()


@asynccontextmanager
async def market(network, seller, folder=None):
    async with pair(network, None) as agents, trading(seller, *agents, folder) as parts:
        yield parts


def stranger(shop):
    """A client with no AID, as on an ordinary port."""
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(shop), base_url="http://shop.example")


@asynccontextmanager
async def on_a_port(app, port=0, certificate=None):
    """Yield the URL, which is https if `certificate` names a PEM file with its key. This needs asyncio."""
    config = uvicorn.Config(
        app, log_config=None, ws="none", timeout_graceful_shutdown=1, ssl_certfile=certificate
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", port)) as listener:
        async with anyio.create_task_group() as group:
            group.start_soon(server._serve, [listener])
            await until(lambda: server.started)
            try:
                yield f"{'https' if certificate else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True


async def refusal(call):
    with pytest.raises((Refused, TaskFailed)) as caught:
        await call
    return caught.value.code


def verdict(response):
    return response.status_code, response.json().get("error")


def bearer(ticket):
    return {"authorization": f"Bearer {ticket.read_token}"}


async def events(shop, task_id=None):
    return [line["event"] async for line in shop.ledger() if task_id in (None, line["task_id"])]
