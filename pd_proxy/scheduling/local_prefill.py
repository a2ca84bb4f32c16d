"""The rule: a decoder prefills for itself when little is left to do, or prefillers are behind."""

from pd_proxy.scheduling.queue import Queue


class LocalPrefillRule:
    def __init__(self, max_tokens: int, max_backlog: int, prefillers: Queue) -> None:
        self._max_tokens = max_tokens
        self._max_backlog = max_backlog
        self._prefillers = prefillers

    def cause(self, uncached_tokens: float, model: str) -> str:
        """Why the decoder should prefill, or "" if a prefiller should."""
        if uncached_tokens <= self._max_tokens:
            return "short_prompt"
        prefillers = self._prefillers.pool.serving(model)
        # Without a limit, prompts wait inside the prefillers, which we take to run one at a time.
        running = self._prefillers.pool.slots or 1
        waiting = sum(max(0, prefiller.in_flight - running) for prefiller in prefillers)
        for other, count in self._prefillers.waiting_by_model().items():
            if any(prefiller.endpoint.serves(other) for prefiller in prefillers):
                waiting += count
        return "backlog" if waiting > self._max_backlog * len(prefillers) else ""
