"""Sharing the records of adapters. Each worker says all that it knows."""

import zlib
from collections.abc import Callable

from msgspec import msgpack

from pd_proxy.admission.adapters import Adapter, Adapters
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Part

_RECORDS = msgpack.Decoder(list[Adapter])


class SharedAdapters(Part[bytes]):
    """Like directives, they travel compressed. No I/O."""

    name, schema = "adapters", bytes

    def __init__(self, adapters: Adapters, on_change: Callable[[], None]) -> None:
        self._adapters, self._on_change = adapters, on_change
        self._records: list[Adapter] | None = None
        self._said = b""

    def say(self, now: float) -> bytes:
        if (records := self._adapters.records) is not self._records:
            self._records = records
            self._said = zlib.compress(msgpack.encode(records)) if records else b""
        return self._said

    def hear(self, worker: Worker, said: bytes, now: float) -> None:
        if said and said != self.say(now):
            self._adapters.merge(_RECORDS.decode(zlib.decompress(said)))
            self._on_change()

    def forget(self, worker: Worker, has_left: bool, now: float) -> None:
        if its := [one for one in self._adapters.records if one.writer == worker.id]:
            self._adapters.give_up(its)
            self._on_change()
