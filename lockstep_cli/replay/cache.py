"""A modelled engine's prefix cache. It shares no code with the front door's estimate of it."""

from collections import OrderedDict

from lockstep_cli.replay.prompts import Segment, Turn


class Cache:
    """Holds so many tokens, and drops the least recently used."""

    def __init__(self, capacity: float) -> None:
        self._room = capacity
        self._cached: OrderedDict[Segment, float] = OrderedDict()  # the tokens at each one's start

    def lacks(self, turn: Turn) -> int:
        found = 0.0
        for segment in turn.segments:
            found += (cached := self._cached.get(segment, 0))
            if cached < segment.tokens:
                break
        return max(0, round(turn.request.prompt_tokens - found))

    def take(self, turn: Turn) -> int:
        """Cache the prompt, and return how many of its tokens were lacking."""
        lacking, cached = self.lacks(turn), self._cached
        # As in vLLM, a prompt's last block is the first to go.
        for segment in reversed(turn.segments):
            self._room -= segment.tokens - cached.pop(segment, 0)
            cached[segment] = segment.tokens
        while self._room < 0 and cached:
            oldest = next(iter(cached))
            if cached[oldest] > -self._room:
                cached[oldest] += self._room
                self._room = 0
            else:
                self._room += cached.pop(oldest)
        return lacking
