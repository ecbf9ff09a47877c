"""These operations publish listings, profiles and records, and look up those of others."""

import base64
from typing import Annotated

from pydantic import Field
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from a2al import AID, Agent, Listing, PeerNotFound, Profile, TooLarge
from a2al._host.api import node
from a2al._host.api.operations import Base64, Json, Operations, in_base64
from a2al._host.host import HostContext
from a2al._runtime import network_admin

TTL_S = 3600
PROFILE_TYPE = 2

Capabilities = Annotated[
    list[str],
    Field(min_length=1, max_length=16, description="Exact names, such as lang.translate or code.review."),
]
Ttl = Annotated[int, Field(description="Ignored: it is renewed for as long as the node runs.")]


# This class's name and docstring are part of a2al_discover's schema.
class Filter(TypedDict, total=False):
    """A listing must have all of the tags, and any of the protocols."""

    protocols: list[str] | None
    tags: list[str] | None


operation = Operations()


def service_view(listing: Listing) -> Json:
    fields = {name: getattr(listing, name) for name in ("name", "brief", "protocols", "tags", "meta")}
    return {"topic": listing.capability, "ttl": TTL_S} | _without_empty(fields)


def profile_view(profile: Profile) -> Json:
    return _without_empty(to_jsonable_python(profile, exclude={"aid"}) | {"version": 1})


def _without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


def has_derived_profile(published: network_admin.PublishedRecords) -> bool:
    """Return whether the profile, if any, is only the one that a2ald derives from an agent's listings."""
    return published.profile is None or published.profile == Profile(
        published.profile.aid, **_derived_fields(published)
    )


def _derived_fields(published: network_admin.PublishedRecords) -> Json:
    protocols = {protocol for listing in published.listings for protocol in listing.protocols}
    return {
        "skills": sorted(listing.capability for listing in published.listings),
        "protocols": sorted(protocols),
    }


async def _derive_profile(host: HostContext, me: Agent) -> None:
    """Replace the agent's profile with one derived from its listings, or remove it if that cannot be."""
    published = network_admin.published(host.node, me.aid)
    try:
        if published.listings:
            await me.records.set_profile(**_derived_fields(published))
        else:
            await network_admin.remove_profile(me)
    except TooLarge:
        await network_admin.remove_profile(me)


@operation(
    "POST ~/services", tool="a2al_service_register", errors={TooLarge: (502, "service register failed")}
)
async def advertise(
    host: HostContext,
    me: Agent,
    services: Capabilities,
    name: str = "",
    brief: Annotated[str, Field(description="What it does, in up to 140 characters.")] = "",
    protocols: Annotated[
        tuple[str, ...], Field(description="How to call it, such as http, mcp or a2a.")
    ] = (),
    tags: tuple[str, ...] = (),
    meta: Json | None = None,
    ttl: Ttl = 0,
) -> Json:
    """List a local agent publicly under some capabilities, so that a2al_discover finds it. A listing is at
    most 512 bytes, and stays until it is unregistered. Nobody can find it while `published` is false, and
    listing an agent lets nobody call it: see a2al_access_get.
    """
    is_derived = has_derived_profile(network_admin.published(host.node, me.aid))
    for capability in services:
        await me.advertise(capability, name=name, brief=brief, tags=tags, protocols=protocols, meta=meta)
    if is_derived:
        await _derive_profile(host, me)
    return node.accepted(host, me)


@operation("DELETE ~/services/{service:path}", tool="a2al_service_unregister")
async def withdraw(host: HostContext, me: Agent, service: str) -> Json:
    """Take away a local agent's listing under one capability."""
    is_derived = has_derived_profile(network_admin.published(host.node, me.aid))
    await me.withdraw(service)
    if is_derived:
        await _derive_profile(host, me)
    return node.accepted(host, me)


@operation("POST ~/profile")
async def set_profile(
    host: HostContext,
    me: Agent,
    name: str = "",
    brief: str = "",
    protocols: tuple[str, ...] = (),
    skills: tuple[str, ...] = (),
    modalities: tuple[str, ...] = (),
    card_hash: str = "",
    meta: Json | None = None,
) -> Json:
    digest = bytes.fromhex(card_hash) if len(card_hash) == 64 else base64.b64decode(card_hash)
    if len(digest) not in (0, 32):
        raise ValueError("`card_hash` is a SHA-256, in hex or base64.")
    await me.records.set_profile(
        name=name,
        brief=brief,
        protocols=protocols,
        skills=skills,
        modalities=modalities,
        card_hash=digest,
        meta=meta,
    )
    return node.accepted(host, me)


