"""Where a request can run now. No I/O.

A rank has room while it has a free slot. If `waits_from` is set, the engines' gauges count too:

1. Ranks that would run one more request at once are preferred.
2. If there is none, that priority and the lower ones wait, unless they are overdue.
3. A higher priority waits only if the ranks are known to be full, and then only if a slot can be
   taken for it from another request, or if several tenants must take turns.
4. Lower priorities leave some headroom.

On prefillers the wait is for tokens, and not for seats. So there a higher priority never waits with
us, and a policy that does not weigh the tokens ahead is kept from the prefillers that are behind.
"""

import contextlib
import math
from typing import Protocol

from pd_proxy.admission.headroom import Headroom
from pd_proxy.admission.lower_prompts import FEW_TOKENS, STEP_TOKENS
from pd_proxy.scheduling.matching import Constraints, Matching
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import StartOver
from proxy_core.scheduling.load import BY_TOKENS, EndpointLoad, Reservation
from proxy_core.scheduling.policy import Demand, with_room


class RoomMaker(Protocol):
    """Something that can take a slot away from one request, for another."""

    def look(self, now: float) -> None:
        """Requests are waiting."""

    def can_make_room(self, endpoints: list[Endpoint], priority: int, now: float) -> bool: ...


class Room:
    """Finds the endpoints of one pool that have room, and reserves a rank on one of them."""

    def __init__(
        self,
        pool: Pool,
        matching: Matching,
        waits_from: int | None,
        is_top_shared: bool,
        maker: RoomMaker | None,
        headroom: Headroom | None,
    ) -> None:
        self.counts_seats = waits_from is not None
        self.maker, self._headroom, self._is_top_shared = maker, headroom, is_top_shared
        self._pool, self._matching, self._waits_from = pool, matching, waits_from
        # The pool gives the same list until an endpoint changes, and it may be a long one.
        self._endpoints: list[Endpoint] = []
        self._loads: list[EndpointLoad[Rank]] = []

    def find(
        self, constraints: Constraints, priority: int, now: float, is_overdue: bool = False
    ) -> list[EndpointLoad[Rank]] | None:
        """Return the endpoints with room, or None in an outage. May raise StartOver."""
        if not (endpoints := self._matching.suitable(self._pool, constraints)):
            return None
        if endpoints is not self._endpoints:
            self._endpoints, self._loads = endpoints, [endpoint.load for endpoint in endpoints]
        if self._waits_from is None:
            return with_room(self._loads)
        may_wait = self.may_wait(priority)
        if self._pool.role == "prefill":
            return self._on_prefillers(may_wait, is_overdue)
        return self._on_decoders(constraints, priority, may_wait, is_overdue, now)

    def _on_prefillers(self, may_wait: bool, is_overdue: bool) -> list[EndpointLoad[Rank]]:
        loads = self._not_behind(with_room(self._loads))
        if not may_wait:
            return loads
        spare = [load for load in loads if _has_little_to_do(load) or load.spare]
        return spare or (loads if is_overdue else [])

    def _on_decoders(
        self, constraints: Constraints, priority: int, may_wait: bool, is_overdue: bool, now: float
    ) -> list[EndpointLoad[Rank]]:
        endpoints, loads = self._endpoints, self._loads
        if not self._may_keep(constraints, endpoints):
            return []
        headroom = None if is_overdue else self._headroom
        if may_wait and headroom and headroom.is_all_that_is_left(loads, priority, now):
            return []
        if may_wait or is_overdue:
            spare = [load for load in loads if load.spare]
            return spare or (with_room(loads) if is_overdue else [])
        if spare := [load for load in loads if load.surely_spare]:
            return spare
        # It would wait inside an engine, so it had better wait a moment for a slot here.
        if all(load.is_full for load in loads):
            maker = self.maker
            if self._is_top_shared or (maker and maker.can_make_room(endpoints, priority, now)):
                return []
        return with_room(loads)

    def may_wait(self, priority: int) -> bool:
        """Say whether it waits with us unless a rank would run it at once."""
        return self._waits_from is not None and priority >= self._waits_from

    def could_take(self, constraints: Constraints) -> list[Endpoint]:
        """Return the endpoints on which a seat that came free would be of use."""
        with contextlib.suppress(StartOver):
            endpoints = self._matching.suitable(self._pool, constraints)
            if self._may_keep(constraints, endpoints):
                return endpoints
        return []

    def free(self, load: EndpointLoad[Rank], priority: int, is_overdue: bool) -> list[float]:
        """Return how many requests each rank has room for, on an endpoint that `find` has given."""
        slots = load.slots
        if self.counts_seats and load.spare:
            return [min(slots - one.taken, one.seats.limit - one.sequences) for one in load.spare]
        if self.may_wait(priority) and not is_overdue:
            return [1]  # it is a prefiller with little to do
        return [slots - rank.taken for rank in load.choices]

    def free_on(
        self, loads: list[EndpointLoad[Rank]], priority: int, enough: float = math.inf
    ) -> float:
        """Return the sum of those, or as much of it as is enough."""
        total = 0.0
        for load in loads:
            if (total := total + sum(self.free(load, priority, False))) >= enough:
                break
        return total

    def reserve(
        self, endpoints: list[EndpointLoad[Rank]], demand: Demand, keeps_slot: bool
    ) -> Reservation[Rank]:
        rank: Rank = self._pool.policy.pick(endpoints, demand)
        if self._waits_from is not None and len((load := rank.endpoint_load).ranks) > 1:
            spare = load.surely_spare or load.spare
            rank = rank if rank in spare else min(spare, key=BY_TOKENS, default=rank)
        reservation = self._pool.reserve_on(rank, demand)
        if keeps_slot and self._headroom:
            self._headroom.note_kept(reservation)
        return reservation

    def _may_keep(self, constraints: Constraints, endpoints: list[Endpoint]) -> bool:
        if not (constraints.keeps_slot and self._headroom and self.counts_seats):
            return True
        return self._headroom.has_room_to_keep([endpoint.load for endpoint in endpoints])

    def _not_behind(self, loads: list[EndpointLoad[Rank]]) -> list[EndpointLoad[Rank]]:
        if len(loads) < 2 or self._pool.policy.reads_prefixes:
            return loads
        tokens = [load.fewest_tokens.tokens for load in loads]
        most = min(tokens) + FEW_TOKENS
        return [load for load, its in zip(loads, tokens, strict=True) if its <= most]


def _has_little_to_do(prefiller: EndpointLoad[Rank]) -> bool:
    """Short prompts share a step, however few it ran at once when they were long."""
    rank = prefiller.fewest_tokens
    return rank.tokens < min(STEP_TOKENS, rank.ceiling)
