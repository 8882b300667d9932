"""Short names for large things."""

import hashlib
from collections.abc import Iterable
from typing import Any


def digest(content: Any) -> bytes:
    """Of bytes, or of a contiguous array."""
    return hashlib.sha256(content).digest()


def combine(digests: Iterable[bytes]) -> str:
    return digest(b"".join(digests)).hex()[:16]


def fingerprint(*parts: Any) -> str:
    return combine(map(digest, parts))
