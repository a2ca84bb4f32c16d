"""The tokens that one request has used."""

from typing import NamedTuple


class Count(NamedTuple):
    tokens: int
    is_exact: bool


class Counts(NamedTuple):
    """The tokens of one request. The cached ones are among those of the prompt."""

    prompt_tokens: Count
    cached_tokens: Count
    completion_tokens: Count


NOTHING = Counts(*[Count(0, True)] * 3)
