"""An agent's use of the DHT as a directory: listings, locations, profiles and custom records."""

from collections.abc import Iterable, Mapping
from typing import Any, final

from a2al._base import arguments
from a2al._base.arguments import as_bytes, mapping, quoted, text, texts
from a2al._base.concurrency import with_checkpoints
from a2al._base.forks import OwningProcess
from a2al._net.dht import DhtDriver
from a2al._net.failures import not_found
from a2al._runtime.context import AgentContext
from a2al._runtime.directory.awake import AwakeFilter
from a2al._runtime.directory.publications import Publications
from a2al.core.dht import payloads
from a2al.core.dht.outputs import FoundRecord
from a2al.core.dht.payloads import Listing, Location, Profile
from a2al.core.dht.publisher import RecordSpec
from a2al.core.dht.records import CUSTOM_TYPES, RecordType
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id


class Directory:
    """What lies behind an agent's `advertise`, `withdraw`, `discover` and `resolve`, which document it."""

    def __init__(
        self,
        agent_context: AgentContext,
        publications: Publications,
        dht: DhtDriver,
        awake_filter: AwakeFilter,
    ) -> None:
        self._awake_filter = awake_filter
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
            mapping(meta, "meta"),
        )
        key = payloads.capability_key(listing.capability)
        await self._publications.put(RecordSpec(key, RecordType.LISTING, payloads.encode_listing(listing)))

    async def withdraw(self, capability: str) -> None:
        # A stored listing may have white space around its capability, and is withdrawn by that exact text.
        exact = payloads.capability_key(text(capability, "capability"))
        keys = [exact] if self._publications.has(exact, RecordType.LISTING) else []
        if not keys or payloads.trimmed(capability) not in ("", capability):
            keys.append(_key(capability))
        for key in keys:
            await self._publications.retract(key, RecordType.LISTING)

    async def discover(
        self,
        capability: str,
        tags: Iterable[str],
        protocols: Iterable[str],
        limit: int | None,
        *,
        awake: bool,
    ) -> list[Listing]:
        self._agent_context.check_present()
        limit = arguments.limit(limit)
        wanted_tags = set(_terms(tags, "tags"))
        wanted_protocols = set(_terms(protocols, "protocols"))
        if arguments.flag(awake, "awake"):
            self._agent_context.check_can_sign()
        # Even with a limit the search runs to its end, since any holder may know of a withdrawal.
        results = await self._dht.search(_key(capability), RecordType.LISTING)
        listings = []
        for found in sorted(results, key=_signing_order, reverse=True):
            record = found.verified.record
            if record.type == RecordType.LISTING:  # and not a withdrawal
                listing = payloads.decode_listing(record.aid, record.payload)
                if _matches(listing, wanted_tags, wanted_protocols):
                    listings.append(listing)
        if awake:
            return await self._awake_filter.select(listings, limit)
        return listings[:limit]

    async def resolve(self, peer: AID) -> Location:
        self._agent_context.check_present()
        results = await self._dht.search(node_id(peer), RecordType.ENDPOINT)
        if not results:
            raise not_found(peer, self._dht)
        return results[0].location()


