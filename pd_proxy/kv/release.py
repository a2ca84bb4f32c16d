"""Freeing KV that no decode will collect.

No route of an engine does that. A prefiller lets go when a decoder has pulled the KV, or has
aborted the request that was to pull it. So we have a decoder generate one token, or give it time to
take in the abort. While such a leg is open it keeps a slot, like any other.
"""

import asyncio
import contextlib
import random
import secrets
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field

import msgspec

from pd_proxy.connectors.base import Connector, HandoffFacts
from pd_proxy.kv.lease import KvLease, Outcome
from pd_proxy.kv.lease_watch import LeaseWatch, Offer
from pd_proxy.legs.failure import Failure
from pd_proxy.legs.headers import build_header, headers_to_reach
from pd_proxy.legs.liveness import liveness_of
from pd_proxy.scheduling.matching import build_to_read, can_exchange_kv, share_weights
from proxy_core.api.events import Usage
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.admission import Admission
from proxy_core.exchange.exchange import Exchange
from proxy_core.family.requests import CACHE_SALT
from proxy_core.http.messages import dp_rank_header
from proxy_core.http.patch import Patch
from proxy_core.relay.leg import Leg
from proxy_core.relay.stream import Stream, first_output
from proxy_core.scheduling.load import Reservation
from proxy_core.tasks import spawn
from proxy_core.upstream import Upstream
from registry import clock

# How long a leg stays open after its client has left, if closing it now could strand KV.
LINGER = 0.4
# While another request waits for its seat, it gets only about the time that it needs to arrive.
_TIME_TO_ARRIVE, _TIME_PER_TOKEN = 0.05, 2e-6
_WAIT_FOR_A_DECODER = 20.0
_WAIT_FOR_A_STEP = 1.0
_DELAY = 0.25
_GLANCE = 0.1
_REPLY_TIMEOUT = 30.0
_MOST_AT_ONCE = 1024

Task = asyncio.Task[None]


class PrefilledKv(msgspec.Struct, frozen=True):
    """KV on a prefiller, whose parameters no decoder has seen."""

    connector: Connector
    exchange: Exchange
    model: str
    prefiller: Rank
    decoder: Rank  # the one that was reserved when it was computed
    patch: Patch  # for the decode leg
    lease: KvLease
    usage: Usage  # as the prefiller counted it
    reply: bytes = b""  # the prefiller's, if a decoder's first token is to be compared with it
    on_release: Callable[[Task], None] | None = None  # is given the task that releases it


