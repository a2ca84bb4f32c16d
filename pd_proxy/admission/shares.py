"""How much work each tenant has had, for its weight. No I/O.

Work is counted in tokens: those of the prompt that were not cached, and twice those of the reply.
A request is charged an estimate when it is admitted, and the difference when it has ended.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from proxy_core.exchange.admission import DEFAULT_TENANT

_COST_OF_OUTPUT = 2
_FIRST_GUESS_OF_OUTPUT = 256.0
_SMOOTHING = 0.2


class Priority(IntEnum):
    """A lower number goes first, as in vLLM, whose default is 0."""

    HIGH = 0
    NORMAL = 1
    LOW = 2


@dataclass(eq=False, slots=True)
class Share:
    """One tenant's account at one queue and one priority. The lowest `served` goes next."""

    _on_change: Callable[["Share"], None]
    served: float = 0  # work divided by weight
    settled: float = 0  # the same, without the estimates for requests that have not ended
    admitted_at: float = -math.inf
    typical_output: float = _FIRST_GUESS_OF_OUTPUT

    def add(self, settled: float, estimated: float = 0) -> None:
        self.served += settled + estimated
        self.settled += settled
        self._on_change(self)

    def catch_up(self, settled: float) -> None:
        """A tenant that had nothing waiting has saved nothing up.

        The others' estimates are left out, since they get most of those back for cached prompts.
        """
        if settled > self.settled:
            self.add(settled - self.settled)


@dataclass(eq=False, slots=True)
class Claim:
    """One request's standing in the queues, over all its attempts."""

    tenant: str = DEFAULT_TENANT
    priority: int = Priority.NORMAL
    weight: float = 1.0
    since: float = field(kw_only=True)  # from when its wait counts
    times_displaced: int = 0  # from its decode slot, while it waited for a prefiller
    _estimates: dict[Share, float] = field(default_factory=dict)

    def charge(self, share: Share, prompt_tokens: int) -> None:
        """A retry or a resume is not charged again."""
        if share not in self._estimates:
            work = prompt_tokens + _COST_OF_OUTPUT * share.typical_output
            self._estimates[share] = work / self.weight
            share.add(0, work / self.weight)

    def settle(self, uncached_tokens: int = 0, output_tokens: int = 0) -> None:
        """Call this at the end of every request, or its tenant stays charged with an estimate."""
        work = (uncached_tokens + _COST_OF_OUTPUT * output_tokens) / self.weight
        for share, estimate in self._estimates.items():
            share.add(work, -estimate)
            if output_tokens:
                share.typical_output += _SMOOTHING * (output_tokens - share.typical_output)
        self._estimates.clear()

    def wait_anew(self, now: float) -> None:
        self.since = now

    def note_displaced(self) -> None:
        self.times_displaced += 1


class Shares:
    """The tenants' accounts at one queue. `on_change` is told when one's `served` has changed."""

    def __init__(self, on_change: Callable[[Share], None]) -> None:
        self._on_change = on_change
        self._shares: dict[tuple[str, int], Share] = {}
        self._levels = dict.fromkeys(map(int, Priority), 0.0)

    def of(self, claim: Claim) -> Share:
        key = claim.tenant, claim.priority
        return self._shares.get(key) or self._shares.setdefault(key, Share(self._on_change))

    def level(self, claim: Claim) -> float:
        """Return the most that a tenant of its priority had been served when it was admitted."""
        return self._levels[claim.priority]

    def charge(self, claim: Claim, share: Share, tokens: int, was_idle: bool, now: float) -> None:
        if share.settled >= (level := self._levels[claim.priority]):
            self._levels[claim.priority] = share.settled
        elif was_idle:
            share.catch_up(level)
        share.admitted_at = now
        claim.charge(share, tokens)
