"""An attempt's prefill leg."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from pd_proxy.admission.lower_prompts import LONG_PROMPT
from pd_proxy.connectors.base import Connector, HandoffFacts, HandoffMode
from pd_proxy.discovery.abilities import Abilities
from pd_proxy.kv.flow import KvFlow
from pd_proxy.kv.lease import KvLease
from pd_proxy.kv.lease_watch import LeaseWatch
from pd_proxy.legs.failure import Failure, attributed_to
from pd_proxy.request.assignment import Assignment
from pd_proxy.request.context import Phase
from pd_proxy.request.overtaking import Overtaking
from pd_proxy.request.prompt_ids import PromptIdRules
from pd_proxy.request.reserving import Reserver
from pd_proxy.request.validation import read_prefill
from pd_proxy.resume.spacing import Spacing
from pd_proxy.scheduling.matching import Constraints, has_weights
from pd_proxy.side_channels.bootstrap import Bootstraps
from proxy_core.api.events import Event, Usage
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.errors import Cause, ProxyError, Reason, StartOver
from proxy_core.family.probes import Ability
from proxy_core.family.requests import RETURN_TOKEN_IDS
from proxy_core.http.patch import Patch
from proxy_core.relay.leg import Leg
from proxy_core.scheduling.load import Reservation
from proxy_core.upstream import Upstream
from registry import clock

# Sees a prefiller's reply. If it raises, the prefill has failed.
OnReply = Callable[[Rank, Event], None]


@dataclass(frozen=True, kw_only=True)
class PrefillParts:
    """What a `Prefill` uses of its deployment."""

    connector: Connector
    mode: HandoffMode
    reserver: Reserver
    overtaking: Overtaking
    upstream: Upstream
    leases: LeaseWatch
    kv_flow: KvFlow
    abilities: Abilities
    bootstraps: Bootstraps
    prompt_ids: PromptIdRules
    spacing: Spacing
    timeout: float


class Prefill:
    """The steps of a prefill: reserve, introduce, run. A `Handoff` decides when each is taken."""

    prefiller: Rank | None = None  # once its work is done
    reply = b""  # kept only if the decoder's first token is to be compared with it
    has_begun = False
    _has_asked_for_ids = False

    def __init__(
        self,
        parts: PrefillParts,
        assignment: Assignment,
        compares_templates: bool,
        on_reply: OnReply | None,
    ) -> None:
        self._parts, self._assignment, self._request = parts, assignment, assignment.request
        self._decoder = assignment.reservation.rank
        self._compares_templates, self._on_reply = compares_templates, on_reply

    @property
    def awaits_check(self) -> bool:
        """Whether it has begun, and its KV is good only once `on_reply` has accepted its reply."""
        return self.has_begun and self._on_reply is not None and not self.prefiller

    async def reserve(self) -> Reservation[Rank]:
        """Raises StartOver if the request is better off with another decoder, or no prefiller."""
        request, reserver, build = self._request, self._parts.reserver, self._assignment.build
        constraints, demand = request.constraints, self._assignment.placement.demand
        can_start_over = self._parts.mode is not HandoffMode.DECODE_FIRST
        if can_start_over:
            request.passage.check()
        if not (can_start_over and constraints.needs_prefiller and reserver.matching.is_uniform):
            constraints = constraints._replace(
                decoder=(self._decoder.endpoint, build), can_start_over=can_start_over
            )
        if demand.tokens != (tokens := self._assignment.usage.tokens):
            demand = demand._replace(tokens=tokens)
        if constraints.may_use_drained and request.prefilled_on:
            constraints = self._back_to(request.prefilled_on, constraints, tokens)
        reservation = await reserver.reserve(
            request, reserver.prefillers, constraints, demand, self._decoder
        )
        self._parts.overtaking.note_prefill(request, reservation)
        prefiller = reservation.rank.endpoint
        if constraints.decoder or build in prefiller.builds or has_weights(prefiller, build):
            return reservation
        # A prefiller with other weights has come while the request waited.
        reservation.release()
        raise StartOver(Reason.OTHER_DECODER)

    def _back_to(self, warm: Rank, constraints: Constraints, tokens: int) -> Constraints:
        """Prefer the prefiller that has its prompt cached, unless that is far behind."""
        pool = (reserver := self._parts.reserver).prefillers.pool
        ranks = pool.eligible_ranks(constraints.model, constraints.avoid)
        if pool.policy.reads_prefixes or warm not in ranks or not reserver.matching.is_uniform:
            return constraints
        if warm.tokens > min([rank.tokens for rank in ranks]) + max(tokens, LONG_PROMPT):
            return constraints
        others = {rank.endpoint for rank in ranks} - {warm.endpoint}
        return constraints._replace(avoid=constraints.avoid | others)

    async def introduce(self, reservation: Reservation[Rank], facts: HandoffFacts) -> HandoffFacts:
        """Return the facts, with all that depends on which prefiller it is."""
        parts, prefiller, bootstrap = self._parts, reservation.rank, b""
        if self._request.has_streamed:
            await parts.spacing.before_a_leg()
        if parts.connector.needs_bootstrap:
            [address] = parts.connector.side_channels(prefiller.endpoint)
            with attributed_to(prefiller):
                bootstrap = await parts.bootstraps.query(prefiller.endpoint, address)
        facts = msgspec.structs.replace(
            facts,
            chosen_prefiller=prefiller,
            prefill_number=reservation.number,
            bootstrap=bootstrap,
        )
        may_miss_rank = prefiller.endpoint.ignores_rank_on(self._request.route)
        if may_miss_rank and parts.connector.needs_rank_header(facts):
            self._request.do_without_prefiller("rank_header")
            raise StartOver(Reason.NO_PREFILLER)
        if self._compares_templates and parts.mode is not HandoffMode.DECODE_FIRST:
            await self._compare_templates(prefiller.endpoint, self._decoder.endpoint)
        return facts

    async def _compare_templates(self, prefiller: Endpoint, decoder: Endpoint) -> None:
        if await self._parts.abilities.render_differently(prefiller, decoder):
            message = f"it renders a chat differently from {prefiller.address}"
            self._parts.kv_flow.note_other_prompt(decoder, message, clock.now())
            if not self._parts.connector.decoder_can_prefill:
                error = ProxyError(502, f"{decoder.label}: {message}", cause=Cause.FAILED)
                raise Failure(error, self._decoder)
            self._request.do_without_prefiller("other_prompt")
            raise StartOver(Reason.NO_PREFILLER)

    def asking_for_ids(self, patch: Patch, prefiller: Rank) -> Patch:
        """Have the reply bring the prompt's token ids, if they would spare the decoder work."""
        parts, request = self._parts, self._request
        if not parts.prompt_ids.is_worth_asking(self._assignment, prefiller.endpoint):
            return patch
        takes_ids = parts.abilities.may_have(self._decoder.endpoint, Ability.CHAT_IDS)
        if request.route.has_parsers and not takes_ids:
            return patch
        self._has_asked_for_ids = True
        return patch | Patch({RETURN_TOKEN_IDS: True})

    def with_ids(self, patch: Patch, reply: Event) -> Patch:
        """Put those ids in the decode leg's patch."""
        rules = self._parts.prompt_ids
        if not (self._has_asked_for_ids and (ids := rules.usable_ids(self._assignment, reply))):
            return patch
        request = self._request
        request.history.note_ids_sent()
        return patch | Patch(
            request.family.requests.prompt_as_ids(request.route, ids, patch.fields)
        )

    async def run(
        self,
        reservation: Reservation[Rank],
        patch: Patch,
        lease: KvLease,
        on_client_left: Callable[[Leg], None] | None = None,
    ) -> Event:
        """Run the leg, free the prefiller for its next prompt, and return its reply."""
        parts, request, assignment = self._parts, self._request, self._assignment
        prefiller, started = reservation.rank, clock.now()
        ahead = prefiller.tokens - reservation.tokens
        assignment.usage.note_prefill({})
        self.has_begun = True
        request.enter(Phase.PREFILL)
        with reservation, attributed_to(prefiller):
            parts.leases.begin_prefill(lease, prefiller)
            with await parts.upstream.open(prefiller, assignment.exchange, patch) as leg:
                leg.set_deadline(parts.timeout, "did not finish the prefill")
                try:
                    reply = await leg.reply()
                except asyncio.CancelledError:
                    if on_client_left:
                        on_client_left(leg)
                    raise
                said = read_prefill(request, prefiller, leg, reply)
                if self._on_reply:
                    self._on_reply(prefiller, said)
            now = clock.now()
            prefiller.stats.timing.add(now - started, 1)
            assignment.placement.note_prefill(now - started, ahead, reservation.tokens, now)
            parts.leases.end_prefill(lease)
        request.enter(Phase.HAND_OFF)
        self.adopt(prefiller, said.usage, said.raw if parts.connector.has_fixed_peers else b"")
        return said

    def adopt(self, prefiller: Rank, usage: Usage, reply: bytes) -> None:
        """Take this prefiller's work as the attempt's own. It may be from an earlier attempt."""
        self._request.history.note_prefiller(prefiller)
        self._request.note_prefiller(prefiller)
        self._assignment.usage.note_prefill(usage)
        self.prefiller, self.reply = prefiller, reply
