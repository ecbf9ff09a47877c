"""Where a member's knowledge of the coalition comes from.

As a rule that is a `VerifiedLog`, its own checked copy of the host's log. For a host that shows no signed log
it is an `UnverifiedFeed`, and the member has to trust the host. The mirror is a second copy of the log, which
`MirrorVerifier` keeps and checks.
"""

import json
import logging
from abc import ABC, abstractmethod
from pathlib import Path
from sqlite3 import Connection
from typing import Any

import anyio
import httpx2
import jsonpatch
import jsonpointer
import pydantic

from a2al import AID, A2ALError, Agent, NodeClosed, StorageFailed
from a2al._app_support import canonical_json
from a2al._app_support.agent_internals import Clock
from a2al._app_support.http_service import ServiceResponse, ServiceUnavailable, retry_while_unavailable
from a2al._base.concurrency import Notifier, open_tasks
from a2al._db import opening
from a2al._db.database import RETRY_S, Store
from a2al.coalition import _storage as storage
from a2al.coalition._errors import HostFaulty, Refused
from a2al.coalition._member.client import HostClient, body_of
from a2al.coalition._mirror import follow_mirror, read_mirror, replay
from a2al.coalition._rules import messages
from a2al.coalition._rules.chain import Chain
from a2al.coalition._rules.messages import summary
from a2al.coalition._rules.values import Json, JwsPublicKey
from a2al.coalition._rules.view import State
from a2al.coalition._wire import LABEL_CHARACTERS_MAX
from a2al.core.json_depth import DEPTH_MAX

RATE_LIMITED_DELAY_S = 5
READ_INTERVAL_MIN_S = 1

LONG_POLL_S = 20
MIRRORS_MAX = 4  # since the member joins each

STREAM_CHARACTERS_MAX = 256 * 2**20
MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    jsonpatch.JsonPatchException,
    jsonpointer.JsonPointerException,
)

logger = logging.getLogger("a2al.coalition")


class StateSource(ABC):
    """Follows a host, and keeps what a member knows: the events, the state and the receipts.

    After a `fault` it reads no more, and whoever asks it anything gets that error.
    """

    def __init__(self, client: HostClient, store: Store) -> None:
        self.events: dict[str, Json] = {}  # by id
        self.receipts: dict[tuple[int, str], Json] = {}  # by the `seq` and the hash that each signs for
        self.records: list[Json] = []  # those that are verified
        self.host: AID | None = None
        self.mirror: str | None = None
        self.fault: A2ALError | None = None
        self.is_current = False  # whether it has caught up with the host since it was opened
        self.changed = Notifier()
        self._client = client
        self._store = store

    @property
    @abstractmethod
    def is_ready(self) -> bool:
        """Whether it knows of this member's own `join`."""

    @property
    def logged_at(self) -> float:
        """The host's date on the last event, if the source shows that."""
        return 0

    @abstractmethod
    def snapshot(self) -> State:
        """The state now. It may be asked for once the source is ready."""

    @abstractmethod
    async def _read_once(self) -> None:
        """Make one request to the host, and take in what it brings."""

    def load(self, folder: Path | None, db: Connection) -> None:
        """Read what an earlier run has stored."""
        with opening.decoding(folder, storage.MEMBER):
            rows = db.execute("SELECT * FROM receipts ORDER BY seq")
            self.receipts = {(seq, hash): json.loads(envelope) for seq, hash, envelope in rows}

    def has_passed(self, seq: int) -> bool:
        """Whether the verified log reaches this event."""
        return len(self.records) >= seq

    def check(self) -> None:
        """Raise the fault, if there has been one."""
        if self.fault:
            raise self.fault.with_traceback(None)

    def fail(self, fault: A2ALError) -> None:
        self.fault = self.fault or fault
        self.changed.notify()

    async def keep_reading(self) -> None:
        """Follow the host until there is a fault, or this member is out."""
        self.is_current = self.has_left()
        while not self.fault and not self.has_left():
            try:
                await retry_while_unavailable(self._read_once)
            except StorageFailed as error:
                logger.error("%s Trying again in %d s.", error, RETRY_S)
                await anyio.sleep(RETRY_S)
            except A2ALError as error:
                if isinstance(error, Refused) and error.code == "rate_limited":
                    await anyio.sleep(RATE_LIMITED_DELAY_S)
                    continue
                logger.log(logging.DEBUG if isinstance(error, NodeClosed) else logging.ERROR, "%s", error)
                self.fail(error)
            self.changed.notify()

    async def save_receipt(self, given: Json) -> int:
        """Store a receipt whose signature has been checked, and return its `seq`."""
        receipt = read_receipt(given)
        if receipt.coalition_id != self._client.welcome.coalition_id:
            raise HostFaulty("The host's receipt is for another coalition.")
        key = receipt.seq, receipt.head_hash
        if key not in self.receipts:
            await self._store.run(
                lambda db: storage.add_receipt(db, receipt, given),
                lambda: self.receipts.update({key: given}),
                on_loop=True,
            )
        return receipt.seq

    def has_left(self) -> bool:
        """Whether this member has left or been removed. Either is the last event that it is shown."""
        last = next(reversed(self.events.values()), {})
        return messages.departed(last) == self._client.welcome.participant


