"""A charter as its host writes it."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import final

from attrs import field, frozen

from a2al import _documents as documents
from a2al._features import arguments
from a2al.coalition._rules.signing import Json

SEATS_MAX = 100
LASTS_S = 7 * 86400


def _texts(values: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(arguments.texts(values, "a role or a rule"))


def _seats(roles: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(roles, Mapping):
        raise TypeError("`roles` maps each role to its number of seats, such as {'helper': 3}.")
    return {
        arguments.text(role, "role"): arguments.whole(seats, role, 1, SEATS_MAX)
        for role, seats in roles.items()
    }


@final
@frozen
class Charter:
    """What members agree to. `roles` maps each role to its seats, in the order in which they are given out.

    Work begins once the `required` roles are held. Plans need the consent of all who hold a role among
    `deciders`, which by default is everybody. With no `deadline`, the coalition lasts a week.
    """

    goal: str
    roles: dict[str, int] = field(converter=_seats, factory=lambda: {"member": 8}, kw_only=True)
    required: tuple[str, ...] = field(converter=_texts, default=(), kw_only=True)
    deciders: tuple[str, ...] = field(converter=_texts, default=(), kw_only=True)
    rules: tuple[str, ...] = field(converter=_texts, default=(), kw_only=True)
    deadline: datetime | None = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not arguments.text(self.goal, "goal").strip():
            raise ValueError("A charter needs a goal.")
        if not 0 < sum(self.roles.values()) <= SEATS_MAX:
            raise ValueError(f"A coalition has from 1 to {SEATS_MAX} seats.")
        if strays := {*self.required, *self.deciders} - set(self.roles):
            raise ValueError(f"{min(strays)!r} is not one of the roles, which are {list(self.roles)}.")
        if self.deadline is not None:
            moment(self.deadline, "deadline")


def moment(value: datetime, name: str) -> str:
    if not isinstance(value, datetime):
        raise TypeError(f"`{name}` is a datetime, not {type(value).__name__}.")
    return documents.timestamp(value.timestamp())


def payload(charter: Charter, revision: int, created_at: str, usual_deadline: str, now: float) -> Json:
    if charter.deadline and charter.deadline.timestamp() <= now:
        raise ValueError(f"The deadline {charter.deadline} has passed.")
    return {
        "goal": charter.goal,
        "roles": [{"id": role, "required": role in charter.required} for role in charter.roles],
        "rules": list(charter.rules),
        "deadline": moment(charter.deadline, "deadline") if charter.deadline else usual_deadline,
        "deciders": list(charter.deciders or charter.roles),
        "revision": revision,
        "created_at": created_at,
    }
