"""Opening service streams to peers, and tunnels made of them."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import final

import anyio
from attrs import frozen

from a2al._base.concurrency import open_tasks
from a2al._base.errors import (
    AccessDenied,
    BadResponse,
    ConnectionLost,
    NotServing,
    PeerNotFound,
    PeerUnreachable,
)
from a2al._net.pool import ANSWER_TIMEOUT_S, Pool
from a2al._net.stream import AsyncStream
from a2al._runtime.service.tcp_proxy import Meter, TcpProxy
from a2al.core.errors import A2ALError, Malformed
from a2al.core.identity.aid import AID
from a2al.core.quic import control
from a2al.core.quic.control import Code
from a2al.transports._tcp import TcpListener, TcpSocket, listen_on_loopback

WAIT_PAUSES_S = (0.1, 2.0)  # the first and the longest

logger = logging.getLogger("a2al.calling")


@final
@frozen
class Tunnel:
    """A port on 127.0.0.1. Each TCP connection to it becomes a stream to the peer's service."""

    peer: AID
    port: int


class ServiceClient:
    """It calls as `local`. `check` raises if that may not call now."""

    def __init__(self, local: AID, check: Callable[[], None], pool: Pool) -> None:
        self._local = local
        self._check = check
        self._pool = pool

    async def open(self, peer: AID, token: bytes, early: bytes = b"") -> AsyncStream:
        """An admitted stream. `early` goes out with the admission, so it must be safe to deliver twice."""

        def opening(channel: AsyncStream) -> None:
            self._check()
            if channel.connection.takes_admission:
                channel.write(control.Admission(token).encode() + early)

        self._check()
        channel = await self._pool.ask(self._local, peer, opening)
        if channel.connection.takes_admission:
            await self._read_result(channel, token)
        else:
            channel.write(early)
        channel.connection.carries_calls = True
        return channel

    async def wait_for(self, peer: AID, timeout: float | None) -> None:
        pause_s, last = WAIT_PAUSES_S[0], ""
        with anyio.move_on_after(timeout):
            while True:
                self._check()
                try:
                    return await self._pool.reach(self._local, peer)
                except (PeerNotFound, PeerUnreachable) as error:
                    last = f" At the last try: {error}"
                await anyio.sleep(pause_s)
                pause_s = min(2 * pause_s, WAIT_PAUSES_S[1])
        raise TimeoutError(f"{peer} could not be reached in {timeout} s.{last}")

    @asynccontextmanager
    async def tunnel(
        self, peer: AID, port: int, token: bytes, meter: Meter | None = None
    ) -> AsyncIterator[Tunnel]:
        async def carry(tcp: TcpSocket) -> None:
            channel = None
            try:
                channel = await self.open(peer, token)
            except A2ALError as error:
                logger.warning("A connection to the tunnel's port %d was refused: %s", listener.port, error)
            finally:
                if channel is None:
                    tcp.close(reset=True)
            if channel is not None:
                await TcpProxy(channel, tcp, meter or Meter()).run()

        async def keep_accepting(listener: TcpListener) -> None:
            while True:
                tasks.start(carry, await listener.accept())

        with listen_on_loopback(port) as listener:
            (await self.open(peer, token)).close()  # so that a refusal is raised here, where it can be seen
            async with open_tasks() as tasks:
                tasks.start(keep_accepting, listener)
                yield Tunnel(peer, listener.port)

    async def _read_result(self, channel: AsyncStream, token: bytes) -> None:
        allowed = False
        try:
            allowed = await channel.parse(control.read_result, ANSWER_TIMEOUT_S)
        except ConnectionLost as error:
            raise refusal(channel) or error from None
        except (Malformed, TimeoutError) as error:
            raise BadResponse(
                f"{channel.peer} did not answer our admission: {error!r}.", channel.peer
            ) from error
        finally:
            if not allowed:
                channel.abort()
        if not allowed:
            raise _denial(channel, token)


def refusal(channel: AsyncStream) -> AccessDenied | NotServing | None:
    """What the peer's reset means, if it came in place of its admission or of its service."""
    peer, fault = channel.peer, channel.stream.read_fault
    code = fault and fault.code
    if code == Code.SERVICE_DOWN:
        return NotServing(f"{peer} is awake, but the TCP service behind it is down. Tell its owner.", peer)
    if channel.stream.received:
        return None
    if code == Code.NOT_SERVING:
        return NotServing(f"{peer} is awake, but serves nothing. Its owner must call `serve`.", peer)
    return _denial(channel) if code == Code.DENIED else None


def _denial(channel: AsyncStream, token: bytes = b"") -> AccessDenied:
    advice = "It did not take the token." if token else "Ask its owner to allow that AID, or for a token."
    return AccessDenied(f"{channel.peer} denied access to {channel.connection.local}. {advice}", channel.peer)
