"""Who is whose contact: every legal move, by our user and by the peer."""

from collections.abc import Sequence
from enum import Enum, StrEnum, auto
from typing import final

from attrs import frozen

from a2al.core.messages import routes
from a2al.core.messages.letters import Kind, Verdict
from a2al.core.messages.routes import Route

WAITING_MAX = 256  # requests; beyond either limit, the oldest goes of the origin that has the most
WAITING_PER_ORIGIN_MAX = 32
WAITING_MAX_S = 30 * 24 * 3600


@final
class ContactState(StrEnum):
    """`out_pending`: we have asked. `in_pending`: they have. Only `mutual` contacts chat."""

    NONE = "none"
    OUT_PENDING = "out_pending"
    IN_PENDING = "in_pending"
    MUTUAL = "mutual"
    BLOCKED = "blocked"


class Action(Enum):
    REQUEST = auto()
    ACCEPT = auto()
    REMOVE = auto()  # or refuse, or withdraw
    BLOCK = auto()
    UNBLOCK = auto()


@frozen
class Move:
    """The next state, what to send the peer, and what to answer if it was the peer's move."""

    state: ContactState
    send: Kind | None = None
    verdict: Verdict = Verdict.TAKEN


_NONE, _OUT, _IN, _MUTUAL, _BLOCKED = ContactState

OURS = {
    (_NONE, Action.REQUEST): Move(_OUT, Kind.REQUEST),
    (_OUT, Action.REQUEST): Move(_OUT, Kind.REQUEST),
    (_IN, Action.REQUEST): Move(_MUTUAL, Kind.ACCEPT),
    (_MUTUAL, Action.REQUEST): Move(_MUTUAL, Kind.REQUEST),  # it repairs a peer that has forgotten us
    (_IN, Action.ACCEPT): Move(_MUTUAL, Kind.ACCEPT),
    (_MUTUAL, Action.ACCEPT): Move(_MUTUAL, Kind.ACCEPT),
    **{(state, Action.REMOVE): Move(_NONE, Kind.REFUSE) for state in (_OUT, _IN, _MUTUAL)},
    **{(state, Action.REMOVE): Move(state) for state in (_NONE, _BLOCKED)},
    **{(state, Action.BLOCK): Move(_BLOCKED) for state in ContactState},
    **{(state, Action.UNBLOCK): Move(_NONE if state is _BLOCKED else state) for state in ContactState},
}
"""Any other move is the user's error."""

THEIRS = {
    (_NONE, Kind.REQUEST): Move(_IN, verdict=Verdict.PENDING),
    (_OUT, Kind.REQUEST): Move(_MUTUAL, Kind.ACCEPT, Verdict.ADMITTED),
    (_IN, Kind.REQUEST): Move(_IN),
    (_MUTUAL, Kind.REQUEST): Move(_MUTUAL, Kind.ACCEPT, Verdict.ADMITTED),
    (_BLOCKED, Kind.REQUEST): Move(_BLOCKED, verdict=Verdict.PENDING),  # as a stranger is answered
    (_OUT, Kind.ACCEPT): Move(_MUTUAL),
    # From `in_pending` a2ald moves to `mutual`, which lets a stranger accept its own request.
    **{(state, Kind.ACCEPT): Move(state) for state in (_NONE, _IN, _MUTUAL, _BLOCKED)},
    **{(state, Kind.REFUSE): Move(_BLOCKED if state is _BLOCKED else _NONE) for state in ContactState},
    **{(state, Kind.NOTE): Move(state) for state in (_NONE, _OUT, _IN, _MUTUAL)},
    (_MUTUAL, Kind.CHAT): Move(_MUTUAL),
    (_MUTUAL, Kind.DING): Move(_MUTUAL, Kind.PULL),
    (_MUTUAL, Kind.PULL): Move(_MUTUAL),
}
"""Any other move is denied."""


def displaced(waiting: Sequence[Route], route: Route) -> int | None:
    """The index of the waiting request that must go for one that came by this route. The oldest is first."""
    crowd = [index for index, other in enumerate(waiting) if other[:1] == route[:1]]
    is_from_one_origin = bool(route) and route[0] not in (routes.UNTOLD_BY_DHT, routes.UNTOLD_BY_MAILBOX)
    if not is_from_one_origin or len(crowd) < WAITING_PER_ORIGIN_MAX:
        if len(waiting) < WAITING_MAX:
            return None
        crowd = list(range(len(waiting)))
    return crowd[routes.most_crowded([waiting[index] for index in crowd])]
