"""A model whose next token depends only on the ids before it, and on any grammar."""

import zlib

from engine_sim import language, template
from engine_sim.phrases import Grammar, Phrases, Tokens
from engine_sim.vocabulary import CALL, END_OF_TEXT, END_THINK, THINK, TURN


class Model:
    """Generates one sequence. It finds its place in the reply from the prompt's ids.

    A prompt without the mark of an assistant's turn gets words without end. The choice of words
    depends on `context`, so the wrong KV gives the wrong reply.
    """

    def __init__(
        self,
        prompt: list[int],
        context: language.Context,
        grammar: Grammar | None,
        weights_version: int,
    ) -> None:
        self._grammar = grammar
        self._phrases = Phrases(self.roll, self._word)
        self._script: Tokens | None = None
        if TURN in prompt:
            self._catch_up(prompt, weights_version)
        elif grammar:
            self._script = self._phrases.constrained(grammar)
        self._context: language.Context = context

    def next_token(self, may_end: bool) -> int:
        token = next(self._script, END_OF_TEXT) if self._script else self._word()
        if token == END_OF_TEXT:
            if may_end:
                self._script = None
            else:
                token = self._word()
        self._context = language.absorb([token], self._context)
        return token

    def roll(self, sides: int) -> int:
        return zlib.crc32(b"%d" % self._context) % sides

    def _word(self) -> int:
        return language.next_token(self._context)

    def _catch_up(self, prompt: list[int], weights_version: int) -> None:
        """Go through the part of the reply that the prompt already holds."""
        self._tools = template.tools_in(prompt)
        start = len(prompt) - prompt[::-1].index(TURN)
        if END_THINK in prompt[start:]:
            start = prompt.index(END_THINK, start) + 1
            self._script = self._answer(has_reasoned=prompt[start - 2] != THINK)
            # A grammar knows nothing of the prompt, so it starts at its root. One that allows
            # text has no effect until a call begins.
            if self._grammar and (not self._grammar.allows_text or CALL in prompt[start:]):
                return
        else:
            self._script = self._reasoning_and_answer()
        self._context = language.context_of(prompt[:start], weights_version)
        for token in prompt[start:]:
            next(self._script, None)
            self._context = language.absorb([token], self._context)
        if END_OF_TEXT in prompt[start:]:
            self._script = None

    def _reasoning_and_answer(self) -> Tokens:
        yield from self._phrases.reasoning()
        yield from self._answer(has_reasoned=True)

    def _answer(self, has_reasoned: bool) -> Tokens:
        if self._grammar:
            return self._phrases.constrained(self._grammar)
        return self._phrases.answer(self._tools, has_reasoned)
