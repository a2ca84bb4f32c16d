"""Estimating tokens from bytes, by what engines have said of earlier prompts."""

from proxy_core.api.prompt import Prompt

# About right for English in JSON. It weighs as much as one short prompt.
_FIRST_GUESS = (400.0, 100.0)
# Each prompt makes the earlier ones count this much less.
_DECAY = 0.95
# A longer prompt counts as one of this size, so that an odd one is soon outweighed.
_MOST_BYTES = 8192
_MOST_KINDS = 1024
# Searching a larger one for media would hold up other streams.
_LARGEST_LESSON = 2**20


class TokenRates:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], tuple[float, float]] = {}

    def tokens(self, prompt: Prompt, cached_bytes: int = 0) -> int:
        if prompt.is_token_ids:
            return prompt.ids_after(cached_bytes)
        seen_bytes, seen_tokens = self._totals.get(_kind(prompt), _FIRST_GUESS)
        return round(max(0, prompt.size_as_text - cached_bytes) * seen_tokens / seen_bytes)

    def learn(self, prompt: Prompt, tokens: int) -> None:
        kind, size = _kind(prompt), prompt.size
        if not 0 < size <= _LARGEST_LESSON:
            return
        if prompt.is_token_ids or prompt.may_be_truncated or prompt.has_media:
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


def _kind(prompt: Prompt) -> tuple[str, str]:
    """Each route and model has its own template and tokenizer."""
    return prompt.path, prompt.body.model
