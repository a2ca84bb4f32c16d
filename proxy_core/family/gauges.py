"""How full and how busy an engine says that its ranks are, in the terms of no one family."""

import math
from typing import NamedTuple, Protocol

NEARLY_FULL = 0.9
# Fewer waiting requests than this may just have arrived, and do not show that a rank is full.
_MANY_WAITING = 4


class Gauges(NamedTuple):
    """How full one rank is."""

    waiting: float = 0
    kv_use: float = 0
    kv_capacity: float = 0  # in tokens; 0 if the engine does not say
    running: float = 0
    has_kv_use: bool = False
    caches_prefixes: bool = True

    @property
    def cache_tokens(self) -> int | None:
        """How many tokens its prefix cache holds, or None if it does not say."""
        return (round(self.kv_capacity) or None) if self.caches_prefixes else 0

    def ceiling(self, tokens: int, counts_waiting: bool) -> float:
        """Return the token count at which the rank is nearly full, if we count `tokens` now."""
        if counts_waiting and self.waiting >= _MANY_WAITING:
            return 0
        if self.kv_capacity:
            return max(0, tokens + (NEARLY_FULL - self.kv_use) * self.kv_capacity)
        return 0 if self.kv_use >= NEARLY_FULL else math.inf


class WorkGauges(NamedTuple):
    """How busy one rank is. A value is None if the engine has no such series."""

    tokens: float | None  # generated since it started
    running: float | None
    waiting: float | None  # for room or for KV


class PromptTokens(NamedTuple):
    """Where a rank has had its prompts' KV from, besides its own prefix cache."""

    pulled: int
    computed: int

    def since(self, earlier: "PromptTokens") -> "PromptTokens":
        return PromptTokens(self.pulled - earlier.pulled, self.computed - earlier.computed)


class Expiries(NamedTuple):
    """What has become of the KV leases that a prefiller has given."""

    run_out: float
    late_reads: float


class Metrics(Protocol):
    """One page of an engine's metrics. `ranks` is how many we take to be behind its port."""

    has_gauges: bool
    is_asleep: bool
    role: str  # as in `Traits`
    rank_count: int  # 0 if it does not say
    expiries: Expiries | None  # of all its ranks together

    def gauges(self, ranks: int) -> list[Gauges]:
        """If we treat several ranks as one, it has the gauges of the fullest."""

    def work(self, ranks: int) -> list[WorkGauges]:
        """If we treat several ranks as one, it has their sum."""

    def prompt_tokens(self, ranks: int) -> dict[int, PromptTokens]:
        """Ranks that do not say are left out."""
