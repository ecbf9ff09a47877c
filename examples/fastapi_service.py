"""An ordinary FastAPI app, served at an AID, that knows who calls it and streams an answer."""

import asyncio
from typing import Annotated

from fastapi import Depends, FastAPI
from fastapi.responses import StreamingResponse

import a2al

app = FastAPI()


@app.post("/shout")
async def shout(words: list[str], caller: Annotated[a2al.AID, Depends(a2al.caller)]):
    return {"for": caller, "words": [word.upper() for word in words]}


@app.get("/count")
async def count(to: int):
    return StreamingResponse(f"{number}\n" for number in range(1, to + 1))


async def main():
    async with (
        a2al.Node(listen="127.0.0.1:0") as first,
        a2al.Node(listen="127.0.0.1:0", bootstrap=first.address) as second,
    ):
        service, me = await first.agent("service"), await second.agent("me")
        await service.serve(app)
        await service.access.allow(me.aid)

        response = await me.fetch(service.aid, "/shout", json=["hello", "world"])
        print(response.json()["words"])

        async with (
            me.http_client() as client,
            client.stream("GET", f"a2al://{service.aid}/count?to=3") as lines,
        ):
            print([line async for line in lines.aiter_lines()])


asyncio.run(main())
