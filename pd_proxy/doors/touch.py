"""Whether what a worker knows of the others is up to date. No I/O.

All snapshots come in one order. So when a worker's own comes back, it has heard all that was said
until it sent that one. It judges by this alone, and never by a connection that merely looks open.

A worker knows that it is out of touch well before the others give it up.
"""

import math
from enum import Enum, auto

from proxy_core.freezes import OwnFreezes

BEAT = 0.5  # the longest time between a worker's snapshots
FRESH_FOR = 2.5
LOST_AFTER = 6.0
LONGEST_WAKING = 2.0
# Once the store is back, every door has reached it by then, even if a try had just begun in vain.
ALL_RETURN_WITHIN = 3.0


class Touch(Enum):
    STARTING = auto()  # it does not know the agreed state yet
    CURRENT = auto()
    WAKING = auto()  # it was frozen, and is about to hear what it has missed
    CUT_OFF = auto()  # it cannot tell whether the others lack the store too


class Contact:
    """One worker's record of its snapshots that have come back."""

    def __init__(self) -> None:
        self.error = ""  # why the store is out of reach, if that is known
        self.is_connected = False
        # The beginnings of the latest unbroken times in which we heard everyone, and our siblings.
        self.current_since = self.with_siblings_since = math.inf
        self._freezes = OwnFreezes()
        # When we sent the latest snapshot that is back, and the latest that came through the store.
        self._sent_at = self._stored_at = self._woke_at = -math.inf

    def touch(self, now: float) -> Touch:
        self._woke_at = self._freezes.woke_at(now)
        if self._sent_at == -math.inf:
            return Touch.STARTING
        if self._sent_at < self._woke_at:
            return Touch.WAKING if now < self._woke_at + LONGEST_WAKING else Touch.CUT_OFF
        return Touch.CURRENT if now < self._stored_at + FRESH_FOR else Touch.CUT_OFF

    def note_connected(self) -> None:
        self.is_connected, self.error = True, ""

    def note_disconnected(self, why: str) -> None:
        self.is_connected, self.error, self._stored_at = False, why, -math.inf

    def note_back(self, sent_at: float, now: float) -> bool:
        """Return whether it has come back soon enough to show anything."""
        touch = self.touch(now)
        if sent_at < max(self._woke_at, now - FRESH_FOR):
            return False
        # A supervisor that was frozen with us passes ours back itself, while it dials the store.
        if touch is Touch.WAKING and not self.is_connected:
            return False
        if self._sent_at < max(self._woke_at, now - FRESH_FOR):
            self.with_siblings_since = now
        self._sent_at = sent_at
        if self.is_connected:
            self._stored_at = sent_at
            self.current_since = self.current_since if touch is Touch.CURRENT else now
        return True
