"""The /metrics of a door with several workers. Their sheets are files, which outlast them."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import msgpack
from prometheus_client import ProcessCollector
from prometheus_client.core import Metric

from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Call
from pd_proxy.report.polling import Poll
from pd_proxy.report.tally import Sheet, Tally, joined, sheet_of
from proxy_core.errors import ProxyError, describe
from registry import clock

_WRITE_SHEET = Call("metrics", bool, bool)
_SHEET = msgpack.Decoder(Sheet)


class DoorMetrics:
    """A scrape has each sibling write its sheet, and then reads them all."""

    def __init__(
        self, doors: Doors, directory: Path, collect: Callable[[], Iterable[Metric]]
    ) -> None:
        """Make it before the first request, which its disk then cannot delay."""
        self._doors, self._directory, self._collect = doors, directory, collect
        self._poll = Poll(self._siblings, self._ask)
        self._writing = asyncio.Lock()
        self._supervisor = ProcessCollector(pid=os.getppid, registry=None)
        doors.answer(_WRITE_SHEET, self._answer)
        found, metrics, now = self._read().get(doors.me.number), list(collect()), clock.now()
        self.is_replacement = found is not None
        self._tally = Tally(found, metrics, now)
        with contextlib.suppress(OSError):  # a scrape reports it
            self._write(self._tally.sheet(metrics, now))

    def close(self) -> None:
        self._poll.close()

    async def collect(self) -> list[Metric]:
        await self._poll.answers()
        try:
            own = await self._write_own()
            sheets = await asyncio.to_thread(self._read)
        except OSError as error:
            raise ProxyError(503, f"cannot use {self._directory}: {describe(error)}") from None
        numbers = {worker.number for worker in (self._doors.me, *self._siblings())}
        live = [sheet for number, sheet in sheets.items() if number in numbers]
        supervisor = sheet_of(list(self._supervisor.collect()))
        return list(joined(own, [*live, supervisor], [*sheets.values(), supervisor]))

    def _siblings(self) -> list[Worker]:
        return [one for one in self._doors.others if one.door_id == self._doors.me.door_id]

    async def _ask(self, worker: Worker) -> bool | None:
        return (await self._doors.ask(_WRITE_SHEET, True, worker.id)).by_worker.get(worker)

    async def _answer(self, *_: object) -> bool:
        with contextlib.suppress(OSError):
            await self._write_own()
        return True

    async def _write_own(self) -> list[Metric]:
        metrics = list(self._collect())
        # A scraper that hangs up must not let an older sheet be written over a newer one.
        await asyncio.shield(self._write_in_turn(self._tally.sheet(metrics, clock.now())))
        return metrics

    async def _write_in_turn(self, sheet: Sheet) -> None:
        async with self._writing:
            await asyncio.to_thread(self._write, sheet)

    def _write(self, sheet: Sheet) -> None:
        path = self._directory / f"{self._doors.me.number}.metrics"
        path.with_suffix(".new").write_bytes(msgpack.encode(sheet))
        path.with_suffix(".new").replace(path)

    def _read(self) -> dict[int, Sheet]:
        """The order is fixed, since a sum of floats depends on it."""
        paths = sorted(self._directory.glob("*.metrics"))
        return {int(path.stem): _SHEET.decode(path.read_bytes()) for path in paths}
