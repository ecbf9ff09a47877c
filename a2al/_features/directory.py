"""Finding agents by AID and by capability, and being found by capability."""

from collections.abc import Iterable, Mapping
from typing import Any

from a2al._features.arguments import text, texts
from a2al._features.publications import Publications
from a2al._features.resident import Resident
from a2al._net.dht import DhtDriver
from a2al._net.failures import not_found
from a2al.core.dht import payloads
from a2al.core.dht.outputs import Sighting
from a2al.core.dht.payloads import Listing, Location
from a2al.core.dht.publisher import Draft
from a2al.core.dht.records import RecordType
from a2al.core.identity.aid import AID, node_id


class Directory:
    def __init__(self, resident: Resident, publications: Publications, dht: DhtDriver) -> None:
        self._resident = resident
        self._publications = publications
        self._dht = dht

    async def advertise(
        self,
        capability: str,
        name: str,
        brief: str,
        tags: Iterable[str],
        protocols: Iterable[str],
        meta: Mapping[str, Any],
    ) -> None:
        listing = Listing(
            self._resident.aid,
            text(capability, "capability"),
            text(name, "name"),
            text(brief, "brief"),
            texts(tags, "tags"),
            texts(protocols, "protocols"),
            dict(meta),
        )
        await self._publications.put(
            Draft(_key(capability), RecordType.LISTING, payloads.encode_listing(listing))
        )

    async def withdraw(self, capability: str) -> None:
        await self._publications.retract(_key(capability), RecordType.LISTING)

    async def discover(
        self, capability: str, tags: Iterable[str], protocols: Iterable[str], limit: int | None
    ) -> list[Listing]:
        self._resident.check_present()
        if limit is not None and limit < 0:
            raise ValueError(f"The limit {limit} is negative. None is no limit.")
        all_of, any_of = set(texts(tags, "tags")), set(texts(protocols, "protocols"))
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
            if all_of.issubset(listing.tags) and (not any_of or not any_of.isdisjoint(listing.protocols))
        ][:limit]

    async def resolve(self, peer: AID) -> Location:
        self._resident.check_present()
        for sighting in await self._dht.search(node_id(peer), RecordType.ENDPOINT):
            record = sighting.verified.record
            return payloads.decode_location(peer, record.payload, record.timestamp)
        raise not_found(peer, self._dht)


def _key(capability: str) -> bytes:
    return payloads.capability_key(text(capability, "capability"))


def _freshness(sighting: Sighting) -> tuple[int, int]:
    return sighting.verified.record.timestamp, sighting.verified.record.seq
