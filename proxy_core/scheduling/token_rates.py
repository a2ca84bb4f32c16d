"""Estimating a prompt's tokens from its bytes."""

from proxy_core.api.media import BYTES_PER_TOKEN
from proxy_core.api.prompt import Prompt

# Bytes and tokens. This weighs as much as a short prompt.
_FIRST_GUESS = (100.0 * BYTES_PER_TOKEN, 100.0)
# Each prompt makes the earlier ones count this much less.
_DECAY = 0.95
# A longer prompt counts as one of this size, so that an odd one is soon outweighed.
_MOST_BYTES = 8192
_MOST_KINDS = 1024
# We do not learn from a larger prompt, because searching it for media would hold up other streams.
_LARGEST_LESSON = 2**20


class TokenRates:
    """Learns the tokens per byte of each route and model from the counts that engines report."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], tuple[float, float]] = {}

    def tokens(self, prompt: Prompt) -> int:
        if prompt.is_token_ids:
            tokens = prompt.id_count
        else:
            seen_bytes, seen_tokens = self._totals.get(_kind(prompt), _FIRST_GUESS)
            tokens = round(prompt.size_as_text * seen_tokens / seen_bytes)
        if prompt.route.truncation_field in prompt.body.fields:
            return int(min(tokens, prompt.most_tokens))
        return tokens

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
        # Where engines list no models, clients can make up any number of names.
        if len(self._totals) > _MOST_KINDS:
            del self._totals[next(iter(self._totals))]


def _kind(prompt: Prompt) -> tuple[str, str]:
    """Each route and model has its own template and tokenizer."""
    return prompt.route.path, prompt.body.model
