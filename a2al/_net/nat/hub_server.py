"""The driver of this node's hub."""

import logging
import ssl
from contextlib import suppress

import anyio
from anyio.abc import ByteStream, Listener, SocketAttribute
from anyio.streams.tls import TLSStream
from wsproto import ConnectionType

from a2al._base.concurrency import open_tasks
from a2al._net.nat.encrypted_link import EncryptedLink
from a2al._net.nat.websocket import WebSocket
from a2al.core.addresses import as_ip, origin
from a2al.core.nat.hub import Client, SendMessage, SignalingHub
from a2al.core.network_key import NetworkCipher
from a2al.transports._write_queue import BROKEN

FAREWELL_S = 1.0
ACCEPT_AGAIN_S = 0.1

logger = logging.getLogger("a2al.nat")


class HubServer:
    """Accepts the sockets of a `SignalingHub`, and carries out what it says."""

    def __init__(self, tls: ssl.SSLContext | None, cipher: NetworkCipher | None = None) -> None:
        self.switchboard = SignalingHub()
        self._tls = tls
        self._cipher = cipher
        self._guests: dict[Client, tuple[WebSocket, anyio.CancelScope]] = {}

    async def serve(self, listener: Listener[ByteStream]) -> None:
        async with anyio.create_task_group() as group:
            while True:
                with suppress(*BROKEN):  # out of descriptors, until some connection ends
                    await listener.serve(self._handle, group)
                await anyio.sleep(ACCEPT_AGAIN_S)

    async def _handle(self, stream: ByteStream) -> None:
        guest = None
        try:
            remote = stream.extra(SocketAttribute.remote_address, None)
            if isinstance(remote, tuple) and (host := as_ip(remote[0].partition("%")[0])):
                guest = self.switchboard.admit(origin((host, remote[1])), anyio.current_time())
            if guest:
                with anyio.CancelScope(deadline=guest.deadline) as scope, suppress(*BROKEN):
                    await self._entertain(guest, stream, scope)
        except Exception:  # a fault of ours that a stranger can reach must cost no more than its socket
            logger.exception("A socket to the hub failed")
        finally:
            if guest:
                self._guests.pop(guest, None)
                self.switchboard.handle_closed(guest)
                self._carry_out(guest)
            await anyio.aclose_forcefully(stream)

    async def _entertain(self, guest: Client, stream: ByteStream, scope: anyio.CancelScope) -> None:
        async def keep_reading() -> None:
            with suppress(*BROKEN):
                request = await socket.read_request()
                socket.answer(
                    request, self.switchboard.handle_request(guest, request.target, anyio.current_time())
                )
                while True:
                    self._carry_out(guest)
                    self.switchboard.handle_message(guest, await socket.receive(), anyio.current_time())
            self._dismiss(guest)

        if self._tls:
            stream = await TLSStream.wrap(
                stream, server_side=True, ssl_context=self._tls, standard_compatible=False
            )
        if self._cipher:
            stream = await EncryptedLink.at_hub(stream, self._cipher)
        socket = WebSocket(stream, ConnectionType.SERVER)
        self._guests[guest] = socket, scope
        async with open_tasks() as tasks:
            tasks.start(keep_reading)
            await socket.spout.pour()

    def _carry_out(self, actor: Client) -> None:
        for guest in (actor, actor.partner):
            if guest in self._guests:
                self._guests[guest][1].deadline = guest.deadline
        for output in self.switchboard.drain():
            if not isinstance(output, SendMessage):
                self._dismiss(output.guest)
            elif output.guest in self._guests:
                self._guests[output.guest][0].send(output.message)

    def _dismiss(self, guest: Client) -> None:
        if guest in self._guests:
            socket, scope = self._guests.pop(guest)
            socket.close()
            scope.deadline = min(scope.deadline, anyio.current_time() + FAREWELL_S)
