"""The five kinds of result, which travel as JSON inside an `observe`."""

import json
import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from a2al._app_support import canonical_json
from a2al.coalition._rules.messages import Observe
from a2al.coalition._rules.values import Count, Id, Ulid

Kind = Literal["place", "schedule", "budget", "list", "draft"]
Number = int | float

# What `fromisoformat` takes beyond this differs between Pythons, and all members must agree.
_HOUR = "([01][0-9]|2[0-3])"
_SIXTY = "(:?[0-5][0-9])"  # minutes or seconds
_CLOCK = f"{_HOUR}({_SIXTY}({_SIXTY}([.,][0-9]+)?)?)?(Z|[+-]{_HOUR}{_SIXTY}?)?"
_TIME = re.compile(f"[0-9]{{4}}-?[0-9]{{2}}-?[0-9]{{2}}([Tt ]{_CLOCK})?")


def _iso(text: str) -> str:
    if not _TIME.fullmatch(text):
        raise ValueError("a time is such as 2030-01-02 or 2030-01-02T03:04Z, with an hour below 24")
    datetime.fromisoformat(text)
    return text


class _Data(BaseModel):
    """The base of every part of a result's data. It converts no type, and refuses an unknown field."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)


class _PlaceOption(_Data):
    """One place that could be chosen."""

    name: str
    why: str = ""
    check: str = ""
    provenance: str = ""


class _Place(_Data):
    """The data of a `place`: the options, and the one that is chosen."""

    options: list[_PlaceOption]
    chosen: str | None = None

    @model_validator(mode="after")
    def _is_among_the_options(self) -> Self:
        if self.chosen not in (None, *(option.name for option in self.options)):
            raise ValueError("`chosen` is the name of one of the options")
        return self


class _ScheduleItem(_Data):
    """One thing that happens between two times."""

    title: str
    start: Annotated[str, AfterValidator(_iso)]
    end: Annotated[str, AfterValidator(_iso)]
    where: str = ""


class _Schedule(_Data):
    """The data of a `schedule`."""

    items: list[_ScheduleItem]
    steps: list[str] = []


class _Item(_Data):
    """One item of a list."""

    label: str
    who: str = ""
    provenance: str = ""


class _MoneyRow(_Item):
    """A row of a budget, with an amount of money."""

    amount: Number


class _TimeRow(_Data):
    """A row of a budget, with an amount of time."""

    label: str
    amount: Number
    provenance: str = ""
    ref: str = ""


class _Budget(_Data):
    """The data of a `budget`."""

    currency: str
    amount: Number = 0
    rows: list[_MoneyRow]
    how_shared: str = ""
    time: list[_TimeRow] = []
    time_total: Number = 0
    suggested: list[_MoneyRow] = []
    total: Number


class _List(_Data):
    """The data of a `list`."""

    items: list[_Item]


class _Draft(_Data):
    """The data of a `draft`, which is a text with a subject."""

    subject: str
    body: str


DATA_MODELS: dict[str, type[_Data]] = {
    "place": _Place,
    "schedule": _Schedule,
    "budget": _Budget,
    "list": _List,
    "draft": _Draft,
}


class ResultContent(BaseModel):
    """A result as it travels: the task that it is for, where it came from, and its data."""

    model_config = ConfigDict(strict=True)

    result: Annotated[Count, Field(le=1)]
    need_id: Ulid
    kind: Id
    title: str
    source: Literal["model", "rules"]
    sources: list[Ulid]
    data: Any


def check_data(kind: str, data: Any) -> dict[str, Any]:
    """Check a result's data against its kind, and return it with its defaults; or raise `ValueError`."""
    if kind not in DATA_MODELS:
        raise ValueError(f"A result's kind is one of {', '.join(DATA_MODELS)}, and not {kind!r:.40}.")
    try:
        return DATA_MODELS[kind].model_validate(data).model_dump()
    except ValidationError as error:
        raise ValueError(f"`data` is not a {kind}'s: {canonical_json.describe_errors(error)}.") from None


def write(content: dict[str, Any]) -> str:
    """Turn a result into the text of an `observe`, or raise `ValueError`."""
    try:
        ResultContent.model_validate(content)
        canonical_json.encode(content)
    except ValueError as error:
        cause = canonical_json.describe_errors(error) if isinstance(error, ValidationError) else error
        raise ValueError(f"This cannot be a result: {cause}.") from None
    return json.dumps(content, ensure_ascii=False)


def read(observe: Observe) -> ResultContent | None:
    """Parse the result in an `observe`, if there is one. Data that does not fit its kind becomes text."""
    try:
        content = ResultContent.model_validate(canonical_json.read(observe.content))
    except ValueError:
        return None
    try:
        content.data = check_data(content.kind, content.data)
    except ValueError:
        if not isinstance(content.data, str):
            content.data = json.dumps(content.data, ensure_ascii=False)
    return content if observe.source == "document" else None
