"""Events that the store must not be able to read, such as the hashes of prompts.

Seeding those hashes would not do. Each is the seed of the next, so whoever read one could test
guesses at the block after it.
"""

from collections.abc import Callable
from typing import Generic

from msgspec import msgpack

from pd_proxy.doors.cipher import decrypt, encrypt
from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import EVERYONE, Worker
from pd_proxy.doors.parts import S, Topic


class SecretTopic(Generic[S]):
    def __init__(
        self, doors: Doors, name: str, schema: type[S], hear: Callable[[Worker, S], None]
    ) -> None:
        self._doors, self._key = doors, doors.secret(f"topic {name}")
        self._topic, decode = Topic(name, bytes), msgpack.Decoder(schema).decode
        doors.listen(
            self._topic, lambda worker, data: hear(worker, decode(decrypt(self._key, data)))
        )

    def send(self, event: S, to: str = EVERYONE) -> None:
        self._doors.send(self._topic, encrypt(self._key, msgpack.encode(event)), to)