@final
@with_checkpoints
class Records:
    """An agent's profile and custom records, and those of others. It is `agent.records`.

    Records are small, public, signed values that the DHT stores under an agent's AID. The node remembers and
    renews those of its own agents.
    """

    def __init__(self, agent_context: AgentContext, publications: Publications, dht: DhtDriver) -> None:
        self._process = OwningProcess()
        self._agent_context = agent_context
        self._publications = publications
        self._dht = dht

    async def set_profile(
        self,
        *,
        name: str = "",
        brief: str = "",
        protocols: Iterable[str] = (),
        skills: Iterable[str] = (),
        modalities: Iterable[str] = (),
        card_hash: bytes = b"",
        meta: Mapping[str, Any] | None = None,
    ) -> None:
        """Publish what this agent says about itself, in place of its whole earlier profile.

        It returns once the profile is saved, and is with the holders that answer.

        Args:
            name: The agent's name for people.
            brief: A short description.
            protocols: The protocols that its service speaks.
            skills: What it can do.
            modalities: The kinds of content that it handles.
            card_hash: The hash of its agent card.
            meta: Anything else. Values are text, finite numbers, booleans or lists of those.

        Raises:
            TooLarge: The encoded profile is over 700 bytes, or does not fit in a record beside the proof.
            ValueError: `meta` has another kind of value.
            InvalidIdentity: The agent's key has expired or been replaced.
            StorageFailed: It could not be saved.
        """
        profile = Profile(
            self._agent_context.aid,
            text(name, "name"),
            text(brief, "brief"),
            texts(protocols, "protocols"),
            texts(skills, "skills"),
            texts(modalities, "modalities"),
            as_bytes(card_hash, "card_hash"),
            mapping(meta, "meta"),
        )
        await self._put(RecordType.PROFILE, payloads.encode_profile(profile))

    async def profile(self, peer: AID | str) -> Profile | None:
        """Look up an agent's profile.

        Args:
            peer: The agent's AID.

        Returns:
            The profile, or None if none is found that can be read.

        Raises:
            InvalidAID: `peer` is not an AID.
        """
        aid = AID(peer)
        payload = await self._get(aid, RecordType.PROFILE)
        if payload is None:
            return None
        try:
            return payloads.decode_profile(aid, payload)
        except Malformed:
            return None

    async def put(self, type: int, payload: bytes) -> None:
        """Publish a custom record, in place of any of the same type. An agent may have six.

        It returns once the record is saved, and is with the holders that answer.

        Args:
            type: A number from 3 to 15.
            payload: The content, which anyone can read.

        Raises:
            TooLarge: The payload does not fit in a record, or this would be the agent's seventh type.
            ValueError: The type is out of range, or the payload is empty.
            InvalidIdentity: The agent's key has expired or been replaced.
            StorageFailed: It could not be saved.
        """
        payload = as_bytes(payload, "payload")
        if not payload:
            raise ValueError("The payload is empty, which is how a removed record looks. Use `remove`.")
        await self._put(_custom_type(type), payload)

    async def get(self, peer: AID | str, type: int) -> bytes | None:
        """Look up an agent's custom record.

        Args:
            peer: The agent's AID.
            type: A number from 3 to 15.

        Returns:
            The payload, or None if no record of this type is found.

        Raises:
            InvalidAID: `peer` is not an AID.
            ValueError: The type is out of range.
        """
        return await self._get(AID(peer), _custom_type(type))

    async def remove(self, type: int) -> None:
        """Stop publishing a custom record, and blank the copies that holders have.

        Args:
            type: The record's number, from 3 to 15. Nothing happens if the agent has no such record.

        Raises:
            ValueError: The type is out of range.
            StorageFailed: The change could not be saved.
        """
        await self._publications.retract(node_id(self._agent_context.aid), _custom_type(type))

    async def _put(self, type: int, payload: bytes) -> None:
        await self._publications.put(RecordSpec(node_id(self._agent_context.aid), type, payload))

    async def _get(self, peer: AID, type: int) -> bytes | None:
        self._agent_context.check_present()
        results = await self._dht.search(node_id(peer), type)
        if not results:
            return None
        return results[0].verified.record.payload or None  # an empty one has been removed


def _custom_type(type: int) -> int:
    if not isinstance(type, int) or type not in CUSTOM_TYPES:
        raise ValueError(f"A custom record's type is an int from 3 to 15, not {quoted(type)}.")
    return type


def _capability(typed: str) -> str:
    return payloads.capability_name(text(typed, "capability"))


def _key(typed: str) -> bytes:
    return payloads.capability_key(_capability(typed))


def _terms(typed: Iterable[str], name: str) -> list[str]:
    return [payloads.trimmed(term) for term in texts(typed, name)]


def _matches(listing: Listing, tags: set[str], protocols: set[str]) -> bool:
    """Whether a listing has all of these tags, and one of these protocols if any is given."""
    if not tags.issubset(map(payloads.trimmed, listing.tags)):
        return False
    return not protocols or not protocols.isdisjoint(map(payloads.trimmed, listing.protocols))


def _signing_order(found: FoundRecord) -> tuple[int, int]:
    return found.verified.record.timestamp, found.verified.record.seq
