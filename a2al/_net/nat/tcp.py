"""Connecting to a hub or to a TURN server, by name and with TLS where it has those."""

import ssl
from contextlib import suppress
from functools import cache

import anyio
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from a2al._net.seeds import resolve
from a2al.core.addresses import Address, Scope, scope
from a2al.core.nat.calls import may_follow_to_server
from a2al.transports import Transport

NEXT_IP_S = 2.0  # for one of a host's IPs to accept, if it has more


class ForbiddenAddress(OSError):
    """A peer named an address that it may not send us to."""


async def locate(
    transport: Transport, address: Address, source_scope: Scope, *, may_be_public: bool = True
) -> list[Address]:
    """Look up a host, and return the addresses that we may connect to, IPv4 first, or raise `OSError`.

    `source_scope` is the scope of whoever named the host. What the user named has `Scope.MACHINE`.
    """
    found = await resolve([address], transport)
    if not found:
        raise OSError(f"{address[0]} cannot be looked up")
    allowed = [one for one in found if may_follow_to_server(one, source_scope)]
    if not allowed:
        raise ForbiddenAddress("it is a private address, named by a peer that is outside")
    if not may_be_public:
        allowed = [one for one in allowed if scope(one[0]) is not Scope.PUBLIC]
    if not allowed:
        raise ForbiddenAddress(
            "it is on the internet, and our seeds are not; to use it, name it in `hubs` or add a public seed"
        )
    return sorted(allowed, key=lambda one: ":" in one[0])


async def connect(
    transport: Transport, address: Address, source_scope: Scope, *, tls: bool, may_be_public: bool = True
) -> tuple[ByteStream, Address]:
    """Connect to a host, and return the stream and the IP address that it leads to.

    With `tls`, the certificate is checked against the system's authorities.
    """
    candidates = await locate(transport, address, source_scope, may_be_public=may_be_public)
    stream, reached = await _connect_to_first(transport, candidates)
    if not tls:
        return stream, reached
    try:
        encrypted = await TLSStream.wrap(
            stream, hostname=address[0], ssl_context=_client_context(), standard_compatible=False
        )
    except BaseException:
        await anyio.aclose_forcefully(stream)
        raise
    return encrypted, reached


async def _connect_to_first(transport: Transport, addresses: list[Address]) -> tuple[ByteStream, Address]:
    """Try each in turn. The last has as long as the caller allows, and its error is the one raised."""
    *others, last = addresses
    for address in others:
        with suppress(OSError), anyio.fail_after(NEXT_IP_S):
            return await transport.connect_tcp(address), address
    return await transport.connect_tcp(last), last


@cache
def _client_context() -> ssl.SSLContext:
    """It is made once, because loading the authorities holds up the event loop for some 30 ms."""
    return ssl.create_default_context()


def describe_failure(error: BaseException) -> str:
    """Say in a few words why a connection failed, by the first cause of the error."""
    while not isinstance(error, TimeoutError) and error.__cause__:
        cause = error.__cause__
        error = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause
    if isinstance(error, TimeoutError):
        return "it did not answer"
    return str(error) or "it hung up"
