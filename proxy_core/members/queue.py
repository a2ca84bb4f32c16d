"""One line of requests for a pool whose members each take only so many at once.

A request is bound to a member only when that member has room, so none waits behind a long one
while another member is free.
"""

import asyncio
import math
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from proxy_core.errors import ProxyError
from proxy_core.members.engine import Engine, Member
from proxy_core.members.pool import Pool, Reservation

_Waiter = asyncio.Future[Reservation | ProxyError]


@dataclass(frozen=True)
class QueueLimits:
    per_rank: int  # 0 is no limit
    size: int
    timeout: float


class Need(NamedTuple):
    model: str
    avoid: frozenset[Engine] = frozenset()  # unless there is no other
    is_retry: bool = False  # it has waited its turn once


class Queue:
    def __init__(self, pool: Pool, limits: QueueLimits) -> None:
        self.pool = pool
        self.limits = limits
        # The next in line comes first. None of them has a member with room.
        self._waiting: OrderedDict[_Waiter, Need] = OrderedDict()
        pool.on_release = self.advance

    def __len__(self) -> int:
        return len(self._waiting)

    def slots(self, model: str) -> float:
        return sum(map(self._slots_of, self.pool.serving(model))) or math.inf

    def waiting_by_model(self) -> Counter[str]:
        return Counter(need.model for need in self._waiting.values())

    async def reserve(self, need: Need) -> Reservation:
        outcome = self._try(need) or await self._wait(need)
        if isinstance(outcome, ProxyError):
            raise outcome
        return outcome

    def advance(self) -> None:
        """Call this whenever a member may have gained room, come or gone."""
        if not self._waiting:
            return
        unmet: set[Need] = set()
        for waiter, need in list(self._waiting.items()):
            if need in unmet:
                continue
            if outcome := self._try(need):
                self._answer(waiter, outcome)
            else:
                unmet.add(need)

    def close(self) -> None:
        for waiter in list(self._waiting):
            self._answer(waiter, ProxyError(503, "the proxy is shutting down"))

    def _slots_of(self, member: Member) -> int:
        return self.limits.per_rank * (len(member.engine.node_ranks) or 1)

    def _try(self, need: Need) -> Reservation | ProxyError | None:
        if not (candidates := self.pool.serving(need.model, need.avoid)):
            return ProxyError(503, self.pool.why_empty(need.model))
        if self.limits.per_rank:
            candidates = [one for one in candidates if one.in_flight < self._slots_of(one)]
        return self.pool.reserve(candidates) if candidates else None

    async def _wait(self, need: Need) -> Reservation | ProxyError:
        busy, limits = f"every {self.pool.role} engine is busy", self.limits
        if len(self._waiting) >= limits.size and not need.is_retry:
            return ProxyError(429, f"{busy}, and the queue is full at {limits.size} requests")
        waiter: _Waiter = asyncio.get_running_loop().create_future()
        self._waiting[waiter] = need
        if need.is_retry:
            self._waiting.move_to_end(waiter, last=False)
        try:
            await asyncio.wait([waiter], timeout=limits.timeout)
        except asyncio.CancelledError:
            # The client left in the very turn in which its request was given a member.
            if waiter.done() and isinstance(outcome := waiter.result(), Reservation):
                outcome.release()
            raise
        finally:
            self._waiting.pop(waiter, None)
        if not waiter.done():
            return ProxyError(429, f"{busy}, and none had room in {limits.timeout:g} s")
        return waiter.result()

    def _answer(self, waiter: _Waiter, outcome: Reservation | ProxyError) -> None:
        del self._waiting[waiter]
        waiter.set_result(outcome)
