"""Checking users' arguments against the draft's shapes, before anything is signed, stored or sent."""

from collections.abc import Iterable

from a2al._base import arguments
from a2al.coalition._errors import InvalidArgument
from a2al.coalition._rules import shapes

ID_CHARACTERS_MAX = 128
WHOLE_MAX = 2**53 - 1


def sized(value: str, name: str, least: int, most: int) -> str:
    if not least <= len(text := arguments.text(value, name)) <= most:
        raise InvalidArgument(f"`{name}` has from {least} to {most} characters, not {len(text)}.")
    return text


def identifier(value: str, name: str) -> str:
    """Such as a role's or an option's."""
    return sized(value, name, 1, ID_CHARACTERS_MAX)


def one_of(value: str, name: str, choices: Iterable[str]) -> str:
    if (text := arguments.text(value, name)) not in (choices := list(choices)):
        raise InvalidArgument(f"`{name}` is one of {', '.join(choices)}, and not {arguments.quoted(text)}.")
    return text


def whole(value: int, name: str, least: int = 0) -> int:
    try:
        return arguments.whole(value, name, least, WHOLE_MAX)
    except ValueError as error:
        raise InvalidArgument(str(error)) from None


def ulid(value: str, name: str, meaning: str = "a need's `id` or a task's `task_id`") -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` takes {meaning}, not {type(value).__name__}.")
    if not shapes.ULID.fullmatch(value):
        raise InvalidArgument(f"`{name}` takes {meaning}, not {arguments.quoted(value)}.")
    return value


def participant(value: str, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` takes a participant's id, such as 'p2', not {type(value).__name__}.")
    if not shapes.PARTICIPANT.fullmatch(value):
        raise ValueError(
            f"`{name}` takes a participant's id, such as 'p2', not {arguments.quoted(value)}. "
            "Each seat has its id as `participant`."
        )
    return value
