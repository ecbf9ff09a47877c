"""The simulator: fixed seeds, its command line, and that it catches real bugs."""

import inspect
import re
import subprocess
import sys
import textwrap
from collections import Counter
from functools import cache

import pytest

from a2al._features.messages import intake
from a2al._features.messages.doors import Doors
from a2al._features.messages.post import Post
from a2al._net.meetings import Meetings
from a2al.core.identity.authority import Authority
from a2al.testing import __main__ as command
from a2al.testing._simulator.world import simulate

SEEDS_TO_CATCH = 20
ACKNOWLEDGE_ALL = "[[Receipt(x.id, Verdict.TAKEN) for x in one.batch.letters] for one in arrivals], set()"


SEEDS = {"members": range(16), "sleepers": range(8)}
RARE_BRANCHES = {
    "members": (
        "crashes", "failed writes", "wrong clocks", "narrow links", "refusals by a full inbox",
        "removals from the room", "departures from the room", "second invitations", "joins after leaving",
    ),
    "sleepers": (
        "holders closed", "holders killed", "senders gone for good", "brief wakings", "narrow links",
        "agents made under a wrong clock", "wakings with a wrong clock", "holders with a wrong clock",
        "refusals by a full inbox", "senders with notes that holders refused", "senders with a full disk",
    ),
}  # fmt: skip


@cache
def counts_of(scenario, seed):
    return simulate(seed, scenario=scenario, storm_s=30)


@pytest.mark.parametrize(("scenario", "seed"), [(name, seed) for name in SEEDS for seed in SEEDS[name]])
def test_a_storm_breaks_no_promise(scenario, seed):
    assert counts_of(scenario, seed)["calls" if scenario == "members" else "messages"] > 0


@pytest.mark.parametrize("scenario", SEEDS)
def test_those_storms_reach_the_rare_branches(scenario):
    totals = sum((counts_of(scenario, seed) for seed in SEEDS[scenario]), Counter())
    assert [branch for branch in RARE_BRANCHES[scenario] if not totals[branch]] == []


@pytest.mark.parametrize("seed", [6, 1])
def test_one_seed_gives_one_trace_in_any_process(seed, tmp_path):
    for name in ("first", "again"):
        arguments = ["--seed", str(seed), "--storm", "30", "--trace", tmp_path / name]
        subprocess.run([sys.executable, "-m", "a2al.testing", *arguments], check=True, capture_output=True)
    first, again = ((tmp_path / name).read_text().splitlines() for name in ("first", "again"))
    assert next((pair for pair in zip(first, again, strict=True) if pair[0] != pair[1]), None) is None
    assert len(first) > 1000


def plant(monkeypatch, function, old, new):
    """Change the shipped code's text, for the length of a test."""
    source, names = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1
    exec(source.replace(old, new), function.__globals__, names)
    monkeypatch.setattr(function, "__code__", names[function.__name__].__code__)


# Each has a seed that is known to catch it, the change, and what the simulator should say.
BUGS = {
    "an acknowledgement before its commit": (
        3,
        (Doors.admit, "await job.wait()", ACKNOWLEDGE_ALL),
        "is not on its recipient's disk|has not arrived",
    ),
    "a batch taken in reverse": (
        2,
        (intake.take, "in arrival.batch.letters:", "in arrival.batch.letters[::-1]:"),
        "came after",
    ),
    "a proof for another key": (0, (Authority.verify, "grant.key != key", "False"), "does not name"),
    "an outbox forgotten at the start": (
        24,
        (Post.start, "for peer, pressing in", "return\n    for peer, pressing in"),
        "has not arrived|has not drained",
    ),
    "a place that is never given back": (1, (Meetings._answer, "-= 1", "-= 0"), "still has meetings"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught_and_the_command_says_how_to_replay_it(bug, monkeypatch, capsys):
    first, change, promise = BUGS[bug]
    plant(monkeypatch, *change)
    for seed in range(first, first + SEEDS_TO_CATCH):
        monkeypatch.setattr(sys, "argv", ["", "--seed", str(seed), "--scenario", "members", "--storm", "20"])
        if command.main():
            break
    print(printed := capsys.readouterr().out)
    assert re.search(
        f"({promise}).*\n  Replay it: python -m a2al.testing --seed {seed} --scenario members --storm 20.0\n",
        printed,
    )
