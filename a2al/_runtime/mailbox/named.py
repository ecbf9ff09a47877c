"""Reaching the mailboxes that this node and its peers have named, and reporting on them."""

import logging
import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import partial
from sqlite3 import Connection
from typing import Literal, final

import anyio
from attrs import frozen

from a2al._base.errors import StorageFailed
from a2al._db.database import Store
from a2al._net.dht import DhtDriver
from a2al._net.node_state_sql import PRESENT
from a2al._net.rpc import FAILURES
from a2al._net.seeds import resolve
from a2al._runtime.clock import Clock
from a2al.core.addresses import Address, Scope, format_address, may_follow, parse_address, scope
from a2al.core.bounded import LruCache, RateLimiter
from a2al.core.dht.messages import Features, NodeContact
from a2al.core.dht.outputs import RespondingNode
from a2al.core.errors import A2ALError
from a2al.core.identity.aid import AID
from a2al.core.messages.letters import LIFETIME_S
from a2al.core.messages.mailbox import PARCEL_BYTES_MAX

FORMER_KEPT_S = LIFETIME_S + 24 * 3600  # for which a mailbox that is no longer named is still read
FORMER_MAX = 8
PEERS_REMEMBERED = 256  # other agents' mailboxes, so that one's trouble is logged only once
SWEEP_INTERVAL_S = 3600.0
WARNING_INTERVAL_S = 600.0  # for one trouble of one mailbox, which may take a note and refuse a file by turns
_NO_KEY = bytes(32)

logger = logging.getLogger("a2al.messages")


class MailboxState(StrEnum):
    """What the last request to a named mailbox has shown."""

    OK = "ok"
    FULL = "full"
    ABSENT = "absent"
    REFUSING = "refusing"


_TROUBLES = {
    MailboxState.FULL: "is full. Its operator can raise `mailbox_bytes`",
    MailboxState.ABSENT: "does not answer",
    MailboxState.REFUSING: "does not serve {agents}. Its operator can add to `mailbox_for`",
}


class MailboxAbsent(A2ALError):
    """No node answers at a mailbox's address."""


@final
@frozen
class MailboxStatus:
    """One of a node's `mailboxes`, as its last answer has shown it.

    Attributes:
        address: Its `host:port`.
        state: `ok`; `full`; `absent` if it does not answer; `refusing` if its `mailbox_for` lacks one of the
            node's agents; or `unknown` before it has been asked.
        free_bytes: The space that it had left, or None if it has not said.
    """

    address: str
    state: Literal["ok", "full", "absent", "refusing", "unknown"]
    free_bytes: int | None


@frozen
class NamedMailbox:
    """A mailbox that has just answered: the address that it is named by, and the node that is there."""

    address: Address
    node: RespondingNode

    @property
    def is_on_disk(self) -> bool:
        return bool(self.node.features & Features.ON_DISK)


