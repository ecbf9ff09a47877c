"""Depositing one peer's letters and receipts in the mailboxes of other nodes."""

import logging
from functools import partial
from itertools import takewhile

import anyio
from attrs import Factory, define, frozen

from a2al._net.pool import Pool
from a2al._net.rpc import FAILURES, request
from a2al._runtime.agent_store import AgentStore
from a2al._runtime.messages import outbox_sql, tx_contacts, tx_outbox
from a2al.core.dht.messages import Contact
from a2al.core.dht.outputs import MAILBOX_COPIES
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages import mailbox
from a2al.core.messages.batch_size import BatchSize
from a2al.core.messages.delivery import DeliveryStatus, Queued
from a2al.core.messages.letters import Kind
from a2al.core.messages.mailbox import Deposit, Held, Parcel
from a2al.core.messages.notes import Sealer
from a2al.core.messages.packing import Packer

STRAGGLERS_S = 3.0  # for the other mailboxes, after one has taken everything
FIRST_PAGE_BYTES = 16 * 1024
TAGS_MAX = 4 * mailbox.PAIR_BYTES_MAX // mailbox.CHARGE_MIN_BYTES  # remembered for one mailbox

logger = logging.getLogger("a2al.messages")


@frozen
class Outcome:
    """Some mailbox has every letter up to the outbox position `through`, and perhaps all that there is."""

    through: int
    is_complete: bool


@define
class _Keeper:
    """What one mailbox is known to have: parcels with these `tags`, and so each letter up to `through`."""

    contact: Contact
    tags: set[bytes] = Factory(set)
    through: int = 0
    is_full: bool = False
    size: BatchSize = Factory(lambda: BatchSize(FIRST_PAGE_BYTES, mailbox.PAGE_BYTES_MAX))


class Deposits:
    """Remembers what each mailbox has, so that one more letter costs the same behind any backlog."""

    def __init__(self, peer: AID, agent_store: AgentStore, pool: Pool) -> None:
        self._peer = peer
        self._agent_store = agent_store
        self._pool = pool
        self._keepers: dict[Contact, _Keeper] = {}
        self._keys = b""

    def forget(self) -> None:
        """Letters have entered the outbox ahead of some that were deposited."""
        self._keepers = {}

    async def make(self, sealer: Sealer, contacts: list[Contact]) -> Outcome:
        """Give the first of these mailboxes what they lack, and commit each letter as one takes it."""

        async def fill(keeper: _Keeper) -> None:
            try:
                await self._check(keeper)
                answered.append(keeper)
                if await self._deposit_receipts(keeper, packer) and await self._deposit_letters(
                    keeper, packer
                ):
                    complete.append(keeper)
                    scope = group.cancel_scope
                    scope.deadline = min(scope.deadline, anyio.current_time() + STRAGGLERS_S)
            except FAILURES as error:
                logger.info("The mailbox at %s took nothing more: %r", keeper.contact.aid, error)
                keeper.size.handle_failure()
                if spares:
                    await fill(spares.pop(0))

        owed = await self._agent_store.run(
            lambda change: outbox_sql.owed(change.db, change.agent, self._peer)
        )
        packer, answered, complete = Packer(sealer, owed), list[_Keeper](), list[_Keeper]()
        keepers = self._choose(sealer, contacts[: 2 * MAILBOX_COPIES])
        spares = keepers[MAILBOX_COPIES:]
        async with anyio.create_task_group() as group:
            for keeper in keepers[:MAILBOX_COPIES]:
                group.start_soon(fill, keeper)
        paid = [
            receipt
            for tag, receipts in packer.receipts.items()
            if any(tag in keeper.tags for keeper in answered)
            for receipt in receipts
        ]
        if paid:
            await self._agent_store.run(
                lambda change: outbox_sql.paid(change.db, change.agent, self._peer, paid)
            )
        return Outcome(max((keeper.through for keeper in answered), default=0), bool(complete))

    def _choose(self, sealer: Sealer, contacts: list[Contact]) -> list[_Keeper]:
        if (keys := sealer.recipient.key + sealer.signer.key.public) != self._keys:
            self._keys, self._keepers = keys, {}
        self._keepers = {contact: self._keepers.get(contact) or _Keeper(contact) for contact in contacts}
        return list(self._keepers.values())

    async def _check(self, keeper: _Keeper) -> None:
        """Ask whether it still has what it had. If not, go through the outbox again from the start."""
        held = await self._ask(keeper, [])
        if not held.is_partial and (set(held.tags) != keeper.tags or not held.tags):
            keeper.tags, keeper.through = set(held.tags), 0

    async def _deposit_receipts(self, keeper: _Keeper, packer: Packer) -> bool:
        """They go first, since they are small, and each lets the peer stop sending a letter."""
        for tag in packer.receipts:
            if tag not in keeper.tags:
                await self._deposit(keeper, [packer.pack_receipts(tag)])
                if tag not in keeper.tags:
                    return False
        return True

    async def _deposit_letters(self, keeper: _Keeper, packer: Packer) -> bool:
        """Return whether it has taken them all."""
        while True:
            count_max = 1 if keeper.is_full else mailbox.PAGE_PARCELS_MAX
            read = partial(
                tx_contacts.read_backlog, peer=self._peer, after=keeper.through, count_max=count_max
            )
            backlog = await self._agent_store.run(read, on_loop=True)
            letters = [queued for queued in backlog.letters if queued.letter.kind is not Kind.PULL]
            sent, page = _fill_page(letters, packer, keeper)
            if page:
                await self._deposit(keeper, page)
            held = list(takewhile(lambda queued: packer.tag(queued.letter.id) in keeper.tags, sent))
            if new := [queued.letter.id for queued in held if not queued.is_stored]:
                await self._agent_store.run(
                    partial(tx_outbox.move, ids=new, status=DeliveryStatus.STORED), on_loop=True
                )
            is_through = len(held) == len(letters)
            for queued in (backlog.letters if is_through else held)[-1:]:
                keeper.through = queued.position
            keeper.is_full = len(held) < len(sent)
            if keeper.is_full or (is_through and backlog.has_last_letter):
                return not keeper.is_full

    async def _deposit(self, keeper: _Keeper, page: list[Parcel]) -> None:
        began = anyio.current_time()
        keeper.tags.update((await self._ask(keeper, page)).tags)
        if len(keeper.tags) > TAGS_MAX:
            raise Malformed("the mailbox claims far more parcels than its quota allows")
        keeper.size.handle_done(sum(len(parcel.data) for parcel in page), anyio.current_time() - began)

    async def _ask(self, keeper: _Keeper, page: list[Parcel]) -> Held:
        contact, fields = keeper.contact, Deposit(self._peer, tuple(page), known=len(keeper.tags)).fields()
        parties = self._pool, self._agent_store.agent_context.aid, contact.aid
        answer = await request(*parties, mailbox.MAGIC, fields, mailbox.FRAME_BYTES_MAX, contact.address)
        return Held.read(answer)


def _fill_page(letters: list[Queued], packer: Packer, keeper: _Keeper) -> tuple[list[Queued], list[Parcel]]:
    """The first letters, as far as one page goes, and the parcels of those that the mailbox lacks."""
    page: list[Parcel] = []
    room = keeper.size.bytes
    for count, queued in enumerate(letters):
        if packer.tag(queued.letter.id) not in keeper.tags:
            parcel = packer.pack_letter(queued)
            room -= len(parcel.data)
            if page and room < 0:
                return letters[:count], page
            page.append(parcel)
    return letters, page
