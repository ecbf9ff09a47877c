"""What a coalition's host reads from a member, and a member from its host."""

import copy
import json

from a2al._app_support import canonical_json as documents
from a2al.coalition import HostFaulty, Refused
from a2al.coalition import _wire as a2a
from a2al.coalition._member.sources import MALFORMED, UnverifiedFeed
from a2al.coalition._rules import cards
from a2al.coalition._rules.chain import Chain
from a2al.coalition._rules.messages import HOST_FIELDS, summary, without
from tests.fuzz.registry import target
from tests.support.coalition_chain import Table

_ERRORS = Refused, HostFaulty, documents.BadDocument


def _played():
    table = Table(members=2)
    table.offer("p2", task := table.need())
    table.committed("p2", task)
    table.done("p2", task, table.result("p2", task))
    table.tension([other := table.need()], ["a", "b"])
    table.send("p1", "ripple", {"change": "rain", "invalidates": [other]})
    table.send("p1", "say", {"to": "room", "text": "hi", "intent": "ask"})
    table.send("p2", "leave", {})
    table.send("host", "charter", table.charter | {"revision": 2})
    table.send("host", "dissolve", {"reason": "completed", "skills_written": []})
    return table


def _chains_before(log):
    """By each event's id, the chain that it comes next in."""
    chain, found = Chain.of(log[:1]), {}
    for record in log[1:]:
        found[record["envelope"]["event_id"]] = copy.deepcopy(chain, {id(chain.records): chain.records[:]})
        chain.take(record)
    return found


def _encoded(*values):
    return [json.dumps(value).encode() for value in values]


TABLE = _played()
LOG, MEMBER = TABLE.chain.records, TABLE.people["p1"]
_BEFORE = _chains_before(LOG)


@target(*_encoded(*(without(one["envelope"], *HOST_FIELDS) for one in LOG[1:])), errors=_ERRORS)
def coalition_envelope(data):
    """Signed again by its sender, and checked at its own place in the log."""
    a2a.read_call(data, "1.0")
    if not isinstance(given := documents.read(data), dict):
        raise documents.BadDocument("it is not an object")
    sender = TABLE.people.get(str(given.get("on_behalf_of")), MEMBER)
    given["sig"] = sender.signer.key.sign(without(given, "sig"))
    chain = _BEFORE.get(str(given.get("event_id")), TABLE.chain)
    if not chain.repeated(given):
        chain.check(given, TABLE.time(), sender.card)
        chain = copy.deepcopy(chain, {id(chain.records): chain.records[:]})
        chain.append(chain.check(given, TABLE.time(), sender.card))
        chain.state("p1", TABLE.now + 1000, {})


@target(*_encoded(MEMBER.card), errors=_ERRORS)
def coalition_card(data):
    def read(card):
        return cards.read(card, MEMBER.signer.card_url, "member", TABLE.now)

    try:
        read(card := documents.read(data))
    except Refused:
        if not isinstance(card, dict):
            raise
        header, _, mark = MEMBER.signer.key.sign(cards._pruned(without(card, "signatures"))).partition("..")
        read(card | {"signatures": [{"protected": header, "signature": mark}]})


@target(*_encoded(*LOG[:2]), errors=_ERRORS)
def coalition_record(data):
    before = LOG[:1] if b"coalition.join" in data else []
    Chain.of([*before, documents.read(data)])


_EVENTS = {one["envelope"]["event_id"]: summary(one["envelope"]) for one in LOG[:2]}
_STATE = {"events": _EVENTS, "room": TABLE.state("p2").model_dump()}
_SNAPSHOT = {"type": "STATE_SNAPSHOT", "snapshot": _STATE}
_STEPS = [
    {"op": "replace", "path": "/room/phase", "value": "live"},
    {"op": "move", "from": "/room/seats/0", "path": "/room/seats/-"},
    {"op": "test", "path": "/room/goal", "value": "A trip"},
    {"op": "add", "path": "", "value": _STATE},
    {"op": "remove", "path": "/room/needs/0"},
]


@target(*_encoded(_SNAPSHOT, *({"type": "STATE_DELTA", "delta": [one]} for one in _STEPS)), errors=MALFORMED)
def coalition_feed(data):
    feed = UnverifiedFeed(None, None)
    feed._document = json.loads(json.dumps(_STATE))
    feed._take(documents.read(data))
