"""Relaying a decode leg while its prefill still runs.

A decoder that waits for KV keeps its blocks until the prefiller has sent it, even if the request is
aborted meanwhile. So the prefill runs to its end unless we know that no decoder is waiting.
"""

import asyncio
import math
from collections.abc import Coroutine

from pd_proxy.kv import release
from pd_proxy.kv.lease import KvLease, Outcome
from pd_proxy.kv.lease_watch import Offer
from pd_proxy.request.attempt import Trip
from proxy_core.errors import Cause, ProxyError
from proxy_core.http.events import Ending
from proxy_core.http.messages import Reply
from proxy_core.relay.sink import first_output

# KV can reach the decoder just before the prefiller's reply, with its `usage`, reaches us.
_PREFILL_REPLY_GRACE = 0.1


class Overlap:
    """One attempt's open decode leg, and the task that prefills for it."""

    def __init__(
        self, trip: Trip, lease: KvLease, offer: Offer, prefill: Coroutine[None, None, None]
    ) -> None:
        self._trip = trip
        self._lease = lease
        self._offer = offer
        self.prefilling = asyncio.create_task(prefill)
        self.prefilling.add_done_callback(self._prefill_ended)
        self._has_output = self._has_prefill_failed = False

    async def relay(self) -> Reply | Ending:
        trip, leg, prefilling = self._trip, self._offer.leg, self.prefilling
        try:
            output = await first_output(leg)
        except asyncio.CancelledError:
            if self._leave_running(has_client_left=True):
                leg.hand_over()
            raise
        except ProxyError as error:
            if error.cause is Cause.UNSENT:
                self._stop()
            else:
                self._leave_running(has_client_left=False)
            raise
        self._has_output = True
        leg.set_deadline(math.inf)
        try:
            trip.accept(output, self._lease, self._offer)
            if trip.prefill_usage == {} and not prefilling.done():
                await asyncio.wait([prefilling], timeout=_PREFILL_REPLY_GRACE)
            return await trip.answer(leg, output)
        finally:
            self._stop()

    def _prefill_ended(self, prefilling: asyncio.Task[None]) -> None:
        error = None if prefilling.cancelled() else prefilling.exception()
        if isinstance(error, Exception) and not isinstance(error, ProxyError):
            error = ProxyError.internal(error)
        # A decoder that has output has had its KV, whatever became of the prefiller after that.
        if self._has_output or prefilling.cancelled():
            return
        if isinstance(error, ProxyError):
            self._has_prefill_failed = True
            self._offer.leg.fail(error)
        else:
            self._trip.expect_output(self._offer.leg)

    def _stop(self) -> None:
        """No decoder waits any more."""
        self.prefilling.cancel()
        outcome = Outcome.STRANDED if self._lease.may_be_held else Outcome.VOID
        self._trip.means.leases.end(self._lease, outcome, "its decoder refused the request")

    def _leave_running(self, has_client_left: bool) -> bool:
        why, size = "one of its two legs failed", self._trip.exchange.body.size
        work = self._see_through(has_client_left)
        if not (is_running := self._trip.means.releaser.take_over(self._lease, work, why, size)):
            self.prefilling.cancel()
        return is_running

    async def _see_through(self, has_client_left: bool) -> None:
        trip, leg, prefilling = self._trip, self._offer.leg, self.prefilling
        try:
            if has_client_left:
                with leg:
                    await release.linger(leg)
            if not trip.is_decoder_waiting:
                # It may have taken its blocks just before the leg closed.
                await asyncio.wait([prefilling], timeout=release.LINGER)
            if trip.is_decoder_waiting:
                await asyncio.wait([prefilling])
        finally:
            prefilling.cancel()
        if has_client_left and not self._has_prefill_failed:
            outcome = Outcome.RELEASED if trip.is_decoder_waiting else Outcome.VOID
            trip.means.leases.end(self._lease, outcome)
