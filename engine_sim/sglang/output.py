"""One choice's output, as SGLang's detokenizer and parsers give it."""

from engine_sim.api.features import Features
from engine_sim.api.validation import Job
from engine_sim.output import Output, Step
from engine_sim.parsers import Parser
from engine_sim.parsers.delta import Delta
from engine_sim.parsers.marks import split_at
from engine_sim.parsers.reasoning import ByText, Phase
from engine_sim.sampler import Sampled
from engine_sim.template import Thinking
from engine_sim.vocabulary import END_OF_TEXT, END_THINK


class _BlindParser(Parser):
    """Never reads the prompt. If the request reasons, all text is reasoning until `</think>`."""

    def __init__(self, features: Features, separates: bool, whole: bool = False) -> None:
        super().__init__(features, [], whole)
        self._is_opening = separates and features.thinking is not Thinking.OFF
        phase = Phase.INSIDE if self._is_opening else Phase.AFTER
        self._reasoning = ByText(phase, trims=False, needs_a_mark=False)

    def feed(self, text: str, tokens: list[int], finished: bool) -> Delta | None:
        if self._is_opening and text:
            text, self._is_opening = text.removeprefix("<think>"), False
        return super().feed(text, tokens, finished)


class SglangOutput(Output):
    """Withholds a step, with its ids, while the end of the text could begin a stop string."""

    def __init__(self, job: Job, separates_reasoning: bool) -> None:
        # Without the prompt, the detokenizer cannot repeat it as vLLM's does.
        super().__init__(job, [])
        self._separates = separates_reasoning
        if job.features.parser:
            self._parser = _BlindParser(job.features, separates_reasoning)
        self._sent = 0

    @property
    def matched_stop(self) -> str | int | None:
        return self.stop_reason or (END_OF_TEXT if self.finish_reason == "stop" else None)

    @property
    def reasoning_tokens(self) -> int:
        if self._job.features.thinking is Thinking.OFF:
            return 0
        return self.tokens.index(END_THINK) + 1 if END_THINK in self.tokens else len(self.tokens)

    def add(self, sampled: Sampled) -> Step:
        self._detokenizer.add(sampled.tokens)
        self.finish_reason = "stop" if self.stop_reason else sampled.finish_reason
        if not self.finish_reason and any(map(self._may_begin, self._job.features.stops)):
            return Step([], None)
        return self._release(finished=bool(self.finish_reason))

    def abort(self) -> Step:
        """End the output, and return what was withheld. What a parser holds is never shown."""
        self.finish_reason = "abort"
        return self._release(finished=False)

    def whole(self) -> Delta:
        if not (features := self._job.features).parser:
            return Delta(content=self.text)
        parser = _BlindParser(features, self._separates, whole=True)
        delta = parser.feed(self.text, self.tokens, finished=True) or Delta()
        self._has_called = bool(delta.calls)
        return delta

    def chat_finish_reason(self) -> str | None:
        has_called = self._has_called and self.finish_reason == "stop"
        return "tool_calls" if has_called else self.finish_reason

    def _may_begin(self, stop: str) -> bool:
        return bool(split_at(self.text[-len(stop) :], stop, finished=False)[2])

    def _release(self, finished: bool) -> Step:
        tokens, self._sent = self.tokens[self._sent :], len(self.tokens)
        text = self._detokenizer.release(finished=True)
        delta = self._parser.feed(text, tokens, finished) if self._parser else Delta(content=text)
        self._has_called |= bool(delta and delta.calls)
        return Step(tokens, delta)
