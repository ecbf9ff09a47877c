"""One simulation: choosing its scenario, and running it in virtual time."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

from a2al.testing._network import Network
from a2al.testing._simulator.ledger import Violation
from a2al.testing._simulator.members import Members
from a2al.testing._simulator.monitor import Monitor
from a2al.testing._simulator.sleepers import Sleepers
from a2al.testing._virtual_time import run

SCENARIOS = ("members", "sleepers")
STORM_S = 60.0


def simulate(
    seed: int, *, scenario: str | None = None, storm_s: float = STORM_S, trace: list[str] | None = None
) -> Counter[str]:
    """Return counts of what happened, or raise `Violation`.

    An odd seed runs on asyncio. The scenarios take turns, two seeds each, unless one is named.
    """

    async def main(network: Network) -> Counter[str]:
        network.trace = trace
        random, monitor = Random(f"world {seed}"), Monitor(faults)
        if (scenario or SCENARIOS[seed // 2 % 2]) == "members":
            return await Members(network, Path(folder), random, monitor).run(storm_s)
        return await Sleepers(network, Path(folder), random, monitor).run()

    with tempfile.TemporaryDirectory(prefix="a2al-simulation-") as folder, _logged_faults() as faults:
        try:
            return run(main, seed=seed, backend="asyncio" if seed % 2 else "trio")
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if isinstance(error, Violation):
                raise error from error.__cause__
            raise Violation(f"{error!r} escaped from a node") from error


@contextmanager
def _logged_faults() -> Iterator[list[BaseException]]:
    """The exceptions that nodes catch at a stream's boundary, and only log."""

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.exc_info and record.exc_info[1]:
                faults.append(record.exc_info[1])

    faults: list[BaseException] = []
    (logger := logging.getLogger("a2al")).addHandler(collector := Collector())
    try:
        yield faults
    finally:
        logger.removeHandler(collector)
