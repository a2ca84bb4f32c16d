"""How much work each tenant has had, for its weight. No I/O.

Work is counted in tokens: those of the prompt that were not cached, and twice those of the reply.
A request is charged an estimate when it is admitted, and the difference when it has ended.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from proxy_core.exchange.admission import DEFAULT_TENANT
from registry import clock

_COST_OF_OUTPUT = 2
_FIRST_GUESS_OF_OUTPUT = 256.0
_SMOOTHING = 0.2


class Priority(IntEnum):
    """A lower number goes first, as in vLLM, whose default is 0."""

    HIGH = 0
    NORMAL = 1
    LOW = 2


class Share:
    """One tenant's account at one queue and one priority. The lowest `served` goes next."""

    __slots__ = ("admitted_at", "estimated", "listeners", "served", "typical_output")

    def __init__(self) -> None:
        self.served = 0.0  # work divided by weight
        self.estimated = 0.0  # the part of that for requests that have not ended
        self.admitted_at = -math.inf
        self.typical_output = _FIRST_GUESS_OF_OUTPUT
        self.listeners: set[Callable[[Share], None]] = set()

    @property
    def settled(self) -> float:
        return self.served - self.estimated

    def add(self, settled: float, estimated: float = 0) -> None:
        self.served += settled + estimated
        self.estimated += estimated
        for on_change in self.listeners:
            on_change(self)

    def note_turn(self, now: float) -> None:
        self.admitted_at = now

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
    since: float = field(default_factory=lambda: clock.now())  # from when its wait counts
    times_displaced: int = 0  # from its decode slot, while it waited for a prefiller
    _charged: dict[Share, float] = field(default_factory=dict)

    def charge(self, share: Share, prompt_tokens: int) -> None:
        """A retry or a resume is not charged again."""
        if share not in self._charged:
            work = self._charged[share] = prompt_tokens + _COST_OF_OUTPUT * share.typical_output
            share.add(0, work / self.weight)

    def settle(self, uncached_tokens: int, output_tokens: int) -> None:
        work = uncached_tokens + _COST_OF_OUTPUT * output_tokens
        for share, estimate in self._charged.items():
            share.add(work / self.weight, -estimate / self.weight)
            if output_tokens:
                share.typical_output += _SMOOTHING * (output_tokens - share.typical_output)
        self._charged.clear()

    def wait_anew(self, now: float) -> None:
        self.since = now

    def note_displaced(self) -> None:
        self.times_displaced += 1