class NamedMailboxes:
    """Finds the node at a named mailbox's address, and remembers how each has last answered.

    Attributes:
        own: The addresses in the node's `mailboxes`. Their hosts may be names.
        former: Those that an earlier run has named, where mail may still wait.
    """

    def __init__(self, own: Sequence[Address], store: Store, dht: DhtDriver, clock: Clock) -> None:
        self.own = tuple(own)
        self.former: tuple[Address, ...] = ()
        self._store = store
        self._dht = dht
        self._clock = clock
        self._own_states: dict[Address, MailboxState] = {}
        self._peers_states: LruCache[Address, MailboxState] = LruCache(PEERS_REMEMBERED)
        self._refused_agents: dict[Address, set[AID]] = {address: set() for address in own}
        self._free_bytes: dict[Address, int] = {}
        self._warnings = RateLimiter(per_s=1 / WARNING_INTERVAL_S, burst=1)

    async def load(self) -> None:
        """Save which mailboxes are named now, and read which were before."""
        wall = self._clock.read().wall
        self.former = await self._store.run(partial(_save_names, own=self.own, wall=wall))

    async def keep_sweeping(self) -> None:
        """Forget each former mailbox once all that it could have has expired."""
        while self.former:
            await anyio.sleep(SWEEP_INTERVAL_S)
            cutoff = self._clock.read().cutoff(FORMER_KEPT_S)
            try:
                self.former = await self._store.run(partial(_forget_former, before=cutoff))
            except StorageFailed as error:
                logger.error("%s", error)

    def may_be_named_by_peer(self, ip_address: Address) -> bool:
        """Whether a peer may send us there. On the internet, none may send us into a private network."""
        return may_follow(ip_address, Scope.PUBLIC if self._dht.machine.reaches_internet else Scope.MACHINE)

    def is_same_for(self, mailbox: NamedMailbox, peer_hosts: Collection[str]) -> bool:
        """Whether a peer at these hosts means the same node by the mailbox's address, if it reaches any."""
        if scope(mailbox.node.contact.address[0]) is not Scope.MACHINE:
            return True
        ours = self._dht.mux.transport.local_hosts()
        return bool(peer_hosts) and all(
            host in ours or _scope_of(host) is Scope.MACHINE for host in peer_hosts
        )

    def is_within_reach(self, mailbox: NamedMailbox, peer_hosts: Collection[str]) -> bool:
        """Whether a peer at these hosts would follow a referral to one of our own mailboxes, and find it."""
        ip_address = mailbox.node.contact.address
        widest = max(map(_scope_of, peer_hosts), default=Scope.PUBLIC)
        is_followed = may_follow(ip_address, widest) and self.may_be_named_by_peer(ip_address)
        return is_followed and self.is_same_for(mailbox, peer_hosts)

    async def ask(self, address: Address, key: bytes = _NO_KEY) -> NamedMailbox:
        """Find the node at an address, and whether it has parcels under a key. Raise `MailboxAbsent` if none.

        One of our own is also subscribed to, if the key is that of an agent of ours.
        """
        is_own = address in self.own or address in self.former
        for ip_address in await resolve([address], self._dht.mux.transport):
            if is_own or self.may_be_named_by_peer(ip_address):
                node = await self._dht.ask_for_mail(ip_address, key, subscribe=is_own)
                if node:
                    return NamedMailbox(address, node)
        if address not in self.former:
            self.report(address, MailboxState.ABSENT)
        raise MailboxAbsent(f"The mailbox at {format_address(address)} does not answer.")

    async def ask_all(self, addresses: Iterable[Address], key: bytes = _NO_KEY) -> list[NamedMailbox]:
        """Do as `ask` does for several at once, and return those that answer, in the order given."""
        found: dict[Address, NamedMailbox | None] = dict.fromkeys(addresses)

        async def ask_one(address: Address) -> None:
            with suppress(*FAILURES):
                found[address] = await self.ask(address, key)

        async with anyio.create_task_group() as group:
            for address in found:
                group.start_soon(ask_one, address)
        return [mailbox for mailbox in found.values() if mailbox]

    async def contact(self, address: Address) -> NodeContact:
        """Find the node at an address, or raise `MailboxAbsent`."""
        return (await self.ask(address)).node.contact

    def report(self, address: Address, state: MailboxState) -> None:
        """Record how a mailbox has answered, and log the change if that is a trouble."""
        if state is MailboxState.OK and self._refused_agents.get(address):
            state = MailboxState.REFUSING
        if state is self.state(address):
            return
        if address in self.own:
            self._own_states[address] = state
        else:
            self._peers_states.put(address, state)
        if state is not MailboxState.OK and self._warnings.try_acquire(
            (address, state), anyio.current_time()
        ):
            whose = "This node's" if address in self.own else "Another agent's"
            logger.warning(
                "%s mailbox at %s %s. What it does not take waits elsewhere, or with its sender.",
                whose,
                format_address(address),
                self._describe(address, state),
            )

    def advice(self) -> str:
        """A sentence on what to do about a file that has had nowhere to wait."""
        if not self.own:
            return "Give the node `mailboxes`, where files can wait."
        for address, state in self._own_states.items():
            if state is not MailboxState.OK:
                return f"The node's mailbox at {format_address(address)} {self._describe(address, state)}."
        return "Its `mailboxes` have not taken all of it, and cannot serve an a2ald or a node of 0.1.0."

    def report_space(self, address: Address, free_bytes: int) -> None:
        if address in self.own:
            self._free_bytes[address] = free_bytes

    def report_terms(self, address: Address, agent: AID, free_bytes: int | None) -> None:
        """Record the space that a mailbox has offered one of our agents, which is None if it refuses it."""
        refused = self._refused_agents.get(address, set())
        if free_bytes is None:
            refused.add(agent)
            self.report(address, MailboxState.REFUSING)
            return
        refused.discard(agent)
        self.report_space(address, free_bytes)
        self.report(address, MailboxState.FULL if free_bytes < PARCEL_BYTES_MAX else MailboxState.OK)

    def statuses(self) -> list[MailboxStatus]:
        statuses = []
        for address in self.own:
            state = self._own_states.get(address)
            free_bytes = self._free_bytes.get(address)
            statuses.append(
                MailboxStatus(format_address(address), state.value if state else "unknown", free_bytes)
            )
        return statuses

    def _describe(self, address: Address, state: MailboxState) -> str:
        refused = sorted(map(str, self._refused_agents.get(address, ())))
        return _TROUBLES[state].format(agents=", ".join(refused[:3]) or "the agent that names it")

    def state(self, address: Address) -> MailboxState | None:
        return self._own_states.get(address) or self._peers_states.get(address)


def _scope_of(host: str) -> Scope:
    try:
        return scope(host)
    except ValueError:  # it is a name
        return Scope.PUBLIC


def _save_names(db: Connection, own: Sequence[Address], wall: float) -> tuple[Address, ...]:
    """Date the mailboxes that are no longer named, and return all the former ones."""
    names = [format_address(address) for address in own]
    query = f"SELECT address FROM named_mailboxes WHERE network = {PRESENT} AND dropped_at IS NULL"
    before = [name for (name,) in db.execute(query)]
    rows: list[tuple[str, float | None]] = [(name, None) for name in names if name not in before]
    rows += [(name, wall) for name in before if name not in names]
    db.executemany(f"INSERT OR REPLACE INTO named_mailboxes VALUES ({PRESENT}, ?, ?)", rows)
    return _forget_former(db, before=-math.inf)


def _forget_former(db: Connection, before: float) -> tuple[Address, ...]:
    """Delete the mailboxes that were dropped before a time, and return the latest of those that remain."""
    db.execute("DELETE FROM named_mailboxes WHERE dropped_at < ?", [before])
    rows = db.execute(
        f"SELECT address FROM checked_named_mailboxes WHERE network = {PRESENT} AND dropped_at IS NOT NULL "
        "ORDER BY dropped_at DESC LIMIT ?",
        [FORMER_MAX],
    )
    return tuple(parse_address(name) for (name,) in rows)
