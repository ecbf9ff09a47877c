"""The seam between a node and its network."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import anyio
from anyio.abc import ByteStream, Listener

from a2al.core.addresses import Address


class Transport(ABC):
    """Carries datagrams of up to 1,500 bytes for one node. It may lose, repeat or reorder them.

    An address is `(ip, port)`, with the IP in the text that `ipaddress` gives it. Only `open`, `receive` and
    `send` must be written. The rest are abilities, and a node does without those that its transport lacks.
    """

    @abstractmethod
    def open(self, address: Address) -> AbstractAsyncContextManager[Address]:
        """Listen for the length of the block, and give the address taken, or raise `OSError`.

        An empty host asks for every interface, and port 0 for any port.
        """

    @abstractmethod
    async def receive(self) -> list[tuple[list[bytes], Address]]:
        """Wait for datagrams, and return what has come, in runs from one sender. Always let others run."""

    @abstractmethod
    def send(self, datagrams: list[bytes], address: Address) -> None:
        """Send without waiting and without raising. What cannot be sent is dropped."""

    def local_hosts(self) -> list[str]:
        """The IPs at which a transport opened on every interface can be reached."""
        return []

    def carries_large(self, address: Address) -> bool:
        """Whether datagrams of up to 32,000 bytes get there whole, and about as surely as small ones."""
        return False

    async def neighbours(self, *, wait: bool) -> list[Address]:
        """Nodes to greet as if they were seeds: those there at the start, or with `wait` the next to come."""
        if wait:
            await anyio.sleep_forever()
        return []

    async def changed(self) -> None:
        """Return when the network may have changed since this last returned, or the machine has slept."""
        await anyio.sleep_forever()

    async def resolve_host(self, name: str) -> list[str]:
        """The IPs of a host name, or `OSError`."""
        raise self._cannot(f"look up {name}")

    async def resolve_txt(self, name: str) -> list[str]:
        """The DNS TXT records of a name, each with its strings joined, or `OSError`."""
        raise self._cannot(f"look up {name}")

    async def connect_tcp(self, address: Address) -> ByteStream:
        """A stream to a hub or to a TURN server, or `OSError`."""
        raise self._cannot("open TCP connections")

    async def listen_tcp(self, address: Address) -> Listener[ByteStream]:
        """A listener for the node's hub, or `OSError`. Its streams have `SocketAttribute.remote_address`."""
        raise self._cannot("accept TCP connections")

    def another(self) -> "Transport":
        """An unopened transport on the same network, for TURN over UDP, or `OSError`."""
        raise self._cannot("open a second port")

    async def keep_port_mapped(self, report: Callable[[Address | None], None]) -> None:
        """Have the router forward our port until cancelled, and `report` each outside address."""
        raise self._cannot("map a port")

    def _cannot(self, what: str) -> "Unsupported":
        return Unsupported(f"{type(self).__name__} cannot {what}")


class Unsupported(OSError):
    """The transport lacks this ability, so there is no use in trying again."""
