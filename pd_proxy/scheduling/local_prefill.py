"""When a decoder prefills for itself: little is left to compute, or prefillers are behind."""

import math

from pd_proxy.admission.queue import Queue
from pd_proxy.scheduling.prefix_cache import PrefixIndex
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.endpoint import Rank
from proxy_core.scheduling.policy import Demand


class LocalPrefillRule:
    """Applies --max-local-prefill and --max-prefill-backlog."""

    def __init__(self, max_tokens: int, max_backlog: int, prefillers: Queue) -> None:
        self._max_tokens = max_tokens
        self._max_backlog = max_backlog
        self._prefillers = prefillers
        self._index = PrefixIndex()  # of the decode ranks

    def judge(self, prompt: Prompt, demand: Demand, decoder: Rank, model: str) -> str:
        """Return why the decoder should prefill, or "" if a prefiller should."""
        uncached = math.inf if prompt.has_media else self._index.uncached_tokens(decoder, demand)
        if uncached <= self._max_tokens:
            return "short_prompt"
        prefillers = self._prefillers.pool.eligible_ranks(model)
        # Without a limit, prompts wait inside the prefillers, which we take to run one at a time.
        running = self._prefillers.pool.slots or 1
        waiting = sum(max(0, prefiller.own_requests - running) for prefiller in prefillers)
        for other, count in self._prefillers.waiting_by_model().items():
            if any(prefiller.endpoint.serves(other) for prefiller in prefillers):
                waiting += count
        return "backlog" if waiting > self._max_backlog * len(prefillers) else ""

    def note_cached(self, decoder: Rank, demand: Demand) -> None:
        self._index.add(decoder, demand)
