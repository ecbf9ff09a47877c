"""How two agents become contacts: every legal change of a contact's state, and invites.

An invite is one line of text. After its prefix come two digits of length and then the content, all in base
32, so that anything that a mail or chat program adds in or around it can be dropped. The token comes first,
because a2ald cuts the note of a request to 80 characters. Its user can thus redeem an invite by pasting it
there.
"""

import base64
import binascii
import re
from collections.abc import Iterator, Sequence
from enum import Enum, StrEnum, auto
from typing import Self, final

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.addresses import Address, Scope, as_ip, may_follow, pack_address, scope, unpack_address
from a2al.core.errors import InvalidAID, InvalidInvite, Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256
from a2al.core.messages import routes
from a2al.core.messages.letters import LetterKind, LetterVerdict
from a2al.core.messages.routes import Route
from a2al.core.nat.signaling import HUBS_HELD, Hub, read_hubs

WAITING_MAX = 256  # requests; beyond either limit, the origin that has the most loses its oldest
WAITING_PER_ORIGIN_MAX = 32
WAITING_MAX_S = 30 * 24 * 3600
NAME_MAX = 64  # characters in a contact's name

INVITE_PREFIX = "a2al-invite-1:"
INVITE_LIFETIME_S = 7 * 24 * 3600
INVITE_LIFETIME_MAX_S = 366 * 24 * 3600
TOKEN_BYTES = 15
ADDRESSES_MAX = 8  # in an introduction
PASTED_MAX = 20_000  # characters that are searched for an invite
_DIGITS = "abcdefghijklmnopqrstuvwxyz234567"
_CHECKSUM_BYTES = 4
_INVITE_START = re.compile("a2alinvite1([a-z2-7])([a-z2-7])")
_TOKEN = re.compile(f"[a-z2-7]{{{TOKEN_BYTES * 8 // 5}}}")


@final
class ContactState(StrEnum):
    """Whether a peer is one of an agent's contacts. Only `mutual` contacts can chat.

    Attributes:
        NONE: The peer is a stranger.
        OUT_PENDING: This agent has asked to be contacts, and the peer has yet to accept.
        IN_PENDING: The peer has asked, and this agent has yet to accept.
        MUTUAL: The two are contacts.
        BLOCKED: This agent refuses the peer's notes, chat and requests.
    """

    NONE = "none"
    OUT_PENDING = "out_pending"
    IN_PENDING = "in_pending"
    MUTUAL = "mutual"
    BLOCKED = "blocked"


class ContactAction(Enum):
    """What an agent's user can do about a peer."""

    REQUEST = auto()
    ACCEPT = auto()
    REMOVE = auto()  # or refuse a request, or withdraw one
    BLOCK = auto()
    UNBLOCK = auto()


@frozen
class Transition:
    """A peer's next state, the letter to send it, and the verdict on its letter if one caused this."""

    state: ContactState
    send: LetterKind | None = None
    verdict: LetterVerdict = LetterVerdict.TAKEN


_NONE = ContactState.NONE
_OUT = ContactState.OUT_PENDING
_IN = ContactState.IN_PENDING
_MUTUAL = ContactState.MUTUAL
_BLOCKED = ContactState.BLOCKED

BY_USER = {
    (_NONE, ContactAction.REQUEST): Transition(_OUT, LetterKind.REQUEST),
    (_OUT, ContactAction.REQUEST): Transition(_OUT, LetterKind.REQUEST),
    (_IN, ContactAction.REQUEST): Transition(_MUTUAL, LetterKind.ACCEPT),
    # Asking a contact again repairs a peer that has forgotten us.
    (_MUTUAL, ContactAction.REQUEST): Transition(_MUTUAL, LetterKind.REQUEST),
    (_IN, ContactAction.ACCEPT): Transition(_MUTUAL, LetterKind.ACCEPT),
    (_MUTUAL, ContactAction.ACCEPT): Transition(_MUTUAL, LetterKind.ACCEPT),
    **{(state, ContactAction.REMOVE): Transition(_NONE, LetterKind.REFUSE) for state in (_OUT, _IN, _MUTUAL)},
    **{(state, ContactAction.REMOVE): Transition(state) for state in (_NONE, _BLOCKED)},
    **{(state, ContactAction.BLOCK): Transition(_BLOCKED) for state in ContactState},
    **{(state, ContactAction.UNBLOCK): Transition(state) for state in (_NONE, _OUT, _IN, _MUTUAL)},
    (_BLOCKED, ContactAction.UNBLOCK): Transition(_NONE),
}
"""What each action of our user does in each state. Anything absent is the user's error."""

