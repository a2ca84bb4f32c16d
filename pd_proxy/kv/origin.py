"""The public, random value from which all workers derive a secret. No I/O."""

import hashlib
import secrets

from msgspec import Struct


class Origin(Struct, frozen=True, order=True, array_like=True):
    """Of two, the greater wins. It is worth nothing to anyone who lacks the workers' key."""

    number: int = 0
    token: str = ""

    def __bool__(self) -> bool:
        return bool(self.token)

    def successor(self) -> "Origin":
        return Origin(self.number + 1, secrets.token_hex(8))

    def secret(self, key: bytes, purpose: str) -> bytes:
        return hashlib.blake2s(f"{self.token} {purpose}".encode(), key=key).digest()


NO_ORIGIN = Origin()
