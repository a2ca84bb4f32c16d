"""An attempt's decode leg."""

import math

from pd_proxy.fleet.deployment import Deployment
from pd_proxy.kv.cache_salts import Salt
from pd_proxy.kv.lease import KvLease
from pd_proxy.kv.lease_watch import Offer
from pd_proxy.legs.failure import Failure
from pd_proxy.legs.headers import build_header, headers_to_reach
from pd_proxy.request.client_stream import ClientStream
from pd_proxy.request.placement import Placement
from pd_proxy.request.retries import Retries
from pd_proxy.request.usage import PromptUsage
from pd_proxy.scheduling.matching import has_weights
from pd_proxy.tenancy.tally import Count, Counts
from proxy_core.api.events import Ending
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.http import messages as http
from proxy_core.http.field_values import is_true
from proxy_core.http.messages import Reply
from proxy_core.http.patch import Patch
from proxy_core.observe.timeline import DECODE, HAND_OFF
from proxy_core.relay.leg import Leg
from proxy_core.relay.stream import Stream
from proxy_core.scheduling.load import Reservation
from proxy_core.token_meter import MeteredLeg
from proxy_core.vllm.requests import CACHE_SALT, RETURN_TOKEN_IDS
from registry import clock
from registry.messages import Build


class Decode:
    """The steps of a decode on the reserved rank: open, accept, relay."""

    # `open` sets these.
    offer: Offer
    _metered: MeteredLeg

    def __init__(
        self,
        deployment: Deployment,
        exchange: Exchange,
        reservation: Reservation[Rank],
        usage: PromptUsage,
        placement: Placement,
        client: ClientStream,
        retries: Retries,
        build: Build,
    ) -> None:
        self.rank, self.build = reservation.rank, build
        self._deployment = deployment
        self._exchange = exchange
        self._reservation = reservation
        self._usage = usage
        self._placement = placement
        self._client = client
        self._retries = retries
        self._is_open = False

    def counts(self) -> Counts | None:
        usage = self._usage
        if not (self._is_open or usage.has_prefill or usage.is_counted):
            return None
        cached = usage.cached_tokens
        return Counts(
            Count(usage.tokens, usage.is_counted),
            Count(cached or 0, cached is not None),
            Count(self._metered.tokens, False) if self._is_open else Count(0, True),
        )

    def check_rank(self) -> None:
        """Raise if the rank has gone since it was reserved."""
        endpoint, lifecycle = self.rank.endpoint, self.rank.endpoint.lifecycle
        if not has_weights(endpoint, self.build):
            message = f"{endpoint.label} has got other weights"
            raise Failure(ProxyError(503, message, cause=Cause.UNSENT), self.rank)
        if lifecycle.can_serve:
            return
        pool, need = self._deployment.decoders.pool, self._retries.need
        if lifecycle.is_up and endpoint in pool.dropped:
            return
        # The last decoder finishes the requests that it was promised, even if it is drained.
        if not (lifecycle.is_drained and (need.is_suspended or pool.why_empty(need.model))):
            message = f"{endpoint.label} is {lifecycle.state}: {lifecycle.reason}"
            raise Failure(ProxyError(503, message, cause=Cause.UNSENT), self.rank)

    async def open(self, patch: Patch, lease: KvLease | None) -> Leg:
        """Send the decode leg, and mark the lease as offered to this decoder."""
        self.check_rank()
        deployment, exchange, rank = self._deployment, self._exchange, self.rank
        salt = deployment.leases.salts.of(rank.endpoint, deployment.connector, clock.now())
        if self._retries.distrusts_kv:
            salt = Salt()
        fields: dict[str, object] = {}
        if cache_salt := salt.for_request(exchange.body):
            fields[CACHE_SALT] = cache_salt
        if self._client.wants_token_ids:
            fields[RETURN_TOKEN_IDS] = True
        patch |= Patch(fields, headers=self._headers())
        expires = lease.last_offer(clock.now()) if lease else math.inf
        if not self._client.legs_relayed:
            self._placement.note_decode_sent(rank, self._usage.tokens, is_local=not lease)
        leg = await deployment.upstream.open(rank, exchange, patch, expires)

        unseen = exchange.route.unseen_tokens(exchange.body)
        self._metered = MeteredLeg(
            deployment.state.meter, leg, self._reservation, exchange.timeline, unseen
        )
        self._is_open = True
        request_id = patch.request_id or exchange.request_id.decode()
        is_streamed, activity = is_true(exchange.body, "stream"), rank.activity_for(exchange.route)
        self.offer = Offer(rank, leg, request_id, is_streamed, salt=salt, activity=activity)
        exchange.timeline.enter(HAND_OFF if lease and is_streamed else DECODE)
        if deployment.connector.has_prefill_stage:
            tokens, unit = self._usage.tokens, deployment.connector.kv_unit
            deployment.state.kv_flow.note_sent(rank, min(tokens, unit) if lease else tokens)
        if lease:
            deployment.leases.offer(lease, self.offer)
        if self.offer.is_streamed and exchange.route.may_hide_output(exchange.body):
            deployment.state.silence_watch.watch(self.offer)
        return leg

    def expect_output(self) -> None:
        """Start the deadline for the first output. Call this once the decoder has what it needs."""
        deadlines = self._deployment.deadlines
        if self.offer.is_streamed:
            self.offer.leg.set_deadline(deadlines.first_token, "sent no token")
        else:
            self.offer.leg.set_deadline(deadlines.reply, "did not reply")

    async def accept(self, output: Reply | Stream, lease: KvLease | None) -> None:
        """Raise unless this is the start of a real answer, made from this request's own KV."""
        validator, peer = self._client.validator, self.rank.endpoint.label
        if isinstance(output, Stream):
            if failure := Failure.of_opening(self.rank, output.gist):
                raise failure
            validator.check_opening(output.gist, peer)
        elif output.head.status != 200:
            raise Failure.of_reply(self.rank, output)
        elif self._client.legs_relayed:
            raise ProxyError(502, f"{peer} did not stream", cause=Cause.FAILED)
        else:
            validator.check_reply(output.body, peer)
        await self._deployment.leases.consume(lease, self.offer)
        if lease:
            self._deployment.state.kv_flow.note_answered()
        if lease and self._usage.tokens > self._deployment.connector.kv_unit:
            self._deployment.state.kv_flow.note_handoff(self.rank)

    def note_failure(self, failure: Failure, lease: KvLease | None) -> None:
        """If the KV was in doubt, see to it that the next attempt's cannot be."""
        if not self._is_open or failure.cause is not Cause.STALE:
            return
        deployment, offer, cause = self._deployment, self.offer, "doubted_kv"
        if self._usage.has_other_prompt:
            offer.salt.spoil()
            deployment.state.kv_flow.note_other_prompt(
                self.rank.endpoint, str(failure), clock.now()
            )
            cause = "other_prompt"
        has_lapsed_unseen = offer.is_out_of_sight and lease and not lease.holds(clock.now())
        if not (offer.salt.is_spoilt or has_lapsed_unseen or (lease and lease.is_doubted)):
            return
        if deployment.connector.decoder_can_prefill:
            self._retries.distrust_kv(cause)
        else:
            failure.correct_cause(Cause.FAILED)

    async def relay(self, output: Reply | Stream) -> Reply | Ending:
        deployment, leg = self._deployment, self.offer.leg
        self._retries.note_output()
        self._exchange.timeline.enter(DECODE)
        self._placement.note_output(self.rank, self._first_token_at(output))
        if isinstance(output, Reply):
            reply = Reply(output.head, self._usage.correct_reply(output.body))
            self._placement.note_whole_reply(self._metered.note_reply(output))
            deployment.state.outliers.note_success(self.rank)
            return reply
        self._retries.note_stream_began(self.build)
        leg.set_deadline(deployment.deadlines.stall, "sent no further token")
        with self._metered:
            ending = await self._client.relay(leg, output, self._usage.correct_events)
        if ending is Ending.DONE:
            self._placement.note_whole_reply(self._metered.tokens)
            deployment.state.outliers.note_success(self.rank)
        return ending

    def _first_token_at(self, output: Reply | Stream) -> float | None:
        """A parser may hold the output back, but not the event that opens a stream."""
        if isinstance(output, Reply):
            return None
        # A DP proxy sends that event only with the output, which may follow long reasoning.
        is_hidden = self._exchange.route.hides_reasoning(self._exchange.body)
        return self.offer.leg.first_token_at or (None if is_hidden else clock.now())

    def _headers(self) -> http.Headers:
        """docs/wire.md explains the ones that are for a DP proxy."""
        deployment, endpoint = self._deployment, self.rank.endpoint
        headers = headers_to_reach(
            self.rank, deployment.connector.binds_decode_rank, insists=bool(self._retries.pinned)
        )
        headers += build_header(endpoint, self.build)
        # A DP proxy has CPU to spare, so it looks at the tokens for us.
        if deployment.upstream.link_to(endpoint):
            headers.append((http.TOKENS, self._client.tokens_wish))
        if endpoint.lists_ranks:
            load = f"{deployment.membership.our_name} {self._usage.tokens}"
            headers += [(http.LOAD, load.encode()), (http.PUBLIC_ID, self._exchange.public_id)]
            if endpoint.lifecycle.is_drained:
                headers.append((http.RESERVED, b"1"))
        return headers