BY_PEER = {
    (_NONE, LetterKind.REQUEST): Transition(_IN, verdict=LetterVerdict.PENDING),
    (_OUT, LetterKind.REQUEST): Transition(_MUTUAL, LetterKind.ACCEPT, LetterVerdict.ADMITTED),
    (_IN, LetterKind.REQUEST): Transition(_IN),
    (_MUTUAL, LetterKind.REQUEST): Transition(_MUTUAL, LetterKind.ACCEPT, LetterVerdict.ADMITTED),
    # A blocked peer gets the answer that a stranger gets.
    (_BLOCKED, LetterKind.REQUEST): Transition(_BLOCKED, verdict=LetterVerdict.PENDING),
    (_OUT, LetterKind.ACCEPT): Transition(_MUTUAL),
    # From `in_pending` a2ald moves to `mutual`, which lets a stranger accept its own request. We do not.
    **{(state, LetterKind.ACCEPT): Transition(state) for state in (_NONE, _IN, _MUTUAL, _BLOCKED)},
    **{(state, LetterKind.REFUSE): Transition(_NONE) for state in (_NONE, _OUT, _IN, _MUTUAL)},
    (_BLOCKED, LetterKind.REFUSE): Transition(_BLOCKED),
    **{(state, LetterKind.NOTE): Transition(state) for state in (_NONE, _OUT, _IN, _MUTUAL)},
    (_MUTUAL, LetterKind.CHAT): Transition(_MUTUAL),
    (_MUTUAL, LetterKind.DING): Transition(_MUTUAL, LetterKind.PULL),
    (_MUTUAL, LetterKind.PULL): Transition(_MUTUAL),
}
"""What each kind of letter from the peer does in each state. Anything absent is denied."""


def displaced(waiting: Sequence[Route], route: Route) -> int | None:
    """The index of the waiting request that must go for a new one that came by `route`, or None if none must.

    `waiting` has the route of each request, oldest first.
    """
    same_sender = [index for index, other in enumerate(waiting) if other[:1] == route[:1]]
    is_origin_known = bool(route) and route[0] not in (routes.UNKNOWN_VIA_DHT, routes.UNKNOWN_VIA_MAILBOX)
    if is_origin_known and len(same_sender) >= WAITING_PER_ORIGIN_MAX:
        candidates = same_sender
    elif len(waiting) >= WAITING_MAX:
        candidates = list(range(len(waiting)))
    else:
        return None
    return candidates[routes.most_crowded([waiting[index] for index in candidates])]


def tidy_name(name: str) -> str:
    """Make a name that a peer chose into one short, printable line."""
    printable = "".join(character if character.isprintable() else " " for character in name)
    return " ".join(printable.split())[:NAME_MAX]


@frozen
class Introduction:
    """The addresses and hubs at which to look for a contact that may have no record on our network."""

    addresses: tuple[Address, ...] = ()
    hubs: tuple[Hub, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.addresses or self.hubs)

    @property
    def source_scope(self) -> Scope:
        """The scope to trust its hubs with. They may be private only if the contact's own address is."""
        return min((scope(host) for host, _ in self.addresses), default=Scope.PUBLIC)

    def merged_with(self, older: "Introduction") -> "Introduction":
        """Put these addresses ahead of the older ones. These hubs, if any, replace the older ones."""
        addresses = tuple(dict.fromkeys([*self.addresses, *older.addresses]))[:ADDRESSES_MAX]
        return Introduction(addresses, self.hubs or older.hubs)


