"""Serving an agent's objects, to those that it has shared them with."""

import logging
from contextlib import AsyncExitStack
from http import HTTPStatus

import anyio

from a2al._features.access import Rulebook
from a2al._features.messages.journal import Change
from a2al._features.objects.disk import Changed
from a2al._features.objects.shelf import Shelf
from a2al._features.rooms.seats import Seats
from a2al._net.channel import Channel
from a2al._net.exchange import TIMEOUT_S
from a2al._store import objects
from a2al.core.identity.aid import AID
from a2al.core.messages.roster import ContactState
from a2al.core.objects import wire
from a2al.core.quic import control
from a2al.core.rooms.entries import ID_BYTES
from a2al.core.rooms.membership import WRITERS

AT_ONCE_MAX = 32  # each has a thread and a block of memory; more wait their turn
STALLED_MAX_S = 60.0

logger = logging.getLogger("a2al.objects")


class Counter:
    def __init__(self, shelf: Shelf, seats: Seats, rulebook: Rulebook) -> None:
        self._shelf = shelf
        self._seats = seats
        self._rulebook = rulebook
        self._places = anyio.Semaphore(AT_ONCE_MAX)

    async def serve(self, channel: Channel) -> None:
        await channel.parse(control.read_admission, TIMEOUT_S)
        if channel.peer in self._rulebook.policy.denied:
            channel.write(control.DENIED)
            return
        channel.write(control.ALLOWED)
        request = await channel.parse(wire.read_request, TIMEOUT_S)
        if not request.id:
            channel.write(wire.write_refusal(HTTPStatus.NOT_FOUND))
        elif not await self._has_right(channel.peer, request.id):  # which an unknown object gives nobody
            channel.write(wire.write_refusal(HTTPStatus.FORBIDDEN))
        else:
            async with self._places:
                await self._send(channel, request)

    async def _has_right(self, peer: AID, id: str) -> bool:
        def read(change: Change) -> list[bytes]:
            is_blocked = change.correspondent(peer).state is ContactState.BLOCKED
            return [] if is_blocked else objects.audiences(change.db, change.agent, id)

        audiences = await self._shelf.journal.run(read)
        if bytes(peer) in audiences:
            return True
        seats = [await self._seats.find(room) for room in audiences if len(room) == ID_BYTES]
        return any(seat and seat.replica.history.standing.role(bytes(peer)) in WRITERS for seat in seats)

    async def _send(self, channel: Channel, request: wire.Request) -> None:
        head = b""
        try:
            async with AsyncExitStack() as stack:
                if (held := await self._shelf.find(request.id)) is None:
                    raise FileNotFoundError
                reader = await stack.enter_async_context(self._shelf.reading(held))
                head, start = wire.write_head(request, reader.size)
                channel.write(head)
                while request.wants_body and start < reader.size:
                    start += len(data := await reader.read(start))  # while the last block is leaving
                    with anyio.fail_after(STALLED_MAX_S):
                        await channel.drain()
                    channel.write(data)
        except TimeoutError:
            raise
        except OSError as error:
            logger.warning("The object %s is not served to %s: %s", request.id, channel.peer, error)
            if head:
                channel.abort()
            else:
                channel.write(
                    wire.write_refusal(
                        HTTPStatus.GONE if isinstance(error, Changed) else HTTPStatus.NOT_FOUND
                    )
                )
