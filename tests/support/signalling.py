"""A client of a hub, written apart from the node's own."""

from contextlib import asynccontextmanager

import anyio
import cbor2
from wsproto import ConnectionType, WSConnection, events

from a2al.core.addresses import parse_address
from a2al.core.nat.signaling import session_id_of


class RawHubClient:
    def __init__(self, stream):
        self.stream, self._protocol, self._events = stream, WSConnection(ConnectionType.CLIENT), []

    async def put(self, event):
        await self.stream.send(self._protocol.send(event))

    async def say(self, kind, **fields):
        await self.put(events.BytesMessage(cbor2.dumps({"t": kind, **fields})))

    async def event(self):
        """The next one, or None once the hub has hung up."""
        while not self._events:
            try:
                self._protocol.receive_data(await self.stream.receive())
            except (anyio.EndOfStream, anyio.BrokenResourceError):
                return None
            self._events += self._protocol.events()
        return self._events.pop(0)

    async def hear(self):
        """The next message, or None at the end."""
        event = await self.event()
        return cbor2.loads(event.data) if isinstance(event, events.BytesMessage) else None

    async def register(self, name):
        await self.say("reg", a=str(name))
        assert await self.hear() == {"t": "ack"}


@asynccontextmanager
async def guest(hub, target, transport=None):
    """`answer` is the hub's answer to the request. With no transport, it uses real TCP."""
    address = parse_address(hub.address)
    async with await (transport.connect_tcp(address) if transport else anyio.connect_tcp(*address)) as stream:
        await (one := RawHubClient(stream)).put(
            events.Request(hub.address, target, subprotocols=["a2al.ice.v1"])
        )
        one.answer = await one.event()
        yield one


def calling(caller, callee):
    return f"/ice?room={session_id_of(caller, callee)}&target={callee}&caller={caller}"
