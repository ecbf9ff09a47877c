"""What the port's own traffic shows: whether strangers get in, and whether UDP gets out."""

from a2al.core.addresses import Scope, scope

MEMORY_S = 300.0  # that a NAT may keep a hole open, one that an earlier process made too
HOSTS_MAX = 65_536
NEVER_HEARD_S = 0.5
SILENCE_S = 1.5
PROOFS = 3  # answers that come by the relay alone, before UDP that has worked counts as blocked


class InboundEvidence:
    """Whoever sends a datagram adds its host to `contacted`.

    `reached` has the address families, by whether they are IPv6, in which a public stranger got in. The
    value is whether that was too late to be through a hole of an earlier process.
    """

    def __init__(self, now: float) -> None:
        self.contacted: set[str] = set()
        self.reached: dict[bool, bool] = {}
        self._contacted_before: set[str] = set()
        self._turn_at = self._trusted_at = now + MEMORY_S
        self._heard: set[Scope] = set()
        self._unanswered: dict[Scope, float] = {}

    def blocked_at(self, side: Scope) -> float | None:
        """From when UDP to that side is silent, unless something comes from there first."""
        if (since := self._unanswered.get(side)) is None:
            return None
        return since + (SILENCE_S if side in self._heard else NEVER_HEARD_S)

    def proofs_needed(self, host: str) -> int:
        """More where UDP has worked, since loss alone can silence it for a moment."""
        return PROOFS if scope(host) in self._heard else 1

    def is_familiar(self, host: str) -> bool:
        """Whether a datagram from this host would teach nothing. It is asked for each, so it is quick."""
        return host in self.contacted and scope(host) not in self._unanswered

    def handle_asked(self, host: str, now: float) -> bool:
        """A request went out directly. Return whether that changes `blocked_at`."""
        self._age(now)
        is_news = scope(host) not in self._unanswered
        self._unanswered.setdefault(scope(host), now)
        return is_news

    def handle_received(self, host: str, now: float) -> bool:
        """Return whether this is a stranger's first, or ends a blockage."""
        side = scope(host)
        was_blocked = (blocked_at := self.blocked_at(side)) is not None and now >= blocked_at
        self._unanswered.pop(side, None)
        self._heard.add(side)
        if side is not Scope.PUBLIC or host in self.contacted or host in self._contacted_before:
            if host in self._contacted_before:  # its own datagrams may be what keeps the hole open
                self.contacted.add(host)
            return was_blocked
        self._age(now)
        before = self.reached.get(":" in host)
        self.reached[":" in host] = bool(before) or now >= self._trusted_at
        return was_blocked or self.reached[":" in host] != before

    def handle_moved(self) -> None:
        self.reached, self._heard, self._unanswered = {}, set(), {}

    def _age(self, now: float) -> None:
        if len(self.contacted) >= HOSTS_MAX:
            self._trusted_at = now + MEMORY_S
        elif now < self._turn_at:
            return
        self._contacted_before, self.contacted, self._turn_at = self.contacted, set(), now + MEMORY_S
