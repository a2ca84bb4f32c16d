"""One attempt's way to its engines: a prefill leg, a decode leg, and what each teaches us."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from pd_proxy.connectors.base import Connector, HandOff
from pd_proxy.discovery.outliers import OutlierDetector
from pd_proxy.failure import Failure, attributed_to
from pd_proxy.kv.lease import KvLease, Outcome
from pd_proxy.kv.lease_watch import LeaseWatch, Offer
from pd_proxy.kv.release import HeldKv, Releaser
from pd_proxy.request import legs, usage
from pd_proxy.request.endings import StreamEnding
from pd_proxy.request.generation import Journey
from proxy_core.api.prompt import Prompt
from proxy_core.api.token_limit import unseen_tokens
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.pool import Reservation
from proxy_core.errors import Cause, ProxyError, for_log
from proxy_core.exchange.exchange import Exchange
from proxy_core.http import messages as http
from proxy_core.http.events import Ending, has_output
from proxy_core.http.field_values import is_true
from proxy_core.http.messages import Reply
from proxy_core.observe.timeline import PREFILL, Streaming
from proxy_core.relay.leg import Leg
from proxy_core.relay.sink import Stream, first_output
from proxy_core.scheduling.policy import Demand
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
    connector: Connector
    upstream: Upstream
    deadlines: Deadlines
    ejector: OutlierDetector
    leases: LeaseWatch
    releaser: Releaser
    our_name: str


@dataclass(slots=True)
class Trip:
    journey: Journey
    exchange: Exchange  # this attempt's own, since its legs may outlive it
    hand_off: HandOff
    means: Means
    reservation: Reservation  # of the decode rank
    prompt_tokens: int  # an estimate, until an engine has counted them
    on_prompt_tokens: Callable[[int], None] | None = None
    on_decoding: Callable[[], None] | None = None
    # None while the decoder's own figures are the true ones.
    prefill_usage: usage.Usage | None = None
    is_decoder_waiting: bool = False  # for KV from a prefill that overlaps its leg

    def demand_on_prefiller(self, with_hashes: bool) -> Demand:
        if not with_hashes:
            return Demand(self.prompt_tokens)
        prompt = Prompt(self.exchange.path, self.exchange.body)
        return Demand(self.prompt_tokens, prompt.hashes(), prompt.size)

    def check_decoder(self) -> None:
        """It may have gone while we waited. The last one finishes its requests even if drained."""
        decoder = self.hand_off.decoder
        endpoint, pool = decoder.endpoint, self.reservation.pool
        if endpoint.can_serve or (endpoint.is_drained and pool.why_empty(self.journey.need.model)):
            return
        message = f"{endpoint.label} is {endpoint.state}: {endpoint.reason}"
        raise Failure(ProxyError(503, message, cause=Cause.UNSENT), decoder)

    async def prefill(
        self,
        reservation: Reservation,
        params: legs.KvParams,
        lease: KvLease,
        on_client_left: Callable[[Leg], None] | None = None,
    ) -> None:
        """Run the prefill leg, and free the prefiller for its next prompt."""
        exchange, hand_off, means = self.exchange, self.hand_off, self.means
        body = legs.prefill_body(exchange, params)
        steering = http.dp_rank_header(hand_off.prefill_rank)
        prefiller = reservation.member
        self.prefill_usage, started = {}, time.monotonic()
        with reservation, attributed_to(prefiller):
            means.leases.begin_prefill(lease, prefiller)
            with await means.upstream.open(prefiller, exchange, body, steering) as leg:
                leg.set_deadline(means.deadlines.prefill, "did not finish the prefill")
                try:
                    reply = await leg.reply()
                except asyncio.CancelledError:
                    if on_client_left:
                        on_client_left(leg)
                    raise
                finally:
                    exchange.timeline.add(PREFILL, started, prefiller.name)
                if reply.head.status != 200:
                    raise Failure.of_reply(prefiller, reply)
                self.journey.client.endings.check_prefill(reply.body, leg.peer)
                leg.heard = 1
            prefiller.timing.add(time.monotonic() - started, 1)
            means.leases.end_prefill(lease)
        self.journey.unproven_prefiller = prefiller
        hand_off.prefill_reply = reply.body
        self.prefill_usage = usage.of_reply(reply.body)
        self._learn_from(self.prefill_usage)

    async def decode(self, held: HeldKv | None) -> Reply | Ending:
        """The decode leg alone. KV that reaches no decoder is left on the journey for the next."""
        journey, means = self.journey, self.means
        lease, journey.held = held.lease if held else None, held
        if held:  # it may be from an earlier attempt
            self._learn_from(held.usage or {})
        try:
            with attributed_to(self.hand_off.decoder):
                offer = await self.open_decode(held.params if held else None, lease)
                with offer.leg as leg:
                    journey.held = None
                    self.expect_output(leg)
                    try:
                        output = await first_output(leg)
                    except asyncio.CancelledError:
                        if lease and lease.is_held and means.connector.kv_lease:
                            means.releaser.let_decoder_read(lease, offer)
                        elif lease:
                            means.leases.end(lease, Outcome.VOID)
                        raise
                    self.accept(output, lease, offer)
                    return await self.answer(leg, output)
        except Exception as error:
            if lease and lease.is_offered and lease.is_held:
                self._note_failed_offer(held, lease, error)
            raise

    def _note_failed_offer(self, held: HeldKv | None, lease: KvLease, error: Exception) -> None:
        leases = self.means.leases
        if isinstance(error, Failure) and error.cause is Cause.UNSENT:
            # A DP proxy has turned the request away before any rank saw it.
            leases.take_back(lease)
            self.journey.held = held
        else:
            if not _may_still_read(self.hand_off.decoder.endpoint, error):
                leases.rule_out_late_read(lease)
            why = for_log(error) if isinstance(error, ProxyError) else "the proxy failed"
            leases.end(lease, Outcome.STRANDED, why)

    async def open_decode(self, params: legs.KvParams, lease: KvLease | None) -> Offer:
        self.check_decoder()
        journey, exchange, means = self.journey, self.exchange, self.means
        decoder, steering = self.hand_off.decoder, self.hand_off.decode_steering
        endpoint = decoder.endpoint
        salt = means.leases.salts.of(endpoint.address, time.monotonic())
        cache_salt = salt.for_request(exchange.body)
        body = legs.decode_body(exchange, params, journey.client.wants_token_ids, cache_salt)
        expires = lease.last_offer(time.monotonic()) if lease else math.inf
        if endpoint.ready_link:
            steering = steering + journey.client.orders
        if endpoint.node_ranks:
            load = f"{means.our_name} {self.prompt_tokens}"
            steering = [*steering, (http.LOAD, load.encode()), (http.PUBLIC_ID, exchange.public_id)]
            steering += [(http.RESERVED, b"1")] if endpoint.is_drained else []
        leg = await means.upstream.open(decoder, exchange, body, steering, expires)
        self.reservation.unseen_tokens = unseen_tokens(exchange.path, exchange.body)
        leg.on_tick = self.reservation.note_tick
        offer = Offer(decoder, leg, exchange.id.decode(), is_true(exchange.body, "stream"), salt)
        if lease:
            means.leases.offer(lease, offer)
        return offer

    def expect_output(self, leg: Leg) -> None:
        """From now on the decoder has what it needs."""
        if is_true(self.exchange.body, "stream"):
            leg.set_deadline(self.means.deadlines.first_token, "sent no token")
        else:
            leg.set_deadline(self.means.deadlines.reply, "did not reply")

    def accept(self, output: Reply | Stream, lease: KvLease | None, offer: Offer) -> None:
        """Raises unless this is the start of a real answer, made from this request's own KV."""
        decoder, client = offer.decoder, self.journey.client
        peer = decoder.endpoint.label
        if isinstance(output, Stream):
            if failure := Failure.of_opening(decoder, output.gist):
                raise failure
            trouble = StreamEnding(client.endings, peer).find(output.gist)
            if trouble and not has_output(output.gist[: trouble[0]]):
                raise trouble[1]
        elif output.head.status != 200:
            raise Failure.of_reply(decoder, output)
        elif client.streams_relayed:
            raise ProxyError(502, f"{peer} did not stream", cause=Cause.FAILED)
        else:
            client.endings.check_reply(output.body, peer)
        self.means.leases.consume(lease, offer)

    async def answer(self, leg: Leg, output: Reply | Stream) -> Reply | Ending:
        timeline = self.exchange.timeline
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
        edit = usage.event_editor(self.exchange.path, self._correct)
        with Streaming(timeline, self.reservation, leg):
            ending = await self.journey.client.relay(leg, output, edit)
        if ending is Ending.DONE:
            self.means.ejector.note_success(self.hand_off.decoder)
        return ending

    def _correct(self, decoders: usage.Usage) -> usage.Usage:
        self._learn_from(decoders)
        if self.prefill_usage is None:
            return decoders
        path = self.exchange.path
        return usage.with_cached_tokens(
            path, decoders, usage.cached_tokens(path, self.prefill_usage)
        )

    def _learn_from(self, counts: usage.Usage) -> None:
        if not 0 < (tokens := usage.prompt_tokens(self.exchange.path, counts)) < _NONSENSE:
            return
        self.reservation.charge.grow(tokens - self.prompt_tokens)
        self.prompt_tokens = tokens
        if self.on_prompt_tokens:
            self.on_prompt_tokens(tokens)
            self.on_prompt_tokens = None


def _may_still_read(decoder: Endpoint, error: Exception) -> bool:
    """Whether the decoder may have read the KV late, or may yet do so."""
    if not isinstance(error, ProxyError):
        return True
    # A frozen DP proxy loses its link, and forwards what it had been sent when it wakes.
    return error.status == 504 or (decoder.is_node and error.cause is Cause.DIED)
