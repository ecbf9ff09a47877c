"""Keys as JSON fields, their agents' names, and wallet proofs whose key and times the caller chooses."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from a2al import AID, Identity, InvalidAID, InvalidIdentity, MasterKey, Node
from a2al._runtime.keys import identity
from a2al._runtime.registry import NAME_MAX
from a2al.core import arguments
from a2al.core.identity import files
from a2al.core.identity.delegation import Delegation, verify_proof
from a2al.core.identity.keys import Signer, SigningKey

Document = dict[str, Any]


def read_identity(document: Document) -> Identity:
    return Identity(files.read_signer(document))


def read_master(document: Document) -> MasterKey:
    return MasterKey(files.read_master(document))


def document_of(key: Identity | MasterKey) -> Document:
    if isinstance(key, MasterKey):
        return files.master_document(key._master)
    return {name: value for name, value in files.signer_document(key.signer).items() if value}


async def keep_master(node: Node, master: MasterKey) -> Path | None:
    """Save it where the node keeps those of its agents. Return the file, or None if it has no data folder."""
    return await node._services.key_manager._masters.save(master)


def check_name(name: str, aid: AID) -> None:
    """The library's rule, for use before anything is saved; and no name may pass for another's AID."""
    if len(name) > NAME_MAX or not name.isprintable():
        raise ValueError(
            f"An agent's name is 1 to {NAME_MAX} printable characters, not {arguments.quoted(name)}."
        )
    with suppress(InvalidAID):
        if AID(name) != aid:
            raise ValueError(f"The name {name!r} is another agent's AID. Choose a name that is no AID.")


def load_document(path: Path, password: str | None = None) -> Document:
    return identity.load_document(path, password, lambda document: document)


def save_document(path: Path, document: Document, password: str | None = None) -> None:
    """Whole or not at all, durably, and for the owner alone to read."""
    identity.save_document(path, password, document)


def public_key(secret: bytes) -> bytes:
    return _operational_key(secret).public


def wallet_message(wallet: AID, public: bytes, issued_at: int, expires_at: int) -> str:
    return Delegation(wallet, public, issued_at, expires_at).wallet_message


def delegated(master: MasterKey, secret: bytes, issued_at: int, expires_at: int) -> Identity:
    """With no `secret`, the operational key is a new one."""
    key = _operational_key(secret or secrets.token_bytes(32))
    return Identity(
        Signer(
            master.aid, key, master._master.prove(Delegation(master.aid, key.public, issued_at, expires_at))
        )
    )


def signed_by_wallet(
    wallet: AID, signature: bytes, secret: bytes, issued_at: int, expires_at: int
) -> Identity:
    key = _operational_key(secret)
    verify_proof(
        proof := Delegation(wallet, key.public, issued_at, expires_at).with_wallet_signature(signature)
    )
    return Identity(Signer(wallet, key, proof))


def _operational_key(secret: bytes) -> SigningKey:
    if len(secret) not in (32, 64) or not (key := SigningKey.from_seed(secret[:32])).secret.startswith(
        secret
    ):
        raise InvalidIdentity("An operational key is 128 hex digits, or its seed, which is the first 64.")
    return key


def check_path(value: object, name: str, *, is_folder: bool) -> None:
    """Raise `ValueError` for a key that was given in its place. A file's name may be a hash."""
    text = arguments.path(value, name)
    if is_folder and arguments.is_bare_key(text) and not os.path.exists(text):
        raise ValueError(f"`{name}` is a path, but was given what looks like a key itself.")
