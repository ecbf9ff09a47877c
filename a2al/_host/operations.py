"""An operation is one typed function. Its signature gives both a REST route and an MCP tool their arguments.

Its first parameter is the `Host`. One named `me` is a local agent, which callers give as `aid`. Its docstring
is what a model is told of the tool.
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

from a2al import AID
from a2al._host.errors import BadCall, Refusal, Wording, refusing
from a2al._host.host import Host

Json = dict[str, Any]
Run = TypeVar("Run", bound=Callable[..., Awaitable[Json]])


def _from_text(read: Callable[[str], object]) -> PlainValidator:
    def check(value: object) -> object:
        if not isinstance(value, str):
            raise ValueError("it should be text")
        return read(value)

    return PlainValidator(check, json_schema_input_type=str)


Aid = Annotated[AID, _from_text(AID), Field(description="An agent's address (AID).")]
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
    """A peer's clock may say anything."""
    return datetime.fromtimestamp(min(max(unix_s, 0), 2**37), UTC).isoformat().replace("+00:00", "Z")


class _PlainSchema(GenerateJsonSchema):
    """Without the titles and the null alternatives, which tell a model nothing and trouble some hosts."""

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
    """A `route` is a method and a path, in which `~` stands for `/agents/{aid}`."""

    run: Callable[..., Awaitable[Json]]
    route: str
    tool: str
    status: int
    wording: Wording
    only_reads: bool
    needs_token: bool
    only_local: bool

    @property
    def description(self) -> str:
        return " ".join((self.run.__doc__ or "").split())

    @cached_property
    def schema(self) -> Json:
        schema = self._model.model_json_schema(schema_generator=_PlainSchema)
        return {key: value for key, value in schema.items() if key != "title"} | {
            "additionalProperties": False
        }

    async def call(self, host: Host, given: Mapping[str, Any]) -> Json:
        """Null counts as absent, and so does an argument that the operation does not take."""
        try:
            checked = self._model.model_validate({k: v for k, v in given.items() if v is not None})
        except ValidationError as error:
            raise _misfit(error) from None
        arguments = {name.removeprefix("the_"): value for name, value in checked}
        with refusing(self.wording):
            if "me" in self._parameters:
                arguments["me"] = await host.agent(arguments.pop("aid"))
            return await self.run(host, **arguments)

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.run).parameters.items())[1:])

    @cached_property
    def _model(self) -> type[BaseModel]:
        fields: Json = {"aid": (_Local, ...)} if "me" in self._parameters else {}
        for name, one in self._parameters.items():
            if name != "me":
                fields[name] = one.annotation, ... if one.default is one.empty else one.default
        # The prefix keeps names such as `register` clear of the model's own attributes.
        aliases = ConfigDict(alias_generator=lambda name: name.removeprefix("the_"))
        return create_model(
            "Arguments", __config__=aliases, **{f"the_{name}": fields[name] for name in fields}
        )


class Operations(list[Operation]):
    """Call it for a decorator that adds a function."""

    def __call__(
        self,
        route: str = "",
        *,
        tool: str = "",
        status: int = 200,
        wording: Wording | None = None,
        only_reads: bool = False,
        needs_token: bool = False,
        only_local: bool = False,
    ) -> Callable[[Run], Run]:
        def add(run: Run) -> Run:
            reads = only_reads or route.startswith("GET")
            self.append(Operation(run, route, tool, status, wording or {}, reads, needs_token, only_local))
            return run

        return add


def _misfit(error: ValidationError) -> Refusal:
    """The value is left out, since it may be a key."""
    fault = error.errors()[0]
    name, cause = str(fault["loc"][0]), fault.get("ctx", {}).get("error")
    place = ".".join(map(str, fault["loc"]))
    detail = f"`{place}`: {cause or fault['msg']}"
    if fault["type"] == "missing":
        return BadCall(400, f"{place} required", code="missing_argument")
    if name.endswith("aid") and cause:
        return Refusal(400, "bad aid", detail, code="invalid_aid")
    return BadCall(400, f"invalid {name}" if cause else "invalid json", detail, code="bad_argument")
