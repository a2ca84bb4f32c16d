"""An endpoint's state, and every event that changes it. No I/O.

The state has three parts, which change independently.

Health is what probes find. It is STARTING until the first probe passes, and then UP or DOWN.
1. One passed probe makes it UP. One failed probe makes it DOWN.
2. A probe without an answer does so only the third time in a row, and only if no tokens came
   meanwhile, because a busy engine can be slow to answer. The endpoint is then frozen.

Duty is whether it is meant to get work.
3. It stands by while it says that it is not ready, while we cannot use it, or once it has left.
4. It is drained while an operator has taken it out.

Ejection takes out, for a while, an endpoint that passes its probes and fails its requests.
5. An ejected endpoint gets work only if no other can take it.

6. An endpoint can serve if it is UP and on duty. /status shows duty first, then ejection, then
   health.
7. A change of health, or a heartbeat that says something new, may mean a restart. So it begins a
   new epoch, which ends an ejection and voids what we knew about the engine's caches.
"""

from collections.abc import Callable
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from registry import clock

_SILENCES_ALLOWED = 2


class State(StrEnum):
    STARTING = "starting"
    UP = "up"
    DOWN = "down"
    STANDBY = "standby"
    EJECTED = "ejected"
    DRAINED = "drained"


class Fault(Enum):
    """Why a probe did not pass."""

    ERROR = auto()
    UNREACHABLE = auto()
    SILENT = auto()
    PAUSED = auto()
    ASLEEP = auto()
    KEY_REFUSED = auto()


_HALTS = Fault.PAUSED, Fault.ASLEEP


class Diagnosis(NamedTuple):
    """What a probe found wrong, with the words for an operator."""

    fault: Fault
    reason: str


class Epoch:
    """A time in which an engine has surely not restarted. What a restart voids is keyed by this."""

    def __init__(self) -> None:
        self.began_at = clock.now()


class Lifecycle:
    def __init__(self, on_new_epoch: Callable[[], None], on_change: Callable[[], None]) -> None:
        """`on_change` is called whenever `can_serve` or `is_ejected` may have changed."""
        self.health = State.STARTING
        self.fault: Fault | None = None
        self.health_reason = "not probed yet"
        # Whether it was unreachable when last down. If so, old connections to it may be dead.
        self.was_out_of_reach = False
        self.is_on_duty = True
        self.is_drained = False
        self.duty_reason = ""
        self.is_ejected = False
        # These two are stored, because every routing decision reads them.
        self.is_up = False  # it passes its probes, on duty or not
        self.can_serve = False
        self.epoch = Epoch()
        self._silences = 0
        self._ejection_reason = ""
        self._on_new_epoch, self._on_change = on_new_epoch, on_change

    @property
    def state(self) -> State:
        if not self.is_on_duty:
            return State.DRAINED if self.is_drained else State.STANDBY
        return State.EJECTED if self.is_ejected and self.is_up else self.health

    @property
    def reason(self) -> str:
        """Why the state is not UP."""
        return self.duty_reason or self.health_reason or self._ejection_reason

    @property
    def is_frozen(self) -> bool:
        return self.health is State.DOWN and self._silences > _SILENCES_ALLOWED

    @property
    def answers(self) -> bool:
        """Whether its HTTP server answered the latest probe, be it with an error."""
        return self.is_up or self.fault not in (None, Fault.SILENT, Fault.UNREACHABLE)

    @property
    def is_halted(self) -> bool:
        """Whether it would take a request and not run it."""
        return self.fault in _HALTS

    def probe_passed(self) -> None:
        self.was_out_of_reach &= not self.is_up
        self.fault, self.health_reason, self._silences = None, "", 0
        self._set_health(State.UP)

    def probe_failed(self, diagnosis: Diagnosis) -> None:
        self._silences = 0
        self._go_down(diagnosis)

    def probe_unanswered(self, reason: str, tokens_came: bool = False) -> None:
        if tokens_came and (self.is_up or self.is_frozen):
            self.probe_passed()
            return
        self._silences += 1
        if not self.is_up or self._silences > _SILENCES_ALLOWED:
            self._go_down(Diagnosis(Fault.SILENT, reason))

    def heartbeat_changed(self) -> None:
        self._begin_epoch()

    def activated(self) -> None:
        self._set_duty(True, False, "")

    def stood_by(self, reason: str) -> None:
        self._set_duty(False, False, reason)

    def drained(self, reason: str) -> None:
        self._set_duty(False, True, reason)

    def left(self, why: str) -> None:
        # One that was drained first still finishes the requests that it was promised.
        self._set_duty(False, self.is_drained, f"it has left: {why}")

    def ejected(self, reason: str) -> None:
        self.is_ejected, self._ejection_reason = True, reason
        self._on_change()

    def readmitted(self) -> None:
        self.is_ejected, self._ejection_reason = False, ""
        self._on_change()

    def _go_down(self, diagnosis: Diagnosis) -> None:
        is_out_of_reach = diagnosis.fault in (Fault.UNREACHABLE, Fault.SILENT)
        self.was_out_of_reach = is_out_of_reach or (self.was_out_of_reach and not self.is_up)
        self.fault, self.health_reason = diagnosis
        if self.is_up:
            self._set_health(State.DOWN)

    def _set_health(self, health: State) -> None:
        if health is not self.health:
            self.health, self.is_up = health, health is State.UP
            self.can_serve = self.is_on_duty and self.is_up
            self._begin_epoch()

    def _set_duty(self, is_on_duty: bool, is_drained: bool, reason: str) -> None:
        self.is_on_duty, self.is_drained, self.duty_reason = is_on_duty, is_drained, reason
        self.can_serve = is_on_duty and self.is_up
        self._on_change()

    def _begin_epoch(self) -> None:
        self.epoch = Epoch()
        self.readmitted()
        self._on_new_epoch()
