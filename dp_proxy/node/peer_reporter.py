"""Keeping the other nodes of the group informed of this node's state."""

import asyncio
import functools

from dp_proxy.node.peer_group import PeerGroup
from dp_proxy.node.readiness import Readiness
from dp_proxy.step_sync.monitor import Monitor
from dp_proxy.step_sync.peer_messages import PeerState
from proxy_core.exchange.exchanges import Exchanges
from registry.address import Address
from registry.messages import GroupOffer

_LOOK_AT_REQUESTS = 0.1


class PeerReporter:
    """Builds this node's `PeerState`, and hands each change to the monitor thread to send."""

    def __init__(
        self,
        offer: GroupOffer,
        peer_group: PeerGroup,
        incarnation: str,
        readiness: Readiness,
        exchanges: Exchanges,
        monitor: Monitor,
    ) -> None:
        self.offer = offer
        self._describe = functools.partial(
            PeerState, offer.name, peer_group.nodes, port=offer.port, incarnation=incarnation
        )
        self._peer_group = peer_group
        self._readiness = readiness
        self._exchanges = exchanges
        self._monitor = monitor
        self._own_address: Address | None = None
        self._told: PeerState | None = None

    def learn_address(self, own_address: Address) -> None:
        """Note our address. With a wildcard --host, we learn it only on reaching a PD proxy."""
        if not self._own_address and not own_address.is_wildcard:
            self._own_address = own_address
            self.tell()

    def tell(self) -> None:
        if not self._own_address:
            return
        readiness = self._readiness
        peer_state = self._describe(
            str(self._own_address),
            fault=readiness.own_fault() or self._peer_group.why_cut_off(),
            draining=readiness.draining or readiness.drained,
            drained=bool(readiness.why_not_serving()) and not self._exchanges.in_flight,
        )
        if peer_state != self._told:
            self._told = peer_state
            self._monitor.tell_peers(peer_state)

    async def run(self) -> None:
        """Poll for changes, because the end of the last open request raises no event."""
        while True:
            self.tell()
            await asyncio.sleep(_LOOK_AT_REQUESTS)
