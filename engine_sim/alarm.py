"""An exact timer. The event loop's own can be a millisecond out, which is 5% of a usual step."""

import asyncio
import signal
from collections.abc import Callable

_SHORTEST = 1e-6  # 0 would turn the timer off


class Alarm:
    """The process's interval timer. There is only one, so it serves one call at a time."""

    def __init__(self) -> None:
        self._callback: Callable[[], None] = lambda: None
        asyncio.get_running_loop().add_signal_handler(signal.SIGALRM, lambda: self._callback())

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        self._callback = callback
        signal.setitimer(signal.ITIMER_REAL, max(seconds, _SHORTEST))

    def close(self) -> None:
        """A signal that came after the loop had closed would kill the process."""
        signal.setitimer(signal.ITIMER_REAL, 0)
