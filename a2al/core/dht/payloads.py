"""The payloads of DHT records: an agent's location, its profile, its listings, and the outside of a note."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, final

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.addresses import Address, format_address, parse_address
from a2al.core.arguments import quoted
from a2al.core.errors import Malformed, TooLarge
from a2al.core.identity.aid import AID, AID_BYTES
from a2al.core.identity.hashes import sha256

ENDPOINTS_MAX = 8
PAYLOAD_BYTES_MAX = 512  # of a listing or a note
PROFILE_BYTES_MAX = 700
LOCATION_BYTES_MAX = 370  # what fits in a record beside the longest proof
BRIEF_MAX = 140
MAILBOXES_MAX = 3
MAILBOXES_BYTES_MAX = 96  # of their addresses, which fits beside the longest hubs
_HUBS_MAX = 8
_RELAYS_MAX = 16
_VERSION = 1
_INVISIBLE = "\ufeff\u200b\u2060\u200e\u200f"  # a byte order mark, and what else comes with pasted text


@final
@frozen
class Location:
    """Where an agent can be called, as it last published.

    Attributes:
        aid: The agent.
        endpoints: The addresses of its node, as URLs such as `quic://192.0.2.7:4121`.
        nat_type: The protocol's number, from 0 to 4, for the kind of NAT that its node is behind.
        hubs: The URLs of the hubs through which it can be reached behind NAT.
        published_at: When it signed the record, in Unix seconds.
    """

    aid: AID
    endpoints: list[str] = field(hash=False)
    nat_type: int
    hubs: list[str] = field(hash=False)
    published_at: int


@final
@frozen
class Listing:
    """An agent's statement that it offers a capability. An agent that is listed may not be running.

    Attributes:
        aid: The agent.
        capability: The name under which it is listed, such as `lang.translate`.
        name: Its name for people.
        brief: A description of up to 140 characters.
        tags: Terms by which a search can be narrowed.
        protocols: The protocols that its service speaks.
        meta: Anything else that it says, by name.
    """

    aid: AID
    capability: str
    name: str = ""
    brief: str = ""
    tags: list[str] = field(factory=list, hash=False)
    protocols: list[str] = field(factory=list, hash=False)
    meta: dict[str, Any] = field(factory=dict, hash=False)


@final
@frozen
class Profile:
    """What an agent says about itself.

    Attributes:
        aid: The agent.
        name: Its name for people.
        brief: A short description.
        protocols: The protocols that its service speaks.
        skills: What it can do.
        modalities: The kinds of content that it handles.
        card_hash: The hash of its agent card, or empty.
        meta: Anything else that it says, by name.
    """

    aid: AID
    name: str = ""
    brief: str = ""
    protocols: list[str] = field(factory=list, hash=False)
    skills: list[str] = field(factory=list, hash=False)
    modalities: list[str] = field(factory=list, hash=False)
    card_hash: bytes = b""
    meta: dict[str, Any] = field(factory=dict, hash=False)


def encode_location(
    addresses: Sequence[Address],
    nat_type: int = 0,
    hubs: Sequence[str] = (),
    *,
    letters: bool = False,
    mailboxes: Sequence[Address] = (),
) -> bytes:
    """Encode the payload of an endpoint record. `Dht.host` does this itself, for the AIDs that it is given.

    Args:
        addresses: Where the node can be dialled.
        nat_type: The protocol's number for its kind of NAT, as in `Location`.
        hubs: The URLs of the hubs at which it is registered.
        letters: Whether it takes notes and chat messages over a connection, as a full `Node` does.
        mailboxes: The nodes that keep its mail.
    """
    endpoints = [f"quic://{format_address(address)}" for address in addresses]
    first_hub = hubs[0] if hubs else ""  # a2ald uses no hub unless the first is also given alone
    optional = {3: first_hub, 5: list(hubs), 16: letters, 17: letters, 18: write_mailboxes(mailboxes)}
    return cbor.encode({1: endpoints, 2: nat_type} | cbor.sparse(optional))


def fit_location(
    addresses: Sequence[Address],
    nat_type: int,
    hubs: Sequence[str],
    *,
    letters: bool,
    mailboxes: Sequence[Address] = (),
) -> bytes:
    """Encode a location, leaving out its last addresses if the hubs or mailboxes would not fit otherwise."""
    payload = encode_location(addresses, nat_type, hubs, letters=letters, mailboxes=mailboxes)
    if (hubs or mailboxes) and addresses and len(payload) > LOCATION_BYTES_MAX:
        return fit_location(addresses[:-1], nat_type, hubs, letters=letters, mailboxes=mailboxes)
    return payload


def write_mailboxes(addresses: Sequence[Address]) -> str:
    return " ".join(map(format_address, addresses))


def read_mailboxes(text: object) -> tuple[Address, ...]:
    """Parse what `write_mailboxes` gives, skipping what cannot be read or is beyond the limits."""
    if not isinstance(text, str) or len(text) > MAILBOXES_BYTES_MAX:
        return ()
    addresses = []
    for piece in text.split()[:MAILBOXES_MAX]:
        with suppress(ValueError):
            host, port = parse_address(piece)
            if host and port:
                addresses.append((host, port))
    return tuple(dict.fromkeys(addresses))


def named_mailboxes(location_payload: bytes) -> tuple[Address, ...]:
    """The mailboxes that the author names. Their hosts may be names."""
    return read_mailboxes(cbor.Fields.decode(location_payload).raw.get(18))


def takes_letters(location_payload: bytes) -> bool:
    """Whether the author runs a node of this library, which says so under a key that a2ald ignores."""
    return cbor.Fields.decode(location_payload).raw.get(16) is True


def takes_all_letters(location_payload: bytes) -> bool:
    """Whether the author also takes the kinds of letter that release 0.1.0 does not."""
    return cbor.Fields.decode(location_payload).raw.get(17) is True


def decode_location(aid: AID, payload: bytes, published_at: int) -> Location:
    fields = cbor.Fields.decode(payload)
    first_hub = fields.get(3, str, "")
    hubs = fields.items(5, str)
    if first_hub and not hubs:
        hubs = [first_hub]
    if len(hubs) > _HUBS_MAX or len(fields.items(4, str)) > _RELAYS_MAX:
        raise Malformed("too many hubs or relays")
    endpoints = fields.items(1, str)
    nat_type = fields.uint(2, most=4, default=0)
    return Location(aid, endpoints, nat_type, hubs, published_at)


def dialable(location: Location) -> list[Address]:
    """Parse a location's endpoints, skipping those that cannot be read. Their hosts may be names."""
    addresses = []
    for endpoint in location.endpoints[:ENDPOINTS_MAX]:
        scheme, _, rest = endpoint.partition("://")
        if scheme in ("quic", "udp"):
            with suppress(ValueError):
                host, port = parse_address(rest)
                if host:
                    addresses.append((host, port))
    return addresses


