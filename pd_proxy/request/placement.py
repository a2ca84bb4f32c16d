"""What one attempt tells the policies about its prompt, and what they learn from it."""

import math

from pd_proxy.fleet.deployment import Deployment
from pd_proxy.scheduling.auto import Auto, Observation, prefiller_seconds
from pd_proxy.scheduling.hashing import hashed_demand
from pd_proxy.scheduling.matching import Constraints
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.endpoint import Rank
from proxy_core.scheduling.policy import Demand
from registry import clock

# After a longer wait for a decoder, we look at the prefillers again.
_STALE_AFTER = 0.1


class Placement:
    """Hashes the prompt once, and says whether its decoder had better prefill for itself."""

    __slots__ = ("_auto", "_deployment", "_observation", "_prompt", "_since", "demand")

    def __init__(
        self,
        deployment: Deployment,
        prompt: Prompt,
        tokens: int,
        need: Constraints,
        is_resume: bool,
    ) -> None:
        self._deployment, self._prompt = deployment, prompt
        policy = deployment.decoders.pool.policy
        self._auto = policy if isinstance(policy, Auto) else None
        self._observation: Observation | None = None
        self.demand = hashed_demand(prompt, tokens) if deployment.reads_prefixes else Demand(tokens)
        if self._auto:
            # A resumed chat's prompt has output in it that its text does not show.
            may = deployment.connector.decoder_can_prefill and not is_resume
            may &= deployment.state.kv_flow.has_worked
            self.demand = self.demand._replace(may_prefill_locally=may)
            self._look_at_prefillers(need)
        self._since = clock.now()  # the start of what we are now waiting for

    def why_prefill_locally(self, decoder: Rank, need: Constraints) -> str:
        """Return the cause, or "" if a prefiller should compute the prompt."""
        deployment, rule = self._deployment, self._deployment.local_prefill_rule
        if not ((rule or self._auto) and deployment.state.kv_flow.has_worked):
            return ""
        # A decoder that is due a new salt has nothing cached, and this call finds that out.
        deployment.leases.salts.of(decoder.endpoint, deployment.connector, now := clock.now())
        if rule and (cause := rule.judge(self._prompt, self.demand, decoder, need.model)):
            return cause
        if self._auto and now - self._since > _STALE_AFTER:
            self._look_at_prefillers(need)
        is_cheaper = self._auto and self._auto.prefills_locally(decoder, self.demand)
        # Bytes say too little about the work for an image. It is slow to find, so we look last.
        return "cheaper" if is_cheaper and not self._prompt.has_media else ""

    def note_prefill(self, seconds: float, ahead: int, work: int) -> None:
        self._deployment.state.timings.note_prefill(seconds, ahead, work)
        self._since = clock.now()

    def note_decode_sent(self, decoder: Rank, tokens: int, is_local: bool) -> None:
        self.demand, self._since = self.demand._replace(tokens=tokens), clock.now()
        if self._auto:
            self._observation = self._auto.observe(decoder, self.demand, is_local)

    def note_output(self, decoder: Rank, first_token_at: float | None) -> None:
        """The decoder has the prompt in its cache now. We may not know when it made a token."""
        if rule := self._deployment.local_prefill_rule:
            rule.note_cached(decoder, self.demand)
        if self._observation:
            seconds = None if first_token_at is None else max(0, first_token_at - self._since)
            self._observation.note_output(seconds)
        self.demand = Demand()  # its hashes would otherwise be kept for the whole reply
        self._since = first_token_at or self._since

    def note_whole_reply(self, tokens: int) -> None:
        if self._observation and tokens:
            self._observation.note_end(tokens, clock.now() - self._since)

    def _look_at_prefillers(self, need: Constraints) -> None:
        deployment, queue, demand = self._deployment, self._deployment.prefillers, self.demand
        if not deployment.connector.has_prefill_stage:
            self.demand = demand._replace(prefiller_seconds=math.inf, may_prefill_locally=True)
        elif loads := [one.load for one in queue.pool.eligible(need.model, need.avoid)]:
            timings, policy = deployment.state.timings, queue.pool.policy
            seconds = prefiller_seconds(timings, policy, loads, demand, len(queue))
            self.demand = demand._replace(prefiller_seconds=seconds)
        else:
            # What happens without prefillers is for --prefill-fallback to say.
            self.demand = demand._replace(may_prefill_locally=False)
