"""Recoverable ECDSA on secp256k1.

Private keys go only to `cryptography`. Recovery, which it lacks, touches public values alone, so plain
integer arithmetic is safe for it.
"""

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

Point = tuple[int, int]
_Jacobian = tuple[int, int, int]

ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141
_PRIME = 2**256 - 2**32 - 977
_BASE = (
    0x79BE667EF9DCBBAC55A06295CE870B07029BFCDB2DCE28D959F2815B16F81798,
    0x483ADA7726A3C4655DA4FBFC0E1108A8FD17B448A68554199C47D08FFB10D4B8,
)
_INFINITY = (1, 1, 0)


def public_point(secret: bytes) -> Point:
    numbers = _private_key(secret).public_key().public_numbers()
    return numbers.x, numbers.y


def sign(secret: bytes, digest: bytes) -> tuple[bytes, int]:
    """`r` and a low `s` as 64 bytes, made deterministically, and the recovery id."""
    scheme = ec.ECDSA(utils.Prehashed(hashes.SHA256()), deterministic_signing=True)
    r, s = utils.decode_dss_signature(_private_key(secret).sign(digest, scheme))
    signature = r.to_bytes(32) + min(s, ORDER - s).to_bytes(32)
    return signature, 0 if recover(digest, signature, 0) == public_point(secret) else 1


def recover(digest: bytes, signature: bytes, recovery_id: int) -> Point | None:
    """The public key that would have made this signature, if there is one."""
    r, s = int.from_bytes(signature[:32]), int.from_bytes(signature[32:])
    square = (r**3 + 7) % _PRIME
    y = pow(square, (_PRIME + 1) // 4, _PRIME)
    if not (0 < r < ORDER and 0 < s < ORDER and recovery_id in (0, 1)) or y * y % _PRIME != square:
        return None
    nonce_point = (r, y if y & 1 == recovery_id else _PRIME - y)
    inverse = pow(r, -1, ORDER)
    terms = [(s * inverse % ORDER, nonce_point), (-int.from_bytes(digest) * inverse % ORDER, _BASE)]
    total = _INFINITY
    for bit in reversed(range(256)):
        total = _double(total)
        for factor, point in terms:
            if factor >> bit & 1:
                total = _add(total, point)
    if total[2] == 0:
        return None
    scale = pow(total[2], -1, _PRIME)
    return total[0] * scale**2 % _PRIME, total[1] * scale**3 % _PRIME


def _private_key(secret: bytes) -> ec.EllipticCurvePrivateKey:
    return ec.derive_private_key(int.from_bytes(secret), ec.SECP256K1())


def _double(point: _Jacobian) -> _Jacobian:
    x, y, z = point
    yy = y * y % _PRIME
    slope, shifted = 3 * x * x % _PRIME, 4 * x * yy % _PRIME
    new_x = (slope * slope - 2 * shifted) % _PRIME
    return new_x, (slope * (shifted - new_x) - 8 * yy * yy) % _PRIME, 2 * y * z % _PRIME


def _add(point: _Jacobian, other: Point) -> _Jacobian:
    x, y, z = point
    if z == 0:
        return (*other, 1)
    zz = z * z % _PRIME
    run, rise = (other[0] * zz - x) % _PRIME, (other[1] * zz * z - y) % _PRIME
    if run == 0:
        return _double(point) if rise == 0 else _INFINITY
    run2 = run * run % _PRIME
    run3, shifted = run2 * run % _PRIME, x * run2 % _PRIME
    new_x = (rise * rise - run3 - 2 * shifted) % _PRIME
    return new_x, (rise * (shifted - new_x) - y * run3) % _PRIME, z * run % _PRIME
