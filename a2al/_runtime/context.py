"""One agent's standing on its node: who it is, and whether it may act."""

import math

from a2al._base.concurrency import BackgroundTasks
from a2al._base.environment import Environment
from a2al._base.errors import NodeClosed
from a2al._runtime.clock import Clock
from a2al._runtime.keys import keys_sql
from a2al.core.errors import InvalidIdentity
from a2al.core.identity import signatures
from a2al.core.identity.delegation import EXPIRY_GRACE_S, Delegation, DelegationVerifier, is_ahead, read_proof
from a2al.core.identity.keys import Signer, SigningKey


class AgentContext:
    """`keys` open the notes sent to the agent: its current one, and then those that it has retired."""

    def __init__(
        self,
        name: str,
        signer: Signer,
        authority: DelegationVerifier,
        tasks: BackgroundTasks,
        environment: Environment,
        clock: Clock,
    ) -> None:
        self.name = name
        self.keys: list[SigningKey] = []
        self.aid = signer.aid
        self.removed = False
        self.clock = clock
        self.environment = environment
        self._authority = authority
        self._tasks = tasks
        self.use(signer)

    def use(self, signer: Signer) -> None:
        self.signer, self.grant = signer, read_proof(signer.proof)
        others = [key for key in self.keys if key.public != signer.key.public]
        self.keys = [signer.key, *others[: keys_sql.RETIRED_KEYS_TRIED]]

    @property
    def has_expired(self) -> bool:
        """Whether the agent's key has expired, on better evidence than our wall clock."""
        return self.clock.has_passed((self.grant.expires_at or math.inf) + EXPIRY_GRACE_S)

    def check_present(self) -> None:
        self._tasks.check_open()
        if self.removed:
            raise NodeClosed(f"The agent {self.name!r} has been removed from its node.")

    def check_can_sign(self) -> None:
        """Raise `InvalidIdentity` if peers would refuse the agent's key, which says more than they would."""
        self.check_present()
        check_dates(self.grant, self.clock, wall := self.environment.wall())
        self._authority.check_current(self.grant, wall)

    def check_can_queue(self) -> None:
        """As `check_can_sign`, for what is signed only as it leaves. A wrong date can be waited out."""
        self.check_present()
        wall = self.environment.wall()
        is_dated_ahead = is_ahead(self._authority.superseded_at(self.grant) or self.grant.issued_at, wall)
        if not is_dated_ahead and (self.has_expired or not self.grant.has_expired(wall)):
            self.check_can_sign()

    def sign(self, content: bytes, purpose: str) -> str:
        """As `Identity.sign`, by the node's clock."""
        return signatures.sign(self.signer, content, purpose, self.environment.wall())


def check_dates(grant: Delegation, clock: Clock, wall: float) -> None:
    """Raise `InvalidIdentity`, with the remedy, unless one of our own proofs is valid by our wall clock."""
    if clock.is_wrong and (is_ahead(grant.issued_at, wall) or grant.has_expired(wall)):
        raise InvalidIdentity(
            f"The proof for {grant.aid} is not valid by this machine's clock, which its peers say is "
            f"wrong by {abs(clock.offset_s or 0):.0f} s. Set the clock."
        )
    if is_ahead(grant.issued_at, wall):
        raise InvalidIdentity(
            f"The proof for {grant.aid} is dated {grant.issued_at - wall:.0f} s ahead. If this machine's "
            "clock is slow, set it. If it is right, pass `rotate` the master key, or an identity that is "
            "issued now and without `replacing`."
        )
    grant.check_time(wall)
