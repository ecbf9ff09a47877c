"""The signatures of wallets: Ethereum's `personal_sign`, and Bitcoin's `signmessage` for Paralism.

Both are ECDSA on secp256k1, from which the public key can be recovered. Private keys go only to
`cryptography`. Recovery, which it lacks, touches public values alone, so plain integers are safe for it.
"""

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

from a2al.core.identity.aid import AID, AidKind
from a2al.core.identity.hashes import hash160, keccak256, sha256

SIGNATURE_BYTES = 65

# A signature's flag byte is one of these plus its recovery id.
_FLAG = 27
_COMPRESSED_KEY_FLAG = 31

Point = tuple[int, int]
# (x, y, z) stands for (x / z**2, y / z**3), which spares a division per step.
_Jacobian = tuple[int, int, int]

CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141
_PRIME = 2**256 - 2**32 - 977
_GENERATOR = (
    0x79BE667EF9DCBBAC55A06295CE870B07029BFCDB2DCE28D959F2815B16F81798,
    0x483ADA7726A3C4655DA4FBFC0E1108A8FD17B448A68554199C47D08FFB10D4B8,
)
_INFINITY = (1, 1, 0)


def wallet_aid(kind: AidKind, point: Point, *, compressed: bool = True) -> AID:
    """Make the AID of the wallet with this public key. `compressed` matters only to Paralism."""
    x, y = point
    coordinates = x.to_bytes(32) + y.to_bytes(32)
    if kind is AidKind.ETHEREUM:
        key_hash = keccak256(coordinates)[12:]
    elif compressed:
        key_hash = hash160(bytes([2 + y % 2]) + x.to_bytes(32))
    else:
        key_hash = hash160(b"\x04" + coordinates)
    return AID(bytes([kind]) + key_hash)


def sign(kind: AidKind, secret: bytes, message: str) -> bytes:
    """Sign a text as a wallet of this kind would."""
    signature, recovery_id = sign_digest(secret, _digest(kind, message))
    if kind is AidKind.ETHEREUM:
        return signature + bytes([_FLAG + recovery_id])
    return bytes([_COMPRESSED_KEY_FLAG + recovery_id]) + signature


def signed_by(kind: AidKind, message: str, signature: bytes) -> AID | None:
    """Give the AID of the wallet that made this signature, if any did."""
    if len(signature) != SIGNATURE_BYTES:
        return None
    if kind is AidKind.ETHEREUM:
        r_and_s, flag = signature[:64], signature[64]
        recovery_id = flag - _FLAG if flag >= _FLAG else flag
    else:
        flag, r_and_s = signature[0], signature[1:]
        recovery_id = flag - _COMPRESSED_KEY_FLAG if flag >= _COMPRESSED_KEY_FLAG else flag - _FLAG
    point = recover_point(_digest(kind, message), r_and_s, recovery_id)
    if point is None:
        return None
    return wallet_aid(kind, point, compressed=flag >= _COMPRESSED_KEY_FLAG)


def _digest(kind: AidKind, message: str) -> bytes:
    data = message.encode()
    if kind is AidKind.ETHEREUM:
        return keccak256(b"\x19Ethereum Signed Message:\n%d" % len(data) + data)
    length = bytes([len(data)]) if len(data) < 253 else b"\xfd" + len(data).to_bytes(2, "little")
    return sha256(sha256(b"\x18Bitcoin Signed Message:\n" + length + data))


def public_point(secret: bytes) -> Point:
    """Give the public key of a secp256k1 secret."""
    numbers = _private_key(secret).public_key().public_numbers()
    return numbers.x, numbers.y


def sign_digest(secret: bytes, digest: bytes) -> tuple[bytes, int]:
    """Sign deterministically. Give `r` and a low `s` as 64 bytes, and the recovery id."""
    scheme = ec.ECDSA(utils.Prehashed(hashes.SHA256()), deterministic_signing=True)
    r, s = utils.decode_dss_signature(_private_key(secret).sign(digest, scheme))
    signature = r.to_bytes(32) + min(s, CURVE_ORDER - s).to_bytes(32)
    # `cryptography` does not give the recovery id, so find it by trying.
    recovery_id = 0 if recover_point(digest, signature, 0) == public_point(secret) else 1
    return signature, recovery_id


def recover_point(digest: bytes, signature: bytes, recovery_id: int) -> Point | None:
    """Compute the public key that would have made this signature, if there is one."""
    r = int.from_bytes(signature[:32])
    s = int.from_bytes(signature[32:])
    if not (0 < r < CURVE_ORDER and 0 < s < CURVE_ORDER and recovery_id in (0, 1)):
        return None
    # The signer's nonce point has `r` for its x, and the recovery id for the parity of its y.
    y_squared = (r**3 + 7) % _PRIME
    y = pow(y_squared, (_PRIME + 1) // 4, _PRIME)
    if y * y % _PRIME != y_squared:
        return None
    nonce_point = (r, y if y & 1 == recovery_id else _PRIME - y)
    # The key is (s * nonce_point - digest * generator) / r. Both products share one pass of double-and-add.
    inverse = pow(r, -1, CURVE_ORDER)
    nonce_factor = s * inverse % CURVE_ORDER
    generator_factor = -int.from_bytes(digest) * inverse % CURVE_ORDER
    total = _INFINITY
    for bit in reversed(range(256)):
        total = _double(total)
        if (nonce_factor >> bit) & 1:
            total = _add(total, nonce_point)
        if (generator_factor >> bit) & 1:
            total = _add(total, _GENERATOR)
    x, y, z = total
    if z == 0:
        return None
    scale = pow(z, -1, _PRIME)
    return x * scale**2 % _PRIME, y * scale**3 % _PRIME


def _private_key(secret: bytes) -> ec.EllipticCurvePrivateKey:
    return ec.derive_private_key(int.from_bytes(secret), ec.SECP256K1())


def _double(point: _Jacobian) -> _Jacobian:
    x, y, z = point
    yy = y * y % _PRIME
    slope = 3 * x * x % _PRIME
    shifted = 4 * x * yy % _PRIME
    new_x = (slope * slope - 2 * shifted) % _PRIME
    return new_x, (slope * (shifted - new_x) - 8 * yy * yy) % _PRIME, 2 * y * z % _PRIME


def _add(point: _Jacobian, other: Point) -> _Jacobian:
    x, y, z = point
    if z == 0:
        return (*other, 1)
    zz = z * z % _PRIME
    other_x, other_y = other
    run = (other_x * zz - x) % _PRIME
    rise = (other_y * zz * z - y) % _PRIME
    if run == 0:
        return _double(point) if rise == 0 else _INFINITY
    run2 = run * run % _PRIME
    run3 = run2 * run % _PRIME
    shifted = x * run2 % _PRIME
    new_x = (rise * rise - run3 - 2 * shifted) % _PRIME
    return new_x, (rise * (shifted - new_x) - y * run3) % _PRIME, z * run % _PRIME
