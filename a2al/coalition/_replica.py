"""A member's own copy of the log, folded by the rules and held against every receipt."""

from pathlib import Path
from sqlite3 import Connection
from typing import Any

import anyio
import pydantic

from a2al._app_support import canonical_json as documents
from a2al._app_support.http_service import ServiceUnavailable
from a2al._db import opening
from a2al._db.database import Store
from a2al._runtime.clock import Clock
from a2al.coalition import _storage as storage
from a2al.coalition._errors import HostFaulty, Refused
from a2al.coalition._line import Line
from a2al.coalition._rules import messages
from a2al.coalition._rules.chain import Chain
from a2al.coalition._rules.messages import summary
from a2al.coalition._rules.signing import Json, PublicKey
from a2al.coalition._rules.state import State
from a2al.coalition._seats import LABEL_CHARACTERS_MAX
from a2al.coalition._source import Source, read_receipt

WAIT_S = 20
MIRRORS_MAX = 4  # since the member joins each


class _Page(pydantic.BaseModel):
    records: list[Any]
    receipt: dict[str, Any]
    end: int
    labels: dict[str, str]
    mirror: str


class Replica(Source):
    def __init__(self, line: Line, store: Store, clock: Clock, key: PublicKey) -> None:
        super().__init__(line, store)
        self.chain: Chain | None = None
        self._clock = clock
        self._key = key
        self._labels: dict[str, str] = {}
        self._mirrors: set[str] = set()
        self._awaited: list[messages.Receipt] = []  # for events that have yet to come

    def load(self, folder: Path | None, db: Connection) -> None:
        super().load(folder, db)
        with opening.decoding(folder, storage.MEMBER):
            facts, records = storage.facts(db), storage.records(db)
            self._labels, self.mirror = facts.get("labels", {}), facts.get("mirror")
            self.chain = Chain.of(records) if records else None
        self._note(records)
        self._awaited = [read_receipt(one) for one in self.receipts.values()]
        try:
            self._confirm()
        except HostFaulty as fault:
            self.fault = fault

    @property
    def is_ready(self) -> bool:
        person = self.chain.board.people.get(self._line.welcome.participant) if self.chain else None
        return person is not None and person.card.key == self._key

    @property
    def logged_at(self) -> float:
        return self.chain.clock if self.chain else 0

    def look(self) -> State:
        assert self.chain
        now = min(self._clock.read().wall, self._clock.best_guess())  # so that no ask is hidden too soon
        return self.chain.state(self._line.welcome.participant, now, self._labels)

    async def keep_receipt(self, given: Json) -> int:
        seq = await super().keep_receipt(given)
        self._awaited.append(read_receipt(given))
        self._confirm()
        return seq

    async def _read_once(self) -> None:
        count, began = len(self.records), anyio.current_time()
        signed_for = max((one.seq for one in self._awaited), default=count)
        wait_s = WAIT_S if self.is_current and signed_for <= count else 0
        try:
            page = _Page.model_validate(await self._line.get(f"/v1/log?after={count}&wait={wait_s}", wait_s))
        except pydantic.ValidationError as error:
            raise HostFaulty(f"The host's log is malformed: {documents.complaint(error)}.") from None
        except Refused as refusal:
            if refusal.code == "door_shut" and self.chain:  # it has shown one, so this is a proxy's 404
                raise ServiceUnavailable(str(refusal)) from None
            if refusal.code == "door_shut":
                raise Refused("This host does not show its signed log. See `trust_feed`.", "no_log") from None
            raise
        last = await self.keep_receipt(
            self._line.check_signed(page.receipt)
        )  # first, since it may be evidence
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
            await anyio.sleep_until(began + 1)  # in case the host does not wait

    def _take(self, page: _Page) -> None:
        welcome, records = self._line.welcome, iter(page.records)
        if not self.chain:
            chain = Chain.begun_by(next(records, None))
            is_ours = (chain.board.coalition_id, chain.host.key) == (
                welcome.coalition_id,
                self._line.host_key,
            )
            if not is_ours or self._line.remote.aid not in (None, chain.host.aid):
                raise HostFaulty("The log is not that of the host and the coalition that gave this seat.")
            self.chain = chain
        for record in records:
            self.chain.take(record)

    async def _save(self, page: _Page, count: int) -> None:
        def write(db: Connection) -> None:
            storage.add_records(db, new)
            storage.save(db, labels=self._labels, mirror=self.mirror)

        if len(self._mirrors) < MIRRORS_MAX:
            self._mirrors.add(page.mirror)
        is_moved = page.mirror != self.mirror and page.mirror in self._mirrors
        if self.chain and ((new := self.chain.records[count:]) or is_moved):
            people = self.chain.board.people
            self._labels = {
                id: label[:LABEL_CHARACTERS_MAX]
                for id, label in page.labels.items()
                if id in people and label.isprintable()
            }
            self.mirror = page.mirror if is_moved else self.mirror
            self._note(new)
            await self._store.run_until_saved(write, on_loop=True)

    def _note(self, records: list[Json]) -> None:
        self.records += records
        self.host = self.chain.host.aid if self.chain else None
        self.events |= {one["envelope"]["event_id"]: summary(one["envelope"]) for one in records}

    def _confirm(self) -> None:
        if self.chain:
            for receipt in self._awaited:
                if receipt.seq <= len(self.chain.records):
                    self.chain.confirm(receipt)
            self._awaited = [one for one in self._awaited if one.seq > len(self.chain.records)]
