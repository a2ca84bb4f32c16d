"""Learning from an engine's own metrics how full and how busy its ranks are."""

import asyncio
import contextlib
import math
from collections.abc import Callable

from proxy_core.endpoints.asking import Asker
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.rhythm import recently
from proxy_core.family.gauges import Metrics
from proxy_core.scheduling.seats import Reading
from proxy_core.tasks import spawn
from registry import clock

_WITHOUT_GAUGES_INTERVAL = 30.0
_FAILURES_IGNORED = 5
# However many requests need a fresh page, an engine is not asked more often than this.
_REST = 0.1


class GaugeReader:
    """Reads one engine's metrics at intervals, and whenever someone needs them fresh."""

    def __init__(self, endpoint: Endpoint, asker: Asker, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a page shows that the engine is not as we knew it."""
        self.is_asleep = False
        self._read_at = -math.inf  # when the latest page was asked for
        self._tried_at = -math.inf  # and the latest answer of any kind
        self._endpoint = endpoint
        self._asker = asker
        self._on_change = on_change
        self._has_gauges, self._failures = False, 0
        self._reading: asyncio.Task[None] | None = None

    async def keep_reading(self, interval: float) -> None:
        endpoint, rhythm = self._endpoint, self._asker.rhythm
        try:
            while True:
                await asyncio.sleep(rhythm.delay(interval, clock.now()))
                if not endpoint.lifecycle.is_up:
                    continue
                # A DP proxy reads its ranks' gauges, and reports them in its heartbeats.
                if not endpoint.lists_ranks:
                    await self.read(recently(interval, clock.now()))
                if endpoint.lists_ranks or not self._has_gauges:
                    await asyncio.sleep(rhythm.delay(_WITHOUT_GAUGES_INTERVAL, clock.now()))
        finally:
            if self._reading:
                self._reading.cancel()

    async def read(self, since: float, within: float | None = None) -> None:
        """Those who ask at the same time share one reading. So do siblings, from `since` on."""
        await asyncio.wait([self._begin(since)], timeout=within)

    def hurry(self) -> None:
        """Begin a reading, unless the engine has shown that it has no gauges."""
        if self._has_gauges or not self._reading:
            self._begin(clock.now() - _REST)

    def _begin(self, since: float) -> asyncio.Task[None]:
        if not self._reading or self._reading.done():
            self._reading = spawn(self._read(max(since, math.nextafter(self._tried_at, math.inf))))
        return self._reading

    async def read_since(self, since: float, within: float) -> bool:
        """Say whether we have, or can get in time, a page that was asked for since then."""
        deadline = clock.now() + within
        # A reading that is under way may have begun too early.
        for _ in range(2):
            if self._read_at < since:
                await asyncio.sleep(max(0, self._read_at + _REST - clock.now()))
            if self._read_at < since:
                await self.read(since, deadline - clock.now())
        return self._read_at >= since

    async def _read(self, since: float) -> None:
        endpoint, asked_at, status, page = self._endpoint, clock.now(), 0, b""
        probes = endpoint.family.probes
        with contextlib.suppress(OSError):
            answer, asked_at = await self._asker.probe(endpoint.address, probes.METRICS_PATH, since)
            status, page, self._tried_at = answer.status, answer.body, asked_at
            for member in endpoint.members:
                member.activity.note_answer(asked_at)
        page, self._failures = (page, 0) if status == 200 else (b"", self._failures + 1)
        # A full engine is the likeliest not to answer, so a few failures keep its last gauges.
        if endpoint.lists_ranks or (self._has_gauges and 0 < self._failures <= _FAILURES_IGNORED):
            return
        metrics = probes.read_metrics(page)
        self._has_gauges |= metrics.has_gauges
        if page:
            self._read_at = asked_at
            endpoint.note_expiries(metrics.expiries)
        if metrics.rank_count and (len(endpoint.members) > 1 or endpoint.counts_own_ranks):
            endpoint.note_ranks_found(metrics.rank_count)
        members = endpoint.members
        self._note_ranks(metrics, has_page=bool(page))
        for member, work in zip(members, metrics.work(len(members)), strict=True):
            member.activity.note_work(work, asked_at)
        if len(members) > 1 and page:
            endpoint.activity.note_answer(asked_at)
            endpoint.activity.note_work(metrics.work(1)[0], asked_at)
        self.is_asleep = metrics.is_asleep
        has_new_role = metrics.role and endpoint.traits.role not in ("", metrics.role)
        if (self.is_asleep or has_new_role) and endpoint.lifecycle.is_up:
            self._on_change()

    def _note_ranks(self, metrics: Metrics, has_page: bool) -> None:
        endpoint, ranks = self._endpoint, self._endpoint.ranks
        for rank, gauges in zip(ranks, metrics.gauges(len(ranks)), strict=True):
            # Prompts nearly always wait in a prefiller, and we count those ourselves.
            rank.set_ceiling(gauges.ceiling(rank.tokens, counts_waiting=endpoint.role != "prefill"))
            # A cache keeps its size while the page cannot be read.
            cache_tokens = gauges.cache_tokens if has_page else rank.cache_tokens
            cache_tokens = cache_tokens if endpoint.traits.caches_prefixes else 0
            rank.note_kv(cache_tokens, min(1, gauges.kv_use) if gauges.has_kv_use else None)
            if self._has_gauges:
                number = rank.seats.reading.number + 1
                reading = Reading(number, int(gauges.waiting), int(gauges.running))
                rank.note_reading(reading, clock.now())
        by_rank = metrics.prompt_tokens(len(ranks))
        endpoint.note_prompt_tokens({ranks[at].name: counts for at, counts in by_rank.items()})
