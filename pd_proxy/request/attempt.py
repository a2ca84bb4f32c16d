"""One try at a request, from top to bottom: reserve, prefill, decode, relay."""

import math

from pd_proxy.connectors.base import HandoffFacts, HandoffMode
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.kv.release import SpareKv
from pd_proxy.legs.failure import Failure, attributed_to
from pd_proxy.request import local_prefill
from pd_proxy.request.client_stream import ClientStream
from pd_proxy.request.decode import Decode
from pd_proxy.request.handoff import Handoff, LocalPrefill, SequentialHandoff
from pd_proxy.request.overlap import ConcurrentHandoff, DecodeFirstHandoff
from pd_proxy.request.placement import Placement
from pd_proxy.request.prefill import Prefill
from pd_proxy.request.retries import Retries
from pd_proxy.request.suspension import Suspension
from pd_proxy.request.usage import PromptUsage
from pd_proxy.scheduling.matching import Constraints
from pd_proxy.tenancy.tally import Counts
from proxy_core.api.events import Ending
from proxy_core.api.prompt import Prompt
from proxy_core.api.route import Sequences
from proxy_core.endpoints.builds import are_alike, context_needed
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import StartOver
from proxy_core.exchange.exchange import Exchange, new_id
from proxy_core.http.events import payloads
from proxy_core.http.messages import Reply
from proxy_core.relay.stream import Stream


