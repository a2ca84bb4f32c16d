"""Working out how many tokens one request has used. No I/O.

The engines' own `usage` is exact. It comes at the end, so for a reply that was cut short we use
what we have seen on the way, and mark each figure that no engine has counted.
"""

from typing import NamedTuple

from proxy_core.api.route import Route, Usage, count_in


class Count(NamedTuple):
    """A number of tokens."""

    tokens: int
    is_exact: bool


class Counts(NamedTuple):
    """The tokens of one request. The cached ones are among those of the prompt."""

    prompt_tokens: Count
    cached_tokens: Count
    completion_tokens: Count


NOTHING = Counts(*[Count(0, True)] * 3)


class Tally:
    """Collects what is said and seen about one request."""

    __slots__ = ("_is_cached_unknown", "_route", "_said", "_seen", "has_output")

    def __init__(self, route: Route) -> None:
        self.has_output = False  # the client has been sent some
        self._route = route
        self._said: Usage = {}
        self._seen: list[Counts] = []
        self._is_cached_unknown = False

    def note_usage(self, usage: Usage) -> None:
        self._said |= usage

    def note_seen(self, counts: Counts, has_output: bool, was_resumed: bool = False) -> None:
        """Take in what we know of one sequence, or of one request to an engine."""
        self._seen.append(counts)
        self.has_output |= has_output
        # The last leg of a resumed stream knows only about its own, longer prompt.
        self._is_cached_unknown |= was_resumed and not counts.cached_tokens.is_exact

    def counts(self, is_whole: bool) -> Counts:
        route, said = self._route, self._said
        prompt, cached, completion = self._seen[0] if len(self._seen) == 1 else self._sum()
        if tokens := route.prompt_tokens(said):
            prompt = Count(tokens, True)
        if (hits := route.cached_tokens(said)) is not None and not self._is_cached_unknown:
            cached = Count(hits, True)
        if is_whole and (made := count_in(said, route.completion_tokens_key)) is not None:
            completion = Count(made, True)
        return Counts(prompt, cached, completion)

    def _sum(self) -> Counts:
        """Add up the parts of a split request. Some may not have begun, so nothing is sure."""
        if not self._seen:
            return NOTHING
        prompt, cached, completion = (
            Count(sum(one.tokens for one in column), all(one.is_exact for one in column))
            for column in zip(*self._seen, strict=True)
        )
        return Counts(Count(prompt.tokens, False), Count(cached.tokens, False), completion)
