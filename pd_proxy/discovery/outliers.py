"""Ejecting, for a while, an endpoint that passes its probes and fails its requests.

1. Three failures in a row on one member eject its whole endpoint, and so does one missed deadline.
   The other nodes of its group go with it.
2. It is readmitted after a time that doubles with each ejection. One more failure then ejects it
   again, unless a success or a restart has cleared its record. One that took a request and stayed
   silent must first answer a request of our own, or else the next clients would stall on it too.
3. At most half of a model's endpoints are ejected, so that a request that fails everywhere cannot
   push all the work onto a few.
4. Behind a DP proxy with independent ranks, all this applies to each rank and not to the node.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.lifecycle import Epoch
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import Cause
from proxy_core.tasks import spawn

log = logging.getLogger(__name__)

_STRIKES = 3
_SILENCES = (Cause.SILENT, Cause.STALLED)
_STRIKES_BY_CAUSE = {
    **dict.fromkeys((Cause.UNSENT, Cause.DIED, Cause.FAILED, Cause.DECLINED), 1),
    **dict.fromkeys(_SILENCES, _STRIKES),
}
_LONGEST_REST_FACTOR = 16

_Readmit = Callable[[], None]


@dataclass
class _Record:
    strikes: Counter[str] = field(default_factory=Counter)
    rest_factor: int = 1


class OutlierDetector:
    """Counts each member's failures in a row, and ejects by the rules above."""

    def __init__(self, steps: Callable[[Rank], Awaitable[bool]]) -> None:
        """`steps` sends a rank a request, and says whether it was answered."""
        self.ejections = 0
        self._steps = steps
        self._rests: set[asyncio.Task[None]] = set()
        self._first_rest = 0.0
        self._records: WeakKeyDictionary[Epoch, _Record] = WeakKeyDictionary()

    def configure(self, first_rest: float) -> None:
        self._first_rest = first_rest

    def close(self) -> None:
        for task in self._rests:
            task.cancel()

    def note_success(self, rank: Rank) -> None:
        record = self._records.get(rank.endpoint.lifecycle.epoch)
        if record and record.strikes.pop(_culprit(rank), 0):
            record.rest_factor = 1

    def note_failure(self, rank: Rank, cause: Cause, why: str, pool: Pool, model: str) -> None:
        lifecycle = rank.endpoint.lifecycle
        if not (strikes := _STRIKES_BY_CAUSE.get(cause)) or lifecycle.is_ejected:
            return
        record = self._records.setdefault(lifecycle.epoch, _Record())
        record.strikes[_culprit(rank)] += strikes
        is_out = record.strikes[_culprit(rank)] >= _STRIKES
        if not (is_out and self._first_rest and lifecycle.can_serve):
            return
        witness = rank if cause in _SILENCES else None
        if rank.endpoint.is_independent and len(rank.endpoint.ranks) > 1:
            if _can_spare_rank(rank):
                rest = self._next_rest(record)
                self._readmit_later(rest, witness, [_eject_rank(rank, rest, why)], pool)
            return
        group = [node for node in pool.group_of(rank.endpoint) if not node.lifecycle.is_ejected]
        if _can_spare(len(group), pool, model):
            rest = self._next_rest(record)
            self._readmit_later(rest, witness, [_eject(node, rest, why) for node in group], pool)

    def _readmit_later(
        self, rest: float, witness: Rank | None, readmissions: list[_Readmit], pool: Pool
    ) -> None:
        epoch = witness.endpoint.lifecycle.epoch if witness else None

        async def readmit() -> None:
            await asyncio.sleep(rest)
            while witness and _is_still(witness.endpoint, epoch, pool):
                if await self._steps(witness):
                    break
                await asyncio.sleep(rest)
            for one in readmissions:
                one()
            pool.changed()

        self._rests.add(task := spawn(readmit()))
        task.add_done_callback(self._rests.discard)

    def _next_rest(self, record: _Record) -> float:
        rest = self._first_rest * record.rest_factor
        record.rest_factor = min(2 * record.rest_factor, _LONGEST_REST_FACTOR)
        self.ejections += 1
        return rest


def _culprit(rank: Rank) -> str:
    return rank.name if rank.endpoint.is_independent else rank.stats.name


def _can_spare_rank(rank: Rank) -> bool:
    node = rank.endpoint
    return rank in node.ranks and len(node.resting_ranks) + 1 < len(node.ranks)


def _is_still(endpoint: Endpoint, epoch: Epoch | None, pool: Pool) -> bool:
    """Say whether it is the same process, and still ours."""
    return endpoint.lifecycle.epoch is epoch and pool.endpoints.get(endpoint.address) is endpoint


def _eject_rank(rank: Rank, rest: float, why: str) -> _Readmit:
    rank.endpoint.set_resting(rank.name, True)
    log.warning("rank %s of %s is ejected for %g s: %s", rank.name, rank.endpoint.label, rest, why)
    return lambda: rank.endpoint.set_resting(rank.name, False)


def _eject(endpoint: Endpoint, rest: float, why: str) -> _Readmit:
    lifecycle, reason = endpoint.lifecycle, f"ejected for {rest:g} s: {why}"
    epoch = lifecycle.epoch

    def readmit() -> None:
        # In a later epoch, it may have been ejected anew.
        if lifecycle.epoch is epoch:
            lifecycle.readmitted()

    lifecycle.ejected(reason)
    log.warning("%s is %s", endpoint.label, reason)
    return readmit


def _can_spare(endpoints: int, pool: Pool, model: str) -> bool:
    peers = pool.serving(model)
    resting = sum(peer.lifecycle.is_ejected for peer in peers)
    return 2 * (resting + endpoints) <= len(peers)