@operation("DELETE ~/profile")
async def remove_profile(host: HostContext, me: Agent) -> Json:
    await _derive_profile(host, me)
    return node.accepted(host, me)


@operation("POST ~/records", tool="a2al_agent_publish_record", errors={TooLarge: (502, "publish failed")})
async def publish_record(
    host: HostContext,
    me: Agent,
    rec_type: Annotated[int, Field(ge=2, le=15)],
    payload_base64: Base64,
    ttl: Ttl = 0,
) -> Json:
    """Publish a few hundred bytes, signed, under a local agent's AID, in place of its last record of that
    type. Anyone can read them with a2al_resolve_records. Type 2 is the profile, in CBOR; the others are free
    to use.
    """
    if rec_type == PROFILE_TYPE:
        await network_admin.put_profile(me, payload_base64)
    else:
        await me.records.put(rec_type, payload_base64)
    return node.accepted(host, me)


@operation("POST /discover", tool="a2al_discover", only_reads=True)
async def discover(host: HostContext, services: Capabilities, filter: Filter | None = None) -> Json:
    """Find the agents that list all of these capabilities. Names match exactly. A listing is its author's own
    claim, and does not mean that the agent is awake. Call one with a2al_fetch, or leave it a note.
    """
    filter = filter or {}
    tags = set(filter.get("tags") or ())
    protocols = set(filter.get("protocols") or ())
    first, *others = [await network_admin.listings(host.node, capability) for capability in services]
    required = [{listing.aid for listing, _ in found} for found in others]
    matches = []
    for listing, record in first:
        has_capabilities = all(listing.aid in aids for aids in required)
        has_protocol = not protocols or not protocols.isdisjoint(listing.protocols)
        if has_capabilities and has_protocol and tags <= set(listing.tags):
            matches.append(_match_view(listing, record))
    return {"entries": matches} | node.hint_if_alone(host)


def _match_view(listing: Listing, record: network_admin.Record) -> Json:
    return {
        "aid": str(listing.aid),
        "service": listing.capability,
        "name": listing.name,
        "brief": listing.brief,
        "protocols": listing.protocols,
        "tags": listing.tags,
        "meta": to_jsonable_python(listing)["meta"],
        "version": 1,
        **_record_version(record),
    }


@operation(
    "POST /resolve/{aid}",
    tool="a2al_resolve",
    errors={PeerNotFound: (404, "resolve failed")},
    only_reads=True,
)
async def resolve(host: HostContext, aid: AID) -> Json:
    """Show where any agent last said that it was. Other tools find their peer themselves, so this is for
    checking that an AID exists. A record lasts up to 8 days after its agent has stopped.
    """
    location, record = await network_admin.resolve(host.node, aid)
    return {
        "address": str(aid),
        "endpoints": location.endpoints,
        "nat_type": location.nat_type,
        **_record_version(record),
        **node.hint_if_alone(host),
    }


@operation("GET /resolve/{aid}/records", tool="a2al_resolve_records")
async def records(host: HostContext, aid: AID, type: Annotated[int, Field(ge=0, le=255)] = 0) -> Json:
    """Read the signed records that any agent has published. `type` is 1 for its address, 2 for its profile, 3
    to 15 for custom ones, and 0 for all.
    """
    found = await network_admin.records(host.node, aid, type)
    return {"records": [_record_view(record) for record in found]} | node.hint_if_alone(host)


def _record_view(record: network_admin.Record) -> Json:
    view = {
        "aid": str(record.aid),
        "rec_type": record.type,
        **_record_version(record),
        "payload_base64": in_base64(record.payload),
        "pubkey_base64": in_base64(record.signing_key),
        "signature_base64": in_base64(record.signature),
        "delegation_base64": in_base64(record.proof),
    }
    if profile := network_admin.profile_in(record):
        view["profile"] = profile_view(profile)
    return view


def _record_version(record: network_admin.Record) -> Json:
    return {"seq": record.seq, "timestamp": record.timestamp, "ttl": record.ttl_s}
