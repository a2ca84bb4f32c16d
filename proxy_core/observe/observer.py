"""Records each request's outcome and latency, and the lag of the event loop."""

import asyncio
from collections.abc import Callable, Collection, Iterator, Sequence

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import Metric

from proxy_core.api import ROUTES
from proxy_core.api.route import Route
from proxy_core.observe.histograms import Times, histogram
from proxy_core.observe.recent import (
    ChartData,
    Figures,
    FirstTokens,
    Past,
    RecentWindow,
    Sample,
    Spread,
    Totals,
    summary,
)
from proxy_core.observe.series import OnScrape, counter
from proxy_core.observe.timeline import HAND_OFF, PAUSED, PREFILL, QUEUE, Timeline
from proxy_core.observe.tracing import Tracing
from proxy_core.status import Recent
from registry import clock

CLIENT_LEFT = 499  # nginx's status for a client that disconnected
SHORT_TIMES = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)
_TOKEN_TIMES = (0.005, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1)
_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 20, 40, 80, 160)
_OUTCOMES = ("ok", "client_error", "overloaded", "error", "client_left")
_LAG_INTERVAL = 0.25


class Observer:
    """Holds the metrics that are counted as things happen, and the recent figures of /status."""

    def __init__(
        self, output_tokens: Callable[[], int], has_phases: bool, tracing: Tracing | None
    ) -> None:
        self.registry = CollectorRegistry()
        self.tracing = tracing
        self.output_tokens = output_tokens
        self._recent = RecentWindow()
        # Only a PD proxy, which is the one with phases, has a page.
        self._history = ChartData(self._recent) if has_phases else None
        self._ended = self._errors = 0
        ProcessCollector(registry=self.registry)
        # Every series starts at 0, because rate() misses the event that creates a series at 1.
        self._requests = {(path, outcome): 0 for path in ROUTES for outcome in _OUTCOMES}
        self._first_token = {"true": Times(_WAITS), "false": Times(_WAITS)}
        self._per_token = Times(_TOKEN_TIMES)
        phases = (QUEUE, PREFILL, HAND_OFF) if has_phases else ()
        self._phases = {name: Times(_WAITS) for name in phases}
        self._tenants: dict[str, tuple[Times, FirstTokens]] = {}
        self.registry.register(OnScrape(self._series))
        meaning = "How late the proxy's timers fire, which rises when it is short of CPU"
        self._lag = self.histogram("event_loop_lag", meaning, SHORT_TIMES)

    def follow_tenants(self, names: Collection[str]) -> None:
        """Keep the time to first token of these tenants apart, and forget any others."""
        known = self._tenants
        self._tenants = {name: known.get(name) or (Times(_WAITS), FirstTokens()) for name in names}

    def first_token_of(self, tenant: str) -> Spread:
        followed = self._tenants.get(tenant)
        return followed[1].spread(clock.now()) if followed else {}

    def histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        """Return one that any thread may add to."""
        name = f"lockstep_{name}_seconds"
        return Histogram(name, meaning, registry=self.registry, buckets=buckets)

    def count(self, route: Route, status: int, is_over_limit: bool = False) -> None:
        outcome = "client_error" if is_over_limit else _outcome(status)
        self._requests[route.path, outcome] += 1
        self._ended += 1
        if outcome in ("error", "overloaded"):
            self._errors += 1

    def note_times(self, route: Route, timeline: Timeline, tenant: str) -> None:
        if timeline.first_output_at is None or not route.generates:
            return
        wait = timeline.first_output_at - timeline.started
        self._first_token["true" if timeline.is_streamed else "false"].observe(wait)
        phases = {}
        if self._phases and (seconds_in := timeline.before_output):
            queue, prefill = seconds_in[PAUSED] + seconds_in[QUEUE], seconds_in[PREFILL]
            phases = {QUEUE: queue, PREFILL: prefill, HAND_OFF: max(0.0, wait - queue - prefill)}
        for name, seconds in phases.items():
            # A reply that is not streamed does not show when the hand-off ended and decoding began.
            if timeline.is_streamed or name != HAND_OFF:
                self._phases[name].observe(seconds)
        if timeline.is_streamed:
            per_token = timeline.token_time / timeline.token_gaps if timeline.token_gaps else None
            if per_token is not None:
                self._per_token.observe(per_token)
            self._recent.note(Sample(now := clock.now(), wait, per_token, phases))
            if followed := self._tenants.get(tenant):
                followed[0].observe(wait)
                followed[1].note(now, wait)

    def recent(self) -> Recent:
        return summary([self.figures()])

    def figures(self) -> Figures:
        return self._recent.figures(self._totals(0))

    def past(self) -> Past:
        return self._history.past(clock.now()) if self._history else []

    async def run(self, on_lag: Callable[[float, float], None] | None = None) -> None:
        """Keep measuring how late a timer fires. `on_lag` gets the lag and the timer's interval."""
        while True:
            due = clock.now() + _LAG_INTERVAL
            await asyncio.sleep(_LAG_INTERVAL)
            self._lag.observe(lag := max(0.0, clock.now() - due))
            if on_lag:
                on_lag(lag, _LAG_INTERVAL)
            self._recent.note_totals(totals := self._totals(lag))
            if self._history:
                self._history.note(totals)

    def _series(self) -> Iterator[Metric]:
        meaning = "Finished requests, by route and outcome"
        yield counter("requests", meaning, self._requests, ["route", "outcome"])
        meaning = "Time to the first token, or to the whole reply if it is not streamed"
        yield histogram("time_to_first_token", meaning, self._first_token, "streamed")
        meaning = "Mean time between two tokens, observed once for each stream"
        yield histogram("time_per_output_token", meaning, {"": self._per_token})
        if self._phases:
            meaning = "Time to the first token, split into queue, prefill and hand-off"
            yield histogram("first_token_phase", meaning, self._phases, "phase")
            of_tenants = {name: times for name, (times, _) in self._tenants.items()}
            meaning = "Time to the first token of one tenant's streams"
            yield histogram("tenant_time_to_first_token", meaning, of_tenants, "tenant")

    def _totals(self, lag: float) -> Totals:
        return Totals(clock.now(), self._ended, self._errors, self.output_tokens(), lag)


def _outcome(status: int) -> str:
    if status < 400:
        return "ok"
    special = {429: "overloaded", CLIENT_LEFT: "client_left"}
    return special.get(status, "client_error" if status < 500 else "error")
