"""The simulator: fixed seeds, its command line, and that it catches real bugs."""

import inspect
import re
import subprocess
import sys
import textwrap
from collections import Counter

import pytest

from a2al._runtime.clock import ClockReading
from a2al._runtime.mailbox.handover import MailHandover
from a2al._runtime.messages import inbound
from a2al._runtime.messages.inbound import InboundHandlers
from a2al._runtime.messages.messaging import Messaging
from a2al._runtime.messages.polling import MailboxReader
from a2al.core.dht.handover import Handover
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.nat.calls import IncomingCalls
from a2al.testing import __main__ as command
from a2al.testing.__main__ import simulate

SEEDS_TRIED_MAX = 20
ACKNOWLEDGE_ALL = (
    "[[LetterReceipt(x.id, LetterVerdict.TAKEN) for x in one.batch.letters] for one in arrivals], set()"
)

# These are known to reach every rare branch between them. If a change undoes that, more seeds are run.
FIRST_SEEDS = {"members": (7, 6), "sleepers": (1, 11)}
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


@pytest.mark.scaled
@pytest.mark.timeout(900)
@pytest.mark.parametrize("scenario", FIRST_SEEDS)
def test_storms_that_reach_the_rare_branches_break_no_promise(scenario, scale):
    first, totals = FIRST_SEEDS[scenario], Counter()
    seeds = [*first, *(seed for seed in range(SEEDS_TRIED_MAX) if seed not in first)]
    for count, seed in enumerate(seeds, 1):
        print(f"Seed {seed}")
        counts = simulate(seed, scenario=scenario, storm_s=30)
        assert counts["calls" if scenario == "members" else "messages"] > 0
        totals += counts
        unreached = [branch for branch in RARE_BRANCHES[scenario] if not totals[branch]]
        if not unreached and count >= scale(len(first), len(seeds)):
            break
    assert unreached == []


@pytest.mark.parametrize("seed", [6, 1])
def test_one_seed_gives_one_trace_in_any_process(seed, tmp_path):
    for name in ("first", "again"):
        arguments = ["--seed", str(seed), "--storm", "15", "--trace", tmp_path / name]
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
        9,
        (InboundHandlers.commit, "await job.wait()", ACKNOWLEDGE_ALL),
        "is not on its recipient's disk|has not arrived",
    ),
    "a batch taken in reverse": (
        10,
        (inbound.receive, "in arrival.batch.letters:", "in arrival.batch.letters[::-1]:"),
        "came after",
    ),
    "a proof for another key": (
        1,
        (DelegationVerifier.verify_signed_at, "delegation.key != key", "False"),
        "does not name",
    ),
    "an outbox forgotten at the start": (
        42,
        (Messaging.start, "for peer, urgent in", "return\n    for peer, urgent in"),
        "has not arrived|has not drained",
    ),
    "a place that is never given back": (
        3,
        (IncomingCalls.handle_answer_ended, "-= 1", "-= 0"),
        "still has signaling sessions",
    ),
}
SLEEPERS_BUGS = {
    "holders that never hand mail on": (
        2,
        (MailHandover._copy, "while behind :=", "return\n    while behind :="),
        "was accepted and has not arrived",
    ),
    "holders that never hand records on": (
        0,
        (Handover._check, "if contact not in copies:", "if False:"),
        "has not been stored",
    ),
    "mail released on the word of a wrong clock": (
        0,
        (MailboxReader._take_page, "except Untimely:", "except ():"),
        "was accepted and has not arrived",
    ),
    "mail expired on the word of a wrong clock": (
        3,
        (ClockReading.can_expire, "self.is_checked or", "True or"),
        "a message expired",
    ),
}


@pytest.mark.parametrize("bug", BUGS | SLEEPERS_BUGS)
def test_a_planted_bug_is_caught_and_the_command_says_how_to_replay_it(bug, monkeypatch, capsys):
    first, change, promise = (BUGS | SLEEPERS_BUGS)[bug]
    scenario = "members" if bug in BUGS else "sleepers"
    plant(monkeypatch, *change)
    for seed in range(first, first + SEEDS_TRIED_MAX):
        monkeypatch.setattr(sys, "argv", ["", "--seed", str(seed), "--scenario", scenario, "--storm", "20"])
        if command.main():
            break
    print(printed := capsys.readouterr().out)
    replay = f"python -m a2al.testing --seed {seed} --scenario {scenario} --storm 20.0"
    assert re.search(f"({promise}).*\n  Replay it: {replay}\n", printed)
