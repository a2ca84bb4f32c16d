"""The prompts of lower priorities that prefillers are working on. No I/O.

An engine finishes a prompt that it has begun before it takes the next, whatever their priorities.
"""

from collections import Counter
from collections.abc import Sequence

from proxy_core.endpoints.endpoint import Rank
from proxy_core.scheduling.load import Reservation

# With vLLM's smallest default budget, an engine computes this many tokens in one step.
STEP_TOKENS = 2048
# A wait behind fewer than these is not worth avoiding.
FEW_TOKENS = STEP_TOKENS // 2
_LONG_PROMPT = 8 * STEP_TOKENS


class LowerPrompts:
    """Knows the reservations on one deployment's prefillers, but for those of the top priority."""

    def __init__(self) -> None:
        self._priorities: dict[Reservation[Rank], int] = {}
        self._size_when_tidy = 0

    def __bool__(self) -> bool:
        return bool(self._priorities)

    def add(self, reservation: Reservation[Rank], priority: int) -> None:
        self._priorities[reservation] = priority
        if len(self._priorities) > 2 * self._size_when_tidy:
            self._tidy()

    def block(self, prefillers: Sequence[Rank], priority: int) -> bool:
        """Say whether each has prompts of a lower priority, or a long one of this priority."""
        self._tidy()
        tokens = Counter[Rank]()
        for reservation, theirs in self._priorities.items():
            if theirs > priority or (theirs == priority and reservation.tokens > _LONG_PROMPT):
                tokens[reservation.rank] += reservation.tokens
        return bool(prefillers) and all(tokens[rank] > FEW_TOKENS for rank in prefillers)

    def _tidy(self) -> None:
        self._priorities = {one: of for one, of in self._priorities.items() if one.is_open}
        self._size_when_tidy = len(self._priorities)
