"""Who can reach an agent's service, in words. The API and the command say the same."""

from collections.abc import Mapping
from typing import Any


def is_open(acl: Mapping[str, Any]) -> bool:
    """Whether callers on neither list are admitted. `acl` is as `GET ~/acl` gives it."""
    return acl.get("default") != "deny"


def who_can_reach(service: str, acl: Mapping[str, Any]) -> str:
    """One sentence about `service`, which is an address or a description."""
    if is_open(acl):
        denied = len(acl.get("deny") or ())
        exception = f", except {_agents(denied, 'denied')}" if denied else ""
        return f"Anyone on the network can reach {service}{exception}."
    entries = acl.get("allow") or ()
    allowed = sum(1 for one in entries if one.get("aid"))
    admitted = [_agents(allowed, "allowed")] if allowed else []
    if allowed < len(entries):
        admitted.append("whoever has the secret")
    if not admitted:
        return f"Nobody can reach {service} yet."
    return f"Only {' and '.join(admitted)} can reach {service}."


def _agents(count: int, kind: str) -> str:
    return f"1 {kind} agent" if count == 1 else f"{count:,} {kind} agents"
