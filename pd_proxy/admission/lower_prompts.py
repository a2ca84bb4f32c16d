"""The prompts that engines are computing, but for those of the top priority. No I/O.

An engine finishes a prompt that it has begun before it takes the next, whatever their priorities.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable

from pd_proxy.admission.said import Prompts, Speaker
from proxy_core.endpoints.endpoint import Rank
from proxy_core.scheduling.load import Reservation

# With vLLM's smallest default budget, an engine computes this many tokens in one step.
STEP_TOKENS = 2048
# A wait behind fewer than these is not worth avoiding.
FEW_TOKENS = STEP_TOKENS // 2
LONG_PROMPT = 8 * STEP_TOKENS


class LowerPrompts:
    """Those of one pool. A prompt counts until its reservation ends, if not for less."""

    def __init__(self) -> None:
        self._prompts: dict[Reservation[Rank], tuple[int, float]] = {}
        self._size_when_tidy = 0
        self._heard: dict[str, list[Prompts]] = {}  # by worker
        self._speaker: Speaker | None = None

    def __bool__(self) -> bool:
        return bool(self._prompts or self._heard)

    def share(self, speaker: Speaker) -> None:
        self._speaker = speaker

    def add(
        self, reservation: Reservation[Rank], priority: int, now: float, seconds: float = math.inf
    ) -> None:
        self._prompts[reservation] = priority, now + seconds
        if len(self._prompts) > 2 * self._size_when_tidy:
            self._tidy(now)
        if self._speaker and reservation.tokens > FEW_TOKENS:
            self._speaker.hurry()

    def remove(self, reservation: Reservation[Rank]) -> None:
        self._prompts.pop(reservation, None)

    def ahead_of(self, priority: int, ranks: Iterable[Rank], now: float) -> Counter[Rank]:
        """Return each rank's tokens of lower priorities, and of this priority's long prompts."""
        self._tidy(now)
        tokens = Counter[Rank]()
        for reservation, (theirs, _) in self._prompts.items():
            if theirs > priority or (theirs == priority and reservation.tokens > LONG_PROMPT):
                tokens[reservation.rank] += reservation.tokens
        by_name = {rank.shared_name: rank for rank in ranks} if self._heard else {}
        for one in itertools.chain(*self._heard.values()):
            if one.priority >= priority and (rank := by_name.get(one.rank)):
                tokens[rank] += one.tokens if one.priority > priority else one.of_long_ones
        return tokens

    def say(self, now: float) -> list[Prompts]:
        self._tidy(now)
        tokens, of_long_ones = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
        for reservation, (priority, _) in self._prompts.items():
            tokens[key := (reservation.rank.shared_name, priority)] += reservation.tokens
            of_long_ones[key] += reservation.tokens if reservation.tokens > LONG_PROMPT else 0
        return [Prompts(*key, count, of_long_ones[key]) for key, count in tokens.items()]

    def hear(self, worker: str, said: list[Prompts]) -> None:
        self._heard.pop(worker, None)
        if said:
            self._heard[worker] = said

    def _tidy(self, now: float) -> None:
        prompts = self._prompts.items()
        self._prompts = {one: of for one, of in prompts if one.is_open and now < of[1]}
        self._size_when_tidy = len(self._prompts)
