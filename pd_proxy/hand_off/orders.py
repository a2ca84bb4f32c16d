"""The orders in which the two legs can run. The connector says which, and what each leg holds."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from pd_proxy.connectors.base import Connector, Order, Unusable
from pd_proxy.hand_off.bootstrap import Bootstraps
from pd_proxy.hand_off.callbacks import Callbacks
from pd_proxy.hand_off.telemetry import Telemetry
from pd_proxy.hand_off.trip import Trip
from pd_proxy.recovery.failure import Blaming, Failure
from pd_proxy.recovery.release import HeldKv
from proxy_core.errors import Cause, ProxyError
from proxy_core.members.pool import Reservation
from proxy_core.members.queue import Queue
from proxy_core.relay.events import Ending
from proxy_core.relay.http import Reply
from proxy_core.relay.leg import Leg
from proxy_core.relay.sink import first_output
from registry.tally import Tally

log = logging.getLogger(__name__)

# KV can reach the decoder just before the prefiller's reply, with its `usage`, reaches us.
_PREFILL_REPLY_GRACE = 0.1


@dataclass
class Orders:
    connector: Connector
    order: Order
    prefillers: Queue
    bootstraps: Bootstraps
    callbacks: Callbacks
    telemetry: Telemetry
    # Hand-offs that did not come about, so that the decoder may have computed the prompt.
    missed: Tally = field(
        default_factory=lambda: Tally(log, "no_kv_params", "no_callback", "no_report")
    )

    async def run(self, trip: Trip) -> Reply | Ending:
        try:
            match self.order:
                case Order.PREFILL_FIRST:
                    return await self._prefill_first(trip)
                case Order.GATED:
                    return await self._gated(trip)
                case Order.TOGETHER:
                    return await self._together(trip)
                case Order.DECODE_FIRST:
                    return await self._decode_first(trip)
        except Unusable as unusable:
            assert trip.hand_off.prefiller is not None
            message = f"{trip.hand_off.prefill_engine.label} {unusable}"
            error = ProxyError(502, message, cause=Cause.FAILED)
            raise Failure(error, trip.hand_off.prefiller) from None

    async def _prefill_first(self, trip: Trip) -> Reply | Ending:
        connector, journey, hand_off = self.connector, trip.journey, trip.hand_off
        await self._prefill(trip, holds_kv=connector.kv_lease > 0)
        params = connector.decode_params(hand_off)
        if params is None and connector.needs_decode_params:
            trip.prefill_usage = None
            self.missed.add(
                "no_kv_params",
                f"{hand_off.prefill_engine.label} returned no kv_transfer_params, so the "
                "decoder prefills again; check its --kv-transfer-config and our --connector",
            )
        elif connector.kv_lease:
            expires, model = trip.means.releaser.expiry(), journey.need.model
            journey.held = HeldKv(
                journey.exchange, model, hand_off, params, expires, trip.prefill_usage
            )
        return await trip.decode(params)

    async def _gated(self, trip: Trip) -> Reply | Ending:
        patience = trip.means.deadlines.signal
        with self.telemetry.expect(trip.hand_off.id, trip.journey.sequences.prompts) as gate:
            await self._prefill(trip)
            try:
                await asyncio.wait_for(gate.opened.wait(), patience)
            except TimeoutError:
                self.missed.add(
                    "no_report",
                    f"{trip.hand_off.prefill_engine.label} did not report its KV stored in "
                    f"{patience:g} s, so the decoder may prefill again; check that "
                    "its LMCACHE_REQUEST_TELEMETRY_ENDPOINT reaches our --telemetry-port",
                )
        return await trip.decode(self.connector.decode_params(trip.hand_off))

    async def _together(self, trip: Trip) -> Reply | Ending:
        connector, hand_off = self.connector, trip.hand_off
        with await self._reserve_prefiller(trip) as reservation:
            try:
                await self._introduce(trip, reservation)
                params = connector.prefill_params(hand_off)
                with (
                    Blaming(hand_off.decoder),
                    await trip.open_decode(connector.decode_params(hand_off)) as leg,
                ):
                    return await _overlap(
                        trip, leg, lambda: trip.prefill(reservation, params, False)
                    )
            except (Failure, Unusable) as error:
                if isinstance(error, Unusable) or error.cause is not Cause.FINAL:
                    self.bootstraps.forget(reservation.member.engine)
                raise

    async def _decode_first(self, trip: Trip) -> Reply | Ending:
        hand_off, decoder = trip.hand_off, trip.hand_off.decoder.engine
        address = await self.callbacks.address_for(decoder)
        silence = f"{decoder.label} did not call back at {address.url}"
        patience = trip.means.deadlines.signal
        with self.callbacks.expect(address) as (hand_off.callback_url, called):

            async def prefill_when_called() -> None:
                try:
                    hand_off.callback = await asyncio.wait_for(called, patience)
                except TimeoutError:
                    advice = "if it cannot reach us there, set --advertise"
                    message = f"{silence} in {patience:g} s; {advice}"
                    raise ProxyError(504, message, cause=Cause.SILENT) from None
                await self._prefill(trip)

            params = self.connector.decode_params(hand_off)
            with Blaming(hand_off.decoder), await trip.open_decode(params) as leg:
                result = await _overlap(trip, leg, prefill_when_called)
        if not hand_off.prefiller:
            advice = "check its --kv-transfer-config and our --connector"
            self.missed.add("no_callback", f"{silence}, and prefilled for itself; {advice}")
        return result

    async def _prefill(self, trip: Trip, holds_kv: bool = False) -> None:
        with await self._reserve_prefiller(trip) as reservation:
            if self.order is not Order.DECODE_FIRST:
                trip.check_decoder()
            await self._introduce(trip, reservation)
            await trip.prefill(reservation, self.connector.prefill_params(trip.hand_off), holds_kv)

    async def _reserve_prefiller(self, trip: Trip) -> Reservation:
        demand = trip.demand_on_prefiller(self.prefillers.pool.policy.reads_prefixes)
        return await trip.journey.wait_in(self.prefillers, demand)

    async def _introduce(self, trip: Trip, reservation: Reservation) -> None:
        """Settle all that depends on which prefiller it is."""
        connector, hand_off, prefiller = self.connector, trip.hand_off, reservation.member
        hand_off.prefiller, hand_off.prefill_rank = prefiller, prefiller.dp_rank
        hand_off.prefill_number = reservation.number
        if connector.needs_bootstrap:
            [address] = connector.side_channels(prefiller.engine)
            with Blaming(prefiller):
                hand_off.bootstrap = await self.bootstraps.query(prefiller.engine, address)
        hand_off.prefill_rank = connector.prefill_rank(hand_off)
        trip.journey.exchange.id = connector.request_id(hand_off).encode()


async def _overlap(trip: Trip, leg: Leg, prefill: Callable[[], Awaitable[None]]) -> Reply | Ending:
    """Relay the open decode leg while the prefill runs. Whichever fails first ends the other."""
    has_output = False

    async def prefill_or_end_decode() -> None:
        try:
            await prefill()
        except ProxyError as error:
            leg.fail(error)
        except Exception as error:
            leg.fail(ProxyError.internal(error))
        else:
            if not has_output:
                trip.expect_output(leg)

    prefilling = asyncio.create_task(prefill_or_end_decode())
    try:
        output = await first_output(leg)
        has_output = True
        leg.set_deadline(math.inf)
        is_refusal = isinstance(output, Reply) and output.head.status != 200
        if trip.prefill_usage == {} and not prefilling.done() and not is_refusal:
            await asyncio.wait([prefilling], timeout=_PREFILL_REPLY_GRACE)
        return await trip.answer(leg, output)
    finally:
        prefilling.cancel()
