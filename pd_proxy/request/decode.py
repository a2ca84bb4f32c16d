"""An attempt's decode leg."""

import math
from dataclasses import dataclass

from pd_proxy.connectors.base import Connector
from pd_proxy.discovery.outliers import OutlierDetector
from pd_proxy.kv.cache_salts import CacheSalts, Salt
from pd_proxy.kv.flow import KvFlow
from pd_proxy.kv.lease import KvLease
from pd_proxy.kv.lease_watch import LeaseWatch, Offer
from pd_proxy.legs.failure import Failure, attributed_to, refusal_in
from pd_proxy.legs.headers import build_header, headers_to_reach
from pd_proxy.legs.silence import SilenceWatch
from pd_proxy.request.assignment import Assignment
from pd_proxy.request.client_stream import ClientStream
from pd_proxy.request.context import Phase
from pd_proxy.request.filters import filtered_reply
from pd_proxy.request.occupancy import Occupancy
from pd_proxy.request.validation import StreamValidator, check_reply, read_prefill
from pd_proxy.scheduling.matching import has_weights
from proxy_core.api.events import Ending, Event
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import Exchange, new_id
from proxy_core.family.requests import CACHE_SALT
from proxy_core.http import messages as http
from proxy_core.http.messages import Reply
from proxy_core.http.patch import Patch
from proxy_core.relay.leg import Leg
from proxy_core.relay.stream import ParsedReply, Stream
from proxy_core.token_meter import MeteredLeg, TokenMeter
from proxy_core.upstream import Upstream
from registry import clock


@dataclass(frozen=True, kw_only=True)
class DecodeParts:
    """What a `Decode` uses of its deployment."""

    connector: Connector
    decoders: Pool
    upstream: Upstream
    leases: LeaseWatch
    salts: CacheSalts
    kv_flow: KvFlow
    silence_watch: SilenceWatch
    meter: TokenMeter
    outliers: OutlierDetector
    our_name: str  # by which a DP proxy tells our load from that of other front doors
    first_token_timeout: float
    stall_timeout: float  # between two tokens
    reply_timeout: float  # if it is not streamed


