"""A classic httpx client that calls an AID, for libraries that take no other. Needs `pip install httpx`."""

import asyncio

import httpx

import a2al
from a2al.httpx import AgentTransport


async def greeter(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": f"Hello, {a2al.caller(scope)}".encode()})


async def main():
    async with (
        a2al.Node(listen="127.0.0.1:0") as first,
        a2al.Node(listen="127.0.0.1:0", bootstrap=first.address) as second,
    ):
        service, me = await first.agent("service"), await second.agent("me")
        await service.access.set_token("open sesame")
        await service.serve(greeter)

        for tokens in ({service.aid: "open sesame"}, None):
            async with httpx.AsyncClient(transport=AgentTransport(me, tokens=tokens), timeout=60) as client:
                try:
                    print((await client.get(f"a2al://{service.aid}/")).text)
                except httpx.ConnectError as error:
                    print(type(error.__cause__).__name__)


asyncio.run(main())
