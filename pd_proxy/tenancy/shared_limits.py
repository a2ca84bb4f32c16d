"""One tenant's limits, when they hold for several workers together."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Mapping

from pd_proxy.doors.quota import Quota, Slot
from pd_proxy.tenancy.limits import TOKENS, Limits, MetLimit
from pd_proxy.tenancy.rates import Rates, amount_of
from pd_proxy.tenancy.settings import TenantSettings
from registry import clock


class SharedLimits(Limits):
    """Use `begin_together` in place of `begin`."""

    def __init__(
        self, on_change: Callable[[], None], tenant: str, rates: Rates, quota: Quota
    ) -> None:
        super().__init__(on_change)
        self._tenant, self._rates, self._quota = tenant, rates, quota
        # By their sequences. The oldest is released first, so a request that has just begun still
        # finds its own.
        self._slots = defaultdict[int, deque[Slot]](deque)
        rates.follow(tenant, self)

    def configure(self, settings: TenantSettings, now: float) -> None:
        super().configure(settings, now)
        self._quota.set_limit(settings.max_concurrent or 0)

    async def begin_together(self, tokens: int, sequences: int) -> MetLimit | None:
        """It waits only near a limit, for what the other workers have to say."""
        if refusal := self._over_rate(tokens, now := clock.now()):
            return self._refuse(refusal)
        if self._open_sequences >= self._most_open:
            return self._refuse_as_full()
        slot = self._quota.take(sequences, now)
        try:
            if not (slot.is_granted or await slot.granted()):
                return self._refuse_as_full()
            if self._rates.must_ask(self._tenant, tokens, now := clock.now()):
                return await self._ask(tokens, slot)
            return self._begin_in(slot, tokens, now, {})
        except asyncio.CancelledError:
            # The client may have left in the very turn in which its request began.
            if slot in self._slots[sequences]:
                self._slots[sequences].remove(slot)
                super().end(sequences)
            slot.release()
            raise

    def end(self, sequences: int) -> None:
        super().end(sequences)
        self._slots[sequences].popleft().release()

    def charge(self, tokens: int, begun_under: int | None, now: float) -> None:
        if bucket := self.levels(now).get(TOKENS):
            before = bucket.level
            super().charge(tokens, begun_under, now)
            self._rates.note_spent(self._tenant, TOKENS, before - bucket.level, now)

    async def _ask(self, tokens: int, slot: Slot) -> MetLimit | None:
        verdict = asyncio.Future[MetLimit | None]()

        def decide(asked_for: Mapping[str, float], now: float) -> None:
            if not verdict.cancelled():
                verdict.set_result(self._begin_in(slot, tokens, now, asked_for))

        self._rates.ask(self._tenant, tokens, decide)
        return await verdict

    def _begin_in(
        self, slot: Slot, tokens: int, now: float, asked_for: Mapping[str, float]
    ) -> MetLimit | None:
        if asked_for and (refusal := self._over_rate(tokens, now, asked_for)):
            self._refuse(refusal)
        elif not (refusal := self.begin(tokens, now, slot.count)):
            self._slots[slot.count].append(slot)
            for name in self._buckets:
                self._rates.note_spent(self._tenant, name, amount_of(name, tokens), now)
            return None
        slot.release()
        return refusal
