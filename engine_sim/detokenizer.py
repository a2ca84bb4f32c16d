"""Turning a sequence's tokens into text as they arrive, and ending it at a stop string."""

from collections.abc import Iterable, Sequence

from engine_sim.language import detokenize
from engine_sim.vocabulary import SPECIAL_IDS

_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Decoder:
    """Decodes tokens one by one. It holds all the text of tokens that end inside a character."""

    def __init__(self, pending: Iterable[int] = (), keeps_special: bool = False) -> None:
        self.pending = list(pending)
        self._keeps_special = keeps_special

    def decode(self, tokens: Iterable[int]) -> str:
        text = ""
        for token in tokens:
            if self._keeps_special or token not in SPECIAL_IDS:
                self.pending.append(token)
            if not (piece := detokenize(self.pending)).endswith("\ufffd"):
                text += piece
                self.pending = []
        return text


class Detokenizer:
    """Collects one sequence's text, and holds back the end of it if that could begin a stop."""

    def __init__(
        self, prompt: list[int], stops: Sequence[str], includes_stop: bool, min_tokens: int
    ) -> None:
        self.tokens: list[int] = []
        self.text = ""
        self.stopped_by: str | None = None
        # vLLM's detokenizer cannot find the end of a prompt that stops inside a character. It then
        # gives out the whole prompt with the first text.
        is_split = detokenize(prompt[-_LONGEST_CHARACTER:]).endswith("\ufffd")
        repeated = [token for token in prompt if token not in SPECIAL_IDS] if is_split else []
        self._decoder = Decoder(repeated)
        self._stops = stops
        self._includes_stop = includes_stop
        self._min_tokens = min_tokens
        self._held = 0 if includes_stop else max(map(len, stops), default=1) - 1
        self._released = 0

    def add(self, tokens: list[int]) -> list[int]:
        """Take new tokens. Return them, without any that follow a stop string."""
        for count, token in enumerate(tokens, 1):
            searched = len(self.text)
            self.tokens.append(token)
            self.text += self._decoder.decode([token])
            if len(self.tokens) > self._min_tokens and self._cut_at_a_stop(searched):
                return tokens[:count]
        return tokens

    def release(self, finished: bool) -> str:
        start = self._released
        self._released = max(start, len(self.text) - (0 if finished else self._held))
        return self.text[start : self._released]

    def _cut_at_a_stop(self, searched: int) -> bool:
        ends = {
            stop: start + len(stop)
            for stop in self._stops
            if (start := self.text.find(stop, max(0, searched - len(stop) + 1))) >= 0
        }
        if not ends:
            return False
        self.stopped_by = stop = min(ends, key=ends.__getitem__)
        self.text = self.text[: ends[stop] - (0 if self._includes_stop else len(stop))]
        return True
