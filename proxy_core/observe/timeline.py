"""The one record of what happened to a request, from which its log line and its spans are made.

The steps of a request add to it, and the parts of a split request share it. It must never be given
a prompt, a key or an engine's own words, and it refers to nothing that keeps them in memory.

Phases may overlap. Each moment then counts once, for the earliest phase that is open.
"""

import math
from collections.abc import Sequence
from enum import StrEnum

import msgspec

from proxy_core.errors import ProxyError, StartOver, for_log
from registry import clock

QUEUE, PREFILL, DECODE = "queue", "prefill", "decode"
PAUSED, HAND_OFF = "paused", "hand_off"
CALL = "call"  # the one leg of a request that generates nothing, which counts as its prefill
PHASES = (PAUSED, QUEUE, PREFILL, HAND_OFF, DECODE)
_NONE_OPEN = dict.fromkeys(PHASES, 0)
_NO_TIME = dict.fromkeys(PHASES, 0.0)
# A request may list a thousand prompts, and each prompt adds four stretches.
_MOST_STRETCHES = 128
_MOST_MEMBERS = _MOST_DECISIONS = 16

# The tokens of the prompt, those of them that were cached, and those of the completion. With each
# is whether it is exact.
Counts = Sequence[tuple[int, bool]]


class Decision(StrEnum):
    """What the proxy did with a request that did not go straight through."""

    RETRIED = "retried"
    NOT_RETRIED = "not_retried"
    RESUMED = "resumed"
    NOT_RESUMED = "not_resumed"
    SUSPENDED = "suspended"
    STARTED_OVER = "started_over"
    REROUTED = "rerouted"  # to another deployment


class Problem(msgspec.Struct, frozen=True, gc=False):
    """A failure, as a log may have it."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: ProxyError) -> "Problem":
        return cls(error.kind, for_log(error))


class Stretch(msgspec.Struct, gc=False):
    """One wait, or one leg."""

    name: str
    phase: str  # the one that its time counts for
    start: float
    member: str  # or the role whose queue it is
    end: float = math.inf
    problem: Problem | None = None


class Timeline:
    """All times come from the monotonic clock."""

    model = deployment = ""
    wants_stream = False
    parts = 0
    engine_id = b""  # the X-Request-Id of the latest leg
    last_problem: Problem | None = None  # of any leg
    first_output_at: float | None = None
    is_streamed = False  # whether that output was a stream's
    before_output: dict[str, float] | None = None  # `seconds`, as they were then
    token_time, token_gaps = 0.0, 0

    _counts: Counts | None = None
    _prompt_estimate = _output_estimate = 0
    _between = ""  # the phase of a moment at which none is open

    def __init__(self) -> None:
        self.started = self._counted_to = clock.now()
        self.stretches: list[Stretch] = []
        self.via: list[str] = []  # the legs' members
        self.seconds = _NO_TIME.copy()  # in each phase
        # When each was first taken for that reason, and how often.
        self.decisions: dict[tuple[Decision, str], tuple[float, int]] = {}
        self._open = _NONE_OPEN.copy()

    def note_request(self, model: str, wants_stream: bool) -> None:
        """Call this before its first leg."""
        self.model, self.wants_stream = model, wants_stream

    def note_deployment(self, deployment: str) -> None:
        self.deployment = deployment

    def note_model(self, model: str) -> None:
        """This is the name that the engines get, in place of an alias or of none."""
        self.model = model

    def note_part(self) -> None:
        self.parts += 1

    def note(self, decision: Decision, why: str) -> None:
        """An error gives its words for `why` through `for_log`."""
        key = decision, why
        if key not in self.decisions and len(self.decisions) == _MOST_DECISIONS:
            self.decisions.popitem()  # the first ones and the very last say the most
        at, times = self.decisions.get(key, (clock.now(), 0))
        self.decisions[key] = at, times + 1

    # Phases.

    def begin(self, name: str, member: str = "") -> Stretch:
        """Begin a stretch, which the caller must `end`."""
        phase = self._until_output() if name == DECODE else PREFILL if name == CALL else name
        stretch = Stretch(name, phase, self.count_time(), member)
        self._open[phase] += 1
        if len(self.stretches) < _MOST_STRETCHES:
            self.stretches.append(stretch)
        return stretch

    def begin_leg(self, name: str, member: str, label: str, engine_id: bytes) -> Stretch:
        """`label` is the member with its role."""
        self.engine_id = engine_id
        if len(self.via) < _MOST_MEMBERS and not (self.parts and label in self.via):
            self.via.append(label)
        return self.begin(name, member)

    def end(self, stretch: Stretch, error: BaseException | None = None) -> None:
        """Neither a client that leaves nor a start-over makes a leg a failed one."""
        stretch.end = self.count_time()
        self._open[stretch.phase] -= 1
        self._between = HAND_OFF if stretch.name == PREFILL and not error else ""
        if isinstance(error, ProxyError) and not isinstance(error, StartOver):
            stretch.problem = self.last_problem = Problem.of(error)
            if len(self.stretches) == _MOST_STRETCHES and stretch not in self.stretches:
                self.stretches[-1] = stretch

    def note_failure_passed_on(self, problem: Problem) -> None:
        """The latest decode leg ended in an engine's error, which the client gets as it is."""
        self.last_problem = problem
        if legs := [one for one in self.stretches if one.name in (DECODE, CALL)]:
            legs[-1].problem = problem

    def count_time(self) -> float:
        """Bring `seconds` up to date, and return the time."""
        now, phase = clock.now(), self._between
        for name in PHASES:
            if self._open[name]:
                phase = name
                break
        if phase:
            self.seconds[phase] += now - self._counted_to
        self._counted_to = now
        return now

    def note_output(self, is_streamed: bool) -> None:
        """If it is a stream's, the leg decodes from now until `end_stream`."""
        now = self.count_time()
        if self.first_output_at is None:
            self.first_output_at, self.is_streamed = now, is_streamed
            self.before_output = self.seconds.copy()
        if is_streamed:
            self._open[self._until_output()] -= 1
            self._open[DECODE] += 1

    def end_stream(self) -> None:
        self.count_time()
        self._open[DECODE] -= 1
        self._open[self._until_output()] += 1

    def _until_output(self) -> str:
        """A reply that is not streamed does not show when the hand-off ended."""
        return HAND_OFF if self.wants_stream else DECODE

    # Tokens.

    def note_pace(self, seconds: float, gaps: int) -> None:
        """Add `gaps` intervals between two tokens, which took `seconds` in total."""
        self.token_time += seconds
        self.token_gaps += gaps

    def estimate_prompt(self, tokens: int) -> None:
        """The first estimate stands, since a resumed stream's prompt has output in it."""
        self._prompt_estimate = self._prompt_estimate or tokens

    def estimate_output(self, more_tokens: int) -> None:
        self._output_estimate += more_tokens

    def note_counts(self, counts: Counts) -> None:
        """These replace the estimates, unless no engine has worked for the request."""
        if counts[0][0]:
            self._counts = counts

    @property
    def counts(self) -> Counts:
        if self._counts:
            return self._counts
        made = self._output_estimate
        return (self._prompt_estimate, False), (0, False), (made, not made)
