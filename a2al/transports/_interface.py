"""The interface between a node and the network that it runs on."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import anyio
from anyio.abc import ByteStream, Listener

from a2al.core.addresses import Address


class Transport(ABC):
    """Carries datagrams of up to 1,500 bytes for one node. It may lose, repeat or reorder them.

    Subclass it to run a node on a network of your own. An address is `(ip, port)`, with the IP in the text
    that `ipaddress` gives it. Only `open`, `receive` and `send` must be written. The other methods are
    optional abilities, and a node does without those that its transport lacks.
    """

    @abstractmethod
    def open(self, address: Address) -> AbstractAsyncContextManager[Address]:
        """Listen for the length of an `async with` block.

        Args:
            address: Where to listen. An empty host asks for every interface, and port 0 for any port.

        Returns:
            An async context manager that gives the address taken.

        Raises:
            OSError: It cannot listen there.
        """

    @abstractmethod
    async def receive(self) -> list[tuple[list[bytes], Address]]:
        """Wait for datagrams. It must let other tasks run, even if some are there already.

        Returns:
            What has come, in runs. Each run is a list of datagrams and the address that sent them.
        """

    @abstractmethod
    def send(self, datagrams: list[bytes], address: Address) -> None:
        """Send datagrams, without waiting and without raising. What cannot be sent is dropped.

        Args:
            datagrams: The datagrams, in order.
            address: Where they all go.
        """

    def local_hosts(self) -> list[str]:
        """List the IPs at which a transport that was opened on every interface can be reached."""
        return []

    def carries_large(self, address: Address) -> bool:
        """Say whether datagrams of up to 32,000 bytes arrive whole, and about as surely as small ones.

        Args:
            address: Where they would go.
        """
        return False

    async def neighbours(self, *, wait: bool) -> list[Address]:
        """List nodes that the transport itself knows of, which the node then contacts as if they were seeds.

        Args:
            wait: If false, give those that are there at the start. If true, wait for the next to come.
        """
        if wait:
            await anyio.sleep_forever()
        return []

    async def changed(self) -> None:
        """Return when the network may have changed since this last returned, or the machine has slept."""
        await anyio.sleep_forever()

    async def resolve_host(self, name: str) -> list[str]:
        """Look up the IPs of a host name.

        Args:
            name: The host name.

        Raises:
            OSError: The lookup failed, or the transport cannot look names up.
        """
        raise self._cannot(f"look up {name}")

    async def resolve_txt(self, name: str) -> list[str]:
        """Look up the DNS TXT records of a name.

        Args:
            name: The domain name.

        Returns:
            One text for each record, with the record's strings joined.

        Raises:
            OSError: The lookup failed, or the transport cannot look names up.
        """
        raise self._cannot(f"look up {name}")

    async def connect_tcp(self, address: Address) -> ByteStream:
        """Open a stream to a hub or to a TURN server.

        Args:
            address: Its IP and TCP port.

        Raises:
            OSError: The connection failed, or the transport has no TCP.
        """
        raise self._cannot("open TCP connections")

    async def listen_tcp(self, address: Address) -> Listener[ByteStream]:
        """Listen for connections to the node's hub.

        Args:
            address: The address that `open` gave.

        Returns:
            A listener whose streams have `SocketAttribute.remote_address`.

        Raises:
            OSError: It cannot listen there, or the transport has no TCP.
        """
        raise self._cannot("accept TCP connections")

    def another(self) -> "Transport":
        """Make an unopened transport on the same network. The node uses it for TURN over UDP.

        Raises:
            OSError: The transport cannot open a second port.
        """
        raise self._cannot("open a second port")

    async def keep_port_mapped(self, report: Callable[[Address | None], None]) -> None:
        """Have the router forward the transport's port, until cancelled.

        Args:
            report: Is called with each outside address, and with None when the mapping is lost.

        Raises:
            OSError: The transport cannot map ports.
        """
        raise self._cannot("map a port")

    def _cannot(self, what: str) -> "Unsupported":
        return Unsupported(f"{type(self).__name__} cannot {what}")


class Unsupported(OSError):
    """The transport lacks an ability, so there is no use in trying again."""
