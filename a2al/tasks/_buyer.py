"""Buying: quote, pay under a cap, wait, and verify. A purchase that is cut short is resumed by its retry."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar, final

import anyio
import pydantic
from attrs import define, evolve, field, frozen

from a2al import AID, A2ALError, Agent
from a2al._app_support import canonical_json as documents
from a2al._app_support.http_service import Remote, ServiceUnavailable, persist
from a2al._base import arguments
from a2al._base.environment import current_environment
from a2al.tasks import _arguments as checks
from a2al.tasks import _claims as claims
from a2al.tasks import _money as money
from a2al.tasks._books.quotes import BINDING_S
from a2al.tasks._errors import NotVerified, Refused, TaskFailed, TooExpensive, Unfinished
from a2al.tasks._evidence import Deliverable, as_json, verify_deliverable
from a2al.tasks._ticket import SentOrder, Ticket
from a2al.tasks._wallet import Wallet
from a2al.tasks._wire import (
    REFERENCE_LENGTH_MAX,
    CollectedAnswer,
    Problem,
    QuoteAnswer,
    StatusAnswer,
    TicketAnswer,
)
from a2al.tasks._x402 import Requirement

Model = TypeVar("Model", bound=pydantic.BaseModel)

WAIT_S = 10
CONFIRMING_S = 3
_PASSING = "facilitator_unavailable", "rate_limited", "unavailable"
_TASK_UNKNOWN = (
    "The seller does not know this ticket's task, which may have been paid for. It may have lost its "
    "books, so ask its owner. To buy afresh, give `buy` another `reference`."
)


@final
@frozen
class Quote:
    """A seller's price for one input, which holds for 15 minutes."""

    id: str = field(repr=False)
    service: str
    input: Mapping[str, Any] = field(repr=False)
    price: Decimal
    sandbox: bool
    _asked: Requirement | None = field(repr=False)


@define(eq=False)
class _Purchase:
    """How far one purchase has got. It has a `ticket` from just before its order is sent until it is over.

    `group` is the same for all equal purchases, and `key` is this one's among them. `retry_key` is what the
    seller is told, which differs only if the seller knows `key` as another purchase's.
    """

    ticket: Ticket | None = None
    quote: Quote | None = None
    group: str = ""
    key: str = ""
    retry_key: str | None = None

    @property
    def costs_money(self) -> bool:
        return not self.quote or (self.quote.price > 0 and not self.quote.sandbox)


