"""The faults that a simulation injects: those of networks and computers, an impostor, and small quotas."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from random import Random
from unittest.mock import patch

import anyio
from attrs import evolve

from a2al import A2ALError
from a2al.core.identity.keys import Signer
from a2al.core.messages import intake, mailbox
from a2al.core.rooms import letters
from a2al.testing._network import Network
from a2al.testing._simulator.checks import Violation
from a2al.testing._simulator.participant import FAST_WRITE_S, SimulatedNode, wrong_offset_s
from a2al.testing._topology import Nat

FAULTS = (
    "loss", "delay", "reordering", "duplicates", "partitions", "crashes", "restarts", "moves", "skew",
    "failed writes", "slow writes", "wrong clocks", "narrow links", "full inboxes",
)  # fmt: skip
SKEW_MAX_S = 100  # either way, so that two clocks stay within the five minutes that proofs allow
ENTRIES_LETTER_BYTES_MAX = 15_000  # since one that is larger than the quota could never be taken
MESSAGE_CHARGE_MAX = 16_000  # of the messages that a simulation sends
QUOTA_BYTES = 20_000  # enough for one of the largest


class FaultInjector:
    """The source of the `members` scenario's faults, which it injects at random times.

    A run uses only some kinds, `faults`, since one fault can hide what another would show. Only the `movable`
    participants change their addresses, and they move behind one of `nats`.
    """

    def __init__(
        self,
        network: Network,
        participants: Sequence[SimulatedNode],
        random: Random,
        *,
        movable: Sequence[SimulatedNode],
        nats: Sequence[Nat],
    ) -> None:
        self.faults = random.sample(FAULTS, random.randint(2, len(FAULTS)))
        self.counts: Counter[str] = Counter()
        self._network = network
        self._participants = participants
        self._movable = movable
        self._nats = nats
        self._random = random

    async def keep_injecting(self) -> None:
        interval_max_s = self._random.choice([1, 3, 8])
        while True:
            await anyio.sleep(self._random.random() * interval_max_s)
            fault = self._random.choice(self.faults)
            if self._inject_into_network(fault) or self._inject_into_participant(fault):
                self.counts[fault] += 1

    def heal(self) -> None:
        """End the faults. Clocks that are only a little wrong stay so, and computers stay where they are."""
        network = self._network
        network.loss = 0
        network.delay_s = 0.005
        network.jitter_s = 0
        network.duplicates = 0
        network.heal()
        for participant in self._participants:
            participant.disk.failure_rate = 0
            participant.disk.slowest_s = FAST_WRITE_S
            network.shape(participant.node)
            if participant.has_had_wrong_clock:
                participant.set_clock(0)

    def _inject_into_network(self, fault: str) -> bool:
        """Inject a fault if it is one of the network's, and return whether it was."""
        choose = self._random.choice
        match fault:
            case "loss":
                self._network.loss = choose([0, 0.02, 0.1, 0.3])
            case "delay":
                self._network.delay_s = choose([0.001, 0.02, 0.2])
            case "reordering":
                self._network.jitter_s = choose([0, 0.02, 0.3])
            case "duplicates":
                self._network.duplicates = choose([0, 0.05, 0.5])
            case "partitions":
                self._change_partition()
            case _:
                return False
        return True

    def _change_partition(self) -> None:
        self._network.heal()
        one, other = self._random.sample(self._participants, 2)
        change = self._random.choice(["partition", "cut", "stay healed"])
        if change == "partition":
            self._network.partition(one.node, other.node)
        elif change == "cut":
            self._network.cut(one.node, other.node)

    def _inject_into_participant(self, fault: str) -> bool:
        """Inject a fault into a random participant. Return False if it is to stop and is already down."""
        choose = self._random.choice
        target = choose(self._movable if fault == "moves" else self._participants)
        match fault:
            case "crashes" if target.agent:
                target.crash(downtime_s=choose([0, 2, 40]))
            case "restarts" if target.agent:
                target.stop(downtime_s=choose([0, 2, 40]))
            case "moves" if target.nat != "none" and self._random.random() < 0.5:
                self._network.renumber(target.node)
            case "moves":
                target.nat = choose(self._nats)
                self._network.move(target.node, nat=target.nat)
            case "skew":
                target.set_clock(self._random.uniform(-SKEW_MAX_S, SKEW_MAX_S))
            case "wrong clocks":
                target.set_clock(wrong_offset_s(self._random))
            case "narrow links":
                rates = [None, 64, 256]
                self._network.shape(target.node, up_kbit_s=choose(rates), down_kbit_s=choose(rates))
            case "full inboxes":
                target.busy_until = anyio.current_time() + choose([10, 40])
            case "failed writes":
                target.disk.failure_rate = choose([0, 0.1, 1])
            case "slow writes":
                target.disk.slowest_s = choose([FAST_WRITE_S, 0.1, 1])
            case _:
                return False
        return True


async def keep_impersonating(
    network: Network, participants: Sequence[SimulatedNode], counts: Counter[str], random: Random
) -> None:
    """Run a node that dials as other agents, with their true proofs and its own key. It must be refused."""
    key = Signer.from_seed(random.randbytes(32)).key
    async with network.node(nat="full-cone") as node:
        services = node._services
        while True:
            await anyio.sleep(20 * random.random())
            victim, target = random.sample(participants, 2)
            agent = await victim.wait_for_agent()
            services.quic.machine.host(evolve(agent.identity.signer, key=key))
            try:
                await services.delivery_network.dialler.dial(victim.aid, target.aid)
            except A2ALError as error:
                if "names another key" in str(error):  # or else some other fault stopped the dial
                    counts["impostors"] += 1
            else:
                raise Violation("an agent took a connection from a key that its proof does not name")
            services.quic.machine.unhost(victim.aid)


@contextmanager
def small_inboxes(counts: Counter[str]) -> Iterator[None]:
    """Lower each sender's quota in an inbox, so that a few messages fill it, and count the refusals."""
    has_space = intake._has_space

    def has_space_counted(facts: intake.IntakeFacts, size: int) -> bool:
        fits = has_space(facts, size)
        if not fits:
            counts["refusals by a full inbox"] += 1
        return fits

    with (
        patch.object(intake, "SENDER_BYTES_MAX", QUOTA_BYTES),
        patch.object(intake, "MESSAGE_CHARGE_MAX", MESSAGE_CHARGE_MAX),
        patch.object(letters, "NOTE_BYTES_MAX", ENTRIES_LETTER_BYTES_MAX),
        patch.object(intake, "_has_space", has_space_counted),
    ):
        yield


@contextmanager
def small_mailboxes() -> Iterator[None]:
    """Lower each sender's quota at a holder, so that a few parcels fill it."""
    with patch.object(mailbox, "SENDER_BYTES_MAX", QUOTA_BYTES):
        yield
