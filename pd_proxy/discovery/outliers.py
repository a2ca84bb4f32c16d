"""Resting an engine that passes its probes and fails its requests.

1. Three failures in a row on one member eject its whole engine, and so does one missed deadline.
   The other nodes of its group go with it.
2. It is back after a time that doubles with each ejection, and then one failure is enough. A
   success forgives the member, and a restart the whole engine.
3. At most half of a model's engines are ejected, so that a request that fails everywhere cannot
   push all the work onto a few.
"""

import asyncio
import logging
from weakref import WeakKeyDictionary

from proxy_core.endpoints.endpoint import Endpoint, Epoch, Member
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import Cause

log = logging.getLogger(__name__)

_STRIKES = 3
_STRIKES_BY_CAUSE = {
    **dict.fromkeys((Cause.UNSENT, Cause.DIED, Cause.FAILED, Cause.DECLINED), 1),
    **dict.fromkeys((Cause.SILENT, Cause.STALLED), _STRIKES),
}
_LONGEST_REST_FACTOR = 16


class OutlierDetector:
    def __init__(self, first_rest: float) -> None:
        self.ejections = 0
        self._first_rest = first_rest
        self._factors: WeakKeyDictionary[Epoch, int] = WeakKeyDictionary()

    def note_success(self, member: Member) -> None:
        if member.strikes:
            member.strikes = 0
            self._factors.pop(member.endpoint.epoch, None)

    def note_failure(self, member: Member, cause: Cause, why: str, pool: Pool, model: str) -> None:
        endpoint = member.endpoint
        if not (strikes := _STRIKES_BY_CAUSE.get(cause)) or endpoint.ejected_reason:
            return
        member.strikes += strikes
        if member.strikes < _STRIKES or not self._first_rest or not endpoint.can_serve:
            return
        group = [node for node in pool.group_of(endpoint) if not node.ejected_reason]
        if _can_spare(len(group), pool, model):
            factor = self._factors.get(endpoint.epoch, 1)
            self._factors[endpoint.epoch] = min(2 * factor, _LONGEST_REST_FACTOR)
            self.ejections += 1
            for node in group:
                self._eject(node, self._first_rest * factor, why, pool)

    def _eject(self, endpoint: Endpoint, rest: float, why: str, pool: Pool) -> None:
        def readmit(epoch: Epoch) -> None:
            if endpoint.epoch is epoch:
                endpoint.ejected_reason = ""
                pool.on_release()

        endpoint.ejected_reason = f"ejected for {rest:g} s: {why}"
        log.warning("%s is %s", endpoint.label, endpoint.ejected_reason)
        asyncio.get_running_loop().call_later(rest, readmit, endpoint.epoch)


def _can_spare(endpoints: int, pool: Pool, model: str) -> bool:
    peers = [other for other in pool.endpoints.values() if other.can_serve and other.serves(model)]
    resting = sum(bool(other.ejected_reason) for other in peers)
    return 2 * (resting + endpoints) <= len(peers)
