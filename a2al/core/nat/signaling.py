"""The address of a hub, and the signals that are sent to it and through it.

Each signal is a CBOR map in one WebSocket message. On a hub's `/signal` path, a node registers its agents and
is told of calls. On `/ice`, two nodes share a signaling session, and the hub copies the signals of each to
the other. None of this is authenticated.
"""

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
from a2al.core.nat.stun import TRANSACTION_BYTES

T = TypeVar("T")

SUBPROTOCOL = "a2al.ice.v1"
MESSAGE_BYTES_MAX = 32_768
TEXT_MAX = 256
FRAGMENT_BYTES_MAX = 32  # each of our checks repeats it, to addresses that the peer chose
PUNCH_ADDRESSES_MAX = 3
HUBS_HELD = 2  # that a node is registered at
HUBS_CALLED_MAX = 4  # of those that one record or invite names
URL_MAX = 80  # a record has the capacity for two, one of them twice
_TLS_PORTS = (443, 8443)
_URL = re.compile(r"(wss?)://(\[[^\]]*\]|[\w.-]+)(:[0-9]+)?(?:/.*)?", re.ASCII | re.IGNORECASE)
_CANDIDATE = re.compile(
    r"(?:candidate:)?\S+ 1 udp ([0-9]{1,10}) (\S+) ([0-9]{1,5}) typ (\w+)(?: .*)?", re.IGNORECASE
)


@frozen
class Hub:
    """Where to find a hub, which is a signaling server.

    Attributes:
        address: Its host, which may be a name, and its TCP port.
        tls: Whether it is reached over TLS.
    """

    address: Address
    tls: bool

    @classmethod
    def at(cls, address: Address) -> Self:
        """Give the hub of the node at an address. TLS is expected at ports 443 and 8443.

        Args:
            address: The node's UDP address. Its hub has the same port number, on TCP.
        """
        return cls(address, address[1] in _TLS_PORTS)

    @classmethod
    def parse(cls, url: str) -> Self:
        """Read a hub's URL.

        Args:
            url: A `ws://` or `wss://` URL. Its path is ignored.

        Raises:
            ValueError: It is not such a URL, or is too long for a record.
        """
        if found := _URL.fullmatch(url.strip()):
            scheme, host, port = found.groups()
            tls = scheme.lower() == "wss"
            default_port = ":443" if tls else ":80"
            with suppress(ValueError):
                hub = cls(parse_address(host.lower() + (port or default_port)), tls)
                format_address(hub.address).encode("idna")  # as the Host header will be
                if hub.address[1] and len(hub.url) <= URL_MAX:
                    return hub
        raise ValueError(
            f"{quoted(url)} is not a hub's URL of up to {URL_MAX} characters. Write it like "
            "ws://192.0.2.7:4121 or wss://hub.example.org."
        )

    @property
    def url(self) -> str:
        """Its URL, with the port and no path."""
        return f"{'wss' if self.tls else 'ws'}://{format_address(self.address)}"


def read_hubs(urls: Iterable[object], most: int = HUBS_CALLED_MAX) -> tuple[Hub, ...]:
    """Read the hub URLs that a peer gave, and skip repeats and any that are malformed."""
    hubs: dict[Hub, None] = {}
    for url in urls:
        with suppress(ValueError):
            if isinstance(url, str) and len(hubs) < most:
                hubs[Hub.parse(url)] = None
    return tuple(hubs)


def session_id_of(one: AID, other: AID) -> str:
    """Name the signaling session of two agents. It is the same whichever of them calls."""
    return sha256("\n".join(sorted([str(one), str(other)])).encode()).hex()[:32]


@frozen
class Register:
    """Asks a hub to tell this socket of calls to an agent. `name` is the agent's AID, as text."""

    name: str


@frozen
class Registered:
    """A hub's acknowledgement of one `Register`."""


@frozen
class Incoming:
    """A hub's notice that `caller` is waiting for `target` in a signaling session."""

    session_id: str
    caller: str
    target: str


@frozen
class PunchRequest:
    """A hub's notice that `caller` has asked `target` for a punch over UDP. Only our own nodes know it.

    `address` is where the hub saw the caller, and `transaction` is the id of its STUN request.
    """

    caller: str
    target: str
    address: Address
    transaction: bytes


@frozen
class NoAgent:
    """A hub's answer to a caller whose target is not registered there."""


@frozen
class IceCredentials:
    """One end's ICE username fragment and password. They are its first signal in a session."""

    fragment: str
    password: str = field(repr=False)


@frozen
class Candidate:
    """An address at which the sender may be reached. `kind` is `host`, `srflx`, `prflx` or `relay`."""

    address: Address
    kind: str
    priority: int


@frozen
class NoMoreCandidates:
    """Says that the sender has sent all its candidates."""


@frozen
class PunchOffer:
    """The addresses that the other end should dial in a hole punch.

    On the wire it is `punch-init`, or with `is_answer` the `punch-ack` that repeats that one's `stamp`.
    """

    addresses: tuple[Address, ...]
    nat_type: int
    stamp: int
    is_answer: bool


