"""Run whole nodes through a storm of faults in virtual time, and check their promises."""

import argparse
import sys
import traceback
from collections import Counter
from pathlib import Path

from a2al.testing._simulator.ledger import Violation
from a2al.testing._simulator.world import SCENARIOS, STORM_S, simulate


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m a2al.testing", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="picks the nodes, the workload and the faults")
    parser.add_argument("--count", type=int, default=1, help="run this many seeds, from that one on")
    parser.add_argument(
        "--storm", type=float, default=STORM_S, metavar="SECONDS", help="how long the members' storm lasts"
    )
    parser.add_argument("--scenario", choices=SCENARIOS, help="run only this one; by default they take turns")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="write what the last seed's nodes did here"
    )
    options = parser.parse_args()
    if options.count < 1:
        parser.error(f"--count is at least 1, not {options.count}")
    if not 0 <= options.storm < float("inf"):
        parser.error(f"--storm is 0 or more seconds, not {options.storm}")
    if options.trace and (options.trace.is_dir() or not options.trace.parent.is_dir()):
        parser.error(f"--trace is a file in a folder that exists, not {options.trace}")
    totals, failed = Counter[str](), 0
    for seed in range(options.seed, options.seed + options.count):
        trace: list[str] | None = [] if options.trace else None
        try:
            totals += simulate(seed, scenario=options.scenario, storm_s=options.storm, trace=trace)
        except Violation as violation:
            failed += 1
            if violation.__cause__:
                traceback.print_exception(violation.__cause__)
            replay = f"{parser.prog} --seed {seed}"
            if options.scenario:
                replay += f" --scenario {options.scenario}"
            if options.storm != STORM_S:
                replay += f" --storm {options.storm}"
            print(f"Seed {seed}: {violation}.\n  Replay it: {replay}", flush=True)
        if trace is not None:
            options.trace.write_text("\n".join(trace) + "\n", encoding="utf-8")
    print(", ".join(f"{name}: {count}" for name, count in sorted(totals.items())))
    print(f"{options.count - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
