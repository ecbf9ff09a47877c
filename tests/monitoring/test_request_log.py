"""The log of served requests."""

import anyio
import pytest

from tests.support.agents import mirror, pair, until

UPGRADE = "upgrade: websocket\r\nconnection: upgrade\r\nsec-websocket-version: 13\r\n"
UPGRADE += "sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"


async def app(scope, receive, send):
    match scope.get("path"):
        case "/slow":
            await anyio.sleep(2)
        case "/unfinished":
            return
        case "/socket":
            await send({"type": "websocket.accept"})
            return
    await mirror(scope, receive, send)


async def test_each_request_has_one_line_that_its_caller_cannot_forge(network, caplog):
    def lines():
        return [record.getMessage() for record in caplog.records if record.name == "a2al.requests"]

    caplog.set_level("INFO", "a2al.requests")
    async with pair(network, app) as (alice, bob):
        for path in ("/slow?key=secret", "/unfinished", "/a%0Ab%20200", "/" + "x" * 1000, "/v1/door/a-code"):
            await alice.fetch(bob.aid, path)
        for target, headers in [('/"\\', ""), ("/socket", UPGRADE)]:
            async with await alice.connect(bob.aid) as stream:
                await stream.send(f"GET {target} HTTP/1.1\r\nhost: a\r\n{headers}\r\n".encode())
                await stream.receive()
        with pytest.raises(TimeoutError):
            await alice.fetch(bob.aid, "/slow", timeout=1)
        await until(lambda: len(lines()) == 8)
    assert lines()[0] == f"{alice.aid} {bob.aid} GET /slow 200 2000.0 ms"
    assert [line.split(" ")[3:5] for line in lines()[1:]] == [
        ["/unfinished", "500"],
        ["/a%0Ab%20200", "200"],
        ["/" + "x" * 255, "200"],
        ["/v1/door/REDACTED", "200"],
        ["/%22%5C", "200"],
        ["/socket", "101"],
        ["/slow", "-"],
    ]
