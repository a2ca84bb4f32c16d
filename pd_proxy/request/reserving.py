"""Waiting for a rank that can serve one request: it has the room, and the abilities."""

import contextlib
import math
from dataclasses import dataclass

from pd_proxy.admission.claim import Claim
from pd_proxy.admission.queue import Queue
from pd_proxy.discovery.abilities import Abilities
from pd_proxy.request.context import Phase, RequestContext
from pd_proxy.scheduling.matching import Constraints, Matching
from proxy_core.endpoints.builds import context_needed
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.errors import ProxyError, StartOver
from proxy_core.observe.timeline import QUEUE
from proxy_core.scheduling.load import BY_TOKENS, Reservation, Slot
from proxy_core.scheduling.policy import Demand

SHARE_CACHES = "an operator can set `private-cache: false` for this tenant"


class OtherFamily(Exception):
    """The request was made ready for engines of one family, and those of another have come."""


@dataclass(frozen=True, kw_only=True)
class Reserver:
    """Takes requests to one deployment's queues."""

    prefillers: Queue
    decoders: Queue
    matching: Matching
    abilities: Abilities

    async def reserve(
        self,
        request: RequestContext,
        queue: Queue,
        constraints: Constraints,
        demand: Demand,
        decoder: Rank | None = None,
    ) -> Reservation[Rank]:
        """`decoder` is the rank on which the request keeps a slot while it waits."""
        if not (sequences := request.sequences).is_one:
            # A prefiller takes one sample of each prompt.
            count = sequences.count if queue is self.decoders else sequences.prompts
            demand = demand._replace(sequences=count)
        for rank in request.pinned:
            if rank.endpoint.role == queue.pool.role:
                return queue.pool.reserve_on(rank, demand)
        request.timeline.estimate_prompt(demand.tokens)
        unable = None
        while True:
            # A pause sends back only those in the queue, and this one may have waited outside.
            if constraints.is_retry and constraints.can_start_over:
                request.passage.check()
            wait = request.timeline.begin(QUEUE, queue.pool.role)
            request.enter(Phase.QUEUE)
            try:
                reservation = await queue.reserve(constraints, demand, request.claim, decoder)
            except ProxyError as outage:
                if unable and outage.status in (502, 503) and not isinstance(outage, StartOver):
                    raise ProxyError(503, str(unable)) from None
                raise
            finally:
                request.timeline.end(wait)
            if reservation.rank.endpoint.family is not request.family:
                reservation.release()
                raise _why_not_of_family(request)
            if reservation.rank is request.history.failed_rank:
                reservation = _on_another_rank(reservation, queue, demand)
            if reservation.slot and not await _is_granted(
                reservation, reservation.slot, request.claim
            ):
                constraints = constraints._replace(is_retry=True)
                continue
            if not request.has_streamed and (
                not request.is_private
                or self.abilities.is_known_to_keep_salt(reservation.rank.endpoint, request.route)
            ):
                return reservation
            with contextlib.ExitStack() as stack:
                endpoint = stack.enter_context(reservation).rank.endpoint
                if not (unable := await self._inability(request, endpoint)):
                    stack.pop_all()
                    return reservation
            ruled_out = constraints.unable | {endpoint}
            constraints = constraints._replace(unable=ruled_out, is_retry=True)
            request.constrain(request.constraints._replace(unable=ruled_out))
            # One that is down may be able, and is waited for.
            members = queue.pool.endpoints.values()
            if all(one in ruled_out for one in members if one.serves(request.model)):
                raise unable

    def require_estimated_room(self, request: RequestContext, tokens: int) -> None:
        # A suspended stream has said exactly how much room it needs.
        if not (self.matching.is_uniform or request.constraints.is_suspended):
            whole = context_needed(tokens, request.token_limit)
            self.require_room(request, context_needed(tokens, 1), whole)

    def require_room(self, request: RequestContext, of_prefiller: float, of_decoder: float) -> bool:
        """Go to engines with at least these context lengths, if any. Return whether that is new."""
        shortest_for, before = self.matching.shortest_for, request.constraints.lengths
        lengths = (
            max(before[0], shortest_for(of_prefiller)),
            max(before[1], shortest_for(of_decoder)),
        )
        request.constrain(request.constraints._replace(lengths=lengths))
        return lengths != before

    def require_longer_decoder(self, request: RequestContext, tokens: int, than: Endpoint) -> bool:
        """Do that if an exact count of `tokens` shows this one to be too short, and return True."""
        length = tokens + (request.token_limit if request.token_limit < math.inf else 1)
        is_short = length > than.max_model_len and self.is_outgrown(request, than)
        return is_short and self.require_room(request, 0, length)

    def is_outgrown(self, request: RequestContext, endpoint: Endpoint) -> bool:
        """Say whether another endpoint of its role serves the model with a longer context."""
        others = self.queue_of(endpoint).pool.serving(request.model)
        return any(other.max_model_len > endpoint.max_model_len for other in others)

    def queue_of(self, endpoint: Endpoint) -> Queue:
        return self.prefillers if endpoint.role == self.prefillers.pool.role else self.decoders

    async def _inability(self, request: RequestContext, endpoint: Endpoint) -> ProxyError | None:
        """Return the error for the client, should no other engine do better."""
        abilities, route = self.abilities, request.route
        if request.is_private and not await abilities.keeps_salt(endpoint, route):
            why = f"the engines ignore cache_salt on {route.path}"
            risk = "so other tenants could probe the prompt"
            cure = request.family.probes.cure_for_salt(route)
            return ProxyError(400, f"{why}, {risk}; {cure}, or {SHARE_CACHES}")
        needs_ids = request.has_streamed and route.has_parsers and endpoint.role == "decode"
        if needs_ids and await abilities.takes_chat_ids(endpoint) is False:
            why = "no decoder takes a chat's token ids; see `lockstep check`"
            return ProxyError(502, f"the stream was cut, and could not be resumed: {why}")
        return None


def _why_not_of_family(request: RequestContext) -> Exception:
    if (request.whole or request).has_streamed:
        return ProxyError(503, f"no {request.family.name} engine is left to finish the request")
    return OtherFamily()


async def _is_granted(reservation: Reservation[Rank], slot: Slot, claim: Claim) -> bool:
    """Release the reservation unless it is. Another worker may have taken the last slot first."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(reservation)
        if claim.confirm and not claim.is_committed:
            await claim.confirm()
        if is_granted := await slot.granted():
            stack.pop_all()
        return is_granted


def _on_another_rank(failed: Reservation[Rank], queue: Queue, demand: Demand) -> Reservation[Rank]:
    """A request avoids whole endpoints, but a DP proxy's independent ranks fail one by one."""
    if not (others := [one for one in failed.rank.endpoint.load.choices if one is not failed.rank]):
        return failed
    with failed:
        return queue.pool.reserve_on(min(others, key=BY_TOKENS), demand)
