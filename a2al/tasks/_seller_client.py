"""A buyer's HTTP client of one seller. It knows the routes, and nothing of prices or purchases."""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import anyio
import pydantic

from a2al._app_support import canonical_json
from a2al._app_support.http_service import HttpService, Reuse, ServiceUnavailable, retry_while_unavailable
from a2al.tasks._errors import NotVerified, Refused, TaskFailed
from a2al.tasks._wire import (
    CollectedAnswer,
    Problem,
    QuoteAnswer,
    SentOrder,
    StatusAnswer,
    Ticket,
    TicketAnswer,
)

Model = TypeVar("Model", bound=pydantic.BaseModel)

LONG_POLL_S = 10
_TRANSIENT_CODES = "facilitator_unavailable", "rate_limited", "unavailable"
_TASK_UNKNOWN = (
    "The seller does not know this ticket's task, which may have been paid for. It may have lost its "
    "database, so ask its owner. To buy afresh, give `buy` another `reference`."
)


class SellerClient:
    """Sends a buyer's requests, and turns the seller's answers into values or errors.

    A refusal that may soon pass raises `ServiceUnavailable`, any other `Refused`, and a malformed answer
    `NotVerified`.
    """

    def __init__(self, http: HttpService, api_key: str) -> None:
        self.url = http.url
        self._http = http
        self._headers = {"x-api-key": api_key} if api_key else {}

    async def quote(self, service: str, input: dict[str, Any], headers: Mapping[str, str]) -> QuoteAnswer:
        return _parse(QuoteAnswer, await self._ask("/quote", {"service": service, "input": input}, headers))

    async def execute(self, order: SentOrder) -> TicketAnswer:
        """Send an order once. The caller retries, since it has to know how many tries there were."""
        request = {"quote_id": order.quote_id, "input": order.input, "reference": order.reference}
        given = {
            "payment-signature": order.payment,
            "x-retry-key": order.retry_key,
            "x-retry-group": order.retry_group,
        }
        headers = {name: value for name, value in given.items() if value}
        return _parse(TicketAnswer, await self._ask("/execute", request, headers, reuse=Reuse.AND_RAISE))

    async def wait_for_result(self, ticket: Ticket) -> dict[str, Any]:
        """Wait for the task to end, and return its unverified deliverable; or raise `TaskFailed`.

        It waits on the task's state, since asking for a result that is ready tells a seller of release
        0.1.0 to send no note.
        """
        while True:
            next_at = anyio.current_time() + 1  # in case the seller does not wait
            status = _parse(StatusAnswer, await self._read_task(ticket, f"?wait={LONG_POLL_S}", LONG_POLL_S))
            if status.state in ("done", "failed"):
                break
            await anyio.sleep_until(next_at)
        try:
            return await self._read_task(ticket, "/deliverable?keep=true")
        except Refused as refusal:
            if refusal.status == 410 and refusal.code != "not_a_seller":
                raise TaskFailed(str(refusal), refusal.code) from None
            raise

    async def mark_collected(self, ticket: Ticket) -> str:
        """Tell the seller that the result has arrived, until it hears. Return the id of the task's quote."""
        send = partial(self._ask, f"/v1/tasks/{ticket.task_id}/collected", {}, _bearer(ticket))
        return _parse(CollectedAnswer, await retry_while_unavailable(send)).quote_id

    async def _read_task(self, ticket: Ticket, suffix: str, wait_s: int = 0) -> dict[str, Any]:
        path = f"/v1/tasks/{ticket.task_id}{suffix}"
        try:
            return await retry_while_unavailable(partial(self._ask, path, None, _bearer(ticket), wait_s))
        except Refused as refusal:
            if refusal.code not in ("unauthorized", "unknown_task"):
                raise
            raise Refused(_TASK_UNKNOWN, refusal.code, refusal.status) from None

    async def _ask(
        self,
        path: str,
        body: Any,
        headers: Mapping[str, str],
        wait_s: int = 0,
        reuse: Reuse = Reuse.AND_RESEND,
    ) -> dict[str, Any]:
        answer = await self._http.request(
            path, body, {**self._headers, **headers}, wait_s=wait_s, reuse=reuse
        )
        if answer.status in (200, 202) and isinstance(answer.body, dict):
            return answer.body
        try:
            problem = Problem.model_validate(answer.body)
        except pydantic.ValidationError:
            message = f"{self.url} answered {answer.status}, and not as a seller does."
            if answer.status >= 500:
                raise ServiceUnavailable(message) from None
            code = "input_too_large" if answer.status == 413 else "not_a_seller"
            raise Refused(message, code, answer.status) from None
        # A 410 is a failed task, whose code its handler chose.
        if problem.error in _TRANSIENT_CODES and answer.status != 410:
            raise ServiceUnavailable(problem.message[:1000])
        raise Refused(problem.message[:1000], problem.error[:1000], answer.status)


def _bearer(ticket: Ticket) -> dict[str, str]:
    return {"authorization": f"Bearer {ticket.read_token}"}


def _parse(model: type[Model], body: dict[str, Any]) -> Model:
    try:
        return model.model_validate(body)
    except pydantic.ValidationError as error:
        raise NotVerified(
            f"The seller's answer is malformed: {canonical_json.describe_errors(error)}."
        ) from None
