"""Messages signed by wallets: Ethereum's `personal_sign`, and Bitcoin's `signmessage` for Paralism."""

from a2al.core.identity import secp256k1
from a2al.core.identity.aid import AID, Kind
from a2al.core.identity.hashes import hash160, keccak256, sha256

SIGNATURE_BYTES = 65


def wallet_aid(kind: Kind, point: secp256k1.Point, *, compressed: bool = True) -> AID:
    x, y = point[0].to_bytes(32), point[1].to_bytes(32)
    if kind is Kind.ETHEREUM:
        key_hash = keccak256(x + y)[12:]
    else:
        key_hash = hash160(bytes([2 + point[1] % 2]) + x if compressed else b"\x04" + x + y)
    return AID(bytes([kind]) + key_hash)


def digest(kind: Kind, message: str) -> bytes:
    data = message.encode()
    if kind is Kind.ETHEREUM:
        return keccak256(b"\x19Ethereum Signed Message:\n%d" % len(data) + data)
    length = bytes([len(data)]) if len(data) < 253 else b"\xfd" + len(data).to_bytes(2, "little")
    return sha256(sha256(b"\x18Bitcoin Signed Message:\n" + length + data))


def sign(kind: Kind, secret: bytes, message: str) -> bytes:
    signature, recovery_id = secp256k1.sign(secret, digest(kind, message))
    if kind is Kind.ETHEREUM:
        return signature + bytes([27 + recovery_id])
    return bytes([31 + recovery_id]) + signature


def signed_by(kind: Kind, message: str, signature: bytes) -> AID | None:
    """The AID of the wallet that made this signature, if any did."""
    if len(signature) != SIGNATURE_BYTES:
        return None
    if kind is Kind.ETHEREUM:
        pair, flag = signature[:64], signature[64]
        recovery_id = flag - 27 if flag >= 27 else flag
    else:
        flag, pair = signature[0], signature[1:]
        recovery_id = flag - 31 if flag >= 31 else flag - 27
    point = secp256k1.recover(digest(kind, message), pair, recovery_id)
    return point and wallet_aid(kind, point, compressed=flag >= 31)
