"""The operations on keys that only the `a2al run` host needs.

Its API, like a2ald's, passes keys as JSON documents, and lets a client choose an operational key and its
dates. In the functions here, an `expires_at` of 0 means never.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from a2al._runtime.context import check_agent_name
from a2al._runtime.keys import identity
from a2al._runtime.keys.identity import Identity, MasterKey
from a2al.core import arguments
from a2al.core.errors import InvalidAID, InvalidIdentity
from a2al.core.identity import files
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation, verify_proof
from a2al.core.identity.keys import Signer, SigningKey

Document = dict[str, Any]


def read_identity(document: Document) -> Identity:
    return Identity(files.read_signer(document))


def read_master(document: Document) -> MasterKey:
    return MasterKey(files.read_master(document))


def document_of(key: Identity | MasterKey) -> Document:
    """Give the JSON fields of a key, with its secret. An identity's empty fields are left out."""
    if isinstance(key, MasterKey):
        return files.master_document(key._master)
    return {name: value for name, value in files.signer_document(key.signer).items() if value}


def load_document(path: Path, password: str | None = None) -> Document:
    """Read the JSON fields of a key file, whichever kind of key it has."""
    return identity.load_document(path, password, lambda document: document)


def save_document(path: Path, document: Document, password: str | None = None) -> None:
    """Write JSON fields to a file, whole or not at all, and for the owner alone to read."""
    identity.save_document(path, password, document)


def check_name(name: str, aid: AID) -> None:
    """Check the name for a new agent, before anything is saved. An empty one means that none was given.

    The host takes a name or an AID in the same place, so no name may be another agent's AID.
    """
    if name:
        check_agent_name(name)
    with suppress(InvalidAID):
        if AID(name) != aid:
            raise ValueError(f"The name {name!r} is another agent's AID. Choose a name that is no AID.")


def check_path(value: object, name: str, *, is_folder: bool) -> None:
    """Raise `ValueError` if the argument of this name is a key where a path was meant.

    Only a folder's is refused just for being hexadecimal, since a file's name may be a hash.
    """
    text = arguments.path(value, name)
    if is_folder and arguments.is_bare_key(text) and not os.path.exists(text):
        raise ValueError(f"`{name}` is a path, but was given what looks like a key itself.")


def public_key(secret: bytes) -> bytes:
    """Give the public half of an operational key."""
    return _operational_key(secret).public


def wallet_message(wallet: AID, public: bytes, issued_at: int, expires_at: int) -> str:
    """Give the text that a wallet signs, to delegate to this operational key."""
    return Delegation(wallet, public, issued_at, expires_at).wallet_message


def delegated(master: MasterKey, secret: bytes, issued_at: int, expires_at: int) -> Identity:
    """Issue an identity for an operational key, or for a new one if `secret` is empty."""
    key = _operational_key(secret or secrets.token_bytes(32))
    proof = master._master.prove(Delegation(master.aid, key.public, issued_at, expires_at))
    return Identity(Signer(master.aid, key, proof))


def signed_by_wallet(
    wallet: AID, signature: bytes, secret: bytes, issued_at: int, expires_at: int
) -> Identity:
    """Make an identity from the wallet's signature of `wallet_message`, or raise `InvalidIdentity`."""
    key = _operational_key(secret)
    proof = Delegation(wallet, key.public, issued_at, expires_at).with_wallet_signature(signature)
    verify_proof(proof)
    return Identity(Signer(wallet, key, proof))


def _operational_key(secret: bytes) -> SigningKey:
    """Read a key that is its 32-byte seed, or that seed followed by the matching public key."""
    if len(secret) in (32, 64):
        key = SigningKey.from_seed(secret[:32])
        if key.secret.startswith(secret):
            return key
    raise InvalidIdentity("An operational key is 128 hex digits, or its seed, which is the first 64.")
