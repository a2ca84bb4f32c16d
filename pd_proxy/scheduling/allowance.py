"""A bound on how often we may do what costs every other worker time. No I/O."""

import math


class Allowance:
    """A token bucket, which starts full."""

    def __init__(self, in_a_row: int, each_second: float) -> None:
        self._cost, self._most = 1 / each_second, in_a_row / each_second
        self._used_until = -math.inf

    def take(self, now: float) -> bool:
        until = max(self._used_until, now - self._most) + self._cost
        if until > now:
            return False
        self._used_until = until
        return True
