"""Agents of different owners agree, commit and deliver, with signed consent. It follows the v0.1 draft.

One agent is the host, from `open_host`: it admits members, and numbers their signed messages into one log.
Each member, from `join`, checks that log by the same rules, and asks its owner before it is bound to
anything.
"""

# To read the source, start at `_rules`, which is pure and is run by both sides, and then at `_host` or
# `_member`. Both sides also use `_wire` (what travels outside envelopes), `_storage` (their databases),
# `_mirror` (the log's copy in a room, and checking a log offline), `_watching` (waiting for a state),
# `_errors` and `_arguments`.
from a2al._base.extras import needing_extra
from a2al._serialisation.hooks import refuse_serialisation
from a2al.core.public_names import set_public_module

with needing_extra("coalition"):
    from a2al._app_support.http_service import ServiceUnavailable
    from a2al.coalition._errors import HostFaulty, NotApproved, Refused
    from a2al.coalition._host.host import Host
    from a2al.coalition._host.planning import Charter, Offer, least_cost
    from a2al.coalition._host.startup import open_host
    from a2al.coalition._member.member import Member
    from a2al.coalition._member.owner import Consent, OwnerKey, Question
    from a2al.coalition._member.startup import join
    from a2al.coalition._mirror import read_mirror, replay
    from a2al.coalition._rules.view import Ask, Mine, Need, Result, Seat, State, Task

__all__ = [
    "Ask",
    "Charter",
    "Consent",
    "Host",
    "HostFaulty",
    "Member",
    "Mine",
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

set_public_module(__name__)
refuse_serialisation(__name__)
