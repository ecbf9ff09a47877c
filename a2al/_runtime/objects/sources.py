"""Who may have an object, by the messages and entries that refer to it."""

from attrs import frozen

from a2al._runtime.agent_store import Transaction
from a2al._runtime.messages import peers_sql
from a2al._runtime.objects import objects_sql
from a2al._runtime.rooms import entries_sql
from a2al._runtime.rooms.manager import RoomManager
from a2al._runtime.service.access import PolicyStore
from a2al.core.identity.aid import AID
from a2al.core.messages.roster import ContactState
from a2al.core.objects.refs import Attachment, ObjectRef, Source
from a2al.core.rooms.membership import WRITERS


@frozen
class Leads:
    """Anyone may refer to any id, so `described` has only what all who do agree on.

    `room` is the one that the object is being fetched for, if that is beyond doubt.
    """

    sources: list[Source]
    described: ObjectRef
    room: bytes


async def find_leads(ref: ObjectRef, room_manager: RoomManager, policy_store: PolicyStore) -> Leads:
    """Whoever gave us the reference comes first, then the other members of its room, and then the rest."""

    def read(change: Transaction) -> tuple[list[ObjectRef], set[AID]]:
        offers = [file.given_by(peer) for peer, file in objects_sql.offers(change.db, change.agent, ref.id)]
        for room, entry in entries_sql.referring(change.db, change.agent, bytes.fromhex(ref.id)):
            one = entry.content
            offers.append(Attachment.described(one.ref, one.body)[0].given_by(AID(one.author), room))
        contacts = peers_sql.contacts(change.db, change.agent)
        return offers, {one.peer for one in contacts if one.state is ContactState.BLOCKED}

    offers, blocked = await room_manager.agent_store.run(read)
    givers, sources = [one._source for one in [ref, *offers] if one._source], list[Source]()
    for giver in givers:
        seat = await room_manager.find(giver.room) if giver.room else None
        roles = seat.replica.history.standing.roles if seat else {}
        members = [Source(AID(aid), giver.grant, giver.room) for aid in roles if roles[aid] in WRITERS]
        sources += sorted(members, key=lambda one: one.peer != giver.peer) if giver.room else [giver]
    shunned = blocked | policy_store.policy.denied | {room_manager.agent_store.agent_context.aid}
    names, sizes = {offer.name for offer in offers}, {offer.size for offer in offers}
    rooms = {ref._source.room} if ref._source else {giver.room for giver in givers}
    return Leads(
        [source for source in sources if source.peer not in shunned],
        ObjectRef(ref.id, names.pop() if len(names) == 1 else "", sizes.pop() if len(sizes) == 1 else None),
        rooms.pop() if len(rooms) == 1 else b"",
    )
