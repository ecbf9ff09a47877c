"""A private network's shared key, and the encryption that it puts around all that the network's nodes send.

What is sent is a random nonce and AES-256-GCM ciphertext, so without the key every byte of it looks random.
"""

import unicodedata
from collections.abc import Sequence
from random import Random

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from a2al.core.bounded import LruCache
from a2al.core.errors import Malformed

TEXT_MIN = 32
NONCE_BYTES = 12
OVERHEAD_BYTES = NONCE_BYTES + 16
NONCES_REMEMBERED = 16_384

SALT_BYTES = 16
HELLO_BYTES = SALT_BYTES + OVERHEAD_BYTES
FRAME_BYTES_MAX = 16_384
_LENGTH_BYTES = 2
_TAG_BYTES = 16

_DATAGRAM, _HELLO, _ANSWER = b"datagram", b"hello", b"answer"  # so that none can pass for another
_MAKE_ONE = 'Make one with: python -c "import secrets; print(secrets.token_urlsafe())"'


class NetworkKey:
    """A private network's key, made from the text that a user gave. `id` names it without revealing it."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"`network_key` is text or None, not {type(text).__name__}.")
        # A key that was saved in a file has a line break, and perhaps a byte order mark.
        text = unicodedata.normalize("NFC", text.removeprefix("\ufeff").strip())
        if len(text) < TEXT_MIN:
            raise ValueError(f"`network_key` has {len(text)} characters, and needs {TEXT_MIN}. {_MAKE_ONE}")
        if not text.isprintable():
            raise ValueError(f"`network_key` is one line of printable text. {_MAKE_ONE}")
        self._secret = text.encode()
        self.id = self.derive(b"id")[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NetworkKey) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def derive(self, purpose: bytes, salt: bytes | None = None) -> bytes:
        """Derive a key of 32 bytes for one purpose."""
        return HKDF(SHA256(), 32, salt, b"a2al network key 1: " + purpose).derive(self._secret)


class NetworkCipher:
    """One node's use of a network key: for its datagrams, and for opening its links to and from hubs."""

    def __init__(self, key: NetworkKey, random: Random) -> None:
        self._key = key
        self._random = random
        self._aead = AESGCM(key.derive(b"packets"))
        self._nonces_seen: LruCache[bytes, bool] = LruCache(NONCES_REMEMBERED)

    def encrypt_datagrams(self, datagrams: Sequence[bytes]) -> list[bytes]:
        nonces = self._random.randbytes(NONCE_BYTES * len(datagrams))  # one system call for them all
        encrypted = []
        for number, datagram in enumerate(datagrams):
            nonce = nonces[number * NONCE_BYTES : (number + 1) * NONCE_BYTES]
            encrypted.append(nonce + self._aead.encrypt(nonce, datagram, _DATAGRAM))
        return encrypted

    def decrypt_datagrams(self, datagrams: Sequence[bytes]) -> list[bytes]:
        """Decrypt, leaving out those that another key made, and recent repeats that could draw a reply."""
        decrypted = []
        for datagram in datagrams:
            plain = self._decrypt(datagram, _DATAGRAM)
            if plain and (_is_within_connection(plain) or self._is_fresh(datagram)):
                decrypted.append(plain)
        return decrypted

    def begin_link(self) -> tuple[bytes, bytes]:
        """Begin a link to a hub. Give a new salt, and the hello that carries it."""
        salt = self._random.randbytes(SALT_BYTES)
        return salt, self._encrypt(salt, _HELLO)

    def accept_link(self, hello: bytes) -> tuple[bytes, "LinkCipher"]:
        """Give the hub's answer to a hello, and its end of the link. On `Malformed`, it must send nothing."""
        their_salt = self._decrypt(hello, _HELLO)
        if their_salt is None or not self._is_fresh(hello):
            raise Malformed("the hello is not from this network")
        our_salt = self._random.randbytes(SALT_BYTES)
        answer = self._encrypt(our_salt, _ANSWER + their_salt)
        return answer, LinkCipher(self._key, their_salt + our_salt, is_hub=True)

    def finish_link(self, salt: bytes, answer: bytes) -> "LinkCipher":
        """Give our end of the link that `begin_link` began, or raise `Malformed`."""
        their_salt = self._decrypt(answer, _ANSWER + salt)
        if their_salt is None:
            raise Malformed("the answer is not from this network")
        return LinkCipher(self._key, salt + their_salt, is_hub=False)

    def _encrypt(self, plain: bytes, purpose: bytes) -> bytes:
        nonce = self._random.randbytes(NONCE_BYTES)
        return nonce + self._aead.encrypt(nonce, plain, purpose)

    def _decrypt(self, data: bytes, purpose: bytes) -> bytes | None:
        if len(data) < OVERHEAD_BYTES:
            return None
        try:
            return self._aead.decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], purpose)
        except InvalidTag:
            return None

    def _is_fresh(self, data: bytes) -> bool:
        """Whether its nonce has not been seen lately. From now on it has."""
        nonce = data[:NONCE_BYTES]
        if self._nonces_seen.get(nonce):
            return False
        self._nonces_seen.put(nonce, True)
        return True


