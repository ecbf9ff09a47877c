"""What a type checker must see in `a2al.blocking`. `make lint` checks it, and nothing runs it.

Each `type: ignore` marks a mistake that must be caught: strict mypy reports an ignore that is not needed.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import assert_type

import httpx2

from a2al import blocking as a2al


def right(peer: a2al.AID) -> None:
    with a2al.Node("data", listen="127.0.0.1:0") as node:
        me = assert_type(node.agent("me"), a2al.Agent)
        assert_type(node.agents(), list[a2al.Agent])
        assert_type(me.discover("a.b", limit=1), list[a2al.Listing])
        assert_type(me.notes.send(peer, "hi").wait(timeout=1), a2al.DeliveryStatus)
        assert_type(me.inbox.list(), list[a2al.Message])
        assert_type(me.rooms.create("t").follow(after=0), Iterator[a2al.Entry])
        assert_type(me.objects.get("id", progress=lambda done, total: None), Path)
        assert_type(me.http_client(timeout=1), httpx2.Client)
        assert_type(me.fetch(peer, "/", content=[b""]), httpx2.Response)
        me.serve_streams(lambda stream: assert_type(stream.receive(), bytes))
        for message in me.inbox:
            assert_type(message.reply(message.text, done=True), a2al.Delivery)
        with me.tunnel(peer, port=0) as tunnel:
            assert_type(tunnel, a2al.Tunnel)


def wrong(me: a2al.Agent) -> None:
    a2al.Node(listen=0)  # type: ignore[arg-type]
    me.notes.send()  # type: ignore[call-arg]
    me.inbox.receive(timeout="1")  # type: ignore[arg-type]
    me.tunnel(me.aid, prot=1)  # type: ignore[call-arg]
    me.inbx  # type: ignore[attr-defined]  # noqa: B018
