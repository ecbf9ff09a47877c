"""Damaging a sample: its bytes, or one value inside its CBOR or JSON, which gets further into a parser."""

import json

import cbor2

from a2al.core import cbor
from a2al.core.errors import Malformed

NUMBERS = [0, 1, -1, 23, 255, 256, 65535, 65536, 2**31, 2**32, 2**62, 2**63, 2**64 - 1, -(2**63), -(2**64)]
TEXTS = [
    "",
    " ",
    "\0",
    "é",
    "\U0001f600" * 70,
    "x" * 5000,
    "9" * 5000,
    "\u0661",
    "../..",
    "[::1]:1",
    "a:b:c",
    "%",
]
ODD = [None, True, False, 0.5, float("nan"), float("inf"), [], {}, [[]], [None], {1: 1}, {"": ""}]


def mutate(data, random):
    for _ in range(random.choice([1, 1, 2, 4])):
        data = (random.random() < 0.7 and _restructure(data, random)) or _damage(data, random)
    return data


def _damage(data, random):
    start = random.randint(0, len(data))
    end = min(len(data), start + random.choice([0, 1, 1, 2, 8, len(data)]))
    filling = [b"", b"\0", b"\xff" * 4, random.randbytes(end - start), data[start:end] * 2, b"[" * 2000]
    return data[:start] + random.choice(filling) + data[end:]


def _restructure(data, random):
    for load, dump in ((json.loads, lambda value: json.dumps(value).encode()), (cbor.decode, cbor2.dumps)):
        try:
            if isinstance(value := load(data), dict):
                return dump(_change(value, random))
        except (ValueError, TypeError, OverflowError, RecursionError, Malformed):
            continue
    return None


def _change(value, random):
    if isinstance(value, dict | list) and value and random.random() < 0.9:
        value = value.copy()
        key = random.choice(list(value)) if isinstance(value, dict) else random.randrange(len(value))
        if random.random() < 0.15:
            del value[key]
        elif isinstance(value, list) and random.random() < 0.1:
            value *= min(300, 1 + 20_000 // len(repr(value)))
        else:
            value[key] = _change(value[key], random)
        return value
    if isinstance(value, bytes | str) and random.random() < 0.6:
        changed = mutate(value if isinstance(value, bytes) else value.encode(errors="replace"), random)
        return changed if isinstance(value, bytes) else changed.decode(errors="replace")
    sized = [random.randbytes(random.choice([0, 1, 4, 16, 21, 32, 64, 3000]))]
    return random.choice(random.choice([NUMBERS, TEXTS, ODD, sized, ["\ud800"]]))
