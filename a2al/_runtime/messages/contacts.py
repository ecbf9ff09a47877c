"""An agent's contacts, as its user manages them. `a2al.core.messages.contacts` has the rules."""

import builtins
from typing import final

from attrs import evolve, frozen

from a2al._base import arguments
from a2al._base.errors import NotAContact
from a2al._net.dht import DhtDriver
from a2al._runtime.forwarded import current_call
from a2al._runtime.messages import peers_sql, transactions
from a2al._runtime.messages.outbox import Outbox, delivery_error
from a2al._runtime.messages.peers_sql import PeerRow
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al.core.errors import InvalidInvite, TooLarge
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256
from a2al.core.messages.contacts import (
    BY_USER,
    INVITE_LIFETIME_MAX_S,
    INVITE_LIFETIME_S,
    NAME_MAX,
    TOKEN_BYTES,
    ContactAction,
    ContactState,
    Introduction,
    Invite,
    Transition,
    tidy_name,
)
from a2al.core.messages.delivery import GIVEN_UP, DeliveryStatus
from a2al.core.messages.envelopes import REQUEST_NOTE_MAX, ContactRequest
from a2al.core.messages.letters import LetterKind, LetterVerdict

ADD_TIMEOUT_S = 10.0  # that `add` waits for an invite's maker

# The `reason` and the message of each error.
_INVITE_REFUSALS = {
    LetterVerdict.INVITE_USED: ("used", "The invite has been used, and is good only once."),
    LetterVerdict.INVITE_EXPIRED: ("expired", "The invite has expired."),
    LetterVerdict.INVITE_UNKNOWN: ("unknown", "The invite's maker has no record of it."),
}


@final
@frozen
class Contact:
    """One peer in an agent's list of contacts, as it was when it was read.

    Attributes:
        aid: The peer's AID.
        name: This agent's name for the peer, which may be empty.
        state: Whether the two are contacts yet.
        note: The note that came with the peer's request, while that waits.
        unread: How many of the peer's chat messages are not marked read.
    """

    aid: AID
    name: str
    state: ContactState
    note: str
    unread: int