@final
class Buyer:
    """Buys from the seller with this AID: as `agent`, or at `url` if the seller has an ordinary port.

    Results are verified against the AID either way. Paying needs a `wallet`, except in a sandbox. A buyer
    that has a wallet takes nothing from a sandbox, unless `allow_sandbox`.

    Each `A2ALError` from `buy`, `order` or `collect` has a `ticket`, which is None unless a task may be
    waiting to be collected.
    """

    def __init__(
        self,
        seller: AID | str,
        *,
        agent: Agent | None = None,
        url: str | None = None,
        wallet: Wallet | None = None,
        api_key: str | None = None,
        allow_sandbox: bool = False,
    ) -> None:
        if (agent is None) == (url is None):
            raise TypeError("A buyer needs either `agent=`, to call the seller's AID, or `url=`.")
        arguments.instance(agent, "agent", Agent, None)
        arguments.instance(wallet, "wallet", Wallet, None)
        api_key = "" if api_key is None else arguments.text(api_key, "api_key").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("`api_key` is ASCII, and begins with `key_`.")
        self.seller = checks.aid(seller, "seller")
        self._remote = Remote(agent, self.seller if url is None else checks.url(url, "url"))
        self._wallet = wallet
        self._takes_sandbox = arguments.flag(allow_sandbox, "allow_sandbox") or not wallet
        self._play_money = Wallet(current_environment.get().random.randbytes(32), money.SANDBOX_TOKEN)
        self._headers = {"x-api-key": api_key} if api_key else {}
        self._identity = [str(agent.aid)] if agent else []
        self._identity += self._headers.values()
        self._purchases: dict[str, _Purchase] = {}  # by key
        self._claims = claims.of_this_process()

    @property
    def pending(self) -> list[Ticket]:
        """The ticket of each `buy` that has sent its order and has no result yet, as after a cancellation."""
        return [purchase.ticket for purchase in self._purchases.values() if purchase.ticket]

    async def buy(
        self,
        service: str,
        input: Mapping[str, Any],
        *,
        max_price: money.Amount = 0,
        reference: str | None = None,
        timeout: float | None = None,
    ) -> Deliverable:
        """`quote`, `order` and `collect`. Nothing is paid above `max_price`, which is in whole tokens.

        Giving up does not withdraw a task that was accepted. The next call with the same service, input and
        reference resumes that task, and does not pay again.
        """
        service, input = checks.json_text(service, "service"), as_json(input)
        cap, reference = money.amount(max_price, "max_price"), _check_reference(reference)
        timeout = arguments.timeout(timeout)
        with self._begin_or_resume(self._retry_group(service, input, reference)) as purchase:
            with _with_ticket(purchase, timeout):
                try:
                    await self._ensure_ordered(purchase, service, input, cap, reference)
                except Refused as refusal:
                    if refusal.code != "quote_expired":
                        raise
                    await self._ensure_ordered(purchase, service, input, cap, reference)
                found = await self._collect(purchase)
            await self._confirm(purchase)
            return found

    async def quote(self, service: str, input: Mapping[str, Any]) -> Quote:
        """It is free, and commits the buyer to nothing."""
        return await self._quote(checks.json_text(service, "service"), as_json(input), {})

    async def order(
        self, quote: Quote, *, max_price: money.Amount = 0, reference: str | None = None
    ) -> Ticket:
        """Take up a quote. Doing so again gives the same task, and cannot be charged again.

        It keeps trying for 15 minutes while the seller is away. `reference` goes in the task's ledger lines.
        """
        arguments.instance(quote, "quote", Quote)
        cap, reference = money.amount(max_price, "max_price"), _check_reference(reference)
        with _with_ticket(purchase := _Purchase(), None):
            return await self._order(purchase, quote, cap, reference)

    async def collect(self, ticket: Ticket, *, timeout: float | None = None) -> Deliverable:
        """Wait for the task, through the seller's restarts, and verify its result; or raise `TaskFailed`."""
        arguments.instance(ticket, "ticket", Ticket)
        if ticket.seller != self.seller:
            raise ValueError(f"`ticket` is from {ticket.seller}, and this buyer's seller is {self.seller}.")
        purchase, known_as, quote_id = _Purchase(ticket), [ticket], None
        try:
            with _with_ticket(purchase, arguments.timeout(timeout)):
                if ticket.order:
                    known_as.append(await self._send_order(purchase, is_repeat=True))
                found = await self._collect(purchase)
            quote_id = await self._confirm(purchase)
            return found
        finally:
            self._replace_pending(known_as, quote_id, purchase.ticket)

    def _retry_group(self, service: str, input: dict[str, Any], reference: str | None) -> str:
        """The seller ties it to an AID or an API key. With neither, it must be the wallet's secret."""
        facts = [str(self.seller), self._identity, service, documents.digest(input), reference]
        text = f"a2al retry {documents.digest(facts)}"
        if self._wallet or not self._identity:
            return (self._wallet or self._play_money)._derive(text)
        return documents.digest(text)

    @contextmanager
    def _begin_or_resume(self, group: str) -> Iterator[_Purchase]:
        unfinished = [key for key, one in self._purchases.items() if one.group == group]
        with self._claims.taking_key(group, unfinished) as key:
            purchase = self._purchases.setdefault(key, _Purchase(group=group, key=key))
            if purchase.quote:
                self._claims.claim_quote(key, purchase.quote.id)
            try:
                yield purchase
            finally:
                if not purchase.ticket:
                    del self._purchases[key]

    def _replace_pending(self, old: list[Ticket], quote_id: str | None, new: Ticket | None) -> None:
        """Pass on what `collect` has learned. A `buy` that is in progress learns it for itself."""
        for key, purchase in list(self._purchases.items()):
            is_same = purchase.ticket in old or (purchase.quote and purchase.quote.id == quote_id)
            if is_same and not self._claims.is_in_use(key):
                purchase.ticket = new
                if not new:
                    del self._purchases[key]

    async def _ensure_ordered(
        self, purchase: _Purchase, service: str, input: dict[str, Any], cap: Decimal, reference: str | None
    ) -> None:
        if not (purchase.ticket and purchase.quote):
            await self._order(purchase, await self._quote_for(purchase, service, input), cap, reference)
        elif purchase.ticket.order:
            _check_price(purchase.quote, cap)
            await self._send_order(purchase, is_repeat=True)

    async def _quote_for(self, purchase: _Purchase, service: str, input: dict[str, Any]) -> Quote:
        """The quote of an earlier try whose result is uncollected, or else a new one."""
        purchase.retry_key = purchase.key
        headers = {"x-retry-key": purchase.key}
        if self._claims.is_only_call(purchase.group):  # so that any task of the group may be its own
            headers["x-retry-group"] = purchase.group
        quote = await self._quote(service, input, headers)
        if not self._claims.claim_quote(purchase.key, quote.id):
            purchase.retry_key = current_environment.get().random.randbytes(16).hex()
            quote = await self._quote(service, input, {})
            self._claims.claim_quote(purchase.key, quote.id)
        return quote

    async def _quote(self, service: str, input: dict[str, Any], headers: Mapping[str, str]) -> Quote:
        answer = _parse(QuoteAnswer, await self._ask("/quote", {"service": service, "input": input}, headers))
        if answer.seller != str(self.seller):
            raise NotVerified(f"{self._remote.url} sells as {answer.seller!r:.60}, and not as {self.seller}.")
        asked, price = next(iter(answer.accepts), None), Decimal(answer.price)
        if asked and asked.is_in(money.SANDBOX_TOKEN) != answer.sandbox:
            raise NotVerified("Of the quote and the token that it asks for, only one is a sandbox's.")
        # The price is what would be signed, whatever the seller calls it.
        if asked and (wallet := self._wallet_for(asked)):
            price = money.whole_tokens(int(asked.amount), wallet.token)
        return Quote(answer.quote_id, service, input, price, answer.sandbox, asked)

    async def _order(self, purchase: _Purchase, quote: Quote, cap: Decimal, reference: str | None) -> Ticket:
        self._check_sandbox(quote.sandbox)
        _check_price(quote, cap)
        payment = None
        if asked := quote._asked:
            if not (wallet := self._wallet_for(asked)):
                message = f"{quote.service} needs a `wallet` for the token {asked.asset} on {asked.network}."
                raise TooExpensive(message, quote.price)
            payment = wallet._pay(asked, quote.id, current_environment.get().wall())
        order = SentOrder(
            quote_id=quote.id,
            input=dict(quote.input),
            reference=reference,
            payment=payment,
            retry_key=purchase.retry_key,
            retry_group=purchase.group,
        )
        purchase.quote = quote
        purchase.ticket = Ticket(
            self.seller, "", quote.service, documents.digest(quote.input), "", order=order.model_dump_json()
        )
        return await self._send_order(purchase, is_repeat=False)

    async def _send_order(self, purchase: _Purchase, *, is_repeat: bool) -> Ticket:
        """A refusal ends the purchase only if no earlier try can have been, or can still be, accepted."""
        assert purchase.ticket
        ticket = purchase.ticket
        order = SentOrder.model_validate_json(ticket.order)
        request = {"quote_id": order.quote_id, "input": order.input, "reference": order.reference}
        given = {
            "payment-signature": order.payment,
            "x-retry-key": order.retry_key,
            "x-retry-group": order.retry_group,
        }
        headers = {name: value for name, value in given.items() if value}
        tries = 0

        async def send() -> dict[str, Any]:
            nonlocal tries
            tries += 1
            return await self._ask("/execute", request, headers)

        try:
            answer = _parse(TicketAnswer, await persist(send, BINDING_S))
        except Refused as refusal:
            is_only_try = tries == 1 and not is_repeat
            if refusal.code == "quote_expired" or (is_only_try and refusal.code != "not_a_seller"):
                purchase.ticket = None
            raise
        purchase.ticket = evolve(ticket, task_id=answer.task_id, read_token=answer.read_token, order="")
        return purchase.ticket

    async def _collect(self, purchase: _Purchase) -> Deliverable:
        assert purchase.ticket
        ticket = purchase.ticket
        try:
            found = verify_deliverable(await self._wait_for(ticket), self.seller)
            wanted = ticket.task_id, ticket.service, ticket.input_hash
            if (found.task_id, found.service, found.document["input_hash"]) != wanted:
                raise NotVerified("The seller has signed this deliverable, but for another task or input.")
            if purchase.quote and found.sandbox != purchase.quote.sandbox:
                raise NotVerified("Of the quote and the deliverable, only one is from a sandbox.")
            self._check_sandbox(found.sandbox)
        except TaskFailed:
            purchase.ticket = None
            raise
        except (Refused, NotVerified):
            # Asking again is unlikely to help, but a retry that began afresh would pay a second time.
            if not purchase.costs_money:
                purchase.ticket = None
            raise
        return found

    async def _confirm(self, purchase: _Purchase) -> str | None:
        """Tell the seller that the result is in hand, and end the purchase. Return its quote's id, if known.

        It is shielded, since the seller then no longer keeps the result for a retry.
        """
        assert purchase.ticket
        ticket = purchase.ticket
        quote_id = purchase.quote.id if purchase.quote else None
        tell = partial(self._ask, f"/v1/tasks/{ticket.task_id}/collected", {}, _bearer(ticket))
        with anyio.move_on_after(CONFIRMING_S, shield=True), suppress(A2ALError):
            quote_id = _parse(CollectedAnswer, await persist(tell)).quote_id
        purchase.ticket = None
        if quote_id:
            self._claims.note_collected(quote_id)
        return quote_id

    async def _wait_for(self, ticket: Ticket) -> dict[str, Any]:
        """It waits on the state, since asking for a result that is ready tells 0.1.0 to send no note."""

        async def read(suffix: str, wait_s: int = 0) -> dict[str, Any]:
            path = f"/v1/tasks/{ticket.task_id}{suffix}"
            try:
                return await persist(partial(self._ask, path, None, _bearer(ticket), wait_s))
            except Refused as refusal:
                if refusal.code not in ("unauthorized", "unknown_task"):
                    raise
                raise Refused(_TASK_UNKNOWN, refusal.code, refusal.status) from None

        while True:
            next_at = anyio.current_time() + 1  # in case the seller does not wait
            if _parse(StatusAnswer, await read(f"?wait={WAIT_S}", WAIT_S)).state in ("done", "failed"):
                break
            await anyio.sleep_until(next_at)
        try:
            return await read("/deliverable?keep=true")
        except Refused as refusal:
            if refusal.status == 410 and refusal.code != "not_a_seller":
                raise TaskFailed(str(refusal), refusal.code) from None
            raise

    def _check_sandbox(self, is_sandbox: bool) -> None:
        if is_sandbox and not self._takes_sandbox:
            raise NotVerified(
                f"{self.seller} is a sandbox, whose results may be made up, and this buyer has a wallet. "
                "To take them anyway, pass `allow_sandbox=True`."
            )

    def _wallet_for(self, asked: Requirement) -> Wallet | None:
        return next((one for one in (self._play_money, self._wallet) if one and asked.is_in(one.token)), None)

    async def _ask(
        self, path: str, body: Any, headers: Mapping[str, str] | None = None, wait_s: int = 0
    ) -> dict[str, Any]:
        answer = await self._remote.ask(path, body, {**self._headers, **(headers or {})}, wait_s=wait_s)
        if answer.status in (200, 202) and isinstance(answer.body, dict):
            return answer.body
        try:
            problem = Problem.model_validate(answer.body)
        except pydantic.ValidationError:
            message = f"{self._remote.url} answered {answer.status}, and not as a seller does."
            if answer.status >= 500:
                raise ServiceUnavailable(message) from None
            raise Refused(
                message, "input_too_large" if answer.status == 413 else "not_a_seller", answer.status
            ) from None
        if problem.error in _PASSING and answer.status != 410:
            raise ServiceUnavailable(problem.message[:1000])
        raise Refused(problem.message[:1000], problem.error[:1000], answer.status)


