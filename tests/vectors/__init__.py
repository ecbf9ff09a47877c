"""Bytes captured from a2ald 0.3.5, with throwaway keys."""

import json
from pathlib import Path

import pytest

IDENTITY, DHT, CONNECTIONS, CHAT, ROOMS = (
    json.loads(Path(__file__).with_name(f"{name}.json").read_text(encoding="utf-8"))
    for name in ("identity", "dht", "connections", "chat", "rooms")
)


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.get("name") or case["about"] for case in cases])
