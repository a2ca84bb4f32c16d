"""What to tell each DP proxy, until its heartbeats show that it follows the cordons. No I/O."""

from collections.abc import Callable

from proxy_core.endpoints.lifecycle import State
from registry.address import Address
from registry.messages import Heartbeat, NodeCommand, RankCommand


class Commands:
    """A drain is told for as long as it lasts. Only the other commands need remembering."""

    def __init__(self) -> None:
        self._putting_back: set[Address] = set()
        self._for_ranks: dict[Address, dict[Address, NodeCommand]] = {}  # that are independent
        self._may_send: Callable[[], bool] = lambda: True

    def send_only_if(self, may_send: Callable[[], bool]) -> None:
        self._may_send = may_send

    def put_back(self, node: Address) -> None:
        self._putting_back.add(node)

    def keep_out(self, node: Address) -> None:
        self._putting_back.discard(node)

    def tell_rank(self, node: Address, rank: Address, command: NodeCommand) -> None:
        self._for_ranks.setdefault(node, {})[rank] = command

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
            self._putting_back.discard(address)

    def due(self, heartbeat: Heartbeat, is_drained: bool) -> list[NodeCommand | RankCommand]:
        if not self._may_send():
            return []
        address = heartbeat.http_address
        commands: list[NodeCommand | RankCommand] = []
        # Only a DP proxy lists ranks, or reads commands.
        if heartbeat.ranks or heartbeat.drained:
            if address in self._putting_back:
                commands.append(NodeCommand.RESUME)
            elif is_drained and not heartbeat.drained:
                commands.append(NodeCommand.DRAIN)
        pending = self._for_ranks.get(address, {})
        return commands + [RankCommand(command, rank) for rank, command in pending.items()]
