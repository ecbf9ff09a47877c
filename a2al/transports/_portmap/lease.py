"""Keeping a mapping in place: finding a router, renewing the lease, and giving the port back."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

import anyio

from a2al._base.forks import Origin
from a2al.core.addresses import Address, Scope, format_address, may_follow, scope
from a2al.transports._portmap.pmp import PmpRouter
from a2al.transports._portmap.upnp import UpnpRouter

LIFETIME_S = 3600
RENEWAL_S = (30.0, 300.0)  # the least, and the most: a router that restarts forgets its mappings
RETRY_S = (15.0, 900.0)  # the first and the longest
INTERFACES_MAX = 4
FAREWELL_S = 1.0

logger = logging.getLogger("a2al.nat")


async def keep_mapped(hosts: Sequence[str], port: int, report: Callable[[Address | None], None]) -> None:
    inside = [(host, port) for host in hosts if ":" not in host and scope(host) is Scope.PRIVATE]
    pause_s = RETRY_S[0]
    while inside:
        began_at = anyio.current_time()
        for kind in (PmpRouter, UpnpRouter):
            for local in inside[:INTERFACES_MAX]:
                try:
                    await _hold(await kind.find(local), port, report)
                except OSError as error:
                    logger.info("%s has no mapping by %s: %s", format_address(local), kind.NAME, error)
        if anyio.current_time() - began_at > RENEWAL_S[1]:  # so one was held
            pause_s = RETRY_S[0]
        await anyio.sleep(pause_s)
        pause_s = min(2 * pause_s, RETRY_S[1])


async def _hold(router: PmpRouter | UpnpRouter, port: int, report: Callable[[Address | None], None]) -> None:
    origin = Origin()
    outside, granted_s = await router.map(port, LIFETIME_S)
    try:
        while may_follow(outside, Scope.PUBLIC):
            report(outside)
            await anyio.sleep(min(max(granted_s / 2, RENEWAL_S[0]), RENEWAL_S[1]))
            outside, granted_s = await router.map(outside[1], LIFETIME_S)
        raise OSError(f"the router's own address, {outside[0]}, is behind another NAT")
    finally:
        report(None)
        if not origin.is_parent:  # which still needs the port
            with anyio.move_on_after(FAREWELL_S, shield=True), suppress(OSError):
                await router.unmap(outside[1])
