"""One thing for sale: a typed function, and the schemas that come from its signature."""

import inspect
import math
import re
import typing
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio.to_thread
import jsonschema
import pydantic
from attrs import frozen

from a2al._app_support import canonical_json as documents
from a2al.tasks._errors import Refused, TaskFailed
from a2al.tasks._job import Job
from a2al.tasks._money import Price

CONTENT_BYTES_MAX = 2**20  # of an output, and of the largest input that a service may allow
TIMEOUT_S_MAX = 7 * 86400
RESERVED = "quote_id", "payment"  # arguments that every MCP tool has
_COUNTABLE = {"array", "object", "string"}, {"integer", "number", "boolean"}


@frozen
class Limits:
    input_bytes: int
    daily_slots: int
    concurrency: int
    timeout_s: float


class Service:
    def __init__(self, name: str, handler: Callable[..., Any], price: Price, limits: Limits) -> None:
        self.name, self.price, self.limits = name, price, limits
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
        for one in price.per:
            schema = self.input_schema["properties"].get(one, {})
            # A Decimal or a date may come as text, whose length says nothing of its value.
            kinds = {form.get("format") or form.get("type") for form in schema.get("anyOf", [schema])}
            if not any(kinds - {"null"} <= countable for countable in _COUNTABLE):
                raise ValueError(
                    f"The price of {name} is per {one!r}, which is no list, str, int or float of it."
                )

    @property
    def tool_name(self) -> str:
        """Some MCP hosts refuse a dot."""
        return self.name.replace(".", "_")

    def admit(self, input: Any) -> dict[str, Any]:
        """The input as JSON with its defaults filled in; or `Refused`."""
        if (size := len(content := documents.canonical(input))) > self.limits.input_bytes:
            message = f"The input is {size} bytes, and {self.name} takes {self.limits.input_bytes}."
            raise Refused(message, "input_too_large", 413)
        try:
            checked = self._parse(content)
        except pydantic.ValidationError as error:
            message = f"The input does not fit {self.name}: {documents.complaint(error)}."
            raise Refused(message, "invalid_input", 422) from None
        return checked.model_dump(mode="json", by_alias=True, warnings=False)

    async def perform(self, input: str, job: Job) -> Any:
        """The handler's result as JSON that fits its schema. A thread is waited for even if cancelled."""
        checked = self._parse(input)
        given = {name: getattr(checked, field) for field, name in self._fields.items()}
        given |= dict.fromkeys(self._job_parameters, job)
        if inspect.iscoroutinefunction(self._handler):
            result = await self._handler(**given)
        else:
            unlimited = anyio.CapacityLimiter(math.inf)  # since the service has a limit of its own
            [result] = await anyio.to_thread.run_sync(lambda: [self._handler(**given)], limiter=unlimited)
            if inspect.isawaitable(result):  # from under a plain decorator, which trio takes only in a list
                result = await result
        try:
            output = self._output.dump_python(result, mode="json", by_alias=True, warnings=False)
            # In a list, since it lies one level deeper in the deliverable.
            if (size := len(documents.canonical([output])) - 2) > CONTENT_BYTES_MAX:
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
    definitions: dict[str, Any] = {
        field: (
            hints[name],
            ... if (default := parameters[name].default) is inspect.Parameter.empty else default,
        )
        for field, name in fields.items()
    }
    config = pydantic.ConfigDict(extra="forbid", alias_generator=lambda field: fields.get(field, field))
    return pydantic.create_model("Input", __config__=config, **definitions)
