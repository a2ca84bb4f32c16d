"""A modelled engine's prefix cache. It shares no code with the front door's estimate of it."""

from collections import OrderedDict

from lockstep_cli.replay.prompts import Segment, Turn


class Cache:
    """Holds so many tokens, and drops the least recently used."""

    def __init__(self, capacity: float) -> None:
        self._room = capacity
        self._held: OrderedDict[Segment, float] = OrderedDict()  # the tokens at each one's start

    def lacks(self, turn: Turn) -> int:
        found = 0.0
        for segment in turn.segments:
            found += (held := self._held.get(segment, 0))
            if held < segment.tokens:
                break
        return max(0, round(turn.request.prompt_tokens - found))

    def take(self, turn: Turn) -> int:
        """Cache the prompt, and return how many of its tokens were lacking."""
        lacking, held = self.lacks(turn), self._held
        # As in vLLM, a prompt's last block is the first to go.
        for segment in reversed(turn.segments):
            self._room -= segment.tokens - held.pop(segment, 0)
            held[segment] = segment.tokens
        while self._room < 0 and held:
            oldest = next(iter(held))
            if held[oldest] > -self._room:
                held[oldest] += self._room
                self._room = 0
            else:
                self._room += held.pop(oldest)
        return lacking
