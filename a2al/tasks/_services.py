"""What a seller offers and on what terms, which is fixed for as long as it is open.

A service is a typed function. The schemas of its input and output come from its signature.
"""

import inspect
import math
import re
import typing
from collections.abc import Awaitable, Callable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any, final

import anyio.to_thread
import jsonschema
import pydantic
from attrs import field, frozen

from a2al import AID, Agent
from a2al._app_support import canonical_json
from a2al._base import arguments
from a2al.tasks import _arguments as checks
from a2al.tasks._errors import Refused, TaskFailed
from a2al.tasks._money import Price
from a2al.tasks._x402 import Payments

CONTENT_BYTES_MAX = 2**20  # of an output, and of the largest input that a service may allow
TIMEOUT_S_MAX = 7 * 86400
RESERVED = "quote_id", "payment"  # arguments that every MCP tool has
_COUNTABLE = {"array", "object", "string"}, {"integer", "number", "boolean"}


@final
@frozen
class Job:
    """What a handler knows of its task. A handler's parameter of this type is given one.

    Attributes:
        id: The task's id.
        buyer: The buyer's AID, or None unless the task came over A2AL.
        attempt: 1 at first, and more when the task is run again after a restart.
        accepted_at: When the task was accepted, in Unix seconds. It is the same in every attempt.
    """

    id: str
    buyer: AID | None
    attempt: int
    accepted_at: float
    _agent: Agent = field(repr=False)
    _spend: Callable[[float], Awaitable[None]] = field(repr=False)

    async def report(self, units: float) -> None:
        """Count what the work has cost you towards the day's budget for free, paid or failed work.

        Args:
            units: The cost, in whatever unit `daily_budget` is in.

        Raises:
            ValueError: `units` is negative or not finite.
        """
        if not 0 <= checks.number(units, "units") < 2**53:
            raise ValueError(f"`units` is a number from 0 up, not {units!r:.40}.")
        await self._spend(units)

    async def notify(self, text: str) -> None:
        """Send the buyer a note. A paid task has not been paid for yet, so keep its result out of this.

        Args:
            text: The body of the note.

        Raises:
            LookupError: The buyer has no AID.
            TooLarge: The text is too long for a note.
        """
        arguments.instance(text, "text", str, bytes)
        if self.buyer is None:
            raise LookupError("This buyer has no AID, so it cannot get notes. Check `job.buyer` first.")
        await self._agent.notes.send(self.buyer, text)


@frozen
class ServiceLimits:
    """The limits that a seller has set on one service."""

    input_bytes: int
    daily_slots: int
    concurrency: int
    timeout_s: float


class Service:
    """One thing for sale: a handler, with its price, its limits and its schemas."""

    def __init__(self, name: str, handler: Callable[..., Any], price: Price, limits: ServiceLimits) -> None:
        self.name = name
        self.price = price
        self.limits = limits
        self.description = inspect.getdoc(handler) or ""
        self._handler = handler
        if not inspect.isroutine(handler):
            raise TypeError(f"The handler of {name} is a function or a method. Wrap anything else in one.")
        hints = typing.get_type_hints(handler, include_extras=True)
        parameters = inspect.signature(handler).parameters
        _check_signature(name, parameters, hints)
        self._job_parameters = [one for one in parameters if hints[one] is Job]
        # Aliases, so that a parameter may have a name that pydantic's models use, such as `json` or `copy`.
        self._fields = {f"input__{one}": one for one in parameters if hints[one] is not Job}
        self._model = _input_model(self._fields, parameters, hints)
        self._output: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(hints["return"])
        self.input_schema = self._model.model_json_schema()
        # pydantic would drop a misspelt field of a nested model, and the buyer would pay for the wrong work.
        is_open = any(one.get("additionalProperties") for one in self.input_schema.get("$defs", {}).values())
        self._parse = partial(
            self._model.model_validate_json, strict=True, extra=None if is_open else "forbid"
        )
        self.output_schema = self._output.json_schema(mode="serialization")
        self._output_check = jsonschema.Draft202012Validator(self.output_schema)
        for parameter in price.per:
            if not _is_countable(self.input_schema["properties"].get(parameter, {})):
                raise ValueError(
                    f"The price of {name} is per {parameter!r}, which is no list, str, int or float of it."
                )

    @property
    def tool_name(self) -> str:
        """The name of its MCP tool, which has no dots, since some MCP hosts refuse them."""
        return self.name.replace(".", "_")

    def admit(self, input: Any) -> dict[str, Any]:
        """Check an input, and return it as JSON with its defaults filled in; or raise `Refused`."""
        content = canonical_json.encode(input)
        size = len(content)
        if size > self.limits.input_bytes:
            message = f"The input is {size} bytes, and {self.name} takes {self.limits.input_bytes}."
            raise Refused(message, "input_too_large", 413)
        try:
            checked = self._parse(content)
        except pydantic.ValidationError as error:
            message = f"The input does not fit {self.name}: {canonical_json.describe_errors(error)}."
            raise Refused(message, "invalid_input", 422) from None
        return checked.model_dump(mode="json", by_alias=True, warnings=False)

    async def perform(self, input: str, job: Job) -> Any:
        """Call the handler, and return its result as JSON that fits the output's schema.

        A handler that runs in a thread is waited for even if this is cancelled.
        """
        checked = self._parse(input)
        given = {name: getattr(checked, field) for field, name in self._fields.items()}
        given |= dict.fromkeys(self._job_parameters, job)
        if inspect.iscoroutinefunction(self._handler):
            result = await self._handler(**given)
        else:
            unlimited = anyio.CapacityLimiter(math.inf)  # since the service has a limit of its own
            # A plain decorator over an async handler returns a coroutine. trio refuses to return one from a
            # thread, unless it is inside a list.
            [result] = await anyio.to_thread.run_sync(lambda: [self._handler(**given)], limiter=unlimited)
            if inspect.isawaitable(result):
                result = await result
        try:
            output = self._output.dump_python(result, mode="json", by_alias=True, warnings=False)
            # In a list, since it lies one level deeper in the deliverable.
            size = len(canonical_json.encode([output])) - len("[]")
            if size > CONTENT_BYTES_MAX:
                raise ValueError(f"The result is {size} bytes, and the limit is {CONTENT_BYTES_MAX}.")
            self._output_check.validate(output)
        except (ValueError, jsonschema.ValidationError) as error:
            raise TaskFailed("The result did not pass the seller's checks.", "invalid_output") from error
        return output


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError("A service needs a `name`: write `@seller.service('text.count')`.")
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII):
        raise ValueError(
            f"`name` is up to 64 letters, digits, dots, dashes and underscores, not {name!r:.80}."
        )


