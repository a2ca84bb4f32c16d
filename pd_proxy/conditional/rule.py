"""The rule: a decoder prefills for itself when little is left to do, or prefillers are behind."""

from collections import defaultdict
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from pd_proxy.conditional.prefixes import RecentPrefixes, block_hashes
from pd_proxy.conditional.prompt import Prompt
from pd_proxy.conditional.sizes import Kind, TokenRates
from pd_proxy.connectors.base import HandOff
from proxy_core.members.engine import Life
from proxy_core.members.queue import Queue


@dataclass(frozen=True, slots=True)
class Estimate:
    """One prompt's prospects on one decode rank, and the ways to improve the next estimate."""

    uncached_tokens: float
    kind: Kind
    size: int  # 0 if the engine's count will say nothing about rates
    hashes: list[int]
    cache: RecentPrefixes
    rates: TokenRates

    def note_decoding(self) -> None:
        self.cache.add(self.hashes)
        self.hashes.clear()

    def note_prompt_tokens(self, tokens: int) -> None:
        self.rates.learn(self.kind, self.size, tokens)


class LocalPrefillRule:
    def __init__(self, max_tokens: int, max_backlog: int, prefillers: Queue) -> None:
        self._max_tokens = max_tokens
        self._max_backlog = max_backlog
        self._prefillers = prefillers
        self._rates = TokenRates()
        self._caches: WeakKeyDictionary[Life, dict[object, RecentPrefixes]] = WeakKeyDictionary()

    def estimate(self, prompt: Prompt, kind: Kind, hand_off: HandOff) -> Estimate:
        decoder = hand_off.decoder
        ranks = self._caches.setdefault(decoder.engine.life, defaultdict(RecentPrefixes))
        cache = ranks[hand_off.decode_rank or decoder.dp_rank]
        hashes = block_hashes(prompt.scope, prompt.text)
        cached = cache.shared_bytes(hashes)
        if prompt.is_token_ids:
            return Estimate(prompt.ids_after(cached), kind, 0, hashes, cache, self._rates)
        uncached = self._rates.tokens(kind, len(prompt.text) - cached)
        size = 0 if prompt.may_be_truncated else len(prompt.text)
        return Estimate(uncached, kind, size, hashes, cache, self._rates)

    def cause(self, estimate: Estimate | None, model: str) -> str:
        """Why the decoder should prefill, or "" if a prefiller should."""
        if estimate and estimate.uncached_tokens <= self._max_tokens:
            return "short_prompt"
        prefillers = self._prefillers.pool.serving(model)
        # Without a limit, prompts wait inside the prefillers, which we take to run one at a time.
        running = self._prefillers.limits.per_rank or 1
        waiting = sum(max(0, prefiller.in_flight - running) for prefiller in prefillers)
        for other, count in self._prefillers.waiting_by_model().items():
            if any(prefiller.engine.serves(other) for prefiller in prefillers):
                waiting += count
        return "backlog" if waiting > self._max_backlog * len(prefillers) else ""
