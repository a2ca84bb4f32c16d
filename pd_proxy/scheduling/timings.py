"""How long a deployment's engines take, as learnt from its requests. No I/O."""

import math
from collections.abc import Callable, Sequence
from operator import mul
from typing import NamedTuple

# Each lesson moves an estimate this far towards it. The first ones move it further.
_LEAST_PACE = 0.04
_QUICK_LESSONS = 12
# A lesson counts as at most this much off, as a logarithm, since a request may have been delayed.
_LARGEST_ERROR, _LARGEST_FIRST_ERROR = 0.7, 2.5
# No coefficient may fall so low that it could not come back.
_LOWEST = 1e-3
# A cached token still has to be tokenized and attended to.
WORK_OF_A_CACHED_TOKEN = 0.05
# Until we know, a decoder is taken to compute a prompt this many times slower than a prefiller.
_LOCAL_SLOWDOWN = 3
# How far each prefill moves the estimate of a local prefill back towards that guess.
_LEANING = 0.002
# How far each reply moves the typical length.
_REPLY_PACE = 0.005
# A shorter reply says too little about the time of a step.
_FEWEST_STEPS = 8


class Estimate:
    """A time that is a sum of amounts, each times a coefficient which it learns.

    A lesson scales each coefficient by its share of the error. So they stay positive, and an engine
    that is a hundred times off the first guess is learnt as quickly as any other.
    """

    def __init__(self, *guesses: float) -> None:
        self.coefficients = list(guesses)
        self.lessons = 0
        self._floors = [_LOWEST * guess for guess in guesses]

    def seconds(self, *amounts: float) -> float:
        total: float = sum(map(mul, self.coefficients, amounts))
        return total

    def learn(self, seconds: float, *amounts: float) -> None:
        expected = self.seconds(*amounts)
        largest = _LARGEST_FIRST_ERROR if self.lessons < _QUICK_LESSONS else _LARGEST_ERROR
        error = max(-largest, min(largest, math.log(max(seconds, 1e-6) / expected)))
        step = error * max(_LEAST_PACE, _QUICK_LESSONS / (_QUICK_LESSONS + self.lessons)) / expected
        self.lessons += 1
        self.coefficients = [
            max(floor, one * math.exp(step * one * amount))
            for one, amount, floor in zip(self.coefficients, amounts, self._floors, strict=True)
        ]

    def take_over(self, coefficients: list[float], lessons: int) -> None:
        self.coefficients, self.lessons = coefficients, lessons

    def lean_towards(self, guesses: Sequence[float], share: float) -> None:
        pairs = zip(self.coefficients, guesses, strict=True)
        self.coefficients = [one + share * (guess - one) for one, guess in pairs]


class Lesson(NamedTuple):
    """What one request has shown."""

    subject: str  # the name of an estimate
    seconds: float
    tokens: tuple[float, float]


class Learnt(NamedTuple):
    """All that a `Timings` knows, as another can take it over."""

    estimates: list[tuple[list[float], int]]  # the coefficients and the lessons of each
    reply_tokens: float
    typical_work: float
    replies: int


class Timings:
    """The estimates of one deployment."""

    def __init__(self) -> None:
        # a + b * the work that is ahead on the prefiller + c * the prompt's own work, in tokens
        self.prefill = Estimate(0.02, 3e-5, 3e-5)
        # Until the first token: a + b * the tokens that the decoder lacks + c * all the tokens
        self.transfer = Estimate(0.03, 3e-6, 2e-7)
        self.local_prefill = Estimate(0.03, 9e-5, 1.5e-6)
        # a + b * the tokens on the group's heaviest rank
        self.step = Estimate(0.01, 1e-7)
        self.reply_tokens = 300.0
        self.typical_work = 1000.0  # of one prompt on its prefiller
        self._replies = 0
        self._estimates = self.prefill, self.transfer, self.local_prefill, self.step
        self._listener: Callable[[Lesson], None] | None = None

    def set_listener(self, listener: Callable[[Lesson], None] | None) -> None:
        """It is told what our own requests show."""
        self._listener = listener

    def queued_seconds(self, work: float) -> float:
        return self.prefill.coefficients[2] * work

    def note_prefill(self, seconds: float, ahead: float, work: float) -> None:
        self._learn_prefill(seconds, ahead, work)
        if self._listener:
            self._listener(Lesson("prefill", seconds, (ahead, work)))

    def note_first_token(self, seconds: float, is_local: bool, lacking: float, tokens: int) -> None:
        (self.local_prefill if is_local else self.transfer).learn(seconds, 1, lacking, tokens)
        if self._listener:
            subject = "local_prefill" if is_local else "transfer"
            self._listener(Lesson(subject, seconds, (lacking, tokens)))

    def note_reply(self, seconds: float, tokens: int, heaviest: float) -> None:
        self._learn_reply(seconds, tokens, heaviest)
        if self._listener:
            self._listener(Lesson("step", seconds, (tokens, heaviest)))

    def learn(self, lesson: Lesson) -> None:
        """Learn from another worker's request."""
        subject, seconds, tokens = lesson
        match subject:
            case "prefill":
                self._learn_prefill(seconds, *tokens)
            case "transfer":
                self.transfer.learn(seconds, 1, *tokens)
            case "local_prefill":
                self.local_prefill.learn(seconds, 1, *tokens)
            case "step":
                self._learn_reply(seconds, *tokens)

    def learnt(self) -> Learnt:
        estimates = [(one.coefficients, one.lessons) for one in self._estimates]
        return Learnt(estimates, self.reply_tokens, self.typical_work, self._replies)

    def take_over(self, learnt: Learnt) -> None:
        estimates, self.reply_tokens, self.typical_work, self._replies = learnt
        for ours, theirs in zip(self._estimates, estimates, strict=True):
            ours.take_over(*theirs)

    def _learn_prefill(self, seconds: float, ahead: float, work: float) -> None:
        self.prefill.learn(seconds, 1, ahead, work)
        self.typical_work += _LEAST_PACE * (work - self.typical_work)
        # A local prefill teaches us only if it is chosen. So we guess from the prefillers' speed
        # at first, and drift back to that guess later, or one bad spell would rule it out for good.
        per_token = self.prefill.coefficients[2]
        guesses = (
            self.transfer.coefficients[0],
            _LOCAL_SLOWDOWN * per_token,
            WORK_OF_A_CACHED_TOKEN * per_token,
        )
        self.local_prefill.lean_towards(guesses, _LEANING if self.local_prefill.lessons else 1)

    def _learn_reply(self, seconds: float, tokens: float, heaviest: float) -> None:
        self._replies += 1
        pace = max(_REPLY_PACE, 1 / (1 + self._replies))
        self.reply_tokens += pace * (tokens - self.reply_tokens)
        if tokens >= _FEWEST_STEPS:
            self.step.learn(seconds / tokens, 1, heaviest)
