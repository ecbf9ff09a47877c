"""The rule for a letter that has arrived from a verified sender, and is not a repeat."""

from attrs import frozen

from a2al.core.messages.letters import MESSAGES, Kind, Letter, Verdict
from a2al.core.messages.roster import THEIRS, ContactState, Move

# Of messages that are not done. Each counts as its body, its reference to a file and the overhead.
OVERHEAD_BYTES = 256
SENDER_BYTES_MAX = 64 * 2**20
STRANGERS_BYTES_MAX = 256 * 2**20  # with this much in the inbox, only contacts may add to it
INBOX_BYTES_MAX = 2**30
SKEW_S = 60


@frozen
class Inquiry:
    """What is known of a request. `invite` is the verdict on the token that it shows, if it shows one."""

    has_work: bool
    invite: Verdict | None


@frozen
class View:
    """`may_be_stale` is for a2ald's notes, which come in any order."""

    state: ContactState
    changed_at: float
    denied: bool
    sender_bytes: int
    inbox_bytes: int
    may_be_stale: bool = False
    inquiry: Inquiry | None = None


def decide(view: View, letter: Letter) -> Move:
    state, kind = view.state, letter.kind
    move = THEIRS.get((ContactState.BLOCKED if view.denied else state, kind))
    if move is None:
        return Move(state, verdict=Verdict.DENIED)
    if view.denied:
        return Move(state, verdict=move.verdict)
    if kind in MESSAGES:
        return (
            move
            if _has_room(view, charge(letter.body, letter.attachment))
            else Move(state, verdict=Verdict.LATER)
        )
    if view.may_be_stale and letter.sent_at_ms / 1000 < view.changed_at - SKEW_S:
        return Move(state)
    if kind is Kind.REQUEST:
        assert view.inquiry is not None
        return _decide_request(state, view.inquiry, move)
    return move


def charge(body: bytes, attachment: str | None = None) -> int:
    return len(body) + len((attachment or "").encode()) + OVERHEAD_BYTES


def _has_room(view: View, size: int) -> bool:
    in_all = INBOX_BYTES_MAX if view.state is ContactState.MUTUAL else STRANGERS_BYTES_MAX
    return view.sender_bytes + size <= SENDER_BYTES_MAX and view.inbox_bytes + size <= in_all


def _decide_request(state: ContactState, inquiry: Inquiry, move: Move) -> Move:
    if not inquiry.has_work and state in (ContactState.NONE, ContactState.BLOCKED):
        return Move(state, verdict=Verdict.NEEDS_WORK)
    if inquiry.invite is None or state is ContactState.BLOCKED:
        return move
    if inquiry.invite is Verdict.ADMITTED:
        return Move(ContactState.MUTUAL, Kind.ACCEPT, Verdict.ADMITTED)
    return Move(state, verdict=inquiry.invite)
