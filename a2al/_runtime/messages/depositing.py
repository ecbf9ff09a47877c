"""Depositing one peer's letters and receipts in some mailboxes. `store_and_forward` chooses which."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import takewhile

import anyio
from attrs import Factory, define, evolve, frozen

from a2al._net.pool import Pool
from a2al._net.rpc import FAILURES, request
from a2al._runtime.mailbox.named import MailboxState, NamedMailbox, NamedMailboxes
from a2al._runtime.messages import outbox_sql, transactions
from a2al._runtime.messages.carrying import PieceDepositor
from a2al._runtime.messages.transactions import MessageStore
from a2al.core.dht.messages import NodeContact
from a2al.core.dht.outputs import MAILBOX_COPIES
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages import carrying, mailbox, mailbox_terms
from a2al.core.messages.delivery import BatchSize, DeliveryStatus, ParcelPacker, Referral
from a2al.core.messages.letters import LetterReceipt, LetterSupport
from a2al.core.messages.mailbox import DepositReply, DepositRequest, Parcel
from a2al.core.messages.notes import Sealer

STRAGGLERS_S = 3.0  # for the other mailboxes, after one has taken everything
FILE_STRAGGLERS_S = 300.0  # after one has taken the letters without some file, which the others may be taking
FIRST_PAGE_BYTES = 16 * 1024
# The most tags that are remembered for one mailbox, which is more than its quota holds.
TAGS_MAX = 4 * mailbox.PAIR_BYTES_MAX // mailbox.CHARGE_MIN_BYTES
NAMED_TAGS_MAX = 2 * mailbox_terms.PAIR_PARCELS_MAX

Target = NodeContact | NamedMailbox
"""A mailbox to deposit in: a stranger's, or one that a user has named."""

logger = logging.getLogger("a2al.messages")


@frozen
class Deposited:
    """The outcome of an attempt with some mailboxes.

    Attributes:
        through: The outbox position up to which some mailbox has every letter.
        furthest: The mailboxes that have that much.
        complete: Those that have taken all that they were to be given.
        tags: What each mailbox that answered has.
    """

    through: int
    furthest: tuple[Target, ...]
    complete: tuple[Target, ...]
    tags: tuple[set[bytes], ...]


@define(eq=False)
class _MailboxState:
    """What one mailbox is known to have: parcels with these `tags`, and so each letter up to `through`."""

    target: Target
    tags: set[bytes] = Factory(set)
    through: int = 0
    is_full: bool = False
    takes_pieces: bool = False
    lacks_files: bool = False
    page_size: BatchSize = Factory(lambda: BatchSize(FIRST_PAGE_BYTES, mailbox.PAGE_BYTES_MAX))

    @property
    def is_named(self) -> bool:
        return isinstance(self.target, NamedMailbox)

    @property
    def tags_max(self) -> int:
        return NAMED_TAGS_MAX if self.is_named else TAGS_MAX


class _Refused(Malformed):
    """A named mailbox serves neither the sender nor the recipient."""


