"""What step sync knows of one rank. No I/O."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from registry.address import Address

_FIRST_RETRY = 0.005
_SLOWEST_RETRY = 1.0
# A request may start one step late and end with a spare step. If a rank overruns the request's
# limit by this much, the limit no longer predicts when the rank will stop.
_OVERRUN = 2
# An announcement may arrive up to this many seconds after an event that it preceded.
LATENESS = 0.01
# After this many late announcements in a row, a rank's count is taken to be too low.
LATE_STEPS = 8


class Idle(msgspec.Struct, frozen=True):
    """An idle request for one rank."""

    rank: Address
    step: int  # the first step that the request is meant to cause
    tokens: int = 1  # a filler asks for more than one


class Due(NamedTuple):
    """The idle requests to send now, and the fillers to abort."""

    send: list[Idle]
    drop: list[Idle]


@dataclass(slots=True)
class RankSteps:
    """One rank's step count, and the real and idle requests that make it step."""

    address: Address
    announced: int  # the step that the rank has reached, by our count
    announced_at: float = 0.0
    woken_for: int = -1  # the newest step for which the rank was sent an idle request
    unanswered: list[Idle] = field(default_factory=list)  # one-token requests, oldest first
    spare_step: int = -1  # the last step that an answered idle request may still cause
    answered_at: float = -math.inf
    busy: bool = False
    has_filler: bool = False
    steps_left: float = 0  # the most steps that its real requests' token limits still allow
    misses: int = 0  # how often it was woken despite having work, since it last stepped by itself
    late_steps: int = 0  # consecutive steps that it announced only as the next step began
    credit: int = 0  # steps that were counted without an announcement
    back_off: float = 0.0
    retry_at: float = 0.0

    @property
    def reached(self) -> int:
        return max(self.announced, self.woken_for)

    @property
    def has_work(self) -> bool:
        return self.busy or self.has_filler

    @property
    def has_any_request(self) -> bool:
        return self.has_work or bool(self.unanswered)

    @property
    def is_being_woken(self) -> bool:
        return bool(self.unanswered) and self.unanswered[-1].step > self.announced

    @property
    def is_running(self) -> bool:
        return self.busy and not self.misses

    @property
    def will_step_again(self) -> bool:
        return self.is_running and not -_OVERRUN < self.steps_left <= 0

    @property
    def stepped_unasked(self) -> bool:
        """Whether the rank's last step cannot have been caused by an idle request."""
        return (
            not self.unanswered
            and self.announced > self.spare_step
            and self.announced_at > self.answered_at + LATENESS
        )

    def is_missing_from(self, step: int) -> bool:
        return self.announced < step and (self.is_being_woken or self.reached < step)

    def take_request(self, limit: float) -> None:
        """The rank has been given a real request for at most `limit` tokens."""
        if not self.busy:
            self.busy, self.misses, self.steps_left = True, 0, 0
        self.steps_left = max(self.steps_left, limit)

    def end_requests(self) -> None:
        """The rank's last real request has ended."""
        self.busy, self.misses = False, 0

    def note_filler(self, has_filler: bool) -> None:
        if has_filler != self.has_filler:
            self.has_filler, self.misses = has_filler, self.misses if self.busy else 0

    def announce(self, steps: int, now: float) -> None:
        # A numbered announcement makes up for lost ones, which may have been counted already.
        self.announced += max(1, steps - self.credit)
        self.announced_at, self.credit = now, 0
        self.back_off = self.retry_at = 0.0
        if self.stepped_unasked:
            self.misses = 0
        if self.is_running:
            self.steps_left -= steps

    def count_up_to(self, step: int) -> None:
        if step > self.announced:
            self.credit += step - self.announced
            self.announced = step

    def adopt_count(self, step: int) -> None:
        """Take over the step number that the group's other nodes have reached."""
        self.announced, self.unanswered = step, []

    def note_lateness(self, step: int, is_late: bool, weight: int) -> None:
        """The group has begun `step`. Raise the count of a rank that has been late too often."""
        self.late_steps = self.late_steps + weight if is_late else 0
        if self.late_steps >= LATE_STEPS:
            self.count_up_to(max(self.announced + 1, step - 1))
            self.late_steps = 0

    def recount(self, step: int, is_a_step_further: bool) -> None:
        """Make the rank lag behind `step`, unless it is known to be waiting in that step."""
        if is_a_step_further:
            self.unanswered = [idle for idle in self.unanswered if idle.step > step]
            self.count_up_to(step)
        self.count_up_to(step - 1)
        if not self.is_being_woken:
            self.woken_for = self.announced

    def wake(self) -> Idle:
        self.woken_for = self.reached + 1
        if self.has_work:
            self.misses += 1
        self.unanswered.append(Idle(self.address, self.woken_for))
        return self.unanswered[-1]

    def settle(self, idle: Idle, answered: bool, now: float) -> None:
        if idle not in self.unanswered:
            return
        self.unanswered.remove(idle)
        if answered:
            self.spare_step = max(self.announced, idle.step) + 1
            self.answered_at, self.back_off = now, 0.0
        elif self.announced < idle.step:
            self.woken_for = idle.step - 1
            self.back_off = min(2 * self.back_off or _FIRST_RETRY, _SLOWEST_RETRY)
            self.retry_at = now + self.back_off