class Attempt:
    """One try at a request. However `run` ends, it has let go of its ranks and its legs."""

    def __init__(
        self,
        deployment: Deployment,
        exchange: Exchange,
        sequences: Sequences,
        client: ClientStream,
        retries: Retries,
        spare: SpareKv,
        suspension: Suspension | None = None,
    ) -> None:
        self._deployment = deployment
        self._exchange = exchange
        self._sequences = sequences
        self._client = client
        self._retries = retries
        self._spare = spare
        self._suspension = suspension
        self._decode: Decode | None = None
        self._prefill: Prefill | None = None
        self._prompt = Prompt(exchange.route, exchange.body)

    async def run(self) -> Reply | Ending:
        """Raises Failure if a rank is to blame, and ProxyError for any other error."""
        deployment, client, retries = self._deployment, self._client, self._retries
        # A resumed prompt includes earlier output, so it must not update the tokens per byte.
        rates = None if client.legs_relayed else deployment.state.token_rates
        tokens = deployment.state.token_rates.tokens(self._prompt)
        need = self._need(tokens)
        placement = Placement(deployment, self._prompt, tokens, need, client.legs_relayed > 0)
        pauses = deployment.state.gate.closings

        # 1. Reserve a decode rank. It comes first, because KV is on a lease once it is computed.
        with (
            deployment.state.gate.let_through(is_resume=client.legs_relayed > 0) as passage,
            await retries.reserve(deployment.decoders, need, placement.demand) as reservation,
        ):
            build = deployment.state.matching.build_for(retries.need, reservation.rank)
            self._exchange = await retries.requirements.kept_to_weights(
                self._exchange, reservation.rank, build, pauses
            )
            usage = PromptUsage(self._prompt, tokens, reservation, rates)
            parts = usage, placement, client, retries, build
            decode = self._decode = Decode(deployment, self._exchange, reservation, *parts)
            with await self._choose_handoff(decode, usage, placement) as handoff:
                # 2. Prefill. Some connectors only prepare it here, and run it beside the decode.
                patch = await handoff.prefill()
                self._check_room(decode.rank.endpoint, usage)

                # 3. Decode, and check that the first output is a real answer from the right KV.
                try:
                    with attributed_to(reservation.rank), await decode.open(patch, handoff.lease):
                        del patch  # it may hold the prompt's token ids
                        passage.end()
                        output = await handoff.first_output()
                        await decode.accept(output, handoff.lease)
                        await handoff.settle()
                        if handoff.lease:
                            await self._check_source(decode, usage, output)

                        # 4. Relay the reply to the client.
                        if not self._suspension:
                            return await decode.relay(output)
                        with self._suspension.running_on(reservation):
                            return await decode.relay(output)
                except Failure as failure:
                    decode.note_failure(failure, handoff.lease)
                    raise

    def counts(self) -> Counts | None:
        """Return its tokens as far as we have seen them, or None if no engine has done any work."""
        return self._decode.counts() if self._decode else None

    def _need(self, tokens: int) -> Constraints:
        # A suspended stream has said exactly how much room it needs.
        if not (self._deployment.state.matching.is_uniform or self._retries.need.is_suspended):
            limit = self._exchange.route.token_limit(self._exchange.body)
            self._retries.require_room(context_needed(tokens, 1), context_needed(tokens, limit))
        return self._retries.need

    async def _check_source(
        self, decode: Decode, usage: PromptUsage, output: Reply | Stream
    ) -> None:
        """Raise unless the decoder's KV came from our prefill, and is that of its own prompt."""
        connector, prefill = self._deployment.connector, self._prefill
        if not connector.has_store:
            usage.expect_same_prompt(output)
        if not (connector.has_fixed_peers and prefill and (prefiller := prefill.prefiller)):
            return
        said = [output.body] if isinstance(output, Reply) else payloads(output.gist)
        peers = self._deployment.state.fixed_peers
        if not await peers.has_pulled(
            prefiller, decode.rank, self._exchange.body, prefill.reply, said
        ):
            self._deployment.leases.note_stranded("its decoder did not pull it")
            raise StartOver

    def _check_room(self, decoder: Endpoint, usage: PromptUsage) -> None:
        """Take the KV to a longer decoder if the prefiller's count shows that this one is short."""
        if self._deployment.state.matching.is_uniform or not self._spare.held:
            return
        limit = self._exchange.route.token_limit(self._exchange.body)
        length = usage.tokens + (limit if limit < math.inf else 1)
        if length > decoder.max_model_len and self._retries.is_outgrown(decoder):
            before = self._retries.need.lengths
            self._retries.require_room(0, length)
            if self._retries.need.lengths != before:
                raise StartOver

    async def _choose_handoff(
        self, decode: Decode, usage: PromptUsage, placement: Placement
    ) -> Handoff:
        deployment, exchange, spare = self._deployment, self._exchange, self._spare
        client, retries, prompt = self._client, self._retries, self._prompt
        if deployment.settings.preempt and self._suspension and exchange.route.has_parsers:
            # By the time that a chat has to give way, its engine has no room for the question.
            await deployment.state.abilities.takes_chat_ids(decode.rank.endpoint)
        is_unsalted = await local_prefill.is_unsalted(deployment, prompt, decode.rank.endpoint)
        self._release_unusable_kv(decode, is_unsalted)
        # Engines may still hold something under the id of an attempt that failed.
        request_id = new_id() if retries.need.is_retry else exchange.request_id
        facts = HandoffFacts(request_id.decode(), exchange, decode.rank)
        if not deployment.connector.has_prefill_stage:
            return LocalPrefill(facts, decode)
        is_blind = local_prefill.hides_prompt_length(deployment, prompt, client.wants_token_ids)
        if not spare.held and (
            cause := local_prefill.why_the_request_needs_it(deployment, prompt, self._sequences)
            or ("unsalted" if is_unsalted else "")
            or local_prefill.why_the_engines_need_it(
                deployment, decode, retries, placement, is_blind
            )
        ):
            deployment.state.count_local_prefill(cause)
            return LocalPrefill(facts, decode)
        prefill = self._prefill = Prefill(
            deployment, facts, usage, placement, client.validator, retries, decode.build, is_blind
        )
        match deployment.mode:
            case HandoffMode.PREFILL_FIRST | HandoffMode.GATED:
                prompts = self._sequences.prompts
                return SequentialHandoff(deployment, facts, prefill, decode, spare, prompts)
            case HandoffMode.TOGETHER:
                return ConcurrentHandoff(deployment, facts, prefill, decode)
            case HandoffMode.DECODE_FIRST:
                return DecodeFirstHandoff(deployment, facts, prefill, decode)

    def _release_unusable_kv(self, decode: Decode, is_unsalted: bool) -> None:
        """KV from an earlier attempt is reused only if it is fresh, and this rank can read it."""
        if not (held := self._spare.held):
            return
        is_readable = any(are_alike(one, decode.build) for one in held.prefiller.endpoint.builds)
        if held.connector.binds_decode_rank or is_unsalted or not is_readable:
            self._spare.release()
        elif not held.is_fresh:
            self._deployment.leases.note_too_late(held.lease)
            self._spare.release()
