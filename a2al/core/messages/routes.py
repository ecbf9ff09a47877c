"""The origins by which a message came, and how much room they may take.

AIDs cost nothing, so quotas on strangers go by origin. A holder of mail tells where it got each parcel, and
may lie. But whoever hears the lie adds the liar's own origin, so every origin that has handled a message is
on its route, and each of them is charged for it.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from a2al.core.errors import Malformed

Route = tuple[str, ...]
"""Origins, each once: the sender's first, then those of the holders, the nearest to us last."""

TOLD_MAX = 4  # origins that a holder keeps and tells; the furthest go first

# These stand for the senders of all that comes by holders that do not tell.
UNTOLD_BY_DHT, UNTOLD_BY_MAILBOX = "dht", "mailbox"

_ORIGIN = re.compile(r"[0-9a-f.:]{1,32}")


def extend(route: Route, origin: str) -> Route:
    """The route of a message that this origin has brought us."""
    return (*(other for other in route if other != origin), origin)


def write(route: Route) -> str:
    return " ".join(route)


def read(text: str) -> Route:
    route = tuple(text.split())
    if len(route) > TOLD_MAX or len(set(route)) < len(route) or not all(map(_ORIGIN.fullmatch, route)):
        raise Malformed("the route is too long, repeats itself, or has something other than origins")
    return route


def accounts(route: Route) -> list[str]:
    """The names of the accounts that `room` needs. The schema's triggers keep them by these names."""
    return [f"{role} {origin}" for origin in route for role in ("sender", "holder")]


def room(route: Route, used: Mapping[str, int], sender_max: int, step: int) -> int:
    """How many more bytes may come by this route, which is not empty.

    An origin may have `sender_max` as a sender. In all it may have a `step` more for each place that it is
    nearer to us. So whoever is behind a holder runs out of room before that holder does, and no holder
    can use up the room of a sender that comes to us itself.
    """
    rooms = []
    for distance, origin in enumerate(reversed(route)):
        in_all = used.get(f"sender {origin}", 0) + used.get(f"holder {origin}", 0)
        rooms.append(sender_max + step * (TOLD_MAX - distance) - in_all)
    if len(route) > 1:
        rooms.append(sender_max - used.get(f"sender {route[0]}", 0))
    return min(rooms)


def most_crowded(routes: Sequence[Route]) -> int:
    """The index of the first of the routes that have the most in common.

    Those with the commonest origin are picked, then those among them with the next commonest, and so on.
    The commonest is often an honest holder, and the next is then whoever sends the most through it.
    """
    left = {index: set(route) for index, route in enumerate(routes)}
    while True:
        counts = Counter(origin for index in left for origin in routes[index] if origin in left[index])
        if max(counts.values(), default=0) < 2:
            return min(left)
        [(commonest, _)] = counts.most_common(1)
        left = {index: origins - {commonest} for index, origins in left.items() if commonest in origins}
