"""The tests' cache of signatures gives the answers that libsodium gives."""

from a2al.core.identity.keys import SigningKey, is_signed
from tests.support import signature_cache

KEY = SigningKey.from_seed(b"1" * 32)
OTHER_KEY = SigningKey.from_seed(b"2" * 32)


def test_libsodium_accepts_what_the_cache_does():
    signature = KEY.sign(b"message")
    assert signature_cache.crypto_sign_open(signature + b"message", KEY.public) == b"message"


def test_a_signature_that_was_just_made_is_not_verified_again(monkeypatch):
    monkeypatch.delattr(signature_cache, "crypto_sign_open")
    assert is_signed(KEY.public, b"message", KEY.sign(b"message"))


def test_another_key_message_or_signature_is_refused_every_time():
    signature = KEY.sign(b"message")
    for _ in range(2):
        assert not is_signed(OTHER_KEY.public, b"message", signature)
        assert not is_signed(KEY.public, b"massage", signature)
        assert not is_signed(KEY.public, b"message", bytes([signature[0] ^ 1]) + signature[1:])


def test_a_secret_that_names_another_public_key_signs_nothing_valid():
    forger = SigningKey(OTHER_KEY.public, KEY.seed + OTHER_KEY.public)
    assert not is_signed(OTHER_KEY.public, b"message", forger.sign(b"message"))
