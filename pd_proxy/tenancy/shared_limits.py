"""One tenant's limits, when they hold for several workers together."""

import asyncio
from collections.abc import Callable, Mapping

from pd_proxy.doors.quota import Quota, Slot
from pd_proxy.tenancy.limits import TOKENS, Limits, MetLimit
from pd_proxy.tenancy.rates import Rates, amount_of
from pd_proxy.tenancy.settings import TenantSettings
from proxy_core.errors import OverLimit
from registry import clock


class SharedLimits(Limits):
    """Use `begin_together` in place of `begin`, and end the request through its `Opening`."""

    def __init__(
        self, on_change: Callable[[], None], tenant: str, rates: Rates, quota: Quota
    ) -> None:
        super().__init__(on_change)
        self._tenant, self._rates, self._quota = tenant, rates, quota
        rates.follow(tenant, self)

    def configure(self, settings: TenantSettings, now: float) -> None:
        super().configure(settings, now)
        self._quota.set_limit(settings.max_concurrent or 0)

    async def begin_together(self, tokens: int, sequences: int) -> "Opening | MetLimit":
        """It waits only near a limit, for what the other workers have to say."""
        if refusal := self._over_rate(tokens, now := clock.now()):
            return self._refuse(refusal)
        if self._open_sequences >= self._most_open:
            return self._refuse_as_full()
        slot, verdict = self._quota.take(sequences, now), None
        try:
            if not (slot.is_granted or await slot.granted()):
                return self._refuse_as_full()
            if not self._rates.must_ask(self._tenant, tokens, now := clock.now()):
                return self._begin_in(slot, tokens, now, {})
            return await (verdict := self._ask(tokens, slot))
        except asyncio.CancelledError:
            # The client may have left in the very turn in which its request began.
            if verdict and not verdict.cancelled() and isinstance(it := verdict.result(), Opening):
                it.end()
            slot.release()
            raise

    def charge(self, tokens: int, begun_under: int | None, now: float) -> None:
        if bucket := self.levels(now).get(TOKENS):
            before = bucket.level
            super().charge(tokens, begun_under, now)
            self._rates.note_spent(self._tenant, TOKENS, before - bucket.level, now)

    def take_again(self, lost: Slot, now: float) -> Slot:
        lost.release()
        return self._quota.take(lost.count, now)

    def error_for_full(self) -> OverLimit:
        return self._refuse_as_full().error_for(self._tenant)

    def _refuse_as_full(self) -> MetLimit:
        refusal = super()._refuse_as_full()
        if self._quota.is_last_share and self._open_sequences < self._most_open:
            why = f"{refusal.why}, or at this front door's share of it while it lacks the store"
            return refusal._replace(why=why)
        return refusal

    def _ask(self, tokens: int, slot: Slot) -> "asyncio.Future[Opening | MetLimit]":
        verdict = asyncio.Future[Opening | MetLimit]()

        def decide(asked_for: Mapping[str, float], now: float) -> None:
            if not verdict.cancelled():
                verdict.set_result(self._begin_in(slot, tokens, now, asked_for))

        self._rates.ask(self._tenant, tokens, decide)
        return verdict

    def _begin_in(
        self, slot: Slot, tokens: int, now: float, asked_for: Mapping[str, float]
    ) -> "Opening | MetLimit":
        if asked_for and (refusal := self._over_rate(tokens, now, asked_for)):
            self._refuse(refusal)
        elif not (refusal := self.begin(tokens, now, slot.count)):
            for name in self._buckets:
                self._rates.note_spent(self._tenant, name, amount_of(name, tokens), now)
            return Opening(self, slot)
        slot.release()
        return refusal


class Opening:
    """One open request's place under its tenant's `max-concurrent`."""

    __slots__ = ("_limits", "_slot")

    def __init__(self, limits: SharedLimits, slot: Slot) -> None:
        self._limits, self._slot = limits, slot

    async def confirm(self) -> None:
        """Raise a 429 if this worker was frozen, and the others have taken the place."""
        if self._slot.may_be_lost(now := clock.now()):
            self._slot = self._limits.take_again(self._slot, now)
        if not await self._slot.granted():
            raise self._limits.error_for_full()

    def end(self) -> None:
        self._limits.end(self._slot.count)
        self._slot.release()
