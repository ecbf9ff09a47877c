"""An invite as one line of text.

After the prefix come two digits of length and then the content, all in base 32, so that anything that a
mail or chat program adds in or around it can be dropped. The token comes first: a2ald cuts the note of a
request to 80 characters, and its user can still redeem an invite by pasting it there.
"""

import base64
import binascii
import re
from collections.abc import Iterator
from typing import Self

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.addresses import Address, Scope, as_ip, may_follow, pack_address, scope, unpack_address
from a2al.core.errors import InvalidAID, InvalidInvite, Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256
from a2al.core.nat.signaling import HUBS_HELD, Hub, read_hubs

PREFIX = "a2al-invite-1:"
TOKEN_BYTES = 15
ADDRESSES_MAX = 8
NAME_MAX = 64
LIFETIME_S = 7 * 24 * 3600
LIFETIME_MAX_S = 366 * 24 * 3600
PASTED_MAX = 20_000
_DIGITS = "abcdefghijklmnopqrstuvwxyz234567"
_CHECK_BYTES = 4
_START = re.compile("a2alinvite1([a-z2-7])([a-z2-7])")


@frozen
class Introduction:
    """Where to look for a contact that may have no record on our network."""

    addresses: tuple[Address, ...] = ()
    hubs: tuple[Hub, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.addresses or self.hubs)

    @property
    def informant(self) -> Scope:
        """A contact's hubs may be private only if it is itself."""
        return min((scope(host) for host, _ in self.addresses), default=Scope.PUBLIC)

    def after(self, old: "Introduction") -> "Introduction":
        addresses = tuple(dict.fromkeys([*self.addresses, *old.addresses]))[:ADDRESSES_MAX]
        return Introduction(addresses, self.hubs or old.hubs)


@frozen
class Invite:
    """`is_private` says that its maker's node has a network key, and nothing of what that is."""

    token: bytes = field(repr=False)
    aid: AID
    expires_at: int
    name: str
    introduction: Introduction
    is_private: bool = False

    def encode(self) -> str:
        places = self.introduction
        addresses = [pack_address(address) for address in places.addresses if as_ip(address[0])]
        fields = {1: bytes(self.aid), 2: self.expires_at, 3: self.name, 4: addresses[:ADDRESSES_MAX]}
        optional = cbor.sparse({5: [hub.url for hub in places.hubs], 6: self.is_private})
        data = self.token + cbor.encode(fields | optional)
        text = base64.b32encode(data + sha256(data)[:_CHECK_BYTES]).decode().rstrip("=").lower()
        return PREFIX + _DIGITS[len(text) // 32] + _DIGITS[len(text) % 32] + text

    def check_network(self, *, is_private: bool) -> None:
        """A node that has a network key cannot hear one that has none, so the request would wait in vain."""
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
        """The first whole one in the text. A subject line may have the beginning of it too."""
        fault = _damaged(f"it should begin with {PREFIX!r}")
        for text, length in _find(pasted):
            try:
                return cls._read(text, length)
            except InvalidInvite as error:
                fault = error
        raise fault

    @classmethod
    def _read(cls, text: str, length: int) -> Self:
        if len(text) < length:
            raise _damaged(f"its last {length - len(text)} characters are missing")
        try:
            whole = base64.b32decode(text[:length] + "=" * (-length % 8), casefold=True)
            if sha256(data := whole[:-_CHECK_BYTES])[:_CHECK_BYTES] != whole[-_CHECK_BYTES:]:
                raise Malformed("the checksum is wrong")
            fields = cbor.Fields.decode(data[TOKEN_BYTES:])
            listed = map(unpack_address, fields.items(4, bytes)[:ADDRESSES_MAX])
            addresses = tuple(address for address in listed if may_follow(address, Scope.MACHINE))
            aid, name = AID(fields.get(1, bytes)), tidy_name(fields.get(3, str))
            introduction = Introduction(addresses, read_hubs(fields.items(5, str), HUBS_HELD))
            return cls(
                data[:TOKEN_BYTES], aid, fields.uint(2), name, introduction, fields.get(6, bool, False)
            )
        except (binascii.Error, Malformed, InvalidAID) as error:
            raise _damaged("some of its characters have been changed, added or lost") from error


def token_in(note: str) -> bytes:
    """The token of an invite whose beginning is in the note, if there is one."""
    found = re.match(f"[a-z2-7]{{{TOKEN_BYTES * 8 // 5}}}", next(_find(note), ("", 0))[0])
    return base64.b32decode(found[0], casefold=True) if found else b""


def tidy_name(name: str) -> str:
    """A name that a peer chose, as one short line."""
    return " ".join("".join(c if c.isprintable() else " " for c in name).split())[:NAME_MAX]


def _find(pasted: str) -> Iterator[tuple[str, int]]:
    """What follows each prefix and length, and that length."""
    text = re.sub("%3a|%20|%0[ad]|[^a-z0-9]", "", pasted[:PASTED_MAX].lower())
    for start in _START.finditer(text):
        yield text[start.end() :], 32 * _DIGITS.index(start[1]) + _DIGITS.index(start[2])


def _damaged(reason: str) -> InvalidInvite:
    return InvalidInvite(f"The invite is damaged: {reason}. Copy it again, whole.", "damaged")
