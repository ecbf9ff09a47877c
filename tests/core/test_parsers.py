"""A parser gives a value or an error of ours, in bounded memory, whatever it is given."""

import time
import tracemalloc
from random import Random

import pytest

from tests.fuzz import coalition, conversations, drivers, targets, tasks  # noqa: F401, because they fill the table
from tests.fuzz.mutate import mutate
from tests.fuzz.registry import TARGETS

BOMBS = [
    b"\x81" * 60_000,  # nested arrays
    b"\xa1\x01" * 30_000,
    b"\x9b" + (2**40).to_bytes(8),  # lengths that are not there
    b"\xa1\x01\x5b" + (2**31).to_bytes(8),
    b"\xa1\x01\x7b" + (2**31).to_bytes(8),
    b"\xa1\x01\xc2\x59\xea\x60" + b"\xff" * 60_000,  # a number of 60,000 bytes
    b"[" * 60_000,
    b'{"seq":' + b"9" * 60_000 + b"}",
    b"1" * 60_000,
    b"a" + b" " * 60_000 + b"b",  # a run that a pattern may try again from each place in it
]


@pytest.mark.scaled
@pytest.mark.parametrize("name", TARGETS)
def test_mutated_input(name, scale):
    target, random, taken = TARGETS[name], Random(name), 0
    assert any([target.run(sample) for sample in target.samples])  # noqa: C419, so that all are run
    for _ in range(rounds := scale(400, 30_000)):
        data = mutate(random.choice(target.samples), random)
        try:
            taken += target.run(data)
        except Exception as error:
            error.add_note(f"The input was {data.hex():.4000}")
            raise
    assert 0 < taken < rounds


@pytest.mark.parametrize("name", TARGETS)
def test_deep_and_lying_input_takes_little_memory_and_time(name):
    began = time.process_time()
    tracemalloc.start()
    try:
        for bomb in BOMBS:
            TARGETS[name].run(bomb)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
        assert time.process_time() - began < 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["byte_stream", "peer_http"])
def test_a_websockets_host_is_not_read_at_any_length(name):
    request = drivers.upgrade(b"/signal")
    assert TARGETS[name].run(request)
    assert not TARGETS[name].run(request.replace(b"a.example", b"xn--bcher-kva." * 500))
