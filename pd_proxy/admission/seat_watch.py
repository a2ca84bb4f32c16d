"""Reading decoders' gauges more often while we are finding out how many seats they have."""

import asyncio
import random
import statistics

from proxy_core.endpoints.endpoint import Endpoint, ranks_of
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.prober import Prober

_INTERVAL = 0.2
# A page of metrics takes time to make and to read, so a large fleet learns more slowly.
_MOST_AT_ONCE = 8


class SeatWatch:
    """Also gives a rank that has never been full the seats of the others, to start from."""

    def __init__(self, decoders: Pool, prober: Prober) -> None:
        self.usual = 0  # the seats of a rank, or 0 if none has ever been full
        self._decoders, self._prober = decoders, prober
        self._is_on = asyncio.Event()

    def configure(self, is_on: bool) -> None:
        if is_on:
            self._is_on.set()
        else:
            self._is_on.clear()

    def restore(self, usual: int) -> None:
        self.usual = usual

    async def run(self) -> None:
        while await self._is_on.wait():
            unsure = list(filter(_is_unsure, self._decoders.serving()))
            for endpoint in random.sample(unsure, min(len(unsure), _MOST_AT_ONCE)):
                self._prober.hurry_gauges(endpoint)
            await asyncio.sleep(_INTERVAL)
            self._share()

    def _share(self) -> None:
        ranks = ranks_of(self._decoders.serving())
        if found := [rank.seats.when_full for rank in ranks if rank.seats.was_seen_full]:
            self.usual = int(statistics.median_low(found))
        for rank in ranks:
            if self.usual and rank.has_gauges and not rank.seats.has_been_full:
                rank.expect_seats(self.usual)


def _is_unsure(endpoint: Endpoint) -> bool:
    # A DP proxy reads its ranks' gauges itself.
    return not endpoint.lists_ranks and any(
        rank.seats.needs_reading(rank.sequences) for rank in endpoint.ranks
    )
