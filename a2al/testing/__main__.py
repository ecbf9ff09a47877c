"""Run whole nodes through random faults in virtual time, and check the library's guarantees."""

import argparse
import math
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from random import Random

from a2al.testing._network import Network
from a2al.testing._simulator.checks import Monitor, Violation
from a2al.testing._simulator.members import MembersScenario
from a2al.testing._simulator.shifts import ShiftsScenario
from a2al.testing._simulator.sleepers import SleepersScenario
from a2al.testing._virtual_time import run

COMMAND = "python -m a2al.testing"
SCENARIOS = ("members", "sleepers", "shifts")
STORM_S = 60.0


def main() -> int:
    """Simulate each seed that the command line asks for, and return the exit status."""
    options = _parse_arguments()
    totals: Counter[str] = Counter()
    failed = 0
    for seed in range(options.seed, options.seed + options.count):
        trace: list[str] | None = [] if options.trace else None
        try:
            totals += simulate(seed, scenario=options.scenario, storm_s=options.storm, trace=trace)
        except Violation as violation:
            failed += 1
            if violation.__cause__:
                traceback.print_exception(violation.__cause__)
            print(f"Seed {seed}: {violation}.\n  Replay it: {_replay_command(seed, options)}", flush=True)
        if trace is not None:
            options.trace.write_text("\n".join(trace) + "\n", encoding="utf-8")
    print(", ".join(f"{name}: {count}" for name, count in sorted(totals.items())))
    print(f"{options.count - failed} passed, {failed} failed")
    return 1 if failed else 0


def simulate(
    seed: int, *, scenario: str | None = None, storm_s: float = STORM_S, trace: list[str] | None = None
) -> Counter[str]:
    """Run one simulation, and return counts of what happened in it, or raise `Violation`.

    An odd seed runs on asyncio, and an even one on trio. Unless a scenario is named they take turns, for two
    seeds each, so that each runs on both.
    """
    if scenario is None:
        scenario = SCENARIOS[seed // 2 % len(SCENARIOS)]
    monitor = Monitor()

    async def run_scenario(network: Network) -> Counter[str]:
        network.trace = trace
        random = Random(f"world {seed}")
        if scenario == "members":
            return await MembersScenario(network, Path(folder), random, monitor).run(storm_s)
        if scenario == "shifts":
            return await ShiftsScenario(network, Path(folder), random, monitor).run()
        return await SleepersScenario(network, Path(folder), random, monitor).run()

    with tempfile.TemporaryDirectory(prefix="a2al-simulation-") as folder, monitor.watching_logs():
        try:
            return run(run_scenario, seed=seed, backend="asyncio" if seed % 2 else "trio")
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if isinstance(error, Violation):
                raise error from error.__cause__
            raise Violation(f"{error!r} escaped from a node") from error


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="picks the nodes, the workload and the faults")
    parser.add_argument("--count", type=int, default=1, help="run this many seeds, from that one on")
    parser.add_argument(
        "--storm", type=float, default=STORM_S, metavar="SECONDS", help="how long the faults of members last"
    )
    parser.add_argument("--scenario", choices=SCENARIOS, help="run only this one; by default they take turns")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="write what the last seed's nodes did here"
    )
    options = parser.parse_args()
    if options.count < 1:
        parser.error(f"--count is at least 1, not {options.count}")
    if not 0 <= options.storm < math.inf:
        parser.error(f"--storm is 0 or more seconds, not {options.storm}")
    if options.trace and (options.trace.is_dir() or not options.trace.parent.is_dir()):
        parser.error(f"--trace is a file in a folder that exists, not {options.trace}")
    return options


def _replay_command(seed: int, options: argparse.Namespace) -> str:
    command = f"{COMMAND} --seed {seed}"
    if options.scenario:
        command += f" --scenario {options.scenario}"
    if options.storm != STORM_S:
        command += f" --storm {options.storm}"
    return command


if __name__ == "__main__":
    sys.exit(main())
