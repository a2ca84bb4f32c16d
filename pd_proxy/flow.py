"""The way of one request through the front door: to which engines, and in how many pieces."""

import functools
import random

import msgspec

from pd_proxy.catalog import Catalog
from pd_proxy.cluster import Cluster
from pd_proxy.conditional.prompt import Prompt
from pd_proxy.conditional.rule import LocalPrefillRule
from pd_proxy.connectors.base import HandOff
from pd_proxy.hand_off.orders import Orders
from pd_proxy.hand_off.trip import Deadlines, Trip
from pd_proxy.request.legs import wants_prompt_logprobs, without_steering
from pd_proxy.request.sequences import Sequences, split
from pd_proxy.splitting import SplitRequest
from proxy_core.api import TOKENIZER_PATHS
from proxy_core.body import NULL
from proxy_core.errors import ProxyError
from proxy_core.exchange import Exchange, new_id
from proxy_core.members.engine import Member, NodeRank
from proxy_core.relay import http
from proxy_core.relay.events import Ending
from proxy_core.relay.http import Reply
from proxy_core.relay.sink import StreamSink
from proxy_core.upstream import Upstream

_NO_MODEL = (NULL, msgspec.Raw(b'""'))


class FrontDoor:
    def __init__(
        self,
        cluster: Cluster,
        catalog: Catalog,
        orders: Orders,
        rule: LocalPrefillRule | None,
        upstream: Upstream,
        deadlines: Deadlines,
    ) -> None:
        # Requests that were sent straight to a decoder, by cause.
        self.bypasses = dict.fromkeys(
            ("several_sequences", "prompt_logprobs", "short_prompt", "backlog"), 0
        )
        self._cluster = cluster
        self._catalog = catalog
        self._orders = orders
        self._connector = orders.connector
        self._rule = rule
        self._upstream = upstream
        self._deadlines = deadlines

    async def __call__(self, exchange: Exchange, sink: StreamSink) -> Reply | Ending:
        # The id joins a request's KV to its decode, so a client must never get to choose it.
        exchange.id = new_id()
        exchange.body = without_steering(exchange.body)
        model = await self._settle_model(exchange)
        if exchange.path in TOKENIZER_PATHS:
            return await self._tokenize(exchange, model)
        sequences = Sequences.of(exchange.path, exchange.body)
        if sequences.is_one or self._connector.decoder_can_prefill:
            return await self._generate(model, sequences, exchange, sink)
        generate_one = functools.partial(self._generate, model, Sequences())
        parts, slots = split(exchange.body, sequences), self._orders.prefillers.slots(model)
        return await SplitRequest(exchange, sink, generate_one).run(parts, slots)

    async def _settle_model(self, exchange: Exchange) -> str:
        cluster = self._cluster
        if reason := cluster.why_not_serving():
            raise ProxyError(503, reason)
        if model := exchange.body.model:
            await self._catalog.require(model, cluster.prefillers, cluster.decoders)
        elif exchange.body.raw("model") in _NO_MODEL and (model := self._catalog.default_model()):
            exchange.body = exchange.body.changed({"model": model})
        return model

    async def _tokenize(self, exchange: Exchange, model: str) -> Reply:
        # It is no prefill, so it neither waits for a prefiller's turn nor uses it up.
        engine = random.choice(self._cluster.prefillers.serving(model)).engine
        async with self._upstream.leg(engine, exchange, exchange.body.whole(), []) as leg:
            leg.set_deadline(self._deadlines.prefill, "did not reply")
            return await leg.reply()

    async def _generate(
        self, model: str, sequences: Sequences, exchange: Exchange, sink: StreamSink
    ) -> Reply | Ending:
        decoders = self._cluster.decoders
        if not (candidates := decoders.serving(model)):
            raise ProxyError(503, decoders.why_empty(model))
        # The decoder comes first: once KV has been computed, it is on a lease.
        with decoders.reserve(candidates) as reservation:
            decoder = reservation.member
            hand_off = HandOff(exchange.id.decode(), decoder, self._pick_rank(decoder))
            trip = Trip(
                exchange,
                sink,
                model,
                sequences.prompts,
                hand_off,
                self._steering(hand_off),
                self._upstream,
                self._deadlines,
            )
            if cause := self._why_bypass(trip, sequences):
                self.bypasses[cause] += 1
                return await self._orders.decode(trip, None)
            return await self._orders.run(trip)

    def _pick_rank(self, decoder: Member) -> NodeRank | None:
        """A DP proxy picks its own rank, unless we have to know which it will be."""
        ranks = decoder.engine.node_ranks
        if ranks and (self._connector.binds_decode_rank or self._rule):
            return ranks[decoder.requests % len(ranks)]
        return None

    def _steering(self, hand_off: HandOff) -> http.Headers:
        if not (rank := hand_off.decode_rank):
            return http.dp_rank_header(hand_off.decoder.dp_rank)
        if self._connector.binds_decode_rank:
            return [(http.REQUIRE_RANK, rank.name.encode()), (http.NO_IDLE, b"1")]
        return [(http.PREFER_RANK, rank.name.encode())]

    def _why_bypass(self, trip: Trip, sequences: Sequences) -> str:
        # One set of KV parameters would be used for every sequence, and answer the wrong prompt.
        shareable = self._connector.finds_kv_by_content and not sequences.tangled_by
        if not sequences.is_one and not shareable:
            return "several_sequences"
        if self._connector.decoder_can_prefill and wants_prompt_logprobs(trip.exchange.body):
            return "prompt_logprobs"
        if not self._rule:
            return ""
        path, estimate = trip.exchange.path, None
        if prompt := Prompt.of(path, trip.exchange.body):
            estimate = self._rule.estimate(prompt, (path, trip.model), trip.hand_off)
            trip.on_decoding = estimate.note_decoding
            trip.on_prompt_tokens = estimate.note_prompt_tokens
        return self._rule.cause(estimate, trip.model)
