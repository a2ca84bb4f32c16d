"""Estimating tokens from bytes, by what engines have said of earlier prompts."""

# About right for English in JSON. It weighs as much as one short prompt.
_FIRST_GUESS = (400.0, 100.0)
# Each prompt makes the earlier ones count this much less.
_DECAY = 0.95
# A longer prompt counts as one of this size, so that an odd one is soon outweighed.
_MOST_BYTES = 8192
_MOST_KINDS = 1024

Kind = tuple[str, str]  # route and model: each has its own template and tokenizer


class TokenRates:
    def __init__(self) -> None:
        self._totals: dict[Kind, tuple[float, float]] = {}

    def tokens(self, kind: Kind, size: int) -> float:
        seen_bytes, seen_tokens = self._totals.get(kind, _FIRST_GUESS)
        return size * seen_tokens / seen_bytes

    def learn(self, kind: Kind, size: int, tokens: int) -> None:
        if not size:
            return
        seen_bytes, seen_tokens = self._totals.pop(kind, _FIRST_GUESS)
        share = min(1.0, _MOST_BYTES / size)
        self._totals[kind] = (
            seen_bytes * _DECAY + size * share,
            seen_tokens * _DECAY + tokens * share,
        )
        # Clients choose the names, where engines list no models.
        if len(self._totals) > _MOST_KINDS:
            del self._totals[next(iter(self._totals))]
