"""Fuzz one target with atheris: `python -m tests.fuzz NAME [libFuzzer's flags]`. With no name, list them."""

import sys
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["a2al"]):
    from tests.fuzz import coalition, conversations, drivers, targets, tasks  # noqa: F401, because they fill the table
    from tests.fuzz.mutate import mutate
    from tests.fuzz.registry import TARGETS

BOUNDS = ["-max_len=8192", "-timeout=2", "-rss_limit_mb=1024", "-verbosity=0", "-print_final_stats=1"]


def mutator(data, size_max, seed):
    return (mutate(data, Random(seed)) if seed % 2 else atheris.Mutate(data, size_max))[:size_max]


def run(data):
    target.run(data)


if len(sys.argv) < 2:
    print(*TARGETS, sep="\n")
else:
    target, corpus = TARGETS[sys.argv[1]], Path(".fuzz", sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(target.samples):
        (corpus / str(number)).write_bytes(sample)
    atheris.Setup(
        [sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", *BOUNDS, *sys.argv[2:]],
        run,
        custom_mutator=mutator,
    )
    atheris.Fuzz()
