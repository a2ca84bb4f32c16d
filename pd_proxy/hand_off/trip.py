"""One sequence's way to its engines: a prefill leg, a decode leg, and what each teaches us."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from pd_proxy.connectors.base import HandOff
from pd_proxy.request import legs, usage
from proxy_core.body import TRUE
from proxy_core.errors import ProxyError
from proxy_core.exchange import Exchange
from proxy_core.members.pool import Reservation
from proxy_core.relay import http
from proxy_core.relay.events import Ending
from proxy_core.relay.http import Reply
from proxy_core.relay.leg import Leg
from proxy_core.relay.sink import Stream, StreamSink
from proxy_core.upstream import Upstream


@dataclasses.dataclass(frozen=True)
class Deadlines:
    prefill: float
    first_token: float
    reply: float
    signal: float


class PrefillRefused(ProxyError):
    """The reply is the client's answer, unless the client's stream has begun."""

    def __init__(self, peer: str, reply: Reply) -> None:
        error = ProxyError.refused(peer, reply.head.status, reply.body)
        super().__init__(error.status, str(error))
        self.reply = reply


@dataclasses.dataclass(slots=True)
class Trip:
    exchange: Exchange
    sink: StreamSink
    model: str
    prompts: int
    hand_off: HandOff
    decode_steering: http.Headers
    upstream: Upstream
    deadlines: Deadlines
    on_prompt_tokens: Callable[[int], None] | None = None
    on_decoding: Callable[[], None] | None = None
    streaming: bool = False  # whether the client has been sent a head
    # None while the decoder's own figures are the true ones.
    prefill_usage: usage.Usage | None = None

    async def prefill(self, reservation: Reservation, params: legs.KvParams) -> None:
        """Run the prefill leg, and free the prefiller for its next prompt."""
        exchange, hand_off = self.exchange, self.hand_off
        body = legs.prefill_body(exchange, params)
        steering = http.dp_rank_header(hand_off.prefill_rank)
        self.prefill_usage = {}
        with reservation:
            async with self.upstream.leg(hand_off.prefill_engine, exchange, body, steering) as leg:
                leg.set_deadline(self.deadlines.prefill, "did not finish the prefill")
                reply = await leg.reply()
        if reply.head.status != 200:
            raise PrefillRefused(leg.peer, reply)
        hand_off.prefill_reply = reply.body
        self.prefill_usage = usage.of_reply(reply.body)

    def open_decode(self, params: legs.KvParams) -> AbstractAsyncContextManager[Leg]:
        engine, body = self.hand_off.decoder.engine, legs.decode_body(self.exchange, params)
        return self.upstream.leg(engine, self.exchange, body, self.decode_steering)

    def expect_output(self, leg: Leg) -> None:
        """From now on the decoder has what it needs."""
        if self.exchange.body.raw("stream") == TRUE:
            leg.set_deadline(self.deadlines.first_token, "sent no token")
        else:
            leg.set_deadline(self.deadlines.reply, "did not reply")

    async def answer(self, leg: Leg, output: Reply | Stream) -> Reply | Ending:
        leg.clear_deadline()
        self.hand_off.prefill_reply = self.hand_off.callback = b""
        if isinstance(output, Reply) and output.head.status != 200:
            return output
        if self.on_decoding:
            self.on_decoding()
        if isinstance(output, Reply):
            return Reply(output.head, usage.edit_reply(output.body, self._correct))
        self.streaming = True
        if self.on_prompt_tokens and self.prefill_usage:
            # A stream need not have any usage of its own.
            self._learn_from(self.prefill_usage)
        return await output.copy_to(
            self.sink, usage.event_editor(self.exchange.path, self._correct)
        )

    def _correct(self, decoders: usage.Usage) -> usage.Usage:
        self._learn_from(decoders)
        if self.prefill_usage is None:
            return decoders
        cached = usage.cached_tokens(self.exchange.path, self.prefill_usage)
        return usage.with_cached_tokens(self.exchange.path, decoders, cached)

    def _learn_from(self, counts: usage.Usage) -> None:
        if self.on_prompt_tokens and (tokens := usage.prompt_tokens(self.exchange.path, counts)):
            self.on_prompt_tokens(tokens)
            self.on_prompt_tokens = None
