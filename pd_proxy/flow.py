"""The way of one request through the front door: prefill, then decode."""

import logging

from pd_proxy.connectors.base import Connector, UnreadablePrefill
from pd_proxy.prompt import without_steering
from proxy_core.errors import ProxyError
from proxy_core.exchange import Exchange, new_id
from proxy_core.members.engine import Member
from proxy_core.members.pool import Pool
from proxy_core.relay.events import Ending
from proxy_core.relay.http import Parts, Reply
from proxy_core.relay.sink import Sink, relay
from proxy_core.upstream import Upstream
from registry.tally import Tally

log = logging.getLogger(__name__)


class PrefillThenDecode:
    def __init__(
        self, prefillers: Pool, decoders: Pool, connector: Connector, upstream: Upstream
    ) -> None:
        self.local_prefills = Tally(log, "several_sequences", "no_kv_params")
        self._prefillers = prefillers
        self._decoders = decoders
        self._connector = connector
        self._upstream = upstream

    def why_not_serving(self) -> str:
        reasons = (self._prefillers.why_empty(), self._decoders.why_empty())
        return "; ".join(filter(None, reasons))

    async def __call__(self, exchange: Exchange, sink: Sink) -> Reply | Ending:
        # The id joins a request's KV to its decode, so a client must never get to choose it.
        exchange.id = new_id()
        exchange.body = without_steering(exchange.body)
        if reason := self.why_not_serving():
            raise ProxyError(503, reason)
        # The decoder comes first: once KV has been computed, it is on a lease.
        with self._decoders.reserve() as decoder:
            decode_body = await self._prefill(exchange, decoder)
            if isinstance(decode_body, Reply):
                return decode_body
            async with self._upstream.leg(decoder, exchange, decode_body) as leg:
                return await relay(leg, sink)

    async def _prefill(self, exchange: Exchange, decoder: Member) -> Parts | Reply:
        """The body for the decoder, or the prefiller's refusal."""
        connector, body = self._connector, exchange.body
        if not connector.needs_prefiller(body):
            self.local_prefills.counts["several_sequences"] += 1
            return body.whole()
        with self._prefillers.reserve() as prefiller:
            exchange.id = connector.request_id(exchange.id.decode(), prefiller, decoder).encode()
            async with self._upstream.leg(prefiller, exchange, connector.prefill_body(body)) as leg:
                reply = await leg.reply()
        if reply.head.status != 200:
            return reply
        try:
            decode_body = connector.decode_body(body, reply.body)
        except UnreadablePrefill as error:
            raise ProxyError(502, f"{leg.peer} sent a reply that we cannot use: {error}") from None
        if decode_body is None:
            self.local_prefills.add(
                "no_kv_params",
                f"{leg.peer} returned no kv_transfer_params, so the decoder prefills again; "
                "check its --kv-transfer-config and our --connector",
            )
        return decode_body or body.whole()
