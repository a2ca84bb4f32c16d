"""How much work each tenant has had, for its weight. No I/O.

Work is counted in tokens: those of the prompt that were not cached, and twice those of the reply.
A request is charged an estimate when it is admitted, and the difference when it has ended.
"""

import time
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


class Share:
    """One tenant's account at one queue and one priority. The lowest `served` goes next."""

    __slots__ = ("listeners", "served", "typical_output")

    def __init__(self) -> None:
        self.served = 0.0  # work divided by weight
        self.typical_output = _FIRST_GUESS_OF_OUTPUT
        self.listeners: set[Callable[[Share], None]] = set()

    def add(self, amount: float) -> None:
        self.served += amount
        for on_change in self.listeners:
            on_change(self)

    def catch_up(self, served: float) -> None:
        """A tenant that had nothing waiting has saved nothing up."""
        if served > self.served:
            self.add(served - self.served)


@dataclass(eq=False, slots=True)
class Claim:
    """One request's standing in the queues, over all its attempts."""

    tenant: str = DEFAULT_TENANT
    priority: int = Priority.NORMAL
    weight: float = 1.0
    since: float = field(default_factory=time.monotonic)  # from when its wait counts
    times_displaced: int = 0  # from its decode slot, while it waited for a prefiller
    _charged: dict[Share, float] = field(default_factory=dict)

    def charge(self, share: Share, prompt_tokens: int) -> None:
        """A retry or a resume is not charged again."""
        if share not in self._charged:
            work = self._charged[share] = prompt_tokens + _COST_OF_OUTPUT * share.typical_output
            share.add(work / self.weight)

    def settle(self, uncached_tokens: int, output_tokens: int) -> None:
        work = uncached_tokens + _COST_OF_OUTPUT * output_tokens
        for share, estimate in self._charged.items():
            share.add((work - estimate) / self.weight)
            if output_tokens:
                share.typical_output += _SMOOTHING * (output_tokens - share.typical_output)
        self._charged.clear()

    def wait_anew(self, now: float) -> None:
        self.since = now

    def note_displaced(self) -> None:
        self.times_displaced += 1
