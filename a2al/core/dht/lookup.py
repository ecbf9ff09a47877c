"""The walk towards a key: ask the closest nodes known until none of them knows a closer one."""

from collections.abc import Callable, Iterable
from itertools import islice

from a2al.core.addresses import Address, may_follow, scope
from a2al.core.dht.messages import Contact, FindNode, FindValue, Nodes, Values
from a2al.core.dht.requests import Progress, Request, Requests
from a2al.core.dht.routing import RoutingTable
from a2al.core.machine import Instant

PARALLEL = 3
ASKED_MAX = 128
CANDIDATES_MAX = 256


class Lookup:
    """Slow nodes are walked around, so the dead cost little; a late answer still counts.

    `notify` is called after each change, with the request that changed.
    """

    def __init__(
        self,
        requests: Requests,
        table: RoutingTable,
        question: FindNode | FindValue,
        width: int,
        notify: Callable[[Request, Instant], None],
    ) -> None:
        self._requests = requests
        self._question = question
        self._target = int.from_bytes(question.key)
        self._width = width
        self._notify = notify
        # The whole contact is the key, so that a false address for a node does not hide its true one.
        self._candidates: dict[Contact, Request | None] = {}
        self._asked: list[Request] = []
        self._stopped = False
        known = table.closest(question.key, ASKED_MAX // 2)
        self._learn(known or table.closest(question.key, width, failing_too=True))

    @property
    def settled(self) -> bool:
        """Whether the closest nodes that are not slow have all answered, or nobody will."""
        progress = [self._progress(contact) for contact in self._shortlist()]
        return self.exhausted or (bool(progress) and all(item is Progress.ANSWERED for item in progress))

    @property
    def exhausted(self) -> bool:
        return not any(request.pending for request in self._asked)

    def answered(self) -> list[Contact]:
        """The nodes that have answered, closest first."""
        return [contact for contact in self._candidates if self._progress(contact) is Progress.ANSWERED]

    def advance(self, now: Instant) -> None:
        while len(self._asked) < ASKED_MAX:
            shortlist = self._shortlist()
            progress = [request.progress for request in self._asked]
            # Few are asked at once only while that saves asking: not at the key, and not among the dead.
            arrived = bool(shortlist) and self._progress(shortlist[0]) is Progress.ANSWERED
            parallel = self._width if arrived or Progress.SLOW in progress else PARALLEL
            contact = next((contact for contact in shortlist if self._candidates[contact] is None), None)
            if contact is None or progress.count(Progress.ASKED) >= parallel:
                return
            self._candidates[contact] = self._ask(contact, now)

    def widen(self, width: int, others: Iterable[Address], now: Instant) -> None:
        """Ask more of the closest nodes, and these others wherever they lie."""
        self._width = width
        self.advance(now)
        asked = {request.send.address for request in self._asked}
        for address in others:
            if address not in asked:
                self._ask(address, now)

    def stop(self) -> None:
        self._stopped = True

    def _ask(self, peer: Contact | Address, now: Instant) -> Request:
        self._asked.append(request := self._requests.ask(peer, self._question, now, self._handle_progress))
        return request

    def _handle_progress(self, request: Request, now: Instant) -> None:
        if self._stopped:
            return
        if request.replier:
            self._learn([request.replier])
        if request.reply and request.replier:
            assert isinstance(request.reply.body, Nodes | Values)
            self._candidates[request.replier] = request
            informant = scope(request.replier.address[0])
            self._learn(c for c in request.reply.body.contacts if may_follow(c.address, informant))
        self.advance(now)
        self._notify(request, now)

    def _learn(self, contacts: Iterable[Contact]) -> None:
        if new := [c for c in contacts if c not in self._candidates and c.aid != self._requests.aid]:
            ordered = sorted([*self._candidates, *new], key=lambda contact: contact.place ^ self._target)
            self._candidates = {
                contact: self._candidates.get(contact) for contact in ordered[:CANDIDATES_MAX]
            }

    def _shortlist(self) -> list[Contact]:
        hopeful = (c for c in self._candidates if self._progress(c) not in (Progress.SLOW, Progress.FAILED))
        return list(islice(hopeful, self._width))

    def _progress(self, contact: Contact) -> Progress | None:
        request = self._candidates[contact]
        return None if request is None else request.progress
