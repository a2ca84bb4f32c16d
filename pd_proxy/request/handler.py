"""The way of one request through the front door: to which engines, and in how many pieces."""

import dataclasses
import functools
import math
import random

import msgspec

from pd_proxy.connectors.base import HandOff
from pd_proxy.discovery.catalog import Catalog
from pd_proxy.failure import Failure, attributed_to
from pd_proxy.request.attempt import Means, Trip
from pd_proxy.request.checks import check_for_decoder
from pd_proxy.request.generation import Journey
from pd_proxy.request.handoff import Orders
from pd_proxy.request.legs import has_builtin_tools, wants_prompt_logprobs, without_steering
from pd_proxy.request.retries import Retrying
from pd_proxy.request.sequences import Sequences, split
from pd_proxy.request.splitting import SplitRequest
from pd_proxy.resume.allow_list import is_resumable
from pd_proxy.resume.client_stream import ClientStream
from pd_proxy.retry_policy import Attempts
from pd_proxy.scheduling.local_prefill import LocalPrefillRule
from pd_proxy.scheduling.queue import Need, Queue
from proxy_core.api import TOKENIZER_PATHS
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.pool import Reservation
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange, new_id
from proxy_core.http import messages as http
from proxy_core.http.body import NULL
from proxy_core.http.events import Ending
from proxy_core.http.messages import Reply
from proxy_core.relay.sink import StreamSink
from proxy_core.scheduling.policy import Demand
from proxy_core.scheduling.token_rates import TokenRates

_NO_MODEL = (NULL, msgspec.Raw(b'""'))
_BYPASS_CAUSES = (
    "several_sequences",
    "prompt_logprobs",
    "builtin_tools",
    "short_prompt",
    "backlog",
)


