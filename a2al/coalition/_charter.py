"""A charter as its host writes it."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import final

from attrs import field, frozen

from a2al._app_support import canonical_json as documents
from a2al._base import arguments
from a2al.coalition import _checks as checks
from a2al.coalition._rules.shapes import PARTICIPANT
from a2al.coalition._rules.signing import Json

SEATS_MAX = 100
LASTS_S = 7 * 86400


def _required(values: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(arguments.texts(values, "required"))


def _deciders(values: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(arguments.texts(values, "deciders"))


def _rules(values: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(arguments.texts(values, "rules"))


def _seats(roles: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(roles, Mapping):
        raise TypeError("`roles` maps each role to its number of seats, such as {'helper': 3}.")
    return {
        checks.identifier(role, "roles"): arguments.whole(seats, f"roles[{role!r}]", 1, SEATS_MAX)
        for role, seats in roles.items()
    }


@final
@frozen
class Charter:
    """What members agree to. `roles` maps each role to its seats, in the order in which they are given out.

    Work begins once the `required` roles are held. `deciders` names roles, or participants such as `p2`, and
    by default is everybody. A plan needs the consent of all of them who have accepted the charter. With no
    `deadline`, the coalition lasts a week.
    """

    goal: str
    roles: dict[str, int] = field(converter=_seats, factory=lambda: {"member": 8}, kw_only=True)
    required: tuple[str, ...] = field(converter=_required, default=(), kw_only=True)
    deciders: tuple[str, ...] = field(converter=_deciders, default=(), kw_only=True)
    rules: tuple[str, ...] = field(converter=_rules, default=(), kw_only=True)
    deadline: datetime | None = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not arguments.text(self.goal, "goal").strip():
            raise ValueError("A charter needs a `goal`.")
        if not 0 < sum(self.roles.values()) <= SEATS_MAX:
            raise ValueError(f"`roles` has from 1 to {SEATS_MAX} seats in all.")
        roles = list(self.roles)
        for name in self.required:
            if name not in roles:
                raise ValueError(f"`required` has {name!r:.60}, which is not one of the roles {roles}.")
        for name in self.deciders:
            if name not in roles and not PARTICIPANT.fullmatch(name):
                raise ValueError(
                    f"`deciders` has {name!r:.60}, which is not one of the roles {roles} "
                    "or a participant, such as 'p2'."
                )
        if self.deadline is not None:
            moment(self.deadline, "deadline")


def moment(value: datetime, name: str) -> str:
    if not isinstance(value, datetime):
        raise TypeError(f"`{name}` is a datetime, not {type(value).__name__}.")
    try:
        return documents.timestamp(value.timestamp())
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"`{name}` is too far in the past or the future: {value}.") from None


def payload(charter: Charter, revision: int, created_at: str, usual_deadline: str, now: float) -> Json:
    if charter.deadline and charter.deadline.timestamp() <= now:
        raise ValueError(f"The `deadline` {charter.deadline} has passed.")
    for name in charter.deciders:
        if name in charter.roles and PARTICIPANT.fullmatch(name):
            raise ValueError(f"`deciders` has {name!r}, which is a role and a participant. Rename the role.")
    return {
        "goal": charter.goal,
        "roles": [{"id": role, "required": role in charter.required} for role in charter.roles],
        "rules": list(charter.rules),
        "deadline": moment(charter.deadline, "deadline") if charter.deadline else usual_deadline,
        "deciders": list(charter.deciders or charter.roles),
        "revision": revision,
        "created_at": created_at,
    }
