"""Sending comments on a silent stream, so that nothing on the way takes it for dead."""

import asyncio
import math

from pd_proxy.admission.claim import Claim
from pd_proxy.filters.base import Filter
from proxy_core.api.events import Event
from proxy_core.api.notes import showed_something
from proxy_core.http.messages import Head
from proxy_core.relay.outlet import Outlet
from registry import clock

COMMENT = b": keep-alive\n\n"
_HEAD = Head(200, [(b"content-type", b"text/event-stream; charset=utf-8")])
# A suspended stream gets comments this often, even if they are otherwise turned off.
_WHILE_SUSPENDED = 5.0
# A timer may fire this much early.
_SLACK = 0.002
# A request that one deployment has refused may go on to another, and then needs its head after all.
_AFTER_REFUSAL = 0.05


class KeepAlive(Filter):
    """Notes when something last reached the client. Close it at the end of the request."""

    def __init__(self, outlet: Outlet, claim: Claim, interval: float) -> None:
        """With an interval of 0, only a suspended stream gets comments."""
        self._outlet, self._claim, self._interval = outlet, claim, interval
        self._sent_at = clock.now()
        self._suspended: set[object] = set()
        self._timer: asyncio.TimerHandle | None = None
        if interval:
            self._look_after(interval)

    def on_events(self, events: list[Event]) -> list[Event]:
        self._sent_at = clock.now()
        return events

    def on_notes(self, notes: list[bytes]) -> None:
        if any(map(showed_something, notes)):
            self._sent_at = clock.now()

    def note_suspended(self, stream: object) -> None:
        self._suspended.add(stream)
        self._comment()
        if not self._timer:
            self._look_after(_WHILE_SUSPENDED)

    def note_running(self, stream: object) -> None:
        self._suspended.discard(stream)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _look_after(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def _look(self) -> None:
        self._timer = None
        if not (self._interval or self._suspended):
            return
        interval = self._interval or _WHILE_SUSPENDED
        left = self._sent_at + interval - clock.now()
        if left > _SLACK:
            self._look_after(left)
        elif self._outlet.has_begun or self._claim.try_to_commit():
            self._look_after(interval)
            if self._outlet.throttled_at == math.inf:
                self._comment()
        else:
            self._look_after(_AFTER_REFUSAL)

    def _comment(self) -> None:
        self._claim.commit()
        self._outlet.begin(_HEAD)
        self._outlet.write([Event.comment(COMMENT)])
