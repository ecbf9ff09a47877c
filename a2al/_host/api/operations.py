"""An operation is one typed function. Its signature gives both a REST route and an MCP tool their arguments.

Its first parameter is the `HostContext`. One named `me` is a local agent, which callers give as `aid`. If it
is a tool, its docstring is the description that a model reads, so a remark for developers goes in a comment.
"""

import base64
import inspect
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, TypeVar

from attrs import frozen
from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from a2al._host.errors import BadCall, ErrorTable, Refusal, as_refusals
from a2al._host.host import HostContext

Json = dict[str, Any]
Run = TypeVar("Run", bound=Callable[..., Awaitable[Json]])


def _from_text(read: Callable[[str], object]) -> PlainValidator:
    """Make a validator for a value that is text in JSON, and that `read` parses."""

    def check(value: object) -> object:
        if not isinstance(value, str):
            raise ValueError("it should be text")
        return read(value)

    return PlainValidator(check, json_schema_input_type=str)


Base64 = Annotated[bytes, _from_text(lambda text: base64.b64decode("".join(text.split()), validate=True))]
Hex = Annotated[bytes, _from_text(lambda text: bytes.fromhex(text.strip().removeprefix("0x")))]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Wait = Annotated[
    float, Field(ge=0, le=300, description="If there is nothing yet, wait this many seconds for it.")
]
_Local = Annotated[
    str, Field(description="The AID, or name, of one of this node's agents. See a2al_agents_list.")
]


def in_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def rfc3339(unix_s: float) -> str:
    """Format a time in UTC. It is clamped, since a peer's clock may say anything."""
    return datetime.fromtimestamp(min(max(unix_s, 0), 2**37), UTC).isoformat().replace("+00:00", "Z")


class _PlainSchema(GenerateJsonSchema):
    """Makes JSON schemas with no titles, null alternatives or empty defaults.

    Those tell a model nothing, and trouble some MCP clients.
    """

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> Json:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> Json:
        return {
            key: value for key, value in super().default_schema(schema).items() if value or key != "default"
        }


@frozen(slots=False)
class Operation:
    """One function of the API, with how it is offered.

    Attributes:
        run: The function.
        route: A method and a path, in which `~` stands for `/agents/{aid}`. Empty for no route.
        tool: Its name as an MCP tool. Empty for no tool.
        status: The route's HTTP status on success.
        errors: a2ald's answers to errors, where they differ from its usual ones.
        only_reads: Whether it changes nothing, which MCP clients are told.
        needs_token: Whether the route wants the token even from this user's own programs.
        only_local: Whether the route answers only on loopback.
    """

    run: Callable[..., Awaitable[Json]]
    route: str
    tool: str
    status: int
    errors: ErrorTable
    only_reads: bool
    needs_token: bool
    only_local: bool

    @property
    def description(self) -> str:
        return " ".join((self.run.__doc__ or "").split())

    @cached_property
    def schema(self) -> Json:
        """The JSON schema of its arguments."""
        schema = self._model.model_json_schema(schema_generator=_PlainSchema)
        schema.pop("title", None)
        return schema | {"additionalProperties": False}

    async def call(self, host: HostContext, given: Mapping[str, Any]) -> Json:
        """Check the arguments and run the function. It fails with a `Refusal`.

        Null counts as absent, and so does an argument that the operation does not take.
        """
        try:
            checked = self._model.model_validate({k: v for k, v in given.items() if v is not None})
        except ValidationError as error:
            raise _argument_refusal(error) from None
        arguments = {name.removeprefix("the_"): value for name, value in checked}
        with as_refusals(self.errors):
            if "me" in self._parameters:
                arguments["me"] = await host.agent(arguments.pop("aid"))
            return await self.run(host, **arguments)

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.run).parameters.items())[1:])

    @cached_property
    def _model(self) -> type[BaseModel]:
        fields: Json = {"aid": (_Local, ...)} if "me" in self._parameters else {}
        for name, parameter in self._parameters.items():
            if name == "me":
                continue
            if parameter.default is parameter.empty:
                fields[name] = (parameter.annotation, ...)  # pydantic's mark for a required field
            else:
                fields[name] = (parameter.annotation, parameter.default)
        # The prefix keeps names such as `register` clear of the model's own attributes.
        aliases = ConfigDict(alias_generator=lambda name: name.removeprefix("the_"))
        return create_model(
            "Arguments", __config__=aliases, **{f"the_{name}": fields[name] for name in fields}
        )


class Operations(list[Operation]):
    """The operations of one module, in order. Call it for a decorator that adds a function."""

    def __call__(
        self,
        route: str = "",
        *,
        tool: str = "",
        status: int = 200,
        errors: ErrorTable | None = None,
        only_reads: bool = False,
        needs_token: bool = False,
        only_local: bool = False,
    ) -> Callable[[Run], Run]:
        def add(run: Run) -> Run:
            operation = Operation(
                run=run,
                route=route,
                tool=tool,
                status=status,
                errors=errors or {},
                only_reads=only_reads or route.startswith("GET"),
                needs_token=needs_token,
                only_local=only_local,
            )
            self.append(operation)
            return run

        return add


def _argument_refusal(error: ValidationError) -> Refusal:
    """Return the refusal for the first bad argument. Its value is left out, since it may be a key."""
    fault = error.errors()[0]
    name = str(fault["loc"][0])
    cause = fault.get("ctx", {}).get("error")
    place = ".".join(map(str, fault["loc"]))
    detail = f"`{place}`: {cause or fault['msg']}"
    if fault["type"] == "missing":
        return BadCall(400, f"{place} required", code="missing_argument")
    if name.endswith("aid") and cause:
        return Refusal(400, "bad aid", detail, code="invalid_aid")
    return BadCall(400, f"invalid {name}" if cause else "invalid json", detail, code="bad_argument")
