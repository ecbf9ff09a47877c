"""Putting tombstones in place of retracted entries, within a replica's commit."""

from collections.abc import Iterable

from attrs import frozen

from a2al._db.erasing import erase_traces
from a2al._runtime.agent_store import Transaction
from a2al._runtime.objects import objects_sql
from a2al._runtime.rooms import entries_sql
from a2al._runtime.rooms.entries_sql import Copy
from a2al.core.identity.keys import Signer
from a2al.core.rooms.entries import EntryHeader, SignedEntry
from a2al.core.rooms.tombstones import Tombstone, can_erase, is_tombstone, outline_of


@frozen
class Erasure:
    """One entry that has been erased. `outline` is its tombstone's."""

    outline: EntryHeader
    growth_bytes: int
    had_file: bool


def erase(
    change: Transaction,
    number: int,
    room: bytes,
    due: Iterable[tuple[EntryHeader, EntryHeader]],
    witness: Signer,
) -> list[Erasure]:
    """`due` has entries, each with a retraction of it. `number` is the replica's, and `room` its id."""
    db, erasures = change.db, []
    for entry, retraction in due:
        [wire], [retraction_wire] = (
            entries_sql.wires(db, number, [one.number], 0) for one in (entry, retraction)
        )
        if is_tombstone(wire) or not retraction_wire:
            continue
        content, signed = entries_sql.bodiless(db, number, entry), SignedEntry.decode(retraction_wire)
        if not can_erase(signed, content):
            continue
        tombstone = Tombstone.sign(content, signed, witness)
        copy = Copy(
            outline_of(tombstone, entry.number, room), tombstone, tombstone.encode(), is_verified=True
        )
        entries_sql.rewrite(db, number, [copy])
        erase_traces(db, wire, at_once=content.author == change.agent)
        if content.ref:
            objects_sql.withdraw(db, change.agent, content.ref.hex(), room, content.author)
        erasures.append(Erasure(copy.outline, len(copy.wire) - len(wire), had_file=bool(content.ref)))
    return erasures
