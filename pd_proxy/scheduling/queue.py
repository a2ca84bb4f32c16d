"""The queue in front of a pool, for when its ranks each take only so many requests at once.

A request is bound to a rank only when that rank has room, so none waits behind a long request while
another rank is free. Requests also wait here, for a shorter time, while the pool has no endpoint
at all, which we call an outage.
"""

import asyncio
import math
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from pd_proxy.scheduling.line import PATIENCE, Waiter, next_admitted
from pd_proxy.scheduling.matching import Matching, Need
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import SHUTTING_DOWN, ProxyError, StartOver
from proxy_core.scheduling.load import EndpointLoad, Reservation
from proxy_core.scheduling.policy import Demand, with_room

_OUTAGE_POLL = 0.05


@dataclass(eq=False, slots=True)
class _Waiter(Waiter):
    outcome: asyncio.Future[Reservation[Rank] | ProxyError] = field(default_factory=asyncio.Future)
    outage_timer: asyncio.TimerHandle | None = None  # set while no endpoint could take it


class Queue:
    """Gives each request a reservation in its pool, at once or when a rank has room."""

    def __init__(self, pool: Pool, matching: Matching) -> None:
        self.pool = pool
        self._matching = matching
        self.configure(size=0, timeout=0, outage_grace=0)
        self._is_closed = False
        # The next in line comes first. None of them has a rank with room.
        self._waiting: OrderedDict[_Waiter, Need] = OrderedDict()
        pool.subscribe(self._advance)

    def configure(self, size: int, timeout: float, outage_grace: float) -> None:
        self._size, self._timeout, self._outage_grace = size, timeout, outage_grace

    def __len__(self) -> int:
        return len(self._waiting)

    def slots(self, model: str) -> float:
        """Return how many requests for the model can run at once."""
        ranks = len(self.pool.eligible_ranks(model))
        return ranks * self.pool.slots or math.inf

    def waiting_by_model(self) -> Counter[str]:
        return Counter(need.model for need in self._waiting.values())

    async def reserve(self, need: Need, demand: Demand) -> Reservation[Rank]:
        if endpoints := self._with_room(need):
            return self.pool.reserve(endpoints, demand)
        outcome = await self._wait(need, demand, is_outage=endpoints is None)
        if isinstance(outcome, ProxyError):
            raise outcome
        return outcome

    async def ride_out_outage(self, need: Need) -> None:
        """For work that takes no slot: wait until some endpoint serves the model, or raise."""
        deadline = time.monotonic() + self._outage_grace
        while not self.pool.eligible(need.model):
            if self._is_closed or time.monotonic() >= deadline:
                raise self.pool.outage(need.model)
            await asyncio.sleep(_OUTAGE_POLL)

    def _advance(self) -> None:
        unmet: dict[Need, bool] = {}  # True where the reason is an outage
        for waiter, need in list(self._waiting.items()):
            while need not in unmet and waiter in self._waiting:
                try:
                    endpoints = self._with_room(need)
                except StartOver:
                    self._answer(waiter, StartOver())
                    break
                if endpoints:
                    alike = (other for other, its in self._waiting.items() if its == need)
                    chosen = next_admitted(self.pool.policy, endpoints, alike, time.monotonic())
                    self._answer(chosen, self.pool.reserve(endpoints, chosen.demand))
                else:
                    unmet[need] = endpoints is None
            if waiter in self._waiting:
                self._time_outage(waiter, need, unmet[need])

    def send_back(self) -> None:
        """Have the waiting requests start over, as far as they can."""
        for waiter, need in list(self._waiting.items()):
            if need.can_start_over:
                self._answer(waiter, StartOver())

    def close(self) -> None:
        self._is_closed = True
        for waiter in list(self._waiting):
            self._answer(waiter, ProxyError(503, SHUTTING_DOWN))

    def _with_room(self, need: Need) -> list[EndpointLoad[Rank]] | None:
        """Return the endpoints with room, or None in an outage."""
        endpoints = self._matching.suitable(self.pool, need)
        return with_room([endpoint.load for endpoint in endpoints]) if endpoints else None

    async def _wait(
        self, need: Need, demand: Demand, is_outage: bool
    ) -> Reservation[Rank] | ProxyError:
        if self._is_closed:
            return ProxyError(503, SHUTTING_DOWN)
        busy = f"every {self.pool.role} engine is busy"
        if len(self._waiting) >= self._size and not (need.is_retry or is_outage):
            return ProxyError(429, f"{busy}, and the queue is full at {self._size} requests")
        waiter = _Waiter(demand, due=time.monotonic() + PATIENCE * self._timeout)
        self._waiting[waiter], outcome = need, waiter.outcome
        if need.is_retry:
            self._waiting.move_to_end(waiter, last=False)
        self._time_outage(waiter, need, is_outage)
        timeout = self._timeout
        try:
            await asyncio.wait([outcome], timeout=timeout)
            while waiter.outage_timer and not outcome.done():
                await asyncio.wait([outcome], timeout=timeout)
        except asyncio.CancelledError:
            # The client left in the very turn in which its request was given a rank.
            if outcome.done() and isinstance(reservation := outcome.result(), Reservation):
                reservation.release()
            raise
        finally:
            self._remove(waiter)
        if not outcome.done():
            return ProxyError(429, f"{busy}, and none had room in {timeout:g} s")
        return outcome.result()

    def _time_outage(self, waiter: _Waiter, need: Need, is_outage: bool) -> None:
        def give_up() -> None:
            self._answer(waiter, self._matching.outage(self.pool, need))

        if is_outage and need.decoder and not need.needs_prefiller:
            # Its next attempt has the decoder do the prefill.
            self._answer(waiter, StartOver())
        elif is_outage and not waiter.outage_timer:
            grace = max(self._outage_grace, need.patience)
            waiter.outage_timer = asyncio.get_running_loop().call_later(grace, give_up)
        elif waiter.outage_timer and not is_outage:
            waiter.outage_timer.cancel()
            waiter.outage_timer = None

    def _remove(self, waiter: _Waiter) -> None:
        self._waiting.pop(waiter, None)
        if waiter.outage_timer:
            waiter.outage_timer.cancel()
            waiter.outage_timer = None

    def _answer(self, waiter: _Waiter, outcome: Reservation[Rank] | ProxyError) -> None:
        self._remove(waiter)
        waiter.outcome.set_result(outcome)
