"""The driver of the DHT machine."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Protocol

import anyio
import anyio.lowlevel

from a2al._base.concurrency import BackgroundTasks, Notifier, WakeTimer
from a2al._base.environment import Environment
from a2al._net.mux import DatagramMux, Runs
from a2al._net.seeds import Seeds
from a2al.core.addresses import Address, Scope, origin, scope
from a2al.core.bounded import FairQueue
from a2al.core.dht.machine import Dht
from a2al.core.dht.messages import RECEIVED_BYTES_MAX, Contact, is_request
from a2al.core.dht.outputs import (
    AddressChanged,
    ClockJudged,
    ClockStepped,
    Commit,
    ContactsChanged,
    Found,
    FoundRecord,
    Joined,
    Leaving,
    MailWaiting,
    Posted,
    Published,
    RecordPushed,
    SearchEnded,
    SeedsWanted,
    Send,
    SubscriptionEvent,
)
from a2al.core.dht.records import Record
from a2al.core.identity.aid import AID
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant

JOIN_PATIENCE_S = 1.8
PUBLISH_PATIENCE_S = 15.0
ALONE_S = 10.0  # at the start, before that is worth a warning
UNREAD_MAX = 2048  # datagrams
READS_AT_ONCE = 8
POLLS_AT_ONCE = 16  # or a node of many agents, as it joins, would bury its first peer in searches

Watcher = Callable[[Found | SearchEnded], None]

logger = logging.getLogger("a2al.dht")


def key_advice(port: DatagramMux) -> str:
    """A seed with another key is silent, just as one that is down."""
    if port.cipher:
        return "A seed answers only if it has the same `network_key`."
    return "One on a private network answers only a node that has its `network_key`."


class DhtStorage(Protocol):
    """Whoever saves what the machine wants saved."""

    def commit(self, commit: Commit) -> None: ...

    def save_peers(self, peers: list[Contact]) -> None: ...


class DhtDriver:
    """`news` is rung when our position or our contacts change. A search for mail takes one of `polls`."""

    def __init__(
        self,
        machine: Dht,
        port: DatagramMux,
        seeds: Seeds,
        keeper: DhtStorage,
        tasks: BackgroundTasks,
        environment: Environment,
        news: WakeTimer,
    ) -> None:
        self.machine = machine
        self.port = port
        self.contact_listeners: list[Callable[[], None]] = []
        self.clock_listeners: list[Callable[[ClockStepped | ClockJudged], None]] = []
        self.polls = anyio.Semaphore(POLLS_AT_ONCE, fast_acquire=True)
        self._transport = port.transport
        self._news = news
        self._seeds = seeds
        self._keeper = keeper
        self._tasks = tasks
        self._environment = environment
        self._timer = WakeTimer()
        self._changed = Notifier()
        self._unread: FairQueue[tuple[bytes, Address]] = FairQueue(UNREAD_MAX)
        self._arrived = Notifier()
        self._watchers: dict[int, Watcher] = {}
        self._posts: dict[int, int | None] = {}
        self._listeners: dict[bytes, list[Callable[[SubscriptionEvent], None]]] = {}
        self._looking_up: set[str] = set()
        self._joining_until = 0.0
        self._expects_peers = True
        self._warned = False

    @property
    def peers(self) -> int:
        return self.machine.count_peers(anyio.current_time())

    def start(self, node: Signer, saved_peers: list[Address]) -> None:
        self._see_interfaces()
        with self.act() as now:
            self._joining_until = now.mono + JOIN_PATIENCE_S
            self.machine.host(node, now)
            self.machine.greet(saved_peers, now)
            if self._seeds.given:
                self.machine.join(now)
        self._tasks.start(self._keep_time)
        self._tasks.start(self._keep_reading)
        self._tasks.start(self._keep_greeting, bool(saved_peers or self._seeds.given))

    def handle_network_change(self) -> None:
        with self.act() as now:
            self.machine.handle_network_change(now)
        self._see_interfaces()

    def close(self) -> None:
        self._changed.notify()

    @contextmanager
    def act(self) -> Iterator[Instant]:
        """Call the machine inside the block. What comes of that is carried out at the block's end."""
        yield (now := self._environment.now())
        if self._tasks.closed:
            return
        for output in self.machine.drain(now):
            if self._environment.trace:
                self._environment.trace(output)
            match output:
                case Send():
                    self.port.send_for_dht(
                        output.datagram, output.address, is_request=is_request(output.body)
                    )
                case Commit():
                    self._keeper.commit(output)
                case Found() | SearchEnded():
                    if watcher := self._watchers.get(output.search):
                        watcher(output)
                    self._changed.notify()
                case ContactsChanged():
                    self._warned &= not self.machine.contacts
                    self._keeper.save_peers(self.machine.contacts)
                    self._changed.notify()
                    self._news.wake()
                    for on_contacts in self.contact_listeners:
                        on_contacts()
                case AddressChanged():
                    self._news.wake()
                case Published() | Leaving():
                    self._changed.notify()
                case Posted() if output.post in self._posts:
                    self._posts[output.post] = output.holders
                    self._changed.notify()
                case RecordPushed() | MailWaiting() | Joined():
                    self._tell(output)
                case ClockStepped() | ClockJudged():
                    for listener in self.clock_listeners:
                        listener(output)
                case SeedsWanted():
                    if now.mono > self._joining_until + ALONE_S:
                        self._warn_if_alone()
                    self._look_up_seeds()
        self._timer.wake_by(self.machine.deadline)

    def handle_datagrams(self, runs: Runs) -> None:
        for datagrams, source in runs:
            for datagram in datagrams:
                if len(datagram) <= RECEIVED_BYTES_MAX:
                    self._unread.offer(origin(source), (datagram, source))
        self._arrived.notify()

    @contextmanager
    def searching(self, key: bytes, type: int, watcher: Watcher) -> Iterator[None]:
        """Search for the length of the block. `watcher` may be called before the block begins."""
        with self.act() as now:
            self._watchers[number := self.machine.search(key, type, now)] = watcher
        try:
            yield
        finally:
            del self._watchers[number]
            self.machine.stop_search(number)

    @contextmanager
    def watching(self, key: bytes, listener: Callable[[SubscriptionEvent], None]) -> Iterator[None]:
        """Hear what is stored under a key, for the length of the block. `listener` must not act."""
        if key not in self._listeners:
            self.machine.watches.add(key, self._environment.now())
        (listeners := self._listeners.setdefault(key, [])).append(listener)
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[key]
                self.machine.watches.remove(key)

    async def search(self, key: bytes, type: int) -> tuple[FoundRecord, ...]:
        """The newest valid record of each slot."""
        await self.joined()
        self._warn_if_alone()
        return (await self.survey(key, type)).sightings

    async def survey(self, key: bytes, type: int) -> SearchEnded:
        outputs: list[Found | SearchEnded] = []
        await self.joined()
        with self.searching(key, type, outputs.append):
            await self._until(lambda: bool(outputs) and isinstance(outputs[-1], SearchEnded))
        assert isinstance(outputs[-1], SearchEnded)
        return outputs[-1]

    async def post(self, key: bytes, notes: Sequence[Record]) -> bool:
        """Store notes at the closest nodes. Return whether any took them all."""
        with self.act() as now:
            self._posts[number := self.machine.post(key, notes, now)] = None
        try:
            await self._until(lambda: self._posts[number] is not None)
            return bool(self._posts[number])
        finally:
            del self._posts[number]

    async def joined(self) -> None:
        """Wait for a first peer, but only in the node's first moments."""
        with anyio.CancelScope(deadline=self._joining_until):
            await self._until(lambda: bool(self.machine.contacts) or not self._expects_peers)

    async def published(self, aid: AID) -> None:
        """Wait until the AID's records are with the holders that answer. With no peers there are none."""
        await self.joined()
        with anyio.move_on_after(PUBLISH_PATIENCE_S):
            await self._until(lambda: self.machine.is_published(aid) or not self.machine.contacts)

    async def leave(self) -> None:
        """Take nothing more for others, and wait to learn which contacts are still there."""
        with self.act() as now:
            self.machine.leave(now)
        await self._until(lambda: not self.machine.fellows.is_calling_roll)

    async def roll_called(self) -> None:
        await self._until(lambda: self.machine.fellows.has_called_roll)

    async def handed_over(self) -> None:
        """After `leave`, wait until other nodes have the records that this one held."""
        await self._until(lambda: self.machine.handover.is_settled)

    def _warn_if_alone(self) -> None:
        """Once, until the node has had a peer again."""
        if self._seeds.given and not self.machine.contacts and not self._warned:
            self._warned = True
            logger.warning(
                "No seed of %s answers, so this node can find only its own agents. %s",
                self._seeds.given,
                key_advice(self.port),
            )

    def _tell(self, news: SubscriptionEvent) -> None:
        for key in self._listeners if isinstance(news, Joined) else [news.key]:
            for listener in self._listeners.get(key, ()):
                listener(news)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._tasks.check_open()
            await self._changed.wait()

    async def _keep_time(self) -> None:
        while True:
            await self._timer.wait()
            with self.act() as now:
                self.machine.handle_timeout(now)

    async def _keep_reading(self) -> None:
        """A few at a turn, so that under a flood the port is still emptied and connections still move."""
        while True:
            await (anyio.lowlevel.checkpoint() if self._unread else self._arrived.wait())
            with self.act() as now:
                for datagram, source in self._unread.take(READS_AT_ONCE):
                    self.machine.handle_datagram(datagram, source, now)

    async def _keep_greeting(self, has_others: bool) -> None:
        for is_later in chain([False], repeat(True)):
            neighbours = await self._transport.neighbours(wait=is_later)
            self._expects_peers = has_others = has_others or bool(neighbours)
            self._changed.notify()
            with self.act() as now:
                self.machine.greet(neighbours, now)
            await anyio.lowlevel.checkpoint()

    def _see_interfaces(self) -> None:
        bound = self.port.bound
        hosts = self._transport.local_hosts() if scope(bound[0]) is Scope.NOWHERE else [bound[0]]
        with self.act() as now:
            self.machine.handle_local_addresses([(host, bound[1]) for host in hosts], now)

    def _look_up_seeds(self) -> None:
        """Each name has its own task, so that a slow one holds up no other."""
        for name in self._seeds.names:
            if name not in self._looking_up:
                self._looking_up.add(name)
                self._tasks.start(self._look_up_seed, name)

    async def _look_up_seed(self, name: str) -> None:
        await self._seeds.look_up(name, self._transport)
        self._looking_up.remove(name)
        with self.act() as now:
            self.machine.handle_seeds(self._seeds.seeds, self._seeds.backups, now)
        self._news.wake()
