"""Watching keys: staying subscribed at a few of each one's holders, so that news is pushed to us."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

from a2al.core.dht.messages import Contact, FindValue, Values
from a2al.core.dht.outputs import MailWaiting, Output, RecordPushed, RespondingNode, mailboxes
from a2al.core.dht.records import Verified, Verifier
from a2al.core.dht.requests import Request, Requests
from a2al.core.dht.routing import RoutingTable
from a2al.core.errors import Malformed
from a2al.core.machine import Instant

HOLDERS = 2  # of the closest nodes, and as many of the first mailboxes
RENEW_AFTER_S = 30.0  # a subscription lasts 60 s, and a tick comes every 20
RENEWED_AT_ONCE_MAX = 64  # keys


class Subscriptions:
    def __init__(
        self, requests: Requests, table: RoutingTable, verifier: Verifier, outputs: list[Output]
    ) -> None:
        self._requests = requests
        self._table = table
        self._verifier = verifier
        self._outputs = outputs
        self._holders: dict[bytes, list[Contact]] = {}
        self._renewed_at: dict[bytes, float] = {}  # the longest ago first

    def __contains__(self, key: bytes) -> bool:
        return key in self._holders

    def add(self, key: bytes, now: Instant) -> None:
        self._holders[key], self._renewed_at[key] = [], now.mono

    def remove(self, key: bytes) -> None:
        del self._holders[key], self._renewed_at[key]

    def handle_record(self, verified: Verified) -> None:
        if verified.key in self and not self._verifier.is_superseded(verified):
            self._outputs.append(RecordPushed(verified.key, verified))

    def handle_mail(self, key: bytes) -> None:
        if key in self:
            self._outputs.append(MailWaiting(key))

    def handle_answerers(self, key: bytes, answerers: Sequence[RespondingNode], now: Instant) -> None:
        """A search has shown who holds the key."""
        if key in self:
            chosen = [*answerers[:HOLDERS], *mailboxes(answerers)[:HOLDERS]]
            before, self._holders[key] = self._holders[key], list(dict.fromkeys(a.contact for a in chosen))
            self._subscribe(key, [holder for holder in self._holders[key] if holder not in before], now)

    def handle_tick(self, now: Instant) -> None:
        for key, renewed_at in list(islice(self._renewed_at.items(), RENEWED_AT_ONCE_MAX)):
            if now.mono - renewed_at >= RENEW_AFTER_S:
                del self._renewed_at[key]
                self._renewed_at[key] = now.mono
                self._subscribe(key, self._holders[key] or self._table.closest(key, HOLDERS), now)

    def _subscribe(self, key: bytes, holders: Sequence[Contact], now: Instant) -> None:
        # a2ald subscribes us only if its reply holds a record, so we ask for every type.
        for holder in holders:
            self._requests.ask(holder, FindValue(key, subscribe=True), now, partial(self._handle_reply, key))

    def _handle_reply(self, key: bytes, request: Request, now: Instant) -> None:
        if request.reply and isinstance(values := request.reply.body, Values):
            for record in values.records:
                with suppress(Malformed):
                    self.handle_record(self._verifier.verify_answer(key, record, request.send.address, now))
            if values.has_parcels:
                self.handle_mail(key)
        elif not request.pending and key in self:
            self._holders[key] = [holder for holder in self._holders[key] if holder != request.expected]
