"""Storing a sender's parcels in this node's mailbox, under the ordinary quotas or under `mailbox_bytes`."""

from functools import partial
from sqlite3 import Connection

from attrs import evolve

from a2al._net.quic import SAME_NODE
from a2al._runtime.mailbox import mailbox_sql
from a2al.core.addresses import Address, origin
from a2al.core.identity.aid import AID
from a2al.core.messages import handover, mailbox, mailbox_terms
from a2al.core.messages.mailbox import DepositReply, DepositRequest, Parcel
from a2al.core.messages.mailbox_terms import MailboxTerms


class Deposit:
    """One request to hold parcels, from a sender at an address. Run `store` in a transaction."""

    def __init__(
        self,
        request: DepositRequest,
        sender: AID,
        address: Address,
        terms: MailboxTerms,
        wall: float,
        *,
        on_disk: bool,
    ) -> None:
        self._request = request
        self._recipient = request.recipient
        self._sender = sender
        self._origin = origin(address)
        self._route = () if address == SAME_NODE else (self._origin,)
        self._terms = terms
        self._wall = wall
        self._on_disk = on_disk
        self._is_kept = request.is_named and terms.covers(sender, request.recipient)

    def store(self, db: Connection) -> DepositReply:
        """Hold the parcels, up to the first that a quota refuses."""
        request = self._request
        count = mailbox_sql.count_parcels(db, self._recipient, self._sender)
        is_count_right = request.known > 0 and request.known == count
        held = []
        withdrawn = mailbox_sql.withdrawn(db, self._recipient, self._sender) if request.parcels else ()
        for parcel in request.parcels:
            # A withdrawal may overtake its parcel. To refuse that would tell its sender that we are full.
            is_withdrawn = withdrawn and handover.digest(self._sender, parcel.data) in withdrawn
            if not is_withdrawn and not self._has(db, parcel):
                as_it_came = evolve(parcel, route=self._route)  # whatever route its sender claims
                if count >= mailbox_terms.PAIR_PARCELS_MAX or not self._add(db, as_it_came):
                    break
                count += 1
            held.append(parcel.tag)
        free_bytes = self._free_bytes(db) if self._is_kept else None
        if is_count_right or (held and count > mailbox.TAGS_LISTED_MAX):
            return DepositReply(tuple(held), is_partial=True, free_bytes=free_bytes)
        tags = mailbox_sql.tags(db, self._recipient, self._sender, request.after)
        return DepositReply(tuple(tags), free_bytes=free_bytes)

    def _has(self, db: Connection, parcel: Parcel) -> bool:
        if mailbox_sql.has_tag(db, self._recipient, self._sender, parcel.tag):
            return True
        return mailbox_sql.tag_copy(db, self._recipient, self._sender, parcel)

    def _add(self, db: Connection, parcel: Parcel) -> bool:
        """Add a parcel if there is space for it, and return whether there was."""
        add = partial(
            mailbox_sql.add_parcel, db, self._recipient, self._sender, self._origin, parcel, self._wall
        )
        is_piece = parcel.file_bytes_after is not None
        needed = mailbox.charge(parcel.data) + (parcel.file_bytes_after or 0)
        if self._is_kept:
            has_space = needed <= self._free_bytes(db)
            if has_space:
                add(kept_for="served" if self._terms.serves(self._sender) else "guest")
            return has_space
        usage = mailbox_sql.usage(db, self._recipient, self._sender, self._origin, self._route)
        if is_piece and not usage.admits_file(needed, on_disk=self._on_disk):
            return False
        copied_bytes = partial(mailbox_sql.copied_bytes, db, self._recipient)
        has_space = usage.admits_deposit(parcel.data, copied_bytes, on_disk=self._on_disk)
        if has_space:
            add()
        return has_space

    def _free_bytes(self, db: Connection) -> int:
        return mailbox_sql.served_free_bytes(db, self._terms, self._sender, self._recipient, self._origin)
