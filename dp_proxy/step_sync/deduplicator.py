"""Turning announcements into steps, when each tensor-parallel worker sends a copy. No I/O."""

import math
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass

from registry.address import Address

# A step number that falls back or jumps ahead by more than this means that the rank has restarted.
_NUMBERS_BACK, _NUMBERS_ON = 2, 16
# Announcements this close together are copies of one step, because no real step is this short.
_BURST_GAP = 0.001
_BURSTS_JUDGED = 32
_ANSWERS_JUDGED = 8
# This many answered idle requests may have had their steps announced before we began to count.
_ANSWERS_UNDER_WAY = 2
_MOST = 0.75


@dataclass(slots=True)
class _Heard:
    """The announcements that one rank has sent."""

    copies: int = 0
    number: int | None = None
    at: float = -math.inf
    burst: int = 0
    # These two are counted from the time when the rank last had real work.
    copies_while_empty: int = 0
    answers_while_empty: int = 0


class NotifyDeduplicator:
    """Counts the copies of an announcement as one step, and notices a wrong --notifies-per-step."""

    def __init__(self, per_step: int) -> None:
        self.likely_per_step = 0  # set once `per_step` is evidently wrong
        self._per_step = per_step
        self._ranks: dict[Address, _Heard] = {}
        self._bursts: deque[int] = deque(maxlen=_BURSTS_JUDGED)

    def set_ranks(self, addresses: Collection[Address]) -> None:
        self._ranks = {address: self._ranks.get(address) or _Heard() for address in addresses}

    def steps(self, address: Address, number: int | None, now: float) -> int:
        """How many steps this announcement adds. Only the first copy of a step adds any."""
        heard = self._ranks[address]
        if number is not None:
            return _steps_by_number(heard, number)
        if now - heard.at > _BURST_GAP and heard.burst:
            self._judge_burst(heard.burst)
            heard.burst = 0
        heard.at, heard.burst = now, heard.burst + 1
        heard.copies_while_empty += 1
        # Even if we start counting in the middle of a step, one copy of each step is counted.
        is_first, heard.copies = heard.copies == 0, (heard.copies + 1) % self._per_step
        return int(is_first)

    def note_real_work(self, address: Address) -> None:
        if heard := self._ranks.get(address):
            heard.copies_while_empty = heard.answers_while_empty = 0

    def note_idle_answer(self, address: Address) -> None:
        """Check the number of copies against the number of answered idle requests.

        Each of those requests took a step, so too few copies prove that `per_step` is too high.
        Too many copies prove nothing, because they could come from spare steps.
        """
        if not (heard := self._ranks.get(address)):
            return
        heard.answers_while_empty += 1
        copies, answers = heard.copies_while_empty, heard.answers_while_empty
        too_few = _MOST * self._per_step * (answers - _ANSWERS_UNDER_WAY)
        if answers >= _ANSWERS_JUDGED and copies <= too_few and self._per_step > 1:
            self.likely_per_step = round(copies / answers) or self.likely_per_step

    def _judge_burst(self, size: int) -> None:
        self._bursts.append(size)
        if size > self._per_step and len(self._bursts) == _BURSTS_JUDGED:
            [(usual, times)] = Counter(self._bursts).most_common(1)
            if usual > self._per_step and times >= _MOST * _BURSTS_JUDGED:
                self.likely_per_step = usual


def _steps_by_number(heard: _Heard, number: int) -> int:
    last = heard.number
    if last is not None and last - _NUMBERS_BACK <= number <= last:
        return 0
    heard.number = number
    return number - last if last is not None and 0 < number - last <= _NUMBERS_ON else 1
