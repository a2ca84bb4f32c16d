"""Records where one request's time went. All times come from the monotonic clock."""

from typing import NamedTuple

from registry import clock

QUEUE, PREFILL, DECODE = "queue", "prefill", "decode"
PAUSED, HAND_OFF = "paused", "hand_off"
PHASES = (PAUSED, QUEUE, PREFILL, HAND_OFF, DECODE)
# A request may list a thousand prompts, and each prompt adds three phases.
_MOST_PHASES = 64


class Stretch(NamedTuple):
    """One stretch of time that a request spent in a queue, a prefill or a decode."""

    name: str
    start: float
    end: float
    member: str


class Timeline:
    """The phases of one request, for its log line, the metrics and its trace."""

    __slots__ = (
        "first_output_at",
        "is_streamed",
        "phases",
        "started",
        "token_gaps",
        "token_time",
    )

    def __init__(self) -> None:
        self.started = clock.now()
        self.phases: list[Stretch] = []  # those that have ended
        self.first_output_at: float | None = None
        self.is_streamed = False
        self.token_time, self.token_gaps = 0.0, 0

    def add(self, name: str, start: float, member: str = "") -> None:
        """Note a phase that has just ended."""
        if len(self.phases) < _MOST_PHASES:
            self.phases.append(Stretch(name, start, clock.now(), member))

    def note_output(self, is_streamed: bool) -> None:
        if self.first_output_at is None:
            self.first_output_at, self.is_streamed = clock.now(), is_streamed

    def note_tokens(self, seconds: float, gaps: int) -> None:
        """Add `gaps` intervals between two tokens, which took `seconds` in total."""
        self.token_time += seconds
        self.token_gaps += gaps

    def before_first_output(self) -> dict[str, float]:
        """Return the seconds in each phase. Time outside a queue or a prefill is the hand-off."""
        assert self.first_output_at is not None
        seconds, counted_to = {QUEUE: 0.0, PREFILL: 0.0}, self.started
        # The phases of different sequences may overlap, so count each moment only once.
        for name, start, end, _ in sorted(self.phases, key=lambda phase: phase.start):
            start, end = max(start, counted_to), min(end, self.first_output_at)
            if name != DECODE and end > start:
                seconds[name] += end - start
                counted_to = end
        rest = self.first_output_at - self.started - sum(seconds.values())
        return seconds | {HAND_OFF: max(0.0, rest)}
