"""Who an agent is, and whether it may act now. Each of the agent's features is given this."""

import math
from collections.abc import Callable, Iterable

from a2al._base.concurrency import BackgroundTasks
from a2al._base.environment import Environment
from a2al._base.errors import NodeClosed
from a2al._runtime.clock import Clock
from a2al.core.arguments import quoted
from a2al.core.errors import InvalidIdentity
from a2al.core.identity import signatures
from a2al.core.identity.delegation import EXPIRY_GRACE_S, Delegation, DelegationVerifier, is_ahead, read_proof
from a2al.core.identity.keys import Signer, SigningKey

NAME_MAX = 200  # characters in an agent's name
RETIRED_KEYS_TRIED = 64  # on a note that the current key does not open
REPLACED_KEY_TRUSTED_S = 600.0  # for the inbox copies that it has signed


class AgentContext:
    """One agent's name, AID and keys, with the checks that its features make before they act.

    Attributes:
        name: What the node calls the agent.
        aid: Its AID.
        signer: Its current operational key, with the proof.
        delegation: What that proof says.
        keys: The keys that may open a note sent to it: the current one, and then those that it has retired.
        removed: Whether it has been removed from the node.
        is_portable: Whether its key was given to a node with no data folder, and so outlives its data.
        on_switch: Each is called when it has a new key or a new proof.
    """

    def __init__(
        self,
        *,
        name: str,
        signer: Signer,
        retired_keys: Iterable[SigningKey],
        verifier: DelegationVerifier,
        tasks: BackgroundTasks,
        environment: Environment,
        clock: Clock,
        is_portable: bool = False,
    ) -> None:
        self.name = name
        self.aid = signer.aid
        self.signer = signer
        self.delegation = read_proof(signer.proof)
        self.keys = [signer.key, *retired_keys]
        self.removed = False
        self.is_portable = is_portable
        self.on_switch: list[Callable[[], None]] = []
        self.clock = clock
        self.environment = environment
        self._verifier = verifier
        self._tasks = tasks
        self._key_changed_at = -math.inf

    def switch_to(self, signer: Signer) -> None:
        """Act under a new key, or under a new proof of the same key."""
        if signer.key.public != self.signer.key.public:
            self._key_changed_at = self.environment.now().mono
        self.delegation = read_proof(signer.proof)
        self.signer = signer
        retired = [key for key in self.keys if key.public != signer.key.public]
        self.keys = [signer.key, *retired[:RETIRED_KEYS_TRIED]]
        for listener in self.on_switch:
            listener()

    @property
    def trusted_keys(self) -> list[SigningKey]:
        """The keys whose inbox copies are believed: the current one and, for a while, the one before."""
        has_just_changed = self.environment.now().mono < self._key_changed_at + REPLACED_KEY_TRUSTED_S
        return self.keys[:2] if has_just_changed else self.keys[:1]

    @property
    def has_expired(self) -> bool:
        """Whether the agent's key has expired, on better evidence than our wall clock alone."""
        expires_at = self.delegation.expires_at or math.inf
        return self.clock.has_passed(expires_at + EXPIRY_GRACE_S)

    def check_present(self) -> None:
        """Raise `NodeClosed` if the node has closed or the agent has been removed."""
        self._tasks.check_open()
        if self.removed:
            raise NodeClosed(f"The agent {self.name!r} has been removed from its node.")

    def check_can_sign(self) -> None:
        """Raise `InvalidIdentity` if peers would refuse the agent's key. Their refusal would not say why."""
        self.check_present()
        wall = self.environment.wall()
        check_dates(self.delegation, self.clock, wall)
        self._verifier.check_current(self.delegation, wall)

    def check_can_queue(self) -> None:
        """Check as `check_can_sign` does, for something that is signed only when it is sent.

        A fault that may be the clock's is let through, since the clock may be set before then.
        """
        self.check_present()
        wall = self.environment.wall()
        latest_date = self._verifier.superseded_at(self.delegation) or self.delegation.issued_at
        if is_ahead(latest_date, wall):
            return
        if not self.has_expired and self.delegation.has_expired(wall):
            return  # only our own clock says so
        self.check_can_sign()

    def sign(self, content: bytes, purpose: str) -> str:
        """Sign as `Identity.sign` does, but dated by the node's clock."""
        return signatures.sign(self.signer, content, purpose, self.environment.wall())


def check_agent_name(name: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= NAME_MAX or not name.isprintable():
        raise ValueError(f"An agent's name is 1 to {NAME_MAX} printable characters, not {quoted(name)}.")


def check_dates(delegation: Delegation, clock: Clock, wall: float) -> None:
    """Raise `InvalidIdentity`, with the remedy, unless a proof of our own is valid by our wall clock."""
    is_dated_ahead = is_ahead(delegation.issued_at, wall)
    if clock.is_wrong and (is_dated_ahead or delegation.has_expired(wall)):
        raise InvalidIdentity(
            f"The proof for {delegation.aid} is not valid by this machine's clock, which its peers say is "
            f"wrong by {abs(clock.offset_s or 0):.0f} s. Set the clock."
        )
    if is_dated_ahead:
        raise InvalidIdentity(
            f"The proof for {delegation.aid} is dated {delegation.issued_at - wall:.0f} s ahead. If this "
            "machine's clock is slow, set it. If it is right, pass `rotate` the master key, or an identity "
            "that is issued now and without `replacing`."
        )
    delegation.check_time(wall)
