"""Choosing an attempt's hand-off. A decoder computes the prompt itself if one would be wrong."""

from dataclasses import dataclass

from pd_proxy.connectors.base import HandoffFacts, HandoffMode
from pd_proxy.discovery.abilities import Abilities
from pd_proxy.kv.cache_salts import CacheSalts
from pd_proxy.kv.release import PrefilledKv, SpareKv
from pd_proxy.request.assignment import Assignment
from pd_proxy.request.context import RequestContext
from pd_proxy.request.decode import Decode
from pd_proxy.request.handoff import (
    Handoff,
    HandoffParts,
    LocalPrefill,
    PrefillerHandoff,
    SequentialHandoff,
)
from pd_proxy.request.overlap import ConcurrentHandoff, DecodeFirstHandoff
from pd_proxy.request.overtaking import Overtaking
from pd_proxy.request.prefill import OnReply, Prefill, PrefillParts
from pd_proxy.request.rendering import Renderer
from pd_proxy.request.translated import TranslatedHandoff, resumed_handoff
from pd_proxy.scheduling.matching import Matching
from pd_proxy.scheduling.placement import Placer
from pd_proxy.splitting.parts import can_split
from proxy_core.endpoints.builds import are_alike
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import ProxyError
from registry import clock
from registry.messages import Build

_SEVERAL, _LOGPROBS = "several_sequences", "prompt_logprobs"
_TOOLS, _TRUNCATION = "builtin_tools", "truncation"
_BY_MODE: dict[HandoffMode, type[PrefillerHandoff]] = {
    HandoffMode.PREFILL_FIRST: SequentialHandoff,
    HandoffMode.GATED: SequentialHandoff,
    HandoffMode.TOGETHER: ConcurrentHandoff,
    HandoffMode.DECODE_FIRST: DecodeFirstHandoff,
}


