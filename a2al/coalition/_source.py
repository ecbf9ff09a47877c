"""Where a member's knowledge comes from: its own replica of the log, or else the host's word."""

import json
import logging
from abc import ABC, abstractmethod
from pathlib import Path
from sqlite3 import Connection

import anyio

from a2al import AID, A2ALError, NodeClosed, StorageFailed
from a2al._app_support.http_service import persist
from a2al._base.concurrency import Notifier
from a2al._db import opening
from a2al._db.database import RETRY_S, Store
from a2al.coalition import _storage as storage
from a2al.coalition._errors import HostFaulty, Refused
from a2al.coalition._line import Line
from a2al.coalition._rules import messages
from a2al.coalition._rules.signing import Json
from a2al.coalition._rules.state import State

logger = logging.getLogger("a2al.coalition")


class Source(ABC):
    """After a `fault` it reads no more, and whoever asks it anything gets that error."""

    def __init__(self, line: Line, store: Store) -> None:
        self.events: dict[str, Json] = {}
        self.receipts: dict[tuple[int, str], Json] = {}
        self.records: list[Json] = []  # those that are verified
        self.host: AID | None = None
        self.mirror: str | None = None
        self.fault: A2ALError | None = None
        self.is_current = False  # whether it has caught up with the host since it was opened
        self.changed = Notifier()
        self._line = line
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
    def look(self) -> State: ...

    @abstractmethod
    async def _read_once(self) -> None: ...

    def load(self, folder: Path | None, db: Connection) -> None:
        with opening.decoding(folder, storage.MEMBER):
            rows = db.execute("SELECT * FROM receipts ORDER BY seq")
            self.receipts = {(seq, hash): json.loads(envelope) for seq, hash, envelope in rows}

    def has_passed(self, seq: int) -> bool:
        return len(self.records) >= seq

    def check(self) -> None:
        if self.fault:
            raise self.fault.with_traceback(None)

    def fail(self, fault: A2ALError) -> None:
        self.fault = self.fault or fault
        self.changed.notify()

    async def keep_reading(self) -> None:
        self.is_current = self.has_left()
        while not self.fault and not self.has_left():
            try:
                await persist(self._read_once)
            except StorageFailed as error:
                logger.error("%s Trying again in %d s.", error, RETRY_S)
                await anyio.sleep(RETRY_S)
            except A2ALError as error:
                if isinstance(error, Refused) and error.code == "rate_limited":
                    await anyio.sleep(5)
                    continue
                logger.log(logging.DEBUG if isinstance(error, NodeClosed) else logging.ERROR, "%s", error)
                self.fail(error)
            self.changed.notify()

    async def keep_receipt(self, given: Json) -> int:
        """Put one whose signature has been checked on disk, and return its `seq`."""
        receipt = read_receipt(given)
        if receipt.coalition_id != self._line.welcome.coalition_id:
            raise HostFaulty("The host's receipt is for another coalition.")
        if (key := (receipt.seq, receipt.head_hash)) not in self.receipts:
            await self._store.run(
                lambda db: storage.add_receipt(db, receipt, given),
                lambda: self.receipts.update({key: given}),
                on_loop=True,
            )
        return receipt.seq

    def has_left(self) -> bool:
        """Or been removed. Either is the last event that a member is shown."""
        last = next(reversed(self.events.values()), {})
        return messages.departed(last) == self._line.welcome.participant


def read_receipt(given: Json) -> messages.Receipt:
    try:
        return messages.Receipt.model_validate(given.get("payload"))
    except ValueError:
        raise HostFaulty("The host's receipt is malformed.") from None
