"""Who named an object, and fetching one without writing over any file."""

from pathlib import Path

from attrs import evolve

from a2al import AID, Agent, ObjectRef
from a2al._runtime.agent_store import Transaction
from a2al._runtime.objects import objects_sql
from a2al._runtime.objects.objects import Target
from a2al._runtime.objects.paths import as_text, for_system, path_text, user_path
from a2al._runtime.rooms import entries_sql
from a2al.core.objects.refs import Attachment

__all__ = ["as_text", "for_system", "path_text", "user_path"]


async def named_by(agent: Agent, id: str, holder: AID | None, grant: str) -> tuple[AID, ObjectRef | str]:
    """Who chose the object's name, and the reference to fetch it by, which asks `holder` first.

    That is `holder` if it has sent or posted the object, and else the first who has. With no such message or
    entry left, it is the holder or the agent itself.
    """

    def read(change: Transaction) -> list[tuple[AID, Attachment]]:
        offers = objects_sql.offers(change.db, change.agent, id)
        for _, entry in entries_sql.referring(change.db, change.agent, bytes.fromhex(id)):
            content = entry.content
            offers.append((AID(content.author), Attachment.described(content.ref, content.body)[0]))
        return offers

    id = ObjectRef(id).id
    offers = await agent._services.messaging.agent_store.run(read)
    offers.sort(key=lambda offer: offer[0] != holder)
    if not offers:
        return (holder, Attachment(ObjectRef(id), grant).given_by(holder)) if holder else (agent.aid, id)
    sender, first = offers[0]
    is_size_agreed = all(other.ref.size == first.ref.size for _, other in offers)
    ref = first.ref if is_size_agreed else evolve(first.ref, size=None)  # a false size would fail every fetch
    return sender, Attachment(ref, grant).given_by(holder) if holder else ref


async def get_into(agent: Agent, ref: ObjectRef | str, folder: Path, name: str = "") -> Path:
    """Under `name`, or `FileExistsError` if another file has that; or else under the object's own name."""
    return await agent.objects._get(ref, Target(folder, name, replaces=False), None, None)
