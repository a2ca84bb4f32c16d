"""Freeing KV that no decode will collect.

No route does that. A prefiller lets go when a decoder has pulled the KV, so we have one do so,
for a single token.
"""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Coroutine
from dataclasses import dataclass

from pd_proxy.connectors.base import Connector, HandOff, Unusable
from pd_proxy.recovery.failure import Failure
from pd_proxy.request import legs
from pd_proxy.request.usage import Usage
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange import Exchange
from proxy_core.members.engine import Engine, Member
from proxy_core.members.pool import Pool
from proxy_core.relay import http
from proxy_core.relay.leg import Leg
from proxy_core.relay.sink import first_output
from proxy_core.upstream import Upstream
from registry.tally import Tally

log = logging.getLogger(__name__)

# How long a leg stays open after its client has left, if closing it now could strand KV.
LINGER = 0.4
_WAIT_FOR_A_DECODER = 20.0
_PAUSE = 0.25
_REPLY_TIMEOUT = 30.0
_MOST_AT_ONCE = 1024
# KV is not used in the last third of its lease: a decoder needs time to get to it.
_USABLE_SHARE = 2 / 3


@dataclass(frozen=True, slots=True)
class HeldKv:
    """KV on a prefiller, whose parameters no decoder has seen."""

    exchange: Exchange
    model: str
    hand_off: HandOff
    params: legs.KvParams
    expires: float
    usage: Usage | None = None

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self.expires


class Releaser:
    def __init__(
        self, connector: Connector, lease: float, decoders: Pool, upstream: Upstream
    ) -> None:
        self.released = 0
        self.stranded = Tally(log, "kv")
        self._connector = connector
        self._lease = lease
        self._decoders = decoders
        self._upstream = upstream
        self._tasks: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def expiry(self) -> float:
        """Of KV that was computed just now."""
        return time.monotonic() + self._lease * _USABLE_SHARE

    def release(self, held: HeldKv) -> None:
        if not self._start(self._release(held)):
            self.stranded.add("kv", "too much KV is being released at once; some is left to expire")

    def see_prefill_through(
        self, leg: Leg, exchange: Exchange, model: str, hand_off: HandOff
    ) -> None:
        """A prefill that is about to finish would hold its KV although we have hung up."""
        if self._start(self._after_prefill(leg, exchange, model, hand_off)):
            leg.hand_over()

    def let_decoder_read(self, leg: Leg, sent_at: float) -> None:
        """A decoder frees the KV of a request that is aborted, but only once it has the request."""
        remaining = sent_at + LINGER - time.monotonic()
        if remaining > 0 and self._start(_linger(leg, remaining)):
            leg.hand_over()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _start(self, work: Coroutine[None, None, None]) -> bool:
        if len(self._tasks) >= _MOST_AT_ONCE:
            work.close()
            return False
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return True

    async def _after_prefill(
        self, leg: Leg, exchange: Exchange, model: str, hand_off: HandOff
    ) -> None:
        with contextlib.suppress(TimeoutError, ProxyError, Unusable):
            with leg:
                reply = await asyncio.wait_for(leg.reply(), LINGER)
            if reply.head.status == 200:
                hand_off.prefill_reply = reply.body
                params = self._connector.decode_params(hand_off)
                if params is not None or not self._connector.needs_decode_params:
                    await self._release(HeldKv(exchange, model, hand_off, params, self.expiry()))

    async def _release(self, held: HeldKv) -> None:
        tried: set[Engine] = set()
        give_up_at = min(held.expires, time.monotonic() + _WAIT_FOR_A_DECODER)
        while time.monotonic() < give_up_at:
            if choice := self._collector(held, tried):
                tried.add(choice[0].engine)
                if await self._collect(held, *choice):
                    self.released += 1
                    return
            await asyncio.sleep(_PAUSE)
        self.stranded.add("kv", "no decoder could release a request's KV, so it is left to expire")

    def _collector(self, held: HeldKv, tried: set[Engine]) -> tuple[Member, http.Headers] | None:
        hand_off = held.hand_off
        if self._connector.binds_decode_rank:
            usable = hand_off.decoder.engine.can_serve
            return (hand_off.decoder, hand_off.decode_steering) if usable else None
        if not (decoders := self._decoders.serving(held.model, tried)):
            return None
        decoder = random.choice(decoders)
        return decoder, http.dp_rank_header(decoder.dp_rank)

    async def _collect(self, held: HeldKv, decoder: Member, steering: http.Headers) -> bool:
        """False if the parameters are still unseen, and so may be sent again."""
        body = legs.prefill_body(held.exchange, held.params)
        try:
            leg = await self._upstream.open(
                decoder.engine, held.exchange, body, steering, held.expires
            )
            with leg:
                leg.set_deadline(_REPLY_TIMEOUT, "did not reply")
                reply = await leg.reply()
        except ProxyError as error:
            return error.cause is not Cause.UNSENT
        return (
            reply.head.status == 200 or Failure.of_reply(decoder, reply).cause is not Cause.UNSENT
        )


async def _linger(leg: Leg, seconds: float) -> None:
    with contextlib.suppress(TimeoutError, ProxyError), leg:
        await asyncio.wait_for(first_output(leg), seconds)
