"""Giving quotes and accepting orders.

No work begins until its use of the quotas, and its payment's nonce, are on disk.
"""

import inspect
import json
import logging
from contextlib import closing
from decimal import Decimal
from sqlite3 import Connection
from typing import Any

import anyio
from attrs import asdict, evolve, frozen

from a2al import AID, NodeClosed
from a2al._app_support import canonical_json
from a2al.core.bounded import FairSlots, RateLimiter
from a2al.tasks import _money as money
from a2al.tasks._db import queue, quotas
from a2al.tasks._db.queue import Charge, StoredTask
from a2al.tasks._db.quotas import Deal
from a2al.tasks._db.shop import ApiKey
from a2al.tasks._errors import Refused
from a2al.tasks._seller.context import SellerContext
from a2al.tasks._services import Order, Service
from a2al.tasks._wire import QUOTE_LIFETIME_S
from a2al.tasks._x402 import BadPayment, Payment, Requirement

QUEUE_MARGIN_S = 86400  # how much longer than the work's timeout a payment is asked to stay valid
SETTLE_MARGIN_S = 60  # how much longer it must stay valid, or be refused
VERIFY_TIMEOUT_S = 30
CHECKS_AT_ONCE = 256

logger = logging.getLogger("a2al.tasks")


@frozen
class Caller:
    """Who made a request, as far as the seller can tell.

    `host` is its IP address, and `origin` is `human`, `machine` or `mcp`. `retry_key` and `retry_group` are
    its `X-Retry-Key` and `X-Retry-Group`.
    """

    aid: AID | None
    key: ApiKey | None
    host: str
    origin: str
    retry_key: str | None
    retry_group: str | None

    @property
    def identity(self) -> str | None:
        """What its quotas are counted under: its API key, or else its AID."""
        if self.key:
            return f"key:{self.key.name}"
        return f"aid:{self.aid}" if self.aid else None

    @property
    def source(self) -> str:
        """What its rate limits are counted under."""
        return self.identity or self.host


class PaymentNeeded(Refused):
    """A refusal with the status 402, which says what payment would be taken."""

    def __init__(self, message: str, code: str, deal: Deal) -> None:
        super().__init__(message, code, 402)
        self.quote_id = deal.quote_id
        self.asked = Requirement.model_validate_json(deal.requirement or "")


@frozen
class _CheckedPayment:
    """A payment that has passed the offline checks. `request` is what the facilitator is sent."""

    payer: str
    nonce: str
    request: dict[str, Any]


