"""The seam between a node and its network."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager

from a2al.core.addresses import Address


class Transport(ABC):
    """Carries datagrams of up to 1,500 bytes for one node. It may lose, repeat or reorder them.

    An address is `(ip, port)`, with the IP in the text that `ipaddress` gives it.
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

    async def resolve_host(self, name: str) -> list[str]:
        """The IPs of a host name, or `OSError`."""
        raise OSError(f"{type(self).__name__} cannot look up {name}")

    async def resolve_txt(self, name: str) -> list[str]:
        """The DNS TXT records of a name, each with its strings joined, or `OSError`."""
        raise OSError(f"{type(self).__name__} cannot look up {name}")
