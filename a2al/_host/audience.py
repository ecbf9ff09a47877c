"""This module puts into words who can reach an agent's service, for both the API and the command."""

from collections.abc import Mapping
from typing import Any


def is_open(acl: Mapping[str, Any]) -> bool:
    """Return whether callers on neither list are admitted. `acl` is as `GET ~/acl` gives it."""
    return acl.get("default") != "deny"


def who_can_reach(service: str, acl: Mapping[str, Any]) -> str:
    """Return one sentence about `service`, which is an address or a description."""
    if is_open(acl):
        denied = len(acl.get("deny") or ())
        exception = f", except {_agents(denied, 'denied')}" if denied else ""
        return f"Anyone on the network can reach {service}{exception}."
    rules = acl.get("allow") or ()
    allowed = sum(1 for one in rules if one.get("aid"))
    admitted = [_agents(allowed, "allowed")] if allowed else []
    if allowed < len(rules):
        admitted.append("whoever has the secret")
    if not admitted:
        return f"Nobody can reach {service} yet."
    return f"Only {' and '.join(admitted)} can reach {service}."


def _agents(count: int, kind: str) -> str:
    return f"1 {kind} agent" if count == 1 else f"{count:,} {kind} agents"
