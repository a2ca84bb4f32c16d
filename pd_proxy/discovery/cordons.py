"""Which members an operator has taken out, whatever their heartbeats say. No I/O.

A DP proxy is told that it is drained, and then tells all its front doors. So it can be put back
through any of them: a hold ends when the very process that has confirmed it takes it back. One that
restarts and has forgotten is told again.
"""

from registry.address import Address
from registry.messages import Goodbye, Heartbeat, NodeCommand


class Cordons:
    def __init__(self) -> None:
        self.removed: set[Address] = set()
        self._drained: dict[Address, str] = {}  # with the incarnation that has confirmed it
        self._resuming: set[Address] = set()
        self._turned_away: dict[Address, str] = {}  # with the incarnation that has asked

    def drain(self, address: Address) -> None:
        self._drained.setdefault(address, "")
        self._resuming.discard(address)

    def remove(self, address: Address) -> None:
        self.removed.add(address)

    def put_back(self, address: Address, last: Heartbeat | None) -> None:
        self.removed.discard(address)
        self._turned_away.pop(address, None)
        # An order that waited for no reason would undo the next drain, at any front door.
        if self._drained.pop(address, None) is not None or last is None or last.drained:
            self._resuming.add(address)

    def turn_away(self, message: Heartbeat | Goodbye) -> bool:
        """Note a message from a removed address. Returns whether a new process asks to join."""
        before = self._turned_away.pop(message.http_address, None)
        if isinstance(message, Goodbye):
            return False
        self._turned_away[message.http_address] = message.incarnation
        return before != message.incarnation

    def status(self) -> dict[str, list[str]]:
        return {
            "drained": list(map(str, self._drained)),
            "removed": sorted(map(str, self.removed)),
            "turned_away": sorted(map(str, self._turned_away)),
        }

    def is_drained(self, address: Address) -> bool:
        return address in self._drained

    def hear(self, heartbeat: Heartbeat) -> None:
        address = heartbeat.http_address
        if not heartbeat.drained:
            self._resuming.discard(address)
            if heartbeat.incarnation and self._drained.get(address) == heartbeat.incarnation:
                del self._drained[address]
        elif address in self._drained:
            self._drained[address] = heartbeat.incarnation

    def order_for(self, heartbeat: Heartbeat) -> NodeCommand | None:
        address = heartbeat.http_address
        # Only a DP proxy lists ranks, or reads orders.
        if not (heartbeat.ranks or heartbeat.drained):
            return None
        if address in self._resuming:
            return NodeCommand.RESUME
        return NodeCommand.DRAIN if address in self._drained and not heartbeat.drained else None
