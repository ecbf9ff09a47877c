"""Checking users' arguments against the draft's schemas, before anything is signed, stored or sent.

These build on `a2al._base.arguments`. A value that the host would refuse raises `InvalidArgument`, which is a
`Refused` as well as a `ValueError`.
"""

from collections.abc import Iterable

from a2al._base import arguments
from a2al.coalition._errors import InvalidArgument
from a2al.coalition._rules import values

WHOLE_MAX = 2**53 - 1  # the largest that JSON carries exactly


def sized(value: str, name: str, least: int, most: int) -> str:
    text = arguments.text(value, name)
    if not least <= len(text) <= most:
        raise InvalidArgument(f"`{name}` has from {least} to {most} characters, not {len(text)}.")
    return text


def identifier(value: str, name: str) -> str:
    """Check an id that the user chooses, such as a role's or an option's."""
    return sized(value, name, 1, values.ID_CHARACTERS_MAX)


def one_of(value: str, name: str, choices: Iterable[str]) -> str:
    text = arguments.text(value, name)
    choices = list(choices)
    if text not in choices:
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
    if not values.ULID.fullmatch(value):
        raise InvalidArgument(f"`{name}` takes {meaning}, not {arguments.quoted(value)}.")
    return value


def participant(value: str, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` takes a participant's id, such as 'p2', not {type(value).__name__}.")
    if not values.PARTICIPANT.fullmatch(value):
        raise ValueError(
            f"`{name}` takes a participant's id, such as 'p2', not {arguments.quoted(value)}. "
            "Each seat has its id as `participant`."
        )
    return value