def trimmed(term: str) -> str:
    """Strip the white space around a capability, tag or protocol, since nobody would search with it."""
    spaces = "".join(filter(str.isspace, term))
    return term.strip(_INVISIBLE + spaces)


def capability_name(typed: str) -> str:
    """Trim and check a capability that a user gave."""
    capability = trimmed(typed)
    if not capability:
        raise ValueError("The capability is empty. Name it like 'lang.translate'.")
    if re.search(r"[\x00-\x1f]", capability):
        raise ValueError(f"The capability {quoted(capability)} has a line break or control character in it.")
    return capability


def capability_key(capability: str) -> bytes:
    """Give the DHT key under which a capability's listings are stored.

    Args:
        capability: Its exact name, such as `lang.translate`.
    """
    return sha256(b"topic:" + capability.encode())


def encode_listing(listing: Listing) -> bytes:
    """Encode the payload of a listing record.

    Args:
        listing: What to say. Its `aid` is not encoded, since the record gives that.

    Raises:
        TooLarge: The brief is over 140 characters, or the payload is over 512 bytes.
        ValueError: `meta` has a value that is not text, a finite number, a boolean or a list of those.
    """
    size = len(listing.brief)
    if size > BRIEF_MAX:
        raise TooLarge(f"The brief has {size} characters and the limit is {BRIEF_MAX}.", size, BRIEF_MAX)
    _check_meta(listing.meta)
    required = {
        1: _VERSION,
        2: listing.capability,
        3: listing.name,
        4: listing.protocols,
        5: listing.tags,
        6: listing.brief,
    }
    return _encode_within(required | cbor.sparse({7: listing.meta}), PAYLOAD_BYTES_MAX, "listing")


