"""Keeping the other nodes of the group informed of this node's state."""

import asyncio
from dataclasses import dataclass

from dp_proxy.node.node import Node
from dp_proxy.node.peer_group import PeerGroup
from dp_proxy.step_sync.monitor import Monitor
from dp_proxy.step_sync.peer_messages import PeerState
from proxy_core.exchange.exchanges import Exchanges
from registry.address import Address
from registry.messages import GroupOffer

_LOOK_AT_REQUESTS = 0.1


@dataclass
class PeerReporter:
    """Builds this node's `PeerState`, and hands each change to the monitor thread to send."""

    offer: GroupOffer
    node: Node
    peer_group: PeerGroup
    exchanges: Exchanges
    monitor: Monitor
    _own_address: Address | None = None
    _told: PeerState | None = None

    def learn_address(self, own_address: Address) -> None:
        """Note our address. With a wildcard --host, we learn it only on reaching a PD proxy."""
        if not self._own_address and not own_address.is_wildcard:
            self._own_address = own_address
            self.tell()

    def tell(self) -> None:
        if not self._own_address:
            return
        readiness = self.node.readiness
        peer_state = PeerState(
            self.offer.name,
            self.peer_group.nodes,
            str(self._own_address),
            self.offer.port,
            self.node.incarnation,
            fault=readiness.own_fault() or self.peer_group.why_cut_off(),
            draining=readiness.draining or readiness.drained,
            drained=bool(readiness.why_not_serving()) and not self.exchanges.in_flight,
        )
        if peer_state != self._told:
            self._told = peer_state
            self.monitor.tell_peers(peer_state)

    async def run(self) -> None:
        """Poll for changes, because the end of the last open request raises no event."""
        while True:
            self.tell()
            await asyncio.sleep(_LOOK_AT_REQUESTS)
