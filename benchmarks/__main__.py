"""Measure us and other systems in alternating rounds, and print the medians as Markdown. Linux only."""

import argparse
import os
import platform
import signal
import sys
import time
from functools import partial
from statistics import median

import anyio

from benchmarks import (
    afar,
    bare,
    coalition,
    core,
    files,
    idle,
    nat,
    no_folder,
    peers,
    posts,
    restart,
    rooms,
    shared,
    tasks,
    theirs,
)
from benchmarks.chat import stored
from benchmarks.chat import theirs as their_chat
from benchmarks.rounds import compare, medians, our_round
from tests.support import natlab, netns, reference

DEFAULT_SECTIONS = ["posts", "calls", "chat", "objects", "afar", "reordering", "shared"]
CALL_ROWS = {
    "p50_ms": ("Warm GET, p50, ms", 2),
    "per_s": ("GETs a second, 32 callers", 0),
    "mb_per_s": ("One stream, MB/s", 0),
    "large_mb_per_s": ("One stream with large datagrams, MB/s", 0),
}
OBJECT_ROWS = {
    "mb_per_s": ("One object, MB/s", 0),
    "with_put_mb_per_s": ("The same, with the source's hashing too", 0),
    "large_mb_per_s": ("One object with large datagrams, MB/s", 0),
}
CHAT_ROWS = {
    "p50_ms": ("Chat, send to received, p50, ms", 2),
    "p99_ms": ("Chat, send to received, p99, ms", 2),
    "per_s": ("Messages a second, 32 senders", 0),
}


def calls(count):
    compare(count, theirs.one_round, partial(our_round, "benchmarks.ours"), CALL_ROWS)


def engine(count):
    rows = {"mb_per_s": CALL_ROWS["mb_per_s"]}
    compare(count, bare.one_round, partial(our_round, "benchmarks.ours"), rows, name="Bare engine")


def chat(count):
    compare(count, their_chat.one_round, partial(our_round, "benchmarks.chat.ours"), CHAT_ROWS)
    print(f"\nOne commit on this disk takes {anyio.run(stored.commit_ms):.2f} ms.")


def full_store(count):
    few, many = (
        medians([anyio.run(stored.costs, size) for _ in range(min(count, 3))]) for size in stored.SIZES
    )
    print("| p50, ms | {:,} stored | {:,} stored | ratio |\n|---|--:|--:|--:|".format(*stored.SIZES))
    for title in few:
        print(f"| {title} | {few[title]:.2f} | {many[title]:.2f} | {many[title] / few[title]:.2f} |")


def objects(count):
    compare(count, files.their_round, partial(our_round, "benchmarks.files"), OBJECT_ROWS)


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


def through_nat(count):
    nat.print_matrix("Ours", nat.ours, False, min(count, 3))
    nat.print_matrix("Ours, with TURN", nat.ours, True, min(count, 3))
    nat.print_moves(count)


def a2ald_through_nat(count):
    nat.print_matrix("a2ald", nat.theirs, False, 1)
    nat.print_matrix("a2ald, with TURN", nat.theirs, True, 1)


def main():
    sections = {
        "posts": posts.report,
        "calls": calls,
        "chat": chat,
        "objects": objects,
        "afar": afar.report,
        "reordering": afar.report_reordering,
        "shared": shared.report,
        "engine": engine,
        "idle": idle.report,
        "peers": peers.report,
        "stored": full_store,
        "no-folder": no_folder.report,
        "rooms": rooms.report,
        "tasks": tasks.report,
        "coalition": coalition.report,
        "core": core_alone,
        "restarts": restarts,
        "nat": through_nat,
        "a2ald-nat": a2ald_through_nat,
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how many to take the median of (default: 3)")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=sections,
        default=DEFAULT_SECTIONS,
        metavar="SECTION",
        help=f"any of {', '.join(sections)} (default: {' '.join(DEFAULT_SECTIONS)})",
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds is at least 1")
    # Servers are stopped by SIGINT, which a shell's background job ignores and would pass on as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        reference.install()
        if "peers" in options.only:
            peers.install()
        netns.seal()
        if "nat" in options.only or "a2ald-nat" in options.only:
            natlab.check_programs()
    except netns.Unavailable as reason:
        sys.exit(f"The benchmarks cannot run: {reason}.")
    print(f"a2ald {reference.VERSION}, Python {platform.python_version()}, {os.cpu_count()} cores")
    seconds = {}
    for name in dict.fromkeys(options.only):
        print(flush=True)
        start = time.monotonic()
        sections[name](options.rounds)
        seconds[name] = time.monotonic() - start
    parts = ", ".join(f"{name} {taken / 60:.1f}" for name, taken in seconds.items())
    print(f"\nThis took {sum(seconds.values()) / 60:.1f} minutes: {parts}.")


main()
