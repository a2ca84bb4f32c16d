"""One try at a request, from top to bottom: reserve, prefill, decode, relay."""

import math
import time

from pd_proxy.connectors.base import HandoffFacts, HandoffMode
from pd_proxy.deployment import Deployment
from pd_proxy.failure import Failure, attributed_to
from pd_proxy.kv.release import SpareKv
from pd_proxy.request.client_stream import ClientStream
from pd_proxy.request.decode import Decode
from pd_proxy.request.handoff import Handoff, LocalPrefill, SequentialHandoff
from pd_proxy.request.overlap import ConcurrentHandoff, DecodeFirstHandoff
from pd_proxy.request.placement import Placement
from pd_proxy.request.prefill import Prefill
from pd_proxy.request.retries import Retries
from pd_proxy.request.suspension import Suspension
from pd_proxy.request.usage import PromptUsage
from pd_proxy.scheduling.matching import Need
from pd_proxy.tenancy.tally import Counts
from proxy_core.api.events import Ending
from proxy_core.api.prompt import Prompt
from proxy_core.api.route import Sequences
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import ProxyError, StartOver
from proxy_core.exchange.exchange import Exchange, new_id
from proxy_core.http.events import payloads
from proxy_core.http.field_values import is_true
from proxy_core.http.messages import Reply
from proxy_core.relay.stream import Stream
from proxy_core.vllm.builds import are_alike, context_needed
from proxy_core.vllm.requests import wants_prompt_logprobs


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

    def _need(self, tokens: int) -> Need:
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
        if deployment.settings.preempt and self._suspension and exchange.route.has_parsers:
            # By the time that a chat has to give way, its engine has no room for the question.
            await deployment.state.abilities.takes_chat_ids(decode.rank.endpoint)
        is_unsalted = await self._is_unsalted(decode.rank.endpoint)
        self._release_unusable_kv(decode, is_unsalted)
        # Engines may still hold something under the id of an attempt that failed.
        request_id = new_id() if self._retries.need.is_retry else exchange.request_id
        facts = HandoffFacts(request_id.decode(), exchange, decode.rank)
        if not deployment.connector.has_prefill_stage:
            return LocalPrefill(facts, decode)
        if not spare.held and (
            cause := "unsalted" if is_unsalted else self._why_prefill_locally(decode, placement)
        ):
            deployment.state.count_local_prefill(cause)
            return LocalPrefill(facts, decode)
        prefill = self._prefill = Prefill(
            deployment,
            facts,
            usage,
            placement,
            self._client.validator,
            self._retries,
            decode.build,
            compares_templates=self._hides_prompt_length(),
        )
        match deployment.mode:
            case HandoffMode.PREFILL_FIRST | HandoffMode.GATED:
                prompts = self._sequences.prompts
                return SequentialHandoff(deployment, facts, prefill, decode, spare, prompts)
            case HandoffMode.TOGETHER:
                return ConcurrentHandoff(deployment, facts, prefill, decode)
            case HandoffMode.DECODE_FIRST:
                return DecodeFirstHandoff(deployment, facts, prefill, decode)

    def _hides_prompt_length(self) -> bool:
        """Say whether the client would have output before we could see that the prompts differ."""
        exchange, connector = self._exchange, self._deployment.connector
        if self._client.wants_token_ids or exchange.route.opens_with_usage or connector.has_store:
            return False
        return connector.decoder_can_prefill and is_true(exchange.body, "stream")

    async def _is_unsalted(self, decoder: Endpoint) -> bool:
        """Say whether KV that the decoder read too late would stay within reach of all requests."""
        deployment, route = self._deployment, self._exchange.route
        if not (deployment.connector.can_read_expired_kv and route.may_lack_salt):
            return False
        return not await deployment.state.abilities.keeps_salt(decoder, route)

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

    def _why_prefill_locally(self, decode: Decode, placement: Placement) -> str:
        """Return why the decoder is to compute the prompt itself, or "" if a prefiller is."""
        connector, sequences, body = (
            self._deployment.connector,
            self._sequences,
            self._exchange.body,
        )
        # One set of KV parameters would be used for every sequence, and answer the wrong prompt.
        is_shareable = connector.finds_kv_by_content and not sequences.unsplittable_field
        if not sequences.is_one and not is_shareable:
            return "several_sequences"
        # Engines whose prefillers hand nothing over may have a connector that cannot prefill.
        is_doubted = self._deployment.state.kv_flow.doubts_connector
        can_prefill = connector.decoder_can_prefill and not is_doubted
        if can_prefill and wants_prompt_logprobs(body):
            return "prompt_logprobs"
        # An engine that runs a tool itself reuses the request's KV parameters for every turn.
        if self._exchange.route.has_builtin_tools(body):
            if can_prefill:
                return "builtin_tools"
            why = "this cluster's KV connector cannot serve a tool that the engine runs itself"
            raise ProxyError(400, why, "tools")
        # The prefill's one token would leave room for more of the prompt than the decode does.
        if self._prompt.is_cut_to_fit and not is_doubted:
            if connector.decoder_can_prefill:
                return "truncation"
            why = "this cluster's KV connector cannot cut a prompt to fit"
            raise ProxyError(400, f"{why}; give `truncate_prompt_tokens` as a number of tokens")
        deployment, retries = self._deployment, self._retries
        if retries.local_prefill_cause or retries.pinned:
            return retries.local_prefill_cause
        matching, build = deployment.state.matching, decode.build
        if not (deployment.needs_prefillers or matching.has_prefiller(retries.need, build)):
            return "no_prefiller"
        # Not every connector refuses the KV of another build.
        if connector.decoder_can_prefill and matching.is_odd_one_out(retries.need, build):
            return "unreadable_kv"
        has_differed = deployment.state.kv_flow.other_prompt(decode.rank.endpoint, time.monotonic())
        if has_differed and self._hides_prompt_length():
            return "other_prompt"
        if self._client.legs_relayed:
            return ""
        return placement.why_prefill_locally(decode.rank, retries.need)
