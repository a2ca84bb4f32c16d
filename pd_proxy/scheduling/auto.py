"""The `auto` policy picks a decode rank, and whether that rank prefills for itself.

A rank's cost is in seconds of a stream's time, and has two parts:

- `barrier`'s cost, for as many steps as a typical reply takes.
- The cheaper of two ways to get the prompt's KV there. A hand-off takes the best prefiller's time,
  and the transfer of what the rank lacks. A local prefill computes what the rank lacks, and every
  stream of its group waits for that.

So a conversation stays on its rank while that slows no one much, and moves when it does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pd_proxy.scheduling.barrier import Barrier
from pd_proxy.scheduling.prefix_cache import PrefixIndex
from pd_proxy.scheduling.timings import Timings
from proxy_core.scheduling.load import EndpointLoad, R, RankLoad, summary_of
from proxy_core.scheduling.policy import NO_DEMAND, Demand, Learner

# A second of waiting for the first token costs this many times a second of slower steps, since KV
# that is computed or moved again also delays later prompts, and evicts other conversations. A stall
# counts for more than slower steps too, or local prefills would be chosen too often.
_WEIGHT_OF_WAITING, _WEIGHT_OF_A_STALL = 24, 6
# Replies and other front doors' prompts also take room in a cache, so we count on only a share of
# it. That share shrinks whenever a local prefill takes as long as if the prompt had been evicted.
_MOST_USABLE, _LEAST_USABLE = 0.9, 0.02
_AFTER_A_MISS, _AFTER_A_PROMPT = 0.85, 1.002
# Among more endpoints, each decision compares a different subset. The best of so many is nearly
# as good as the best of all, and the ranks that have the prompt are compared in any case.
_MOST_COMPARED = 192


class Auto(Barrier):
    """Scores `barrier`'s own choice against the ranks that have the prompt's start."""

    reads_prefixes = weighs_local_prefill = True

    def __init__(self, timings: Timings, caches: PrefixIndex) -> None:
        super().__init__()
        self.timings, self.caches = timings, caches
        self._usable_share = _MOST_USABLE

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        stride = math.ceil(len(endpoints) / _MOST_COMPARED)
        best = self.best_fit(endpoints[self._turns % stride :: stride], demand)
        return [best, *(one for one in self.caches.holders(endpoints, demand) if one is not best)]

    def costs(self, ranks: Sequence[RankLoad], demand: Demand) -> Sequence[float]:
        per_token = self.timings.step.seconds(0, self.timings.reply_tokens)
        summaries = list(map(summary_of, ranks))
        # `barrier` shuns a busy rank by more than it costs, which is free if all ranks are alike.
        # Here that would give up a cache, so each term counts as it is.
        slowing = self.in_tokens(summaries, demand, share=1, own_weight=1)
        return [
            per_token * tokens + min(self._of_both_ways(one.rank, demand, one.streams))
            for one, tokens in zip(summaries, slowing, strict=True)
        ]

    def prefills_locally(self, rank: RankLoad, demand: Demand) -> bool:
        hand_off, local = self._of_both_ways(rank, demand, summary_of(rank).streams - 1)
        return local < hand_off

    def observe(self, rank: RankLoad, demand: Demand, is_local: bool) -> Learner:
        lacking = self.caches.uncached_tokens(rank, demand)
        return _Learner(self, rank, demand, is_local, lacking, summary_of(rank).heaviest)

    def note_cached(self, rank: RankLoad, demand: Demand, was_evicted: bool) -> None:
        share = self._usable_share * (_AFTER_A_MISS if was_evicted else _AFTER_A_PROMPT)
        self._usable_share = max(_LEAST_USABLE, min(_MOST_USABLE, share))
        self.caches.add(rank, demand, self._usable_share)

    def _of_both_ways(self, rank: RankLoad, demand: Demand, streams: float) -> tuple[float, float]:
        """Return the cost of a hand-off, and that of a local prefill beside so many streams."""
        timings, lacking = self.timings, self.caches.uncached_tokens(rank, demand)
        hand_off = demand.prefiller_seconds + timings.transfer.seconds(1, lacking, demand.tokens)
        local = math.inf
        if demand.may_prefill_locally:
            local = _WEIGHT_OF_WAITING * timings.local_prefill.seconds(1, lacking, demand.tokens)
            local += _WEIGHT_OF_A_STALL * streams * timings.local_prefill.seconds(0, lacking)
        return _WEIGHT_OF_WAITING * hand_off, local


@dataclass(slots=True)
class _Learner:
    policy: Auto
    rank: RankLoad
    demand: Demand
    is_local: bool
    lacking: float  # the tokens that we expect the rank to lack
    heaviest: float  # the tokens on its group's heaviest rank when the leg was sent

    def note_output(self, seconds: float | None) -> None:
        timings, tokens, was_evicted = self.policy.timings, self.demand.tokens, False
        # In a full engine, that time is mostly a wait for room.
        if self.rank.seats.reading.waiting:
            seconds = None
        if seconds is not None and self.is_local:
            local = timings.local_prefill
            expected = local.seconds(1, self.lacking, tokens)
            half_a_miss = local.seconds(0, tokens - self.lacking) / 2
            was_evicted = half_a_miss > expected and seconds > expected + half_a_miss
        if seconds is not None:
            timings.note_first_token(seconds, self.is_local, self.lacking, tokens)
        self.policy.note_cached(self.rank, self.demand, was_evicted)
        self.policy.caches.announce(self.rank, self.demand, was_evicted=was_evicted)
        self.demand = NO_DEMAND

    def note_end(self, tokens: int, seconds: float) -> None:
        heaviest = (self.heaviest + summary_of(self.rank).heaviest) / 2
        self.policy.timings.note_reply(seconds, tokens, heaviest)
