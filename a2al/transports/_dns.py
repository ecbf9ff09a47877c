"""Name lookups, by the system's resolver or by name servers that the user gives."""

import socket
from collections.abc import Sequence
from typing import Any

import anyio

from a2al.core.addresses import Address, as_ip

TIMEOUT_S = 5.0


async def resolve_host(name: str, nameservers: Sequence[Address] = ()) -> list[str]:
    """Return the IPs of a host name, without repeats, or raise `OSError`."""
    if ip := as_ip(name):
        return [ip]
    if nameservers:
        found = [record.address for kind in ("A", "AAAA") for record in await _query(name, kind, nameservers)]
    else:
        try:
            found = [info[4][0] for info in await anyio.getaddrinfo(name, None, type=socket.SOCK_DGRAM)]
        except UnicodeError as error:
            raise OSError(f"{name!r} is not a host name") from error
    ips = [as_ip(host) for host in found]
    return list(dict.fromkeys(ip for ip in ips if ip))


async def resolve_txt(name: str, nameservers: Sequence[Address]) -> list[str]:
    """Return the TXT records of a name, each with its strings joined, or raise `OSError`."""
    records = await _query(name, "TXT", nameservers)
    return [b"".join(record.strings).decode(errors="replace") for record in records]


async def _query(name: str, kind: str, nameservers: Sequence[Address]) -> list[Any]:
    # Imported here so that a node which never needs dnspython does not wait for it to load.
    import dns.asyncbackend
    import dns.asyncresolver
    import dns.exception
    import dns.nameserver

    try:
        resolver = dns.asyncresolver.Resolver(configure=not nameservers)
        if nameservers:
            resolver.nameservers = [dns.nameserver.Do53Nameserver(host, port) for host, port in nameservers]
        # The default backend is whichever event loop the process used first.
        backend = dns.asyncbackend.get_backend(dns.asyncbackend.sniff())
        return list(
            await resolver.resolve(name, kind, lifetime=TIMEOUT_S, raise_on_no_answer=False, backend=backend)
        )
    except dns.exception.DNSException as error:
        raise OSError(f"the lookup of {name} failed: {error}") from error
