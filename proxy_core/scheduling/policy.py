"""What a policy is told of a request, and what it is asked."""

from collections.abc import Sequence
from typing import NamedTuple

from proxy_core.scheduling.load import Charge, EndpointLoad, RankLoad


class Demand(NamedTuple):
    """How long the reply will be is not in here: no one knows."""

    tokens: int = 0
    # Only for a policy that `reads_prefixes`:
    hashes: Sequence[int] = ()
    size: int = 0  # of the text that was hashed


class Policy:
    reads_prefixes = False
    # Whether a DP proxy is left to choose among its ranks.
    picks_only_the_node = False

    def __init__(self) -> None:
        self._turns = 0

    def pick(self, nodes: Sequence[EndpointLoad], demand: Demand) -> RankLoad:
        """There are nodes, and each has `choices`. Of equals, the longest unused rank wins."""
        raise NotImplementedError

    def admit(self, nodes: Sequence[EndpointLoad], waiting: Sequence[Demand]) -> int:
        """Which of the waiting requests, oldest first, should have a free slot."""
        return 0

    def charge(self, rank: RankLoad, demand: Demand) -> Charge:
        # Not a cursor: that skips ranks when requests differ in who could take them.
        self._turns += 1
        rank.last_turn = self._turns
        return Charge(rank, demand.tokens)


def open_nodes(nodes: Sequence[EndpointLoad]) -> list[EndpointLoad]:
    """Those that a policy may pick from: the nearly full only if there are no others."""
    return [node for node in nodes if node.has_room] or [node for node in nodes if node.choices]
