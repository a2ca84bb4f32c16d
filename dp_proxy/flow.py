"""The way of one request through a node: to one rank, with its id and body as they came."""

from dp_proxy.group import Group
from dp_proxy.step_sync.monitor import Monitor
from proxy_core.errors import ProxyError
from proxy_core.exchange import Exchange
from proxy_core.relay.events import Ending
from proxy_core.relay.http import Reply
from proxy_core.relay.sink import Sink, relay
from proxy_core.upstream import Upstream


class DecodeOnRank:
    def __init__(self, group: Group, monitor: Monitor, upstream: Upstream) -> None:
        self._group = group
        self._monitor = monitor
        self._upstream = upstream

    async def __call__(self, exchange: Exchange, sink: Sink) -> Reply | Ending:
        if reason := self._group.why_not_whole():
            raise ProxyError(503, reason)
        with self._group.pool.reserve() as rank:
            if rank.in_flight == 1:
                self._monitor.set_busy(rank.engine.address, True)
            try:
                async with self._upstream.leg(rank, exchange, exchange.body.whole()) as leg:
                    return await relay(leg, sink)
            finally:
                if rank.in_flight == 1:
                    self._monitor.set_busy(rank.engine.address, False)
