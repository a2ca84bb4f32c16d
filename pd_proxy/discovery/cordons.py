"""Which addresses an operator has drained or removed, whatever their heartbeats say. No I/O.

A PD proxy tells a DP proxy that it is drained, and the DP proxy then tells all its PD proxies. An
operator can put it back through any of them. So a drain ends when the same process that confirmed
it reports that it is no longer drained. A DP proxy that restarts forgets the drain, and is told
again.
"""

from proxy_core.endpoints.lifecycle import State
from proxy_core.status import KeptOut
from registry.address import Address
from registry.messages import Goodbye, Heartbeat, NodeCommand, RankCommand


class Cordons:
    """Remembers operators' drains and removals, and says what to tell each DP proxy."""

    def __init__(self) -> None:
        self.removed: set[Address] = set()
        # Each drained address, with the incarnation of the process that has confirmed the drain.
        self._drained: dict[Address, str] = {}
        self._resuming: set[Address] = set()
        # Each removed address that still sends heartbeats, with the sender's incarnation.
        self._turned_away: dict[Address, str] = {}
        # What to tell a DP proxy about its independent ranks, until its heartbeat shows it done.
        self._for_ranks: dict[Address, dict[Address, NodeCommand]] = {}

    def restore(self, drained: dict[Address, str], removed: set[Address]) -> None:
        self._drained, self.removed = drained, removed

    def drains(self) -> dict[Address, str]:
        return dict(self._drained)

    def tell_rank(self, node: Address, rank: Address, command: NodeCommand) -> None:
        self._for_ranks.setdefault(node, {})[rank] = command

    def drain(self, address: Address) -> None:
        self._drained.setdefault(address, "")
        self._resuming.discard(address)

    def hand_over(self, address: Address) -> None:
        """Forget its drain, which another deployment has taken over."""
        del self._drained[address]

    def remove(self, address: Address) -> None:
        self.removed.add(address)

    def readmit(self, address: Address) -> None:
        self.removed.discard(address)
        self._turned_away.pop(address, None)

    def put_back(self, address: Address, last: Heartbeat | None) -> None:
        self.readmit(address)
        # A needless RESUME would stay pending, and undo the next drain made at any PD proxy.
        if self._drained.pop(address, None) is not None or last is None or last.drained:
            self._resuming.add(address)

    def turn_away(self, message: Heartbeat | Goodbye) -> bool:
        """Note a message from a removed address. Returns whether a new process asks to join."""
        before = self._turned_away.pop(message.http_address, None)
        if isinstance(message, Goodbye):
            return False
        self._turned_away[message.http_address] = message.incarnation
        return before != message.incarnation

    def status(self) -> KeptOut:
        return KeptOut(
            drained=list(map(str, self._drained)),
            removed=sorted(map(str, self.removed)),
            turned_away=sorted(map(str, self._turned_away)),
        )

    def is_drained(self, address: Address) -> bool:
        return address in self._drained

    def hear(self, heartbeat: Heartbeat) -> None:
        address = heartbeat.http_address
        if pending := self._for_ranks.pop(address, None):
            is_drained = {one.address: one.state == State.DRAINED for one in heartbeat.ranks}
            self._for_ranks[address] = {
                rank: command
                for rank, command in pending.items()
                if is_drained.get(str(rank)) is (command is NodeCommand.RESUME)
            }
        if not heartbeat.drained:
            self._resuming.discard(address)
            if heartbeat.incarnation and self._drained.get(address) == heartbeat.incarnation:
                del self._drained[address]
        elif address in self._drained:
            self._drained[address] = heartbeat.incarnation

    def commands_for(self, heartbeat: Heartbeat) -> list[NodeCommand | RankCommand]:
        commands: list[NodeCommand | RankCommand] = []
        if command := self._command_for_node(heartbeat):
            commands.append(command)
        pending = self._for_ranks.get(heartbeat.http_address, {})
        return commands + [RankCommand(command, rank) for rank, command in pending.items()]

    def _command_for_node(self, heartbeat: Heartbeat) -> NodeCommand | None:
        address = heartbeat.http_address
        # Only a DP proxy lists ranks, or reads commands.
        if not (heartbeat.ranks or heartbeat.drained):
            return None
        if address in self._resuming:
            return NodeCommand.RESUME
        return NodeCommand.DRAIN if address in self._drained and not heartbeat.drained else None