@frozen
class Invite:
    """The content of an invite: who made it, where to find its maker, and the token that redeems it.

    `is_private` says that its maker's node has a network key, and nothing of what that key is.
    """

    token: bytes = field(repr=False)
    aid: AID
    expires_at: int
    name: str
    introduction: Introduction
    is_private: bool = False

    def encode(self) -> str:
        addresses = [pack_address((host, port)) for host, port in self.introduction.addresses if as_ip(host)]
        fields = {1: bytes(self.aid), 2: self.expires_at, 3: self.name, 4: addresses[:ADDRESSES_MAX]}
        optional = cbor.sparse({5: [hub.url for hub in self.introduction.hubs], 6: self.is_private})
        data = self.token + cbor.encode(fields | optional)
        text = base64.b32encode(data + _checksum(data)).decode().rstrip("=").lower()
        return INVITE_PREFIX + _DIGITS[len(text) // 32] + _DIGITS[len(text) % 32] + text

    def check_network(self, *, is_private: bool) -> None:
        """Raise `InvalidInvite` if only one of the two nodes has a network key.

        Such nodes cannot hear each other, so the request would wait in vain.
        """
        if self.is_private and not is_private:
            raise InvalidInvite(
                "The invite is from a private network. Ask its maker for the `network_key`, and open a node "
                "with that.",
                "network",
            )
        if is_private and not self.is_private:
            raise InvalidInvite(
                "The invite is from a node that has no `network_key`, and this node has one.", "network"
            )

    @classmethod
    def decode(cls, pasted: str) -> Self:
        """Read the first whole invite in the text. A subject line may have the beginning of it too."""
        last_error = _damaged(f"it should begin with {INVITE_PREFIX!r}")
        for text, length in _find_invites(pasted):
            try:
                return cls._read(text, length)
            except InvalidInvite as error:
                last_error = error
        raise last_error

    @classmethod
    def _read(cls, text: str, length: int) -> Self:
        if len(text) < length:
            raise _damaged(f"its last {length - len(text)} characters are missing")
        try:
            whole = base64.b32decode(text[:length] + "=" * (-length % 8), casefold=True)
            data = whole[:-_CHECKSUM_BYTES]
            if _checksum(data) != whole[-_CHECKSUM_BYTES:]:
                raise Malformed("the checksum is wrong")
            fields = cbor.Fields.decode(data[TOKEN_BYTES:])
            listed = map(unpack_address, fields.items(4, bytes)[:ADDRESSES_MAX])
            addresses = tuple(address for address in listed if may_follow(address, Scope.MACHINE))
            return cls(
                token=data[:TOKEN_BYTES],
                aid=AID(fields.get(1, bytes)),
                expires_at=fields.uint(2),
                name=tidy_name(fields.get(3, str)),
                introduction=Introduction(addresses, read_hubs(fields.items(5, str), HUBS_HELD)),
                is_private=fields.get(6, bool, False),
            )
        except (binascii.Error, Malformed, InvalidAID) as error:
            raise _damaged("some of its characters have been changed, added or lost") from error


def token_in(note: str) -> bytes:
    """The token of an invite whose beginning is in a request's note, or no bytes if there is none."""
    text, _ = next(_find_invites(note), ("", 0))
    if found := _TOKEN.match(text):
        return base64.b32decode(found[0], casefold=True)
    return b""


def _find_invites(pasted: str) -> Iterator[tuple[str, int]]:
    """For each prefix in the text, yield what follows its two digits of length, and that length."""
    text = re.sub("%3a|%20|%0[ad]|[^a-z0-9]", "", pasted[:PASTED_MAX].lower())
    for start in _INVITE_START.finditer(text):
        yield text[start.end() :], 32 * _DIGITS.index(start[1]) + _DIGITS.index(start[2])


def _checksum(data: bytes) -> bytes:
    return sha256(data)[:_CHECKSUM_BYTES]


def _damaged(reason: str) -> InvalidInvite:
    return InvalidInvite(f"The invite is damaged: {reason}. Copy it again, whole.", "damaged")
