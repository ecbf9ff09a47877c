"""Where a hub is, and what is said to it and through it. None of it is authenticated."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self, TypeVar

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.addresses import Address, as_ip, format_address, parse_address
from a2al.core.arguments import quoted
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256

T = TypeVar("T")

SUBPROTOCOL = "a2al.ice.v1"
MESSAGE_BYTES_MAX = 32_768
TEXT_MAX = 256
FRAGMENT_BYTES_MAX = 32  # each of our checks repeats it, to addresses that the peer chose
PUNCH_ADDRESSES_MAX = 3
HUBS_HELD = 2
HUBS_CALLED_MAX = 4
URL_MAX = 80  # a record has room for two, one of them twice
_TLS_PORTS = (443, 8443)
_URL = re.compile(r"(wss?)://(\[[^\]]*\]|[\w.-]+)(:[0-9]+)?(?:/.*)?", re.ASCII | re.IGNORECASE)
_CANDIDATE = re.compile(
    r"(?:candidate:)?\S+ 1 udp ([0-9]{1,10}) (\S+) ([0-9]{1,5}) typ (\w+)(?: .*)?", re.IGNORECASE
)


@frozen
class Hub:
    """The host of `address` may be a name."""

    address: Address
    tls: bool

    @classmethod
    def at(cls, address: Address) -> Self:
        """The hub of the node at this address."""
        return cls(address, address[1] in _TLS_PORTS)

    @classmethod
    def parse(cls, url: str) -> Self:
        if found := _URL.fullmatch(url.strip()):
            tls = found[1].lower() == "wss"
            with suppress(ValueError):
                hub = cls(parse_address(found[2].lower() + (found[3] or (":443" if tls else ":80"))), tls)
                format_address(hub.address).encode("idna")  # as the Host header will be
                if hub.address[1] and len(hub.url) <= URL_MAX:
                    return hub
        raise ValueError(
            f"{quoted(url)} is not a hub's URL of up to {URL_MAX} characters. Write it like "
            "ws://192.0.2.7:4121 or wss://hub.example.org."
        )

    @property
    def url(self) -> str:
        return f"{'wss' if self.tls else 'ws'}://{format_address(self.address)}"


def read_hubs(urls: Iterable[object], most: int = HUBS_CALLED_MAX) -> tuple[Hub, ...]:
    """Those of a peer's URLs that can be read."""
    hubs: dict[Hub, None] = {}
    for url in urls:
        with suppress(ValueError):
            if isinstance(url, str) and len(hubs) < most:
                hubs[Hub.parse(url)] = None
    return tuple(hubs)


def room_of(one: AID, other: AID) -> str:
    return sha256("\n".join(sorted([str(one), str(other)])).encode()).hex()[:32]


@frozen
class Register:
    name: str


@frozen
class Registered:
    pass


@frozen
class Incoming:
    room: str
    caller: str
    target: str


@frozen
class NoAgent:
    pass


@frozen
class Credentials:
    fragment: str
    password: str = field(repr=False)


@frozen
class Candidate:
    """`kind` is `host`, `srflx`, `prflx` or `relay`."""

    address: Address
    kind: str
    priority: int


@frozen
class NoMoreCandidates:
    pass


@frozen
class PunchOffer:
    """`punch-init`, or with `is_answer` the `punch-ack` that repeats its `stamp`."""

    addresses: tuple[Address, ...]
    nat_type: int
    stamp: int
    is_answer: bool


@frozen
class PunchGo:
    pass


Word = (
    Register
    | Registered
    | Incoming
    | NoAgent
    | Credentials
    | Candidate
    | NoMoreCandidates
    | PunchOffer
    | PunchGo
)
_BARE: dict[str, Word] = {
    "ack": Registered(),
    "noagent": NoAgent(),
    "eoc": NoMoreCandidates(),
    "punch-go": PunchGo(),
}


def encode(word: Word) -> bytes:
    fields: dict[str, object]
    match word:
        case Register(name):
            fields = {"t": "reg", "a": name}
        case Incoming(room, caller, target):
            fields = {"t": "incoming", "r": room, "f": caller, "g": target}
        case Credentials(fragment, password):
            fields = {"t": "cred", "u": fragment, "p": password}
        case Candidate((host, port), kind, priority):
            base = "" if kind == "host" else f" raddr {'::' if ':' in host else '0.0.0.0'} rport {port}"
            fields = {"t": "cand", "c": f"{priority} 1 udp {priority} {host} {port} typ {kind}{base}"}
        case PunchOffer(addresses, nat_type, stamp, is_answer):
            fields = {"t": "punch-ack" if is_answer else "punch-init", "ts": stamp, "nt": nat_type}
            fields["addrs"] = [format_address(address) for address in addresses]
        case _:
            fields = {"t": next(name for name, bare in _BARE.items() if bare == word)}
    return cbor.encode({key: value for key, value in fields.items() if value})


def decode(data: bytes) -> Word | None:
    """None for whatever is unknown, malformed or of no use, all of which is ignored."""
    with suppress(Malformed):
        if isinstance(fields := cbor.decode(data), dict):
            return _read(fields)
    return None


def _read(fields: dict[Any, Any]) -> Word | None:
    match kind := _text(fields, "t"):
        case "reg":
            return Register(_text(fields, "a"))
        case "incoming":
            return Incoming(_get(fields, "r", ""), _text(fields, "f"), _text(fields, "g"))
        case "cred":
            if len((fragment := _text(fields, "u")).encode()) > FRAGMENT_BYTES_MAX:
                return None
            return Credentials(fragment, _text(fields, "p"))
        case "cand":
            found = _CANDIDATE.fullmatch(_text(fields, "c"))
            if not found or not (host := as_ip(found[2].partition("%")[0])) or int(found[3]) > 65535:
                return None
            return Candidate((host, int(found[3])), found[4].lower(), int(found[1]))
        case "punch-init" | "punch-ack":
            addresses = _ips(_get(fields, "addrs", list[object]())[:PUNCH_ADDRESSES_MAX])
            return PunchOffer(addresses, _get(fields, "nt", 0), _get(fields, "ts", 0), kind == "punch-ack")
    return _BARE.get(kind)


def _ips(texts: list[Any]) -> tuple[Address, ...]:
    addresses = []
    for text in texts:
        with suppress(TypeError, ValueError):
            if as_ip((address := parse_address(text))[0]):
                addresses.append(address)
    return tuple(addresses)


def _get(fields: dict[Any, Any], key: str, default: T) -> T:
    value = fields.get(key)
    return value if isinstance(value, type(default)) else default


def _text(fields: dict[Any, Any], key: str) -> str:
    if not 0 < len(value := _get(fields, key, "")) <= TEXT_MAX:
        raise Malformed(f"{key} is missing or too long")
    return value
