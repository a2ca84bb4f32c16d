"""Sharing directives. Each worker says all that it knows, so any can refill the store."""

import zlib
from collections.abc import Callable

from msgspec import msgpack

from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Part
from pd_proxy.fleet.directives import Directives, Edition

_EDITION = msgpack.Decoder(Edition)


class SharedDirectives(Part[bytes]):
    """They are in every snapshot and seldom change, so they travel compressed. No I/O."""

    name, schema = "agreed", bytes

    def __init__(self, directives: Directives, on_change: Callable[[], None]) -> None:
        self._directives, self._on_change = directives, on_change
        self._edition, self._said = Edition(), b""

    def say(self, now: float) -> bytes:
        if (
            edition := self._directives.edition()
        ) is not self._edition and edition != self._edition:
            self._said = zlib.compress(msgpack.encode(edition))
        self._edition = edition
        return self._said

    def hear(self, worker: Worker, said: bytes, now: float) -> None:
        if said and said != self.say(now):
            self._directives.merge(_EDITION.decode(zlib.decompress(said)))
            if self._directives.edition() is not self._edition:
                self._on_change()
