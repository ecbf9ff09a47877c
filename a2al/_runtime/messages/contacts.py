"""An agent's contacts, as its user manages them."""

import builtins
from typing import final

from attrs import evolve, frozen

from a2al._base import arguments
from a2al._base.errors import NotAContact
from a2al._net.dht import DhtDriver
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.messages import peers_sql, tx_contacts
from a2al._runtime.messages.outbox import Outbox, failure
from a2al._runtime.messages.peers_sql import Correspondent
from a2al._runtime.messages.tx_outbox import Draft, queue
from a2al.core.errors import InvalidInvite, TooLarge
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256
from a2al.core.messages import invites
from a2al.core.messages.delivery import GIVEN_UP, DeliveryStatus
from a2al.core.messages.envelopes import REQUEST_NOTE_MAX, Request
from a2al.core.messages.invites import Introduction, Invite
from a2al.core.messages.letters import Kind, Verdict
from a2al.core.messages.roster import OURS, Action, ContactState

ADD_PATIENCE_S = 10.0

_REFUSALS = {
    Verdict.INVITE_USED: ("used", "The invite has been used, and is good only once."),
    Verdict.INVITE_EXPIRED: ("expired", "The invite has expired."),
    Verdict.INVITE_UNKNOWN: ("unknown", "The invite's maker has no record of it."),
}


@final
@frozen
class Contact:
    """`name` is ours for the peer, and may be empty. `note` came with a request that waits."""

    aid: AID
    name: str
    state: ContactState
    note: str
    unread: int