class Decode:
    """The steps of a decode: open, accept, relay. Its `with` block ends by noting the work done."""

    # `open` sets these.
    offer: Offer
    _metered: MeteredLeg | None = None
    _has_computed_ahead = False

    def __init__(
        self,
        parts: DecodeParts,
        assignment: Assignment,
        client: ClientStream,
        occupancy: Occupancy | None,
    ) -> None:
        self._exchange, self._occupancy = assignment.exchange, occupancy
        self.rank, self.client = assignment.reservation.rank, client
        self._parts, self._assignment, self._request = parts, assignment, assignment.request

    def __enter__(self) -> None:
        return None

    def __exit__(self, error_type: object, *_: object) -> None:
        output_tokens = self._metered.tokens if self._metered else None
        is_shown = self._request.phase is Phase.RELAY
        self._request.work.note_attempt(self._assignment.usage, output_tokens, is_shown)
        if self._metered:
            self._request.claim.stop_following(self._metered, is_kept=is_shown or not error_type)

    def check_rank(self) -> None:
        """Raise if the rank has gone since it was reserved."""
        endpoint, lifecycle = self.rank.endpoint, self.rank.endpoint.lifecycle
        build = self._assignment.build
        if build not in endpoint.builds and not has_weights(endpoint, build):
            message = f"{endpoint.label} has got other weights"
            raise Failure(ProxyError(503, message, cause=Cause.UNSENT), self.rank)
        if lifecycle.can_serve:
            return
        pool, constraints = self._parts.decoders, self._request.constraints
        if lifecycle.is_up and endpoint in pool.dropped:
            return
        # The last decoder finishes the requests that it was promised, even if it is drained.
        if lifecycle.is_drained and (
            constraints.may_use_drained or pool.why_empty(constraints.model)
        ):
            return
        message = f"{endpoint.label} is {lifecycle.state}: {lifecycle.reason}"
        raise Failure(ProxyError(503, message, cause=Cause.UNSENT), self.rank)

    @property
    def can_compute_ahead(self) -> bool:
        """Whether a second request would find in the rank's cache what a first has computed."""
        rank, endpoint = self.rank, self.rank.endpoint
        if rank.cache_tokens == 0 or self._request.history.distrusts_kv:
            return False
        may_miss_rank = rank.shares_port and endpoint.ignores_rank_on(self._request.route)
        return not (may_miss_rank or (endpoint.is_node and not endpoint.lists_ranks))

    async def compute_ahead(self, patch: Patch) -> Event:
        """Have the decoder compute the prompt in a request for one token, and return its reply."""
        self.check_rank()
        parts, request, rank, exchange = self._parts, self._request, self.rank, self._exchange
        extras, usage = request.family.requests, self._assignment.usage
        self._note_sending(is_local=True)
        self._has_computed_ahead = True
        patch |= extras.one_token_patch(exchange.route, exchange.body) | self._addressed(None)[1]
        patch |= extras.id_patch(exchange.route, new_id().decode())
        usage.note_prefill({})
        request.enter(Phase.DECODE)
        with attributed_to(rank), await parts.upstream.open(rank, exchange, patch) as leg:
            leg.set_deadline(parts.first_token_timeout, "sent no token")
            if self._occupancy:
                self._occupancy.note_sent()
            said = read_prefill(request, rank, leg, await leg.reply())
        usage.note_prefill(said.usage)
        return said

    def send_instead(self, exchange: Exchange) -> None:
        """The decode leg is to be this request, and not the one that was prefilled."""
        self._exchange = exchange

    async def open(self, patch: Patch, lease: KvLease | None) -> Leg:
        """Send the decode leg, and note that the lease is offered to this decoder."""
        self.check_rank()
        parts, request, rank, now = self._parts, self._request, self.rank, clock.now()
        exchange, tokens = self._exchange, self._assignment.usage.tokens
        salt, addressed = self._addressed(lease)
        patch |= addressed
        self._note_sending(is_local=not lease)
        expires = (
            min(lease.last_offer(now), lease.expires(now) - salt.margin) if lease else math.inf
        )
        leg = await parts.upstream.open(rank, exchange, patch, expires)

        is_streamed, reservation = request.is_streamed, self._assignment.reservation
        unseen_tokens = 0 if is_streamed else request.token_limit
        self._metered = MeteredLeg(parts.meter, leg, reservation, request.timeline, unseen_tokens)
        request.claim.follow(self._metered)
        request_id = patch.request_id or exchange.request_id.decode()
        activity = rank.activity_for(request.route)
        self.offer = Offer(rank, leg, request_id, is_streamed, activity, salt)
        request.enter(Phase.HAND_OFF if lease and is_streamed else Phase.DECODE)
        if parts.connector.has_prefill_stage:
            parts.kv_flow.note_sent(rank, min(tokens, parts.connector.kv_unit) if lease else tokens)
        if lease:
            parts.leases.offer(lease, self.offer)
        # A parser may keep the stream silent while the engine generates tokens.
        if is_streamed and (request.route.has_tools(request.body) or request.hides_reasoning):
            parts.silence_watch.watch(self.offer)
        if self._occupancy:
            self._occupancy.note_sent()
        return leg

    def expect_output(self) -> None:
        """Start the deadline for the first output. Call this once the decoder has what it needs."""
        if self._request.is_streamed:
            self.offer.leg.set_deadline(self._parts.first_token_timeout, "sent no token")
        else:
            self.offer.leg.set_deadline(self._parts.reply_timeout, "did not reply")

    async def accept(self, output: Reply | Stream, lease: KvLease | None) -> None:
        """Raise unless this is the start of a real answer, made from this request's own KV."""
        parts, request, peer = self._parts, self._request, self.rank.endpoint.label
        if refusal := refusal_in(output, self.rank):
            raise Failure.of_reply(self.rank, refusal)
        if isinstance(output, Stream):
            if error := StreamValidator(request, peer).follow(output.first):
                raise error
        elif request.has_streamed:
            raise ProxyError(502, f"{peer} did not stream", cause=Cause.FAILED)
        else:
            assert isinstance(output, ParsedReply)
            check_reply(request, output.event, peer)
        await parts.leases.consume(lease, self.offer)
        if lease:
            parts.kv_flow.note_answered()
            if self._assignment.usage.tokens > parts.connector.kv_unit:
                parts.kv_flow.note_handoff(self.rank)

    def forget_cache(self) -> None:
        """If the leg has been sent, it may have cached the wrong KV, which no request may find."""
        if self._metered:
            self.offer.salt.spoil()

    def note_failure(self, failure: Failure, lease: KvLease | None) -> None:
        """If the KV was in doubt, see to it that the next attempt's cannot be."""
        if not self._metered or failure.cause is not Cause.STALE:
            return
        offer, cause, now = self.offer, "doubted_kv", clock.now()
        if self._assignment.usage.has_other_prompt:
            offer.salt.spoil()
            self._parts.kv_flow.note_other_prompt(self.rank.endpoint, str(failure), now)
            cause = "other_prompt"
        has_lapsed_unseen = offer.is_out_of_sight and lease and not lease.holds(now)
        if not (offer.salt.is_spoilt or has_lapsed_unseen or (lease and lease.is_doubted)):
            return
        if self._parts.connector.decoder_can_prefill:
            self._request.do_without_prefiller(cause, distrusts_kv=True)
        else:
            failure.correct_cause(Cause.FAILED)

    async def relay(self, output: Reply | Stream) -> Reply | Ending:
        parts, request, assignment = self._parts, self._request, self._assignment
        assert self._metered is not None
        if prefiller := request.history.unproven_prefiller:
            request.history.note_prefiller(None)
            parts.outliers.note_success(prefiller)
        result: Reply | Ending
        if isinstance(output, Stream):
            assignment.placement.note_output(self.rank, self._first_token_at())
            output.leg.set_deadline(parts.stall_timeout, "sent no further token")
            if self.client.transcript and not request.has_streamed:
                self.client.transcript.note_engine(self.rank.endpoint.traits)
            with self._metered:
                result = await self.client.relay(
                    output, assignment.usage, assignment.build, self.offer.request_id
                )
            if result is Ending.ERROR:
                return result
            tokens = self._metered.tokens
        else:
            assert isinstance(output, ParsedReply)
            assignment.placement.note_output(self.rank, None)
            result = filtered_reply(request, output, assignment.usage)
            tokens = self._metered.note_reply(output)
        request.work.keep(None)
        assignment.placement.note_whole_reply(tokens, clock.now())
        parts.outliers.note_success(self.rank)
        return result

    def _first_token_at(self) -> float | None:
        """A parser may hide the output, but not the event that opens a stream."""
        # A DP proxy sends that event only with the output, which may follow long reasoning.
        seen_at = self.offer.leg.first_token_at
        return seen_at or (None if self._request.hides_reasoning else clock.now())

    def _note_sending(self, is_local: bool) -> None:
        if not (self._request.has_streamed or self._has_computed_ahead):
            placement, tokens = self._assignment.placement, self._assignment.usage.tokens
            placement.note_decode_sent(self.rank, tokens, is_local, clock.now())

    def _addressed(self, lease: KvLease | None) -> tuple[Salt, Patch]:
        """Return the decoder's salt, and the patch that every request to this rank needs."""
        parts, request = self._parts, self._request
        salt = parts.salts.of(self.rank.endpoint, parts.connector, clock.now(), lease)
        if request.history.distrusts_kv:
            salt = parts.salts.single_use()
        fields: dict[str, object] = {}
        if cache_salt := salt.for_request(self._exchange.body.raw(CACHE_SALT)):
            fields[CACHE_SALT] = cache_salt
        if self.client.transcript:
            fields |= request.family.resumes.asking_for_ids(request.route)
        return salt, Patch(fields, headers=self._headers())

    def _headers(self) -> http.Headers:
        """docs/wire.md explains the ones that are for a DP proxy."""
        parts, request, endpoint = self._parts, self._request, self.rank.endpoint
        is_bound = parts.connector.binds_decode_rank
        insists = bool(request.pinned) or self._has_computed_ahead
        headers = headers_to_reach(self.rank, is_bound, insists)
        headers += build_header(endpoint, self._assignment.build)
        # A DP proxy has CPU to spare, so it looks at the tokens for us.
        if parts.upstream.link_to(endpoint):
            headers.append(
                (http.TOKENS, b"notes" if self.client.takes_notes_from_node else b"plain")
            )
        if endpoint.lists_ranks:
            load = f"{parts.our_name} {self._assignment.usage.tokens}"
            headers += [(http.LOAD, load.encode()), (http.PUBLIC_ID, request.exchange.public_id)]
            if endpoint.lifecycle.is_drained:
                headers.append((http.RESERVED, b"1"))
        return headers
