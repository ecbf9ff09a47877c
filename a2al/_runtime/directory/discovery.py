"""Finding agents by AID and by capability, and being found by capability."""

from collections.abc import Iterable, Mapping
from typing import Any

from a2al._base import arguments
from a2al._base.arguments import text, texts
from a2al._net.dht import DhtDriver
from a2al._net.failures import not_found
from a2al._runtime.context import AgentContext
from a2al._runtime.directory.publications import Publications
from a2al.core.dht import payloads
from a2al.core.dht.outputs import FoundRecord
from a2al.core.dht.payloads import Listing, Location
from a2al.core.dht.publisher import RecordSpec
from a2al.core.dht.records import RecordType
from a2al.core.identity.aid import AID, node_id


class Directory:
    def __init__(self, agent_context: AgentContext, publications: Publications, dht: DhtDriver) -> None:
        self._agent_context = agent_context
        self._publications = publications
        self._dht = dht

    async def advertise(
        self,
        capability: str,
        name: str,
        brief: str,
        tags: Iterable[str],
        protocols: Iterable[str],
        meta: Mapping[str, Any] | None,
    ) -> None:
        listing = Listing(
            self._agent_context.aid,
            _capability(capability),
            text(name, "name"),
            text(brief, "brief"),
            _terms(tags, "tags"),
            _terms(protocols, "protocols"),
            arguments.mapping(meta, "meta"),
        )
        key = payloads.capability_key(listing.capability)
        await self._publications.put(RecordSpec(key, RecordType.LISTING, payloads.encode_listing(listing)))

    async def withdraw(self, capability: str) -> None:
        """A stored listing may have white space in its capability, and is withdrawn by that text."""
        exact = payloads.capability_key(text(capability, "capability"))
        keys = [exact] if self._publications.has(exact, RecordType.LISTING) else []
        if not keys or payloads.trimmed(capability) not in ("", capability):
            keys.append(_key(capability))
        for key in keys:
            await self._publications.retract(key, RecordType.LISTING)

    async def discover(
        self, capability: str, tags: Iterable[str], protocols: Iterable[str], limit: int | None
    ) -> list[Listing]:
        self._agent_context.check_present()
        limit = arguments.limit(limit)
        all_of, any_of = set(_terms(tags, "tags")), set(_terms(protocols, "protocols"))
        # Even with a limit the search runs to its end, since any holder may know of a withdrawal.
        sightings = await self._dht.search(_key(capability), RecordType.LISTING)
        newest_first = sorted(sightings, key=_freshness, reverse=True)
        listings = [
            payloads.decode_listing(record.aid, record.payload)
            for record in (sighting.verified.record for sighting in newest_first)
            if record.type == RecordType.LISTING
        ]
        return [
            listing
            for listing in listings
            if all_of.issubset(map(payloads.trimmed, listing.tags))
            and (not any_of or not any_of.isdisjoint(map(payloads.trimmed, listing.protocols)))
        ][:limit]

    async def resolve(self, peer: AID) -> Location:
        self._agent_context.check_present()
        for sighting in await self._dht.search(node_id(peer), RecordType.ENDPOINT):
            record = sighting.verified.record
            return payloads.decode_location(peer, record.payload, record.timestamp)
        raise not_found(peer, self._dht)


def _capability(typed: str) -> str:
    return payloads.capability_name(text(typed, "capability"))


def _key(typed: str) -> bytes:
    return payloads.capability_key(_capability(typed))


def _terms(typed: Iterable[str], name: str) -> list[str]:
    return [payloads.trimmed(term) for term in texts(typed, name)]


def _freshness(sighting: FoundRecord) -> tuple[int, int]:
    return sighting.verified.record.timestamp, sighting.verified.record.seq
