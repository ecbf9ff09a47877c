"""The caller's side of a service: opening an admitted stream to a peer, and tunnels made of such streams."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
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
from a2al._net.pool import Pool
from a2al._net.stream import AsyncStream
from a2al._runtime.service.tcp_proxy import TcpProxy, TrafficMeter
from a2al.core.backoff import Backoff
from a2al.core.errors import A2ALError, Malformed
from a2al.core.identity.aid import AID
from a2al.core.quic import control
from a2al.core.quic.control import StreamErrorCode
from a2al.core.quic.pool_policy import Traffic
from a2al.core.quic.stream_request import ANSWER_TIMEOUT_S
from a2al.transports._tcp import TcpListener, TcpSocket, listen_on_loopback

WAIT_FOR_BACKOFF = Backoff(first_s=0.1, max_s=2.0)
_ADMISSION_WITHOUT_TOKEN = control.SERVICE_MAGIC + control.NO_TOKEN

logger = logging.getLogger("a2al.calling")


@final
@frozen
class Tunnel:
    """A port on 127.0.0.1, from `Agent.tunnel`. Each TCP connection to it becomes a stream to a service.

    Attributes:
        peer: The agent whose service it leads to.
        port: The port to connect to.
    """

    peer: AID
    port: int


class ServiceClient:
    """Calls peers' services as the AID `local`. `check_may_call` raises if that AID may not call now."""

    def __init__(self, local: AID, check_may_call: Callable[[], None], pool: Pool) -> None:
        self._local = local
        self._check_may_call = check_may_call
        self._pool = pool

    async def open(
        self,
        peer: AID,
        token: bytes,
        request: Sequence[bytes] = (),
        *,
        runs_once: bool = False,
        on_sent: Callable[[], None] | None = None,
    ) -> AsyncStream:
        """Open an admitted stream, and send the pieces of `request` on it.

        They go out with the admission, and so may have to be sent again. A request that `runs_once` does that
        only where it can be withdrawn, and elsewhere waits to be admitted. `on_sent` is called
        when such a request has gone out unadmitted, from when on the peer may act on it.
        """
        admission = control.AdmissionRequest(token).encode() if token else _ADMISSION_WITHOUT_TOKEN
        is_sent = False

        def opening(stream: AsyncStream) -> None:
            nonlocal is_sent
            connection = stream.connection
            is_sent = connection.takes_admission and (stream.is_withdrawable or not runs_once)
            if is_sent:
                stream.write_all([admission, *request])
                if runs_once and on_sent:
                    on_sent()
            elif connection.takes_admission:
                stream.write(admission)

        stream = await self._pool.ask(
            self._local, peer, opening, traffic=Traffic.CALLS, runs_once=runs_once, check=self._check_may_call
        )
        if stream.connection.takes_admission and not stream.skip(control.ADMISSION_ALLOWED):
            await self._read_result(stream, token)
        if not is_sent:
            stream.write_all(request)
            stream.push()
        stream.connection.allow_busy_peer()
        return stream

    async def wait_for(self, peer: AID, timeout: float | None) -> None:
        """Dial the peer until it answers, or raise `TimeoutError`."""
        last = ""
        with anyio.move_on_after(timeout):
            for delay_s in WAIT_FOR_BACKOFF.delays_s():
                self._check_may_call()
                try:
                    return await self._pool.reach(self._local, peer)
                except (PeerNotFound, PeerUnreachable) as error:
                    last = f" At the last try: {error}"
                await anyio.sleep(delay_s)
        raise TimeoutError(f"{peer} could not be reached in {timeout} s.{last}")

    @asynccontextmanager
    async def tunnel(
        self, peer: AID, port: int, token: bytes, meter: TrafficMeter | None = None
    ) -> AsyncIterator[Tunnel]:
        """Listen on a loopback port for the length of the block, and forward its connections to the peer."""

        async def forward(tcp: TcpSocket) -> None:
            stream = None
            try:
                stream = await self.open(peer, token)
            except A2ALError as error:
                logger.warning("A connection to the tunnel's port %d was refused: %s", listener.port, error)
            finally:
                if stream is None:
                    tcp.close(reset=True)
            if stream is not None:
                await TcpProxy(stream, tcp, meter or TrafficMeter()).run()

        async def keep_accepting(listener: TcpListener) -> None:
            while True:
                tasks.start(forward, await listener.accept())

        with listen_on_loopback(port) as listener:
            probe = await self.open(peer, token)  # so that a refusal is raised here, where it can be seen
            probe.close()
            async with open_tasks() as tasks:
                tasks.start(keep_accepting, listener)
                yield Tunnel(peer, listener.port)

    async def _read_result(self, stream: AsyncStream, token: bytes) -> None:
        allowed = False
        try:
            allowed = await stream.parse(control.read_admission_result, ANSWER_TIMEOUT_S)
        except ConnectionLost as error:
            raise refusal(stream) or error from None
        except (Malformed, TimeoutError) as error:
            raise BadResponse(
                f"{stream.peer} did not answer our admission: {error!r}.", stream.peer
            ) from error
        finally:
            if not allowed:
                stream.abort()
        if not allowed:
            raise _denial(stream, token)


def refusal(stream: AsyncStream) -> AccessDenied | NotServing | None:
    """Make the error for a reset that came in place of the peer's admission, or of its service."""
    peer = stream.peer
    fault = stream.raw.read_fault
    code = fault.code if fault else None
    if code == StreamErrorCode.SERVICE_DOWN:
        return NotServing(f"{peer} is awake, but the TCP service behind it is down. Tell its owner.", peer)
    if stream.raw.received:
        return None
    if code == StreamErrorCode.NOT_SERVING:
        return NotServing(f"{peer} is awake, but serves nothing. Its owner must call `serve`.", peer)
    return _denial(stream) if code == StreamErrorCode.DENIED else None


def _denial(stream: AsyncStream, token: bytes = b"") -> AccessDenied:
    advice = "It did not take the token." if token else "Ask its owner to allow that AID, or for a token."
    return AccessDenied(f"{stream.peer} denied access to {stream.connection.local}. {advice}", stream.peer)
