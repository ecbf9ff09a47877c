"""Quoting and accepting. No work begins until its slot, and its payment's nonce, are on disk."""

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
from a2al._app_support import canonical_json as documents
from a2al.core.bounded import FairSlots, RateLimiter
from a2al.tasks import _money as money
from a2al.tasks._books import queue, quotas, quotes
from a2al.tasks._books.queue import Charge, Task
from a2al.tasks._books.quotes import Deal
from a2al.tasks._books.shop import Key
from a2al.tasks._errors import Refused
from a2al.tasks._office import Office
from a2al.tasks._services import Service
from a2al.tasks._terms import Order
from a2al.tasks._x402 import BadPayment, Payment, Requirement

QUEUEING_S = 86400  # how much longer than the work a payment is asked to last
SETTLING_S = 60  # how much longer it must
VERIFYING_S = 30
CHECKS_AT_ONCE = 256

logger = logging.getLogger("a2al.tasks")


@frozen
class Caller:
    """Who made a request. `retry_key` and `retry_group` are its `X-Retry-Key` and `X-Retry-Group`."""

    aid: AID | None
    key: Key | None
    host: str
    origin: str
    retry_key: str | None
    retry_group: str | None

    @property
    def identity(self) -> str | None:
        return f"key:{self.key.name}" if self.key else self.aid and f"aid:{self.aid}"

    @property
    def source(self) -> str:
        return self.identity or self.host


class PaymentNeeded(Refused):
    def __init__(self, message: str, code: str, deal: Deal) -> None:
        super().__init__(message, code, 402)
        self.quote_id = deal.quote_id
        self.asked = Requirement.model_validate_json(deal.requirement or "")


@frozen
class _Paid:
    payer: str
    nonce: str
    request: dict[str, Any]


