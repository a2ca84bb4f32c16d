"""Turning new requests away when the front door's CPU is full. No I/O.

A DP proxy never does this: its requests have been prefilled, so refusing them would only add work.

We go by how late a timer fires. A burst, or a freeze of the whole process, makes it late once or a
few times. Only lateness that goes on for seconds is overload.

With tenants, a tenant is spared while those that give way before it cause a fair part of the load.
"""

import bisect
import itertools
from collections import defaultdict

from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.standing import Standing, Standings

_OVERLOADED = "this proxy is overloaded: its event loop has been running late for seconds"
# A loop that is this late adds as much to each token, and many times as much to a first token.
LATE = 0.05
SUSTAINED = 3.0
# However late one timer is, it counts for no more than this. The process may have been frozen.
_MOST_COUNTED = 0.5
# A refusal takes CPU too. If we refused everything, clients that retry at once would starve all.
_MOST_REFUSED = 0.9
_STEP = 0.15
# A tenant's load is its open requests and its recent work, of which each reading keeps this part.
_KEPT = 0.9
# A peer gives way first only if it has so many times the load, for its weight.
_CLEARLY_MORE = 2
# A tenant is spared if those that give way before it have this part of its own load.
_FAIR_PART = 0.1


class _Blame:
    """Says which tenants are to be refused, going by their loads at one moment."""

    def __init__(self, loads: dict[Standing, float]) -> None:
        self._loads = loads
        ranked = sorted((one.rank(load), load) for one, load in loads.items())
        self._ranks = [rank for rank, _ in ranked]
        self._sums = [0, *itertools.accumulate(load for _, load in ranked)]
        refused = [one.priority for one, load in loads.items() if load >= 1 and self._hits(one)]
        self._highest_refused = min(refused, default=None)

    def share_of(self, standing: Standing, refused_share: float) -> float:
        if self._highest_refused is not None and standing.priority > self._highest_refused:
            return 1
        return refused_share if self._hits(standing) else 0

    def _hits(self, standing: Standing) -> bool:
        load = self._loads.get(standing, 0)
        # Its own load is among those that rank no higher.
        first = bisect.bisect(self._ranks, standing.rank(_CLEARLY_MORE * load))
        return self._sums[-1] - self._sums[first] < max(1, _FAIR_PART * load)


class Overload:
    """Refuses a share of new requests, which grows for as long as the event loop runs late."""

    def __init__(self, standings: Standings | None = None) -> None:
        self.refused_share = 0.0
        self._late_for = 0.0
        self._refusals_due = defaultdict[Standing | None, float](float)
        self._standings = standings or Standings()
        self._work: dict[Standing, tuple[float, float]] = {}  # ever, and of late
        self._blame = _Blame({})

    def note_lag(self, lag: float, interval: float) -> None:
        """A timer that was set for `interval` fired `lag` late."""
        if lag >= LATE:
            self._late_for = min(SUSTAINED, self._late_for + min(interval + lag, _MOST_COUNTED))
            if self._late_for == SUSTAINED:
                self.refused_share = min(_MOST_REFUSED, self.refused_share + _STEP)
        else:
            # Even a full loop is punctual now and then, so once does not wipe the record.
            self._late_for = max(0.0, self._late_for - interval)
            self.refused_share = max(0.0, self.refused_share - 2 * _STEP)
        self._work = {one: (one.work, self._recent_work(one)) for one in self._standings}
        if self.refused_share:
            loads = {one: recent + one.open_requests for one, (_, recent) in self._work.items()}
            self._blame = _Blame(loads)

    def shed_load(self, standing: Standing | None) -> None:
        if self.refused_share and self.refuses_next(standing):
            raise ProxyError(429, _OVERLOADED, cause=Cause.UNSENT)

    def refuses_next(self, standing: Standing | None = None) -> bool:
        share = self.refused_share
        due = self._refusals_due[standing] + (
            self._blame.share_of(standing, share) if standing else share
        )
        self._refusals_due[standing] = due % 1
        return due >= 1

    def _recent_work(self, standing: Standing) -> float:
        ever, recent = self._work.get(standing, (0, 0))
        return _KEPT * recent + standing.work - ever