def read_receipt(given: Json) -> messages.Receipt:
    try:
        return messages.Receipt.model_validate(given.get("payload"))
    except ValueError:
        raise HostFaulty("The host's receipt is malformed.") from None


class _Page(pydantic.BaseModel):
    """The host's answer to `GET /v1/log`. `end` is the last event that this member may read."""

    records: list[Any]
    receipt: dict[str, Any]
    end: int
    labels: dict[str, str]
    mirror: str


class VerifiedLog(StateSource):
    """A member's own copy of the log, checked by the rules and held against every receipt."""

    def __init__(self, client: HostClient, store: Store, clock: Clock, key: JwsPublicKey) -> None:
        super().__init__(client, store)
        self.chain: Chain | None = None
        self._clock = clock
        self._key = key
        self._labels: dict[str, str] = {}
        self._mirrors: set[str] = set()
        self._awaited: list[messages.Receipt] = []  # for events that have yet to come

    def load(self, folder: Path | None, db: Connection) -> None:
        super().load(folder, db)
        with opening.decoding(folder, storage.MEMBER):
            facts = storage.facts(db)
            records = storage.records(db)
            self._labels = facts.get("labels", {})
            self.mirror = facts.get("mirror")
            self.chain = Chain.of(records) if records else None
        self._show(records)
        self._awaited = [read_receipt(one) for one in self.receipts.values()]
        try:
            self._confirm()
        except HostFaulty as fault:
            self.fault = fault

    @property
    def is_ready(self) -> bool:
        member = (
            self.chain.log_state.participants.get(self._client.welcome.participant) if self.chain else None
        )
        return member is not None and member.card.key == self._key

    @property
    def logged_at(self) -> float:
        return self.chain.clock if self.chain else 0

    def snapshot(self) -> State:
        assert self.chain
        now = min(self._clock.read().wall, self._clock.best_guess())  # so that no ask is hidden too soon
        return self.chain.state(self._client.welcome.participant, now, self._labels)

    async def save_receipt(self, given: Json) -> int:
        seq = await super().save_receipt(given)
        self._awaited.append(read_receipt(given))
        self._confirm()
        return seq

    async def _read_once(self) -> None:
        count = len(self.records)
        began = anyio.current_time()
        signed_for = max((one.seq for one in self._awaited), default=count)
        wait_s = LONG_POLL_S if self.is_current and signed_for <= count else 0
        page = await self._fetch_page(count, wait_s)
        # The receipt is stored first, since it may be evidence against the host.
        last = await self.save_receipt(self._client.check_signed(page.receipt))
        try:
            self._take(page)
        finally:
            await self._save(page, count)
        self._confirm()
        if last != len(self.records) or (not page.records and last < signed_for):
            most = max(signed_for, len(self.records))
            raise HostFaulty(f"The host's log ends at event {last}, and it has shown or signed for {most}.")
        if not page.records and last < page.end:
            raise HostFaulty(f"The host says that it has events after {last}, and gives none.")
        self.is_current = last >= page.end
        if self.is_current and not self.is_ready:
            raise HostFaulty("The host's log lacks this member's `join`, which it has signed for.")
        if wait_s and not page.records:
            await anyio.sleep_until(began + READ_INTERVAL_MIN_S)  # in case the host does not wait

    async def _fetch_page(self, after: int, wait_s: int) -> _Page:
        try:
            return _Page.model_validate(
                await self._client.get(f"/v1/log?after={after}&wait={wait_s}", wait_s)
            )
        except pydantic.ValidationError as error:
            raise HostFaulty(
                f"The host's log is malformed: {canonical_json.describe_errors(error)}."
            ) from None
        except Refused as refusal:
            if refusal.code != "door_shut":  # which is how a bare 404 is reported
                raise
            if self.chain:  # the host has shown a log before, so the 404 is a proxy's
                raise ServiceUnavailable(str(refusal)) from None
            raise Refused("This host does not show its signed log. See `trust_feed`.", "no_log") from None

    def _take(self, page: _Page) -> None:
        """Check a page's records, and append them to the chain as far as they are good."""
        records = iter(page.records)
        if not self.chain:
            chain = Chain.begun_by(next(records, None))
            is_our_coalition = chain.log_state.coalition_id == self._client.welcome.coalition_id
            has_our_key = chain.host.key == self._client.host_key
            has_our_aid = self._client.http.aid in (None, chain.host.aid)  # None if we call a URL
            if not (is_our_coalition and has_our_key and has_our_aid):
                raise HostFaulty("The log is not that of the host and the coalition that gave this seat.")
            self.chain = chain
        for record in records:
            self.chain.take(record)

    async def _save(self, page: _Page, count: int) -> None:
        """Show and store the chain's records after the first `count`, and the page's labels and mirror."""

        def write(db: Connection) -> None:
            storage.add_records(db, new)
            storage.save(db, labels=self._labels, mirror=self.mirror)

        if len(self._mirrors) < MIRRORS_MAX:
            self._mirrors.add(page.mirror)
        is_moved = page.mirror != self.mirror and page.mirror in self._mirrors
        new = self.chain.records[count:] if self.chain else []
        if self.chain and (new or is_moved):
            participants = self.chain.log_state.participants
            self._labels = {
                id: label[:LABEL_CHARACTERS_MAX]
                for id, label in page.labels.items()
                if id in participants and label.isprintable()
            }
            if is_moved:
                self.mirror = page.mirror
            self._show(new)
            await self._store.run_until_saved(write, on_loop=True)

    def _show(self, records: list[Json]) -> None:
        """Add verified records to what the member's program can see."""
        self.records += records
        self.host = self.chain.host.aid if self.chain else None
        self.events |= {one["envelope"]["event_id"]: summary(one["envelope"]) for one in records}

    def _confirm(self) -> None:
        """Hold the log against each awaited receipt that it has reached, or raise `HostFaulty`."""
        if self.chain:
            for receipt in self._awaited:
                if receipt.seq <= len(self.chain.records):
                    self.chain.confirm(receipt)
            self._awaited = [one for one in self._awaited if one.seq > len(self.chain.records)]


