"""A route lists the network origins that have handled a message, so that each can be charged for it.

AIDs cost nothing, so quotas on strangers go by origin. A holder reports where it got each parcel, and may
lie. But whoever receives the lie adds the liar's own origin, so every origin that has handled a message is on
its route.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from a2al.core.errors import Malformed

Route = tuple[str, ...]
"""Origins, each once: the sender's first, then those of the holders, the nearest to us last."""

ORIGINS_MAX = 4  # that a holder keeps and reports; the furthest are dropped first

# Each of these stands for the senders of all that comes through holders that report no route.
UNKNOWN_VIA_DHT = "dht"
UNKNOWN_VIA_MAILBOX = "mailbox"

_ORIGIN = re.compile(r"[0-9a-f.:]{1,32}")


def extend(route: Route, origin: str) -> Route:
    """The route of a message once this origin has brought it to us."""
    return (*(other for other in route if other != origin), origin)


def write(route: Route) -> str:
    return " ".join(route)


def read(text: str) -> Route:
    """Parse a route that a holder has reported, or raise `Malformed`."""
    route = tuple(text.split())
    has_repeats = len(set(route)) < len(route)
    if len(route) > ORIGINS_MAX or has_repeats or not all(map(_ORIGIN.fullmatch, route)):
        raise Malformed("the route is too long, repeats itself, or has something other than origins")
    return route


def accounts(route: Route) -> list[str]:
    """The names of the accounts that `free_bytes` needs. The schema's triggers keep them by these names."""
    return [f"{role} {origin}" for origin in route for role in ("sender", "holder")]


def free_bytes(route: Route, used: Mapping[str, int], sender_max: int, step: int) -> int:
    """How many more bytes may come by this route, which is not empty.

    An origin may have `sender_max` as a sender. In all it may have a `step` more for each place that it is
    nearer to us. So whoever is behind a holder runs out of space before that holder does, and no holder can
    use up the space of a sender that comes to us itself.
    """
    free = []
    for distance, origin in enumerate(reversed(route)):
        in_all = used.get(f"sender {origin}", 0) + used.get(f"holder {origin}", 0)
        free.append(sender_max + step * (ORIGINS_MAX - distance) - in_all)
    if len(route) > 1:
        free.append(sender_max - used.get(f"sender {route[0]}", 0))
    return min(free)


def most_crowded(routes: Sequence[Route]) -> int:
    """The index of the first of the routes that have the most origins in common.

    Those with the commonest origin are picked, then those among them with the next commonest, and so on.
    The commonest is often an honest holder, and the next is then whoever sends the most through it.
    """
    candidates = {index: set(route) for index, route in enumerate(routes)}  # with their uncounted origins
    while True:
        counts = Counter[str]()
        for index, uncounted in candidates.items():
            # In the route's order, not the set's, so that a tie falls the same way in every process.
            counts.update(origin for origin in routes[index] if origin in uncounted)
        if max(counts.values(), default=0) < 2:
            return min(candidates)
        [(commonest, _)] = counts.most_common(1)
        candidates = {
            index: origins - {commonest} for index, origins in candidates.items() if commonest in origins
        }
