"""An attempt's prefill leg."""

import asyncio
from collections.abc import Callable

import msgspec

from pd_proxy.connectors.base import HandoffFacts, HandoffMode
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.kv.lease import KvLease
from pd_proxy.legs.failure import Failure, attributed_to
from pd_proxy.request import prompt_ids
from pd_proxy.request.placement import Placement
from pd_proxy.request.retries import Retries
from pd_proxy.request.usage import PromptUsage, usage_of_reply
from pd_proxy.request.validation import ReplyValidator
from pd_proxy.scheduling.matching import has_weights
from proxy_core.api.prompt import Prompt
from proxy_core.api.route import Usage
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.errors import StartOver
from proxy_core.http.patch import Patch
from proxy_core.observe.timeline import PREFILL
from proxy_core.relay.leg import Leg
from proxy_core.scheduling.load import Reservation
from proxy_core.vllm.token_ids import split_prompt_ids
from registry import clock
from registry.messages import Build


class Prefill:
    """The steps of a prefill: reserve, introduce, run. A `Handoff` decides when each is taken."""

    def __init__(
        self,
        deployment: Deployment,
        facts: HandoffFacts,
        usage: PromptUsage,
        placement: Placement,
        validator: ReplyValidator,
        retries: Retries,
        build: Build,
        compares_templates: bool,
    ) -> None:
        """`build` is the decoder's."""
        self.prefiller: Rank | None = None  # once its work is done
        self.reply = b""  # kept only if the decoder's first token is to be compared with it
        self._build, self._compares_templates = build, compares_templates
        self.model = retries.need.model
        self.reported_usage: Usage = {}
        self.has_begun = False
        self._usage = usage
        self._placement = placement
        self._retries = retries
        self._deployment = deployment
        self._exchange, self._decoder = facts.exchange, facts.decoder
        self._validator = validator
        self._prompt = Prompt(facts.exchange.route, facts.exchange.body)
        self._ids: bytes | None = None  # the prompt's, if we have asked for them

    async def reserve(self) -> Reservation[Rank]:
        """Raises StartOver if the request is better off with another decoder, or no prefiller."""
        deployment, need = self._deployment, self._retries.need
        can_start_over = deployment.mode is not HandoffMode.DECODE_FIRST
        if not (can_start_over and need.needs_prefiller and deployment.state.matching.is_uniform):
            need = need._replace(
                decoder=(self._decoder.endpoint, self._build), can_start_over=can_start_over
            )
        if can_start_over and not deployment.state.gate.lets_through(is_resume=bool(need.began_on)):
            raise StartOver
        demand = self._placement.demand._replace(tokens=self._usage.tokens)
        queue = deployment.prefillers
        reservation = await self._retries.reserve(queue, need, demand, holds=self._decoder)
        if need.decoder or has_weights(reservation.rank.endpoint, self._build):
            return reservation
        # A prefiller with other weights has come while the request waited.
        reservation.release()
        raise StartOver

    async def introduce(self, reservation: Reservation[Rank], facts: HandoffFacts) -> HandoffFacts:
        """Return the facts, with all that depends on which prefiller it is."""
        connector, prefiller, bootstrap = self._deployment.connector, reservation.rank, b""
        if connector.needs_bootstrap:
            [address] = connector.side_channels(prefiller.endpoint)
            with attributed_to(prefiller):
                bootstraps = self._deployment.state.bootstraps
                bootstrap = await bootstraps.query(prefiller.endpoint, address)
        facts = msgspec.structs.replace(
            facts,
            chosen_prefiller=prefiller,
            prefill_number=reservation.number,
            bootstrap=bootstrap,
        )
        may_miss_rank = prefiller.endpoint.ignores_rank_on(self._exchange.route)
        if may_miss_rank and connector.needs_rank_header(facts):
            self._retries.do_without_prefiller("rank_header")
            raise StartOver
        if self._compares_templates and self._deployment.mode is not HandoffMode.DECODE_FIRST:
            await self._compare_templates(prefiller.endpoint, self._decoder.endpoint)
        return facts

    async def _compare_templates(self, prefiller: Endpoint, decoder: Endpoint) -> None:
        state = self._deployment.state
        if await state.abilities.render_differently(prefiller, decoder):
            message = f"it renders a chat differently from {prefiller.address}"
            state.kv_flow.note_other_prompt(decoder, message, clock.now())
            self._retries.do_without_prefiller("other_prompt")
            raise StartOver

    def asking_for_ids(self, patch: Patch, prefiller: Rank) -> Patch:
        """Have the reply bring the prompt's token ids, if they would spare the decoder work."""
        facts = self._prompt, self._usage.tokens, prefiller.endpoint, self._decoder.endpoint
        may_ask = self._retries.may_send_ids and self._validator.has_one_choice
        if self._exchange.route.has_parsers:
            may_ask &= self._deployment.state.abilities.may_take_chat_ids(self._decoder.endpoint)
        if not (may_ask and prompt_ids.is_worth_asking(self._deployment.settings, *facts)):
            return patch
        self._ids = b""
        return patch | prompt_ids.ASK_FOR_IDS

    def with_ids(self, patch: Patch) -> Patch:
        """Put those ids in the decode leg's patch."""
        if not (ids := self._ids):
            return patch
        self._ids, facts = None, (self._prompt, self._usage.tokens, self._decoder.endpoint)
        if richer := prompt_ids.with_ids(patch, ids, self._deployment.settings, *facts):
            self._retries.note_ids_sent()
        return richer or patch

    async def run(
        self,
        reservation: Reservation[Rank],
        patch: Patch,
        lease: KvLease,
        on_client_left: Callable[[Leg], None] | None = None,
    ) -> bytes:
        """Run the leg, free the prefiller for its next prompt, and return its reply."""
        deployment, prefiller, started = self._deployment, reservation.rank, clock.now()
        ahead = prefiller.tokens - reservation.tokens
        self._usage.note_prefill({})
        self.has_begun = True
        self._exchange.timeline.enter(PREFILL)
        with reservation, attributed_to(prefiller):
            deployment.leases.begin_prefill(lease, prefiller)
            with await deployment.upstream.open(prefiller, self._exchange, patch) as leg:
                leg.set_deadline(deployment.deadlines.prefill, "did not finish the prefill")
                try:
                    reply = await leg.reply()
                except asyncio.CancelledError:
                    if on_client_left:
                        on_client_left(leg)
                    raise
                finally:
                    self._exchange.timeline.add(PREFILL, started, prefiller.stats.name)
                if reply.head.status != 200:
                    raise Failure.of_reply(prefiller, reply)
                body = reply.body
                if self._ids is not None:
                    body, self._ids = split_prompt_ids(body)
                self._validator.check_prefill(body, leg.peer)
                leg.note_events(1)
            prefiller.stats.timing.add(seconds := clock.now() - started, 1)
            self._placement.note_prefill(seconds, ahead, reservation.tokens)
            deployment.leases.end_prefill(lease)
        self.adopt(
            prefiller, usage_of_reply(body), body if deployment.connector.has_fixed_peers else b""
        )
        return body

    def adopt(self, prefiller: Rank, usage: Usage, reply: bytes) -> None:
        """Take this prefiller's work as the attempt's own. It may be from an earlier attempt."""
        self._retries.note_prefilled(prefiller)
        self._usage.note_prefill(usage)
        self.prefiller, self.reported_usage, self.reply = prefiller, usage, reply

    def disown(self) -> None:
        """The decoder gets no KV from this prefill, so its own figures are the true ones."""
        self._usage.note_prefill(None)

    async def may_retry(self, failure: Failure) -> bool:
        return await self._retries.may_retry(failure)
