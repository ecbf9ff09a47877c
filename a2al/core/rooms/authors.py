"""The keys that a room's authors have signed with. Expiry and rotation govern connections, not history."""

from collections.abc import Iterable
from typing import Self

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.errors import InvalidAID, InvalidIdentity, Malformed
from a2al.core.identity.aid import native_aid
from a2al.core.identity.delegation import verify_proof
from a2al.core.identity.keys import is_signed
from a2al.core.rooms.entries import SignedEntry

KEYS_PER_AUTHOR_MAX = 256
STRANGERS_KEYS_MAX = 4096  # anyone can make up keys, and must not crowd out those of members
PAIRS_MAX = 1024  # in one payload

Pair = tuple[bytes, bytes]  # a public key and its proof, unchecked


@frozen(cache_hash=True)
class AuthorKey:
    """A key that is known to act for an author. Its `proof` is empty if it needs none, or none was kept."""

    author: bytes
    public: bytes
    proof: bytes = field(repr=False)

    @classmethod
    def proven(cls, public: bytes, proof: bytes) -> Self:
        if not proof:
            return cls(bytes(native_aid(public)), public, b"")
        try:
            grant = verify_proof(proof)
        except (InvalidIdentity, InvalidAID) as error:
            raise Malformed(str(error)) from error
        if grant.key != public:
            raise Malformed("the proof names another key")
        return cls(bytes(grant.aid), public, proof)

    @property
    def proves_itself(self) -> bool:
        return bool(self.proof) or bytes(native_aid(self.public)) == self.author


class Authors:
    """`logged` has the keys that the room's own entries carry, and `used` those that have verified one."""

    def __init__(self, keys: Iterable[AuthorKey] = (), logged: Iterable[AuthorKey] = ()) -> None:
        self.logged = set(logged)
        self.used: dict[AuthorKey, None] = {}
        self._keys: dict[bytes, list[AuthorKey]] = {}  # the last that was of use first
        self._by_pair: dict[Pair, AuthorKey] = {}
        for key in keys:
            self.add(key, is_listed=True)

    def of(self, author: bytes) -> list[AuthorKey]:
        return self._keys.get(author, [])

    def has(self, key: AuthorKey) -> bool:
        return key in self.of(key.author)

    def prove(self, pair: Pair) -> AuthorKey:
        return self._by_pair.get(pair) or AuthorKey.proven(*pair)

    def add(self, key: AuthorKey, *, is_listed: bool) -> bool:
        """Return whether it is new and there was room. `is_listed` if its author has a role."""
        known = self.of(key.author)
        if any(other.public == key.public and (other.proof or not key.proof) for other in known):
            return False
        if len(known) >= KEYS_PER_AUTHOR_MAX or (not is_listed and len(self._by_pair) >= STRANGERS_KEYS_MAX):
            return False
        self._keys[key.author] = [key, *known]
        if key.proves_itself:
            self._by_pair[key.public, key.proof] = key
        return True

    def verifies(self, entry: SignedEntry) -> bool:
        for index, key in enumerate(keys := self.of(entry.content.author)):
            if is_signed(key.public, entry.core, entry.signature):
                keys.insert(0, keys.pop(index))
                self.used[key] = None
                return True
        return False

    def unlogged(self) -> list[AuthorKey]:
        return [key for key in self.used if key not in self.logged and key.proves_itself]


def write_pairs(keys: Iterable[AuthorKey]) -> bytes:
    return cbor.encode({1: [[key.public, key.proof or None] for key in keys]})


def read_pairs(payload: bytes) -> list[Pair]:
    pairs = []
    for item in cbor.Fields.decode(payload).items(1, list)[:PAIRS_MAX]:
        fields = cbor.Fields(dict(enumerate(item[:2])))
        pairs.append((fields.sized(0, 32), fields.get(1, bytes, b"")))
    return pairs
