"""Which of a queue's doings every other worker has heard of, and had the time to answer. No I/O.

That takes two round trips: one for them to hear us, and one for us to hear what they did meanwhile.
"""

import math

from pd_proxy.admission.said import Progress, Speaker

# If it takes longer than this, the store is too slow to wait for.
_LONGEST = 0.2


class RoundTrips:
    def __init__(self, speaker: Speaker) -> None:
        self.said = self.once = self.twice = Progress()  # the last two have come back so often
        self._speaker = speaker
        self._gives_up_at = math.inf
        self._is_awaited = False

    def wait(self) -> None:
        """A request cannot go on before `twice` has grown."""
        if not self._is_awaited:
            self._is_awaited = True
            self._speaker.hurry()

    def say(self, progress: Progress, now: float) -> None:
        self.said = progress
        if now >= self._gives_up_at:
            self.once = progress
            self._note_twice(progress)
        if progress > self.twice:
            self._gives_up_at = min(self._gives_up_at, now + _LONGEST)

    def hear_own(self, progress: Progress, once: Progress) -> bool:
        """Both are as we said them. Return whether a request may go on now."""
        if progress > self.once:
            self.once = progress
            if self._is_awaited:
                self._speaker.hurry()
        return once > self.twice and self._note_twice(once)

    def _note_twice(self, progress: Progress) -> bool:
        was_awaited, self._is_awaited = self._is_awaited, False
        self.twice, self._gives_up_at = progress, math.inf
        return was_awaited