@final
class Contacts:
    """The list of the peers that may chat with an agent. It is `agent.contacts`.

    A change is stored at once. The peer is told of it through the outbox, so the peer need not be online.
    """

    def __init__(self, store: MessageStore, outbox: Outbox, dht: DhtDriver) -> None:
        self._store = store
        self._outbox = outbox
        self._dht = dht

    async def request(self, peer: AID | str, *, note: str = "") -> Contact:
        """Ask a peer to be a contact. If the peer has already asked, this accepts.

        Args:
            peer: The agent to ask.
            note: Up to 80 characters to show with the request.

        Raises:
            TooLarge: The note is over the limit.
            NotAContact: The peer is blocked.
            ValueError: `peer` is this agent, or is not an AID.
        """
        size = len(arguments.text(note, "note"))
        if size > REQUEST_NOTE_MAX:
            message = f"The note has {size} characters and the limit is {REQUEST_NOTE_MAX}. Shorten it."
            raise TooLarge(message, size, REQUEST_NOTE_MAX)
        return await self._act(peer, ContactAction.REQUEST, ContactRequest(note))

    async def accept(self, peer: AID | str) -> Contact:
        """Agree to a peer's request.

        Args:
            peer: The agent that has asked.

        Raises:
            NotAContact: The peer has no request waiting, or is blocked.
            ValueError: `peer` is this agent, or is not an AID.
        """
        return await self._act(peer, ContactAction.ACCEPT)

    async def refuse(self, peer: AID | str) -> None:
        """Turn down a peer's request, or withdraw ours. The peer may ask again.

        Args:
            peer: The agent that has asked, or has been asked.

        Raises:
            ValueError: `peer` is this agent, or is not an AID.
        """
        await self._act(peer, ContactAction.REMOVE)

    async def remove(self, peer: AID | str) -> None:
        """Stop being contacts, and tell the peer. Both keep the history.

        Args:
            peer: The contact to remove.

        Raises:
            ValueError: `peer` is this agent, or is not an AID.
        """
        await self._act(peer, ContactAction.REMOVE)

    async def block(self, peer: AID | str) -> None:
        """Refuse a peer's notes, chat and requests, and give up on what waits to be sent to it.

        Args:
            peer: The agent to block.

        Raises:
            ValueError: `peer` is this agent, or is not an AID.
        """
        await self._act(peer, ContactAction.BLOCK)

    async def unblock(self, peer: AID | str) -> None:
        """Make a blocked peer a stranger. Any other peer stays as it is.

        Args:
            peer: The agent to unblock.

        Raises:
            ValueError: `peer` is this agent, or is not an AID.
        """
        await self._act(peer, ContactAction.UNBLOCK)

    async def rename(self, peer: AID | str, name: str) -> Contact:
        """Set this agent's name for a listed peer.

        Args:
            peer: The peer to name.
            name: Up to 64 printable characters. A name that another contact has gets a number.

        Raises:
            NotAContact: The peer is not in the list.
            ValueError: `name` is too long or is not printable, or `peer` is not an AID.
        """
        aid = AID(peer)
        chosen = _checked_name(arguments.text(name, "name"))

        def work(tx: MessageTransaction) -> Contact:
            if tx.peer(aid).state is ContactState.NONE:
                raise NotAContact(f"{aid} is not among the contacts, so it cannot be named.", aid)
            transactions.name_contact(tx, aid, chosen)
            return _contact(tx.peer(aid))

        return await self._store.run(work)

    async def invite(self, *, name: str | None = None, lifetime: float = INVITE_LIFETIME_S) -> str:
        """Make an invite, which makes a contact of the first agent to pass it to `add`.

        The invite shows this agent's AID, name, addresses and hubs to whoever has it.

        Args:
            name: This agent's name for whoever redeems it. By default, that agent's own name is used.
            lifetime: For how many seconds it is good, from one second to a year.

        Returns:
            The invite, as one line of text.

        Raises:
            ValueError: `name` is too long or is not printable, or `lifetime` is out of range.
        """
        if not 1 <= arguments.seconds(lifetime, "lifetime") <= INVITE_LIFETIME_MAX_S:
            raise ValueError(f"An invite's `lifetime` is from a second to a year, not {lifetime} s.")
        chosen = _checked_name(name)
        introduction = self._own_introduction

        def work(tx: MessageTransaction) -> Invite:
            token = tx.random.randbytes(TOKEN_BYTES)
            expires_at = int(tx.wall + lifetime)
            peers_sql.add_invite(tx.db, tx.agent, sha256(token), chosen, expires_at)
            return Invite(token, tx.aid, expires_at, self._own_name, introduction, self._is_private)

        return (await self._store.run(work)).encode()

    async def add(self, invite: str, *, name: str | None = None) -> Contact:
        """Redeem an invite, and so become a contact of its maker.

        This waits up to 10 s for the maker to answer.

        Args:
            invite: Any text that has the invite in it.
            name: This agent's name for the maker. By default, the name in the invite is used.

        Returns:
            The maker. If it is away, its state is `out_pending`, and the agent goes on trying.

        Raises:
            InvalidInvite: The invite is damaged, used, expired, unknown to its maker, this agent's own, or
                from another kind of network. The error's `reason` says which.
            DeliveryFailed: The maker has refused the request for another reason.
            NotAContact: This agent has blocked the maker.
            ValueError: `name` is too long or is not printable.
            InvalidIdentity: This agent's key has expired or has been replaced.
        """
        decoded = Invite.decode(arguments.text(invite, "invite"))
        chosen = _checked_name(name)
        maker = decoded.aid
        self._store.check_open()
        self._check_redeemable(decoded)
        self._store.agent_context.check_can_queue()
        request = ContactRequest(token=decoded.token, name=self._own_name, hubs=self._own_introduction.hubs)

        def work(tx: MessageTransaction) -> str:
            _apply_action(tx, maker, ContactAction.REQUEST)
            row = tx.peer(maker)
            tx.save_peer(evolve(row, introduction=decoded.introduction.merged_with(row.introduction)))
            transactions.name_contact(tx, maker, chosen or row.name or decoded.name)
            id = transactions.queue_request(tx, maker, request)
            call.record(tx.db, id)
            return id

        call = current_call.get()
        id = await call.earlier_result(self._store.agent_store) or await self._store.run(work)
        sent = await self._outbox.wait_for(id, (DeliveryStatus.DELIVERED,), ADD_TIMEOUT_S)
        if sent.status in GIVEN_UP:
            if sent.verdict in _INVITE_REFUSALS:
                raise _invite_error(sent.verdict)
            raise delivery_error(sent)
        return await self._store.run(lambda tx: _contact(tx.peer(maker)))

    async def list(self) -> builtins.list[Contact]:
        """Return every peer that is not a stranger, even if blocked or pending, the latest changed last."""
        rows = await self._store.run(lambda tx: peers_sql.contacts(tx.db, tx.agent))
        return [_contact(row) for row in rows]

    @property
    def _is_private(self) -> bool:
        """Whether this node has a network key."""
        return self._dht.mux.cipher is not None

    @property
    def _own_name(self) -> str:
        return tidy_name(self._store.agent_context.name)

    @property
    def _own_introduction(self) -> Introduction:
        return Introduction(
            tuple(self._dht.machine.endpoints), tuple(self._dht.machine.address_discovery.hubs)
        )

    def _check_redeemable(self, invite: Invite) -> None:
        """Raise `InvalidInvite` for the faults that can be told without asking the invite's maker."""
        agent_context = self._store.agent_context
        if invite.aid == agent_context.aid:
            raise InvalidInvite("This agent made the invite itself. Give it to the other agent.", "own")
        invite.check_network(is_private=self._is_private)
        if invite.expires_at < self._store.environment.wall() and not agent_context.clock.is_wrong:
            raise _invite_error(LetterVerdict.INVITE_EXPIRED)

    async def _act(
        self, peer: AID | str, action: ContactAction, request: ContactRequest | None = None
    ) -> Contact:
        aid = AID(peer)
        if aid == self._store.agent_context.aid:
            raise ValueError(f"{aid} is this agent, which cannot be its own contact.")

        def work(tx: MessageTransaction) -> Contact:
            transition = _apply_action(tx, aid, action)
            if transition.send is LetterKind.REQUEST and request:
                transactions.queue_request(tx, aid, request)
            return _contact(tx.peer(aid))

        return await self._store.run(work)


def _apply_action(tx: MessageTransaction, peer: AID, action: ContactAction) -> Transition:
    """Carry out the user's action, or raise `NotAContact` if the peer's state does not allow it."""
    state = tx.peer(peer).state
    transition = BY_USER.get((state, action))
    if transition is None:
        if state is ContactState.BLOCKED:
            raise NotAContact(f"{peer} is blocked. Call `contacts.unblock` first.", peer)
        raise NotAContact(
            f"{peer} has no request waiting, so there is nothing to accept. `contacts.request` asks it.", peer
        )
    transactions.apply_transition(tx, peer, transition)
    return transition


def _checked_name(name: str | None) -> str:
    if name is None:
        return ""
    if len(arguments.text(name, "name")) > NAME_MAX or not name.isprintable():
        raise ValueError(f"`name` is up to {NAME_MAX} printable characters, not {arguments.quoted(name)}.")
    return name


def _invite_error(verdict: LetterVerdict) -> InvalidInvite:
    reason, message = _INVITE_REFUSALS[verdict]
    return InvalidInvite(f"{message} Ask for a new one.", reason)


def _contact(row: PeerRow) -> Contact:
    return Contact(row.peer, row.name, row.state, row.note, row.unread)
