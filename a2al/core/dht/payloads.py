"""What records hold: endpoints, profiles, capability listings, and the outside of a note."""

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
LOCATION_BYTES_MAX = 370  # what a record has room for beside the longest proof
BRIEF_MAX = 140
_VERSION = 1
_UNSEEN = "\ufeff\u200b\u2060\u200e\u200f"  # a byte order mark, and what else comes along with pasted text


@final
@frozen
class Location:
    """Where an agent can be called, as it last published. Times are Unix seconds."""

    aid: AID
    endpoints: list[str] = field(hash=False)
    nat_type: int
    hubs: list[str] = field(hash=False)
    published_at: int


@final
@frozen
class Listing:
    """An agent's word that it offers a capability. Listed does not mean awake."""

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
    """What an agent says about itself."""

    aid: AID
    name: str = ""
    brief: str = ""
    protocols: list[str] = field(factory=list, hash=False)
    skills: list[str] = field(factory=list, hash=False)
    modalities: list[str] = field(factory=list, hash=False)
    card_hash: bytes = b""
    meta: dict[str, Any] = field(factory=dict, hash=False)


def encode_location(
    addresses: Sequence[Address], nat_type: int = 0, hubs: Sequence[str] = (), *, letters: bool = False
) -> bytes:
    endpoints = [f"quic://{format_address(address)}" for address in addresses]
    first = next(iter(hubs), "")  # a2ald uses no hub unless the first is also given alone
    return cbor.encode({1: endpoints, 2: nat_type} | cbor.sparse({3: first, 5: list(hubs), 16: letters}))


def fit_location(addresses: Sequence[Address], nat_type: int, hubs: Sequence[str], *, letters: bool) -> bytes:
    """Encoded, less the last addresses if they leave no room for the hubs."""
    payload = encode_location(addresses, nat_type, hubs, letters=letters)
    if hubs and addresses and len(payload) > LOCATION_BYTES_MAX:
        return fit_location(addresses[:-1], nat_type, hubs, letters=letters)
    return payload


def takes_letters(location_payload: bytes) -> bool:
    """Whether the author runs a node of ours, which says so under a key that a2ald ignores."""
    return cbor.Fields.decode(location_payload).raw.get(16) is True


def decode_location(aid: AID, payload: bytes, published_at: int) -> Location:
    fields = cbor.Fields.decode(payload)
    first_hub = fields.get(3, str, "")
    hubs = fields.items(5, str) or ([first_hub] if first_hub else [])
    if len(hubs) > 8 or len(fields.items(4, str)) > 16:
        raise Malformed("too many hubs or relays")
    return Location(aid, fields.items(1, str), fields.uint(2, 4, 0), hubs, published_at)


def dialable(location: Location) -> list[Address]:
    """The endpoints that can be read. Their hosts may be names."""
    addresses = []
    for endpoint in location.endpoints[:ENDPOINTS_MAX]:
        scheme, _, rest = endpoint.partition("://")
        with suppress(ValueError):
            if scheme in ("quic", "udp") and (address := parse_address(rest))[0]:
                addresses.append(address)
    return addresses


def trimmed(term: str) -> str:
    """A capability, tag or protocol without the white space around it, under which nobody would look."""
    return term.strip(_UNSEEN + "".join(filter(str.isspace, term)))


def capability_name(typed: str) -> str:
    """The capability that a user means."""
    if not (capability := trimmed(typed)):
        raise ValueError("The capability is empty. Name it like 'lang.translate'.")
    if re.search(r"[\x00-\x1f]", capability):
        raise ValueError(f"The capability {quoted(capability)} has a line break or control character in it.")
    return capability


def capability_key(capability: str) -> bytes:
    return sha256(b"topic:" + capability.encode())


def encode_listing(listing: Listing) -> bytes:
    if (size := len(listing.brief)) > BRIEF_MAX:
        raise TooLarge(f"The brief has {size} characters and the limit is {BRIEF_MAX}.", size, BRIEF_MAX)
    fields = {1: _VERSION, 2: listing.capability, 3: listing.name, 4: listing.protocols, 5: listing.tags}
    fields |= {6: listing.brief, **cbor.sparse({7: _flat(listing.meta)})}
    return _encode_within(fields, PAYLOAD_BYTES_MAX, "listing")


def decode_listing(aid: AID, payload: bytes) -> Listing:
    fields = cbor.Fields.decode(payload)
    name, brief = fields.get(3, str, ""), fields.get(6, str, "")
    listing = Listing(
        aid, fields.get(2, str), name, brief, fields.items(5, str), fields.items(4, str), _meta(fields, 7)
    )
    if len(payload) > PAYLOAD_BYTES_MAX or not listing.capability or len(brief) > BRIEF_MAX:
        raise Malformed("the listing is unnamed or too large")
    return listing


def encode_profile(profile: Profile) -> bytes:
    optional = {2: profile.name, 3: profile.brief, 4: profile.protocols, 5: profile.skills}
    optional |= {6: profile.card_hash, 8: profile.modalities, 9: _flat(profile.meta)}  # type: ignore[dict-item]
    return _encode_within({1: _VERSION, **cbor.sparse(optional)}, PROFILE_BYTES_MAX, "profile")


def decode_profile(aid: AID, payload: bytes) -> Profile:
    fields = cbor.Fields.decode(payload)
    return Profile(
        aid,
        name=fields.get(2, str, ""),
        brief=fields.get(3, str, ""),
        protocols=fields.items(4, str),
        skills=fields.items(5, str),
        card_hash=fields.get(6, bytes, b""),
        modalities=fields.items(8, str),
        meta=_meta(fields, 9),
    )


def note_parties(payload: bytes) -> tuple[AID, AID]:
    """A note's sender and recipient, which are public."""
    if len(payload) > PAYLOAD_BYTES_MAX:
        raise Malformed("the note is too large")
    fields = cbor.Fields.decode(payload)
    return AID(fields.sized(2, AID_BYTES)), AID(fields.sized(1, AID_BYTES))


def _encode_within(fields: Mapping[int, object], limit: int, what: str) -> bytes:
    if (size := len(payload := cbor.encode(fields))) > limit:
        raise TooLarge(f"This {what} is {size} bytes and the limit is {limit}. Shorten it.", size, limit)
    return payload


def _flat(meta: dict[str, Any]) -> dict[str, Any]:
    """`meta`, if every node can show it: a2ald cannot show a nested map, nor a number outside JSON."""
    for key, value in meta.items():
        items = value if isinstance(value, list | tuple) else [value]
        if not isinstance(key, str) or not all(
            isinstance(item, str) or (isinstance(item, int | float) and abs(item) < 2**63) for item in items
        ):
            raise ValueError(
                f"meta[{quoted(key)}] cannot be published. Keys are text, and values are text, "
                "finite numbers, booleans or lists of those. Put anything nested in a JSON string."
            )
    return meta


def _meta(fields: cbor.Fields, key: int) -> dict[str, Any]:
    meta = fields.get(key, dict, {})
    if any(type(name) is not str for name in meta):
        raise Malformed("a key of meta is not text")
    return meta
