"""The rule for a letter that has arrived from a verified sender, and is not a repeat."""

from collections.abc import Mapping

from attrs import Factory, frozen

from a2al.core.messages import routes
from a2al.core.messages.letters import MESSAGES, Kind, Letter, Verdict
from a2al.core.messages.roster import THEIRS, ContactState, Move
from a2al.core.messages.routes import Route

# Of messages that are not done. Each counts as its body, its reference to a file and the overhead.
OVERHEAD_BYTES = 256
SENDER_BYTES_MAX = 64 * 2**20
ORIGIN_BYTES_MAX = 64 * 2**20  # of strangers, by way of holders; up to a quarter more when it is nearer
STRANGERS_BYTES_MAX = 256 * 2**20  # all who are not contacts
INBOX_BYTES_MAX = 2**30
SKEW_S = 60


@frozen
class Inquiry:
    """What is known of a request. `invite` is the verdict on the token that it shows, if it shows one."""

    has_work: bool
    invite: Verdict | None


@frozen
class Usage:
    """Bytes in an inbox, by each account that a message is charged to."""

    sender: int = 0
    total: int = 0
    strangers: int = 0
    origins: Mapping[str, int] = Factory(dict)


@frozen
class View:
    """What the rule needs to know of a letter's sender, and of the inbox.

    `route` is empty for a sender on our own node. `may_be_stale` is for a2ald's notes, which come in any
    order.
    """

    state: ContactState
    changed_at: float
    denied: bool
    usage: Usage
    route: Route = ()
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
    rooms = [SENDER_BYTES_MAX - view.usage.sender, INBOX_BYTES_MAX - view.usage.total]
    if view.state is not ContactState.MUTUAL:
        rooms.append(STRANGERS_BYTES_MAX - view.usage.strangers)
        if view.route:
            rooms.append(
                routes.room(view.route, view.usage.origins, ORIGIN_BYTES_MAX, ORIGIN_BYTES_MAX // 16)
            )
    return size <= min(rooms)


def _decide_request(state: ContactState, inquiry: Inquiry, move: Move) -> Move:
    if not inquiry.has_work and state in (ContactState.NONE, ContactState.BLOCKED):
        return Move(state, verdict=Verdict.NEEDS_WORK)
    if inquiry.invite is None or state is ContactState.BLOCKED:
        return move
    if inquiry.invite is Verdict.ADMITTED:
        return Move(ContactState.MUTUAL, Kind.ACCEPT, Verdict.ADMITTED)
    return Move(state, verdict=inquiry.invite)
