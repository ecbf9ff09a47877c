"""Saves verifying an Ed25519 signature that this process has just made, or has just verified.

The nodes of a test share a process, and each verifies every datagram that another signs. Only the very
same key, signature and message are found here. Anything forged or altered goes to libsodium as usual.
"""

import hashlib
from functools import lru_cache

import nacl.bindings
from nacl.bindings import crypto_sign, crypto_sign_open, crypto_sign_seed_keypair

SLOTS = 2**16
DIGEST_BYTES = 32
SIGNATURE_BYTES = 64
SEED_BYTES = 32

# A table of fixed size, in which a digest overwrites whatever had its slot. A set would grow, and disturb
# the tests that measure memory.
_valid = bytearray(SLOTS * DIGEST_BYTES)


def install():
    nacl.bindings.crypto_sign = _sign
    nacl.bindings.crypto_sign_open = _verify


def _sign(message, secret):
    signed = crypto_sign(message, secret)
    if _is_key_pair(secret):
        digest = _digest(signed, secret[SEED_BYTES:])
        _valid[_slot(digest)] = digest
    return signed


def _verify(signed, public_key):
    digest = _digest(signed, public_key)
    if _valid[_slot(digest)] != digest:
        crypto_sign_open(signed, public_key)  # which raises if the signature is wrong
        _valid[_slot(digest)] = digest
    return signed[SIGNATURE_BYTES:]


@lru_cache(256)
def _is_key_pair(secret):
    """A secret is a seed and then a public key. If those do not belong together, what it signs is invalid."""
    _, derived = crypto_sign_seed_keypair(secret[:SEED_BYTES])
    return derived == secret


def _digest(signed, public_key):
    return hashlib.sha256(b"%d:%b%b" % (len(public_key), public_key, signed)).digest()


def _slot(digest):
    start = int.from_bytes(digest[:4]) % SLOTS * DIGEST_BYTES
    return slice(start, start + DIGEST_BYTES)
