"""The driver of `SignalingHub`: the server side of this node's own hub."""

import logging
import ssl
from contextlib import suppress
from typing import NamedTuple

import anyio
from anyio.abc import ByteStream, Listener, SocketAttribute
from anyio.streams.tls import TLSStream
from wsproto import ConnectionType

from a2al._base.concurrency import open_tasks
from a2al._base.environment import Environment
from a2al._net.nat.websocket import EncryptedLink, WebSocket
from a2al.core.addresses import Path, as_ip, origin
from a2al.core.nat.hub import CloseSocket, HubSocket, SendMessage, SignalingHub
from a2al.core.nat.stun import StunMessage
from a2al.core.network_key import NetworkCipher
from a2al.transports._write_queue import BROKEN

CLOSE_TIMEOUT_S = 1.0  # for a closing socket's last messages to leave
ACCEPT_AGAIN_S = 0.1

logger = logging.getLogger("a2al.nat")


class _OpenSocket(NamedTuple):
    """A client's WebSocket, and the scope whose deadline drops it."""

    socket: WebSocket
    scope: anyio.CancelScope


class HubServer:
    """Accepts the sockets of a `SignalingHub`, and carries out what it says."""

    def __init__(
        self, environment: Environment, tls: ssl.SSLContext | None, cipher: NetworkCipher | None = None
    ) -> None:
        self._machine = SignalingHub()
        self._environment = environment
        self._tls = tls
        self._cipher = cipher
        self._open: dict[HubSocket, _OpenSocket] = {}

    async def serve(self, listener: Listener[ByteStream]) -> None:
        """Serve the listener's connections until cancelled."""
        async with anyio.create_task_group() as group:
            while True:
                with suppress(*BROKEN):  # out of descriptors, until some connection ends
                    await listener.serve(self._handle, group)
                await anyio.sleep(ACCEPT_AGAIN_S)

    def handle_punch_request(self, request: StunMessage, path: Path) -> None:
        """Take a request for a punch that has come to the node's UDP port."""
        self._machine.handle_punch_request(request, path.address, self._environment.now())
        self._carry_out_outputs()

    async def _handle(self, stream: ByteStream) -> None:
        client = None
        try:
            client = self._admit(stream)
            if client:
                with anyio.CancelScope(deadline=client.deadline) as scope, suppress(*BROKEN):
                    await self._serve_client(client, stream, scope)
        except Exception:  # a fault of ours that a stranger can reach must cost no more than its socket
            logger.exception("A socket to the hub failed")
        finally:
            if client:
                self._open.pop(client, None)
                self._machine.handle_closed(client)
                self._drain(client)
            await anyio.aclose_forcefully(stream)

    def _admit(self, stream: ByteStream) -> HubSocket | None:
        """Limits are kept by origin, so a stream with no IP address is refused."""
        remote = stream.extra(SocketAttribute.remote_address, None)
        if not isinstance(remote, tuple):
            return None
        host = as_ip(remote[0].partition("%")[0])
        if not host:
            return None
        return self._machine.admit(origin((host, remote[1])), self._environment.now())

    async def _serve_client(self, client: HubSocket, stream: ByteStream, scope: anyio.CancelScope) -> None:
        if self._tls:
            stream = await TLSStream.wrap(
                stream, server_side=True, ssl_context=self._tls, standard_compatible=False
            )
        if self._cipher:
            stream = await EncryptedLink.at_hub(stream, self._cipher)
        socket = WebSocket(stream, ConnectionType.SERVER)
        self._open[client] = _OpenSocket(socket, scope)
        # The block lasts as long as the writing does, so that a refusal or a last message still leaves.
        async with open_tasks() as tasks:
            tasks.start(self._keep_reading, client, socket)
            await socket.write_queue.run()

    async def _keep_reading(self, client: HubSocket, socket: WebSocket) -> None:
        with suppress(*BROKEN):
            request = await socket.read_request()
            status = self._machine.handle_request(client, request.target, self._environment.now())
            socket.answer(request, status)
            while True:
                self._drain(client)
                message = await socket.receive()
                self._machine.handle_message(client, message, self._environment.now())
        self._close(client)

    def _drain(self, source: HubSocket) -> None:
        """Carry out what came of an input from `source`. That may include new deadlines for its pair."""
        for client in (source, source.partner):
            if client in self._open:
                self._open[client].scope.deadline = client.deadline
        self._carry_out_outputs()

    def _carry_out_outputs(self) -> None:
        for output in self._machine.drain(self._environment.now()):
            match output:
                case SendMessage(client, message) if client in self._open:
                    self._open[client].socket.send(message)
                case CloseSocket(client):
                    self._close(client)

    def _close(self, client: HubSocket) -> None:
        if client in self._open:
            socket, scope = self._open.pop(client)
            socket.close()
            scope.deadline = min(scope.deadline, anyio.current_time() + CLOSE_TIMEOUT_S)
