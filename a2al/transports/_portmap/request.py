"""One question by UDP to a router, which may not be there."""

import socket
from collections.abc import Callable
from typing import TypeVar

import anyio

from a2al._base.forks import not_inherited
from a2al.core.addresses import Address

T = TypeVar("T")


async def ask(
    local: str, to: Address, question: bytes, read: Callable[[bytes, Address], T | None], waits_s: list[float]
) -> T:
    """The first answer that `read` makes sense of, or `OSError`. It is asked once for each wait."""
    with not_inherited(socket.socket(type=socket.SOCK_DGRAM)) as asking:
        asking.bind((local, 0))
        asking.setblocking(False)
        asking.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(local))
        for wait_s in waits_s:
            asking.sendto(question, to)
            with anyio.move_on_after(wait_s):
                while True:
                    await anyio.wait_readable(asking)
                    if (answer := read(*asking.recvfrom(2048))) is not None:
                        return answer
    raise OSError("no router answered")
