"""What each process knows of a shared node without asking: that which a property or a plain method gives."""

import math
from typing import Any, NamedTuple, Self

import anyio
from attrs import evolve, field, frozen

from a2al._base.environment import Environment
from a2al._net.seeds import Seeds
from a2al._runtime.clock import Clock, ClockReading
from a2al._runtime.running import RunningNode
from a2al._runtime.startup import NodeSettings
from a2al.core.addresses import parse_address
from a2al.core.dht.clock_check import STEP_MIN_S
from a2al.core.identity.aid import AID
from a2al.core.identity.keys import Signer
from a2al.core.messages.mailbox_terms import MailboxTerms

_ANY_ADDRESS = parse_address(":0")


@frozen
class ClockState:
    """What the owner's `Clock` said at one moment. It is equal to a later one while the verdict stands."""

    is_confirmed: bool
    is_wrong: bool
    offset_s: float | None
    is_checked: bool
    passed_from: float
    reading: ClockReading = field(eq=False)

    @classmethod
    def of(cls, clock: Clock) -> Self:
        reading = clock.read()
        return cls(
            clock.is_confirmed, clock.is_wrong, clock.offset_s, reading.is_checked, clock.passed_from, reading
        )


class NodeState(NamedTuple):
    """The node's address, each agent's name and key, and the verdict on the clock."""

    address: str
    agents: dict[AID, tuple[str, Signer]]
    clock: ClockState

    @classmethod
    def of(cls, running: RunningNode) -> Self:
        registry = running.registry
        contexts = [agent._services.agent_context for agent in registry.agents.values()]
        agents = {context.aid: (context.name, context.signer) for context in contexts}
        return cls(running.address, agents, ClockState.of(registry.node_services.clock))


class ClockCopy(Clock):
    """A process's copy of the owner's clock, which sellers and coalitions read. `update` it before use."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    def update(self, state: ClockState) -> None:
        self._state = state
        self._updated_at = anyio.current_time()

    @property
    def is_confirmed(self) -> bool:
        return self._state.is_confirmed and not self._has_stepped

    @property
    def is_wrong(self) -> bool:
        return self._state.is_wrong and not self._has_stepped

    @property
    def offset_s(self) -> float | None:
        return None if self._has_stepped else self._state.offset_s

    @property
    def passed_from(self) -> float:
        return math.inf if self._has_stepped else self._state.passed_from

    def read(self) -> ClockReading:
        wall = self._environment.wall()
        if self._has_stepped:
            return ClockReading(wall, is_checked=False, steady_s=0)
        return ClockReading(wall, self._state.is_checked, self._state.reading.steady_s + self._age_s)

    @property
    def _age_s(self) -> float:
        return anyio.current_time() - self._updated_at

    @property
    def _has_stepped(self) -> bool:
        """Whether the clock has been set since the owner last spoke of it."""
        return abs(self._environment.wall() - self._state.reading.wall - self._age_s) >= STEP_MIN_S


def given_options(settings: NodeSettings) -> dict[str, Any]:
    """The settings of the network that are not at their defaults, and that can go to another process."""
    options = {
        "seeds": settings.seeds.given,
        "listen": None if settings.listen == _ANY_ADDRESS else settings.listen,
        "announce": settings.announce,
        "turn": settings.turn,
        "hubs": settings.hubs,
        "mailboxes": settings.mailboxes,
        "mailbox_terms": None if settings.mailbox_terms == MailboxTerms() else settings.mailbox_terms,
        "port_mapping": settings.port_mapping,
        "network_key": settings.network_key,
    }
    given: dict[str, Any] = {name: value for name, value in options.items() if value}
    if settings.serve_hub is False:
        given["serve_hub"] = False
    return given


def with_options(settings: NodeSettings, inherited: dict[str, Any]) -> NodeSettings:
    """Fill in what a process has left at its default from the options of the owner before it.

    A script that only joins in would otherwise take the node off its network and its port, if it took over.
    """
    options = inherited | given_options(settings)
    seeds = Seeds(options.pop("seeds", ()))
    return evolve(settings, seeds=seeds, **options)
