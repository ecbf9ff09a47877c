"""Taking rounds in turns, and printing their medians."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from statistics import median

BACKENDS = ("asyncio", "trio")


@contextmanager
def serving(module, *arguments, host=None):
    """Start a module's serving end, and give its process and the words that it prints when it is ready."""
    with host.inside() if host else nullcontext():
        command = [sys.executable, "-m", module, *map(str, arguments)]
        server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    with server:
        try:
            yield server, server.stdout.readline().split()
        finally:
            server.send_signal(signal.SIGINT)


def figures_of(module, *arguments):
    return json.loads(subprocess.check_output([sys.executable, "-m", module, *map(str, arguments)]))


def our_round(module, backend):
    with serving(module, backend, "serve") as (_, words):
        return figures_of(module, backend, "call", *words)


def medians(rounds):
    return {name: median(figures[name] for figures in rounds) for name in rounds[0]}


def compare(count, their_round, one_of_ours, rows, *, name="a2ald"):
    """`rows` has each figure's title and its digits. `one_of_ours` takes the backend."""
    rounds = [(their_round(), *map(one_of_ours, BACKENDS)) for _ in range(count)]
    base, *ours = (medians(column) for column in zip(*rounds, strict=True))
    print(f"| | {name} | asyncio | ratio | trio | ratio |\n|---|--:|--:|--:|--:|--:|")
    for key, (title, digits) in rows.items():
        cells = [f"{mine[key]:,.{digits}f} | {ratio(mine[key], base[key])}" for mine in ours]
        print(f"| {title} | {base[key]:,.{digits}f} | {' | '.join(cells)} |", flush=True)


def ratio(ours, theirs):
    return f"{ours / theirs:.{2 if ours > theirs / 10 else 4}f}"