@dataclass(frozen=True, kw_only=True)
class HandoffChooser:
    """Chooses for one deployment's attempts."""

    handoff: HandoffParts
    prefill: PrefillParts
    renderer: Renderer
    placer: Placer
    overtaking: Overtaking
    matching: Matching
    abilities: Abilities
    salts: CacheSalts
    needs_prefillers: bool
    preempts: bool

    @property
    def decoders_can_prefill(self) -> bool:
        """Engines whose prefillers hand nothing over may have a connector that cannot."""
        parts = self.handoff
        return parts.connector.decoder_can_prefill and not parts.kv_flow.doubts_connector

    @property
    def may_prefill_locally(self) -> bool:
        """Whether they may be left to do so only because it is cheaper."""
        return self.handoff.connector.decoder_can_prefill and self.handoff.kv_flow.has_worked

    async def choose(self, assignment: Assignment, decode: Decode, spare: SpareKv) -> Handoff:
        request, parts, decoder = assignment.request, self.handoff, decode.rank.endpoint
        if self.preempts and decode.client.transcript and request.route.has_parsers:
            # By the time that a chat has to give way, its engine has no room for the question.
            await self.abilities.takes_chat_ids(decoder)
        is_unsalted = await self._is_unsalted(request, decoder)
        if (kv := spare.kept) and (is_unsalted or not self._is_usable(kv, assignment.build)):
            spare.release()
        request_id = request.id_for_legs()
        has_prefiller = parts.connector.has_prefill_stage
        is_blind = self._hides_prompt_length(request, decode.client.opens_with_ids)
        if (has_prefiller and not spare.kept) and (
            cause := self._why_the_request_needs_none(request)
            or ("unsalted" if is_unsalted else "")
            or self._why_the_engines_need_none(assignment, is_blind)
        ):
            parts.counters.count_local_prefill(cause)
            has_prefiller = False
        if not has_prefiller:
            self.overtaking.note_local_prefill(assignment)

        def new_handoff(assignment: Assignment, on_reply: OnReply | None) -> Handoff:
            facts = HandoffFacts(request_id, assignment.exchange, decode.rank)
            if not has_prefiller:
                return LocalPrefill(facts, decode)
            prefill = Prefill(self.prefill, assignment, is_blind, on_reply)
            return _BY_MODE[parts.mode](parts, assignment, facts, prefill, decode, spare)

        if not (request.translation and request.translation.wants_ids):
            return new_handoff(assignment, None)
        if request.has_streamed:
            return resumed_handoff(assignment, decode, new_handoff, parts.connector)
        is_outranked = self.preempts and self.overtaking.is_outranked(request)
        return TranslatedHandoff(
            self.renderer, assignment, decode, new_handoff, has_prefiller, is_outranked
        )

    def must_split(self, request: RequestContext) -> bool:
        """Say whether each of its sequences is to be a request of its own."""
        if (sequences := request.sequences).is_one:
            return False
        if sequences.must_be_split:
            return True
        # Only a single sequence can be suspended, or give up no more than its own seat.
        if self.preempts and self.overtaking.is_outranked(request) and can_split(sequences):
            return True
        # A hand-off serves one sequence. What cannot be split has only the hope that its decoder
        # can prefill after all.
        has_hope = self.handoff.connector.decoder_can_prefill and sequences.unsplittable_field
        return not (has_hope or self.decoders_can_prefill)

    def must_try_connector(self, request: RequestContext) -> bool:
        """Say whether the request may do without a hand-off, before any has been seen to work."""
        if self.handoff.kv_flow.has_worked or not self.handoff.connector.has_prefill_stage:
            return False
        may_do_without = self.placer.has_fixed_rule or self._why_none_fits(request)
        return bool(self.decoders_can_prefill and may_do_without)

    def _why_none_fits(self, request: RequestContext) -> str:
        """Return what in the request speaks against a hand-off, or "" if nothing does."""
        # One set of KV parameters would be used for every sequence, and answer the wrong prompt.
        if not (sequences := request.sequences).is_one and (
            sequences.unsplittable_field or not self.handoff.connector.finds_kv_by_content
        ):
            return _SEVERAL
        # An engine that runs a tool itself reuses the request's KV parameters for every turn.
        if request.route.has_builtin_tools(request.body):
            return _TOOLS
        # The prefill's one token would leave room for more of the prompt than the decode does.
        if request.prompt.is_cut_to_fit:
            return _TRUNCATION
        # Only the engine that computes a prompt can return its logprobs.
        return _LOGPROBS if request.family.requests.wants_prompt_logprobs(request.body) else ""

    def _why_the_request_needs_none(self, request: RequestContext) -> str:
        """Like `_why_none_fits`, but raise a 400 if the decoders cannot prefill either."""
        cause = self._why_none_fits(request)
        if cause in ("", _SEVERAL) or self.decoders_can_prefill:
            return cause
        ours = "this cluster's KV connector"
        if cause == _TOOLS:
            raise ProxyError(
                400, f"{ours} cannot serve a tool that the engine runs itself", "tools"
            )
        # Where prefillers hand nothing over, the legs cannot differ.
        if cause == _TRUNCATION and not self.handoff.connector.decoder_can_prefill:
            cure = "give `truncate_prompt_tokens` as a number of tokens"
            raise ProxyError(400, f"{ours} cannot cut a prompt to fit; {cure}")
        return ""

    def _why_the_engines_need_none(self, assignment: Assignment, is_blind: bool) -> str:
        request, build, decoder = assignment.request, assignment.build, assignment.reservation.rank
        if request.history.local_prefill_cause or request.pinned:
            return request.history.local_prefill_cause
        connector, kv_flow = self.handoff.connector, self.handoff.kv_flow
        constraints = request.constraints
        if not (self.needs_prefillers or self.matching.has_prefiller(constraints, build)):
            return "no_prefiller"
        # Not every connector refuses the KV of another build.
        if connector.decoder_can_prefill and self.matching.is_odd_one_out(constraints, build):
            return "unreadable_kv"
        if (
            is_blind
            and connector.decoder_can_prefill
            and kv_flow.other_prompt(decoder.endpoint, clock.now())
        ):
            return "other_prompt"
        if self.overtaking.had_better_skip_prefillers(assignment) and self.may_prefill_locally:
            return "priority"
        if request.has_streamed or not (self.placer.may_skip_prefillers and kv_flow.has_worked):
            return ""
        # A decoder that is due a new salt has nothing cached, and this call finds that out.
        if self.salts.of(decoder.endpoint, connector, now := clock.now()).is_stand_in:
            return ""
        return assignment.placement.why_prefill_locally(decoder, constraints, now)

    async def _is_unsalted(self, request: RequestContext, decoder: Endpoint) -> bool:
        """Say whether KV that the decoder read too late would stay within reach of all requests."""
        can_read_late = self.handoff.connector.can_read_expired_kv
        if not (can_read_late and request.family.probes.may_lack_salt(request.route)):
            return False
        return not await self.abilities.keeps_salt(decoder, request.route)

    def _hides_prompt_length(self, request: RequestContext, has_token_ids: bool) -> bool:
        """Say whether the client would have output before we could see that the prompts differ."""
        connector = self.handoff.connector
        if has_token_ids or request.route.opens_with_usage or connector.has_store:
            return False
        return request.is_streamed

    def _is_usable(self, kv: PrefilledKv, build: Build) -> bool:
        """KV from an earlier attempt is reused only if it is fresh, and this rank can read it."""
        is_readable = any(are_alike(one, build) for one in kv.prefiller.endpoint.builds)
        if kv.connector.binds_decode_rank or not is_readable:
            return False
        now = clock.now()
        if not (is_fresh := now < kv.lease.last_offer(now)):
            self.handoff.leases.note_too_late(kv.lease)
        return is_fresh
