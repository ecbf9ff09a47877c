"""A node in a process of its own, for killing and for weighing: BACKEND DATA_DIR PORT [SEED].

It prints its address and its agent's AID once it is serving. `/bytes/N` streams N bytes, `/hold` reads a
request's body only after a call to `/release`, and anything else answers at once.
"""

import hashlib
import sys

import anyio

import a2al

BLOCK = hashlib.shake_128(b"block").digest(100_003)  # a prime length, so that misplaced bytes show


def pieces(size):
    for start in range(0, size, len(BLOCK)):
        yield BLOCK[: size - start]


async def app(scope, receive, send):
    released, body = scope["state"]["released"], b"ok"
    await send({"type": "http.response.start", "status": 200})
    if scope["path"].startswith("/bytes/"):
        for piece in pieces(int(scope["path"].removeprefix("/bytes/"))):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        body = b""
    elif scope["path"] == "/release":
        released.set()
    elif scope["path"] == "/hold":
        await released.wait()
        digest, more = hashlib.sha256(), True
        while more:
            message = await receive()
            digest.update(message["body"])
            more = message["more_body"]
        body = digest.hexdigest().encode()
    await send({"type": "http.response.body", "body": body})


async def main(data_dir, port, *seeds):
    async with a2al.Node(data_dir, listen=f"127.0.0.1:{port}", bootstrap=seeds) as node:
        agent = await node.agent("served")
        await agent.access.allow(a2al.ANYONE)
        await agent.serve(app, lifespan=False, state={"released": anyio.Event()})
        print(node.address, agent.aid, flush=True)
        await anyio.sleep_forever()


if __name__ == "__main__":
    anyio.run(main, *sys.argv[2:], backend=sys.argv[1])
