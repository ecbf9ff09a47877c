"""Declaring what is for sale, and putting an open seller's parts together."""

import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, TypeVar, final

from attrs import evolve

from a2al import Agent
from a2al._app_support.agent_internals import AgentInternals
from a2al._base import arguments
from a2al._base.concurrency import open_tasks
from a2al._base.extras import needing_extra
from a2al._db import database
from a2al.tasks import _arguments as checks
from a2al.tasks import _services as services
from a2al.tasks._db import queue, shop
from a2al.tasks._db.schema import LAYOUT
from a2al.tasks._money import Amount, Price, amount
from a2al.tasks._seller.context import SellerContext
from a2al.tasks._seller.delivery import ResultDelivery
from a2al.tasks._seller.intake import OrderIntake
from a2al.tasks._seller.runner import PaymentSettler, TaskRunner
from a2al.tasks._seller.shop import Shop
from a2al.tasks._services import Policy, SellerTerms, Service, ServiceLimits
from a2al.tasks._x402 import SANDBOX, Payments, keep_facilitator_alive

Handler = TypeVar("Handler", bound=Callable[..., Any])

ADMIN_TOKEN_VARIABLE = "A2AL_ADMIN_TOKEN"
PROTOCOLS = "a2al.tasks", "mcp"


@final
class Seller:
    """A set of services for sale. Declare each with `service`, and then `open` the seller.

    Free work and paid work each have the whole of `daily_tasks` and of `daily_budget`.

    Args:
        name: The name that buyers see.
        description: What buyers are told of the seller.
        admin_token: The secret of the admin's routes. It is read from `A2AL_ADMIN_TOKEN` if not given.
        payments: How the seller is paid. A service with a price needs this or `sandbox`.
        sandbox: Whether to take pretended payments, which move no money.
        policy: A function, plain or async, that is given an `Order` before each quote. It returns a reason to
            refuse, or None.
        daily_tasks: How many tasks each buyer may have in a UTC day.
        daily_budget: How many of the units that handlers report may be spent in a UTC day, before the seller
            pauses.

    Raises:
        ValueError: `daily_tasks` or `daily_budget` is out of range.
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
        self._terms = SellerTerms(
            name=arguments.text(name, "name"),
            description=arguments.text(description, "description"),
            services={},
            payments=SANDBOX if sandbox else payments,
            sandbox=sandbox,
            policy=policy,
            daily_tasks=arguments.whole(daily_tasks, "daily_tasks", 1, 2**53 - 1),
            daily_budget=daily_budget,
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
        """Return a decorator that puts a typed function up for sale.

        Its parameters are the input, its return type the output, and its docstring the description. A plain
        function runs in a thread. It may be run again after a restart, so it should be safe to repeat.

        Args:
            name: The service's name, which is also the capability that is advertised.
            price: What one task costs in whole tokens, as an amount or a `Price`.
            daily_slots: How many tasks it takes in a UTC day.
            concurrency: How many of its tasks run at once.
            timeout: The seconds after which a running task fails, up to a week.
            max_input_bytes: The most that an input may have as canonical JSON, up to 1 MiB.

        Raises:
            ValueError: The name is malformed or taken, a limit is out of range, or the price needs `payments`
                or is per a parameter that cannot be counted.
            TypeError: The function lacks an annotation, cannot be called with keywords, or has a parameter
                named `quote_id` or `payment`.
        """
        services.check_name(name)
        if not 0 < checks.number(timeout, "timeout") <= services.TIMEOUT_S_MAX:
            raise ValueError(f"`timeout` is above 0 and at most {services.TIMEOUT_S_MAX} s, not {timeout}.")
        formula = price if isinstance(price, Price) else Price(amount(price, "price"))
        if formula and not self._terms.payments:
            raise ValueError(f"{name} has a price, so the seller needs `payments=`, or `sandbox=True`.")
        limits = ServiceLimits(
            input_bytes=arguments.whole(max_input_bytes, "max_input_bytes", 2, services.CONTENT_BYTES_MAX),
            daily_slots=arguments.whole(daily_slots, "daily_slots", 0, 2**53 - 1),
            concurrency=arguments.whole(concurrency, "concurrency", 1),
            timeout_s=timeout,
        )

        def add(handler: Handler) -> Handler:
            service = Service(name, handler, formula, limits)
            for other in self._services.values():
                if other.tool_name == service.tool_name:
                    raise ValueError(
                        f"There is a service {other.name} already, so {name} needs another name."
                    )
            self._services[name] = service
            return handler

        return add

    @asynccontextmanager
    async def open(self, agent: Agent, data_dir: str | os.PathLike[str] | None) -> AsyncIterator[Shop]:
        """Advertise the services as this agent, run their queue, and give the ASGI app to serve.

        Tasks that are running when the block ends are run again at the next start.

        Args:
            agent: The agent that sells, and signs the results.
            data_dir: The folder of the seller's database, `tasks.db`, which may be the node's own. With None,
                everything is lost when the block ends.

        Yields:
            The open seller, which is an ASGI app.

        Raises:
            ValueError: There is no service or no usable admin token, real payments have no `data_dir`, or the
                database is another agent's or would mix real sales with a sandbox's.
            DataDirInUse: Another seller has the database open.
            StorageFailed: The database cannot be read or written.
        """
        with needing_extra("tasks"):
            from a2al.tasks._web.app import make_app  # slow to import, and buyers never need it

        token = self._check_ready(agent, data_dir)
        terms = evolve(self._terms, services=dict(self._services))
        folder = database.folder_of(data_dir)
        internals = AgentInternals(agent)
        environment = internals.environment
        async with (
            keep_facilitator_alive(terms.payments),
            database.open_store(folder, environment, LAYOUT) as store,
        ):
            claim = partial(
                shop.claim, aid=str(agent.aid), sandbox=terms.sandbox, secret=environment.random.randbytes(32)
            )
            context = SellerContext(terms, agent, internals, store, await store.run(claim))
            await context.run(partial(queue.recover, services=terms.services), on_loop=False)
            await _advertise(context)
            try:
                async with aclosing(OrderIntake(context)) as intake, open_tasks() as tasks:
                    await intake.open()
                    settler = PaymentSettler(context)
                    runner = TaskRunner(context, settler, tasks)
                    for task in await store.run(partial(queue.in_state, state="settling")):
                        tasks.start(settler.settle, task)
                    for service in terms.services.values():
                        tasks.start(runner.keep_running, service)
                    delivery = ResultDelivery(context)
                    tasks.start(delivery.keep_sending_notes)
                    yield Shop(context, runner, partial(make_app, context, intake, delivery, token))
            finally:
                # A task that the next start finds running is taken to have met a crash.
                store.submit(database.StoreJob(queue.requeue_running, lambda job: None))

    def _check_ready(self, agent: Agent, data_dir: object) -> str:
        """Check that the seller can open, and return the admin's token."""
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


async def _advertise(context: SellerContext) -> None:
    """Withdraw the listings of services that are no longer sold, and publish those of the rest."""
    for name in await context.run(lambda db, now: shop.save_advertised(db, list(context.terms.services))):
        await context.agent.withdraw(name)
        await context.run(partial(shop.forget_advertised, service=name))
    for service in context.terms.services.values():
        brief = " ".join(service.description.partition("\n\n")[0].split())
        await context.agent.advertise(
            service.name, name=_cut(context.terms.name, 100), brief=_cut(brief, 140), protocols=PROTOCOLS
        )


def _cut(text: str, size: int) -> str:
    """Shorten text to this many bytes of UTF-8, without splitting a character."""
    return text.encode()[:size].decode(errors="ignore")
