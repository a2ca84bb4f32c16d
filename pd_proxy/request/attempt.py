"""One try at a request, from top to bottom: reserve, prefill, decode, relay."""

import contextlib
from dataclasses import dataclass

from pd_proxy.kv.release import SpareKv
from pd_proxy.legs.failure import Failure, attributed_to
from pd_proxy.request.assignment import Assignment
from pd_proxy.request.client_stream import ClientStream
from pd_proxy.request.context import RequestContext
from pd_proxy.request.decode import Decode, DecodeParts
from pd_proxy.request.handoff_choice import HandoffChooser
from pd_proxy.request.occupancy import Occupancy
from pd_proxy.request.overtaking import Overtaking
from pd_proxy.request.reserving import Reserver
from pd_proxy.request.usage import PromptUsage
from pd_proxy.request.weights import WeightsGuard
from pd_proxy.resume.spacing import Spacing
from pd_proxy.scheduling.matching import Matching
from pd_proxy.scheduling.placement import Placer
from proxy_core.api.events import Ending
from proxy_core.errors import Reason, StartOver
from proxy_core.http.messages import Reply
from proxy_core.scheduling.token_rates import TokenRates
from registry import clock

_KEEPS_ITS_SLOT = contextlib.nullcontext()


@dataclass(frozen=True, kw_only=True)
class Attempter:
    """Makes one deployment's attempts."""

    token_rates: TokenRates
    placer: Placer
    reserver: Reserver
    overtaking: Overtaking
    matching: Matching
    weights: WeightsGuard
    handoffs: HandoffChooser
    spacing: Spacing
    decoding: DecodeParts

    async def attempt(
        self,
        request: RequestContext,
        client: ClientStream,
        spare: SpareKv,
        occupancy: Occupancy | None = None,
    ) -> Reply | Ending:
        """However this ends, it has let go of its ranks and its legs.

        Raises Failure if a rank is to blame, and ProxyError for any other error.
        """
        if can_miss_pauses := self.weights.salt.continuity is not None:
            await self.weights.rule_out_missed_pause(request)
        with request.begin_attempt():
            # 1. Reserve a decode rank first, because KV is on a lease once it is computed.
            assignment = await self._reserve(request)
            reservation = assignment.reservation
            with reservation, occupancy.on(reservation) if occupancy else _KEEPS_ITS_SLOT:
                if request.has_streamed and client.transcript:
                    await self.spacing.before_an_attempt(client.transcript.bytes_of_prompt_ids)
                decode = Decode(self.decoding, assignment, client, occupancy)
                with decode, await self.handoffs.choose(assignment, decode, spare) as handoff:
                    # 2. Prefill. Some connectors only prepare it, and run it beside the decode.
                    patch = await handoff.prefill()
                    request.passage.check_adapter()
                    self._check_room(assignment, spare)
                    if request.has_streamed:
                        await self.spacing.before_a_leg()
                    if can_miss_pauses:
                        await self.weights.rule_out_missed_pause(request)
                    if reservation.slot and reservation.slot.may_be_lost(clock.now()):
                        raise StartOver(Reason.OTHER_DECODER)
                    # 3. Decode, and check that the first output is an answer from the right KV.
                    try:
                        with attributed_to(decode.rank), await decode.open(patch, handoff.lease):
                            del patch  # it may hold the prompt's token ids
                            request.note_decode_sent()
                            output = await handoff.first_output()
                            await decode.accept(output, handoff.lease)
                            await handoff.settle(output)
                            if can_miss_pauses:
                                await self.weights.rule_out_missed_pause(request)
                            # 4. Relay the reply to the client.
                            self.overtaking.note_output(assignment)
                            if occupancy:
                                occupancy.note_output()
                            return await decode.relay(output)
                    except Failure as failure:
                        decode.note_failure(failure, handoff.lease)
                        raise

    async def _reserve(self, request: RequestContext) -> Assignment:
        """The caller must release the reservation."""
        reserver, prompt = self.reserver, request.prompt
        tokens = self.token_rates.tokens(prompt)
        reserver.require_estimated_room(request, tokens)
        # A resumed prompt has output in it that its text does not show. So the policy cannot price
        # its prefill, and it says nothing of the tokens per byte.
        is_resume = request.has_streamed
        may_prefill = not is_resume and self.handoffs.may_prefill_locally
        placement = self.placer.place(prompt, tokens, request.constraints, may_prefill, clock.now())
        constraints = self.overtaking.to_decoders(request, tokens)
        reservation = await reserver.reserve(
            request, reserver.decoders, constraints, placement.demand
        )
        try:
            build = self.matching.build_for(request.constraints, reservation.rank)
            request.keep_to_weights(build)
            exchange = await self.weights.salted(request, reservation.rank, build)
        except BaseException:
            reservation.release()
            raise
        rates = None if is_resume else self.token_rates
        usage = PromptUsage(request.route, prompt, tokens, reservation, rates)
        return Assignment(request, exchange, reservation, build, placement, usage)

    def _check_room(self, assignment: Assignment, spare: SpareKv) -> None:
        """Take the KV to a longer decoder if the prefiller's count shows that this one is short."""
        if self.matching.is_uniform or not spare.kept:
            return
        decoder, tokens = assignment.reservation.rank.endpoint, assignment.usage.tokens
        if self.reserver.require_longer_decoder(assignment.request, tokens, than=decoder):
            raise StartOver(Reason.OTHER_DECODER)
