"""What a run of probe results says about an engine. No I/O.

One answer makes it up. A refusal or a server error makes it down at once. Silence does so
only when it repeats, because a busy engine can be slow to answer.
"""

from dataclasses import dataclass
from enum import StrEnum

_SILENCES_ALLOWED = 2


class State(StrEnum):
    STARTING = "starting"  # has never answered
    UP = "up"
    DOWN = "down"
    STANDBY = "standby"  # is there, but not to be given work


@dataclass(slots=True)
class Health:
    state: State = State.STARTING
    reason: str = "not probed yet"
    _silences: int = 0

    def answered(self) -> None:
        self.state, self.reason, self._silences = State.UP, "", 0

    def failed(self, reason: str) -> None:
        self.reason = reason
        if self.state is State.UP:
            self.state = State.DOWN

    def stayed_silent(self, reason: str) -> None:
        self._silences += 1
        if self.state is not State.UP or self._silences > _SILENCES_ALLOWED:
            self.failed(reason)
