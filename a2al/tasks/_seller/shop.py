"""An open seller, as its owner sees it."""

import re
from collections.abc import AsyncIterator, Callable
from functools import partial
from sqlite3 import Connection
from typing import Any, final

import anyio.lowlevel

from a2al._app_support.agent_internals import App
from a2al._base import arguments
from a2al._base.concurrency import with_checkpoints
from a2al._base.forks import OwningProcess
from a2al.tasks._db import queue, quotas, shop
from a2al.tasks._seller.context import SellerContext
from a2al.tasks._seller.runner import TaskRunner


@final
@with_checkpoints
class Shop:
    """An open seller, from `Seller.open`. It is the ASGI app to serve.

    Its methods do what the admin's routes do. Each raises `NodeClosed` once the seller has closed, and
    `StorageFailed` if the database fails.
    """

    def __init__(self, context: SellerContext, runner: TaskRunner, make_app: Callable[["Shop"], App]) -> None:
        self._process = OwningProcess()
        self._context = context
        self._runner = runner
        self._app = make_app(self)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        self._process.check()
        await anyio.lowlevel.checkpoint()
        await self._app(scope, receive, send)

    async def issue_key(self, name: str, *, on_account: bool = False) -> str:
        """Make an API key, by which a buyer with no AID is known.

        Args:
            name: The key's name in the ledger: up to 64 letters, digits, spaces and marks from `._-@+`.
            on_account: Whether it buys without paying. The ledger then has what it owes, for you to bill.

        Returns:
            The key. Only its hash is kept, so it cannot be shown again.

        Raises:
            ValueError: The name is malformed or taken.
        """
        name = arguments.text(name, "name")
        if not re.fullmatch(r"\w[\w .@+-]{0,63}", name):
            raise ValueError(
                f"`name` is up to 64 letters, digits, spaces and marks from `._-@+`, not {name!r:.80}."
            )
        key = shop.ApiKey(name, arguments.flag(on_account, "on_account"))
        secret = f"key_{self._context.environment.random.randbytes(32).hex()}"
        await self._context.run(partial(shop.add_key, key=key, secret=secret))
        return secret

    async def revoke_key(self, name: str) -> None:
        """End an API key and its open quotes. Its tasks go on.

        Args:
            name: The name under which it was issued.

        Raises:
            LookupError: There is no key of that name.
        """
        await self._context.run(partial(shop.remove_key, name=arguments.text(name, "name")))

    async def kill(self) -> None:
        """Take and start nothing until `resume`, across restarts too. Running tasks go back in the queue."""
        await self._runner.kill()

    async def resume(self) -> None:
        """End a pause. If the day's budget is spent, it begins again."""
        await self._runner.resume()

    async def stats(self) -> dict[str, Any]:
        """Return today's use of quotas and budget, counts of tasks, and the ledger's last hash."""
        return await self._context.run(self._stats, on_loop=False)

    async def ledger(self) -> AsyncIterator[dict[str, Any]]:
        """Yield every line that the ledger has now, from the first."""
        last, _ = await self._context.run(lambda db, now: shop.ledger_head(db))
        for after in range(0, last, shop.LEDGER_PAGE_LINES):
            for line in await self._page(after, last):
                await anyio.lowlevel.checkpoint()
                yield line

    async def _page(self, after: int, last: int) -> list[dict[str, Any]]:
        return await self._context.run(lambda db, now: shop.ledger_page(db, after, last))

    def _stats(self, db: Connection, now: float) -> dict[str, Any]:
        def by_origin(day: str) -> dict[str, int]:
            return dict.fromkeys(["human", "machine", "mcp"], 0) | quotas.largest(db, day, "origin")

        terms = self._context.terms
        lines, head = shop.ledger_head(db)
        slots = quotas.slots(db, now, terms.services.values())
        reason = shop.paused(db)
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