class _Event(pydantic.BaseModel):
    """An event as the feed has it."""

    type: str
    seq: int
    on_behalf_of: str
    payload: dict[str, Any]


class UnverifiedFeed(StateSource):
    """The state as the draft's feed tells it, which cannot be verified. It needs no signed log."""

    def __init__(self, client: HostClient, store: Store) -> None:
        super().__init__(client, store)
        self._state: State | None = None
        self._document: Any = None

    @property
    def is_ready(self) -> bool:
        return self._state is not None

    def snapshot(self) -> State:
        assert self._state
        return self._state.model_copy(deep=True)

    async def _read_once(self) -> None:
        began = anyio.current_time()
        size = 0
        async with self._client.stream("/v1/feed") as response:
            body_of(self._client.http, ServiceResponse(response.status_code, None))
            if "content-encoding" in response.headers:
                raise HostFaulty("The feed is compressed, which was not asked for.")
            with anyio.CancelScope() as reading:  # since a `break` would leave httpx2's generators suspended
                async for event in httpx2.EventSource(response, STREAM_CHARACTERS_MAX):
                    try:
                        size += len(event.data)
                        if size > STREAM_CHARACTERS_MAX:
                            raise ValueError("it is too large")
                        self._take(canonical_json.read(event.data))
                    except MALFORMED as error:
                        self.fail(HostFaulty(f"The feed is malformed: {error!s:.200}"))
                        reading.cancel()
        await anyio.sleep_until(began + READ_INTERVAL_MIN_S)

    def _take(self, event: Any) -> None:
        """Apply one of the feed's events. A malformed one raises one of `MALFORMED`."""
        match event:
            case {"type": "STATE_SNAPSHOT", "snapshot": snapshot}:
                self._document = snapshot
                self.events = {}
            case {"type": "STATE_DELTA", "delta": list(delta)}:
                for step in delta:
                    _check_patch_step(step)
                self._document = jsonpatch.apply_patch(self._document, delta, in_place=True)
            case _:
                return
        new = {id: one for id, one in dict(self._document["events"]).items() if id not in self.events}
        # They are parsed again, since patches may have nested them too deeply.
        new, view = canonical_json.read(json.dumps([new, self._document["room"]]))
        self.events |= {id: _Event.model_validate(one).model_dump() for id, one in new.items()}
        self._state = State.model_validate(view)
        self.is_current = True
        self.changed.notify()


