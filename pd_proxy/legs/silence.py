"""Telling a stream whose parser hides its output from one whose rank has stopped.

Both are silent. So for a request whose output may be hidden, a step of its rank counts as an event,
and the leg's own deadline runs from the latest step. A stream that flows costs no question.
"""

import math
from collections.abc import Iterator

from pd_proxy.legs.liveness import DecodeLeg, keep_looking, liveness_of
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import ProxyError
from registry import clock

_LONGEST_INTERVAL = 1.0
# We ask from halfway to a deadline, and it takes two readings of a counter to show a step.
_LOOKS_PER_DEADLINE = 8


class SilenceWatch:
    """Puts off the deadlines of silent legs, for as long as their ranks are seen to step."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._legs: list[DecodeLeg] = []
        self.configure(math.inf, math.inf)

    def configure(self, shortest_deadline: float, longest_silence: float) -> None:
        self._interval = min(_LONGEST_INTERVAL, shortest_deadline / _LOOKS_PER_DEADLINE)
        self._longest_silence = longest_silence

    def watch(self, leg: DecodeLeg) -> None:
        """Watch a streamed leg until it ends."""
        self._legs.append(leg)

    async def run(self) -> None:
        await keep_looking(lambda: self._interval, lambda _: self._find_due(), self._look)

    def _find_due(self) -> Iterator[tuple[Endpoint, DecodeLeg]]:
        self._legs = [one for one in self._legs if not one.leg.has_ended]
        for one in self._legs:
            length, excused, allowed = one.leg.silence
            if length > allowed and excused and length >= self._longest_silence:
                # The rank works, so it is not blamed, and another try would take as long.
                why = f"kept stepping, but sent no output in {length:.0f} s; see --reply-timeout"
                one.leg.fail(ProxyError(504, f"{one.leg.peer} {why}"))
            elif length - excused >= allowed / 2:
                yield one.decoder.endpoint, one

    async def _look(self, endpoint: Endpoint, legs: list[DecodeLeg]) -> None:
        said = await liveness_of(self._prober, endpoint, legs, self._interval)
        now = clock.now()
        for one, liveness in said.items():
            # Steps say nothing about a request that has not reached the rank.
            if liveness.stepped_at > liveness.received_at:
                one.leg.excuse(now - liveness.stepped_at)
