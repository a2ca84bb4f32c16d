"""Which ranks make up this node's group, and whether it is whole. No I/O.

The group has `size` seats. Ranks that answer take them, in the order in which they came; any
more stand by. A rank that does not answer is kept, however long that lasts, until the group is
whole without it and a newer rank sits in its place.

A rank's port can pass to another server. So an address that was down, or is only remembered, is
in doubt until it registers again, and gives way to ranks that are not.

Independent ranks need no other rank. One of them is enough to serve, and each can be drained.
"""

from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.spec import EndpointSpec
from registry.address import Address

_SPARE_ENTRIES = 256


class LocalRanks:
    """The endpoints of this node's ranks, and which of them have a seat."""

    def __init__(self, size: int, pool: Pool, are_independent: bool) -> None:
        self.size = size
        self.are_independent = are_independent
        self.drained: frozenset[Address] = frozenset()
        self.pool = pool
        self._in_doubt: set[Address] = set()
        self._found_whole: list[Endpoint] | None = None

    @property
    def ranks(self) -> list[Endpoint]:
        return list(self.pool.endpoints.values())

    def register(self, address: Address) -> Endpoint | None:
        """Returns the rank if it is new."""
        self._in_doubt.discard(address)
        known = self.pool.endpoints.get(address)
        if known is None:
            return self.pool.add(EndpointSpec(address), named=False)
        if not known.lifecycle.is_up and not known.named:
            # It has restarted on its old port, which makes it the newest rank.
            self.pool.put_last(known)
        return None

    def one_too_many(self) -> Endpoint | None:
        """Return the rank to forget, if registrations have piled up: the oldest without a seat."""
        if len(self.pool.endpoints) <= self.size + _SPARE_ENTRIES:
            return None
        unseated = (rank for rank in self.ranks if not _is_seated(rank) and not rank.named)
        return next(unseated, None)

    def remove(self, rank: Endpoint) -> None:
        self.pool.remove(rank)
        self._in_doubt.discard(rank.address)

    def doubt(self, address: Address) -> None:
        if not self.pool.endpoints[address].named:
            self._in_doubt.add(address)

    def set_drained(self, drained: frozenset[Address]) -> None:
        self.drained = drained if self.are_independent else frozenset()

    def reseat(self) -> list[Endpoint]:
        """Hand out the seats after a change. Returns the ranks that are forgotten now."""
        free = self.size
        for rank in sorted(self.ranks, key=lambda rank: rank.address in self._in_doubt):
            answers = rank.lifecycle.is_up
            if rank.address in self.drained:
                rank.lifecycle.drained("an operator has drained it")
            elif answers and free < len(rank.members):
                rank.lifecycle.stood_by(self._why_spare(rank, free))
            else:
                rank.lifecycle.activated()
                free -= len(rank.members) if answers else 0
        if free:
            return []
        ranks = self.ranks
        newest_seated = max(i for i, rank in enumerate(ranks) if _is_seated(rank))
        replaced = [r for r in ranks[:newest_seated] if not _is_seated(r) and not r.named]
        for rank in replaced:
            self.remove(rank)
        return replaced

    def why_not_whole(self) -> str:
        """Return "" while every seat is taken."""
        # Every request asks this, and the pool returns the same list until an endpoint changes.
        if (eligible := self.pool.eligible()) is self._found_whole:
            return ""
        # An engine with fewer ranks than its `dp=N` says is whole all the same.
        answering = sum(len(one.members) for one in eligible)
        if mixed := _why_mixed(eligible):
            return mixed
        if answering == self.size:
            self._found_whole = eligible
            return ""
        absences = self.pool.absences() or "the others have not registered"
        return f"{answering} of {self.size} ranks answer ({absences})"

    def why_unable(self) -> str:
        """Return "" while enough ranks answer to serve a request."""
        if self.are_independent and (serving := self.pool.serving()):
            return _why_mixed(serving)
        return self.why_not_whole()

    def _why_spare(self, rank: Endpoint, free: int) -> str:
        if not free:
            return f"the group already has its {self.size} ranks"
        return f"it has {len(rank.members)} ranks, and --dp-size leaves room for {free}"

    def counted_ranks(self) -> list[Address]:
        """The ranks whose steps count. Until the group is whole, any of them may be part of it."""
        if self.are_independent:
            return []
        whole = not self.why_not_whole()
        return [rank.address for rank in self.ranks if _is_seated(rank) or not whole]


def _why_mixed(ranks: list[Endpoint]) -> str:
    """A front door prepares a request for the node, and cannot know which rank will get it."""
    if len(kinds := {(one.family.name, one.traits.role) for one in ranks}) < 2:
        return ""
    names = " and ".join(sorted(f"{family} {role}".strip() for family, role in kinds))
    return f"its ranks are of several kinds, {names}; give each kind a DP proxy of its own"


def _is_seated(rank: Endpoint) -> bool:
    return rank.lifecycle.can_serve