class MirrorVerifier:
    """Keeps this node's copy of the mirror whole, and checks it against the member's receipts."""

    def __init__(self, agent: Agent, source: StateSource, participant: str) -> None:
        self._agent = agent
        self._source = source
        self._participant = participant
        self._held = 0  # how many of the mirror's records this node has
        self._progressed = Notifier()

    async def keep_copy(self) -> None:
        """Follow whichever mirror the host names. One whose node has lost the room names another."""
        while True:
            link = self._source.mirror
            self._held = 0
            async with open_tasks() as tasks:
                if link and self._source.host:
                    tasks.start(follow_mirror, self._agent, self._source.host, link, self._handle_count)
                while self._source.mirror == link:
                    await self._source.changed.wait()

    async def catch_up(self, timeout: float | None) -> None:
        """Wait for up to this long, until the copy has every event that the host has signed for."""
        with anyio.move_on_after(timeout):
            while self._is_behind():
                await self._progressed.wait()

    async def audit(self, timeout: float | None) -> State:
        if not self._source.mirror or not self._source.host:
            raise Refused("This host has no mirror.", "no_log")
        await self.catch_up(timeout)
        receipts = dict(self._source.receipts)
        copied = await read_mirror(self._agent, self._source.mirror)
        log = copied + self._source.records[len(copied) :]  # which follows on, unless the mirror is a fork
        due = [one for (seq, _), one in receipts.items() if seq <= len(log)]
        state = replay(log, host=self._source.host, receipts=due, viewer=self._participant)
        last = max(seq for seq, _ in receipts)
        if len(copied) < last and not self._source.has_left():
            raise TimeoutError(f"The mirror has {len(copied)} of the {last} events that the host signed for.")
        return state

    def _is_behind(self) -> bool:
        """Whether more records are to come. A member that has left gets no more."""
        signed_for = max((seq for seq, _ in self._source.receipts), default=0)
        return bool(self._source.mirror) and self._held < signed_for and not self._source.has_left()

    def _handle_count(self, count: int) -> None:
        self._held = max(self._held, count)
        self._progressed.notify()


def _check_patch_step(step: Any) -> None:
    """Raise `ValueError` for a step of a JSON patch by which the document could grow without bound."""
    if step["op"] == "copy":
        raise ValueError("a patch that copies could grow without bound")
    depth = str(step["path"]).count("/")
    if depth > DEPTH_MAX:
        raise ValueError(f"a patch reaches more than {DEPTH_MAX} deep")
    if step["op"] == "move" and depth > str(step["from"]).count("/"):
        raise ValueError("a patch that moves a value deeper could nest without bound")
