"""The rule that says whether to take a letter which has arrived from a verified sender and is no repeat."""

from collections.abc import Callable, Mapping, Sequence

from attrs import Factory, evolve, frozen

from a2al.core.messages import routes
from a2al.core.messages.contacts import BY_PEER, ContactState, Transition
from a2al.core.messages.letters import (
    MESSAGE_KINDS,
    NOTE_BYTES_MAX,
    Letter,
    LetterKind,
    LetterReceipt,
    LetterVerdict,
)
from a2al.core.messages.routes import Route

# The quotas of an inbox count the messages that are not done. See `charge`.
OVERHEAD_BYTES = 256
SENDER_BYTES_MAX = 64 * 2**20
ORIGIN_BYTES_MAX = 64 * 2**20  # of strangers, by way of holders; up to a quarter more when it is nearer
STRANGERS_BYTES_MAX = 256 * 2**20  # all who are not contacts
INBOX_BYTES_MAX = 2**30
MESSAGE_CHARGE_MAX = NOTE_BYTES_MAX + 4096

SKEW_S = 60  # allowed between two clocks, before a contact action counts as stale


@frozen
class RequestChecks:
    """What has been checked of a contact request. `invite` is the verdict on its token, if it has one."""

    has_work: bool
    invite: LetterVerdict | None


@frozen
class InboxUsage:
    """The bytes in an inbox, by each account that a new message would be charged to."""

    sender: int = 0
    total: int = 0
    strangers: int = 0
    origins: Mapping[str, int] = Factory(dict)


@frozen
class IntakeFacts:
    """What `decide` needs to know of a letter's sender and of the inbox.

    Attributes:
        state: The sender's state as a contact.
        changed_at: When that state last changed, in Unix time.
        denied: Whether the agent's access rules deny the sender.
        usage: How full the inbox is.
        route: How the letter came. It is empty for a sender on our own node.
        may_be_stale: Whether it came as one of a2ald's notes, which arrive in any order.
        request: The checks of a contact request, if the letter is one.
    """

    state: ContactState
    changed_at: float
    denied: bool
    usage: InboxUsage
    route: Route = ()
    may_be_stale: bool = False
    request: RequestChecks | None = None


def decide(facts: IntakeFacts, letter: Letter) -> Transition:
    """Return the verdict on the letter, and what it does to its sender's state."""
    state = facts.state
    transition = BY_PEER.get((ContactState.BLOCKED if facts.denied else state, letter.kind))
    if transition is None:
        return Transition(state, verdict=LetterVerdict.DENIED)
    if facts.denied:  # it is answered as a blocked peer is, and its state stays
        return Transition(state, verdict=transition.verdict)
    if letter.kind in MESSAGE_KINDS:
        if _has_space(facts, charge(letter.body, letter.attachment, letter.headers)):
            return transition
        return Transition(state, verdict=LetterVerdict.LATER)
    if facts.may_be_stale and letter.sent_at_ms / 1000 < facts.changed_at - SKEW_S:
        return Transition(state)  # a later action has overtaken it
    if letter.kind is LetterKind.REQUEST:
        assert facts.request is not None
        return _decide_request(state, facts.request, transition)
    return transition


def cut_receipts(receipts: Sequence[LetterReceipt], is_ready: Callable[[str], bool]) -> list[LetterReceipt]:
    """End the receipts at the first letter whose id is not ready, and tell its sender to try that later."""
    for index, receipt in enumerate(receipts):
        if not is_ready(receipt.id):
            return [*receipts[:index], LetterReceipt(receipt.id, LetterVerdict.LATER)]
    return list(receipts)


def charge(body: bytes, attachment: str | None = None, headers: str | None = None) -> int:
    """The bytes that a message counts as: its body, its reference to a file, its headers and the overhead."""
    return len(body) + len((attachment or "").encode()) + len((headers or "").encode()) + OVERHEAD_BYTES


def file_charge(size: int) -> int:
    """The bytes that a file which comes as pieces counts as, from its first piece on."""
    return size + OVERHEAD_BYTES


def has_space_for_file(facts: IntakeFacts, size: int, *, is_optional: bool) -> bool:
    """Whether a file fits, with space left for a message. Else files alone could fill an inbox for good.

    One that its sender can still be asked for must leave half of each account to messages and other files.
    """
    if is_optional and not _fits_in_half(facts, file_charge(size)):
        return False
    return _has_space(facts, file_charge(size) + MESSAGE_CHARGE_MAX)


def judge_entries(facts: IntakeFacts, size: int, *, has_joined: bool) -> LetterVerdict:
    """Return the verdict on a letter of entries that counts as so many bytes.

    A room's own rules say who may write to it, as they do for a sync stream. What is kept for a room that the
    agent has not joined never leaves by its user's doing, so it may fill only half of each account.
    """
    if has_joined:
        return LetterVerdict.TAKEN if _has_space(facts, size) else LetterVerdict.LATER
    if facts.denied or facts.state is ContactState.BLOCKED:
        return LetterVerdict.DENIED
    return LetterVerdict.TAKEN if _fits_in_half(facts, size) else LetterVerdict.NO_SPACE


def _fits_in_half(facts: IntakeFacts, size: int) -> bool:
    usage = facts.usage
    origins = {account: 2 * used for account, used in usage.origins.items()}
    doubled = InboxUsage(2 * usage.sender, 2 * usage.total, 2 * usage.strangers, origins)
    return _has_space(evolve(facts, usage=doubled), 2 * size)


def _has_space(facts: IntakeFacts, size: int) -> bool:
    usage = facts.usage
    free = [SENDER_BYTES_MAX - usage.sender, INBOX_BYTES_MAX - usage.total]
    if facts.state is not ContactState.MUTUAL:
        free.append(STRANGERS_BYTES_MAX - usage.strangers)
        if facts.route:
            free.append(
                routes.free_bytes(facts.route, usage.origins, ORIGIN_BYTES_MAX, ORIGIN_BYTES_MAX // 16)
            )
    return size <= min(free)


def _decide_request(state: ContactState, checks: RequestChecks, without_invite: Transition) -> Transition:
    if not checks.has_work and state in (ContactState.NONE, ContactState.BLOCKED):
        return Transition(state, verdict=LetterVerdict.NEEDS_WORK)
    if checks.invite is None or state is ContactState.BLOCKED:
        return without_invite
    if checks.invite is LetterVerdict.ADMITTED:
        return Transition(ContactState.MUTUAL, LetterKind.ACCEPT, LetterVerdict.ADMITTED)
    return Transition(state, verdict=checks.invite)
