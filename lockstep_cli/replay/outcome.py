"""What one run of the modelled cluster has measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Outcome:
    """Each list has the seconds of each request."""

    waits: list[float] = field(default_factory=list)  # for a slot, a step or KV room
    first_tokens: list[float] = field(default_factory=list)
    tpots: list[float] = field(default_factory=list)
    turns: list[float] = field(default_factory=list)
    decode_time: float = 0
    output_tokens: int = 0
    prompt_tokens: int = 0
    computed_tokens: int = 0  # of prompts, on any engine
    moved_tokens: int = 0
    local_prefills: int = 0
    idle_share: float = 0  # of the ranks' time in steps

    @property
    def mean_tpot(self) -> float:
        return self.decode_time / self.output_tokens

    @property
    def hit_rate(self) -> float:
        return 1 - self.computed_tokens / self.prompt_tokens if self.prompt_tokens else 0.0


def percentile(values: Sequence[float], percent: float) -> float:
    return sorted(values)[math.ceil(percent / 100 * len(values)) - 1]
