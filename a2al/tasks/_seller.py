"""Declaring what is for sale, and putting an open seller's parts together."""

import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, TypeVar, final

from attrs import evolve

from a2al import Agent
from a2al._base import arguments
from a2al._base.concurrency import open_tasks
from a2al._base.environment import current_environment
from a2al._base.extras import needing_extra
from a2al._db import database
from a2al.tasks import _arguments as checks
from a2al.tasks import _services as services
from a2al.tasks._books import queue, shop
from a2al.tasks._books.schema import LAYOUT
from a2al.tasks._cashier import Cashier
from a2al.tasks._desk import Desk
from a2al.tasks._money import Amount, Price, amount
from a2al.tasks._office import Office
from a2al.tasks._payments import SANDBOX, Payments
from a2al.tasks._pickup import Pickup
from a2al.tasks._services import Limits, Service
from a2al.tasks._shop import Shop
from a2al.tasks._terms import Policy, Terms
from a2al.tasks._workshop import Workshop

Handler = TypeVar("Handler", bound=Callable[..., Any])

ADMIN_TOKEN_VARIABLE = "A2AL_ADMIN_TOKEN"
PROTOCOLS = "a2al.tasks", "mcp"


@final
class Seller:
    """Services for sale. Declare each with `service`, and then `open` it.

    `admin_token` is read from `A2AL_ADMIN_TOKEN` if not given. Priced services need `payments`, or
    `sandbox`, which moves no money. `policy(order)` returns a reason to refuse a quote, or None.
    `daily_tasks` is for each identity, and `daily_budget` is in the units that handlers report. Free work
    and paid work each have the whole of both.
    """

    def __init__(
        self,
        name: str,
        *,
        description: str = "",
        admin_token: str | None = None,
        payments: Payments | None = None,
        sandbox: bool = False,
        policy: Policy | None = None,
        daily_tasks: int = 10,
        daily_budget: float = 1000,
    ) -> None:
        arguments.flag(sandbox, "sandbox")
        arguments.instance(payments, "payments", Payments, None)
        arguments.instance(admin_token, "admin_token", str, None)
        checks.optional_function(policy, "policy")
        if not 0 < checks.number(daily_budget, "daily_budget") < 2**53:
            raise ValueError(f"`daily_budget` is a finite number above 0, not {daily_budget!r:.40}.")
        self._admin_token = admin_token
        self._services: dict[str, Service] = {}
        self._terms = Terms(
            checks.json_text(name, "name"),
            checks.json_text(description, "description"),
            {},
            SANDBOX if sandbox else payments,
            sandbox,
            policy,
            arguments.whole(daily_tasks, "daily_tasks", 1, 2**53 - 1),
            daily_budget,
        )

    def service(
        self,
        name: str,
        *,
        price: Price | Amount = 0,
        daily_slots: int = 20,
        concurrency: int = 4,
        timeout: float = 60,
        max_input_bytes: int = 64 * 1024,
    ) -> Callable[[Handler], Handler]:
        """Sell a typed function under this name, which is also its capability.

        Its parameters are the input, its return type the output, and its docstring the description. A plain
        function runs in a thread. It may be run again after a restart, so it should be safe to repeat.
        """
        services.check_name(name)
        if not 0 < checks.number(timeout, "timeout") <= services.TIMEOUT_S_MAX:
            raise ValueError(f"`timeout` is above 0 and at most {services.TIMEOUT_S_MAX} s, not {timeout}.")
        formula = price if isinstance(price, Price) else Price(amount(price, "price"))
        if formula and not self._terms.payments:
            raise ValueError(f"{name} has a price, so the seller needs `payments=`, or `sandbox=True`.")
        limits = Limits(
            arguments.whole(max_input_bytes, "max_input_bytes", 2, services.CONTENT_BYTES_MAX),
            arguments.whole(daily_slots, "daily_slots", 0, 2**53 - 1),
            arguments.whole(concurrency, "concurrency", 1),
            timeout,
        )

        def add(handler: Handler) -> Handler:
            service = Service(name, handler, formula, limits)
            if twins := [one.name for one in self._services.values() if one.tool_name == service.tool_name]:
                raise ValueError(f"There is a service {twins[0]} already, so {name} needs another name.")
            self._services[name] = service
            return handler

        return add

    @asynccontextmanager
    async def open(self, agent: Agent, data_dir: str | os.PathLike[str] | None) -> AsyncIterator[Shop]:
        """Advertise the services as this agent, run their queue, and give the ASGI app to serve.

        The books are `tasks.db` in `data_dir`, which may be the node's own. With None, they are lost when
        the block ends. Tasks that are running at its end are run again at the next start.
        """
        with needing_extra("tasks"):
            from a2al.tasks._web.app import make_app  # slow to import, and buyers never need it

        token, terms = self._check_ready(agent, data_dir), evolve(self._terms, services=dict(self._services))
        folder = database.folder_of(data_dir)
        environment = evolve(current_environment.get(), wall=agent._services.agent_context.environment.wall)
        async with database.open_store(folder, environment, LAYOUT) as store:
            claim = partial(
                shop.claim, aid=str(agent.aid), sandbox=terms.sandbox, secret=environment.random.randbytes(32)
            )
            office = Office(terms, agent, store, environment, await store.run(claim))
            await office.run(partial(queue.recover, services=terms.services), on_loop=False)
            await _advertise(office)
            try:
                async with aclosing(Desk(office)) as desk, open_tasks() as tasks:
                    await desk.open()
                    workshop = Workshop(office, cashier := Cashier(office), tasks)
                    for task in await store.run(partial(queue.in_state, state="settling")):
                        tasks.start(cashier.settle, task)
                    for service in terms.services.values():
                        tasks.start(workshop.keep_running, service)
                    tasks.start((pickup := Pickup(office)).keep_announcing)
                    yield Shop(office, workshop, partial(make_app, office, desk, pickup, token))
            finally:
                store.submit(database.Job(queue.put_back_all, lambda job: None))  # so that it is no crash

    def _check_ready(self, agent: Agent, data_dir: object) -> str:
        """Return the admin's token."""
        arguments.instance(agent, "agent", Agent)
        arguments.instance(data_dir, "data_dir", str, os.PathLike, None)
        token = (self._admin_token or os.environ.get(ADMIN_TOKEN_VARIABLE, "")).strip()
        if not re.fullmatch("[!-~]{16,}", token):
            raise ValueError(
                "A seller needs a secret of 16 or more ASCII characters with no spaces, as `admin_token=` "
                f"or in {ADMIN_TOKEN_VARIABLE}. `secrets.token_urlsafe()` makes one."
            )
        if not self._services:
            raise ValueError("This seller has no service. Declare one with `@seller.service(name)` first.")
        if data_dir is None and self._terms.payments and not self._terms.sandbox:
            raise ValueError("A seller that takes real payments needs a `data_dir`, to remember them in.")
        return token


async def _advertise(office: Office) -> None:
    for name in await office.run(lambda db, now: shop.note_advertised(db, list(office.terms.services))):
        await office.agent.withdraw(name)
        await office.run(partial(shop.note_withdrawn, service=name))
    for service in office.terms.services.values():
        brief = " ".join(service.description.partition("\n\n")[0].split())
        name, brief = _cut(office.terms.name, 100), _cut(brief, 140)
        await office.agent.advertise(service.name, name=name, brief=brief, protocols=PROTOCOLS)


def _cut(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")
