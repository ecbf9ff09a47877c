"""Sending a small file as pieces ahead of its message: reading them, and leaving them with mailboxes.

`a2al.core.messages.carrying` has the rules. `received_files` is the recipient's side.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby

from attrs import evolve

from a2al._runtime.messages import sent_files_sql, transactions
from a2al._runtime.messages.sent_files_sql import FilePlace
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al.core.identity.aid import AID
from a2al.core.messages import carrying, handover, mailbox
from a2al.core.messages.delivery import WAITING, ParcelPacker, QueuedLetter
from a2al.core.messages.mailbox import Parcel
from a2al.core.messages.notes import Sealer
from a2al.core.messages.pieces import FILE_BYTES_MAX, PiecePlace, piece_count, piece_id

logger = logging.getLogger("a2al.messages")


async def add_pieces(
    store: MessageStore,
    peer: AID,
    letters: Sequence[QueuedLetter],
    is_wanted: Callable[[PiecePlace], bool],
    bytes_max: int,
    count_max: int,
) -> list[QueuedLetter]:
    """Return as many of the letters as fit, with their pieces. A file that cannot be read is left out."""
    ready: list[QueuedLetter] = []
    unreadable: set[str] = set()

    def is_sent(place: PiecePlace) -> bool:
        return place.carrier_id not in unreadable and is_wanted(place)

    while letters and not ready:
        planned = carrying.with_pieces(letters, is_sent, bytes_max, count_max)
        for carrier_id, group in groupby(planned, _carrier_id):
            run = list(group)
            if not carrier_id:
                ready += run
                continue
            try:
                ready += await _read_bodies(store, peer, run)
            except OSError as error:
                logger.info("The message %s goes without its file: %s", carrier_id, error)
                unreadable.add(carrier_id)
    return ready


async def mark_optional(store: MessageStore, peer: AID, letters: list[QueuedLetter]) -> list[QueuedLetter]:
    """Say which files a recipient that is short of space may refuse, rather than put off with their messages.

    Not those that holders have, since `wait_file` may have returned.
    """

    def read(tx: MessageTransaction) -> set[str]:
        return {id for id, _, _ in sent_files_sql.with_holders(tx.db, tx.agent, peer)}

    if not any(queued.letter.piece for queued in letters):
        return letters
    return carrying.as_optional(letters, await store.run(read, on_loop=True))


def _carrier_id(queued: QueuedLetter) -> str:
    return queued.letter.piece.carrier_id if queued.letter.piece else ""


async def _read_bodies(store: MessageStore, peer: AID, pieces: list[QueuedLetter]) -> list[QueuedLetter]:
    places = [queued.letter.piece for queued in pieces if queued.letter.piece]
    bodies = await store.shared_reader.read(
        peer, places[0].object_id, places[0].room, [place.span for place in places]
    )
    return [
        evolve(queued, letter=evolve(queued.letter, body=body))
        for queued, body in zip(pieces, bodies, strict=True)
    ]


class PieceDepositor:
    """Puts pieces in the pages that one attempt brings to one mailbox, and records which files it has.

    Once the mailbox has refused a piece, it is offered only smaller files. The letters go on regardless,
    unless the depositor finds that it `has_refused`, and has somewhere else to try. It `has_left_out` a file
    if the mailbox has a letter without that letter's pieces, for whatever reason.
    """

    def __init__(self, peer: AID, store: MessageStore, packer: ParcelPacker, *, takes_pieces: bool) -> None:
        self._peer = peer
        self._store = store
        self._packer = packer
        self._size_max = FILE_BYTES_MAX if takes_pieces else -1
        self.has_refused = False
        self.has_left_out = False

    async def pack_page(
        self, letters: list[QueuedLetter], held_tags: set[bytes], bytes_max: int
    ) -> tuple[list[QueuedLetter], list[Parcel]]:
        """Do as `ParcelPacker.pack_page` does, with the pieces that the mailbox lacks among the letters."""

        def is_wanted(place: PiecePlace) -> bool:
            return place.size <= self._size_max and self._packer.tag(place.letter_id) not in held_tags

        if not any(queued.letter.attachment for queued in letters):
            return self._packer.pack_page(letters, held_tags, bytes_max)
        outgoing = await add_pieces(
            self._store, self._peer, letters, is_wanted, bytes_max, mailbox.PAGE_PARCELS_MAX
        )
        offered, page = self._packer.pack_page(outgoing, held_tags, bytes_max)
        await self._record_digests(offered, page)
        return offered, page

    async def handle_reply(self, offered: list[QueuedLetter], held_tags: set[bytes]) -> list[QueuedLetter]:
        """Return the letters on which the mailbox has decided. It stops at a piece that it refuses."""
        decided: list[QueuedLetter] = []
        whole: list[str] = []
        for queued in offered:
            letter = queued.letter
            is_held = self._packer.tag(letter.id) in held_tags
            if letter.piece is None:
                decided.append(queued)
                places = carrying.places(letter) if is_held else []
                if places and _has_pieces(self._packer, held_tags, letter.id, places[0].size):
                    whole.append(letter.id)
                elif places:
                    self.has_left_out = True
            elif not is_held:
                self._size_max = min(self._size_max, letter.piece.size - 1)
                self.has_refused = True
                break
        if whole:
            await self._store.run(partial(_mark_held, ids=whole), on_loop=True)
        return decided

    async def _record_digests(self, offered: list[QueuedLetter], page: list[Parcel]) -> None:
        """Keep what a withdrawal must name, which could not be worked out again without the file."""
        sender = self._store.agent_context.aid
        carriers = {self._packer.tag(queued.letter.id): _carrier_id(queued) for queued in offered}
        digests = [
            (carriers[one.tag], handover.digest(sender, one.data)) for one in page if carriers[one.tag]
        ]

        def work(tx: MessageTransaction) -> None:
            for carrier_id, digest in digests:
                sent_files_sql.add_digest(tx.db, tx.agent, carrier_id, digest)

        if digests:
            await self._store.run(work, on_loop=True)


async def record_losses(store: MessageStore, peer: AID, sealer: Sealer, tags: Collection[set[bytes]]) -> bool:
    """Record which files are no longer whole in any of the mailboxes that have these tags.

    Return whether there were any whose messages still wait.
    """

    def work(tx: MessageTransaction) -> bool:
        has_lost_any = False
        for id, size, status in sent_files_sql.with_holders(tx.db, tx.agent, peer):
            is_waiting = status in WAITING
            if not (is_waiting and any(_has_pieces(packer, held, id, size) for held in tags)):
                transactions.set_file_place(tx, id, FilePlace.HOLDERS, is_there=False)
                has_lost_any |= is_waiting
        return has_lost_any

    packer = ParcelPacker(sealer, receipts=())
    return await store.run(work, on_loop=True)


def _has_pieces(packer: ParcelPacker, tags: set[bytes], carrier_id: str, size: int) -> bool:
    return all(packer.tag(piece_id(carrier_id, index)) in tags for index in range(piece_count(size)))


def _mark_held(tx: MessageTransaction, ids: list[str]) -> None:
    for id in ids:
        transactions.set_file_place(tx, id, FilePlace.HOLDERS)
