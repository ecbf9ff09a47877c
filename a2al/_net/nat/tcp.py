"""Connecting to a hub or to a TURN server, by name and with TLS where it has those."""

import ssl
from functools import cache

import anyio
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from a2al._net.seeds import resolve
from a2al.core.addresses import Address, Scope, may_follow, scope
from a2al.transports import Transport

NEXT_IP_S = 2.0


class OutOfBounds(OSError):
    """A peer named a place that it may not send us to."""


async def locate(
    transport: Transport, address: Address, informant: Scope, *, may_be_public: bool = True
) -> list[Address]:
    """The IPs of a host that `informant` may send us to, IPv4 first, or `OSError`."""
    if not (found := await resolve([address], transport)):
        raise OSError(f"{address[0]} cannot be looked up")
    far = [place for place in found if informant is Scope.MACHINE or scope(place[0]) is not Scope.MACHINE]
    if not (allowed := [place for place in far if may_follow(place, informant)]):
        raise OutOfBounds("it is a private address, named by a peer that is outside")
    if not (allowed := [place for place in allowed if may_be_public or scope(place[0]) is not Scope.PUBLIC]):
        raise OutOfBounds(
            "it is on the internet, and our seeds are not; to use it, name it in `hubs` or add a public seed"
        )
    return sorted(allowed, key=lambda place: ":" in place[0])


async def connect(
    transport: Transport, address: Address, informant: Scope, *, tls: bool, may_be_public: bool = True
) -> tuple[ByteStream, Address]:
    """A stream and where it leads. The certificate is checked against the system's authorities."""
    *others, last = await locate(transport, address, informant, may_be_public=may_be_public)
    for place in others:
        try:
            with anyio.fail_after(NEXT_IP_S):
                stream = await transport.connect_tcp(place)
            break
        except OSError:
            continue
    else:
        stream = await transport.connect_tcp(place := last)
    if not tls:
        return stream, place
    try:
        return await TLSStream.wrap(
            stream, hostname=address[0], ssl_context=_authorities(), standard_compatible=False
        ), place
    except BaseException:
        await anyio.aclose_forcefully(stream)
        raise


@cache
def _authorities() -> ssl.SSLContext:
    """Loading them holds up the event loop for some 30 ms."""
    return ssl.create_default_context()


def why(error: BaseException) -> str:
    """A few words on a failed connection."""
    while not isinstance(error, TimeoutError) and (cause := error.__cause__):
        error = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause
    return "it did not answer" if isinstance(error, TimeoutError) else str(error) or "it hung up"
