"""Which addresses an operator has drained or removed. This is agreed state. No I/O.

A front door tells a DP proxy that it is drained, and the DP proxy then tells all its front doors.
An operator can put it back through any of them. So a drain ends when the same process that
confirmed it reports that it is no longer drained. A DP proxy that restarts forgets the drain, and
is told again.
"""

from collections.abc import Iterable, Mapping

from registry.address import Address
from registry.messages import Heartbeat


class Cordons:
    """These last whatever becomes of the members at those addresses."""

    def __init__(self) -> None:
        # Each drained address, with the incarnation of the process that has confirmed the drain.
        self._drained: dict[Address, str] = {}
        self._removed: set[Address] = set()

    def drains(self) -> dict[Address, str]:
        return dict(self._drained)

    def removals(self) -> frozenset[Address]:
        return frozenset(self._removed)

    def is_drained(self, address: Address) -> bool:
        return address in self._drained

    def is_removed(self, address: Address) -> bool:
        return address in self._removed

    def restore(self, drains: Mapping[Address, str], removals: Iterable[Address]) -> None:
        self._drained, self._removed = dict(drains), set(removals)

    def drain(self, address: Address) -> None:
        self._drained.setdefault(address, "")

    def end_drain(self, address: Address) -> None:
        self._drained.pop(address, None)

    def remove(self, address: Address) -> None:
        self._removed.add(address)

    def readmit(self, address: Address) -> None:
        self._removed.discard(address)

    def hear(self, heartbeat: Heartbeat) -> None:
        address = heartbeat.http_address
        if address not in self._drained:
            return
        if heartbeat.drained:
            self._drained[address] = heartbeat.incarnation
        elif heartbeat.incarnation and self._drained[address] == heartbeat.incarnation:
            self.end_drain(address)
