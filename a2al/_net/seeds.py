"""The seeds that a node joins by, and the other addresses in its settings: parsing and resolving them."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

import anyio

from a2al.core.addresses import Address, Scope, as_ip, format_address, parse_address, scope
from a2al.core.dht.payloads import (
    ENDPOINTS_MAX,
    LOCATION_BYTES_MAX,
    MAILBOXES_BYTES_MAX,
    MAILBOXES_MAX,
    encode_location,
    write_mailboxes,
)
from a2al.core.nat.signaling import Hub, read_hubs
from a2al.transports import Transport

PUBLIC_NETWORK: Final = "public"
"""As `bootstrap`, joins the public A2AL network, whose seeds and backup nodes are listed in DNS."""

LISTED_MAX = 32  # in one name's TXT records
IPS_PER_HOST_MAX = 4
_PUBLIC_SEEDS = "dns:_a2al-bootstrap.a2al.org"
_PUBLIC_BACKUPS = "dns:_a2al-bootstrap.tngld.net"
_DNS_SEED = re.compile(r"dns:(?![0-9]+$)[\w.-]{1,253}")

logger = logging.getLogger("a2al.dht")


class Seeds:
    """The seeds that a user gave as `bootstrap`, and the addresses that they were last found at.

    Only the public network has backup nodes, so a node of any other looks up no public name.
    """

    def __init__(self, bootstrap: str | Iterable[str]) -> None:
        self.given = sorted({_canonical_seed(seed) for seed in _as_list(bootstrap)})
        self._seeds = [_PUBLIC_SEEDS if seed == PUBLIC_NETWORK else seed for seed in self.given]
        self._backups = [_PUBLIC_BACKUPS] if PUBLIC_NETWORK in self.given else []
        self._found: dict[str, list[Address]] = {}

    @property
    def seeds(self) -> list[Address]:
        return list(dict.fromkeys(address for seed in self._seeds for address in self._found.get(seed, [])))

    @property
    def backups(self) -> list[Address]:
        return [address for name in self._backups for address in self._found.get(name, [])]

    @property
    def names(self) -> list[str]:
        """Everything that is to be looked up, seeds and backups alike."""
        return self._seeds + self._backups

    def hub_at(self, address: Address) -> Hub:
        """Give the hub at a node's address. Under TLS a seed's goes by its name, as its certificate would."""
        hub = Hub.at(address)
        if hub.tls:
            for seed, addresses in self._found.items():
                if address in addresses and not _DNS_SEED.fullmatch(seed):
                    return next(iter(read_hubs([f"wss://{seed}"])), hub)
        return hub

    async def look_up(self, seed: str, transport: Transport) -> None:
        """Refresh one of `names`. If that fails, what it last gave is kept."""
        try:
            if _DNS_SEED.fullmatch(seed):
                addresses = _read_txt(await transport.resolve_txt(seed.removeprefix("dns:")))
            else:
                addresses = [parse_address(seed)]
        except OSError as error:
            logger.info("The seed %s cannot be looked up: %s", seed, error)
            return
        self._found[seed] = await resolve(addresses, transport) or self._found.get(seed, [])


async def resolve(addresses: list[Address], transport: Transport) -> list[Address]:
    """Replace host names by their IP addresses, leaving out the names that have none."""
    ips = {host: [host] if as_ip(host) else [] for host, _ in addresses}

    async def resolve_one(name: str) -> None:
        try:
            ips[name] = await transport.resolve_host(name)
        except OSError as error:
            logger.info("The host %s cannot be looked up: %s", name, error)

    if names := [host for host, found in ips.items() if not found]:
        async with anyio.create_task_group() as group:
            for name in names:
                group.start_soon(resolve_one, name)
    return [(ip, port) for host, port in addresses for ip in ips[host][:IPS_PER_HOST_MAX]]


def announced_addresses(texts: str | Iterable[str]) -> list[Address]:
    """Parse a node's `announce` setting."""
    addresses = [_parse_reachable(text) for text in _as_list(texts)]
    if len(addresses) > ENDPOINTS_MAX or len(encode_location(addresses)) > LOCATION_BYTES_MAX:
        raise ValueError(
            f"`announce` may have {ENDPOINTS_MAX} addresses, of {LOCATION_BYTES_MAX} bytes in all."
        )
    return addresses


def chosen_mailboxes(texts: str | Iterable[str]) -> list[Address]:
    """Parse a node's `mailboxes` setting."""
    if any(re.fullmatch("(0x)?[0-9a-fA-F]{40,42}", text) for text in _as_list(texts)):
        raise ValueError(
            "`mailboxes` takes each mailbox's host:port. AIDs go in the mailbox's `mailbox_for`."
        )
    addresses = list(dict.fromkeys(_parse_reachable(text) for text in _as_list(texts)))
    if len(addresses) > MAILBOXES_MAX or len(write_mailboxes(addresses).encode()) > MAILBOXES_BYTES_MAX:
        raise ValueError(
            f"`mailboxes` may have {MAILBOXES_MAX} addresses, of {MAILBOXES_BYTES_MAX} bytes in all."
        )
    return addresses


def chosen_hubs(urls: str | Iterable[str]) -> list[Hub]:
    """Parse a node's `hubs` setting."""
    return list(dict.fromkeys(map(Hub.parse, _as_list(urls))))


def _as_list(texts: str | Iterable[str]) -> list[str]:
    """Split a setting into addresses. One text may hold several, as a2ald's `--bootstrap` does."""
    items = [texts] if isinstance(texts, str) or not isinstance(texts, Iterable) else list(texts)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"Addresses are text, like '192.0.2.7:4121' or a `node.address`; {texts!r} is not.")
    return [piece for item in items for piece in re.findall(r"[^,;\s]+", item)]


def _parse_reachable(text: str) -> Address:
    host, port = parse_address(text.removeprefix("quic://"))
    if not host or not port or (as_ip(host) and scope(host) is Scope.NOWHERE):
        raise ValueError(f"{text!r} is not a place that can be reached. Give a real host and port.")
    return host, port


def _canonical_seed(seed: str) -> str:
    if seed == PUBLIC_NETWORK or _DNS_SEED.fullmatch(seed):
        return seed
    return format_address(_parse_reachable(seed))


def _read_txt(records: list[str]) -> list[Address]:
    addresses = []
    for piece in _as_list(records):
        with suppress(ValueError):
            addresses.append(_parse_reachable(piece))
    return addresses[:LISTED_MAX]
