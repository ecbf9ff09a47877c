"""Buying: quote, pay under a cap, wait, and verify."""

from collections.abc import Mapping
from decimal import Decimal
from functools import partial
from typing import Any, Self, TypeVar, final

import anyio
import pydantic
from attrs import asdict, field, frozen

from a2al import AID, Agent, Message
from a2al import _documents as documents
from a2al._features import arguments
from a2al._remote import Remote, ServiceUnavailable, persist
from a2al._system import current_system
from a2al.tasks import _money as money
from a2al.tasks._books.quotes import BINDING_S
from a2al.tasks._errors import NotVerified, Refused, TaskFailed, TooExpensive
from a2al.tasks._evidence import Deliverable, as_json, verify_deliverable
from a2al.tasks._pickup import NOTE_KIND
from a2al.tasks._wallet import Wallet
from a2al.tasks._wire import Problem, QuoteAnswer, StatusAnswer, TicketAnswer
from a2al.tasks._x402 import Requirement

Model = TypeVar("Model", bound=pydantic.BaseModel)

WAIT_S = 10
_PASSING = "facilitator_unavailable", "rate_limited", "unavailable"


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


@final
@frozen
class Ticket:
    """All that is needed to collect a task. Keep it secret."""

    seller: AID = field(converter=AID)
    task_id: str
    service: str
    input_hash: str = field(repr=False)
    read_token: str = field(repr=False)

    @property
    def document(self) -> dict[str, str]:
        """The JSON to save, for `Ticket(**document)`."""
        return {**asdict(self), "seller": str(self.seller)}

    @classmethod
    def from_note(cls, message: Message) -> Self | None:
        """The ticket in a seller's note that a task has ended, or None for any other message."""
        try:
            facts = documents.read(message.body)
            note = TicketAnswer.model_validate(facts)
        except ValueError:
            return None
        if facts.get("kind") != NOTE_KIND:
            return None
        return cls(message.sender, note.task_id, note.service, note.input_hash, note.read_token)


@final
class Buyer:
    """Buys from the seller with this AID: as `agent`, or at `url` if the seller has an ordinary port.

    Results are verified against the AID either way. Paying needs a `wallet`, except in a sandbox.
    """

    def __init__(
        self,
        seller: AID | str,
        *,
        agent: Agent | None = None,
        url: str | None = None,
        wallet: Wallet | None = None,
        api_key: str | None = None,
    ) -> None:
        if (agent is None) == (url is None):
            raise TypeError("A buyer needs either `agent=`, to call the seller's AID, or `url=`.")
        if not isinstance(wallet, Wallet | None):
            raise TypeError(f"`wallet` is a Wallet, not {type(wallet).__name__}.")
        if api_key is not None and not (api_key.strip().isascii() and api_key.strip().isprintable()):
            raise ValueError("An API key is ASCII, and begins with `key_`.")
        if url is not None and not url.strip().lower().startswith(("http://", "https://")):
            raise ValueError(f"`url` begins with http:// or https://, and {url!r:.80} does not.")
        self.seller = AID(seller)
        self._remote = Remote(agent, url or self.seller)
        self._wallet = wallet
        self._play_money = Wallet(current_system.get().random.randbytes(32), money.SANDBOX_TOKEN)
        self._headers = {"x-api-key": api_key.strip()} if api_key else {}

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

        Giving up does not withdraw a task that was accepted. It is still charged, and its note still comes.
        """
        money.amount(max_price)
        with anyio.fail_after(arguments.timeout(timeout)):
            quote = await self.quote(service, input)
            deliverable = await self.collect(
                await self.order(quote, max_price=max_price, reference=reference)
            )
        if deliverable.sandbox != quote.sandbox:
            raise NotVerified("Of the quote and the deliverable, only one is from a sandbox.")
        return deliverable

    async def quote(self, service: str, input: Mapping[str, Any]) -> Quote:
        """It is free, and commits the buyer to nothing."""
        input = as_json(input)
        answer = _parse(QuoteAnswer, await self._ask("/quote", {"service": service, "input": input}))
        if answer.seller != str(self.seller):
            raise NotVerified(f"{self._remote.url} sells as {answer.seller!r:.60}, and not as {self.seller}.")
        asked, price = next(iter(answer.accepts), None), Decimal(answer.price)
        # The price is what would be signed, whatever the seller calls it.
        if asked and (wallet := self._wallet_for(asked)):
            price = money.whole_tokens(int(asked.amount), wallet.token)
        is_sandbox = asked.is_in(money.SANDBOX_TOKEN) if asked else answer.sandbox
        return Quote(answer.quote_id, service, input, price, is_sandbox, asked)

    async def order(
        self, quote: Quote, *, max_price: money.Amount = 0, reference: str | None = None
    ) -> Ticket:
        """Take up a quote. Doing so again gives the same task, and cannot be charged again.

        It keeps trying for 15 minutes while the seller is away. `reference` goes in the task's ledger lines.
        """
        if quote.price > (cap := money.amount(max_price)):
            message = f"{quote.service} costs {quote.price:f}, and `max_price` is {cap:f}."
            raise TooExpensive(message, quote.price)
        headers = {}
        if asked := quote._asked:
            if not (wallet := self._wallet_for(asked)):
                message = f"{quote.service} needs a `wallet` for the token {asked.asset} on {asked.network}."
                raise TooExpensive(message, quote.price)
            headers["payment-signature"] = wallet._pay(asked, quote.id, current_system.get().wall())
        request = {"quote_id": quote.id, "input": quote.input, "reference": reference}
        answer = _parse(
            TicketAnswer, await persist(partial(self._ask, "/execute", request, headers), BINDING_S)
        )
        return Ticket(
            self.seller, answer.task_id, quote.service, documents.digest(quote.input), answer.read_token
        )

    async def collect(self, ticket: Ticket, *, timeout: float | None = None) -> Deliverable:
        """Wait for the task, through the seller's restarts, and verify its result; or raise `TaskFailed`."""
        if ticket.seller != self.seller:
            raise ValueError(
                f"This ticket is from {ticket.seller}, and this buyer's seller is {self.seller}."
            )
        with anyio.fail_after(arguments.timeout(timeout)):
            document = await self._wait_for(ticket)
        found = verify_deliverable(document, self.seller)
        wanted = ticket.task_id, ticket.service, ticket.input_hash
        if (found.task_id, found.service, found.document["input_hash"]) != wanted:
            raise NotVerified("The seller has signed this deliverable, but for another task or input.")
        return found

    async def _wait_for(self, ticket: Ticket) -> dict[str, Any]:
        """It waits on the state. Asking for a result that is ready then tells the seller to send no note."""

        async def read(suffix: str, wait_s: int = 0) -> dict[str, Any]:
            headers = {"authorization": f"Bearer {ticket.read_token}"}
            return await persist(
                partial(self._ask, f"/v1/tasks/{ticket.task_id}{suffix}", None, headers, wait_s)
            )

        while True:
            next_at = anyio.current_time() + 1  # in case the seller does not wait
            if _parse(StatusAnswer, await read(f"?wait={WAIT_S}", WAIT_S)).state in ("done", "failed"):
                break
            await anyio.sleep_until(next_at)
        try:
            return await read("/deliverable")
        except Refused as refusal:
            if refusal.status == 410:
                raise TaskFailed(str(refusal), refusal.code) from None
            raise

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


def _parse(model: type[Model], body: dict[str, Any]) -> Model:
    try:
        return model.model_validate(body)
    except pydantic.ValidationError as error:
        raise NotVerified(f"The seller's answer is malformed: {documents.complaint(error)}.") from None
