"""The hash functions that AIDs are made with. Those of wallets load late: most nodes never need them."""

import hashlib


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def keccak256(data: bytes) -> bytes:
    from Crypto.Hash import keccak

    return keccak.new(data=data, digest_bits=256).digest()


def hash160(data: bytes) -> bytes:
    """Hash as Bitcoin does for an address: RIPEMD-160 of SHA-256."""
    from Crypto.Hash import RIPEMD160  # some builds of hashlib leave it out

    return RIPEMD160.new(sha256(data)).digest()