class LinkCipher:
    """One end of a byte stream to or from a hub. Each frame is an encrypted length, and then encrypted data.

    Its keys come from both ends' salts and its nonces count up, so no frame can be repeated or moved.
    """

    def __init__(self, key: NetworkKey, salts: bytes, *, is_hub: bool) -> None:
        to_hub = _Direction(key.derive(b"to hub", salts))
        from_hub = _Direction(key.derive(b"from hub", salts))
        self._sending, self._receiving = (from_hub, to_hub) if is_hub else (to_hub, from_hub)
        self._unread = bytearray()
        self._frame_bytes: int | None = None  # once its length has been read

    def encrypt(self, data: bytes) -> bytes:
        frames = []
        for start in range(0, len(data), FRAME_BYTES_MAX):
            piece = data[start : start + FRAME_BYTES_MAX]
            frames.append(self._sending.encrypt(len(piece).to_bytes(_LENGTH_BYTES)))
            frames.append(self._sending.encrypt(piece))
        return b"".join(frames)

    def decrypt(self, data: bytes) -> bytes:
        """Take bytes from the link, and give the content of the frames that are now whole."""
        self._unread += data
        pieces: list[bytes] = []
        while True:
            size = (self._frame_bytes or _LENGTH_BYTES) + _TAG_BYTES
            if len(self._unread) < size:
                return b"".join(pieces)
            plain = self._receiving.decrypt(bytes(self._unread[:size]))
            del self._unread[:size]
            if self._frame_bytes is not None:
                pieces.append(plain)
                self._frame_bytes = None
            elif 0 < int.from_bytes(plain) <= FRAME_BYTES_MAX:
                self._frame_bytes = int.from_bytes(plain)
            else:
                raise Malformed("a frame is empty or too large")


class _Direction:
    """The key and the count of messages for one direction of a link."""

    def __init__(self, key: bytes) -> None:
        self._aead = AESGCM(key)
        self._count = 0

    def encrypt(self, plain: bytes) -> bytes:
        return self._aead.encrypt(self._next_nonce(), plain, None)

    def decrypt(self, data: bytes) -> bytes:
        try:
            return self._aead.decrypt(self._next_nonce(), data, None)
        except InvalidTag:
            raise Malformed("a frame was changed on its way") from None

    def _next_nonce(self) -> bytes:
        self._count += 1
        return self._count.to_bytes(NONCE_BYTES)


def _is_within_connection(datagram: bytes) -> bool:
    """Whether it has QUIC's short header. QUIC drops repeats of those, which are nearly all the traffic."""
    return datagram[0] & 0xC0 == 0x40
