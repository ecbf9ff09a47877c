"""Replaying a coalition's log, with every signature checked."""

import json
import time
from statistics import median

from a2al.coalition import replay
from tests.support.coalition_chain import Table

SIZES = 1000, 10_000


def long_log():
    """Rounds of offers, a plan, a commitment and a result. One task in two is then reopened, and not done."""
    table, task = Table(members=6), None
    while len(table.chain.records) < max(SIZES):
        by, is_second_try, task = (
            table.random.choice(list(table.log_state.participants)),
            bool(task),
            task or table.need(),
        )
        for member in table.log_state.participants:
            table.offer(member, task)
        result = table.result(by, table.committed(by, task))
        if is_second_try:
            table.done(by, task, result)
            task = None
        else:
            table.send(by, "ripple", {"change": "rain", "invalidates": [task]})
    return json.loads(json.dumps(table.chain.records)), table.people["host"].aid


def report(count):
    def seconds(size):
        start = time.process_time()
        replay(log[:size], host=host)
        return time.process_time() - start

    log, host = long_log()
    few, many = map(median, zip(*([*map(seconds, SIZES)] for _ in range(min(count, 5))), strict=True))
    print("| | {:,} events | {:,} | ratio |\n|---|--:|--:|--:|".format(*SIZES))
    print(f"| Replay, s | {few:.2f} | {many:.2f} | {many / few:.1f} |")
