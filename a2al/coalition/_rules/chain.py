"""The log: who may write to it, the order of the checks, and the hashes and receipts that fix it.

A record is `{"envelope": ...}`. The first, and each `join`, also has its sender's `"card"`, so that a log can
be checked with nothing else at hand.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from attrs import frozen

from a2al._app_support import canonical_json as documents
from a2al.coalition._errors import HostFaulty, Refused
from a2al.coalition._rules import cards, deciding, messages, shapes, steering, working
from a2al.coalition._rules.board import Board, Effect, Stage, allow
from a2al.coalition._rules.cards import Card
from a2al.coalition._rules.messages import HOST, HOST_FIELDS, Envelope, Event, without
from a2al.coalition._rules.signing import Json
from a2al.coalition._rules.state import State, view

Rule = Callable[[Board, Event[Any]], Effect]

# Events and bytes. Leaving, removing and dissolving are always allowed.
FOR_A_MEMBER_MAX = 5000, 8 * 2**20
IN_ALL_MAX = 100_000, 128 * 2**20
_MEMBERS: dict[str, Rule] = {"decide": deciding.decide} | {
    name: getattr(working, name) for name in ("leave", "offer", "commit", "observe", "done", "ripple", "say")
}
_HOSTS: dict[str, Rule] = {
    name: getattr(steering, name)
    for name in ("charter", "need", "propose", "tension", "remove", "dissolve", "tool")
}
_AFTER_SCOPE = "deadline_exceeded", "stale_subject", "budget_exhausted"


@frozen
class Passed:
    """An event that may be appended, so long as nothing else is first."""

    record: Json
    hash: str
    size: int
    event: Event[Any]
    effect: Effect


class Chain:
    """`card` is the host's, and `charter` its first envelope, which is then taken like any other."""

    def __init__(self, card: Any, charter: Json, now: float) -> None:
        envelope, _, payload = messages.read(charter)
        if (
            not isinstance(payload, messages.Charter)
            or payload.revision != 1
            or envelope.on_behalf_of != HOST
        ):
            raise Refused("A log begins with the host's charter, at revision 1.", "stage_mismatch")
        self.host = cards.read(card, envelope.sender, "host", now)
        self.board = Board(envelope.coalition_id, payload, envelope.payload["deadline"])
        self.records: list[Json] = []
        self.first_extension: int | None = None  # the `seq` from which the draft's rules are not enough
        self.clock = now  # expiry has been applied up to here, so no later event may be dated before it
        origin = {"coalition_id": envelope.coalition_id, "host_card_url": envelope.sender}
        self.hashes = [documents.digest({**origin, "created_at": envelope.payload["created_at"]})]  # by `seq`
        self._places: dict[str, int] = {}
        self._events = Counter[str | None]()
        self._bytes = Counter[str | None]()

    @classmethod
    def begun_by(cls, record: Any) -> "Chain":
        try:
            envelope = _envelope_of(record)
            chain = cls(
                record.get("card"), without(envelope, *HOST_FIELDS), shapes.seconds(envelope.get("ts"))
            )
        except (Refused, ValueError) as error:
            raise HostFaulty(f"The log does not begin as it must. {error}") from None
        chain.take(record)
        return chain

    @classmethod
    def of(cls, log: Iterable[Any]) -> "Chain":
        chain = cls.begun_by(next(records := iter(log), None))
        for record in records:
            chain.take(record)
        return chain

    def find(self, event_id: str) -> Json | None:
        return self.records[self._places[event_id] - 1]["envelope"] if event_id in self._places else None

    def repeated(self, given: Json) -> int | None:
        """The `seq` of the event that this is a copy of."""
        if not isinstance(id := given.get("event_id"), str) or not (logged := self.find(id)):
            return None
        first, again = (documents.canonical(without(one, *HOST_FIELDS)) for one in (logged, given))
        allow(first == again, "This event's id has been used for another.", "duplicate_mismatch")
        return self._places[id]

    def check(self, given: Json, ts: str, card: Any = None, role: str | None = None) -> Passed:
        """Raises the first `Refused` in the draft's order. `card` and `role` are those of a joiner's seat."""
        self.clock = now = shapes.seconds(ts)
        self.board.expire(now)
        envelope, name, payload = messages.read(given)
        logged = {**given, "seq": len(self.records) + 1, "ts": ts, "prev_hash": self.hashes[-1]}
        size, limit = len(content := documents.canonical(logged)), messages.ENVELOPE_BYTES_MAX
        allow(size <= limit, f"The envelope is {size} bytes and the limit is {limit}.", "schema_invalid")
        cause = envelope.causation_id
        allow(not cause or cause in self._places, "`causation_id` names no logged event.", "schema_invalid")
        author = self._author(envelope, name, card, now)
        allow(author.key.has_signed(without(given, "sig"), envelope.sig), "`sig` is wrong.", "bad_signature")
        self._check_owner(envelope, payload)
        self._check_stage(envelope, name, payload)
        event = Event(envelope.event_id, logged["seq"], now, envelope.on_behalf_of, payload, envelope.payload)
        try:
            effect = self._rule(event, name, author, role)(self.board, event)
            self._check_room(event.by, name, size)
        except Refused as refusal:
            if envelope.scope.is_everyone or refusal.code not in _AFTER_SCOPE:
                raise
        allow(envelope.scope.is_everyone, "Only the scope `coalition` is supported.", "scope_violation")
        record = {"envelope": logged} | ({"card": card} if name == "join" or not self.records else {})
        return Passed(record, hashlib.sha256(content).hexdigest(), size, event, effect)

    def append(self, passed: Passed) -> None:
        envelope = passed.record["envelope"]
        passed.effect()
        self.board.restage()
        self.records.append(passed.record)
        self.hashes.append(passed.hash)
        self._places[envelope["event_id"]] = len(self.records)
        if not self.first_extension and messages.uses_extension(envelope):
            self.first_extension = len(self.records)
        for payer in (None, envelope["on_behalf_of"]):
            self._events[payer] += 1
            self._bytes[payer] += passed.size

    def take(self, record: Any) -> None:
        """Append a record that a host says it has logged, or raise `HostFaulty`."""
        seq = len(self.records) + 1
        try:
            logged = _envelope_of(record)
            if (logged.get("seq"), logged.get("prev_hash")) != (seq, self.hashes[-1]) or logged[
                "seq"
            ] is True:
                raise ValueError("It does not follow the one before it.")
            if shapes.seconds(logged.get("ts")) < self.clock:
                raise ValueError("It is dated before the one before it.")
            if self.repeated(logged):
                raise ValueError("It is in the log twice.")
            passed = self.check(without(logged, *HOST_FIELDS), logged["ts"], record.get("card"))
        except (Refused, ValueError) as error:
            raise HostFaulty(f"The host's event {seq} breaks the rules. {error}") from None
        self.append(passed)

    def read_receipt(self, given: Any) -> messages.Receipt:
        try:
            envelope, _, payload = messages.read(given)
            if isinstance(payload, messages.Receipt) and payload.coalition_id == self.board.coalition_id:
                allow(self.host.key.has_signed(without(given, "sig"), envelope.sig), "`sig` is wrong.")
                return payload
            raise ValueError("It is of another kind, or of another coalition.")
        except (Refused, ValueError) as error:
            raise HostFaulty(f"This is no receipt of the host of this log. {error}") from None

    def confirm(self, receipt: messages.Receipt) -> None:
        if (seq := receipt.seq) > len(self.records):
            raise HostFaulty(f"The log ends at event {len(self.records)}, and the host has signed for {seq}.")
        if self.hashes[seq] != receipt.head_hash:
            raise HostFaulty(
                f"The host has signed for another event {seq}: it has rewritten or forked the log."
            )

    def state(self, viewer: str | None, now: float, labels: Mapping[str, str]) -> State:
        return view(self.board, viewer, max(now, self.clock), labels)

    def _author(self, envelope: Envelope, name: str, card: Any, now: float) -> Card:
        by, found = envelope.on_behalf_of, None
        if by == HOST:
            found = self.host
        elif self.board.is_present(by):
            found = self.board.people[by].card
        elif name == "join" and card is not None and shapes.PARTICIPANT.fullmatch(by):
            try:
                found = cards.read(card, envelope.sender, "member", now)
            except Refused as refusal:
                raise Refused(str(refusal), "bad_signature") from None
        if not found or (found.url, self.board.coalition_id) != (envelope.sender, envelope.coalition_id):
            message = f"The sender is not {by!r} of this coalition, or has left or been removed."
            raise Refused(message, "unknown_participant")
        return found

    def _check_owner(self, envelope: Envelope, payload: object) -> None:
        coalition, by, written = envelope.coalition_id, envelope.on_behalf_of, envelope.payload
        if isinstance(payload, messages.Join):
            proof = messages.owner_proof(coalition, by, payload.card_url, written["owner_key"])
            is_signed = payload.owner_key.key.has_signed(proof, payload.owner_proof)
            allow(is_signed, "`owner_proof` is not the owner's signature.", "bad_signature")
        elif isinstance(payload, messages.Decide) and by != HOST:
            consent = messages.consent(coalition, by, written)
            is_signed = self.board.people[by].owner.has_signed(consent, payload.consent_sig)
            allow(
                is_signed,
                "`consent_sig` is not the owner's signature. Use the key that approved the join.",
                "bad_signature",
            )

    def _check_stage(self, envelope: Envelope, name: str, payload: object) -> None:
        stage, passes = self.board.stage, True
        if name == "join" or stage is Stage.DISSOLVE:
            passes = name == "leave" or stage <= Stage.GATHER
        elif stage is Stage.GERMINATE:
            is_answer = isinstance(payload, messages.Decide) and payload.subject.kind == "charter"
            passes = is_answer or name in ("leave", "charter", "need", "remove", "dissolve", "tool")
        allow(passes, f"The stage is {stage.name.lower()}, which takes no `{name}`.", "stage_mismatch")

    def _rule(self, event: Event[Any], name: str, author: Card, role: str | None) -> Rule:
        if not self.records:
            return steering.tool  # the board was made from this very charter
        if name == "join" and event.by != HOST:
            return partial(working.join, card=author, role=role)
        rules = _HOSTS if event.by == HOST else _MEMBERS
        allow(name in rules, f"`{name}` is not taken from {'the host' if event.by == HOST else 'a member'}.")
        if isinstance(event.payload, messages.Say) and event.payload.re:
            allow(event.payload.re in self._places, "`re` names no logged event.")
        return rules[name]

    def _check_room(self, by: str, name: str, size: int) -> None:
        for payer, (events_max, bytes_max) in {None: IN_ALL_MAX, by: FOR_A_MEMBER_MAX}.items():
            if payer != HOST and name not in ("leave", "remove", "dissolve"):
                has_room = self._events[payer] < events_max and self._bytes[payer] + size <= bytes_max
                allow(
                    has_room, f"The log has no more room{f' for {payer}' * bool(payer)}.", "budget_exhausted"
                )


def _envelope_of(record: Any) -> Json:
    if not isinstance(record, dict) or not isinstance(envelope := record.get("envelope"), dict):
        raise ValueError("A record is an object with an `envelope`.")
    return envelope
