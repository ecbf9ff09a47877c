"""Who may have an object, by the messages and entries that refer to it."""

from attrs import frozen

from a2al._features.access import Rulebook
from a2al._features.messages.journal import Change
from a2al._features.rooms.seats import Seats
from a2al._store import correspondents, entries, objects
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


async def find_leads(ref: ObjectRef, seats: Seats, rulebook: Rulebook) -> Leads:
    """Whoever gave us the reference comes first, then the other members of its room, and then the rest."""

    def read(change: Change) -> tuple[list[ObjectRef], set[AID]]:
        offers = [file.given_by(peer) for peer, file in objects.offers(change.db, change.agent, ref.id)]
        for room, entry in entries.referring(change.db, change.agent, bytes.fromhex(ref.id)):
            one = entry.content
            offers.append(Attachment.described(one.ref, one.body)[0].given_by(AID(one.author), room))
        contacts = correspondents.contacts(change.db, change.agent)
        return offers, {one.peer for one in contacts if one.state is ContactState.BLOCKED}

    offers, blocked = await seats.journal.run(read)
    givers, sources = [one._source for one in [ref, *offers] if one._source], list[Source]()
    for giver in givers:
        seat = await seats.find(giver.room) if giver.room else None
        roles = seat.replica.history.standing.roles if seat else {}
        members = [Source(AID(aid), giver.grant, giver.room) for aid in roles if roles[aid] in WRITERS]
        sources += sorted(members, key=lambda one: one.peer != giver.peer) if giver.room else [giver]
    shunned = blocked | rulebook.policy.denied | {seats.journal.resident.aid}
    names, sizes = {offer.name for offer in offers}, {offer.size for offer in offers}
    rooms = {ref._source.room} if ref._source else {giver.room for giver in givers}
    return Leads(
        [source for source in sources if source.peer not in shunned],
        ObjectRef(ref.id, names.pop() if len(names) == 1 else "", sizes.pop() if len(sizes) == 1 else None),
        rooms.pop() if len(rooms) == 1 else b"",
    )
