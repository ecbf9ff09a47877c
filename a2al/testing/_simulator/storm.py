"""The faults: which of them a seed uses, bringing them on, and ending them."""

from collections import Counter
from collections.abc import Sequence
from random import Random

import anyio

from a2al.testing._network import Network
from a2al.testing._routers import Nat
from a2al.testing._simulator.host import Host, wrong_offset_s

FAULTS = (
    "loss", "delay", "reordering", "duplicates", "partitions", "crashes", "restarts", "moves", "skew",
    "failed writes", "slow writes", "wrong clocks", "narrow links", "full inboxes",
)  # fmt: skip
SKEW_MAX_S = 100  # either way, so that two clocks stay within the five minutes that proofs allow


class Storm:
    """Each seed leaves some faults out, since one fault can hide what another would show.

    The first `fixed` hosts are the seeds, which keep their addresses.
    """

    def __init__(
        self, network: Network, hosts: Sequence[Host], fixed: int, nats: Sequence[Nat], random: Random
    ) -> None:
        self.faults = random.sample(FAULTS, random.randint(2, len(FAULTS)))
        self.counts: Counter[str] = Counter()
        self._network = network
        self._hosts = hosts
        self._movable = hosts[fixed:]
        self._nats = nats
        self._random = random

    async def blow(self) -> None:
        pause_s = self._random.choice([1, 3, 8])
        while True:
            await anyio.sleep(self._random.random() * pause_s)
            fault = self._random.choice(self.faults)
            self.counts[fault] += self._spoil_network(fault) or self._spoil_host(fault)

    def calm(self) -> None:
        """Clocks that were far wrong are set. The others stay wrong, and machines stay where they are."""
        network = self._network
        network.loss, network.delay_s, network.jitter_s, network.duplicates = 0, 0.005, 0, 0
        network.heal()
        for host in self._hosts:
            host.disk.failure_rate, host.disk.slowest_s = 0, 0.002
            network.shape(host.node)
            if host.has_had_wrong_clock:
                host.set_clock(0)

    def _spoil_network(self, fault: str) -> bool:
        network, choose = self._network, self._random.choice
        match fault:
            case "loss":
                network.loss = choose([0, 0.02, 0.1, 0.3])
            case "delay":
                network.delay_s = choose([0.001, 0.02, 0.2])
            case "reordering":
                network.jitter_s = choose([0, 0.02, 0.3])
            case "duplicates":
                network.duplicates = choose([0, 0.05, 0.5])
            case "partitions":
                network.heal()
                nodes = [host.node for host in self._random.sample(self._hosts, 2)]
                choose([lambda: network.partition(*nodes), lambda: network.cut(*nodes), network.heal])()
            case _:
                return False
        return True

    def _spoil_host(self, fault: str) -> bool:
        choose = self._random.choice
        host = choose(self._movable if fault == "moves" else self._hosts)
        match fault:
            case "crashes" if host.agent:
                host.crash(choose([0, 2, 40]))
            case "restarts" if host.agent:
                host.stop(choose([0, 2, 40]))
            case "moves" if host.nat != "none" and self._random.random() < 0.5:
                self._network.renumber(host.node)
            case "moves":
                host.nat = choose(self._nats)
                self._network.move(host.node, nat=host.nat)
            case "skew":
                host.set_clock(self._random.uniform(-SKEW_MAX_S, SKEW_MAX_S))
            case "wrong clocks":
                host.set_clock(wrong_offset_s(self._random))
            case "narrow links":
                up_kbit_s, down_kbit_s = choose([None, 64, 256]), choose([None, 64, 256])
                self._network.shape(host.node, up_kbit_s=up_kbit_s, down_kbit_s=down_kbit_s)
            case "full inboxes":
                host.busy_until = anyio.current_time() + choose([10, 40])
            case "failed writes":
                host.disk.failure_rate = choose([0, 0.1, 1])
            case "slow writes":
                host.disk.slowest_s = choose([0.002, 0.1, 1])
            case _:
                return False
        return True
