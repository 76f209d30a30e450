"""Makes valid private keys that guard nothing: each is derived from its placeholder, so all processes agree on it."""

from __future__ import annotations

import hashlib
import math
import re

from softprobe_otel._util import der

_RSA = "2a864886f70d010101"
_EC = "2a8648ce3d0201"
_CURVES = {"p256": ("2a8648ce3d030107", 32), "p384": ("2b81040022", 48), "p521": ("2b81040023", 66)}
_CURVES["secp256k1"] = ("2b8104000a", 32)
_RAW = {"ed25519": ("2b6570", 32), "ed448": ("2b6571", 57), "x25519": ("2b656e", 32)}
_LABELS = {"pkcs8": "PRIVATE KEY", "pkcs1": "RSA PRIVATE KEY", "sec1": "EC PRIVATE KEY"}
_LABELS["openssh"] = "OPENSSH PRIVATE KEY"
_RSA_SIZES = {"rsa2048": 2048, "rsa3072": 3072, "rsa4096": 4096}
_EXPONENT = 65537
_FIELD = 2**255 - 19

PEM_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=\\:,-]+?-----END [A-Z ]*PRIVATE KEY-----")
KINDS = frozenset(
    [f"{layout} {algorithm}" for layout in ("pkcs8", "pkcs1", "openssh") for algorithm in _RSA_SIZES]
    + [f"{layout} {algorithm}" for layout in ("pkcs8", "sec1") for algorithm in _CURVES]
    + [*(f"pkcs8 {algorithm}" for algorithm in _RAW), "openssh ed25519"]
)


def kind_of(pem: str) -> str | None:
    """Return a private key's layout and algorithm, such as `pkcs8 rsa2048`, or None if no such key can be made."""
    for layout, label in _LABELS.items():
        if content := der.from_pem(pem, label):
            return kind if (kind := f"{layout} {_algorithm(layout, content)}") in KINDS else None
    return None


def _algorithm(layout: str, content: bytes) -> str:
    if layout == "pkcs1" or bytes.fromhex(_RSA) in content[:32] or b"ssh-rsa" in content[:80]:
        bits = len(content) * (1.55 if layout == "openssh" else 1.75)  # a key's file grows with its modulus
        return min(_RSA_SIZES, key=lambda name: abs(_RSA_SIZES[name] - bits))
    if b"ssh-ed25519" in content[:80]:
        return "ed25519"
    named = (name for name, (oid, _) in (_CURVES | _RAW).items() if _oid(oid) in content)
    return next(named, "")


def make_key(kind: str, seed: str) -> tuple[str, int]:
    """Return a PEM key of one of the `KINDS`, and the secret number by which a loaded key is recognised as this one."""
    layout, algorithm = kind.split()
    if algorithm in _RSA_SIZES:
        p, q = (_prime(_RSA_SIZES[algorithm] // 2, f"{seed} {name}") for name in "pq")
        n, d, inverse, secret = p * q, pow(_EXPONENT, -1, (p - 1) * (q - 1)), pow(q, -1, p), p
        if layout == "openssh":
            public, private = ([*map(der.signed_bytes, numbers)] for numbers in ((_EXPONENT, n), (d, inverse, p, q)))
            return _openssh(b"ssh-rsa", public, [*reversed(public), *private]), secret
        key = der.encode(der.SEQUENCE, *map(der.integer, (0, n, _EXPONENT, d, p, q, d % (p - 1), d % (q - 1), inverse)))
        identifier = _oid(_RSA) + b"\x05\x00"
    elif algorithm in _CURVES:
        curve, size = _CURVES[algorithm]
        secret = int.from_bytes(_bytes(seed, size - 1))  # a byte short, so it is below the curve's order
        named = der.encode(0xA0, _oid(curve)) if layout == "sec1" else b""
        key = der.encode(der.SEQUENCE, der.integer(1), der.encode(der.OCTETS, secret.to_bytes(size)), named)
        identifier = _oid(_EC) + _oid(curve)
    else:
        raw = _bytes(seed, _RAW[algorithm][1])
        secret, key, identifier = int.from_bytes(raw), der.encode(der.OCTETS, raw), _oid(_RAW[algorithm][0])
        if layout == "openssh":
            point = _ed25519_public(raw)
            return _openssh(b"ssh-ed25519", [point], [point, raw + point]), secret
    if layout == "pkcs8":
        parts = der.integer(0), der.encode(der.SEQUENCE, identifier), der.encode(der.OCTETS, key)
        key = der.encode(der.SEQUENCE, *parts)
    return der.to_pem(key, _LABELS[layout]), secret


def _oid(in_hex: str) -> bytes:
    return der.encode(der.OID, bytes.fromhex(in_hex))


def _bytes(seed: str, size: int) -> bytes:
    return hashlib.shake_256(f"softprobe stand-in key {seed}".encode()).digest(size)


def _prime(bits: int, seed: str) -> int:
    """Return the first probable prime from a seeded start. Its top two bits are set, so a product has full length."""
    number, small = int.from_bytes(_bytes(seed, bits // 8)) | 3 << (bits - 2) | 1, math.factorial(4000)
    while number % _EXPONENT == 1 or math.gcd(number, small) > 1 or pow(2, number - 1, number) != 1:
        number += 2
    return number


def _ed25519_public(private: bytes) -> bytes:
    """Derive the public key as RFC 8032, section 5.1.5, does."""
    scalar = int.from_bytes(hashlib.sha512(private).digest()[:32], "little") & (2**254 - 8) | 2**254
    d = -121665 * pow(121666, -1, _FIELD)

    def add(a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
        t = d * a[0] * b[0] * a[1] * b[1] % _FIELD
        x, y = a[0] * b[1] + a[1] * b[0], a[0] * b[0] + a[1] * b[1]
        return x * pow(1 + t, -1, _FIELD) % _FIELD, y * pow(1 - t, -1, _FIELD) % _FIELD

    base = 0x216936D3CD6E53FEC0A4E231FDD6DC5C692CC7609525A7B2C9562D608F25D51A, 4 * pow(5, -1, _FIELD) % _FIELD
    point = (0, 1)
    for bit in f"{scalar:b}":
        point = add(add(point, point), base) if bit == "1" else add(point, point)
    return (point[1] | (point[0] & 1) << 255).to_bytes(32, "little")


def _openssh(algorithm: bytes, public: list[bytes], private: list[bytes]) -> str:
    def strings(*values: bytes) -> bytes:
        return b"".join(len(value).to_bytes(4) + value for value in values)

    secret = bytes(8) + strings(algorithm, *private, b"")
    secret += bytes(range(1, 1 + -len(secret) % 8))
    head = b"openssh-key-v1\0" + strings(b"none", b"none", b"") + (1).to_bytes(4)
    return der.to_pem(head + strings(strings(algorithm, *public), secret), _LABELS["openssh"])
