"""When a decoder prefills for itself: little is left to compute, or prefillers are behind."""

import functools
import math
from collections.abc import Callable

from pd_proxy.scheduling.prefixes import PrefixCaches, prompt_hashes
from pd_proxy.scheduling.queue import Queue
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.endpoint import Rank
from proxy_core.scheduling.token_rates import TokenRates


class LocalPrefillRule:
    """Applies --max-local-prefill and --max-prefill-backlog."""

    def __init__(
        self, max_tokens: int, max_backlog: int, prefillers: Queue, rates: TokenRates
    ) -> None:
        self._max_tokens = max_tokens
        self._max_backlog = max_backlog
        self._prefillers = prefillers
        self._rates = rates
        self._caches = PrefixCaches()  # of the decode ranks

    def judge(
        self, prompt: Prompt, decoder: Rank, model: str
    ) -> tuple[str, Callable[[], None] | None]:
        """Return why the decoder should prefill, or "" if a prefiller should.

        The second value is to be called once the decoder has the prompt in its cache.
        """
        if prompt.has_media:
            return self._cause(math.inf, model), None
        cache, hashes = self._caches.of(decoder), prompt_hashes(prompt)
        uncached = self._rates.tokens(prompt, cache.shared_bytes(hashes))
        return self._cause(uncached, model), functools.partial(cache.add, hashes)

    def _cause(self, uncached_tokens: float, model: str) -> str:
        if uncached_tokens <= self._max_tokens:
            return "short_prompt"
        prefillers = self._prefillers.pool.eligible_ranks(model)
        # Without a limit, prompts wait inside the prefillers, which we take to run one at a time.
        running = self._prefillers.pool.slots or 1
        waiting = sum(max(0, prefiller.own_requests - running) for prefiller in prefillers)
        for other, count in self._prefillers.waiting_by_model().items():
            if any(prefiller.endpoint.serves(other) for prefiller in prefillers):
                waiting += count
        return "backlog" if waiting > self._max_backlog * len(prefillers) else ""
