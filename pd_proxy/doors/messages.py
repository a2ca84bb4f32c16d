"""What workers say to each other, and the signature on it. No I/O.

A message is one byte of version, 16 bytes of signature, and an `Envelope` in msgpack.
"""

import hashlib
import hmac
import secrets
import uuid
from enum import StrEnum

from msgspec import Raw, Struct, msgpack

VERSION = b"\x01"
EVERYONE = ""
MOST_WORKERS = 64  # of one door
_SIGNATURE_BYTES = 16
_CONTENT = slice(1 + _SIGNATURE_BYTES, None)
_DOOR_ID_LENGTH = 8


class Worker(Struct, frozen=True, array_like=True, cache_hash=True):
    """One serving process, from its start to its end."""

    id: str  # it begins with its door's
    door: str  # the name by which operators know its door
    number: int = 0  # within its door; its replacement has the same
    host: int = 0  # its hardware address, since two machines can have one name

    @classmethod
    def new(cls, door_id: str, door: str, number: int = 0) -> "Worker":
        # A host that has no such address gets a random one, with this bit set.
        host = 0 if (address := uuid.getnode()) & 2**40 else address
        return cls(door_id + secrets.token_hex(4), door, number, host)

    @property
    def door_id(self) -> str:
        return door_id_in(self.id)


def new_door_id() -> str:
    return secrets.token_hex(_DOOR_ID_LENGTH // 2)


def door_id_in(worker_id: str) -> str:
    return worker_id[:_DOOR_ID_LENGTH]


class End(StrEnum):
    LEFT = "left"  # it has stopped in order, so this snapshot is true
    DIED = "died"  # its supervisor says so


class Snapshot(Struct, frozen=True, tag=0, array_like=True):
    """All of one worker's own state. The store keeps the latest."""

    worker: Worker
    parts: dict[str, Raw]
    end: End | None = None


class Item(Struct, frozen=True, array_like=True):
    """An event, a question or an answer."""

    topic: str  # "" for an answer
    body: Raw
    call: int = 0  # the number of the call, unless it is an event


class Letter(Struct, frozen=True, tag=1, array_like=True):
    """No one keeps it, so it is lost if it cannot be delivered at once."""

    items: list[Item]


class Envelope(Struct, frozen=True, array_like=True):
    sender: str
    number: int  # it rises with each of the sender's messages, so repeats can be told
    to: str  # the id of a worker or of a door, or EVERYONE
    content: Snapshot | Letter


class Unreadable(ValueError):
    """A message is not from a door that we can act with."""

    KINDS = "key", "version", "malformed"

    def __init__(self, kind: str, why: str) -> None:
        super().__init__(why)
        self.kind = kind


_ENVELOPE = msgpack.Decoder(Envelope)


class Signer:
    """Signs and checks messages, with a key that all workers have and the store has not."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._signing_key = self.secret("signature")

    def secret(self, purpose: str) -> bytes:
        """Return 32 bytes that say nothing of the key, or of another purpose's secret."""
        return hmac.digest(self._key, f"lockstep doors {purpose}".encode(), "sha256")

    def sign(self, envelope: Envelope) -> bytes:
        content = msgpack.encode(envelope)
        return VERSION + self._signature(content) + content

    def open(self, message: bytes) -> Envelope:
        """Raises Unreadable."""
        if message[:1] != VERSION:
            raise Unreadable("version", "its format is of another release, or is not ours")
        content = memoryview(message)[_CONTENT]
        if not hmac.compare_digest(message[1 : _CONTENT.start], self._signature(content)):
            raise Unreadable("key", "it is not signed with our --cluster-key")
        try:
            return _ENVELOPE.decode(content)
        except ValueError as error:
            raise Unreadable("malformed", str(error)) from None

    def _signature(self, content: bytes | memoryview) -> bytes:
        key = self._signing_key
        return hashlib.blake2b(content, key=key, digest_size=_SIGNATURE_BYTES).digest()
