"""Checking a whole log, offline."""

from collections.abc import Iterable, Mapping
from typing import Any

from a2al import AID, InvalidAID
from a2al._base import arguments
from a2al.coalition import _checks as checks
from a2al.coalition._errors import HostFaulty
from a2al.coalition._rules.chain import Chain
from a2al.coalition._rules.state import State


def replay(
    log: Iterable[Mapping[str, Any]],
    *,
    host: AID | str,
    receipts: Iterable[Mapping[str, Any]] = (),
    viewer: str | None = None,
) -> State:
    """Check a whole log by the rules, offline, and give the state at its last event; or raise `HostFaulty`.

    Members do not sign the order of events, so only `receipts` show a log that was cut short or forked.
    """
    _check_list(log, "log")
    _check_list(receipts, "receipts")
    arguments.instance(host, "host", AID, str, bytes)
    try:
        aid = AID(host)
    except InvalidAID as error:
        raise InvalidAID(f"`host` is the host's AID. {error}") from None
    if viewer is not None:
        checks.participant(viewer, "viewer")
    if (chain := Chain.of(log)).host.aid != aid:
        raise HostFaulty(f"This log's host is {chain.host.url}, and not {aid}.")
    for receipt in receipts:
        chain.confirm(chain.read_receipt(receipt))
    return chain.state(viewer, chain.clock, {})


def _check_list(value: object, name: str) -> None:
    """Or JSON that has not been parsed, or a single item, would be held against the host."""
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        raise TypeError(f"`{name}` is a list, such as `member.{name}`, not {type(value).__name__}.")
