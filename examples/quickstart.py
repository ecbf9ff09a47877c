"""Two agents on two nodes: one offers a service, and the other finds it by capability and calls it."""

import asyncio

import a2al


async def greeter(scope, receive, send):
    """The smallest ASGI app. A Starlette or FastAPI app is served the same way."""
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": f"Hello, {a2al.caller(scope)}".encode()})


async def main():
    async with (
        a2al.Node(listen="127.0.0.1:0") as first,
        a2al.Node(listen="127.0.0.1:0", bootstrap=first.address) as second,
    ):
        bob = await first.agent("bob")
        await bob.access.allow(a2al.ANYONE)
        await bob.serve(greeter)
        await bob.advertise("demo.greet")

        alice = await second.agent("alice")
        [listing] = await alice.discover("demo.greet")
        response = await alice.fetch(listing.aid, "/")
        print(f"{listing.aid} says: {response.text}")


asyncio.run(main())
