"""Tests of the simulator: that fixed seeds pass and repeat, and that it catches planted bugs.

A run takes seconds, so each seed here was picked as a quick one that does its job. If a change to the library
gives that seed another run, the test goes on to further seeds, and only takes longer.
"""

import inspect
import re
import subprocess
import sys
import textwrap
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import pytest

from a2al._runtime.clock import ClockReading
from a2al._runtime.mailbox.handover import MailHandover
from a2al._runtime.messages import cancelling, receiving
from a2al._runtime.messages.consuming import ConsumeCall
from a2al._runtime.messages.inbound import InboundHandlers
from a2al._runtime.messages.mailbox_reader import MailboxReader
from a2al._runtime.messages.messaging import Messaging
from a2al._runtime.messages.outbox import Outbox
from a2al.core.dht.handover import Handover
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.nat.calls import IncomingCalls
from a2al.core.rooms.history import History
from a2al.testing import __main__ as command

SEEDS_TRIED_MAX = 20
STORM_S = 30
ACKNOWLEDGE_ALL = (
    "[[LetterReceipt(x.id, LetterVerdict.TAKEN) for x in one.batch.letters] for one in arrivals]"
)

# Each scenario's seeds reach all its rare branches between them, and run on both event loops. The first is
# also repeated in another process, that of `sleepers` only in a soak. So one of the other two is odd, for
# asyncio, and one is even, for trio.
FIRST_SEEDS = {"members": (1, 7, 6), "sleepers": (44, 19, 5), "shifts": (4, 5)}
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
    "shifts": (
        "jobs answered", "jobs cancelled", "jobs expired", "jobs dead", "processes killed by a job",
        "small files", "large files", "files of entries", "members that name a mailbox", "absent mailbox",
        "removals from the room", "retractions", "rotations", "crashes",
    ),
}  # fmt: skip


@pytest.mark.scaled
@pytest.mark.timeout(900)
@pytest.mark.parametrize("scenario", FIRST_SEEDS)
def test_seeds_that_reach_the_rare_branches_pass_and_repeat_in_another_process(scenario, scale, tmp_path):
    first_seeds = FIRST_SEEDS[scenario]
    seeds = [*first_seeds, *(seed for seed in range(SEEDS_TRIED_MAX) if seed not in first_seeds)]
    totals = Counter()
    for count, seed in enumerate(seeds, 1):
        print(f"Seed {seed}")
        trace = [] if count == 1 and scale(scenario != "sleepers", True) else None
        counts = command.simulate(seed, scenario=scenario, storm_s=STORM_S, trace=trace)
        assert counts[{"members": "calls", "sleepers": "messages", "shifts": "jobs"}[scenario]] > 0
        if trace is not None:
            check_trace_repeats(trace, seed, scenario, tmp_path / "trace")
        totals += counts
        unreached = [branch for branch in RARE_BRANCHES[scenario] if not totals[branch]]
        if not unreached and count >= scale(len(first_seeds), len(seeds)):
            break
    assert unreached == []


def check_trace_repeats(trace, seed, scenario, path):
    """Run the command in a new process, and check that it writes this very trace."""
    arguments = ["--seed", str(seed), "--scenario", scenario, "--storm", str(STORM_S), "--trace", path]
    subprocess.run([sys.executable, "-m", "a2al.testing", *arguments], check=True, capture_output=True)
    assert len(trace) > 1000
    # Line by line, since pytest would take very long to explain a difference between the two lists.
    for here, there in zip(trace, path.read_text(encoding="utf-8").splitlines(), strict=True):
        assert here == there


def plant(monkeypatch, function, old, new):
    """Change the shipped code's text, for the length of a test."""
    source = textwrap.dedent(inspect.getsource(function))
    names = {}
    assert source.count(old) == 1
    exec(source.replace(old, new), function.__globals__, names)
    monkeypatch.setattr(function, "__code__", names[function.__name__].__code__)


class Bug(NamedTuple):
    """A change to a function's text, a run that is known to catch it, and a pattern for the violation."""

    function: Callable
    old: str
    new: str
    violation: str
    scenario: str
    seed: int
    storm_s: int = 20


