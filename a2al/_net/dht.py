"""The driver of the DHT machine, which gives it datagrams and timers, and lets tasks wait for its results."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import anyio
import anyio.lowlevel

from a2al._base.concurrency import BackgroundTasks, Notifier, WakeTimer
from a2al._base.environment import Environment
from a2al._net.mux import DatagramMux, Runs
from a2al._net.seeds import Seeds
from a2al.core.addresses import Address, Scope, origin, scope
from a2al.core.bounded import FairQueue
from a2al.core.dht.messages import RECEIVED_BYTES_MAX, NodeContact, is_request
from a2al.core.dht.node_dht import NodeDht
from a2al.core.dht.outputs import (
    AddressChanged,
    ClockStepped,
    ClockVerdictChanged,
    Commit,
    ContactsChanged,
    Found,
    FoundRecord,
    Joined,
    LeaveProgressed,
    MailWaiting,
    NotesPosted,
    Output,
    RecordPushed,
    RecordsPublished,
    RespondingNode,
    SearchEnded,
    SeedsWanted,
    Send,
    SubscriptionEvent,
)
from a2al.core.dht.records import Record
from a2al.core.identity.aid import AID
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant

JOIN_TIMEOUT_S = 1.8
PUBLISH_TIMEOUT_S = 15.0
NO_PEERS_WARNING_S = 10.0  # after joining should be over, before having no peers is worth a warning
UNREAD_MAX = 2048  # datagrams
READS_AT_ONCE = 8
POLLS_AT_ONCE = 16  # or a node of many agents, as it joins, would bury its first peer in searches

SearchListener = Callable[[Found | SearchEnded], None]

logger = logging.getLogger("a2al.dht")


def key_advice(mux: DatagramMux) -> str:
    """Give the sentence for errors that a seed with another network key is as silent as one that is down."""
    if mux.cipher:
        return "A seed answers only if it has the same `network_key`."
    return "One on a private network answers only a node that has its `network_key`."


class DhtStorage(Protocol):
    """What saves the machine's records and peers. It sends a commit's reply once that is durable."""

    def commit(self, commit: Commit) -> None: ...

    def save_peers(self, peers: list[NodeContact]) -> None: ...


class DhtDriver:
    """The driver of the node's DHT machine. Others read `machine` freely, and change it inside `act`.

    `status_changed` is woken when the node's addresses, contacts or seeds change. Each search for mail holds
    one of `poll_slots`.
    """

    def __init__(
        self,
        machine: NodeDht,
        mux: DatagramMux,
        seeds: Seeds,
        storage: DhtStorage,
        tasks: BackgroundTasks,
        environment: Environment,
        status_changed: WakeTimer,
    ) -> None:
        self.machine = machine
        self.mux = mux
        self.contact_listeners: list[Callable[[], None]] = []
        self.clock_listeners: list[Callable[[ClockStepped | ClockVerdictChanged], None]] = []
        self.poll_slots = anyio.Semaphore(POLLS_AT_ONCE, fast_acquire=True)
        self._transport = mux.transport
        self._status_changed = status_changed
        self._seeds = seeds
        self._storage = storage
        self._tasks = tasks
        self._environment = environment
        self._timer = WakeTimer()
        self._changed = Notifier()
        self._unread: FairQueue[tuple[bytes, Address]] = FairQueue(UNREAD_MAX)
        self._arrived = Notifier()
        self._search_listeners: dict[int, SearchListener] = {}
        self._posts: dict[int, int | None] = {}  # each with its count of holders, once it is done
        self._subscribers: dict[bytes, list[Callable[[SubscriptionEvent], None]]] = {}
        self._looking_up: set[str] = set()
        self._joining_until = 0.0
        self._expects_peers = True
        self._has_warned = False

    @property
    def peers(self) -> int:
        return self.machine.count_peers(self._environment.now())

    def start(self, node: Signer, saved_peers: list[Address]) -> None:
        """Publish the node's own record, and join by the seeds and by the peers of the last run."""
        self._report_local_addresses()
        with self.act() as now:
            self._joining_until = now.mono + JOIN_TIMEOUT_S
            self.machine.host(node, now)
            self.machine.ping(saved_peers, now)
            if self._seeds.given:
                self.machine.join(now)
        self._tasks.start(self._run_timers)
        self._tasks.start(self._keep_reading)
        self._tasks.start(self._keep_pinging_neighbours, bool(saved_peers or self._seeds.given))

    def handle_network_change(self) -> None:
        with self.act() as now:
            self.machine.handle_network_change(now)
        self._report_local_addresses()

    def close(self) -> None:
        """Wake the tasks that wait for a result, so that they find the node closed."""
        self._changed.notify()

    @contextmanager
    def act(self) -> Iterator[Instant]:
        """Call the machine inside the block. What comes of that is carried out at the block's end."""
        now = self._environment.now()
        yield now
        if self._tasks.closed:
            return
        for output in self.machine.drain(now):
            if self._environment.trace:
                self._environment.trace(output)
            self._carry_out(output, now)
        self._timer.wake_by(self.machine.deadline)

    def handle_datagrams(self, runs: Runs) -> None:
        """Queue datagrams for the machine. Each costs a signature check, so origins take turns."""
        for datagrams, source in runs:
            for datagram in datagrams:
                if len(datagram) <= RECEIVED_BYTES_MAX:
                    self._unread.offer(origin(source), (datagram, source))
        self._arrived.notify()

    @contextmanager
    def searching(self, key: bytes, type: int, listener: SearchListener) -> Iterator[None]:
        """Search for the length of the block. `listener` may be called before the block begins."""
        with self.act() as now:
            number = self.machine.search(key, type, now)
            self._search_listeners[number] = listener
        try:
            yield
        finally:
            del self._search_listeners[number]
            self.machine.stop_search(number)

    @contextmanager
    def subscribed(self, key: bytes, listener: Callable[[SubscriptionEvent], None]) -> Iterator[None]:
        """Subscribe to a key for the length of the block. `listener` must not call `act`."""
        if key not in self._subscribers:
            self.machine.subscribe(key, self._environment.now())
        listeners = self._subscribers.setdefault(key, [])
        listeners.append(listener)
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._subscribers[key]
                self.machine.unsubscribe(key)

    async def search(self, key: bytes, type: int) -> tuple[FoundRecord, ...]:
        """Find the newest valid record of each slot under a key."""
        await self.joined()
        self._warn_if_alone()
        return (await self.search_in_full(key, type)).sightings

    async def search_in_full(self, key: bytes, type: int) -> SearchEnded:
        """Search, and give the nodes that answered too. It logs no warning, so it suits background work."""
        outputs: list[Found | SearchEnded] = []
        await self.joined()
        with self.searching(key, type, outputs.append):
            await self._until(lambda: bool(outputs) and isinstance(outputs[-1], SearchEnded))
        assert isinstance(outputs[-1], SearchEnded)
        return outputs[-1]

    async def post(self, key: bytes, notes: Sequence[Record]) -> bool:
        """Store notes at the closest nodes. Return whether any took them all."""
        with self.act() as now:
            number = self.machine.post(key, notes, now)
            self._posts[number] = None
        try:
            await self._until(lambda: self._posts[number] is not None)
            return bool(self._posts[number])
        finally:
            del self._posts[number]

    async def ask_for_mail(self, address: Address, key: bytes, *, subscribe: bool) -> RespondingNode | None:
        """Do what `NodeDht.ask_for_mail` documents, and return its result."""
        results: list[RespondingNode | None] = []

        def handle_done(result: RespondingNode | None) -> None:
            results.append(result)
            self._changed.notify()

        with self.act() as now:
            self.machine.ask_for_mail(address, key, now, handle_done, subscribe=subscribe)
        await self._until(lambda: bool(results))
        return results[0]

    async def joined(self) -> None:
        """Wait for a first peer, but only in the node's first moments."""
        with anyio.CancelScope(deadline=self._joining_until):
            await self._until(lambda: bool(self.machine.contacts) or not self._expects_peers)

    async def published(self, aid: AID) -> None:
        """Wait until the AID's records are with the holders that answer. With no peers there are none."""
        await self.joined()
        with anyio.move_on_after(PUBLISH_TIMEOUT_S):
            await self._until(lambda: self.machine.is_published(aid) or not self.machine.contacts)

    async def leave(self) -> None:
        """Take nothing more for others, and wait to learn which contacts are still there."""
        with self.act() as now:
            self.machine.leave(now)
        await self._until(lambda: not self.machine.replica_peers.is_checking_liveness)

    async def liveness_checked(self) -> None:
        """After `leave`, wait until the slow contacts too have answered or timed out."""
        await self._until(lambda: self.machine.replica_peers.has_checked_liveness)

    async def handed_over(self) -> None:
        """After `leave`, wait until other nodes have the records that this one held."""
        await self._until(lambda: self.machine.handover.is_settled)

    def _carry_out(self, output: Output, now: Instant) -> None:
        match output:
            case Send():
                self.mux.send_for_dht(output.datagram, output.address, is_request=is_request(output.body))
            case Commit():
                self._storage.commit(output)
            case Found() | SearchEnded():
                if search_listener := self._search_listeners.get(output.search):
                    search_listener(output)
                self._changed.notify()
            case ContactsChanged():
                self._handle_contacts_changed()
            case AddressChanged():
                self._status_changed.wake()
            case RecordsPublished() | LeaveProgressed():
                self._changed.notify()
            case NotesPosted() if output.post in self._posts:
                self._posts[output.post] = output.holders
                self._changed.notify()
            case RecordPushed() | MailWaiting() | Joined():
                self._notify_subscribers(output)
            case ClockStepped() | ClockVerdictChanged():
                for clock_listener in self.clock_listeners:
                    clock_listener(output)
            case SeedsWanted():
                if now.mono > self._joining_until + NO_PEERS_WARNING_S:
                    self._warn_if_alone()
                self._look_up_seeds()

    def _handle_contacts_changed(self) -> None:
        contacts = self.machine.contacts
        if contacts:
            self._has_warned = False
        self._storage.save_peers(contacts)
        self._changed.notify()
        self._status_changed.wake()
        for listener in self.contact_listeners:
            listener()

    def _warn_if_alone(self) -> None:
        """Warn that no seed answers, once until the node has had a peer again."""
        if self._seeds.given and not self.machine.contacts and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "No seed of %s answers, so this node can find only its own agents. %s",
                self._seeds.given,
                key_advice(self.mux),
            )

    def _notify_subscribers(self, event: SubscriptionEvent) -> None:
        keys = self._subscribers.keys() if isinstance(event, Joined) else [event.key]
        for key in keys:
            for listener in self._subscribers.get(key, ()):
                listener(event)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._tasks.check_open()
            await self._changed.wait()

    async def _run_timers(self) -> None:
        while True:
            await self._timer.wait()
            with self.act() as now:
                self.machine.handle_timeout(now)

    async def _keep_reading(self) -> None:
        """Read a few datagrams at a turn, so that under a flood the socket and connections still move."""
        while True:
            if self._unread:
                await anyio.lowlevel.checkpoint()
            else:
                await self._arrived.wait()
            with self.act() as now:
                for datagram, source in self._unread.take(READS_AT_ONCE):
                    self.machine.handle_datagram(datagram, source, now)

    async def _keep_pinging_neighbours(self, expects_peers: bool) -> None:
        """Ping the nodes that the transport itself knows of: those there at the start, and each new one."""
        wait = False
        while True:
            neighbours = await self._transport.neighbours(wait=wait)
            wait = True
            expects_peers = expects_peers or bool(neighbours)
            self._expects_peers = expects_peers
            self._changed.notify()
            with self.act() as now:
                self.machine.ping(neighbours, now)
            await anyio.lowlevel.checkpoint()

    def _report_local_addresses(self) -> None:
        bound_host, port = self.mux.bound
        hosts = self._transport.local_hosts() if scope(bound_host) is Scope.NOWHERE else [bound_host]
        with self.act() as now:
            self.machine.handle_local_addresses([(host, port) for host in hosts], now)

    def _look_up_seeds(self) -> None:
        """Look up each name in a task of its own, so that a slow one holds up no other."""
        for name in self._seeds.names:
            if name not in self._looking_up:
                self._looking_up.add(name)
                self._tasks.start(self._look_up_seed, name)

    async def _look_up_seed(self, name: str) -> None:
        await self._seeds.look_up(name, self._transport)
        self._looking_up.remove(name)
        with self.act() as now:
            self.machine.handle_seeds(self._seeds.seeds, self._seeds.backups, now)
        self._status_changed.wake()
