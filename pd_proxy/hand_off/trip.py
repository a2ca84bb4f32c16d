"""One attempt's way to its engines: a prefill leg, a decode leg, and what each teaches us."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from pd_proxy.connectors.base import HandOff
from pd_proxy.hand_off.journey import Journey
from pd_proxy.recovery.ejection import Ejector
from pd_proxy.recovery.failure import Blaming, Failure
from pd_proxy.recovery.release import Releaser
from pd_proxy.request import legs, usage
from proxy_core.body import TRUE
from proxy_core.errors import Cause, ProxyError
from proxy_core.members.engine import Member
from proxy_core.members.pool import Reservation
from proxy_core.observe.timeline import PREFILL, Streaming
from proxy_core.relay import http
from proxy_core.relay.events import Ending, has_output
from proxy_core.relay.http import Reply
from proxy_core.relay.leg import Leg
from proxy_core.relay.sink import Stream, first_output
from proxy_core.routing.policies.base import Demand
from proxy_core.routing.prompt import Prompt
from proxy_core.token_limit import unseen_tokens
from proxy_core.upstream import Upstream

_NONSENSE = 10**9


@dataclass(frozen=True)
class Deadlines:
    prefill: float
    first_token: float
    stall: float
    reply: float
    signal: float


@dataclass(frozen=True)
class Means:
    upstream: Upstream
    deadlines: Deadlines
    ejector: Ejector
    releaser: Releaser
    our_name: str


@dataclass(slots=True)
class Trip:
    journey: Journey
    hand_off: HandOff
    means: Means
    reservation: Reservation  # of the decode rank
    prompt_tokens: int  # an estimate, until an engine has counted them
    on_prompt_tokens: Callable[[int], None] | None = None
    on_decoding: Callable[[], None] | None = None
    # None while the decoder's own figures are the true ones.
    prefill_usage: usage.Usage | None = None
    _kv_holder: Member | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_hand_off()

    def _begin_hand_off(self, prefiller: Member | None) -> None:
        """Until a decoder has the KV, the prefiller is not empty."""
        if prefiller and not self._kv_holder:
            self._kv_holder = prefiller
            prefiller.hand_offs += 1

    def _end_hand_off(self) -> None:
        if self._kv_holder:
            self._kv_holder.hand_offs -= 1
            self._kv_holder = None

    def demand_on_prefiller(self, with_hashes: bool) -> Demand:
        if not with_hashes:
            return Demand(self.prompt_tokens)
        prompt = Prompt(self.journey.exchange.path, self.journey.exchange.body)
        return Demand(self.prompt_tokens, prompt.hashes(), prompt.size)

    def check_decoder(self) -> None:
        """It may have gone while we waited."""
        decoder = self.hand_off.decoder
        if not decoder.engine.can_serve:
            message = f"{decoder.engine.label} is {decoder.engine.state}: {decoder.engine.reason}"
            raise Failure(ProxyError(503, message, cause=Cause.UNSENT), decoder)

    async def prefill(
        self, reservation: Reservation, params: legs.KvParams, holds_kv: bool
    ) -> None:
        """Run the prefill leg, and free the prefiller for its next prompt."""
        exchange, hand_off, means = self.journey.exchange, self.hand_off, self.means
        body = legs.prefill_body(exchange, params)
        steering = http.dp_rank_header(hand_off.prefill_rank)
        prefiller = reservation.member
        self.prefill_usage, started = {}, time.monotonic()
        with reservation, Blaming(prefiller):
            leg = await means.upstream.open(prefiller.engine, exchange, body, steering)
            with leg:
                leg.set_deadline(means.deadlines.prefill, "did not finish the prefill")
                try:
                    reply = await leg.reply()
                except asyncio.CancelledError:
                    if holds_kv:
                        model = self.journey.need.model
                        means.releaser.see_prefill_through(leg, exchange, model, hand_off)
                    raise
                finally:
                    exchange.timeline.add(PREFILL, started, prefiller.name)
                if reply.head.status != 200:
                    raise Failure.of_reply(prefiller, reply)
                if gave_up := self.journey.client.giving_up.find(reply.body, leg.peer):
                    raise gave_up[1]
                leg.heard = 1
            prefiller.timing.add(time.monotonic() - started, 1)
            self._begin_hand_off(prefiller)
        self.journey.unproven_prefiller = prefiller
        hand_off.prefill_reply = reply.body
        self.prefill_usage = usage.of_reply(reply.body)
        self._learn_from(self.prefill_usage)

    async def decode(self, params: legs.KvParams) -> Reply | Ending:
        """The decode leg alone, with any KV that is held for it."""
        journey, held = self.journey, self.journey.held
        if held:  # it may be from an earlier attempt
            self._begin_hand_off(held.hand_off.prefiller)
            self._learn_from(held.usage or {})
        try:
            with Blaming(self.hand_off.decoder), await self.open_decode(params) as leg:
                journey.held, sent_at = None, time.monotonic()
                self.expect_output(leg)
                try:
                    output = await first_output(leg)
                except asyncio.CancelledError:
                    if held:
                        self.means.releaser.let_decoder_read(leg, sent_at)
                    raise
                return await self.answer(leg, output)
        except Failure as failure:
            # A DP proxy has turned the request away before any rank saw it.
            if failure.cause is Cause.UNSENT:
                journey.held = held
            raise

    async def open_decode(self, params: legs.KvParams) -> Leg:
        self.check_decoder()
        journey, hand_off = self.journey, self.hand_off
        body = legs.decode_body(journey.exchange, params, journey.client.wants_token_ids)
        expires = journey.held.expires if journey.held else math.inf
        exchange = journey.exchange
        engine, steering = hand_off.decoder.engine, hand_off.decode_steering
        if engine.ready_link:
            steering = steering + journey.client.orders
        if engine.node_ranks:
            load = f"{self.means.our_name} {self.prompt_tokens}"
            steering = [*steering, (http.LOAD, load.encode()), (http.PUBLIC_ID, exchange.public_id)]
        leg = await self.means.upstream.open(engine, exchange, body, steering, expires)
        self.reservation.unseen_tokens = unseen_tokens(exchange.path, exchange.body)
        leg.on_tick = self.reservation.note_tick
        return leg

    def expect_output(self, leg: Leg) -> None:
        """From now on the decoder has what it needs."""
        if self.journey.exchange.body.raw("stream") == TRUE:
            leg.set_deadline(self.means.deadlines.first_token, "sent no token")
        else:
            leg.set_deadline(self.means.deadlines.reply, "did not reply")

    async def answer(self, leg: Leg, output: Reply | Stream) -> Reply | Ending:
        timeline = self.journey.exchange.timeline
        self._check(output)
        self._end_hand_off()
        if prefiller := self.journey.unproven_prefiller:
            self.means.ejector.note_success(prefiller)
            self.journey.unproven_prefiller = None
        self.hand_off.prefill_reply = self.hand_off.callback = b""
        if self.on_decoding:
            self.on_decoding()
            self.on_decoding = None
        if isinstance(output, Reply):
            timeline.note_reply(output, self.reservation, leg)
            self.means.ejector.note_success(self.hand_off.decoder)
            return Reply(output.head, usage.edit_reply(output.body, self._correct))
        leg.set_deadline(self.means.deadlines.stall, "sent no further token")
        edit = usage.event_editor(self.journey.exchange.path, self._correct)
        with Streaming(timeline, self.reservation, leg):
            ending = await self.journey.client.relay(leg, output, edit)
        if ending is Ending.DONE:
            self.means.ejector.note_success(self.hand_off.decoder)
        return ending

    def _check(self, output: Reply | Stream) -> None:
        decoder, client = self.hand_off.decoder, self.journey.client
        if isinstance(output, Stream):
            if failure := Failure.of_opening(decoder, output.gist):
                raise failure
            gave_up = client.giving_up.find(output.gist, decoder.engine.label)
            if gave_up and not has_output(output.gist[: gave_up[0]]):
                raise gave_up[1]
        elif output.head.status != 200:
            raise Failure.of_reply(decoder, output)
        elif client.streams_relayed:
            raise ProxyError(502, f"{decoder.engine.label} did not stream", cause=Cause.FAILED)
        elif gave_up := client.giving_up.find(output.body, decoder.engine.label):
            raise gave_up[1]

    def _correct(self, decoders: usage.Usage) -> usage.Usage:
        self._learn_from(decoders)
        if self.prefill_usage is None:
            return decoders
        path = self.journey.exchange.path
        return usage.with_cached_tokens(
            path, decoders, usage.cached_tokens(path, self.prefill_usage)
        )

    def _learn_from(self, counts: usage.Usage) -> None:
        if not 0 < (tokens := usage.prompt_tokens(self.journey.exchange.path, counts)) < _NONSENSE:
            return
        self.reservation.charge.grow(tokens - self.prompt_tokens)
        self.prompt_tokens = tokens
        if self.on_prompt_tokens:
            self.on_prompt_tokens(tokens)
            self.on_prompt_tokens = None
