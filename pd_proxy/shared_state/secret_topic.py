"""Events that the store must not be able to read, such as the hashes of prompts.

Seeding those hashes would not do. Each is the seed of the next, so whoever read one could test
guesses at the block after it.
"""

import hashlib
import secrets
from collections.abc import Callable
from typing import Generic

from msgspec import msgpack

from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import EVERYONE, Worker
from pd_proxy.doors.parts import S, Topic

_NONCE_BYTES = 16


class SecretTopic(Generic[S]):
    """It uses SHAKE as a stream cipher. The message around each event is signed."""

    def __init__(
        self, doors: Doors, name: str, schema: type[S], hear: Callable[[Worker, S], None]
    ) -> None:
        self._doors, self._key = doors, doors.secret(f"topic {name}")
        self._topic, decode = Topic(name, bytes), msgpack.Decoder(schema).decode
        doors.listen(self._topic, lambda worker, data: hear(worker, decode(self._decrypt(data))))

    def send(self, event: S, to: str = EVERYONE) -> None:
        self._doors.send(self._topic, self._encrypt(event), to)

    def _encrypt(self, event: S) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + self._crypt(nonce, msgpack.encode(event))

    def _decrypt(self, data: bytes) -> bytes:
        return self._crypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:])

    def _crypt(self, nonce: bytes, data: bytes) -> bytes:
        stream = hashlib.shake_128(self._key + nonce).digest(len(data))
        return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
