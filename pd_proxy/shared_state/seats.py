"""What the workers have learnt of the ranks' seats. Each says the estimates that it made last."""

import math
from collections.abc import Mapping

from msgspec import Struct

from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Part
from pd_proxy.fleet.state import DeploymentState
from proxy_core.endpoints.endpoint import ranks_of
from proxy_core.endpoints.pool import Pool
from proxy_core.scheduling.seats import Estimate

# Each time we look at every rank. Gauges are read no more often than this.
_INTERVAL = 0.2


class Learnt(Struct, omit_defaults=True):
    """Of one deployment."""

    estimates: dict[str, dict[str, Estimate]] = {}  # by role and rank
    usual: int = 0


class SeatsPart(Part[dict[str, Learnt]]):
    name, schema = "seats", dict[str, Learnt]

    def __init__(self, states: Mapping[str, DeploymentState]) -> None:
        self._states = states
        self._heard: dict[str, dict[str, Learnt]] = {}
        self._said: dict[str, Learnt] = {}
        self._due_at = -math.inf

    def say(self, now: float) -> dict[str, Learnt]:
        if now >= self._due_at:
            self._due_at, self._said = now + _INTERVAL, {}
            for name, state in self._states.items():
                queues, watch = state.summed.queues, state.local.seat_watch
                if any(queue.room.counts_seats or queue.room.maker for queue in queues):
                    # This is not done on hearing, since a rank may become known to us later.
                    heard = [said[name] for said in self._heard.values() if name in said]
                    estimates = {one.pool.role: _merge(one.pool, heard, now) for one in queues}
                    watch.restore(watch.usual or max([one.usual for one in heard], default=0))
                    self._said[name] = Learnt(estimates, watch.usual)
        return self._said

    def hear(self, worker: Worker, said: dict[str, Learnt], now: float) -> None:
        self._heard[worker.id] = said

    def forget(self, worker: Worker, has_left: bool, now: float) -> None:
        self._heard.pop(worker.id, None)


def _merge(pool: Pool, heard: list[Learnt], now: float) -> dict[str, Estimate]:
    """Take over the newer estimates, and return those that are still our own."""
    ranks = {rank.shared_name: rank for rank in ranks_of(pool.endpoints.values())}
    is_changed = False
    for said in heard:
        for name, estimate in said.estimates.get(pool.role, {}).items():
            if (rank := ranks.get(name)) and rank.seats.adopt(estimate, now):
                rank.endpoint_load.changed()
                is_changed = True
    if is_changed:
        pool.changed()
    return {name: own for name, rank in ranks.items() if (own := rank.seats.own_estimate)}
