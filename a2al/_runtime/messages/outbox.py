"""Following what an agent has sent."""

from collections.abc import Callable
from typing import final
from weakref import WeakValueDictionary

import anyio
from attrs import Factory, define, evolve, field, frozen

from a2al._base import arguments
from a2al._base.concurrency import Notifier
from a2al._base.errors import DeliveryFailed
from a2al._db.opening import Losses
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.messages import history_sql, outbox_sql
from a2al._runtime.messages.history_sql import Sent
from a2al._runtime.messages.tx_outbox import Draft, check_can_chat, queue
from a2al._runtime.objects.store import BlobStore, File
from a2al.core.bounded import LruCache
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import GIVEN_UP, PROGRESS, DeliveryStatus
from a2al.core.messages.letters import MESSAGES, Kind


@final
@frozen
class Delivery:
    """A message that is on our disk, and is sent until `peer` acknowledges it or 7 days have passed.

    Between two nodes of this library, `id` is also the recipient's `message.id`.
    """

    id: str
    peer: AID
    _outbox: "Outbox" = field(repr=False, eq=False)

    async def status(self) -> DeliveryStatus:
        """How far the message has got."""
        return (await self._outbox.find(self.id)).status

    async def wait(
        self, *, until: DeliveryStatus | str = "delivered", timeout: float | None = None
    ) -> DeliveryStatus:
        """Return the status once it is `until` or beyond. Raise `DeliveryFailed` if it never will be.

        A `TimeoutError` withdraws nothing: the message is still on its way.
        """
        if arguments.text(until, "until") not in PROGRESS:
            raise ValueError(f"`until` is 'queued', 'stored' or 'delivered', not {arguments.quoted(until)}.")
        reached = PROGRESS[PROGRESS.index(until) :]
        sent = await self._outbox.follow(
            self.id, lambda status: status in reached, arguments.timeout(timeout)
        )
        if sent.status in GIVEN_UP:
            raise failure(sent)
        if sent.status not in reached:
            raise TimeoutError(
                f"The message to {self.peer} is {sent.status} after {timeout} s, and stays in the outbox."
                + self._outbox.last_try(self.peer)
            )
        return sent.status


@define
class _Watch:
    latest: Sent | None = None
    changed: Notifier = Factory(Notifier)


class Outbox:
    def __init__(
        self, agent_store: AgentStore, blob_store: BlobStore, failures: LruCache[AID, tuple[str, float]]
    ) -> None:
        self._failures = failures
        self._agent_store = agent_store
        self._blob_store = blob_store
        self._watches: WeakValueDictionary[str, _Watch] = WeakValueDictionary()
        agent_store.listeners.append(self._handle_change)
        agent_store.on_loss.append(self._handle_loss)

    async def send(
        self,
        peer: AID,
        draft: Draft,
        file: File | None,
        also: Callable[[Transaction], None] = lambda change: None,
    ) -> Delivery:
        """`also` joins the transaction."""

        def work(change: Transaction) -> str:
            also(change)
            return queue(change, peer, draft)

        self._agent_store.agent_context.check_can_queue()
        if file is not None:
            if draft.kind is Kind.CHAT:  # before a copy is made
                await self._agent_store.run(lambda change: check_can_chat(change, peer))
            draft = evolve(draft, attachment=await self._blob_store.attach(file))
        return Delivery(await self._agent_store.run(work, on_loop=True), peer, self)

    async def delivery(self, id: str) -> Delivery:
        return Delivery(id, (await self.find(id)).peer, self)

    async def listed(self) -> list[Delivery]:
        rows = await self._agent_store.run(lambda change: outbox_sql.listed(change.db, change.agent))
        return [Delivery(id, peer, self) for id, peer, kind in rows if kind in MESSAGES]

    async def find(self, id: str) -> Sent:
        def look(change: Transaction) -> Sent | None:
            return history_sql.find_sent(change.db, change.agent, id)

        if sent := await self._agent_store.run(look, on_loop=True):
            return sent
        raise unknown(id)

    async def follow(
        self, id: str, is_enough: Callable[[DeliveryStatus], bool], timeout: float | None
    ) -> Sent:
        """The letter, once its status is enough or it is given up; or as it stands at the timeout."""
        watch = self._watches.setdefault(id, _Watch())
        found = await self.find(id)
        with anyio.move_on_after(timeout):
            while not is_enough(status := (watch.latest or found).status) and status not in GIVEN_UP:
                self._agent_store.check_open()
                await watch.changed.wait()
        return watch.latest or found

    def last_try(self, peer: AID) -> str:
        """A sentence to append, if the last dial did not reach the peer."""
        failure = dict(self._failures.items()).get(peer)  # `get` would disturb their order
        return f" At the last try: {failure[0]}" if failure else ""

    def close(self) -> None:
        for watch in self._watches.values():
            watch.changed.notify()

    def _handle_loss(self, lost: Losses) -> None:
        """Tell those who wait for a letter that a repair of the database has marked as failed."""

        def work(change: Transaction) -> None:
            for id in watched:
                sent = history_sql.find_sent(change.db, change.agent, id)
                if sent and sent.position in lost.get("messages", ()):
                    change.moved[id] = sent

        watched = list(self._watches)
        self._agent_store.submit(work)

    def _handle_change(self, change: Transaction) -> None:
        for id, sent in change.moved.items():
            if watch := self._watches.get(id):
                watch.latest = sent
                watch.changed.notify()


def failure(sent: Sent) -> DeliveryFailed:
    return DeliveryFailed(
        f"The message to {sent.peer} has {sent.status}: {sent.reason}.", sent.peer, sent.reason
    )


def unknown(id: str) -> LookupError:
    return LookupError(f"This agent has no record of sending {id}. A note's is kept for 31 days.")
