"""One line of requests for a pool whose members each take only so many at once.

A request is bound to a member only when that member has room, so none waits behind a long one
while another member is free.
"""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass

from proxy_core.errors import ProxyError
from proxy_core.members.pool import Pool, Reservation


@dataclass(frozen=True)
class QueueLimits:
    per_member: int  # 0 is no limit
    size: int
    timeout: float


class Queue:
    def __init__(self, pool: Pool, limits: QueueLimits) -> None:
        self.pool = pool
        self.limits = limits
        # Each waiter with its model, oldest first. None of them has a member with room.
        self._waiting: dict[asyncio.Future[Reservation | ProxyError], str] = {}
        pool.on_release = self.advance

    def __len__(self) -> int:
        return len(self._waiting)

    def slots(self, model: str) -> float:
        return len(self.pool.serving(model)) * self.limits.per_member or math.inf

    def waiting_by_model(self) -> Counter[str]:
        return Counter(self._waiting.values())

    async def reserve(self, model: str) -> Reservation:
        outcome = self._try(model) or await self._wait(model)
        if isinstance(outcome, ProxyError):
            raise outcome
        return outcome

    def advance(self) -> None:
        """Call this whenever a member may have gained room, come or gone."""
        if not self._waiting:
            return
        full: set[str] = set()
        for waiter, model in list(self._waiting.items()):
            if model in full:
                continue
            if outcome := self._try(model):
                self._answer(waiter, outcome)
            else:
                full.add(model)

    def close(self) -> None:
        for waiter in list(self._waiting):
            self._answer(waiter, ProxyError(503, "the proxy is shutting down"))

    def _try(self, model: str) -> Reservation | ProxyError | None:
        if not (candidates := self.pool.serving(model)):
            return ProxyError(503, self.pool.why_empty(model))
        if limit := self.limits.per_member:
            candidates = [member for member in candidates if member.in_flight < limit]
        return self.pool.reserve(candidates) if candidates else None

    async def _wait(self, model: str) -> Reservation | ProxyError:
        busy, limits = f"every {self.pool.role} engine is busy", self.limits
        if len(self._waiting) >= limits.size:
            return ProxyError(429, f"{busy}, and the queue is full at {limits.size} requests")
        waiter = asyncio.get_running_loop().create_future()
        self._waiting[waiter] = model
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
        result: Reservation | ProxyError = waiter.result()
        return result

    def _answer(
        self, waiter: asyncio.Future[Reservation | ProxyError], outcome: Reservation | ProxyError
    ) -> None:
        del self._waiting[waiter]
        waiter.set_result(outcome)
