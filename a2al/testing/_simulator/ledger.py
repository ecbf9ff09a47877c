"""What every agent was promised and what it saw, kept outside the nodes, and the invariants over that."""

from collections import Counter
from random import Random

from attrs import Factory, define

from a2al import AID, Entry, Message, ObjectRef


class Violation(AssertionError):
    """The nodes broke a promise."""


def require(condition: object, promise: str) -> None:
    if not condition:
        raise Violation(promise)


@define
class Deed:
    """A message, call or entry. It has an `id` once its node has said that it is safe."""

    number: int
    kind: str
    author: AID
    recipient: AID | None
    body: bytes
    file: bytes | None = None
    id: str | None = None
    is_acknowledged: bool = False
    seen_as: str | None = None
    seen_in: set[object] = Factory(set)  # the runs of its recipient that were handed it
    is_done: bool = False
    ref: ObjectRef | None = None
    is_fetched: bool = False

    def __str__(self) -> str:
        return f"{self.kind} {self.number}"


class Ledger:
    """`counts` says what a run really reached."""

    def __init__(self, random: Random) -> None:
        self.deeds: list[Deed] = []
        self.counts: Counter[str] = Counter()
        self._random = random
        self._latest: dict[tuple[AID, AID], Deed] = {}

    def begin(self, kind: str, author: AID, recipient: AID | None, size: int, file_size: int = 0) -> Deed:
        """Its body names it, so that whatever arrives can be traced."""
        body = f"{len(self.deeds)} ".encode().ljust(size, b".")
        file = self._random.randbytes(file_size) if file_size else None
        self.deeds.append(deed := Deed(len(self.deeds), kind, author, recipient, body, file))
        return deed

    def messages(self) -> list[Deed]:
        return [deed for deed in self.deeds if deed.kind in ("note", "chat")]

    def trace(self, kind: str, body: bytes, author: AID, recipient: AID | None) -> Deed:
        number = body.partition(b" ")[0]
        require(number.isdigit() and int(number) < len(self.deeds), f"a {kind} came that nobody sent")
        deed = self.deeds[int(number)]
        require((deed.kind, deed.body) == (kind, body), f"{deed} arrived altered")
        require(deed.author == author, f"{deed} was said to be from {author}, who did not send it")
        require(deed.recipient == recipient, f"{deed} reached another agent than its recipient")
        return deed

    def see_message(self, message: Message, recipient: AID, run: object) -> Deed:
        deed = self.trace(message.channel, message.body, message.sender, recipient)
        require(not deed.is_done, f"{deed} came back after it was done")
        require(run not in deed.seen_in and deed.seen_as in (None, message.id), f"{deed} came twice")
        require(deed.id in (None, message.id), f"{deed} has another id than its delivery")
        if deed.seen_as is None:
            latest = self._latest.get((deed.author, recipient))
            require(latest is None or latest.number < deed.number, f"{deed} came after {latest}")
            self._latest[deed.author, recipient] = deed
        self.counts["messages taken again" if deed.seen_as else "messages"] += 1
        deed.seen_as, deed.ref = message.id, message.file
        deed.seen_in.add(run)
        return deed

    def see_call(self, body: bytes, caller: AID, callee: AID) -> None:
        deed = self.trace("call", body, caller, callee)
        require(not deed.is_done, f"{deed} ran twice")
        deed.is_done = True

    def see_entry(self, entry: Entry, run: object) -> None:
        deed = self.trace("entry", entry.body, entry.author, None)
        require(entry.verified and deed.id in (None, entry.id), f"{deed} is unverified, or has another id")
        require(run not in deed.seen_in, f"{deed} was followed twice")
        deed.seen_in.add(run)
