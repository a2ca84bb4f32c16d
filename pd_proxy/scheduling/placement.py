"""What the policies are told about a prompt, and what they learn from its attempt. No I/O.

A decoder prefills for itself if --max-local-prefill or --max-prefill-backlog says so, or else if
the decode policy finds that cheaper.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pd_proxy.scheduling.hashing import hashed_demand
from pd_proxy.scheduling.matching import Constraints
from pd_proxy.scheduling.prefix_cache import PrefixIndex
from pd_proxy.scheduling.timings import Timings
from proxy_core.api.prompt import Prompt
from proxy_core.scheduling.load import EndpointLoad, RankLoad
from proxy_core.scheduling.policy import NO_DEMAND, Demand, Learner, Policy, with_room

# After a longer wait for a decoder, we look at the prefillers again.
_STALE_AFTER = 0.1


class Side(Protocol):
    """The prefillers or the decoders, together with the requests that wait for them."""

    @property
    def policy(self) -> Policy: ...

    def __len__(self) -> int:
        """Count the requests that wait."""

    def loads(self, constraints: Constraints) -> Sequence[EndpointLoad[Any]]: ...

    def backlog(self, model: str) -> float:
        """Return how many requests wait for each rank, with us or inside the engines."""


@dataclass(frozen=True, slots=True)
class Placer:
    """The parts that all the placements of one deployment use."""

    prefillers: Side | None  # None if the connector has no prefill stage
    decoders: Side
    timings: Timings
    decoder_caches: PrefixIndex
    max_local_prefill: int = 0  # 0 turns off the rule on the backlog too
    max_prefill_backlog: int = 0

    @property
    def has_fixed_rule(self) -> bool:
        return self.max_local_prefill > 0 and self.prefillers is not None

    @property
    def may_skip_prefillers(self) -> bool:
        """Whether `why_prefill_locally` can ever give a cause."""
        return self.has_fixed_rule or self.decoders.policy.weighs_local_prefill

    def place(
        self,
        prompt: Prompt,
        tokens: int,
        constraints: Constraints,
        may_prefill_locally: bool,
        now: float,
    ) -> "Placement":
        """Begin an attempt. `may_prefill_locally` binds the policy, and not the fixed rule."""
        needs_hashes = (
            self.decoders.policy.reads_prefixes
            or self.has_fixed_rule
            or (self.prefillers is not None and self.prefillers.policy.reads_prefixes)
        )
        demand = hashed_demand(prompt, tokens) if needs_hashes else Demand(tokens)
        return Placement(self, demand, constraints, may_prefill_locally, now, prompt)

    def prefiller_seconds(self, demand: Demand, constraints: Constraints) -> float | None:
        """Return how long the prefiller that would be picked would take, or None if none is up."""
        if (prefillers := self.prefillers) is None:
            return math.inf
        if not (loads := prefillers.loads(constraints)):
            return None
        timings, policy = self.timings, prefillers.policy
        if free := with_room(loads):
            rank = policy.pick(free, demand)
            return timings.prefill.seconds(1, rank.tokens, policy.charge(rank, demand))
        # The prompt goes to whichever has room first, so no cache can be counted on.
        ranks = [rank for load in loads for rank in load.ranks]
        ahead = sum([rank.tokens for rank in ranks]) + len(prefillers) * timings.typical_work
        return timings.prefill.seconds(1, ahead / len(ranks), demand.tokens)


class Placement:
    """One attempt's `demand`, and whether its decoder had better prefill for itself."""

    __slots__ = ("_learner", "_placer", "_policy", "_prompt", "_since", "demand")

    def __init__(
        self,
        placer: Placer,
        demand: Demand,
        constraints: Constraints,
        may_prefill_locally: bool,
        now: float,
        prompt: Prompt | None = None,  # a replayed trace has none
    ) -> None:
        self.demand = demand
        self._placer, self._policy, self._prompt = placer, placer.decoders.policy, prompt
        self._learner: Learner | None = None
        self._since = now  # the start of what we are now waiting for
        if self._policy.weighs_local_prefill:
            self._look_at_prefillers(constraints, may_prefill_locally)

    def why_prefill_locally(self, decoder: RankLoad, constraints: Constraints, now: float) -> str:
        """Return the cause, or "" if a prefiller should compute the prompt."""
        placer = self._placer
        if placer.max_local_prefill and placer.prefillers is not None:
            uncached = placer.decoder_caches.uncached_tokens(decoder, self.demand)
            if uncached <= placer.max_local_prefill and not self._has_media():
                return "short_prompt"
            if placer.prefillers.backlog(constraints.model) > placer.max_prefill_backlog:
                return "backlog"
        if self._policy.weighs_local_prefill and now - self._since > _STALE_AFTER:
            self._look_at_prefillers(constraints, self.demand.may_prefill_locally)
        is_cheaper = self._policy.prefills_locally(decoder, self.demand)
        return "cheaper" if is_cheaper and not self._has_media() else ""

    def note_prefill(self, seconds: float, ahead: int, work: int, now: float) -> None:
        """`ahead` and `work` are the tokens of the prefiller's other prompts, and of this one."""
        self._placer.timings.note_prefill(seconds, ahead, work)
        self._since = now

    def note_decode_sent(self, decoder: RankLoad, tokens: int, is_local: bool, now: float) -> None:
        """Leave this out for a resume, whose prompt is longer than its text shows."""
        self._since = now
        if self.demand.tokens != tokens:
            self.demand = self.demand._replace(tokens=tokens)
        self._learner = self._policy.observe(decoder, self.demand, is_local)

    def note_output(self, decoder: RankLoad, first_token_at: float | None) -> None:
        """The decoder has the prompt in its cache now. We may not know when it made a token."""
        if self._learner:
            seconds = None if first_token_at is None else max(0, first_token_at - self._since)
            self._learner.note_output(seconds)
        elif self._placer.has_fixed_rule:
            self._placer.decoder_caches.add(decoder, self.demand)
            self._placer.decoder_caches.announce(decoder, self.demand)
        self.demand = NO_DEMAND  # its hashes would otherwise be kept for the whole reply
        self._since = first_token_at or self._since

    def note_whole_reply(self, tokens: int, now: float) -> None:
        if self._learner and tokens:
            self._learner.note_end(tokens, now - self._since)

    def _has_media(self) -> bool:
        """Bytes say too little about the work for an image. The search is slow, so ask last."""
        return self._prompt is not None and self._prompt.has_media

    def _look_at_prefillers(self, constraints: Constraints, may_prefill_locally: bool) -> None:
        demand = self.demand
        seconds = self._placer.prefiller_seconds(demand, constraints)
        if seconds is None:
            # What happens without prefillers is for --prefill-fallback to say.
            seconds, may_prefill_locally = demand.prefiller_seconds, False
        elif seconds == math.inf:
            may_prefill_locally = True
        self.demand = Demand(
            demand.tokens, demand.hashes, demand.size, seconds, may_prefill_locally
        )
