"""Noticing that one AID is live on two nodes, by heartbeats that they leave under its key in the DHT.

A record cannot show that its author is still running, since holders keep it and anyone may replay it. So each
heartbeat has a new nonce, and repeats the latest nonces of the other nodes. A heartbeat that repeats one of
ours was signed after we made that nonce. The nodes need no path to each other, so NAT makes no difference.

`a2al._runtime.directory.duplicates` drives a `DuplicateDetector` for each agent.
"""

from contextlib import suppress
from random import Random
from typing import Self

from attrs import frozen

from a2al.core import cbor
from a2al.core.backoff import Backoff
from a2al.core.bounded import LruCache
from a2al.core.dht.records import Record
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant, Machine, earliest

HEARTBEAT_TYPE = 0x83  # among the types of notes, which every holder takes and pushes to subscribers
HEARTBEAT_TTL_S = 600  # enough for clocks that are five minutes apart
HEARTBEAT_BACKOFF = Backoff(first_s=2.0, max_s=20.0)
HEARTBEAT_GAP_MIN_S = 0.5
CHECK_S = 45.0  # for which another node is looked for, in which it renews its subscription at least once
PROOF_LASTS_S = 75.0  # from when we made the nonce that the other node repeated
OTHERS_MAX = 8
ADDRESS_MAX = 100  # characters
_ID_BYTES = 8


@frozen
class Heartbeat:
    """The payload of a heartbeat record.

    Attributes:
        run: A random id of the sender for as long as it runs. A copied data folder has the same node key.
        nonce: Random bytes that are new in this heartbeat.
        echoes: The latest nonce of each other node that the sender has heard.
        address: The `host:port` that the sender publishes, or empty.
    """

    run: bytes
    nonce: bytes
    echoes: tuple[bytes, ...]
    address: str

    def encode(self, aid: AID) -> bytes:
        parties = {1: bytes(aid), 2: bytes(aid)}  # holders check these two, as for a note
        return cbor.encode(parties | {16: self.run, 17: self.nonce, 18: list(self.echoes), 19: self.address})

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        fields = cbor.Fields.decode(payload)
        address = fields.get(19, str, "")
        if len(address) > ADDRESS_MAX or not address.isprintable():
            raise Malformed("the heartbeat's address cannot be shown")
        return cls(
            fields.sized(16, _ID_BYTES), fields.sized(17, _ID_BYTES), tuple(fields.items(18, bytes)), address
        )


@frozen
class SendHeartbeat:
    """Search for heartbeats and give them to `handle_heartbeat`. Then post what `sign_heartbeat` returns."""


@frozen
class DuplicateSeen:
    """Another node, which publishes this address, has proved that it runs the agent too."""

    address: str


@frozen
class CheckEnded:
    """No other node answers for the agent, or none does any longer."""


DuplicateOutput = SendHeartbeat | DuplicateSeen | CheckEnded


class DuplicateDetector(Machine[DuplicateOutput]):
    """The machine that finds out whether another node is running one of our agents.

    It is silent until it sees a record of the agent's that this node did not sign. It then sends heartbeats
    for `CHECK_S`, and for as long as another node proves that it hears them.
    """

    def __init__(self, random: Random) -> None:
        self._random = random
        self._run = b""  # made with the first heartbeat
        self._nonces: dict[bytes, float] = {}  # ours, each with when it was made
        self._others: LruCache[bytes, tuple[int, bytes]] = LruCache(OTHERS_MAX)  # a seq and a nonce, by run
        self._endpoint_seq = 0  # of the latest endpoint record that began a check
        self._latest_seq = 0  # of any node's heartbeat
        self._latest_timestamp = 0
        self._ends_at: float | None = None  # None while there is no check
        self._send_at: float | None = None
        self._sent_count = 0
        self._next_allowed_at = 0.0
        self._is_sending = False
        self._seen: list[DuplicateOutput] = []

    @property
    def deadline(self) -> float | None:
        return None if self._is_sending else earliest(self._send_at, self._ends_at)

    def handle_overwritten(self, seq: int, now: Instant) -> None:
        """An endpoint record with this `seq`, which we did not sign, has taken the place of ours."""
        if seq > self._endpoint_seq:
            self._endpoint_seq = seq
            self._begin_check(now.mono)

    def handle_heartbeat(self, record: Record, now: Instant) -> None:
        """Take a heartbeat that a current key of the agent has signed. It may be our own, or a repeat."""
        with suppress(Malformed):
            self._take(Heartbeat.decode(record.payload), record, now.mono)

    def sign_heartbeat(self, signer: Signer, address: str, now: Instant) -> Record:
        """Make the record for a `SendHeartbeat`, and plan the next."""
        self._is_sending = False
        self._send_at = now.mono + HEARTBEAT_BACKOFF.delay_s(self._sent_count)
        self._sent_count += 1
        self._next_allowed_at = now.mono + HEARTBEAT_GAP_MIN_S
        self._run = self._run or self._random.randbytes(_ID_BYTES)
        nonce = self._random.randbytes(_ID_BYTES)
        self._nonces = {one: at for one, at in self._nonces.items() if now.mono < at + PROOF_LASTS_S}
        self._nonces[nonce] = now.mono
        echoes = tuple(echo for _, (_, echo) in self._others.items())
        payload = Heartbeat(self._run, nonce, echoes, address[:ADDRESS_MAX]).encode(signer.aid)
        # Holders keep a key's four latest, so the node with the slower clock must not date its own earlier.
        timestamp = max(int(now.wall), self._latest_timestamp)
        self._latest_seq = max(int(now.wall * 1e9), self._latest_seq + 1)
        return Record.sign(
            signer, HEARTBEAT_TYPE, payload, seq=self._latest_seq, timestamp=timestamp, ttl_s=HEARTBEAT_TTL_S
        )

    def drain(self, now: Instant) -> list[DuplicateOutput]:
        outputs, self._seen = self._seen, []
        if self._ends_at is None or self._is_sending:
            return outputs
        if now.mono >= self._ends_at:
            self._ends_at = None
            self._send_at = None
            self._latest_timestamp = 0
            outputs.append(CheckEnded())
        elif self._send_at is not None and now.mono >= self._send_at:
            self._is_sending = True
            outputs.append(SendHeartbeat())
        return outputs

    def _take(self, heartbeat: Heartbeat, record: Record, now: float) -> None:
        known = self._others.get(heartbeat.run)
        if heartbeat.run == self._run or (known and record.seq <= known[0]):
            return
        self._others.put(heartbeat.run, (record.seq, heartbeat.nonce))
        self._latest_seq = max(self._latest_seq, record.seq)
        self._latest_timestamp = max(self._latest_timestamp, record.timestamp)
        made_at = max((self._nonces[one] for one in heartbeat.echoes if one in self._nonces), default=None)
        is_proof = made_at is not None and now < made_at + PROOF_LASTS_S
        if not known or not is_proof or self._ends_at is None:  # the other node is waiting to hear from us
            self._begin_check(now)
        if made_at is not None and is_proof:
            self._ends_at = max(self._ends_at or now, made_at + PROOF_LASTS_S)
            self._seen.append(DuplicateSeen(heartbeat.address))

    def _begin_check(self, now: float) -> None:
        if self._ends_at is None:
            self._sent_count = 0
        self._ends_at = max(self._ends_at or now, now + CHECK_S)
        self._send_at = max(now, self._next_allowed_at)
