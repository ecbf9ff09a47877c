"""The log: who may write to it, the order of the checks, and the hashes and receipts that fix it.

A record is `{"envelope": ...}`. The first, and each `join`, also has its sender's `"card"`, so that a log can
be checked with nothing else at hand.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from attrs import frozen

from a2al._app_support import canonical_json
from a2al.coalition._errors import HostFaulty, Refused
from a2al.coalition._rules import cards, messages, transitions, values
from a2al.coalition._rules.cards import Card
from a2al.coalition._rules.messages import HOST, HOST_FIELDS, Envelope, LogEvent, without
from a2al.coalition._rules.state import Effect, LogState, Stage, require
from a2al.coalition._rules.transitions import HOST_RULES, MEMBER_RULES, Rule
from a2al.coalition._rules.values import Json
from a2al.coalition._rules.view import State, view


class Capacity(NamedTuple):
    """How much of the log may be filled."""

    events: int
    size_bytes: int


# Leaving, removing and dissolving are always allowed.
FOR_A_MEMBER_MAX = Capacity(events=5000, size_bytes=8 * 2**20)
IN_ALL_MAX = Capacity(events=100_000, size_bytes=128 * 2**20)
# The refusals that come after `scope_violation` in the draft's order.
_AFTER_SCOPE = "deadline_exceeded", "stale_subject", "budget_exhausted"


@frozen
class CheckedEvent:
    """An event that has passed every check. It may be appended, so long as nothing else is first."""

    record: Json
    hash: str
    size: int
    event: LogEvent[Any]
    effect: Effect


class Chain:
    """A coalition's log in memory, with its hashes and the state that it has established.

    A host calls `check`, stores the record, and then calls `append`. A member calls `take`, which does both
    to a record that the host has logged.

    `card` is the host's, and `charter` its first envelope, which is then taken like any other.
    """

    def __init__(self, card: Any, charter: Json, now: float) -> None:
        envelope, _, payload = messages.read(charter)
        if (
            not isinstance(payload, messages.Charter)
            or payload.revision != 1
            or envelope.on_behalf_of != HOST
        ):
            raise Refused("A log begins with the host's charter, at revision 1.", "stage_mismatch")
        self.host = cards.read(card, envelope.sender, "host", now)
        self.log_state = LogState(envelope.coalition_id, payload, envelope.payload["deadline"])
        self.records: list[Json] = []
        self.first_extension: int | None = None  # the `seq` from which the draft's rules are not enough
        self.clock = now  # expiry has been applied up to here, so no later event may be dated before it
        origin = {"coalition_id": envelope.coalition_id, "host_card_url": envelope.sender}
        origin["created_at"] = envelope.payload["created_at"]
        self.hashes = [canonical_json.digest(origin)]  # by `seq`
        self._seqs: dict[str, int] = {}  # by the event's id
        # What each participant has logged, and under None what all have.
        self._events = Counter[str | None]()
        self._bytes = Counter[str | None]()

    @classmethod
    def begun_by(cls, record: Any) -> "Chain":
        """Make a chain from a log's first record, or raise `HostFaulty`."""
        try:
            envelope = _envelope_of(record)
            chain = cls(
                record.get("card"), without(envelope, *HOST_FIELDS), values.seconds(envelope.get("ts"))
            )
        except (Refused, ValueError) as error:
            raise HostFaulty(f"The log does not begin as it must. {error}") from None
        chain.take(record)
        return chain

    @classmethod
    def of(cls, log: Iterable[Any]) -> "Chain":
        """Check a whole log, or raise `HostFaulty`."""
        records = iter(log)
        chain = cls.begun_by(next(records, None))
        for record in records:
            chain.take(record)
        return chain

    def find(self, event_id: str) -> Json | None:
        return self.records[self._seqs[event_id] - 1]["envelope"] if event_id in self._seqs else None

    def repeated(self, given: Json) -> int | None:
        """The `seq` of the event that this is a copy of, if any. Another use of its id raises `Refused`."""
        id = given.get("event_id")
        logged = self.find(id) if isinstance(id, str) else None
        if not logged:
            return None
        first = canonical_json.encode(without(logged, *HOST_FIELDS))
        again = canonical_json.encode(without(given, *HOST_FIELDS))
        require(first == again, "This event's id has been used for another.", "duplicate_mismatch")
        return self._seqs[logged["event_id"]]

    def check(self, given: Json, ts: str, card: Any = None, role: str | None = None) -> CheckedEvent:
        """Check an envelope as the next event, dated `ts`. Raise the first `Refused` in the draft's order.

        Even if it is refused, what was due by then has expired. `card` and `role` are those of a joiner's
        seat.
        """
        now = values.seconds(ts)
        self.clock = now
        self.log_state.expire(now)
        envelope, name, payload = messages.read(given)
        logged = {**given, "seq": len(self.records) + 1, "ts": ts, "prev_hash": self.hashes[-1]}
        content = canonical_json.encode(logged)
        size = len(content)
        limit = messages.ENVELOPE_BYTES_MAX
        require(size <= limit, f"The envelope is {size} bytes and the limit is {limit}.", "schema_invalid")
        cause = envelope.causation_id
        require(not cause or cause in self._seqs, "`causation_id` names no logged event.", "schema_invalid")
        author = self._author(envelope, name, card, now)
        require(
            author.key.has_signed(without(given, "sig"), envelope.sig), "`sig` is wrong.", "bad_signature"
        )
        self._check_owner(envelope, payload)
        self._check_stage(envelope, name, payload)
        event = LogEvent(
            envelope.event_id, logged["seq"], now, envelope.on_behalf_of, payload, envelope.payload
        )
        try:
            rule = self._rule(event, name, author, role)
            effect = rule(self.log_state, event)
            self._check_capacity(event.by, name, size)
        except Refused as refusal:
            if envelope.scope.is_everyone or refusal.code not in _AFTER_SCOPE:
                raise
        require(envelope.scope.is_everyone, "Only the scope `coalition` is supported.", "scope_violation")
        record = {"envelope": logged}
        if name == "join" or not self.records:
            record["card"] = card
        return CheckedEvent(record, hashlib.sha256(content).hexdigest(), size, event, effect)

    def append(self, checked: CheckedEvent) -> None:
        """Add an event that has just been checked, and apply its effect."""
        envelope = checked.record["envelope"]
        checked.effect()
        self.log_state.update_stage()
        self.records.append(checked.record)
        self.hashes.append(checked.hash)
        self._seqs[envelope["event_id"]] = len(self.records)
        if not self.first_extension and messages.uses_extension(envelope):
            self.first_extension = len(self.records)
        for sender in (None, envelope["on_behalf_of"]):
            self._events[sender] += 1
            self._bytes[sender] += checked.size

    def take(self, record: Any) -> None:
        """Append a record that a host says it has logged, or raise `HostFaulty`."""
        seq = len(self.records) + 1
        try:
            logged = _envelope_of(record)
            has_next_seq = logged.get("seq") == seq and logged["seq"] is not True  # since True == 1
            if not has_next_seq or logged.get("prev_hash") != self.hashes[-1]:
                raise ValueError("It does not follow the one before it.")
            if values.seconds(logged.get("ts")) < self.clock:
                raise ValueError("It is dated before the one before it.")
            if self.repeated(logged):
                raise ValueError("It is in the log twice.")
            checked = self.check(without(logged, *HOST_FIELDS), logged["ts"], record.get("card"))
        except (Refused, ValueError) as error:
            raise HostFaulty(f"The host's event {seq} breaks the rules. {error}") from None
        self.append(checked)

    def read_receipt(self, given: Any) -> messages.Receipt:
        """Parse a receipt that this log's host has signed, or raise `HostFaulty`."""
        try:
            envelope, _, payload = messages.read(given)
            if isinstance(payload, messages.Receipt) and payload.coalition_id == self.log_state.coalition_id:
                require(self.host.key.has_signed(without(given, "sig"), envelope.sig), "`sig` is wrong.")
                return payload
            raise ValueError("It is of another kind, or of another coalition.")
        except (Refused, ValueError) as error:
            raise HostFaulty(f"This is no receipt of the host of this log. {error}") from None

    def confirm(self, receipt: messages.Receipt) -> None:
        """Raise `HostFaulty` unless the log has the very event that the receipt is for."""
        seq = receipt.seq
        if seq > len(self.records):
            raise HostFaulty(f"The log ends at event {len(self.records)}, and the host has signed for {seq}.")
        if self.hashes[seq] != receipt.head_hash:
            raise HostFaulty(
                f"The host has signed for another event {seq}: it has rewritten or forked the log."
            )

    def state(self, viewer: str | None, now: float, labels: Mapping[str, str]) -> State:
        return view(self.log_state, viewer, max(now, self.clock), labels)

    def _author(self, envelope: Envelope, name: str, card: Any, now: float) -> Card:
        """Find the card whose key must have signed this envelope."""
        by = envelope.on_behalf_of
        found = None
        if by == HOST:
            found = self.host
        elif self.log_state.is_present(by):
            found = self.log_state.participants[by].card
        elif name == "join" and card is not None and values.PARTICIPANT.fullmatch(by):
            try:
                found = cards.read(card, envelope.sender, "member", now)
            except Refused as refusal:
                raise Refused(str(refusal), "bad_signature") from None
        if not found or (found.url, self.log_state.coalition_id) != (envelope.sender, envelope.coalition_id):
            message = f"The sender is not {by!r} of this coalition, or has left or been removed."
            raise Refused(message, "unknown_participant")
        return found

    def _check_owner(self, envelope: Envelope, payload: object) -> None:
        """Check the owner's signature, which a `join` and a `decide` have besides the agent's."""
        coalition = envelope.coalition_id
        by = envelope.on_behalf_of
        written = envelope.payload
        if isinstance(payload, messages.Join):
            proof = messages.owner_proof(coalition, by, payload.card_url, written["owner_key"])
            is_signed = payload.owner_key.key.has_signed(proof, payload.owner_proof)
            require(is_signed, "`owner_proof` is not the owner's signature.", "bad_signature")
        elif isinstance(payload, messages.Decide) and by != HOST:
            consent = messages.consent(coalition, by, written)
            is_signed = self.log_state.participants[by].owner.has_signed(consent, payload.consent_sig)
            require(
                is_signed,
                "`consent_sig` is not the owner's signature. Use the key that approved the join.",
                "bad_signature",
            )

    def _check_stage(self, envelope: Envelope, name: str, payload: object) -> None:
        stage = self.log_state.stage
        passes = True
        if name == "join" or stage is Stage.DISSOLVE:
            passes = name == "leave" or stage <= Stage.GATHER
        elif stage is Stage.GERMINATE:
            is_answer = isinstance(payload, messages.Decide) and payload.subject.kind == "charter"
            passes = is_answer or name in ("leave", "charter", "need", "remove", "dissolve", "tool")
        require(passes, f"The stage is {stage.name.lower()}, which takes no `{name}`.", "stage_mismatch")

    def _rule(self, event: LogEvent[Any], name: str, author: Card, role: str | None) -> Rule:
        if not self.records:
            return transitions.no_change  # the state was made from this very charter
        if name == "join" and event.by != HOST:
            return partial(transitions.join, card=author, role=role)
        rules = HOST_RULES if event.by == HOST else MEMBER_RULES
        require(
            name in rules, f"`{name}` is not taken from {'the host' if event.by == HOST else 'a member'}."
        )
        if isinstance(event.payload, messages.Say) and event.payload.re:
            require(event.payload.re in self._seqs, "`re` names no logged event.")
        return rules[name]

    def _check_capacity(self, by: str, name: str, size: int) -> None:
        if name in ("leave", "remove", "dissolve"):
            return
        require(self._fits(None, size, IN_ALL_MAX), "The log is full.", "budget_exhausted")
        if by != HOST:
            require(
                self._fits(by, size, FOR_A_MEMBER_MAX),
                f"The log takes no more from {by}.",
                "budget_exhausted",
            )

    def _fits(self, by: str | None, size: int, capacity: Capacity) -> bool:
        events_max, bytes_max = capacity
        return self._events[by] < events_max and self._bytes[by] + size <= bytes_max


def _envelope_of(record: Any) -> Json:
    envelope = record.get("envelope") if isinstance(record, dict) else None
    if not isinstance(envelope, dict):
        raise ValueError("A record is an object with an `envelope`.")
    return envelope
