"""One choice's output: its tokens, its text, and what a parser makes of them."""

from typing import NamedTuple

from engine_sim.api.validation import Job
from engine_sim.detokenizer import Detokenizer
from engine_sim.parsers import Parser
from engine_sim.parsers.delta import Delta
from engine_sim.sampler import Sampled


class Step(NamedTuple):
    """One step's tokens and what they show. `delta` is None if the parser shows nothing."""

    tokens: list[int]
    delta: Delta | None


class Output:
    """Passes one choice's tokens through the detokenizer and the parser, as an API server does."""

    def __init__(self, job: Job, prompt: list[int]) -> None:
        features = job.features
        self.finish_reason: str | None = None
        self._job = job
        self._prompt = prompt
        self._detokenizer = Detokenizer(
            prompt, features.stops, features.includes_stop, job.min_tokens
        )
        self._parser = Parser(features, prompt) if features.parser else None
        self._has_called = False

    @property
    def tokens(self) -> list[int]:
        return self._detokenizer.tokens

    @property
    def text(self) -> str:
        return self._detokenizer.text

    @property
    def stop_reason(self) -> str | None:
        return self._detokenizer.stopped_by

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens if self._parser else 0

    def add(self, sampled: Sampled) -> Step:
        tokens = self._detokenizer.add(sampled.tokens)
        self.finish_reason = "stop" if self.stop_reason else sampled.finish_reason
        text = self._detokenizer.release(finished=bool(self.finish_reason))
        if not self._parser:
            return Step(tokens, Delta(content=text))
        delta = self._parser.feed(text, tokens, finished=bool(self.finish_reason))
        self._has_called |= bool(delta and delta.calls)
        return Step(tokens, delta)

    def whole(self) -> Delta:
        """Parse all the text at once, for a reply that is not streamed."""
        features, text = self._job.features, self._detokenizer.text
        if not features.parser:
            return Delta(content=text)
        delta = Parser(features, self._prompt, whole=True).feed(text, self.tokens, finished=True)
        self._has_called = bool(delta and delta.calls)
        return delta or Delta()

    def chat_finish_reason(self) -> str | None:
        """Return the finish reason, given the calls that were streamed or that `whole` found."""
        job, reason = self._job, self.finish_reason
        is_hidden = job.features.names_a_tool and not job.version.reports_named_calls
        if self._has_called and not is_hidden and reason in job.version.endings_of_calls:
            return "tool_calls"
        return reason
