"""Fetching what holders have for one agent: notes in the DHT, and parcels in mailboxes.

`MailboxPoller` looks up the agent's own key, which gives the notes and shows the nodes that have parcels.
It also asks the node's named mailboxes, and those that senders refer it to. `MailboxReader` then visits each
that has parcels. Both pass what they get to `InboundHandlers`.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Container, Iterable
from functools import partial

import anyio
import anyio.lowlevel

from a2al._base.concurrency import Notifier, TaskScope, WakeTimer
from a2al._net.rpc import FAILURES
from a2al._runtime.context import AgentContext
from a2al._runtime.mailbox.named import NamedMailbox
from a2al._runtime.messages.inbound import InboundHandlers
from a2al._runtime.messages.mailbox_reader import FoundReferral, Holder, MailboxReader, ReadState
from a2al._runtime.messages.own_mailboxes import TermsCheck
from a2al._runtime.messages.receiving import DHT, Arrival, is_finished
from a2al._runtime.messages.referrals import ReferralFollower
from a2al._runtime.messages.restoring import InboxRestorer
from a2al._runtime.messages.sending import DeliveryManager, DeliveryNetwork
from a2al._runtime.messages.transactions import MessageTransaction
from a2al.core.addresses import Address
from a2al.core.bounded import LruCache
from a2al.core.dht.messages import Features
from a2al.core.dht.outputs import Joined, RecordPushed, RespondingNode, SubscriptionEvent
from a2al.core.dht.records import Record, RecordType
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages import routes
from a2al.core.messages.notes import Untimely

POLL_DELAY_FIRST_S = 5.0  # each later delay is four times the last
POLL_DELAY_MAX_S = 600.0
POLL_GAP_MIN_S = 0.5  # however often holders say that there is something
FIRST_CHECK_MAX_S = 5.0  # for which `consume` waits before it hands out what an earlier run has left
PUSHED_MAX = 256  # notes waiting to be opened; the next poll finds any others
SEEN_MAX = 4096  # notes that are remembered as dealt with
VISITS_MAX = 32  # at once
NAMED_STATES_MAX = 256
ABSENT_DELAY_S = 60.0  # before one of our named mailboxes is asked again
REREAD_DELAY_S = 10.0  # after space is made in a full inbox, before what did not fit is fetched again
UNTIMELY_DELAY_S = 600.0  # before parcels that our clock refused are fetched again, unless it is set first

_Work = Callable[[], Awaitable[None]]

logger = logging.getLogger("a2al.messages")


class MailboxPoller:
    """Finds what holders have for one agent. Run both of `keep_listening` and `keep_polling`."""

    def __init__(
        self,
        agent_context: AgentContext,
        inbound: InboundHandlers,
        delivery_manager: DeliveryManager,
        network: DeliveryNetwork,
        restorer: InboxRestorer | None,
        task_scope: TaskScope,
    ) -> None:
        self._agent_context = agent_context
        self.has_answers = False  # whether any other node answered the last poll
        self._key = node_id(agent_context.aid)
        self._inbound = inbound
        self._dht = network.dht
        self._named_mailboxes = network.named_mailboxes
        self._task_scope = task_scope
        self._terms_check = TermsCheck(agent_context.aid, network.pool, network.named_mailboxes)
        self._reader = MailboxReader(
            agent_context,
            inbound,
            delivery_manager,
            network.pool,
            restorer,
            on_untimely=lambda: self._reread_in(UNTIMELY_DELAY_S),
        )
        self._follower = ReferralFollower(self._read_named)
        self._named_tasks: dict[object, _Work | None] = {}  # those under way, and what each does next
        self._pushed: dict[bytes, Record] = {}  # by signature
        self._is_dealt_with: LruCache[bytes, bool] = LruCache(SEEN_MAX)  # by signature
        self._push_timer = WakeTimer()
        self._poll_timer = WakeTimer()
        self._visits: dict[AID, bool] = {}  # those under way, and whether each should be made again
        self._read_states: dict[AID, ReadState] = {}
        self._named_holders: LruCache[AID, bool] = LruCache(NAMED_STATES_MAX)  # whose states outlast a poll
        self._reread_at = math.inf
        self._is_poll_due = True  # from when there is a reason for a poll, until that has begun
        self._is_polling = False
        self._gap = anyio.CancelScope()
        self._is_closing = False
        self._is_closed = False
        self._has_checked = False
        self._changed = Notifier()

    @property
    def _is_busy(self) -> bool:
        return self._is_poll_due or self._is_polling or bool(self._visits or self._named_tasks)

    async def keep_listening(self) -> None:
        """Subscribe to the agent's key, and take the notes that holders push."""
        with self._dht.subscribed(self._key, self._handle_dht_event):
            while True:
                await self._push_timer.wait()
                pushed = self._pushed
                self._pushed = {}
                await self._take_notes(pushed.values())

    async def keep_polling(self, node: AID) -> None:
        """Poll ever more rarely, and whenever a holder says so. `node` is ours, which has a mailbox too."""
        delay_s = POLL_DELAY_FIRST_S
        while True:
            self._is_poll_due = False
            self._is_polling = True
            visited: set[AID] = set()
            for holder in await self._poll(node, visited):
                self._start_visit(holder, visited)
            self._is_polling = False
            self._changed.notify()
            with anyio.CancelScope() as self._gap:
                await anyio.sleep(0 if self._is_closing else POLL_GAP_MIN_S)
            self._poll_timer.wake_by(min(anyio.current_time() + delay_s, self._reread_at))
            delay_s = min(4 * delay_s, POLL_DELAY_MAX_S)
            await self._poll_timer.wait()

    async def wait_for_first_check(self) -> None:
        """Wait, but not for long, until what holders are known to have has been read once in this run."""
        with anyio.move_on_after(FIRST_CHECK_MAX_S):
            while self._is_busy and not self._has_checked:
                await self._changed.wait()
            self._has_checked = True

    async def flushed(self) -> None:
        """Wait until every mailbox that is known to have parcels has been read, and has had its releases."""
        self._is_closing = True
        self._gap.cancel()
        await self.idle()

    def poll_now(self) -> None:
        """Begin a poll at once, unless one is under way or mailboxes are being read."""
        if not (self._is_polling or self._visits):
            self._poll_soon()
            self._gap.cancel()

    async def idle(self) -> None:
        """Wait until no poll is due, and no mailbox is being read."""
        while self._is_busy and not self._is_closed:
            await self._changed.wait()

    def close(self) -> None:
        self._is_closed = True
        self._changed.notify()

    def handle_commit(self, tx: MessageTransaction) -> None:
        """Plan to fetch again what did not fit, if a message has left the inbox."""
        # An inbox copy takes up space until the answers to its message have left.
        may_have_space = tx.finished or tx.has_freed_space or (tx.is_portable and tx.status_changes)
        if may_have_space and any(state.postponed for state in self._read_states.values()):
            self._reread_in(REREAD_DELAY_S)

    async def _poll(self, node: AID, visited: set[AID]) -> list[Holder]:
        """Take the notes in the DHT, and return the mailboxes that have parcels."""
        if anyio.current_time() >= self._reread_at:
            self._read_states = {}
            self._reread_at = math.inf
        for address in (*self._named_mailboxes.own, *self._named_mailboxes.former):
            self._start_named_task(address, partial(self._ask_own, address, visited))
        async with self._dht.poll_slots:
            result = await self._dht.search_in_full(self._key, RecordType.NOTE)
        self.has_answers = bool(result.answerers)
        await self._take_notes(found.verified.record for found in result.sightings)
        holders = [_holder_of(other) for other in result.answerers if other.has_parcels]
        if self._dht.machine.responder.has_parcels(self._key):
            holders.insert(0, Holder(node, address=None, takes_releases=True))
        found = {holder.aid for holder in holders}
        self._read_states = {
            aid: state
            for aid, state in self._read_states.items()
            if aid in found or self._named_holders.get(aid)
        }
        return holders

    async def _ask_own(self, address: Address, visited: set[AID]) -> None:
        """Have one of the node's named mailboxes visited if it has parcels, and check that it serves us."""
        if found := await self._ask_named(address):
            if found.node.has_parcels:
                self._start_visit(_holder_of(found.node), visited)
            await self._terms_check.run_if_due(found)

    async def _read_named(self, address: Address) -> Container[AID] | None:
        """Read a mailbox to its end. Return the senders whose parcels are left, or None if that failed."""
        found = await self._ask_named(address)
        if found is None:
            return None
        if not found.node.has_parcels:
            return ()
        holder = _holder_of(found.node)
        while holder.aid in self._visits:
            await self._changed.wait()
        self._visits[holder.aid] = False
        state = self._read_states.setdefault(holder.aid, ReadState())
        return state.postponed | state.lingering if await self._read(holder, state) else None

    async def _ask_named(self, address: Address) -> NamedMailbox | None:
        try:
            found = await self._named_mailboxes.ask(address, self._key)
        except FAILURES:
            if address in self._named_mailboxes.own:
                self._poll_timer.wake_by(anyio.current_time() + ABSENT_DELAY_S)
            return None
        aid = found.node.contact.aid
        self._named_holders.put(aid, True)
        if not found.node.has_parcels and aid not in self._visits:
            self._read_states.pop(aid, None)
        return found

    def _start_named_task(self, name: object, work: _Work) -> None:
        """Start some work with named mailboxes, after any of the same name that is under way."""

        async def run() -> None:
            while due := self._named_tasks[name]:
                self._named_tasks[name] = None
                await due()
            del self._named_tasks[name]
            self._changed.notify()

        if name not in self._named_tasks:
            self._task_scope.start(run)
        self._named_tasks[name] = work

    def _reread_in(self, delay_s: float) -> None:
        """Plan to read every mailbox from its start."""
        self._reread_at = min(self._reread_at, anyio.current_time() + delay_s)
        self._poll_timer.wake_by(self._reread_at)

    def _handle_dht_event(self, event: SubscriptionEvent) -> None:
        if isinstance(event, Joined) and self._reread_at < math.inf:  # the clock may have been set
            self._reread_in(0)
        if not isinstance(event, RecordPushed):
            self._poll_soon()
            return
        record = event.verified.record
        if record.type == RecordType.NOTE and not self._is_dealt_with.get(record.signature):
            if len(self._pushed) < PUSHED_MAX:
                self._pushed[record.signature] = record
            self._push_timer.wake()

    async def _take_notes(self, records: Iterable[Record]) -> None:
        """Open and commit the notes that are new, in the order in which they were signed."""
        opened: dict[bytes, Arrival] = {}
        for record in sorted(records, key=lambda record: record.seq):
            if self._is_dealt_with.get(record.signature):
                continue
            await anyio.lowlevel.checkpoint()  # a wallet's proof takes milliseconds
            try:
                arrival = self._inbound.unseal(record, DHT, (routes.UNKNOWN_VIA_DHT,))
            except Malformed as error:
                logger.debug("A note from %s is not taken: %s", record.aid, error)
                self._is_dealt_with.put(record.signature, not isinstance(error, Untimely))
                continue
            if not arrival.batch.mailboxes:
                opened[record.signature] = arrival
            elif record.signature not in self._named_tasks:
                self._start_named_task(record.signature, partial(self._follow_note, record, arrival))
        if not opened:
            return
        try:
            results = await self._inbound.commit(list(opened.values()), postponed=set())
        except FAILURES as error:
            logger.warning("Notes for %s are left with their holders: %s", self._agent_context.aid, error)
            return
        for signature, receipts in zip(opened, results, strict=True):
            self._is_dealt_with.put(signature, is_finished(receipts))

    async def _follow_note(self, record: Record, arrival: Arrival) -> None:
        """Follow a referral that has come as a note in the DHT. If that fails, a later poll finds it."""
        referral = FoundReferral(record.aid, arrival.batch.mailboxes, digest=b"")
        self._is_dealt_with.put(record.signature, bool(await self._follower.follow({0: referral})))

    async def _follow_parcels(self, holder: Holder, state: ReadState) -> None:
        followed = await self._follower.follow(dict(state.referrals))
        await self._reader.release_referrals(holder, state, followed)

    def _start_visit(self, holder: Holder, visited: set[AID]) -> None:
        """Read a mailbox in a task of its own, so that a slow one holds up no other.

        `visited` has those that the same poll has found already. A named mailbox may be found twice, which
        is no sign of new parcels.
        """
        if holder.aid in visited:
            return
        visited.add(holder.aid)
        if holder.aid in self._visits:
            self._visits[holder.aid] = True
        elif len(self._visits) < VISITS_MAX:
            self._visits[holder.aid] = False
            self._task_scope.start(
                partial(self._visit, holder, self._read_states.setdefault(holder.aid, ReadState()))
            )

    async def _visit(self, holder: Holder, state: ReadState) -> None:
        await self._read(holder, state)
        if state.referrals:
            self._start_named_task(holder.aid, partial(self._follow_parcels, holder, state))

    async def _read(self, holder: Holder, state: ReadState) -> bool:
        """Read a mailbox that has been put in `_visits`, and return whether that got to its end."""
        is_at_end = await self._reader.read(holder, state)
        was_found_again = self._visits.pop(holder.aid)
        if was_found_again:
            self._poll_soon()
        self._changed.notify()
        return is_at_end

    def _poll_soon(self) -> None:
        self._is_poll_due = True
        self._poll_timer.wake()


def _holder_of(node: RespondingNode) -> Holder:
    return Holder(node.contact.aid, node.contact.address, bool(node.features & Features.HANDOVER))
