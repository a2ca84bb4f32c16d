"""One line of requests for a pool whose members each take only so many at once.

A request is bound to a member only when that member has room, so none waits behind a long one
while another member is free. Requests also wait here, for a shorter time, while the pool has no
member at all.
"""

import asyncio
import math
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from pd_proxy.scheduling.line import PATIENCE, Waiter, next_admitted
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.pool import Pool, Reservation
from proxy_core.errors import ProxyError
from proxy_core.scheduling.load import EndpointLoad
from proxy_core.scheduling.policy import Demand, open_nodes

_OUTAGE_POLL = 0.05
_SHUTTING_DOWN = "the proxy is shutting down"


class Need(NamedTuple):
    model: str
    avoid: frozenset[Endpoint] = frozenset()  # unless there is no other
    is_retry: bool = False  # it has waited its turn once
    patience: float = 0  # with an outage, if that is more than the queue's own


@dataclass(eq=False, slots=True)
class _Waiter(Waiter):
    outcome: asyncio.Future[Reservation | ProxyError] = field(default_factory=asyncio.Future)
    outage_timer: asyncio.TimerHandle | None = None  # set while no member could take it


class Queue:
    def __init__(self, pool: Pool, size: int, timeout: float, outage_grace: float) -> None:
        self.pool = pool
        self._size = size
        self._timeout = timeout
        self._outage_grace = outage_grace
        self._is_closed = False
        # The next in line comes first. None of them has a member with room.
        self._waiting: OrderedDict[_Waiter, Need] = OrderedDict()
        pool.on_release = self.advance

    def __len__(self) -> int:
        return len(self._waiting)

    def slots(self, model: str) -> float:
        ranks = sum(len(endpoint.books.ranks) for endpoint in self.pool.eligible(model))
        return ranks * self.pool.slots or math.inf

    def waiting_by_model(self) -> Counter[str]:
        return Counter(need.model for need in self._waiting.values())

    async def reserve(self, need: Need, demand: Demand) -> Reservation:
        nodes = self._nodes_for(need)
        outcome = self.pool.reserve(nodes, demand) if nodes else await self._wait(need, demand)
        if isinstance(outcome, ProxyError):
            raise outcome
        return outcome

    async def ride_out_outage(self, need: Need) -> None:
        """For work that takes no slot: wait until some member serves the model, or raise."""
        deadline = time.monotonic() + self._outage_grace
        while self.pool.why_empty(need.model):
            if self._is_closed or time.monotonic() >= deadline:
                raise self.pool.outage(need.model)
            await asyncio.sleep(_OUTAGE_POLL)

    def advance(self) -> None:
        """Call this whenever a member may have gained room, come or gone."""
        unmet: dict[Need, bool] = {}  # with whether that is for an outage
        for waiter, need in list(self._waiting.items()):
            while need not in unmet and waiter in self._waiting:
                if nodes := self._nodes_for(need):
                    alike = (other for other, its in self._waiting.items() if its == need)
                    chosen = next_admitted(self.pool.policy, nodes, alike, time.monotonic())
                    self._answer(chosen, self.pool.reserve(nodes, chosen.demand))
                else:
                    unmet[need] = nodes is None
            if waiter in self._waiting:
                self._time_outage(waiter, need, unmet[need])

    def close(self) -> None:
        self._is_closed = True
        for waiter in list(self._waiting):
            self._answer(waiter, ProxyError(503, _SHUTTING_DOWN))

    def _nodes_for(self, need: Need) -> list[EndpointLoad] | None:
        """Those with room, or None if no member serves the model."""
        endpoints = self.pool.eligible(need.model, need.avoid)
        return open_nodes([endpoint.books for endpoint in endpoints]) if endpoints else None

    async def _wait(self, need: Need, demand: Demand) -> Reservation | ProxyError:
        if self._is_closed:
            return ProxyError(503, _SHUTTING_DOWN)
        is_outage = self._nodes_for(need) is None
        busy = f"every {self.pool.role} engine is busy"
        if len(self._waiting) >= self._size and not (need.is_retry or is_outage):
            return ProxyError(429, f"{busy}, and the queue is full at {self._size} requests")
        waiter = _Waiter(demand, due=time.monotonic() + PATIENCE * self._timeout)
        self._waiting[waiter], outcome = need, waiter.outcome
        if need.is_retry:
            self._waiting.move_to_end(waiter, last=False)
        self._time_outage(waiter, need, is_outage)
        try:
            await asyncio.wait([outcome], timeout=self._timeout)
            while waiter.outage_timer and not outcome.done():
                await asyncio.wait([outcome], timeout=self._timeout)
        except asyncio.CancelledError:
            # The client left in the very turn in which its request was given a member.
            if outcome.done() and isinstance(reservation := outcome.result(), Reservation):
                reservation.release()
            raise
        finally:
            self._remove(waiter)
        if not outcome.done():
            return ProxyError(429, f"{busy}, and none had room in {self._timeout:g} s")
        return outcome.result()

    def _time_outage(self, waiter: _Waiter, need: Need, is_outage: bool) -> None:
        def give_up() -> None:
            self._answer(waiter, self.pool.outage(need.model))

        if is_outage and not waiter.outage_timer:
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

    def _answer(self, waiter: _Waiter, outcome: Reservation | ProxyError) -> None:
        self._remove(waiter)
        waiter.outcome.set_result(outcome)
