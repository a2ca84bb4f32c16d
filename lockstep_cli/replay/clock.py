"""Simulated time."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Clock:
    """Calls each function at its time. Those of one time are called in the order given."""

    def __init__(self) -> None:
        self.now = 0.0
        self._calls: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._numbers = itertools.count()

    def call_after(self, seconds: float, function: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._calls, (self.now + seconds, next(self._numbers), function, arguments))

    def run(self) -> None:
        while self._calls:
            self.now, _, function, arguments = heapq.heappop(self._calls)
            function(*arguments)