def _is_countable(schema: dict[str, Any]) -> bool:
    """Whether a price can be per this parameter: its values all have a length, or are all numbers."""
    # A Decimal or a date may come as text, whose length says nothing of its value.
    kinds = {form.get("format") or form.get("type") for form in schema.get("anyOf", [schema])}
    return any(kinds - {"null"} <= countable for countable in _COUNTABLE)


def _check_signature(name: str, parameters: typing.Mapping[str, inspect.Parameter], hints: Any) -> None:
    for one, parameter in parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(
                f"The handler of {name} is called with keywords, so it cannot have `{parameter}`. "
                "If that is a decorator's, it needs `functools.wraps`."
            )
        if one in RESERVED:
            raise TypeError(f"The parameter `{one}` of {name} has a name that its MCP tool needs. Rename it.")
    if missing := [one for one in [*parameters, "return"] if one not in hints]:
        raise TypeError(f"The schemas of {name} come from its annotations, and `{missing[0]}` has none.")


def _input_model(
    fields: dict[str, str], parameters: typing.Mapping[str, inspect.Parameter], hints: Any
) -> type[pydantic.BaseModel]:
    """Make the pydantic model of a handler's parameters. `fields` maps its fields to their names."""
    definitions: dict[str, Any] = {}
    for field_name, name in fields.items():
        default = parameters[name].default
        is_required = default is inspect.Parameter.empty
        definitions[field_name] = hints[name], ... if is_required else default
    config = pydantic.ConfigDict(extra="forbid", alias_generator=lambda field: fields.get(field, field))
    return pydantic.create_model("Input", __config__=config, **definitions)


@final
@frozen
class Order:
    """What a buyer asks for, as a seller's policy is shown it before a quote is given.

    Attributes:
        service: The name of the service.
        input: The input as JSON, with its defaults filled in.
        price: What it would cost, in whole tokens.
        buyer: The buyer's verified AID, or None if it did not call over A2AL.
        key_name: The name of the buyer's API key, or None if it sent none.
    """

    service: str
    input: Mapping[str, Any]
    price: Decimal
    buyer: AID | None
    key_name: str | None


Policy = Callable[[Order], str | Awaitable[str | None] | None]


@frozen
class SellerTerms:
    """Everything that a `Seller` was given: its services, how it is paid, and its daily limits."""

    name: str
    description: str
    services: Mapping[str, Service]
    payments: Payments | None
    sandbox: bool
    policy: Policy | None
    daily_tasks: int
    daily_budget: float

    def service(self, name: str) -> Service:
        """Find a service by its name, or raise `Refused`."""
        if name not in self.services:
            message = f"There is no service {name!r:.80}. There are: {', '.join(self.services)}."
            raise Refused(message, "unknown_service", 404)
        return self.services[name]