@dataclass(eq=False)
class Releaser:
    """Sees leases to their end when their requests have moved on."""

    leases: LeaseWatch
    decoders: Pool
    upstream: Upstream
    prober: Prober
    admission: Admission
    _tasks: set[Task] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self._tasks)

    def release(self, kept: PrefilledKv) -> None:
        if kept.connector.kv_lease:
            why = "no decoder could release it"
            task = self.take_over(kept.lease, self._release(kept), why, kept.exchange.body.size)
            if task and kept.on_release:
                kept.on_release(task)
        else:
            self.leases.end(kept.lease, Outcome.VOID)

    def see_prefill_through(
        self,
        connector: Connector,
        leg: Leg,
        facts: HandoffFacts,
        model: str,
        lease: KvLease,
        reservation: Reservation[Rank],
    ) -> Task | None:
        """The attempt is given up. Wait briefly for the prefill, and release its KV if it ends."""
        why = "its request was given up while the prefiller was not answering"
        slot = reservation.hand_over()
        work = self._after_prefill(connector, leg, facts, model, lease, slot)
        if task := self.take_over(lease, work, why, facts.exchange.body.size, slot):
            leg.hand_over()
        return task

    def let_decoder_read(
        self,
        lease: KvLease,
        prefiller: Rank,
        offer: Offer,
        reservation: Reservation[Rank],
        is_displaced: bool,
    ) -> Task | None:
        """Keep the leg open until the decoder has it, and can free the KV.

        The client has left, or else the request `is_displaced` by one that waits for its seat.
        """
        if not can_exchange_kv(prefiller.endpoint, offer.decoder.endpoint):
            self.leases.end(lease, Outcome.STRANDED, "its decoder may be unable to read it")
            return None
        why = "its request was given up while the decoder was not stepping"
        slot = reservation.hand_over()
        seconds = LINGER
        if is_displaced:
            seconds = min(LINGER, _TIME_TO_ARRIVE + _TIME_PER_TOKEN * slot.tokens)
        # A DP proxy tells us of a rank's steps only for a leg that is open.
        if is_displaced and not offer.decoder.endpoint.is_node:
            work = self._after_displacement(lease, offer, seconds, slot)
        else:
            work = self._after_offer(lease, offer, seconds)
        if task := self.take_over(lease, work, why, body_size=0, slot=slot):
            offer.leg.hand_over()
        return task

    def take_over(
        self,
        lease: KvLease,
        work: Coroutine[None, None, None],
        why: str,
        body_size: int,
        slot: Reservation[Rank] | None = None,
    ) -> Task | None:
        """Run `work` in the background. Return None if too many tasks are running already.

        Afterwards the slot is released. If the lease is still open then, it counts as stranded, and
        `why` is logged.
        """
        if len(self._tasks) >= _MOST_AT_ONCE:
            work.close()
            self.leases.end(lease, Outcome.STRANDED, "too much KV is being released at once")
            if slot:
                slot.release()
            return None
        task = spawn(work)
        self._tasks.add(task)
        task.add_done_callback(self.admission.keep(body_size).release)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self.leases.end(lease, Outcome.STRANDED, why))
        if slot:
            task.add_done_callback(lambda _: slot.release())
        return task

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _after_prefill(
        self,
        connector: Connector,
        leg: Leg,
        facts: HandoffFacts,
        model: str,
        lease: KvLease,
        slot: Reservation[Rank],
    ) -> None:
        try:
            with slot, leg:
                reply = await asyncio.wait_for(leg.reply(), LINGER)
        except ProxyError:
            return
        except TimeoutError:
            # Closing the leg aborts the prefill, unless its reply was already on its way.
            is_gone = await self.prober.is_gone(facts.prefiller.endpoint)
            if not (is_gone or self.prober.own_freezes.any_since(leg.opened_at)):
                self.leases.end(lease, Outcome.VOID)
            return
        if reply.head.status != 200:
            self.leases.end(lease, Outcome.VOID)
            return
        self.leases.end_prefill(lease)
        with contextlib.suppress(Failure):
            patch = connector.decode_patch(facts.with_reply(leg.reader.whole(reply.body)))
            if patch is None:
                self.leases.end(lease, Outcome.VOID)
            else:
                ranks = facts.prefiller, facts.decoder
                kept = PrefilledKv(connector, facts.exchange, model, *ranks, patch, lease, {})
                await self._release(kept)

    async def _after_offer(self, lease: KvLease, offer: Offer, seconds: float) -> None:
        left_at, is_stepping = clock.now(), False
        with offer.leg as leg:
            status = await linger(leg, seconds)
            while not (status or is_stepping or leg.has_ended or lease.outcome):
                if clock.now() > left_at + _WAIT_FOR_A_STEP:
                    return
                said = await liveness_of(self.prober, offer.decoder.endpoint, [offer], _DELAY)
                # A rank that is stepping will take in the abort too.
                is_stepping = offer in said and said[offer].stepped_at >= left_at
                status = None if is_stepping else await _status_of_output(leg, _GLANCE)
        self._judge(lease, status, is_stepping)

    async def _after_displacement(
        self, lease: KvLease, offer: Offer, seconds: float, slot: Reservation[Rank]
    ) -> None:
        """Free the seat first. The request that takes it will show that the rank steps."""
        with slot, offer.leg as leg:
            status = await linger(leg, seconds)
        closed_at, is_stepping = clock.now(), False
        while not (status or is_stepping or lease.outcome):
            if clock.now() > closed_at + _WAIT_FOR_A_DECODER:
                return
            said = await liveness_of(self.prober, offer.decoder.endpoint, [offer], _DELAY)
            if not (is_stepping := offer in said and said[offer].stepped_at >= closed_at):
                await asyncio.sleep(_GLANCE)
        self._judge(lease, status, is_stepping)

    def _judge(self, lease: KvLease, status: int | None, is_stepping: bool) -> None:
        if (status == 200 or is_stepping) and lease.holds(clock.now()):
            self.leases.end(lease, Outcome.RELEASED)
        elif status and status != 504:
            self.leases.rule_out_late_read(lease)

    async def _release(self, kept: PrefilledKv) -> None:
        self.leases.give_up(kept.lease)
        tried: set[Endpoint] = set()
        now = clock.now()
        give_up_at = min(kept.lease.expires(now), now + _WAIT_FOR_A_DECODER)
        while clock.now() < give_up_at:
            if decoder := self._collector(kept, tried):
                tried.add(decoder.endpoint)
                try:
                    await asyncio.wait_for(self._collect(kept, decoder), _REPLY_TIMEOUT)
                except TimeoutError:
                    return
                except ProxyError as error:
                    # Parameters that a decoder may have seen are never sent again.
                    if error.cause not in (Cause.UNSENT, Cause.LOCAL):
                        return
                else:
                    if kept.lease.holds(clock.now()):
                        self.leases.end(kept.lease, Outcome.RELEASED)
                    return
            await asyncio.sleep(_DELAY)

    def _collector(self, kept: PrefilledKv, tried: set[Endpoint]) -> Rank | None:
        if kept.connector.binds_decode_rank:
            return kept.decoder if kept.decoder.endpoint.lifecycle.can_serve else None
        endpoints, prefiller = self.decoders.eligible(kept.model, tried), kept.prefiller.endpoint
        suitable = [one for one in endpoints if can_exchange_kv(prefiller, one)] or [
            one for one in endpoints if share_weights(prefiller, one)
        ]
        return random.choice(random.choice(suitable).ranks) if suitable else None

    async def _collect(self, kept: PrefilledKv, decoder: Rank) -> None:
        """Have the decoder pull the KV, and generate one token from it."""
        exchange, connector = kept.exchange.aside(), kept.connector
        requests = decoder.endpoint.family.requests
        # If the decoder gets to it too late, no other request must find what it has read.
        salt = {CACHE_SALT: secrets.token_hex(16)} if connector.can_read_expired_kv else {}
        if connector.binds_decode_rank:
            headers = headers_to_reach(decoder, is_bound=True)
        else:
            build = build_to_read(kept.prefiller.endpoint, decoder.endpoint)
            to_build = build_header(decoder.endpoint, build)
            headers = dp_rank_header(decoder.dp_rank) + to_build
        # The kept patch brings the request id that the prefill had.
        one_token = requests.one_token_patch(exchange.route, exchange.body)
        patch = one_token | kept.patch | Patch(salt, headers=headers)
        expires = kept.lease.expires(clock.now())
        # It cannot wait for a slot, since the lease is running.
        slot = Reservation(decoder, exchange.route.prompt_tokens(kept.usage), self.decoders.changed)
        with slot, await self.upstream.open(decoder, exchange, patch, expires) as leg:
            if (reply := await leg.reply()).head.status != 200:
                raise Failure.of_reply(decoder, reply)


class SpareKv:
    """Where one request keeps KV that no decoder has seen, from one attempt to the next.

    Whatever is in here when the request ends is released, so KV cannot be forgotten.
    """

    def __init__(self, releaser: Releaser) -> None:
        self._releaser = releaser
        self.kept: PrefilledKv | None = None

    def keep(self, kept: PrefilledKv) -> None:
        self.kept = kept

    def give_to_decoder(self) -> None:
        self.kept = None

    def release(self) -> None:
        if kept := self.kept:
            self.kept = None
            self._releaser.release(kept)


async def linger(leg: Leg, seconds: float = LINGER) -> int | None:
    """Give a leg that has only just been sent time to arrive. Returns its status, if it answers."""
    return await _status_of_output(leg, leg.opened_at + seconds - clock.now())


async def _status_of_output(leg: Leg, within: float) -> int | None:
    try:
        async with asyncio.timeout(within):
            output = await first_output(leg)
    except (TimeoutError, ProxyError):
        return None
    return 200 if isinstance(output, Stream) else output.head.status