BUGS = {
    "an acknowledgement before its commit": Bug(
        InboundHandlers.commit,
        old="await job.wait()",
        new=ACKNOWLEDGE_ALL,
        violation="is not on its recipient's disk|has not arrived",
        scenario="members",
        seed=64,
        storm_s=45,
    ),
    "a batch taken in reverse": Bug(
        receiving.receive,
        old="in arrival.batch.letters:",
        new="in arrival.batch.letters[::-1]:",
        violation="came after",
        scenario="members",
        seed=204,
    ),
    "a proof for another key": Bug(
        DelegationVerifier.verify_signed_at,
        old="delegation.key != key",
        new="False",
        violation="does not name",
        scenario="members",
        seed=1,
    ),
    "an outbox forgotten at the start": Bug(
        Messaging.start,
        old="for peer, urgent in",
        new="return\n    for peer, urgent in",
        violation="has not arrived|has not drained",
        scenario="members",
        seed=63,
        storm_s=10,
    ),
    "a slot that is never given back": Bug(
        IncomingCalls.handle_answer_ended,
        old="-= 1",
        new="-= 0",
        violation="still has signaling sessions",
        scenario="members",
        seed=3,
    ),
    "holders that never hand mail on": Bug(
        MailHandover._copy,
        old="while behind :=",
        new="return\n    while behind :=",
        violation="was accepted and has not arrived",
        scenario="sleepers",
        seed=2,
    ),
    "holders that never hand records on": Bug(
        Handover._check,
        old="if contact not in copies:",
        new="if False:",
        violation="has not been stored",
        scenario="sleepers",
        seed=0,
    ),
    "mail released because of a wrong clock": Bug(
        MailboxReader._take_page,
        old="except Untimely:",
        new="except ():",
        violation="was accepted and has not arrived|came after",
        scenario="sleepers",
        seed=107,
    ),
    "mail expired because of a wrong clock": Bug(
        ClockReading.can_expire,
        old="self.is_checked or",
        new="True or",
        violation="a message expired",
        scenario="sleepers",
        seed=15,
    ),
    "a job reported cancelled once it is with holders": Bug(
        cancelling.cancel,
        old="not store.departures.destinations(id)",
        new="True",
        violation="reported cancelled",
        scenario="shifts",
        seed=2,
    ),
    "suspects tried together": Bug(
        ConsumeCall._attempt,
        old="elif attempt.suspicion:",
        new="elif False:",
        violation="ran beside|never set aside",
        scenario="shifts",
        seed=0,
    ),
    "entries for a removed member": Bug(
        History.tips_for,
        old="role in READERS:",
        new="role is not Role.NONE:",
        violation="whose removal its author had seen",
        scenario="shifts",
        seed=0,
    ),
    "a file said to have left with its message": Bug(
        Outbox.wait_file,
        old="sent_files_sql.is_needed(tx.db, tx.agent, id)",
        new="False",
        violation="was handed over, and cannot be fetched",
        scenario="shifts",
        seed=13,
    ),
}
QUICKEST_BUG = "a proof for another key"


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught_and_the_command_says_how_to_replay_it(name, monkeypatch, capsys):
    def run_command(arguments):
        monkeypatch.setattr(sys, "argv", ["", *arguments.split()])
        status = command.main()
        return status, capsys.readouterr().out

    bug = BUGS[name]
    plant(monkeypatch, bug.function, bug.old, bug.new)
    for seed in range(bug.seed, bug.seed + SEEDS_TRIED_MAX):
        status, printed = run_command(f"--seed {seed} --scenario {bug.scenario} --storm {bug.storm_s}")
        if status:
            break
    replay = f"--seed {seed} --scenario {bug.scenario} --storm {bug.storm_s}.0"
    assert re.search(f"({bug.violation}).*\n  Replay it: python -m a2al.testing {replay}\n", printed)
    if name == QUICKEST_BUG:
        assert run_command(replay) == (1, printed)