@final
class Contacts:
    """`agent.contacts`: who may chat with the agent. Changes are stored at once, and sent as messages are."""

    def __init__(self, agent_store: AgentStore, outbox: Outbox, dht: DhtDriver) -> None:
        self._agent_store = agent_store
        self._outbox = outbox
        self._dht = dht

    async def request(self, peer: AID | str, *, note: str = "") -> Contact:
        """Ask to be contacts, with a note of up to 80 characters. If the peer has asked, this accepts."""
        if (size := len(arguments.text(note, "note"))) > REQUEST_NOTE_MAX:
            limit = REQUEST_NOTE_MAX
            raise TooLarge(
                f"The note has {size} characters and the limit is {limit}. Shorten it.", size, limit
            )
        return await self._act(peer, Action.REQUEST, Request(note))

    async def accept(self, peer: AID | str) -> Contact:
        """Agree to the peer's request."""
        return await self._act(peer, Action.ACCEPT)

    async def refuse(self, peer: AID | str) -> None:
        """Turn down the peer's request, or withdraw ours. It may ask again."""
        await self._act(peer, Action.REMOVE)

    async def remove(self, peer: AID | str) -> None:
        """Stop being contacts, and tell the peer. Both keep the history."""
        await self._act(peer, Action.REMOVE)

    async def block(self, peer: AID | str) -> None:
        """Refuse the peer's notes, chat and requests, and give up on what waits to be sent to it."""
        await self._act(peer, Action.BLOCK)

    async def unblock(self, peer: AID | str) -> None:
        """Make a blocked peer a stranger."""
        await self._act(peer, Action.UNBLOCK)

    async def rename(self, peer: AID | str, name: str) -> Contact:
        """Set our name for a listed peer. One that another contact has gets a number."""

        def work(change: Transaction) -> Contact:
            if change.correspondent(aid).state is ContactState.NONE:
                raise NotAContact(f"{aid} is not among the contacts, so it cannot be named.", aid)
            tx_contacts.name_contact(change, aid, chosen)
            return _contact(change.correspondent(aid))

        aid, chosen = AID(peer), _checked_name(arguments.text(name, "name"))
        return await self._agent_store.run(work)

    async def invite(self, *, name: str | None = None, lifetime: float = invites.LIFETIME_S) -> str:
        """One line of text that makes whoever adds it first a contact, whom we then know as `name`.

        It is good for `lifetime` seconds, and shows this agent's AID, name, addresses and hubs.
        """

        def work(change: Transaction) -> Invite:
            token, expires_at = change.random.randbytes(invites.TOKEN_BYTES), int(change.wall + lifetime)
            peers_sql.add_invite(change.db, change.agent, sha256(token), chosen, expires_at)
            return Invite(token, change.aid, expires_at, self._own_name, introduction, self._is_private)

        if not 1 <= arguments.seconds(lifetime, "lifetime") <= invites.LIFETIME_MAX_S:
            raise ValueError(f"An invite's `lifetime` is from a second to a year, not {lifetime} s.")
        chosen, introduction = _checked_name(name), self._introduction
        return (await self._agent_store.run(work)).encode()

    async def add(self, invite: str, *, name: str | None = None) -> Contact:
        """Redeem an invite, and know its maker as `name`, or else by the name in it.

        It waits 10 s for the maker. If that is away the contact is `out_pending`, and we go on trying.
        """

        def work(change: Transaction) -> str:
            _make_move(change, read.aid, Action.REQUEST)
            one = change.correspondent(read.aid)
            change.save(evolve(one, introduction=read.introduction.after(one.introduction)))
            tx_contacts.name_contact(change, read.aid, chosen or one.name or read.name)
            return _queue_request(change, read.aid, Request("", read.token, self._own_name, hubs=hubs))

        read, chosen = Invite.decode(arguments.text(invite, "invite")), _checked_name(name)
        self._agent_store.check_open()
        hubs = self._introduction.hubs
        if read.aid == self._agent_store.agent_context.aid:
            raise InvalidInvite("This agent made the invite itself. Give it to the other agent.", "own")
        read.check_network(is_private=self._is_private)
        if (
            read.expires_at < self._agent_store.environment.wall()
            and not self._agent_store.agent_context.clock.is_wrong
        ):
            raise _refusal(Verdict.INVITE_EXPIRED)
        self._agent_store.agent_context.check_can_queue()
        id = await self._agent_store.run(work)
        sent = await self._outbox.follow(
            id, lambda status: status is DeliveryStatus.DELIVERED, ADD_PATIENCE_S
        )
        if sent.status in GIVEN_UP:
            raise _refusal(sent.verdict) if sent.verdict in _REFUSALS else failure(sent)
        return _contact(await self._agent_store.run(lambda change: change.correspondent(read.aid)))

    async def list(self) -> builtins.list[Contact]:
        """Every peer that is not a stranger, the blocked and the pending too, the latest changed last."""
        found = await self._agent_store.run(lambda change: peers_sql.contacts(change.db, change.agent))
        return [_contact(one) for one in found]

    @property
    def _is_private(self) -> bool:
        return self._dht.port.cipher is not None

    @property
    def _own_name(self) -> str:
        return invites.tidy_name(self._agent_store.agent_context.name)

    @property
    def _introduction(self) -> Introduction:
        return Introduction(tuple(self._dht.machine.endpoints), tuple(self._dht.machine.whereabouts.hubs))

    async def _act(self, peer: AID | str, action: Action, request: Request | None = None) -> Contact:
        def work(change: Transaction) -> Contact:
            if _make_move(change, aid, action) is Kind.REQUEST and request:
                _queue_request(change, aid, request)
            return _contact(change.correspondent(aid))

        if (aid := AID(peer)) == self._agent_store.agent_context.aid:
            raise ValueError(f"{aid} is this agent, which cannot be its own contact.")
        return await self._agent_store.run(work)


def _make_move(change: Transaction, peer: AID, action: Action) -> Kind | None:
    state = change.correspondent(peer).state
    if (move := OURS.get((state, action))) is None:
        fact = "is blocked. Call `contacts.unblock` first"
        if state is not ContactState.BLOCKED:
            fact = "has no request waiting, so there is nothing to accept. `contacts.request` asks it"
        raise NotAContact(f"{peer} {fact}.", peer)
    tx_contacts.make_move(change, peer, move)
    return move.send


def _queue_request(change: Transaction, peer: AID, request: Request) -> str:
    return queue(change, peer, Draft(Kind.REQUEST, request.worked(change.aid, peer, int(change.wall))))


def _checked_name(name: str | None) -> str:
    if name is not None and (len(arguments.text(name, "name")) > invites.NAME_MAX or not name.isprintable()):
        raise ValueError(
            f"`name` is up to {invites.NAME_MAX} printable characters, not {arguments.quoted(name)}."
        )
    return name or ""


def _refusal(verdict: Verdict) -> InvalidInvite:
    reason, fact = _REFUSALS[verdict]
    return InvalidInvite(f"{fact} Ask for a new one.", reason)


def _contact(one: Correspondent) -> Contact:
    return Contact(one.peer, one.name, one.state, one.note, one.unread)
