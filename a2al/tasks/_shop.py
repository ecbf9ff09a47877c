"""An open seller, as its owner sees it."""

import re
from collections.abc import AsyncIterator, Callable
from functools import partial
from sqlite3 import Connection
from typing import Any, final

import anyio.lowlevel

from a2al._base import arguments
from a2al._base.concurrency import with_checkpoints
from a2al._base.forks import Origin
from a2al._runtime.service.http.lifespan import App
from a2al.tasks import _arguments as checks
from a2al.tasks._books import ledger, queue, quotas, shop
from a2al.tasks._office import Office
from a2al.tasks._workshop import Workshop


@final
@with_checkpoints
class Shop:
    """An ASGI app, from `seller.open`. Its methods are what the admin's routes do."""

    def __init__(self, office: Office, workshop: Workshop, make_app: Callable[["Shop"], App]) -> None:
        self._origin = Origin()
        self._office = office
        self._workshop = workshop
        self._app = make_app(self)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        self._origin.check()
        await anyio.lowlevel.checkpoint()
        await self._app(scope, receive, send)

    async def issue_key(self, name: str, *, on_account: bool = False) -> str:
        """A new API key, of which only a hash is kept.

        One `on_account` buys without paying. The ledger then has what it owes, for you to bill.
        """
        if not re.fullmatch(r"\w[\w .@+-]{0,63}", name := checks.json_text(name, "name")):
            raise ValueError(
                f"`name` is up to 64 letters, digits, spaces and marks from `._-@+`, not {name!r:.80}."
            )
        key = shop.Key(name, arguments.flag(on_account, "on_account"))
        secret = f"key_{self._office.environment.random.randbytes(32).hex()}"
        await self._office.run(partial(shop.add_key, key=key, secret=secret))
        return secret

    async def revoke_key(self, name: str) -> None:
        """Its quotes go too, and its tasks go on. An unknown name raises `LookupError`."""
        await self._office.run(partial(shop.remove_key, name=checks.json_text(name, "name")))

    async def kill(self) -> None:
        """Take and start nothing until `resume`, across restarts too. Running tasks go back in the queue."""
        await self._workshop.kill()

    async def resume(self) -> None:
        """End a pause. If the day's budget is spent, it begins again."""
        await self._workshop.resume()

    async def stats(self) -> dict[str, Any]:
        """Today's use of quotas and budget, tasks by state and by origin, and the ledger's last line."""
        return await self._office.run(self._stats, on_loop=False)

    async def ledger(self) -> AsyncIterator[dict[str, Any]]:
        """Every line that there is now, from the first."""
        last, _ = await self._office.run(lambda db, now: ledger.head(db))
        for after in range(0, last, ledger.PAGE_LINES):
            for line in await self._page(after, last):
                await anyio.lowlevel.checkpoint()
                yield line

    async def _page(self, after: int, last: int) -> list[dict[str, Any]]:
        return await self._office.run(lambda db, now: ledger.page(db, after, last))

    def _stats(self, db: Connection, now: float) -> dict[str, Any]:
        def by_origin(day: str) -> dict[str, int]:
            return dict.fromkeys(["human", "machine", "mcp"], 0) | quotas.largest(db, day, "origin")

        terms, (lines, head) = self._office.terms, ledger.head(db)
        slots, reason = quotas.slots(db, now, terms.services.values()), shop.paused(db)
        units = {
            "free": quotas.spent(db, now, "free"),
            "paid": quotas.spent(db, now, "paid"),
            "failed": quotas.spent(db, now, "failed"),
            "unfinished": queue.units_held(db),
        }
        return {
            **slots,
            # Where every service is free, the budget for free work is the only one.
            "paused": "budget" if reason == "free_budget" and slots["paused"] else reason,
            "budget": {"units": terms.daily_budget, "spent": sum(units.values())},
            "units": units,
            "identities": {
                "daily_tasks": terms.daily_tasks,
                "used": quotas.largest(db, quotas.day(now), "identity"),
            },
            "origins": {"today": by_origin(quotas.day(now)), "ever": by_origin(quotas.EVER)},
            "tasks": queue.count_by_state(db),
            "ledger": {"lines": lines, "hash": head},
        }
