"""Measure a2ald and us in alternating rounds, and print the medians as Markdown. Linux only."""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
from statistics import median

import anyio

from benchmarks import core, files, restart, theirs
from benchmarks.chat import stored
from benchmarks.chat import theirs as their_chat
from tests.lab import reference, sealed

ROWS = {
    "fetch_ms": ("Warm fetch, p50, ms", 2),
    "fetches_per_s": ("Fetches a second, 32 callers", 0),
    "mb_per_s": ("One stream, MB/s", 0),
    "idle_mb": ("Idle memory, MB", 0),
}
OBJECT_ROWS = {
    "mb_per_s": ("One object, MB/s", 0),
    "with_put_mb_per_s": ("The same, with the holder's hashing too", 0),
}
CHAT_ROWS = {
    "p50_ms": ("Chat, send to received, p50, ms", 2),
    "p99_ms": ("Chat, send to received, p99, ms", 2),
    "per_s": ("Messages a second, 32 senders", 0),
}


def our_round(module, backend):
    command = [sys.executable, "-m", module, backend]
    with subprocess.Popen(
        [*command, "serve"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            return json.loads(subprocess.check_output([*command, "call", *server.stdout.readline().split()]))
        finally:
            server.send_signal(signal.SIGINT)


def medians(rounds):
    return {name: median(figures[name] for figures in rounds) for name in rounds[0]}


def compare(count, their_round=theirs.one_round, module="benchmarks.ours", rows=ROWS):
    rounds = [(their_round(), our_round(module, "asyncio"), our_round(module, "trio")) for _ in range(count)]
    base, *ours = (medians(column) for column in zip(*rounds, strict=True))
    print("| | a2ald | asyncio | ratio | trio | ratio |\n|---|--:|--:|--:|--:|--:|")
    for name, (title, digits) in rows.items():
        cells = [f"{mine[name]:,.{digits}f} | {mine[name] / base[name]:.2f}" for mine in ours]
        print(f"| {title} | {base[name]:,.{digits}f} | {' | '.join(cells)} |")


def chat(count):
    compare(count, their_chat.one_round, "benchmarks.chat.ours", CHAT_ROWS)
    print(f"\nOne commit on this disk takes {anyio.run(stored.commit_ms):.2f} ms.")


def full_store(count):
    few, many = (
        medians([anyio.run(stored.costs, size) for _ in range(min(count, 3))]) for size in stored.SIZES
    )
    print("| p50, ms | {:,} stored | {:,} stored | ratio |\n|---|--:|--:|--:|".format(*stored.SIZES))
    for title in few:
        print(f"| {title} | {few[title]:.2f} | {many[title]:.2f} | {many[title] / few[title]:.2f} |")


def rooms(count):
    backends = ("asyncio", "trio")
    columns = [
        medians([our_round("benchmarks.rooms", name) for _ in range(min(count, 3))]) for name in backends
    ]
    print("| | asyncio | trio |\n|---|--:|--:|")
    for title in columns[0]:
        print(f"| {title} | {columns[0][title]:.2f} | {columns[1][title]:.2f} |")


def objects(count):
    compare(count, files.their_round, "benchmarks.files", OBJECT_ROWS)


def core_alone(count):
    print("| The core alone | For each second of CPU |\n|---|--:|")
    for title, figure in medians([core.one_round() for _ in range(count)]).items():
        print(f"| {title} | {figure:,.0f} |")


def restarts(count):
    print("| Seconds to reach our restarted node | a2ald calling | We calling |\n|---|--:|--:|")
    for title, same_port in {"On the same port": True, "On another port": False}.items():
        callers = (restart.theirs, restart.ours)
        times = [
            median(restart.one_round(caller, same_port) for _ in range(min(count, 3))) for caller in callers
        ]
        print(f"| {title} | {times[0]:.1f} | {times[1]:.1f} |")


def main():
    sections = {
        "compare": compare,
        "chat": chat,
        "stored": full_store,
        "rooms": rooms,
        "objects": objects,
        "core": core_alone,
        "restarts": restarts,
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=sections)
    options = parser.parse_args()
    try:
        reference.install()
        sealed.seal()
    except sealed.Unavailable as reason:
        sys.exit(f"The benchmarks cannot run: {reason}.")
    print(f"a2ald {reference.VERSION}, Python {platform.python_version()}, {os.cpu_count()} cores")
    for name, section in sections.items():
        if options.only in (None, name):
            print(flush=True)
            section(options.rounds)


main()