def _bearer(ticket: Ticket) -> dict[str, str]:
    return {"authorization": f"Bearer {ticket.read_token}"}


def _parse(model: type[Model], body: dict[str, Any]) -> Model:
    try:
        return model.model_validate(body)
    except pydantic.ValidationError as error:
        raise NotVerified(f"The seller's answer is malformed: {documents.complaint(error)}.") from None


@contextmanager
def _with_ticket(purchase: _Purchase, timeout: float | None) -> Iterator[None]:
    """Limit the block's time, and put the purchase's ticket in the error that ends it."""
    try:
        with anyio.fail_after(timeout):
            yield
    except A2ALError as error:
        own = copy.copy(error)  # since one failed connection can give several callers the same error
        vars(own)["ticket"] = purchase.ticket
        raise own.with_traceback(error.__traceback__) from error.__cause__
    except TimeoutError:
        if not purchase.ticket:
            raise Unfinished(f"The seller gave no quote in {timeout} s. Nothing was ordered.") from None
        advice = "Repeat the call with this Buyer, or collect this error's `ticket`. Neither pays again."
        raise Unfinished(f"There is no result after {timeout} s. {advice}", purchase.ticket) from None


def _check_price(quote: Quote, cap: Decimal) -> None:
    if quote.price > cap:
        raise TooExpensive(f"{quote.service} costs {quote.price:f}, and `max_price` is {cap:f}.", quote.price)


def _check_reference(reference: str | None) -> str | None:
    if reference is None:
        return None
    if len(reference := checks.json_text(reference, "reference")) > REFERENCE_LENGTH_MAX:
        raise ValueError(f"`reference` has at most {REFERENCE_LENGTH_MAX} characters, not {len(reference)}.")
    return reference
