"""What a run of probe results says about an engine. No I/O.

One answer makes it up. A refusal or a server error makes it down at once. Silence does so
only when it repeats while no tokens come either, because a busy engine can be slow to answer.
"""

from dataclasses import dataclass
from enum import StrEnum

_SILENCES_ALLOWED = 2
PAUSED, ASLEEP = "it is paused", "it is asleep"


class State(StrEnum):
    STARTING = "starting"  # has never answered
    UP = "up"
    DOWN = "down"
    STANDBY = "standby"  # is there, but not to be given work
    EJECTED = "ejected"  # passes its probes and fails its requests
    DRAINED = "drained"  # an operator has taken it out


@dataclass(slots=True)
class Health:
    state: State = State.STARTING
    reason: str = "not probed yet"
    silences: int = 0
    # In its latest time down. Its host may have restarted then, without closing any connection.
    was_out_of_reach: bool = False

    @property
    def is_frozen(self) -> bool:
        return self.state is State.DOWN and self.silences > _SILENCES_ALLOWED

    @property
    def is_halted(self) -> bool:
        """Whether it takes requests, and would not run them."""
        return self.reason in (PAUSED, ASLEEP)

    def answered(self) -> None:
        self.was_out_of_reach &= self.state is not State.UP
        self.state, self.reason, self.silences = State.UP, "", 0

    def failed(self, reason: str, is_unreachable: bool = False) -> None:
        self.silences = 0
        self._go_down(reason, is_unreachable)

    def stayed_silent(self, reason: str, tokens_flow: bool = False) -> None:
        if tokens_flow and (self.state is State.UP or self.is_frozen):
            self.answered()
            return
        self.silences += 1
        if self.state is not State.UP or self.silences > _SILENCES_ALLOWED:
            self._go_down(reason, True)

    def _go_down(self, reason: str, is_out_of_reach: bool) -> None:
        self.was_out_of_reach = is_out_of_reach or (self.was_out_of_reach and bool(self.reason))
        self.reason = reason
        if self.state is State.UP:
            self.state = State.DOWN