class OrderIntake:
    """Gives quotes, and turns an order for one into a queued task."""

    def __init__(self, context: SellerContext) -> None:
        self._context = context
        self._terms = context.terms
        self._worker = context.environment.worker()
        self._check_limiter = RateLimiter(per_s=20, burst=200)
        self._refusal_limiter = RateLimiter(per_s=20, burst=200)
        self._check_slots = FairSlots(CHECKS_AT_ONCE)
        self._is_closed = False
        self._started = context.environment.now()

    async def open(self) -> None:
        """Shorten the quotes that a fast clock gave, which would count against their callers for long."""
        latest = self._quote_time() + QUOTE_LIFETIME_S
        query = "UPDATE quotes SET expires_at = ?1 WHERE expires_at > ?1"
        await self._context.run(lambda db, now: db.execute(query, (latest,)), on_loop=False)

    async def aclose(self) -> None:
        """Wait for the checks of payments that are under way, and end their thread.

        Requests outlive the seller. Their checks must end first, or the thread and the loop deadlock.
        """
        self._is_closed = True
        with closing(self._worker), anyio.CancelScope(shield=True):
            await self._worker.run(lambda: None)

    async def quote(self, caller: Caller, name: str, input: Any, payer: str | None) -> tuple[Deal, float]:
        """Give a quote, and say when it expires.

        Quotas bound the quotes that are given, so only refusals are rate limited.
        """
        service = self._terms.services.get(name)
        # Free and paid services are limited apart, so that refusals of one do not keep out the other.
        spender = caller.source, bool(service and service.price)
        if not self._refusal_limiter.allows(spender, anyio.current_time()):
            raise Refused("Too many quotes have been refused. Try again in a second.", "rate_limited", 429)
        try:
            if earlier := await self._find_uncollected(caller, name, input):
                return earlier, self._context.environment.wall() + QUOTE_LIFETIME_S
            return await self._make_deal(caller, name, input, payer)
        except Refused:
            self._refusal_limiter.try_acquire(spender, anyio.current_time())
            raise

    async def _find_uncollected(self, caller: Caller, name: str, input: Any) -> StoredTask | None:
        """Find the task of an earlier try at this purchase, if its result has not been collected.

        A retry is given the quote that it has taken up already, and so the same task.
        """
        input_hash = canonical_json.digest(input)
        if key := _retry_key(caller, name, input_hash, None):
            group = _retry_group(caller, name, input_hash)
            return await self._context.run(
                lambda db, now: queue.of_retry_key(db, key) or queue.of_retry_group(db, group)
            )
        return None

    async def _make_deal(
        self, caller: Caller, name: str, input: Any, payer: str | None
    ) -> tuple[Deal, float]:
        service = self._terms.service(name)
        payments = self._terms.payments
        filled = service.admit(input)
        units = money.least_units(service.price, filled, payments.token) if payments else 0
        price = money.whole_tokens(units, payments.token) if payments else Decimal(0)
        if price >= money.AMOUNT_LIMIT:
            raise Refused("This input would cost more than can be paid.", "invalid_input", 422)
        asked = None
        if payments and units and not (caller.key and caller.key.on_account):
            valid_s = int(service.limits.timeout_s) + QUEUE_MARGIN_S
            asked = Requirement.of(payments.token, units, payments.pay_to, valid_s).model_dump_json()
        if not asked and not caller.identity:
            message = "Free work needs an identity. Call this seller's AID, or send an X-API-Key."
            raise Refused(message, "identity_required", 401)
        await self._apply_policy(
            Order(name, filled, price, caller.aid, caller.key.name if caller.key else None)
        )
        deal = Deal(
            quote_id=self._context.new_id(),
            service=name,
            input_hash=canonical_json.digest(input),
            caller=caller.identity,
            payer=payer if asked else None,
            price=money.format_amount(price),
            requirement=asked,
        )
        quoted_at = self._quote_time()

        def add(db: Connection, now: float) -> float:
            quotas.check(db, now, service, deal, self._terms)
            quotas.add_quote(db, quoted_at, deal, caller.source)
            return now + QUOTE_LIFETIME_S

        return deal, await self._context.run(add)

    async def execute(
        self, caller: Caller, quote_id: str, input: Any, payment: object, reference: str | None
    ) -> StoredTask:
        """Take up a quote, and return its one task, whether that is made now or was by an earlier call.

        If this is cancelled, the task may have been made.
        """
        asked_at = self._quote_time()
        deal = await self._context.run(
            lambda db, now: queue.of_quote(db, quote_id) or quotas.find_quote(db, asked_at, quote_id)
        )
        if deal.caller and deal.caller != caller.identity:
            raise Refused("This quote was given to another caller.", "wrong_caller", 403)
        if canonical_json.digest(input) != deal.input_hash:
            raise Refused(
                "`input` is not what was quoted. Send that again, or ask for a new quote.",
                "input_changed",
                409,
            )
        # With no identity, a caller has to show by its payment that the task is its own.
        if isinstance(deal, StoredTask) and deal.caller:
            return deal
        try:
            paid = await self._check_payment(caller, deal, payment) if deal.requirement else None
            if isinstance(deal, StoredTask):
                return deal
            return await self._accept(caller, deal, input, paid, reference)
        except BadPayment as error:
            raise PaymentNeeded(str(error), "payment_invalid", deal) from None
        except Refused as refusal:
            if refusal.status == 402:
                raise PaymentNeeded(str(refusal), refusal.code, deal) from None
            raise

    def _quote_time(self) -> float:
        """The time by which quotes expire: the wall time of the start, which no later step moves."""
        return self._started.wall + anyio.current_time() - self._started.mono

    def _check_times(self, payment: Payment, needed_s: float) -> None:
        try:
            payment.check_times(self._context.environment.wall(), needed_s)
        except BadPayment:
            if not self._context.clock.is_wrong:
                raise
            message = "The seller's clock is wrong, so it cannot check the payment. Send it again later."
            raise Refused(message, "unavailable", 503) from None

    async def _apply_policy(self, order: Order) -> None:
        reason = self._terms.policy(order) if self._terms.policy else None
        if inspect.isawaitable(reason):
            reason = await reason
        if reason is not None:
            if not isinstance(reason, str):  # True and False could each be meant either way
                raise TypeError(f"A policy returns None to allow, or text to refuse, and not {reason!r:.40}.")
            raise Refused(reason, "policy", 403)

    async def _check_payment(self, caller: Caller, deal: Deal, given: object) -> _CheckedPayment:
        """Check all that can be known of a payment offline. For a retry, it only shows who is asking."""
        if given is None:
            raise Refused(
                f"This costs {deal.price}. Send the request again with a payment.", "payment_required", 402
            )
        asked = Requirement.model_validate_json(deal.requirement or "")
        payment = Payment.read(given)
        payment.check_terms(asked)
        if not isinstance(deal, StoredTask):
            timeout_s = self._terms.service(deal.service).limits.timeout_s
            self._check_times(payment, timeout_s + SETTLE_MARGIN_S)
        if self._is_closed:
            raise NodeClosed("The seller has closed.")
        has_slot = self._check_slots.has_slot_for(caller.source)
        if not has_slot or not self._check_limiter.try_acquire(caller.source, anyio.current_time()):
            raise Refused("Too many payments are being checked. Try again in a second.", "rate_limited", 429)
        with self._check_slots.occupy(caller.source):
            payer = await self._worker.run(lambda: payment.check_signature(asked))
        _check_payer(deal, payer)
        nonce = f"{asked.network} {asked.asset} {payer} {payment.payload.authorization.nonce}"
        return _CheckedPayment(payer, nonce, payment.for_facilitator(asked))

    async def _accept(
        self, caller: Caller, deal: Deal, input: Any, paid: _CheckedPayment | None, reference: str | None
    ) -> StoredTask:
        """Queue the task of a quote, once the facilitator has approved its payment."""
        service = self._terms.service(deal.service)
        asked_at = self._quote_time()
        charge: Charge
        if paid:
            charge = "authorized"
        elif deal.is_free:
            charge = "free"
        else:
            charge = "on_account"
        payer = paid.payer if paid else None
        task = StoredTask(
            **asdict(evolve(deal, caller=deal.caller or caller.identity, payer=payer)),
            id=self._context.new_id(),
            aid=str(caller.aid) if caller.aid else None,
            origin=caller.origin,
            reference=reference,
            accepted_at=self._context.environment.wall(),
            charge=charge,
            payment=json.dumps(paid.request) if paid else None,
            retry_key=None if deal.is_free else _retry_key(caller, deal.service, deal.input_hash, payer),
            retry_group=_retry_group(caller, deal.service, deal.input_hash),
        )

        def find_or_admit(db: Connection, now: float) -> StoredTask | None:
            return self._find_or_admit(db, asked_at, service, task, paid)

        def add(db: Connection, now: float) -> StoredTask:
            if earlier := find_or_admit(db, now):
                return earlier
            quotas.remove_quote(db, deal.quote_id)
            quotas.take(db, task.accepted_at, task, task.origin)
            queue.add(db, task, canonical_json.encode(input).decode(), paid.nonce if paid else None)
            return task

        if paid:
            if earlier := await self._context.run(find_or_admit):
                return earlier
            if objection := await self._ask_facilitator(paid):
                # A copy of this request may have been accepted and settled meanwhile.
                if earlier := await self._context.run(find_or_admit):
                    return earlier
                raise BadPayment(f"The facilitator refused the payment: {objection}.")
        return await self._context.run(add, self._context.queue_timers[service.name].wake)

    def _find_or_admit(
        self,
        db: Connection,
        asked_at: float,
        service: Service,
        task: StoredTask,
        paid: _CheckedPayment | None,
    ) -> StoredTask | None:
        """Return the task that a copy of this request, or an earlier try, has made.

        If there is none, raise `Refused` unless a new task can be accepted.
        """
        if earlier := queue.of_quote(db, task.quote_id):
            if paid:
                _check_payer(earlier, paid.payer)
            return earlier
        quotas.find_quote(db, asked_at, task.quote_id)
        if paid:
            queue.check_unspent(db, paid.nonce)
        if earlier := queue.of_retry_key(db, task.retry_key):
            if paid and not earlier.caller:
                _check_payer(earlier, paid.payer)
            quotas.remove_quote(db, task.quote_id)  # or repeating this request could later make a second task
            return earlier
        quotas.check(db, task.accepted_at, service, task, self._terms)
        return None

    async def _ask_facilitator(self, paid: _CheckedPayment) -> str | None:
        """Have the facilitator check the funds, which only the chain knows. Return its objection."""
        if not self._terms.payments:
            raise Refused("The seller no longer takes payments. Ask for a new quote.", "quote_expired", 410)
        try:
            with anyio.fail_after(VERIFY_TIMEOUT_S):
                verdict = await self._terms.payments.facilitator.verify(paid.request)
            if verdict["isValid"] is True:
                return None
            return str(verdict.get("invalidReason") or "invalid")[:200]
        except Exception as error:  # because the facilitator may be the user's code
            logger.warning("The facilitator did not verify a payment: %r", error)
            message = "The payment cannot be checked just now. Send the same request again."
            raise Refused(message, "facilitator_unavailable", 502) from error


def _check_payer(deal: Deal, payer: str) -> None:
    if deal.payer not in (None, payer):
        raise Refused("This quote is for another wallet.", "wrong_caller", 403)


def _retry_key(caller: Caller, service: str, input_hash: str, payer: str | None) -> str | None:
    """What is the same in each try at one purchase. An MCP client sends no key, so who it is must do."""
    if caller.retry_key:
        return canonical_json.digest([caller.identity, caller.retry_key, service, input_hash])
    buyer = caller.identity or payer
    if caller.origin == "mcp" and buyer:
        return canonical_json.digest([buyer, None, service, input_hash])
    return None


def _retry_group(caller: Caller, service: str, input_hash: str) -> str | None:
    """What is the same in all of one buyer's equal purchases."""
    if not caller.retry_group:
        return None
    return canonical_json.digest([caller.identity, caller.retry_group, service, input_hash])
