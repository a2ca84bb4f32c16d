"""Turning new requests away when the front door's CPU is full. No I/O.

A DP proxy never does this: its requests have been prefilled, so refusing them would only add work.

We go by how late a timer fires. A burst, or a freeze of the whole process, makes it late once or a
few times. Only lateness that goes on for seconds is overload.
"""

from proxy_core.errors import Cause, ProxyError

_OVERLOADED = "this proxy is overloaded: its event loop has been running late for seconds"
# A loop that is this late adds as much to each token, and many times as much to a first token.
LATE = 0.05
SUSTAINED = 3.0
# However late one timer is, it counts for no more than this. The process may have been frozen.
_MOST_COUNTED = 0.5
# A refusal takes CPU too. If we refused everything, clients that retry at once would starve all.
_MOST_REFUSED = 0.9
_STEP = 0.15


class Overload:
    """Refuses a share of new requests, which grows for as long as the event loop runs late."""

    def __init__(self) -> None:
        self.refused_share = 0.0
        self._late_for = 0.0
        self._refusals_due = 0.0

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

    def shed_load(self) -> None:
        if self.refuses_next():
            raise ProxyError(429, _OVERLOADED, cause=Cause.UNSENT)

    def refuses_next(self) -> bool:
        self._refusals_due += self.refused_share
        if self._refusals_due < 1:
            return False
        self._refusals_due -= 1
        return True
