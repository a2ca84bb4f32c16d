"""The orders in which the two legs can run. The connector says which, and what each leg holds."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from pd_proxy.connectors.base import Connector, Order, Unusable
from pd_proxy.hand_off.bootstrap import Bootstraps
from pd_proxy.hand_off.callbacks import Callbacks
from pd_proxy.hand_off.telemetry import Telemetry
from pd_proxy.hand_off.trip import PrefillRefused, Trip
from pd_proxy.request.legs import KvParams
from proxy_core.errors import ProxyError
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
        except PrefillRefused as refused:
            if trip.streaming:
                raise
            return refused.reply
        except Unusable as error:
            raise ProxyError(502, f"{trip.hand_off.prefill_engine.label} {error}") from None

    async def decode(self, trip: Trip, params: KvParams) -> Reply | Ending:
        async with trip.open_decode(params) as leg:
            trip.expect_output(leg)
            return await trip.answer(leg, await first_output(leg))

    async def _prefill_first(self, trip: Trip) -> Reply | Ending:
        await self._prefill(trip)
        params = self.connector.decode_params(trip.hand_off)
        if params is None and self.connector.needs_decode_params:
            trip.prefill_usage = None
            self.missed.add(
                "no_kv_params",
                f"{trip.hand_off.prefill_engine.label} returned no kv_transfer_params, so the "
                "decoder prefills again; check its --kv-transfer-config and our --connector",
            )
        return await self.decode(trip, params)

    async def _gated(self, trip: Trip) -> Reply | Ending:
        with self.telemetry.expect(trip.hand_off.id, trip.prompts) as gate:
            await self._prefill(trip)
            try:
                await asyncio.wait_for(gate.opened.wait(), trip.deadlines.signal)
            except TimeoutError:
                self.missed.add(
                    "no_report",
                    f"{trip.hand_off.prefill_engine.label} did not report its KV stored in "
                    f"{trip.deadlines.signal:g} s, so the decoder may prefill again; check that "
                    "its LMCACHE_REQUEST_TELEMETRY_ENDPOINT reaches our --telemetry-port",
                )
        return await self.decode(trip, self.connector.decode_params(trip.hand_off))

    async def _together(self, trip: Trip) -> Reply | Ending:
        connector, hand_off = self.connector, trip.hand_off
        with await self.prefillers.reserve(trip.model) as reservation:
            result = None
            try:
                await self._introduce(trip, reservation)
                params = connector.prefill_params(hand_off)
                async with trip.open_decode(connector.decode_params(hand_off)) as leg:
                    result = await _overlap(trip, leg, lambda: trip.prefill(reservation, params))
                return result
            finally:
                if _may_blame_the_hand_off(result, trip):
                    self.bootstraps.forget(reservation.member.engine)

    async def _decode_first(self, trip: Trip) -> Reply | Ending:
        hand_off, decoder = trip.hand_off, trip.hand_off.decoder.engine
        address = await self.callbacks.address_for(decoder)
        silence = f"{decoder.label} did not call back at {address.url}"
        with self.callbacks.expect(address) as (hand_off.callback_url, called):

            async def prefill_when_called() -> None:
                try:
                    hand_off.callback = await asyncio.wait_for(called, trip.deadlines.signal)
                except TimeoutError:
                    advice = "if it cannot reach us there, set --advertise"
                    waited = f"{trip.deadlines.signal:g} s"
                    raise ProxyError(504, f"{silence} in {waited}; {advice}") from None
                await self._prefill(trip)

            async with trip.open_decode(self.connector.decode_params(hand_off)) as leg:
                result = await _overlap(trip, leg, prefill_when_called)
        if not hand_off.prefiller and not _failed(result):
            advice = "check its --kv-transfer-config and our --connector"
            self.missed.add("no_callback", f"{silence}, and prefilled for itself; {advice}")
        return result

    async def _prefill(self, trip: Trip) -> None:
        with await self.prefillers.reserve(trip.model) as reservation:
            await self._introduce(trip, reservation)
            await trip.prefill(reservation, self.connector.prefill_params(trip.hand_off))

    async def _introduce(self, trip: Trip, reservation: Reservation) -> None:
        """Settle all that depends on which prefiller it is."""
        connector, hand_off, prefiller = self.connector, trip.hand_off, reservation.member
        hand_off.prefiller, hand_off.prefill_rank = prefiller, prefiller.dp_rank
        hand_off.prefill_number = reservation.number
        if connector.needs_bootstrap:
            [address] = connector.side_channels(prefiller.engine)
            hand_off.bootstrap = await self.bootstraps.query(prefiller.engine, address)
        hand_off.prefill_rank = connector.prefill_rank(hand_off)
        trip.exchange.id = connector.request_id(hand_off).encode()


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
        leg.clear_deadline()
        if trip.prefill_usage == {} and not prefilling.done() and not _failed(output):
            await asyncio.wait([prefilling], timeout=_PREFILL_REPLY_GRACE)
        return await trip.answer(leg, output)
    finally:
        prefilling.cancel()


def _failed(result: object) -> bool:
    return result is Ending.ERROR or (isinstance(result, Reply) and result.head.status != 200)


def _may_blame_the_hand_off(result: Reply | Ending | None, trip: Trip) -> bool:
    if isinstance(result, Reply):
        return result.head.status >= 500
    return result is Ending.ERROR or not trip.streaming
