"""Which ranks make up this node's group, and whether it is whole. No I/O.

The group has `size` seats. Ranks that answer take them, in the order in which they came; any
more stand by. A rank that does not answer is kept, however long that lasts, until the group is
whole without it and a newer rank sits in its place.

A rank's port can pass to another server. So an address that was down, or is only remembered, is
in doubt until it registers again, and gives way to ranks that are not.
"""

from proxy_core.endpoints.endpoint import Endpoint, EndpointSpec
from proxy_core.endpoints.health import State
from proxy_core.endpoints.pool import Pool
from registry.address import Address

_SPARE_ENTRIES = 256


class LocalRanks:
    def __init__(self, size: int, pool: Pool) -> None:
        self.size = size
        self.pool = pool
        self._in_doubt: set[Address] = set()

    @property
    def ranks(self) -> list[Endpoint]:
        return list(self.pool.endpoints.values())

    def register(self, address: Address) -> Endpoint | None:
        """Returns the rank if it is new."""
        self._in_doubt.discard(address)
        known = self.pool.endpoints.get(address)
        if known is None:
            return self.pool.add(EndpointSpec(address), named=False)
        if known.health.state is not State.UP and not known.named:
            # It has restarted on its old port, which makes it the newest rank.
            self.pool.endpoints[address] = self.pool.endpoints.pop(address)
        return None

    def one_too_many(self) -> Endpoint | None:
        """The rank to forget, if registrations have piled up: the oldest that has no seat."""
        if len(self.pool.endpoints) <= self.size + _SPARE_ENTRIES:
            return None
        unseated = (rank for rank in self.ranks if rank.state is not State.UP and not rank.named)
        return next(unseated, None)

    def remove(self, rank: Endpoint) -> None:
        del self.pool.endpoints[rank.address]
        self._in_doubt.discard(rank.address)

    def doubt(self, address: Address) -> None:
        if not self.pool.endpoints[address].named:
            self._in_doubt.add(address)

    def reseat(self) -> list[Endpoint]:
        """Hand out the seats after a change. Returns the ranks that are forgotten now."""
        free = self.size
        for rank in sorted(self.ranks, key=lambda rank: rank.address in self._in_doubt):
            answers = rank.health.state is State.UP
            spare = answers and free < len(rank.members)
            rank.standby_reason = self._why_spare(rank, free) if spare else ""
            if answers and not spare:
                free -= len(rank.members)
        if free:
            return []
        ranks = self.ranks
        newest_seated = max(i for i, rank in enumerate(ranks) if rank.state is State.UP)
        replaced = [r for r in ranks[:newest_seated] if r.state is not State.UP and not r.named]
        for rank in replaced:
            self.remove(rank)
        return replaced

    def why_not_whole(self) -> str:
        """Empty while every seat is taken."""
        answering = len(self.pool.serving())
        if answering == self.size:
            return ""
        absences = self.pool.absences() or "the others have not registered"
        return f"{answering} of {self.size} ranks answer ({absences})"

    def _why_spare(self, rank: Endpoint, free: int) -> str:
        if not free:
            return f"the group already has its {self.size} ranks"
        return f"it has {len(rank.members)} ranks, and --dp-size leaves room for {free}"

    def counted_ranks(self) -> list[Address]:
        """The ranks whose steps count. Until the group is whole, any of them may be part of it."""
        whole = not self.why_not_whole()
        return [rank.address for rank in self.ranks if rank.state is State.UP or not whole]
