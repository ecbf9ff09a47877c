"""The five kinds of result, which travel as JSON inside an `observe`."""

import json
import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from a2al._app_support import canonical_json as documents
from a2al.coalition._rules.messages import Observe
from a2al.coalition._rules.shapes import Count, Id, Ulid

Kind = Literal["place", "schedule", "budget", "list", "draft"]
Number = int | float

# What `fromisoformat` takes beyond this differs between Pythons, and all members must agree.
_HOUR, _SIXTY = "([01][0-9]|2[0-3])", "(:?[0-5][0-9])"
_CLOCK = f"{_HOUR}({_SIXTY}({_SIXTY}([.,][0-9]+)?)?)?(Z|[+-]{_HOUR}{_SIXTY}?)?"
_TIME = re.compile(f"[0-9]{{4}}-?[0-9]{{2}}-?[0-9]{{2}}([Tt ]{_CLOCK})?")


def _iso(text: str) -> str:
    if not _TIME.fullmatch(text):
        raise ValueError("a time is such as 2030-01-02 or 2030-01-02T03:04Z, with an hour below 24")
    datetime.fromisoformat(text)
    return text


class _Data(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)


class _Spot(_Data):
    name: str
    why: str = ""
    check: str = ""
    provenance: str = ""


class _Place(_Data):
    options: list[_Spot]
    chosen: str | None = None

    @model_validator(mode="after")
    def _is_among_the_options(self) -> Self:
        if self.chosen not in (None, *(option.name for option in self.options)):
            raise ValueError("`chosen` is the name of one of the options")
        return self


class _Slot(_Data):
    title: str
    start: Annotated[str, AfterValidator(_iso)]
    end: Annotated[str, AfterValidator(_iso)]
    where: str = ""


class _Schedule(_Data):
    items: list[_Slot]
    steps: list[str] = []


class _Item(_Data):
    label: str
    who: str = ""
    provenance: str = ""


class _Row(_Item):
    amount: Number


class _Spell(_Data):
    label: str
    amount: Number
    provenance: str = ""
    ref: str = ""


class _Budget(_Data):
    currency: str
    amount: Number = 0
    rows: list[_Row]
    how_shared: str = ""
    time: list[_Spell] = []
    time_total: Number = 0
    suggested: list[_Row] = []
    total: Number


class _List(_Data):
    items: list[_Item]


class _Draft(_Data):
    subject: str
    body: str


SHAPES: dict[str, type[_Data]] = {
    "place": _Place,
    "schedule": _Schedule,
    "budget": _Budget,
    "list": _List,
    "draft": _Draft,
}


class Content(BaseModel):
    model_config = ConfigDict(strict=True)

    result: Annotated[Count, Field(le=1)]
    need_id: Ulid
    kind: Id
    title: str
    source: Literal["model", "rules"]
    sources: list[Ulid]
    data: Any


def shaped(kind: str, data: Any) -> dict[str, Any]:
    """The data with its defaults filled in, or `ValueError`."""
    if kind not in SHAPES:
        raise ValueError(f"A result's kind is one of {', '.join(SHAPES)}, and not {kind!r:.40}.")
    try:
        return SHAPES[kind].model_validate(data).model_dump()
    except ValidationError as error:
        raise ValueError(f"`data` is not a {kind}'s: {documents.complaint(error)}.") from None


def write(content: dict[str, Any]) -> str:
    try:
        Content.model_validate(content)
        documents.canonical(content)
    except ValueError as error:
        cause = documents.complaint(error) if isinstance(error, ValidationError) else error
        raise ValueError(f"This cannot be a result: {cause}.") from None
    return json.dumps(content, ensure_ascii=False)


def read(observe: Observe) -> Content | None:
    """The result in it, if any. Data of another shape becomes text."""
    try:
        content = Content.model_validate(documents.read(observe.content))
    except ValueError:
        return None
    try:
        content.data = shaped(content.kind, content.data)
    except ValueError:
        content.data = (
            content.data if isinstance(content.data, str) else json.dumps(content.data, ensure_ascii=False)
        )
    return content if observe.source == "document" else None
