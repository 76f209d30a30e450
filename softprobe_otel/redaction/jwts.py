"""Reads JSON Web Tokens, and signs them with a stand-in signature that only a replay accepts."""

from __future__ import annotations

import base64
import hashlib
import re
from typing import Any

import msgspec

UNSIGNED = r"eyJ[\w-]{8,}+\.eyJ[\w-]{4,}+"
JWT = re.compile(rf"(?<![\w-])({UNSIGNED})\.([\w-]{{16,}}+)(?!\.[\w-])", re.ASCII)
PER_TOKEN_CLAIMS = frozenset({"iat", "exp", "nbf", "jti", "nonce"})

_START = b"\x01StandIn"
_ID_SIZE = 6
_SIZES = {"HS256": 32, "HS384": 48, "HS512": 64, "ES256": 64, "ES256K": 64, "ES384": 96, "ES512": 132}
_SIZES |= {"EdDSA": 64, "Ed25519": 64, "Ed448": 114}
_RSA_SIZE = 256


def encode(data: bytes) -> str:
    """Return base64url with no padding."""
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def part_of(token: str, index: int) -> dict[str, Any]:
    """Return a token's header (0) or claims (1), or nothing if that is no JSON object."""
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[index] + "=="), type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


def with_claims(token: str, claims: dict[str, Any]) -> str:
    """Return a token's header with other claims, and no signature."""
    return f"{token.partition('.')[0]}.{encode(msgspec.json.encode(claims))}"


def token_id(placeholder: str) -> bytes:
    """Return the bytes by which a stand-in signature names its token."""
    return hashlib.shake_128(placeholder.encode()).digest(_ID_SIZE)


def stand_in_signature(identifier: bytes, unsigned: str) -> bytes:
    """Return a signature of the length that the token's algorithm has. It fits this header and these claims alone."""
    size = _SIZES.get(str(part_of(unsigned, 0).get("alg")), _RSA_SIZE)
    return (_START + identifier + hashlib.shake_128(identifier + unsigned.encode()).digest(size))[:size]


def signed_token_id(unsigned: str, signature: bytes) -> bytes | None:
    """Return the id in a stand-in signature, or None if it is none, or if it or the token has been altered."""
    identifier = signature[len(_START) :][:_ID_SIZE]
    return identifier if signature == stand_in_signature(identifier, unsigned) else None
