"""One line of requests for a pool whose members each take only so many at once.

A request is bound to a member only when that member has room, so none waits behind a long one
while another member is free.
"""

import asyncio
import math
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy_core.errors import ProxyError
from proxy_core.members.engine import Engine
from proxy_core.members.pool import Pool, Reservation
from proxy_core.routing.books import NodeBooks
from proxy_core.routing.line import PATIENCE, Waiter, next_admitted
from proxy_core.routing.policies.base import Demand, open_nodes


class Need(NamedTuple):
    model: str
    avoid: frozenset[Engine] = frozenset()  # unless there is no other
    is_retry: bool = False  # it has waited its turn once


@dataclass(eq=False, slots=True)
class _Waiter(Waiter):
    outcome: asyncio.Future[Reservation | ProxyError] = field(default_factory=asyncio.Future)


class Queue:
    def __init__(self, pool: Pool, size: int, timeout: float) -> None:
        self.pool = pool
        self._size = size
        self._timeout = timeout
        # The next in line comes first. None of them has a member with room.
        self._waiting: OrderedDict[_Waiter, Need] = OrderedDict()
        pool.on_release = self.advance

    def __len__(self) -> int:
        return len(self._waiting)

    def slots(self, model: str) -> float:
        ranks = sum(len(engine.books.ranks) for engine in self.pool.eligible(model))
        return ranks * self.pool.slots or math.inf

    def waiting_by_model(self) -> Counter[str]:
        return Counter(need.model for need in self._waiting.values())

    async def reserve(self, need: Need, demand: Demand) -> Reservation:
        if isinstance(nodes := self._nodes_for(need), ProxyError):
            raise nodes
        outcome = self.pool.reserve(nodes, demand) if nodes else await self._wait(need, demand)
        if isinstance(outcome, ProxyError):
            raise outcome
        return outcome

    def advance(self) -> None:
        """Call this whenever a member may have gained room, come or gone."""
        unmet: set[Need] = set()
        for waiter, need in list(self._waiting.items()):
            while need not in unmet and waiter in self._waiting:
                if isinstance(nodes := self._nodes_for(need), ProxyError):
                    self._answer(waiter, nodes)
                elif nodes:
                    alike = (other for other, its in self._waiting.items() if its == need)
                    chosen = next_admitted(self.pool.policy, nodes, alike, time.monotonic())
                    self._answer(chosen, self.pool.reserve(nodes, chosen.demand))
                else:
                    unmet.add(need)

    def close(self) -> None:
        for waiter in list(self._waiting):
            self._answer(waiter, ProxyError(503, "the proxy is shutting down"))

    def _nodes_for(self, need: Need) -> list[NodeBooks] | ProxyError:
        if not (engines := self.pool.eligible(need.model, need.avoid)):
            return ProxyError(503, self.pool.why_empty(need.model))
        return open_nodes([engine.books for engine in engines])

    async def _wait(self, need: Need, demand: Demand) -> Reservation | ProxyError:
        busy = f"every {self.pool.role} engine is busy"
        if len(self._waiting) >= self._size and not need.is_retry:
            return ProxyError(429, f"{busy}, and the queue is full at {self._size} requests")
        waiter = _Waiter(demand, due=time.monotonic() + PATIENCE * self._timeout)
        self._waiting[waiter], outcome = need, waiter.outcome
        if need.is_retry:
            self._waiting.move_to_end(waiter, last=False)
        try:
            await asyncio.wait([outcome], timeout=self._timeout)
        except asyncio.CancelledError:
            # The client left in the very turn in which its request was given a member.
            if outcome.done() and isinstance(reservation := outcome.result(), Reservation):
                reservation.release()
            raise
        finally:
            self._waiting.pop(waiter, None)
        if not outcome.done():
            return ProxyError(429, f"{busy}, and none had room in {self._timeout:g} s")
        return outcome.result()

    def _answer(self, waiter: _Waiter, outcome: Reservation | ProxyError) -> None:
        del self._waiting[waiter]
        waiter.outcome.set_result(outcome)
