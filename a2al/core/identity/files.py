"""Reading and writing key files in a2ald's formats: JSON with hex fields, plain or encrypted with a password.

A document is the JSON object of such a file. Errors speak of "it", since the caller names the file.
"""

import base64
import hashlib
import json
from collections.abc import Callable
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from a2al.core.errors import InvalidAID, InvalidIdentity
from a2al.core.identity.aid import AID, AidKind
from a2al.core.identity.delegation import MasterSecret, verify_proof
from a2al.core.identity.keys import Signer, SigningKey
from a2al.core.identity.paste_errors import likely_cause
from a2al.core.json_depth import parse_json

FILE_BYTES_MAX = 2**20
_KDF = "pbkdf2-sha256"
_ROUNDS = 600_000  # a2ald always runs this many, whatever the file says
_ROUNDS_MAX = 5_000_000
_OPERATIONAL_FIELD = "operational_private_key_hex"
_MASTER_FIELDS = {
    AidKind.NATIVE: "master_private_key_hex",
    AidKind.ETHEREUM: "ethereum_private_key_hex",
    AidKind.PARALISM: "paralism_private_key_hex",
}

Document = dict[str, Any]


def write_document(
    document: Document, password: str | None, random: Callable[[int], bytes], *, one_line: bool = False
) -> bytes:
    """Give a file's content, encrypted if there is a password. `random` gives so many random bytes."""
    if password is not None:
        if not password:
            raise ValueError("A password is text that is not empty. Pass None for no password.")
        salt = random(16)
        iv = random(12)
        data = _cipher(password, salt, _ROUNDS).encrypt(iv, json.dumps(document).encode(), None)
        parts = {"salt": salt, "iv": iv, "data": data}
        document = {"v": 1, "kdf": _KDF, "iter": _ROUNDS}
        document |= {name: base64.b64encode(part).decode() for name, part in parts.items()}
    if one_line:
        return json.dumps(document, separators=(",", ":")).encode()
    return json.dumps(document, indent=2).encode() + b"\n"


def read_document(content: bytes, password: str | None) -> Document:
    """Parse a file's content, and decrypt it if it is encrypted."""
    if len(content) > FILE_BYTES_MAX:
        raise InvalidIdentity(f"It is over {FILE_BYTES_MAX} bytes, so it is not a key file.")
    document = _parse(content)
    if not (document.get("v") and document.get("data")):
        return document
    if not isinstance(password, str):
        raise InvalidIdentity("It is encrypted. Pass its password, as text.")
    rounds = document.get("iter")
    if (document["v"], document.get("kdf")) != (1, _KDF):
        raise InvalidIdentity(f"It is encrypted in an unknown way. Only version 1 with {_KDF} is known.")
    if type(rounds) is not int or not 0 < rounds <= _ROUNDS_MAX:
        raise InvalidIdentity(f"Its `iter` is not a number from 1 to {_ROUNDS_MAX}.")
    try:
        salt, iv, data = (base64.b64decode(document[name]) for name in ("salt", "iv", "data"))
        plain = _cipher(password, salt, rounds).decrypt(iv, data, None)
    except (KeyError, TypeError, ValueError):
        raise InvalidIdentity("Its `salt`, `iv` or `data` is missing or damaged.") from None
    except InvalidTag:
        hint = " The password has white space at its start or end." if password != password.strip() else ""
        raise InvalidIdentity(f"The password is wrong, or the file is damaged.{hint}") from None
    return _parse(plain)


def signer_document(signer: Signer) -> Document:
    """Make the document of an identity: an operational key and its proof."""
    return {
        "aid": str(signer.aid),
        _OPERATIONAL_FIELD: signer.key.secret.hex(),
        "delegation_proof_hex": signer.proof.hex(),
        "service_tcp": "",
    }


def read_signer(document: Document) -> Signer:
    """Read an identity, and verify that its key, its proof and its AID belong together."""
    if _OPERATIONAL_FIELD not in document and _has_master_key(document):
        raise InvalidIdentity("It holds a master key. Read it as a `MasterKey`, and call `delegate`.")
    key = _read_key(document, _OPERATIONAL_FIELD)
    proof = _read_hex(document, "delegation_proof_hex")
    delegation = verify_proof(proof)
    if delegation.key != key.public:
        raise InvalidIdentity("Its proof is for another operational key.")
    _check_aid(document, delegation.aid)
    return Signer(delegation.aid, key, proof)


def is_only_signer_of(document: Document, aid: AID) -> bool:
    """Whether this is an identity of the AID's, and holds no master key."""
    return not _has_master_key(document) and read_signer(document).aid == aid


def master_document(master: MasterSecret) -> Document:
    secret = SigningKey.from_seed(master.secret).secret if master.kind is AidKind.NATIVE else master.secret
    return {"aid": str(master.aid), _MASTER_FIELDS[master.kind]: secret.hex()}


def read_master(document: Document) -> MasterSecret:
    for kind, name in _MASTER_FIELDS.items():
        if name in document:
            secret = (
                _read_key(document, name).seed if kind is AidKind.NATIVE else _read_hex(document, name, 32)
            )
            master = MasterSecret.from_secret(kind, secret)
            _check_aid(document, master.aid)
            return master
    raise InvalidIdentity("It holds no master key. An exported identity never does.")


def _has_master_key(document: Document) -> bool:
    return any(name in document for name in _MASTER_FIELDS.values())


def _cipher(password: str, salt: bytes, rounds: int) -> AESGCM:
    return AESGCM(hashlib.pbkdf2_hmac("sha256", password.encode(), salt, rounds))


def _parse(content: bytes) -> Document:
    try:
        document = parse_json(content)
    except json.JSONDecodeError as error:
        fault = f"It is not JSON: {error}."
    except ValueError:
        fault = "It is not JSON text."
    else:
        if isinstance(document, dict):
            return document
        fault = "It is not a JSON object."
    cause = likely_cause(content.decode(json.detect_encoding(content), "replace"))
    # Out here, since the parser's error holds the file and would be the context of this one.
    raise InvalidIdentity(f"{fault} {cause}".rstrip())


def _read_hex(document: Document, name: str, size: int | None = None) -> bytes:
    if not isinstance(text := document.get(name), str):
        raise InvalidIdentity(f"It has no `{name}`.")
    try:
        data = bytes.fromhex(text.strip().removeprefix("0x"))
    except ValueError:
        raise InvalidIdentity(f"Its `{name}` is not whole bytes in hexadecimal.") from None
    if size is not None and len(data) != size:
        raise InvalidIdentity(f"Its `{name}` has {2 * len(data)} digits and should have {2 * size}.")
    return data


def _read_key(document: Document, name: str) -> SigningKey:
    secret = _read_hex(document, name, 64)
    key = SigningKey.from_seed(secret[:32])
    if key.secret != secret:
        raise InvalidIdentity(f"The two halves of its `{name}` do not belong together.")
    return key


def _check_aid(document: Document, aid: AID) -> None:
    try:
        named = AID(document.get("aid") or aid)
    except InvalidAID as error:
        raise InvalidIdentity(f"Its `aid` is damaged: {error}") from error
    if named != aid:
        raise InvalidIdentity(f"It names {named}, but its keys are those of {aid}.")