class FrontDoor:
    def __init__(
        self,
        catalog: Catalog,
        decoders: Queue,
        orders: Orders,
        rule: LocalPrefillRule | None,
        retrying: Retrying,
        means: Means,
    ) -> None:
        # Requests that were sent straight to a decoder, by cause.
        self.bypasses = dict.fromkeys(_BYPASS_CAUSES, 0)
        self._catalog = catalog
        self._decoders = decoders
        self._orders = orders
        self._connector = orders.connector
        self._rule = rule
        self._retrying = retrying
        self._means = means
        self._rates = TokenRates()

    async def __call__(self, exchange: Exchange, sink: StreamSink) -> Reply | Ending:
        # The id joins a request's KV to its decode, so a client must never get to choose it.
        if not exchange.has_own_id:
            exchange.id = new_id()
        exchange.body = without_steering(exchange.body)
        model = await self._settle_model(exchange)
        if exchange.path in TOKENIZER_PATHS:
            journey = self._journey(model, Sequences(), exchange, sink)
            return await self._retrying.run(journey, self._tokenize)
        check_for_decoder(exchange.path, exchange.body, lambda: self._catalog.max_model_len(model))
        sequences = Sequences.of(exchange.path, exchange.body)
        if sequences.is_one or self._connector.decoder_can_prefill:
            return await self._generate(model, sequences, exchange, sink)
        generate_one = functools.partial(self._generate, model, Sequences())
        slots = min(queue.slots(model) for queue in (self._orders.prefillers, self._decoders))
        parts = split(exchange.body, sequences)
        return await SplitRequest(exchange, sink, generate_one).run(parts, slots)

    async def _settle_model(self, exchange: Exchange) -> str:
        model = exchange.body.model
        await self._catalog.require(model)
        if exchange.body.raw("model") in _NO_MODEL and (model := self._catalog.default_model()):
            exchange.body = exchange.body.changed({"model": model})
        return model

    async def _tokenize(self, journey: Journey) -> Reply:
        # It is no prefill, so it neither waits for a prefiller's turn nor uses it up.
        prefillers, exchange, need = self._orders.prefillers, journey.exchange, journey.need
        await prefillers.ride_out_outage(need)
        member = random.choice(prefillers.pool.serving(need.model, need.avoid))
        with (
            attributed_to(member),
            await self._means.upstream.open(member, exchange, exchange.body.whole(), []) as leg,
        ):
            leg.set_deadline(self._means.deadlines.prefill, "did not reply")
            if (reply := await leg.reply()).head.status != 200:
                raise Failure.of_reply(member, reply)
        return reply

    async def _generate(
        self, model: str, sequences: Sequences, exchange: Exchange, sink: StreamSink
    ) -> Reply | Ending:
        journey = self._journey(model, sequences, exchange, sink)
        return await self._retrying.run(journey, self._try)

    def _journey(
        self, model: str, sequences: Sequences, exchange: Exchange, sink: StreamSink
    ) -> Journey:
        limits, is_one = self._retrying.limits, sequences.is_one
        resumable = limits.resumes > 0 and is_one and is_resumable(exchange.path, exchange.body)
        client = ClientStream(exchange, sink, resumable, is_one)
        return Journey(exchange, sequences, client, Need(model), Attempts(limits))

    async def _try(self, journey: Journey) -> Reply | Ending:
        prompt = Prompt(journey.exchange.path, journey.exchange.body)
        tokens = self._rates.tokens(prompt)
        # The decoder comes first: once KV has been computed, it is on a lease.
        with await journey.wait_in(self._decoders, Demand(tokens)) as reservation:
            hand_off = self._begin_hand_off(journey, reservation)
            exchange = dataclasses.replace(journey.exchange)
            trip = Trip(journey, exchange, hand_off, self._means, reservation, tokens)
            # A resumed chat is longer than its messages say.
            if not journey.client.streams_relayed:
                trip.on_prompt_tokens = functools.partial(self._rates.learn, prompt)
            if held := journey.held:
                trip.prefill_usage = held.usage
                return await trip.decode(held)
            if cause := self._why_bypass(trip, prompt):
                self.bypasses[cause] += 1
                return await trip.decode(None)
            return await self._orders.run(trip)

    def _begin_hand_off(self, journey: Journey, reservation: Reservation) -> HandOff:
        exchange, held, binds = journey.exchange, journey.held, self._connector.binds_decode_rank
        if held and (binds or not held.is_fresh):
            if not binds:
                self._means.leases.note_too_late(held.lease)
            self._means.releaser.release(held)
            journey.held = None
        if journey.need.is_retry and not journey.held:
            exchange.id = new_id()
        decoder, rank = reservation.member, None
        steering = http.dp_rank_header(decoder.dp_rank)
        if reservation.node_rank and not decoder.endpoint.picks_own_ranks:
            rank = reservation.node_rank
            steering = [(http.REQUIRE_RANK if binds else http.PREFER_RANK, rank.name.encode())]
            steering += [(http.NO_IDLE, b"1")] if binds else []
        return HandOff(exchange.id.decode(), decoder, rank, steering)

    def _why_bypass(self, trip: Trip, prompt: Prompt) -> str:
        journey, connector = trip.journey, self._connector
        sequences, exchange, model = journey.sequences, journey.exchange, journey.need.model
        # One set of KV parameters would be used for every sequence, and answer the wrong prompt.
        shareable = connector.finds_kv_by_content and not sequences.tangled_by
        if not sequences.is_one and not shareable:
            return "several_sequences"
        if connector.decoder_can_prefill and wants_prompt_logprobs(exchange.body):
            return "prompt_logprobs"
        if has_builtin_tools(exchange.path, exchange.body):
            if connector.decoder_can_prefill:
                return "builtin_tools"
            why = "this cluster's KV connector cannot serve a tool that the engine runs itself"
            raise ProxyError(400, why, "tools")
        if not self._rule or journey.client.streams_relayed:
            return ""
        if prompt.has_media:
            return self._rule.cause(math.inf, model)
        cache, hashes = trip.reservation.charge.rank.cache, prompt.hashes()
        trip.on_decoding = functools.partial(cache.add, hashes)
        return self._rule.cause(self._rates.tokens(prompt, cache.shared_bytes(hashes)), model)
