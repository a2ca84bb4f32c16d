"""The orders in which the two legs can run. The connector says which, and what each leg holds."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field

from pd_proxy.connectors.base import Connector, HandoffMode, Unusable
from pd_proxy.failure import Failure, attributed_to
from pd_proxy.kv.lease import KvLease, Outcome
from pd_proxy.kv.release import HeldKv
from pd_proxy.request.attempt import Trip
from pd_proxy.request.legs import KvParams
from pd_proxy.request.overlap import Overlap
from pd_proxy.request.retries import Retrying
from pd_proxy.scheduling.queue import Queue
from pd_proxy.side_channels.bootstrap import Bootstraps
from pd_proxy.side_channels.callbacks import Callbacks
from pd_proxy.side_channels.telemetry import Telemetry
from proxy_core.endpoints.pool import Reservation
from proxy_core.errors import Cause, ProxyError, for_log
from proxy_core.http.events import Ending
from proxy_core.http.messages import Reply
from proxy_core.relay.leg import Leg
from registry.counter import ThrottledCounter

log = logging.getLogger(__name__)


@dataclass
class Orders:
    connector: Connector
    order: HandoffMode
    prefillers: Queue
    bootstraps: Bootstraps
    callbacks: Callbacks
    telemetry: Telemetry
    retrying: Retrying
    # Hand-offs that did not come about, so that the decoder may have computed the prompt.
    missed: ThrottledCounter = field(
        default_factory=lambda: ThrottledCounter(log, "no_kv_params", "no_callback", "no_report")
    )

    async def run(self, trip: Trip) -> Reply | Ending:
        try:
            match self.order:
                case HandoffMode.PREFILL_FIRST | HandoffMode.GATED:
                    return await trip.decode(await self._prefill_first(trip))
                case HandoffMode.TOGETHER:
                    return await self._together(trip)
                case HandoffMode.DECODE_FIRST:
                    return await self._decode_first(trip)
        except Unusable as unusable:
            assert trip.hand_off.prefiller is not None
            message = f"{trip.hand_off.prefill_engine.label} {unusable}"
            error = ProxyError(502, message, cause=Cause.FAILED)
            raise Failure(error, trip.hand_off.prefiller) from None

    async def _prefill_first(self, trip: Trip) -> HeldKv | None:
        """Returns None if the prefiller has handed nothing on."""
        connector, hand_off, means = self.connector, trip.hand_off, trip.means
        lease, model, is_taken_over = means.leases.begin(), trip.journey.need.model, False

        def see_through(leg: Leg) -> None:
            nonlocal is_taken_over
            if is_taken_over := connector.kv_lease > 0:
                held = HeldKv(trip.exchange, model, hand_off, None, lease)
                means.releaser.see_prefill_through(leg, held)

        try:
            if self.order is HandoffMode.GATED:
                await self._prefill_until_stored(trip, lease)
            else:
                await self._prefill(trip, lease, see_through)
            params = connector.decode_params(hand_off)
        except BaseException as error:
            if not is_taken_over:
                _end_without_offer(trip, lease, error)
            raise
        if params is None and connector.needs_decode_params:
            trip.prefill_usage = None
            means.leases.end(lease, Outcome.VOID)
            self.missed.add(
                "no_kv_params",
                f"{hand_off.prefill_engine.label} returned no kv_transfer_params, so the "
                "decoder prefills again; check its --kv-transfer-config and our --connector",
            )
            return None
        return HeldKv(trip.exchange, model, hand_off, params, lease, trip.prefill_usage)

    async def _prefill_until_stored(self, trip: Trip, lease: KvLease) -> None:
        patience = trip.means.deadlines.signal
        with self.telemetry.expect(trip.hand_off.id, trip.journey.sequences.prompts) as gate:
            await self._prefill(trip, lease)
            try:
                await asyncio.wait_for(gate.opened.wait(), patience)
            except TimeoutError:
                self.missed.add(
                    "no_report",
                    f"{trip.hand_off.prefill_engine.label} did not report its KV stored in "
                    f"{patience:g} s, so the decoder may prefill again; check that "
                    "its LMCACHE_REQUEST_TELEMETRY_ENDPOINT reaches our --telemetry-port",
                )

    async def _together(self, trip: Trip) -> Reply | Ending:
        connector, hand_off = self.connector, trip.hand_off
        with contextlib.ExitStack() as prefills:
            reservation = prefills.enter_context(await self._reserve_prefiller(trip))
            try:
                await self._introduce(trip, reservation)
                params, trip.is_decoder_waiting = connector.prefill_params(hand_off), True
                return await _overlap(
                    trip,
                    connector.decode_params(hand_off),
                    lambda lease: trip.prefill(reservation, params, lease),
                    prefills,
                )
            except (Failure, Unusable) as error:
                if isinstance(error, Unusable) or error.cause is not Cause.FINAL:
                    self.bootstraps.forget(reservation.member.endpoint)
                raise

    async def _decode_first(self, trip: Trip) -> Reply | Ending:
        hand_off, decoder = trip.hand_off, trip.hand_off.decoder.endpoint
        address = await self.callbacks.address_for(decoder)
        silence = f"{decoder.label} did not call back at {address.url}"
        patience = trip.means.deadlines.signal

        async def prefill_when_called(lease: KvLease) -> None:
            try:
                hand_off.callback = await asyncio.wait_for(asyncio.shield(called), patience)
            except TimeoutError:
                advice = "if it cannot reach us there, set --advertise"
                message = f"{silence} in {patience:g} s; {advice}"
                raise ProxyError(504, message, cause=Cause.SILENT) from None
            trip.is_decoder_waiting = True
            await self._prefill_on_any(trip, lease)

        with contextlib.ExitStack() as prefills:
            hand_off.callback_url, called = prefills.enter_context(self.callbacks.expect(address))
            params = self.connector.decode_params(hand_off)
            result = await _overlap(trip, params, prefill_when_called, prefills)
        if not hand_off.prefiller:
            advice = "check its --kv-transfer-config and our --connector"
            self.missed.add("no_callback", f"{silence}, and prefilled for itself; {advice}")
        return result

    async def _prefill_on_any(self, trip: Trip, lease: KvLease) -> None:
        """Any prefiller can fill the blocks that the decoder has named."""
        while True:
            try:
                return await self._prefill(trip, lease)
            except Failure as failure:
                # One that has only gone silent could write into them later, when they are reused.
                if lease.outcome or failure.status == 504:
                    raise
                if not await self.retrying.may_retry(trip.journey, failure):
                    failure.cause = Cause.FINAL
                    raise

    async def _prefill(
        self, trip: Trip, lease: KvLease, on_client_left: Callable[[Leg], None] | None = None
    ) -> None:
        with await self._reserve_prefiller(trip) as reservation:
            if self.order is not HandoffMode.DECODE_FIRST:
                trip.check_decoder()
            await self._introduce(trip, reservation)
            params = self.connector.prefill_params(trip.hand_off)
            await trip.prefill(reservation, params, lease, on_client_left)

    async def _reserve_prefiller(self, trip: Trip) -> Reservation:
        demand = trip.demand_on_prefiller(self.prefillers.pool.policy.reads_prefixes)
        return await trip.journey.wait_in(self.prefillers, demand)

    async def _introduce(self, trip: Trip, reservation: Reservation) -> None:
        """Settle all that depends on which prefiller it is."""
        connector, hand_off, prefiller = self.connector, trip.hand_off, reservation.member
        hand_off.prefiller, hand_off.prefill_rank = prefiller, prefiller.dp_rank
        hand_off.prefill_number = reservation.number
        if connector.needs_bootstrap:
            [address] = connector.side_channels(prefiller.endpoint)
            with attributed_to(prefiller):
                hand_off.bootstrap = await self.bootstraps.query(prefiller.endpoint, address)
        hand_off.prefill_rank = connector.prefill_rank(hand_off)
        if self.order is not HandoffMode.DECODE_FIRST:
            trip.exchange.id = trip.journey.exchange.id = connector.request_id(hand_off).encode()


async def _overlap(
    trip: Trip,
    params: KvParams,
    prefill: Callable[[KvLease], Coroutine[None, None, None]],
    prefills: contextlib.ExitStack,
) -> Reply | Ending:
    """Open the decode leg, and start the prefill, which takes over what `prefills` holds."""
    lease = trip.means.leases.begin()
    with attributed_to(trip.hand_off.decoder):
        try:
            offer = await trip.open_decode(params, lease)
        except BaseException:
            trip.means.leases.end(lease, Outcome.VOID)
            raise
        with offer.leg:
            overlap, held = Overlap(trip, lease, offer, prefill(lease)), prefills.pop_all()
            overlap.prefilling.add_done_callback(lambda _: held.close())
            return await overlap.relay()


def _end_without_offer(trip: Trip, lease: KvLease, error: BaseException) -> None:
    """A prefill that was refused, or never sent, holds nothing. Any other may have finished."""
    holds_nothing = not lease.may_be_held or (
        isinstance(error, Failure) and (error.refusal or error.cause in (Cause.UNSENT, Cause.LOCAL))
    )
    why = for_log(error) if isinstance(error, ProxyError) else "its prefill could not be used"
    trip.means.leases.end(lease, Outcome.VOID if holds_nothing else Outcome.STRANDED, why)
