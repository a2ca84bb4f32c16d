"""Keeping a request from waiting inside an engine behind the work of lower priorities."""

from dataclasses import dataclass

from pd_proxy.admission.headroom import Headroom
from pd_proxy.admission.lower_prompts import FEW_TOKENS, LONG_PROMPT, STEP_TOKENS, LowerPrompts
from pd_proxy.admission.queue import Queue
from pd_proxy.request.assignment import Assignment
from pd_proxy.request.context import RequestContext
from pd_proxy.scheduling.matching import Constraints, Matching
from proxy_core.endpoints.endpoint import Rank
from proxy_core.scheduling.load import Reservation
from registry import clock

# A reply that is not streamed does not show when its prompt is done, so we guess a slow engine.
_TOKENS_PER_SECOND = 10_000


@dataclass(frozen=True, kw_only=True)
class Overtaking:
    """One deployment's. Unless the tenants' priorities differ, it has nearly nothing to do."""

    prefillers: Queue
    decoders: Queue
    matching: Matching
    on_prefillers: LowerPrompts
    on_decoders: LowerPrompts  # the long ones that decoders compute for themselves
    headroom: Headroom
    top_priority: int  # of any tenant
    lowest_priority: int

    def is_outranked(self, request: RequestContext) -> bool:
        return request.claim.priority > self.top_priority

    def to_decoders(self, request: RequestContext, tokens: int) -> Constraints:
        """Note that it is about to ask for a decoder, and return its constraints for that."""
        priority, constraints = request.claim.priority, request.constraints
        if priority >= self.lowest_priority:
            return constraints
        self.headroom.note_arrival(priority, now := clock.now())
        # Where engines differ, a decoder that suits the prefillers matters more.
        if not self.on_decoders or priority > self.top_priority or not self.matching.is_uniform:
            return constraints
        # Elsewhere it may have to compute its own tokens anew, so it does not go for fewer.
        ranks = (rank for one in self.decoders.pool.endpoints.values() for rank in one.ranks)
        ahead = self.on_decoders.ahead_of(priority, ranks, now).items()
        blocked = {rank.endpoint for rank, theirs in ahead if theirs > tokens}
        elsewhere = constraints._replace(avoid=constraints.avoid | blocked)
        return elsewhere if blocked and self.decoders.has_room(elsewhere, priority) else constraints

    def note_prefill(self, request: RequestContext, reservation: Reservation[Rank]) -> None:
        if self.is_outranked(request):
            self.on_prefillers.add(reservation, request.claim.priority, clock.now())

    def note_local_prefill(self, assignment: Assignment) -> None:
        request, tokens = assignment.request, assignment.usage.tokens
        if tokens > LONG_PROMPT and self.is_outranked(request):
            seconds = tokens / _TOKENS_PER_SECOND
            self.on_decoders.add(
                assignment.reservation, request.claim.priority, clock.now(), seconds
            )

    def note_output(self, assignment: Assignment) -> None:
        self.on_decoders.remove(assignment.reservation)

    def had_better_skip_prefillers(self, assignment: Assignment) -> bool:
        """Say whether its prompt is short, and others' work would hold it up on a prefiller."""
        request = assignment.request
        if not self.on_prefillers or assignment.usage.tokens > STEP_TOKENS or request.has_streamed:
            return False
        ranks = self.prefillers.pool.eligible_ranks(request.model, request.constraints.avoid)
        ahead = self.on_prefillers.ahead_of(request.claim.priority, ranks, clock.now())
        # A prompt that a prefiller has cached is worth a short wait there.
        if request.prefilled_on and ahead[request.prefilled_on] <= LONG_PROMPT:
            return False
        tokens = [ahead[rank] for rank in ranks] or [0]
        # Prompts queue up for the other prefillers while one has a long prompt.
        is_held_up = min(tokens) > FEW_TOKENS or (
            max(tokens) > LONG_PROMPT and self.prefillers.has_waiting
        )
        return is_held_up and not request.prompt.has_media
