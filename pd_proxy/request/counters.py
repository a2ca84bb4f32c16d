"""How often one deployment's requests have left the ordinary way, for /status. No I/O."""

import logging

from registry.counter import ThrottledCounter

log = logging.getLogger(__name__)

_LOCAL_PREFILL_CAUSES = (
    *("several_sequences", "prompt_logprobs", "builtin_tools", "short_prompt", "backlog"),
    *("cheaper", "no_prefiller", "unreadable_kv", "rank_header"),
    *("truncation", "unsalted", "doubted_kv", "other_prompt", "priority"),
)


class Counters:
    """They outlast a reload."""

    def __init__(self) -> None:
        self.retries = dict.fromkeys(("retries", "resumes", "over_budget"), 0)
        self.local_prefills = dict.fromkeys(_LOCAL_PREFILL_CAUSES, 0)
        # These did not come about, so the decoder may have computed the prompt.
        self.missed_handoffs = ThrottledCounter(log, "no_kv_params", "no_callback", "no_report")

    def count_retry(self, kind: str) -> None:
        self.retries[kind] += 1

    def count_local_prefill(self, cause: str) -> None:
        self.local_prefills[cause] += 1

    def count_missed_handoff(self, kind: str, message: str) -> None:
        self.missed_handoffs.add(kind, message)
