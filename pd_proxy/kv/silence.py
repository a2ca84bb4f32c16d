"""Telling a stream whose parser holds its output back from one whose rank has stopped.

Both are silent. So for a request that may be held back, a step of its rank counts as an event, and
the leg's own deadline runs from the latest step. A stream that flows costs no question.
"""

import asyncio
import math
from collections import defaultdict

from pd_proxy.kv.lease_watch import LeaseWatch, Offer
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import ProxyError
from proxy_core.tasks import spawn
from registry import clock

_LONGEST_INTERVAL = 1.0
# We ask from halfway to a deadline, and it takes two readings of a counter to show a step.
_LOOKS_PER_DEADLINE = 8


class SilenceWatch:
    """Puts off the deadlines of silent legs, for as long as their ranks are seen to step."""

    def __init__(self, leases: LeaseWatch) -> None:
        self._leases = leases
        self.configure(math.inf, math.inf)
        self._offers: list[Offer] = []
        self._looks: dict[Endpoint, asyncio.Task[None]] = {}

    def configure(self, shortest_deadline: float, longest_hold: float) -> None:
        self._interval = min(_LONGEST_INTERVAL, shortest_deadline / _LOOKS_PER_DEADLINE)
        self._longest_hold = longest_hold

    def watch(self, offer: Offer) -> None:
        """Watch a streamed decode leg until it ends."""
        self._offers.append(offer)

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(self._interval)
                self._look_around()
        finally:
            for look in self._looks.values():
                look.cancel()

    def _look_around(self) -> None:
        self._offers = [offer for offer in self._offers if not offer.leg.has_ended]
        due: defaultdict[Endpoint, list[Offer]] = defaultdict(list)
        for offer in self._offers:
            length, excused, allowed = offer.leg.silence
            if length > allowed and excused and length >= self._longest_hold:
                # The rank works, so it is not blamed, and another try would take as long.
                why = f"kept stepping, but sent no output in {length:.0f} s; see --reply-timeout"
                offer.leg.fail(ProxyError(504, f"{offer.leg.peer} {why}"))
            elif length - excused >= allowed / 2:
                due[offer.decoder.endpoint].append(offer)
        self._looks = {endpoint: look for endpoint, look in self._looks.items() if not look.done()}
        for endpoint in due.keys() - self._looks:
            self._looks[endpoint] = spawn(self._look(endpoint, due[endpoint]))

    async def _look(self, endpoint: Endpoint, offers: list[Offer]) -> None:
        said = await self._leases.liveness_of(endpoint, offers, self._interval)
        now = clock.now()
        for offer, signs in said.items():
            # Steps say nothing about a request that has not reached the rank.
            if signs.stepped_at > signs.received_at:
                offer.leg.excuse(now - signs.stepped_at)
