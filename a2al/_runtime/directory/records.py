"""An agent's profile and its custom records, and reading those of others."""

from collections.abc import Iterable, Mapping
from typing import Any, final

from a2al._base.arguments import as_bytes, mapping, quoted, text, texts
from a2al._base.concurrency import with_checkpoints
from a2al._base.forks import Origin
from a2al._net.dht import DhtDriver
from a2al._runtime.context import AgentContext
from a2al._runtime.directory.publications import Publications
from a2al.core.dht import payloads
from a2al.core.dht.payloads import Profile
from a2al.core.dht.publisher import RecordSpec
from a2al.core.dht.records import CUSTOM_TYPES, RecordType
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id


@final
@with_checkpoints
class Records:
    """`agent.records`: small, public, signed values under an agent's AID. Ours are remembered and renewed."""

    def __init__(self, agent_context: AgentContext, publications: Publications, dht: DhtDriver) -> None:
        self._origin = Origin()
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
        """Publish what this agent says about itself, in place of its whole earlier profile."""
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
        """The peer's profile, or None if it has none that can be read."""
        try:
            return payloads.decode_profile(AID(peer), await self._get(AID(peer), RecordType.PROFILE) or b"")
        except Malformed:
            return None

    async def put(self, type: int, payload: bytes) -> None:
        """Publish a custom record. An agent may have six, each of its own type from 3 to 15."""
        if not (payload := as_bytes(payload, "payload")):
            raise ValueError("The payload is empty, which is how a removed record looks. Use `remove`.")
        await self._put(_custom(type), payload)

    async def get(self, peer: AID | str, type: int) -> bytes | None:
        """The payload of the peer's custom record of this type, if it has one."""
        return await self._get(AID(peer), _custom(type))

    async def remove(self, type: int) -> None:
        """Stop publishing a custom record, and blank the copies that holders have."""
        await self._publications.retract(node_id(self._agent_context.aid), _custom(type))

    async def _put(self, type: int, payload: bytes) -> None:
        await self._publications.put(RecordSpec(node_id(self._agent_context.aid), type, payload))

    async def _get(self, peer: AID, type: int) -> bytes | None:
        self._agent_context.check_present()
        sightings = await self._dht.search(node_id(peer), type)
        return next((sighting.verified.record.payload for sighting in sightings), None) or None


def _custom(type: int) -> int:
    if not isinstance(type, int) or type not in CUSTOM_TYPES:
        raise ValueError(f"A custom record's type is an int from 3 to 15, not {quoted(type)}.")
    return type
