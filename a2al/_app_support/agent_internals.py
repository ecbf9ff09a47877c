"""Everything that the applications use of an agent and that the public API does not offer.

`a2al.tasks` and `a2al.coalition` import nothing else from the node's runtime, so a change there has only
this module to keep working. It also passes on two types: `App`, an ASGI app, and `Clock`, the node's wall
clock together with its peers' verdict on it.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from attrs import evolve

from a2al import Agent, Identity
from a2al._base.environment import current_environment
from a2al._runtime.clock import Clock
from a2al._runtime.keys import identity as key_files
from a2al._runtime.service.asgi_lifespan import App
from a2al.core.identity import signatures
from a2al.core.identity.delegation import is_ahead

__all__ = ["AgentInternals", "App", "Clock", "load_key_file", "save_key_file", "sign_at"]

T = TypeVar("T")


class AgentInternals:
    """An application's access to the time and the key of the agent that it runs as.

    `environment` has the randomness and the threads of the calling task, and the wall clock of the agent's
    node. In a simulation, each node has a wall clock of its own.
    """

    def __init__(self, agent: Agent) -> None:
        self._context = agent._services.agent_context
        self.clock: Clock = self._context.clock
        self.environment = evolve(current_environment.get(), wall=self._context.environment.wall)

    @property
    def key_expires_at(self) -> float | None:
        """When the delegation of the agent's present key ends, in Unix time, or None if it never does."""
        return self._context.delegation.expires_at or None

    def is_key_premature(self, wall: float) -> bool:
        """Whether the agent's present key is dated too far after this time for a signature to verify."""
        return is_ahead(self._context.delegation.issued_at, wall)

    def sign(self, content: bytes, purpose: str) -> str:
        """Sign as the agent, in the form that `a2al.verify_signature` checks."""
        return self._context.sign(content, purpose)


def sign_at(identity: Identity, content: bytes, purpose: str, wall: float) -> str:
    """Sign as `Identity.sign` does, but date the signature with the given time."""
    return signatures.sign(identity.signer, content, purpose, wall)


def load_key_file(path: str, password: str | None, parse: Callable[[dict[str, Any]], T]) -> T:
    """Read a key file in the node's format, decrypt it if need be, and return what `parse` makes of it."""
    return key_files.load_document(path, password, parse)


def save_key_file(path: str | os.PathLike[str], password: str | None, document: dict[str, Any]) -> None:
    """Write a key file in the node's format, which is encrypted if there is a password."""
    key_files.save_document(path, password, document)