class Depositor:
    """Deposits one peer's mail in one set of mailboxes. When one fails, the next in the set takes its place.

    It remembers what each mailbox has, so that one more letter costs the same behind any backlog.
    """

    def __init__(self, peer: AID, store: MessageStore, pool: Pool, named_mailboxes: NamedMailboxes) -> None:
        self._peer = peer
        self._store = store
        self._pool = pool
        self._named_mailboxes = named_mailboxes
        self._states: dict[NodeContact, _MailboxState] = {}
        self._keys = b""  # of both parties, as they were when the remembered tags were made

    def forget(self) -> None:
        self._states = {}

    async def deposit(self, sealer: Sealer, support: LetterSupport, targets: Sequence[Target]) -> Deposited:
        """Deposit receipts and letters where the peer will look, and commit each letter as stored."""

        async def give(state: _MailboxState, packer: ParcelPacker) -> bool:
            if not await self._deposit_receipts(state, packer):
                return False
            return await self._deposit_letters(state, packer, support, marks_stored=True)

        return await self._attempt(sealer, targets, give)

    async def deposit_unannounced(self, sealer: Sealer, targets: Sequence[Target]) -> Deposited:
        """Deposit letters where the peer will look only after a referral. They do not count as stored yet."""
        give = partial(self._deposit_letters, support=LetterSupport.FULL, marks_stored=False)
        return await self._attempt(sealer, targets, give)

    async def deposit_referral(
        self, sealer: Sealer, referral: Referral, targets: Sequence[Target]
    ) -> Deposited:
        """Deposit receipts and a referral."""

        async def give(state: _MailboxState, packer: ParcelPacker) -> bool:
            if not await self._deposit_receipts(state, packer):
                return False
            return await self._deposit_one(state, packer.pack_referral(referral))

        return await self._attempt(sealer, targets, give)

    async def _attempt(
        self,
        sealer: Sealer,
        targets: Sequence[Target],
        give: Callable[[_MailboxState, ParcelPacker], Awaitable[bool]],
    ) -> Deposited:
        """Call `give` for the first of these mailboxes at once. It returns whether that one took all."""
        owed = await self._store.run(lambda tx: outbox_sql.owed(tx.db, tx.agent, self._peer))
        packer = ParcelPacker(sealer, owed)
        states = self._states_of(sealer, targets[: 2 * MAILBOX_COPIES])
        spares = states[MAILBOX_COPIES:]
        answered: list[_MailboxState] = []
        complete: list[Target] = []

        async def fill(state: _MailboxState) -> None:
            try:
                await self._check_held(state)
                answered.append(state)
                has_all = await give(state, packer)
            except FAILURES as error:
                logger.info("The mailbox at %s took nothing more: %r", contact_of(state.target).aid, error)
                self._report(
                    state, MailboxState.REFUSING if isinstance(error, _Refused) else MailboxState.ABSENT
                )
                state.page_size.handle_failure()
                if spares:
                    await fill(spares.pop(0))
                return
            self._report(state, MailboxState.OK if has_all else MailboxState.FULL)
            if has_all:
                complete.append(state.target)
                scope = group.cancel_scope
                grace_s = FILE_STRAGGLERS_S if state.lacks_files else STRAGGLERS_S
                scope.deadline = min(scope.deadline, anyio.current_time() + grace_s)

        async with anyio.create_task_group() as group:
            for state in states[:MAILBOX_COPIES]:
                group.start_soon(fill, state)
        deposited: list[LetterReceipt] = []
        for tag, receipts in packer.receipts.items():
            if any(tag in state.tags for state in answered):
                deposited += receipts
        if deposited:
            await self._store.run(
                lambda tx: outbox_sql.remove_receipts(tx.db, tx.agent, self._peer, deposited)
            )
        through = max((state.through for state in answered), default=0)
        furthest = tuple(state.target for state in states if state in answered and state.through == through)
        return Deposited(through, furthest, tuple(complete), tuple(state.tags for state in answered))

    def _report(self, state: _MailboxState, outcome: MailboxState) -> None:
        if isinstance(state.target, NamedMailbox):
            self._named_mailboxes.report(state.target.address, outcome)

    def _states_of(self, sealer: Sealer, targets: Sequence[Target]) -> list[_MailboxState]:
        """Return what is known of these mailboxes, and forget the others. A new key makes all of it void."""
        keys = sealer.recipient.key + sealer.signer.key.public
        if keys != self._keys:
            self._keys = keys
            self.forget()
        self._states = {
            contact_of(target): self._states.get(contact_of(target)) or _MailboxState(target)
            for target in targets
        }
        return list(self._states.values())

    async def _check_held(self, state: _MailboxState) -> None:
        """Ask whether a mailbox still has what it had. If not, go through the outbox again from the start."""
        reply = await self._request(state, DepositRequest(self._peer, known=len(state.tags)))
        state.takes_pieces = reply.takes_pieces
        if reply.is_partial:
            return
        tags = set(reply.tags)
        for _ in range(state.tags_max // mailbox.TAGS_LISTED_MAX):
            if len(reply.tags) < mailbox.TAGS_LISTED_MAX:
                break
            reply = await self._request(state, DepositRequest(self._peer, after=reply.tags[-1]))
            tags.update(reply.tags)
        if not tags or tags != state.tags:
            state.through = 0
        state.tags = tags

    async def _deposit_receipts(self, state: _MailboxState, packer: ParcelPacker) -> bool:
        """Return whether the mailbox has taken them all.

        Receipts go first, since they are small, and each lets the peer stop sending a letter.
        """
        for tag in packer.receipts:
            if tag not in state.tags and not await self._deposit_one(state, packer.pack_receipts(tag)):
                return False
        return True

    async def _deposit_letters(
        self, state: _MailboxState, packer: ParcelPacker, support: LetterSupport, *, marks_stored: bool
    ) -> bool:
        """Return whether the mailbox has taken them all."""
        takes_pieces = state.takes_pieces and support is LetterSupport.FULL
        pieces = PieceDepositor(self._peer, self._store, packer, takes_pieces=takes_pieces)
        while True:
            count_max = 1 if state.is_full else mailbox.PAGE_PARCELS_MAX  # one shows whether it still is
            read = partial(
                transactions.read_fit_backlog,
                peer=self._peer,
                support=support,
                after=state.through,
                count_max=count_max,
            )
            backlog = await self._store.run(read, on_loop=True)
            letters = backlog.without_pulls
            offered, page = await pieces.pack_page(letters, state.tags, state.page_size.bytes)
            sent = {parcel.tag for parcel in page}
            ids = [
                one.letter.id for one in carrying.without_pieces(offered) if packer.tag(one.letter.id) in sent
            ]
            if not self._store.departures.try_depart(ids, contact_of(state.target).aid):
                continue  # one has just been withdrawn
            if page:
                await self._deposit_page(state, page)
            offered = await pieces.handle_reply(offered, state.tags)
            state.lacks_files |= pieces.has_left_out and support is LetterSupport.FULL
            held = list(takewhile(lambda queued: packer.tag(queued.letter.id) in state.tags, offered))
            newly_held = [queued.letter.id for queued in held if not queued.is_stored]
            if newly_held and marks_stored:
                mark = partial(transactions.mark_waiting, ids=newly_held, status=DeliveryStatus.STORED)
                await self._store.run(mark, on_loop=True)
            has_whole_batch = len(held) == len(letters)
            passed = backlog.letters if has_whole_batch else held  # the former has the pulls too
            if passed:
                state.through = passed[-1].position
            # The mailboxes that come after a named one may have space for the file as well as its message.
            is_file_left_out = pieces.has_refused and state.is_named
            state.is_full = len(held) < len(offered) or is_file_left_out
            if state.is_full:
                return False
            if has_whole_batch and backlog.has_last_letter:
                return True
            if not backlog.letters:  # the next waits until it is known whether the peer takes it
                return False

    async def _deposit_one(self, state: _MailboxState, parcel: Parcel) -> bool:
        if parcel.tag not in state.tags:
            await self._deposit_page(state, [parcel])
        return parcel.tag in state.tags

    async def _deposit_page(self, state: _MailboxState, page: list[Parcel]) -> None:
        began = anyio.current_time()
        reply = await self._request(state, DepositRequest(self._peer, tuple(page), known=len(state.tags)))
        state.tags.update(reply.tags)
        if len(state.tags) > state.tags_max:
            raise Malformed("the mailbox claims far more parcels than its quota allows")
        state.page_size.handle_done(sum(len(parcel.data) for parcel in page), anyio.current_time() - began)

    async def _request(self, state: _MailboxState, question: DepositRequest) -> DepositReply:
        local = self._store.agent_context.aid
        holder = contact_of(state.target)
        fields = evolve(question, is_named=state.is_named).fields()
        reply = DepositReply.read(
            await request(
                self._pool, local, holder.aid, mailbox.MAGIC, fields, mailbox.FRAME_BYTES_MAX, holder.address
            )
        )
        if isinstance(state.target, NamedMailbox):
            if reply.free_bytes is None:
                raise _Refused("the mailbox serves neither party")
            self._named_mailboxes.report_space(state.target.address, reply.free_bytes)
        return reply


def contact_of(target: Target) -> NodeContact:
    return target.node.contact if isinstance(target, NamedMailbox) else target
