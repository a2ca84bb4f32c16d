"""vLLM's parsers of reasoning and tool calls. docs/simulator.md compares the variants."""

from typing import NamedTuple

from engine_sim.api.features import Features
from engine_sim.parsers.calls import Calls
from engine_sim.parsers.delta import Delta
from engine_sim.parsers.reasoning import ByIds, ByText, Phase, phase_after
from engine_sim.template import Thinking
from engine_sim.vocabulary import END_THINK, THINK


class Variant(NamedTuple):
    follows_ids: bool = False
    trims_reasoning: bool = False
    buffers_calls: bool = False
    reads_prompt: bool = True
    shows_text_after_calls: bool = False


PARSERS = {
    "streaming": Variant(follows_ids=True),
    "trimming": Variant(trims_reasoning=True),
    "buffering": Variant(buffers_calls=True),
    "harmony": Variant(reads_prompt=False),
    "interleaving": Variant(shows_text_after_calls=True),
}


class Parser:
    """Turns one choice's text into reasoning, content and calls.

    With `whole`, it expects all the text at once, and gives an unfinished call back as content.
    """

    def __init__(self, features: Features, prompt: list[int], whole: bool = False) -> None:
        variant = PARSERS[features.parser]
        opening = prompt if variant.reads_prompt else list(features.thinking.value)
        phase = phase_after(opening)
        needs_a_mark = not variant.reads_prompt and features.thinking is Thinking.ON
        self._reasoning = (
            ByIds(phase)
            if variant.follows_ids and not whole
            else ByText(phase, variant.trims_reasoning, needs_a_mark)
        )
        calls = Calls(variant.buffers_calls or whole, variant.shows_text_after_calls)
        self._calls = calls if features.tools else None
        self._whole = whole
        self._shows_reasoning = features.shows_reasoning
        # A parser that follows ids counts only after an opening mark in this request's own output.
        self._is_counting = phase is Phase.INSIDE and not variant.follows_ids
        self.reasoning_tokens = 0

    def feed(self, text: str, tokens: list[int], finished: bool) -> Delta | None:
        """Return what the new text shows the client, or None if it shows nothing."""
        self._count(tokens)
        reasoning, content = self._reasoning.split(text, tokens, finished)
        delta = Delta(reasoning if self._shows_reasoning else None)
        if self._calls:
            content, delta.calls = self._calls.split(content, finished)
            if self._whole and not delta.calls:
                content += self._calls.open_call
        delta.content = content or None
        return None if delta == Delta() else delta

    def _count(self, tokens: list[int]) -> None:
        for token in tokens:
            if token in (THINK, END_THINK):
                self._is_counting = token == THINK
            else:
                self.reasoning_tokens += self._is_counting
