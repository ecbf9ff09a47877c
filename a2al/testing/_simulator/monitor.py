"""Checking a simulation's invariants as it runs, and waiting for what must come true in the end."""

from collections.abc import Awaitable, Callable, Sequence

import anyio

from a2al.testing._simulator import gauges
from a2al.testing._simulator.host import Host
from a2al.testing._simulator.ledger import Violation, require

RECOVERY_S = 900.0  # three of the longest pauses between an outbox's tries


class Monitor:
    """`faults` collects the exceptions that nodes log."""

    def __init__(self, faults: list[BaseException]) -> None:
        self._faults = faults

    async def keep_checking(self, hosts: Sequence[Host], every_s: float) -> None:
        while True:
            self.check_logs()
            for host in hosts:
                if host.agent:
                    gauges.check_limits(host.node)
            await anyio.sleep(every_s)

    def check_logs(self) -> None:
        for fault in self._faults:
            raise fault if isinstance(fault, Violation) else Violation(f"a node logged {fault!r}") from fault

    async def demand(self, find_fault: Callable[[], Awaitable[str | None]]) -> None:
        """Wait until nothing is found wanting."""
        deadline = anyio.current_time() + RECOVERY_S
        while fault := await find_fault():
            require(anyio.current_time() < deadline, f"{RECOVERY_S:.0f} s into the calm, {fault}")
            await anyio.sleep(1.7)  # out of step with the nodes' own timers
