"""Reporting ranks' gauges promptly when they get more requests than they have lately had.

A front door finds out from the gauges how many seats a rank has. Until it knows, its urgent
requests may wait inside the engine.
"""

import asyncio
from collections.abc import Callable

from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.prober import Prober
from registry import clock

_INTERVAL = 0.2
# A front door acts on the second reading that shows the same, and the first may be too early.
_READINGS = 3
_LATELY = 40.0


class PeakWatch:
    """Takes a few quick readings after each new peak."""

    def __init__(self, pool: Pool, prober: Prober, announce: Callable[[], None]) -> None:
        self._pool, self._prober, self._announce = pool, prober, announce
        self._changed = asyncio.Event()
        self._peaks: dict[Endpoint, int] = {}
        self._readings_due: dict[Endpoint, int] = {}

    def note_load(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        forget_at = 0.0
        while self._readings_due or await self._changed.wait():
            self._changed.clear()
            if (now := clock.now()) >= forget_at:
                self._peaks, forget_at = {}, now + _LATELY
            self._find_peaks()
            due = self._readings_due
            self._readings_due = {one: left - 1 for one, left in due.items() if left > 1}
            for endpoint in due:
                self._prober.hurry_gauges(endpoint)
            await asyncio.sleep(_INTERVAL)
            if due:
                self._announce()

    def _find_peaks(self) -> None:
        for endpoint in self._pool.serving():
            requests = sum([rank.requests for rank in endpoint.ranks])
            # A single request always has a seat.
            if requests > self._peaks.get(endpoint, 1):
                self._peaks[endpoint], self._readings_due[endpoint] = requests, _READINGS