class Desk:
    def __init__(self, office: Office) -> None:
        self._office = office
        self._terms = office.terms
        self._worker = office.environment.worker()
        self._checks = RateLimiter(per_s=20, burst=200)
        self._refusals = RateLimiter(per_s=20, burst=200)
        self._checking = FairSlots(CHECKS_AT_ONCE)
        self._is_closed = False
        self._started = office.environment.now()

    async def open(self) -> None:
        """Shorten the quotes that a fast clock gave, which would count against their callers for long."""
        latest = self._quote_time() + quotes.BINDING_S
        query = "UPDATE quotes SET expires_at = ?1 WHERE expires_at > ?1"
        await self._office.run(lambda db, now: db.execute(query, (latest,)), on_loop=False)

    async def aclose(self) -> None:
        """Requests outlive the seller. Their checks must end first, or the thread and the loop deadlock."""
        self._is_closed = True
        with closing(self._worker), anyio.CancelScope(shield=True):
            await self._worker.run(lambda: None)

    async def quote(self, caller: Caller, name: str, input: Any, payer: str | None) -> tuple[Deal, float]:
        """The deal, and when it expires. Quotas bound those that are given, so only refusals are rationed."""
        service = self._terms.services.get(name)
        spender = caller.source, bool(service and service.price)
        if not self._refusals.allows(spender, anyio.current_time()):
            raise Refused("Too many quotes have been refused. Try again in a second.", "rate_limited", 429)
        try:
            if earlier := await self._find_uncollected(caller, name, input):
                return earlier, self._office.environment.wall() + quotes.BINDING_S
            return await self._make_deal(caller, name, input, payer)
        except Refused:
            self._refusals.spend(spender, anyio.current_time())
            raise

    async def _find_uncollected(self, caller: Caller, name: str, input: Any) -> Task | None:
        """A retry is given the quote that it has taken up already, and so the same task."""
        input_hash = documents.digest(input)
        if key := _retry_key(caller, name, input_hash, None):
            group = _retry_group(caller, name, input_hash)
            return await self._office.run(
                lambda db, now: queue.of_retry_key(db, key) or queue.of_retry_group(db, group)
            )
        return None

    async def _make_deal(
        self, caller: Caller, name: str, input: Any, payer: str | None
    ) -> tuple[Deal, float]:
        service, payments = self._terms.service(name), self._terms.payments
        filled = service.admit(input)
        units = money.least_units(service.price, filled, payments.token) if payments else 0
        price = money.whole_tokens(units, payments.token) if payments else Decimal(0)
        if price >= money.AMOUNT_LIMIT:
            raise Refused("This input would cost more than can be paid.", "invalid_input", 422)
        asked = None
        if payments and units and not (caller.key and caller.key.on_account):
            valid_s = int(service.limits.timeout_s) + QUEUEING_S
            asked = Requirement.of(payments.token, units, payments.pay_to, valid_s).model_dump_json()
        if not asked and not caller.identity:
            message = "Free work needs an identity. Call this seller's AID, or send an X-API-Key."
            raise Refused(message, "identity_required", 401)
        await self._apply_policy(
            Order(name, filled, price, caller.aid, caller.key.name if caller.key else None)
        )
        id, input_hash = self._office.new_id(), documents.digest(input)
        deal = Deal(id, name, input_hash, caller.identity, asked and payer, money.spell(price), asked)
        quoted_at = self._quote_time()

        def add(db: Connection, now: float) -> float:
            quotas.check(db, now, service, deal, self._terms)
            quotes.add(db, quoted_at, deal, caller.source)
            return now + quotes.BINDING_S

        return deal, await self._office.run(add)

    async def execute(
        self, caller: Caller, quote_id: str, input: Any, payment: object, reference: str | None
    ) -> Task:
        """The quote's one task, made now or by an earlier call. If cancelled, it may have been made."""
        asked_at = self._quote_time()
        deal = await self._office.run(
            lambda db, now: queue.of_quote(db, quote_id) or quotes.find(db, asked_at, quote_id)
        )
        if deal.caller and deal.caller != caller.identity:
            raise Refused("This quote was given to another caller.", "wrong_caller", 403)
        if documents.digest(input) != deal.input_hash:
            raise Refused(
                "`input` is not what was quoted. Send that again, or ask for a new quote.",
                "input_changed",
                409,
            )
        if isinstance(deal, Task) and deal.caller:
            return deal
        try:
            paid = await self._check_payment(caller, deal, payment) if deal.requirement else None
            return (
                deal if isinstance(deal, Task) else await self._accept(caller, deal, input, paid, reference)
            )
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
            payment.check_times(self._office.environment.wall(), needed_s)
        except BadPayment:
            if not self._office.clock.is_wrong:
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

    async def _check_payment(self, caller: Caller, deal: Deal, given: object) -> _Paid:
        """All that can be known offline. For a retry, the signature only shows who is asking."""
        if given is None:
            raise Refused(
                f"This costs {deal.price}. Send the request again with a payment.", "payment_required", 402
            )
        asked, payment = Requirement.model_validate_json(deal.requirement or ""), Payment.read(given)
        payment.check_terms(asked)
        if not isinstance(deal, Task):
            timeout_s = self._terms.service(deal.service).limits.timeout_s
            self._check_times(payment, timeout_s + SETTLING_S)
        if self._is_closed:
            raise NodeClosed("The seller has closed.")
        has_place = self._checking.has_one_for(caller.source)
        if not has_place or not self._checks.spend(caller.source, anyio.current_time()):
            raise Refused("Too many payments are being checked. Try again in a second.", "rate_limited", 429)
        with self._checking.taking(caller.source):
            payer = await self._worker.run(lambda: payment.check_signature(asked))
        _check_payer(deal, payer)
        nonce = f"{asked.network} {asked.asset} {payer} {payment.payload.authorization.nonce}"
        return _Paid(payer, nonce, payment.for_facilitator(asked))

    async def _accept(
        self, caller: Caller, deal: Deal, input: Any, paid: _Paid | None, reference: str | None
    ) -> Task:
        service = self._terms.service(deal.service)
        asked_at = self._quote_time()
        charge: Charge = "authorized" if paid else "free" if deal.is_free else "on_account"
        payer = paid.payer if paid else None
        task = Task(
            **asdict(evolve(deal, caller=deal.caller or caller.identity, payer=payer)),
            id=self._office.new_id(),
            aid=caller.aid and str(caller.aid),
            origin=caller.origin,
            reference=reference,
            accepted_at=self._office.environment.wall(),
            charge=charge,
            payment=json.dumps(paid.request) if paid else None,
            retry_key=None if deal.is_free else _retry_key(caller, deal.service, deal.input_hash, payer),
            retry_group=_retry_group(caller, deal.service, deal.input_hash),
        )

        def look(db: Connection, now: float) -> Task | None:
            return self._find_or_admit(db, asked_at, service, task, paid)

        def add(db: Connection, now: float) -> Task:
            if earlier := look(db, now):
                return earlier
            quotes.remove(db, deal.quote_id)
            quotas.take(db, task.accepted_at, task, task.origin)
            queue.add(db, task, documents.canonical(input).decode(), paid.nonce if paid else None)
            return task

        if paid:
            if earlier := await self._office.run(look):
                return earlier
            if objection := await self._ask_facilitator(paid):
                # A twin of this request may have been accepted and settled meanwhile.
                if earlier := await self._office.run(look):
                    return earlier
                raise BadPayment(f"The facilitator refused the payment: {objection}.")
        return await self._office.run(add, self._office.work_waits[service.name].wake)

    def _find_or_admit(
        self, db: Connection, asked_at: float, service: Service, task: Task, paid: _Paid | None
    ) -> Task | None:
        """The task that a twin of this request, or an earlier try, has made; or None if there is room."""
        if earlier := queue.of_quote(db, task.quote_id):
            if paid:
                _check_payer(earlier, paid.payer)
            return earlier
        quotes.find(db, asked_at, task.quote_id)
        if paid:
            queue.check_unspent(db, paid.nonce)
        if earlier := queue.of_retry_key(db, task.retry_key):
            if paid and not earlier.caller:
                _check_payer(earlier, paid.payer)
            quotes.remove(db, task.quote_id)  # or repeating this request could later make a second task
            return earlier
        quotas.check(db, task.accepted_at, service, task, self._terms)
        return None

    async def _ask_facilitator(self, paid: _Paid) -> str | None:
        """Only the chain knows of funds. Returns the objection."""
        if not self._terms.payments:
            raise Refused("The seller no longer takes payments. Ask for a new quote.", "quote_expired", 410)
        try:
            with anyio.fail_after(VERIFYING_S):
                verdict = await self._terms.payments.facilitator.verify(paid.request)
            return (
                None if verdict["isValid"] is True else f"{verdict.get('invalidReason') or 'invalid'!s:.200}"
            )
        except Exception as error:
            logger.warning("The facilitator did not verify a payment: %r", error)
            message = "The payment cannot be checked just now. Send the same request again."
            raise Refused(message, "facilitator_unavailable", 502) from error


def _check_payer(deal: Deal, payer: str) -> None:
    if deal.payer not in (None, payer):
        raise Refused("This quote is for another wallet.", "wrong_caller", 403)


def _retry_key(caller: Caller, service: str, input_hash: str, payer: str | None) -> str | None:
    """What is the same in each try at one purchase. An MCP client sends no key, so who it is must do."""
    if caller.retry_key:
        return documents.digest([caller.identity, caller.retry_key, service, input_hash])
    if caller.origin == "mcp" and (buyer := caller.identity or payer):
        return documents.digest([buyer, None, service, input_hash])
    return None


def _retry_group(caller: Caller, service: str, input_hash: str) -> str | None:
    """What is the same in all of one buyer's equal purchases."""
    if not caller.retry_group:
        return None
    return documents.digest([caller.identity, caller.retry_group, service, input_hash])
