"""The steps of a purchase: get a quote, pay under a cap, wait for the task, and verify its result.

A purchase that is cut short is resumed by its retry, from the state that `_purchases` keeps. The requests are
made by `_seller_client`.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any, Self, final

import anyio
import anyio.lowlevel
from attrs import evolve

from a2al import AID, A2ALError, Agent
from a2al._app_support import canonical_json
from a2al._app_support.http_service import HttpService, retry_while_unavailable
from a2al._base import arguments
from a2al._base.environment import current_environment
from a2al.tasks import _arguments as checks
from a2al.tasks import _money as money
from a2al.tasks._errors import NotVerified, Refused, TaskFailed, TooExpensive, Unfinished
from a2al.tasks._purchases import Purchase, Purchases, Quote, claims_of_this_process
from a2al.tasks._seller_client import SellerClient
from a2al.tasks._verify import Deliverable, as_json, verify_deliverable
from a2al.tasks._wire import (
    QUOTE_LIFETIME_S,
    REFERENCE_LENGTH_MAX,
    SentOrder,
    Ticket,
    TicketAnswer,
)
from a2al.tasks._x402 import Requirement, Wallet

CONFIRM_TIMEOUT_S = 3


@final
class Buyer:
    """Buys from one seller, and verifies each result against the seller's AID.

    Each `A2ALError` from `buy`, `order` or `collect` has a `ticket`, which is None unless a task may be
    waiting to be collected.

    With `url`, the requests of one call share a connection. Use the buyer in `async with` to keep connections
    between calls too. Without that, nothing stays open after a call.

    Args:
        seller: The seller's AID.
        agent: The agent that calls that AID. Give either this or `url`.
        url: Where the seller listens, if it has an ordinary port.
        wallet: What pays. Free work and sandboxes need none.
        api_key: A key that the seller has issued.
        allow_sandbox: Whether a buyer with a wallet takes results from a sandbox. One with no wallet always
            does.

    Attributes:
        seller: The seller's AID.

    Raises:
        TypeError: Both `agent` and `url` are given, or neither.
        InvalidAID: `seller` is not an AID.
        ValueError: `url` or `api_key` is malformed.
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
        target = self.seller if url is None else checks.url(url, "url")
        http = HttpService(agent, target)
        self._keep_alive = http.keep_alive()
        self._client = SellerClient(http, api_key)
        self._wallet = wallet
        self._takes_sandbox = arguments.flag(allow_sandbox, "allow_sandbox") or not wallet
        self._sandbox_wallet = Wallet(current_environment.get().random.randbytes(32), money.SANDBOX_TOKEN)
        self._identity: list[str] = []  # all by which the seller knows this buyer
        if agent:
            self._identity.append(str(agent.aid))
        if api_key:
            self._identity.append(api_key)
        self._claims = claims_of_this_process()
        self._purchases = Purchases(self._claims)

    async def __aenter__(self) -> Self:
        await anyio.lowlevel.checkpoint()
        await self._keep_alive.__aenter__()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._keep_alive.__aexit__(None, None, None)

    @property
    def pending(self) -> list[Ticket]:
        """The ticket of each `buy` that has sent its order and has no result yet, as after a cancellation."""
        return self._purchases.tickets()

    async def buy(
        self,
        service: str,
        input: Mapping[str, Any],
        *,
        max_price: money.Amount = 0,
        reference: str | None = None,
        timeout: float | None = None,
    ) -> Deliverable:
        """Buy one task and return its result. This is `quote`, `order` and `collect` in one call.

        Giving up does not withdraw a task that was accepted. The next call with the same service, input and
        reference resumes that task, and does not pay again.

        Args:
            service: The name of the service.
            input: The value of each of the service's parameters, by name.
            max_price: The most to pay, in whole tokens.
            reference: Your label, of up to 200 characters, for the task's ledger lines.
            timeout: The seconds after which to give up, or None for no limit.

        Raises:
            TooExpensive: The price is above `max_price`, or this buyer has no wallet for its token.
            Refused: The seller did not take the request.
            TaskFailed: The task ended with no result.
            NotVerified: An answer is not what it claims to be, or is from a sandbox that is not allowed.
            Unfinished: `timeout` ran out.
            A2ALError: The seller could not be reached, as with `ServiceUnavailable` or `PeerNotFound`.
            ValueError: `input` is not JSON, or another argument is out of range.
        """
        service = arguments.text(service, "service")
        input = as_json(input)
        cap = money.amount(max_price, "max_price")
        reference = _check_reference(reference)
        timeout = arguments.timeout(timeout)
        with self._purchases.begin_or_resume(self._retry_group(service, input, reference)) as purchase:
            async with self._keep_alive:
                with _with_ticket(purchase, timeout):
                    try:
                        await self._ensure_ordered(purchase, service, input, cap, reference)
                    except Refused as refusal:
                        if refusal.code != "quote_expired":
                            raise
                        await self._ensure_ordered(purchase, service, input, cap, reference)
                    found = await self._collect(purchase)
                quote_id = await self._confirm(purchase)
            self._end(purchase, quote_id)
            return found

    async def quote(self, service: str, input: Mapping[str, Any]) -> Quote:
        """Ask what an input costs. That is free, and commits the buyer to nothing.

        Args:
            service: The name of the service.
            input: The value of each of the service's parameters, by name.

        Raises:
            Refused: The seller gives no quote, as for an input that does not fit or a quota that is spent.
            NotVerified: The answer is malformed, or is from another seller.
            A2ALError: The seller could not be reached, as with `ServiceUnavailable` or `PeerNotFound`.
            ValueError: `input` is not JSON.
        """
        return await self._quote(arguments.text(service, "service"), as_json(input), {})

    async def order(
        self, quote: Quote, *, max_price: money.Amount = 0, reference: str | None = None
    ) -> Ticket:
        """Take up a quote. Doing so again gives the same task, and cannot be charged again.

        It keeps trying for 15 minutes while the seller is away.

        Args:
            quote: What `quote` returned.
            max_price: The most to pay, in whole tokens.
            reference: Your label, of up to 200 characters, for the task's ledger lines.

        Returns:
            The ticket with which to `collect` the task.

        Raises:
            TooExpensive: The price is above `max_price`, or this buyer has no wallet for its token.
            Refused: The seller did not take the order, as when the quote has expired.
            NotVerified: The answer is malformed, or the seller is a sandbox that is not allowed.
            A2ALError: The seller stayed away, as with `ServiceUnavailable` or `PeerNotFound`.
            ValueError: `max_price` or `reference` is out of range.
        """
        arguments.instance(quote, "quote", Quote)
        cap = money.amount(max_price, "max_price")
        reference = _check_reference(reference)
        purchase = Purchase()
        with _with_ticket(purchase, None):
            return await self._order(purchase, quote, cap, reference)

    async def collect(self, ticket: Ticket, *, timeout: float | None = None) -> Deliverable:
        """Wait for a task, through the seller's restarts, and return its verified result.

        Args:
            ticket: From `order`, `pending`, an error or `Ticket.from_note`.
            timeout: The seconds after which to give up, or None for no limit.

        Raises:
            TaskFailed: The task ended with no result.
            Refused: The seller does not know the task, or does not take the ticket's order.
            NotVerified: The result is not what it claims to be, or is from a sandbox that is not allowed.
            Unfinished: `timeout` ran out.
            A2ALError: The ticket's order could not be sent in 15 minutes, as with `ServiceUnavailable`.
            ValueError: The ticket is from another seller.
        """
        arguments.instance(ticket, "ticket", Ticket)
        if ticket.seller != self.seller:
            raise ValueError(f"`ticket` is from {ticket.seller}, and this buyer's seller is {self.seller}.")
        purchase = Purchase(ticket)
        known_as = [ticket]  # each form in which a pending purchase may have this ticket
        quote_id = None
        try:
            async with self._keep_alive:
                with _with_ticket(purchase, arguments.timeout(timeout)):
                    if ticket.order:
                        known_as.append(await self._send_order(purchase, is_repeat=True))
                    found = await self._collect(purchase)
                confirmed_id = await self._confirm(purchase)
            quote_id = confirmed_id
            self._end(purchase, quote_id)
            return found
        finally:
            self._purchases.replace_ticket(known_as, quote_id, purchase.ticket)

    def _retry_group(self, service: str, input: dict[str, Any], reference: str | None) -> str:
        """Name the group of all this buyer's purchases that are equal to this one.

        The seller ties it to an AID or an API key. With neither, it must be the wallet's secret.
        """
        facts = [str(self.seller), self._identity, service, canonical_json.digest(input), reference]
        text = f"a2al retry {canonical_json.digest(facts)}"
        if self._wallet or not self._identity:
            return (self._wallet or self._sandbox_wallet)._derive(text)
        return canonical_json.digest(text)

    async def _ensure_ordered(
        self, purchase: Purchase, service: str, input: dict[str, Any], cap: Decimal, reference: str | None
    ) -> None:
        """Order a new purchase, or send again the order of a resumed one that the seller never answered."""
        if not (purchase.ticket and purchase.quote):
            await self._order(purchase, await self._quote_for(purchase, service, input), cap, reference)
        elif purchase.ticket.order:
            _check_price(purchase.quote, cap)
            await self._send_order(purchase, is_repeat=True)

    async def _quote_for(self, purchase: Purchase, service: str, input: dict[str, Any]) -> Quote:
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
        answer = await self._client.quote(service, input, headers)
        if answer.seller != str(self.seller):
            raise NotVerified(f"{self._client.url} sells as {answer.seller!r:.60}, and not as {self.seller}.")
        asked = answer.accepts[0] if answer.accepts else None
        price = Decimal(answer.price)
        if asked and asked.is_in(money.SANDBOX_TOKEN) != answer.sandbox:
            raise NotVerified("Of the quote and the token that it asks for, only one is a sandbox's.")
        # The price is what would be signed, whatever the seller calls it.
        wallet = self._wallet_for(asked) if asked else None
        if asked and wallet:
            price = money.whole_tokens(int(asked.amount), wallet.token)
        return Quote(answer.quote_id, service, input, price, answer.sandbox, asked)

    async def _order(self, purchase: Purchase, quote: Quote, cap: Decimal, reference: str | None) -> Ticket:
        self._check_sandbox(quote.sandbox)
        _check_price(quote, cap)
        payment = None
        if asked := quote._asked:
            wallet = self._wallet_for(asked)
            if not wallet:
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
            self.seller,
            task_id="",
            service=quote.service,
            input_hash=canonical_json.digest(quote.input),
            read_token="",
            order=order.model_dump_json(),
        )
        return await self._send_order(purchase, is_repeat=False)

    async def _send_order(self, purchase: Purchase, *, is_repeat: bool) -> Ticket:
        """Send the order in the purchase's ticket, and replace that ticket with the task's.

        A refusal ends the purchase only if no earlier try can have been, or can still be, accepted.
        """
        assert purchase.ticket
        ticket = purchase.ticket
        order = SentOrder.model_validate_json(ticket.order)

        tries = 0

        async def send() -> TicketAnswer:
            nonlocal tries
            tries += 1
            return await self._client.execute(order)

        try:
            answer = await retry_while_unavailable(send, QUOTE_LIFETIME_S)
        except Refused as refusal:
            is_only_try = tries == 1 and not is_repeat
            if refusal.code == "quote_expired" or (is_only_try and refusal.code != "not_a_seller"):
                purchase.ticket = None
            raise
        purchase.ticket = evolve(ticket, task_id=answer.task_id, read_token=answer.read_token, order="")
        return purchase.ticket

    async def _collect(self, purchase: Purchase) -> Deliverable:
        assert purchase.ticket
        ticket = purchase.ticket
        try:
            found = verify_deliverable(await self._client.wait_for_result(ticket), self.seller)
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

    async def _confirm(self, purchase: Purchase) -> str | None:
        """Tell the seller that the result is in hand. Return the id of the purchase's quote, if known.

        It is shielded, since the seller then no longer keeps the result for a retry.
        """
        assert purchase.ticket
        ticket = purchase.ticket
        quote_id = purchase.quote.id if purchase.quote else None

        with anyio.move_on_after(CONFIRM_TIMEOUT_S, shield=True), suppress(A2ALError):
            quote_id = await self._client.mark_collected(ticket)
        return quote_id

    def _end(self, purchase: Purchase, quote_id: str | None) -> None:
        """Forget a collected purchase. No `await` may follow, or a cancellation could lose its result."""
        purchase.ticket = None
        if quote_id:
            self._claims.remember_collected(quote_id)

    def _check_sandbox(self, is_sandbox: bool) -> None:
        if is_sandbox and not self._takes_sandbox:
            raise NotVerified(
                f"{self.seller} is a sandbox, whose results may be made up, and this buyer has a wallet. "
                "To take them anyway, pass `allow_sandbox=True`."
            )

    def _wallet_for(self, asked: Requirement) -> Wallet | None:
        for wallet in (self._sandbox_wallet, self._wallet):
            if wallet and asked.is_in(wallet.token):
                return wallet
        return None


@contextmanager
def _with_ticket(purchase: Purchase, timeout: float | None) -> Iterator[None]:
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
    reference = arguments.text(reference, "reference")
    if len(reference) > REFERENCE_LENGTH_MAX:
        raise ValueError(f"`reference` has at most {REFERENCE_LENGTH_MAX} characters, not {len(reference)}.")
    return reference