@frozen
class PunchGo:
    """Tells the callee to dial the caller's addresses now."""


Signal = (
    Register
    | Registered
    | Incoming
    | PunchRequest
    | NoAgent
    | IceCredentials
    | Candidate
    | NoMoreCandidates
    | PunchOffer
    | PunchGo
)


@frozen
class SendSignal:
    """An output of a machine: send this signal to the peer, through the hub."""

    signal: Signal


_WITHOUT_FIELDS: dict[str, Signal] = {
    "ack": Registered(),
    "noagent": NoAgent(),
    "eoc": NoMoreCandidates(),
    "punch-go": PunchGo(),
}


def encode(signal: Signal) -> bytes:
    """Encode a signal. Fields that are empty or zero are left out."""
    fields: dict[str, object]
    match signal:
        case Register(name):
            fields = {"t": "reg", "a": name}
        case Incoming(session_id, caller, target):
            fields = {"t": "incoming", "r": session_id, "f": caller, "g": target}
        case PunchRequest(caller, target, address, transaction):
            fields = {"t": "punch-req", "f": caller, "g": target, "addr": format_address(address)}
            fields["id"] = transaction
        case IceCredentials(fragment, password):
            fields = {"t": "cred", "u": fragment, "p": password}
        case Candidate((host, port), kind, priority):
            text = f"{priority} 1 udp {priority} {host} {port} typ {kind}"
            if kind != "host":  # the syntax asks for the address behind it, which we do not reveal
                unspecified = "::" if ":" in host else "0.0.0.0"
                text += f" raddr {unspecified} rport {port}"
            fields = {"t": "cand", "c": text}
        case PunchOffer(addresses, nat_type, stamp, is_answer):
            fields = {"t": "punch-ack" if is_answer else "punch-init", "ts": stamp, "nt": nat_type}
            fields["addrs"] = [format_address(address) for address in addresses]
        case _:
            fields = {"t": next(name for name, known in _WITHOUT_FIELDS.items() if known == signal)}
    return cbor.encode({key: value for key, value in fields.items() if value})


def decode(data: bytes) -> Signal | None:
    """Decode a signal. Return None for whatever is unknown, malformed or of no use, which is ignored."""
    with suppress(Malformed):
        fields = cbor.decode(data)
        if isinstance(fields, dict):
            return _read(fields)
    return None


def _read(fields: dict[Any, Any]) -> Signal | None:
    kind = _text(fields, "t")
    match kind:
        case "reg":
            return Register(_text(fields, "a"))
        case "incoming":
            return Incoming(_get(fields, "r", ""), _text(fields, "f"), _text(fields, "g"))
        case "punch-req":
            return _read_punch_request(fields)
        case "cred":
            fragment = _text(fields, "u")
            if len(fragment.encode()) > FRAGMENT_BYTES_MAX:
                return None
            return IceCredentials(fragment, _text(fields, "p"))
        case "cand":
            return _read_candidate(_text(fields, "c"))
        case "punch-init" | "punch-ack":
            addresses = _ips(_get(fields, "addrs", list[object]())[:PUNCH_ADDRESSES_MAX])
            return PunchOffer(addresses, _get(fields, "nt", 0), _get(fields, "ts", 0), kind == "punch-ack")
    return _WITHOUT_FIELDS.get(kind)


def _read_punch_request(fields: dict[Any, Any]) -> PunchRequest | None:
    addresses = _ips([_text(fields, "addr")])
    transaction = _get(fields, "id", b"")
    if not addresses or len(transaction) != TRANSACTION_BYTES:
        return None
    return PunchRequest(_text(fields, "f"), _text(fields, "g"), addresses[0], transaction)


def _read_candidate(text: str) -> Candidate | None:
    """Read a candidate in SDP's syntax. Only UDP at an IP address is of use."""
    found = _CANDIDATE.fullmatch(text)
    if not found:
        return None
    priority, host, port, kind = found.groups()
    ip = as_ip(host.partition("%")[0])
    if not ip or int(port) > 65535:
        return None
    return Candidate((ip, int(port)), kind.lower(), int(priority))


def _ips(texts: list[Any]) -> tuple[Address, ...]:
    """Read addresses, and skip any that is malformed or has a name for its host."""
    addresses = []
    for text in texts:
        with suppress(TypeError, ValueError):
            address = parse_address(text)
            if as_ip(address[0]):
                addresses.append(address)
    return tuple(addresses)


def _get(fields: dict[Any, Any], key: str, default: T) -> T:
    """The field's value, or `default` if it is missing or of another type than that."""
    value = fields.get(key)
    return value if isinstance(value, type(default)) else default


def _text(fields: dict[Any, Any], key: str) -> str:
    value = _get(fields, key, "")
    if not 0 < len(value) <= TEXT_MAX:
        raise Malformed(f"{key} is missing or too long")
    return value
