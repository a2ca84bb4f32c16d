"""Whether a worker can be sure that it has missed no pause, and so no change of weights. No I/O.

A worker that lacks the store cannot tell whether the others lack it too. They may pause the engines
without it, and yet it has to go on serving. So:

1. The others do not go on without a worker that is in touch with them.
2. If they do go on without one, /pause answers only after the engines have been paused for
   `PAUSE_LASTS`. No weights change before that answer.
3. So being in touch, or finding the engines running, vouches for the weights for a while. That
   ends at once if they are all found paused, since the others may not know of this worker.
4. A worker that is no longer vouched for must wait. Once it is in touch again, its gate knows
   whether there was a pause.
5. If it finds the engines running before that, it assumes that there was one. Until it is in touch
   again, it gives the weights a name that no other worker knows.
"""

import math
import secrets
from collections.abc import Callable, Iterable

from pd_proxy.doors.touch import ALL_RETURN_WITHIN, Contact, Touch
from proxy_core.endpoints.endpoint import Endpoint

PAUSE_LASTS = 12.0
# The rest is for the time in which a probe is answered, and a pause is seen at most members.
_VOUCHED_FOR = PAUSE_LASTS - 2


class Continuity:
    """One deployment's evidence."""

    def __init__(self, contact: Contact, note_missed_pause: Callable[[], None]) -> None:
        self.private_name = ""  # of the weights, by rule 5
        self._contact, self._note_missed_pause = contact, note_missed_pause
        self._vouched_until = -math.inf

    def is_sure(self, now: float) -> bool:
        return now < self._vouched_until and self._contact.touch(now) is not Touch.WAKING

    def note_contact(self, now: float) -> bool:
        """Return False if we depend on probes."""
        if self._contact.touch(now) is not Touch.CURRENT:
            return False
        is_first = self._vouched_until == -math.inf
        # A store that has come back empty shows nothing until the others have spoken again.
        if not is_first and now < self._contact.current_since + ALL_RETURN_WITHIN:
            return False
        self._vouched_until, self.private_name = now + _VOUCHED_FOR, ""
        return True

    def note_paused(self, now: float) -> None:
        self._vouched_until = min(self._vouched_until, now)

    def note_running(self, at: float, now: float) -> None:
        """`at` is when the engines were last found running."""
        until = at + _VOUCHED_FOR
        if now < self._vouched_until:
            self._vouched_until = max(self._vouched_until, until)
        elif now < until and self._contact.touch(now) is Touch.CUT_OFF:
            self._vouched_until, self.private_name = until, secrets.token_hex(8)
            self._note_missed_pause()


def last_running(members: Iterable[Endpoint], now: float) -> float:
    """Return when a probe last showed that these members were not being paused as a whole."""
    # One member may stop for its own reasons. And one may run that the others have removed.
    lately = [one for one in members if one.activity.passed_probe_at > now - 2 * PAUSE_LASTS]
    running = [one.activity.passed_probe_at for one in lately if one.lifecycle.is_up]
    stopped = sum(one.lifecycle.answers for one in lately) - len(running)
    return max(running) if running and len(running) >= stopped else -math.inf
