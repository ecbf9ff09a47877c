"""One agent's standing on its node: who it is, and whether it may act."""

from a2al._background import Tasks
from a2al._clock import Clock
from a2al._errors import NodeClosed
from a2al._store import agents
from a2al._system import System
from a2al.core.identity.authority import Authority
from a2al.core.identity.keys import Signer, SigningKey
from a2al.core.identity.proof import read_proof


class Resident:
    """`keys` open the notes sent to the agent: its current one, and then those that it has retired."""

    def __init__(
        self, name: str, signer: Signer, authority: Authority, tasks: Tasks, system: System, clock: Clock
    ) -> None:
        self.name = name
        self.keys: list[SigningKey] = []
        self.aid = signer.aid
        self.removed = False
        self.clock = clock
        self._authority = authority
        self._tasks = tasks
        self._system = system
        self.use(signer)

    def use(self, signer: Signer) -> None:
        self.signer, self.grant = signer, read_proof(signer.proof)
        self.keys = [signer.key, *self.keys[: agents.RETIRED_KEYS_TRIED]]

    def check_present(self) -> None:
        self._tasks.check_open()
        if self.removed:
            raise NodeClosed(f"The agent {self.name!r} has been removed from its node.")

    def check_can_sign(self) -> None:
        """Raise `InvalidIdentity` if peers would refuse the agent's key, which says more than they would."""
        self.check_present()
        self._authority.check_current(self.grant, self._system.wall())