def decode_listing(aid: AID, payload: bytes) -> Listing:
    """Decode the payload of a listing record.

    Args:
        aid: The record's author.
        payload: The record's payload.

    Raises:
        Malformed: The payload is not a listing, or is over a limit.
    """
    fields = cbor.Fields.decode(payload)
    listing = Listing(
        aid,
        name=fields.get(3, str, ""),
        brief=fields.get(6, str, ""),
        capability=fields.get(2, str),
        tags=fields.items(5, str),
        protocols=fields.items(4, str),
        meta=_read_meta(fields, 7),
    )
    if len(payload) > PAYLOAD_BYTES_MAX or not listing.capability or len(listing.brief) > BRIEF_MAX:
        raise Malformed("the listing is unnamed or too large")
    return listing


def encode_profile(profile: Profile) -> bytes:
    """Encode the payload of a profile record.

    Args:
        profile: What to say. Its `aid` is not encoded, since the record gives that.

    Raises:
        TooLarge: The payload is over 700 bytes.
        ValueError: `meta` has a value that is not text, a finite number, a boolean or a list of those.
    """
    _check_meta(profile.meta)
    optional = {
        2: profile.name,
        3: profile.brief,
        4: profile.protocols,
        5: profile.skills,
        6: profile.card_hash,
        8: profile.modalities,
        9: profile.meta,
    }
    return _encode_within({1: _VERSION, **cbor.sparse(optional)}, PROFILE_BYTES_MAX, "profile")


def decode_profile(aid: AID, payload: bytes) -> Profile:
    """Decode the payload of a profile record.

    Args:
        aid: The record's author.
        payload: The record's payload.

    Raises:
        Malformed: The payload is not a profile.
    """
    fields = cbor.Fields.decode(payload)
    return Profile(
        aid,
        name=fields.get(2, str, ""),
        brief=fields.get(3, str, ""),
        protocols=fields.items(4, str),
        skills=fields.items(5, str),
        card_hash=fields.get(6, bytes, b""),
        modalities=fields.items(8, str),
        meta=_read_meta(fields, 9),
    )


def note_parties(payload: bytes) -> tuple[AID, AID]:
    """Read a note's sender and recipient, which are not encrypted."""
    if len(payload) > PAYLOAD_BYTES_MAX:
        raise Malformed("the note is too large")
    fields = cbor.Fields.decode(payload)
    return AID(fields.sized(2, AID_BYTES)), AID(fields.sized(1, AID_BYTES))


def _encode_within(fields: Mapping[int, object], limit: int, what: str) -> bytes:
    payload = cbor.encode(fields)
    size = len(payload)
    if size > limit:
        raise TooLarge(f"This {what} is {size} bytes and the limit is {limit}. Shorten it.", size, limit)
    return payload


def _check_meta(meta: dict[str, Any]) -> None:
    """Refuse what not every node can show: a2ald cannot show a nested map, nor a number outside JSON."""
    for key, value in meta.items():
        items = value if isinstance(value, list | tuple) else [value]
        if not isinstance(key, str) or not all(map(_is_scalar, items)):
            raise ValueError(
                f"meta[{quoted(key)}] cannot be published. Keys are text, and values are text, "
                "finite numbers, booleans or lists of those. Put anything nested in a JSON string."
            )


def _is_scalar(value: object) -> bool:
    if isinstance(value, int | float):
        return abs(value) < 2**63  # which is false of NaN too
    return isinstance(value, str)


def _read_meta(fields: cbor.Fields, key: int) -> dict[str, Any]:
    meta = fields.get(key, dict, {})
    if any(type(name) is not str for name in meta):
        raise Malformed("a key of meta is not text")
    return meta
