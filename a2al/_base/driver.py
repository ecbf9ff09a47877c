"""The loop that drives a machine of the core."""

from collections.abc import Callable
from typing import Generic

from a2al._base.concurrency import WakeTimer
from a2al._base.environment import Environment
from a2al.core.machine import Machine, OutputT


class MachineLoop(Generic[OutputT]):
    """Drains one machine, hands each output to `carry_out`, and waits for the machine's deadline.

    Whoever gives the machine an input calls `wake` afterwards. `carry_out` must not wait: it starts a task
    for anything slow, and that task reports back to the machine.
    """

    def __init__(
        self, machine: Machine[OutputT], carry_out: Callable[[OutputT], object], environment: Environment
    ) -> None:
        self._machine = machine
        self._carry_out = carry_out
        self._environment = environment
        self._timer = WakeTimer()

    def wake(self) -> None:
        """Have the machine drained at the next turn of the event loop."""
        self._timer.wake()

    async def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Drive the machine until the condition holds after a drain, or until cancelled."""
        while True:
            now = self._environment.now()
            deadline = self._machine.deadline
            if deadline is not None and deadline <= now.mono:
                self._machine.handle_timeout(now)
            for output in self._machine.drain(now):
                self._carry_out(output)
            if until():
                return
            self._timer.wake_by(self._machine.deadline)
            await self._timer.wait()
