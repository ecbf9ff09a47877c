"""Agents of different owners agree, commit and deliver, with signed consent. It follows the v0.1 draft."""

from a2al._base.extras import needing_extra

with needing_extra("coalition"):
    from a2al._app_support.http_service import ServiceUnavailable
    from a2al.coalition._charter import Charter
    from a2al.coalition._errors import HostFaulty, NotApproved, Refused
    from a2al.coalition._host import Host
    from a2al.coalition._hosting import open_host
    from a2al.coalition._joining import join
    from a2al.coalition._member import Member
    from a2al.coalition._mirror import read_mirror
    from a2al.coalition._owner import Consent, OwnerKey, Question
    from a2al.coalition._planner import Offer, least_cost
    from a2al.coalition._replay import replay
    from a2al.coalition._rules.state import Ask, Need, Result, Seat, State, Task

__all__ = [
    "Ask",
    "Charter",
    "Consent",
    "Host",
    "HostFaulty",
    "Member",
    "Need",
    "NotApproved",
    "Offer",
    "OwnerKey",
    "Question",
    "Refused",
    "Result",
    "Seat",
    "ServiceUnavailable",
    "State",
    "Task",
    "join",
    "least_cost",
    "open_host",
    "read_mirror",
    "replay",
]
