"""Taking members out of a running front door, and putting them in."""

from pd_proxy.cluster import MOST_ENGINES, Cluster
from proxy_core.members.engine import Engine, EngineSpec
from proxy_core.members.pool import Pool
from registry.address import Address


class Steering:
    def __init__(self, cluster: Cluster) -> None:
        self.pools = {pool.role: pool for pool in (cluster.prefillers, cluster.decoders)}
        self._cluster = cluster
        self._holds = cluster.holds
        self._removed_named: dict[Address, tuple[Pool, EngineSpec]] = {}

    def find(self, address: Address) -> list[Engine]:
        return [pool.engines[address] for pool in self.pools.values() if address in pool.engines]

    def is_removed(self, address: Address) -> bool:
        return address in self._holds.removed

    def why_not_added(self, pool: Pool | None, spec: EngineSpec) -> str:
        address = spec.address
        for engine in self.find(address):
            if pool and pool.role != engine.role:
                return f"{address} is a {engine.role} member already"
            if spec not in (EngineSpec(address), engine.spec):
                return f"{address} is a member already: remove it first to change its options"
        if self.find(address) or self.is_removed(address) or self._holds.is_drained(address):
            return ""
        if pool is None:
            return f"{address} is new here, so give its type: prefill or decode"
        return f"there is no room among {pool.role}s" if len(pool.engines) >= MOST_ENGINES else ""

    def add(self, pool: Pool | None, spec: EngineSpec) -> None:
        """Or put it back. One that had registered returns with its next heartbeat."""
        address, is_plain = spec.address, spec == EngineSpec(spec.address)
        was_held = self.is_removed(address) or self._holds.is_drained(address)
        if before := self._removed_named.pop(address, None):
            self._cluster.add(pool or before[0], before[1] if is_plain else spec, named=True)
        elif pool and not self.find(address) and not (was_held and is_plain):
            self._cluster.add(pool, spec, named=True)
        nodes = [node for one in self.find(address) for node in self.group_of(one)]
        if not nodes:
            self._holds.put_back(address, None)
        for node in nodes:
            self._holds.put_back(node.address, node.heartbeat)
            self._cluster.apply_holds(node)

    def group_of(self, engine: Engine) -> list[Engine]:
        return self.pools[engine.role].group_of(engine)

    def drain(self, engine: Engine) -> None:
        self._holds.drain(engine.address)
        self._cluster.apply_holds(engine)

    def remove(self, engine: Engine) -> None:
        """Its open requests run on."""
        self._holds.remove(engine.address)
        if engine.named:
            self._removed_named[engine.address] = self.pools[engine.role], engine.spec
        engine.named = False
        self._cluster.leave(engine, "an operator has removed it")

    def requests_that_need(self, engine: Engine) -> int:
        """From any front door, as far as we know. A group's requests need all its nodes."""
        count = 0
        for node in self.group_of(engine):
            count += sum(member.in_flight + member.hand_offs for member in node.members)
            count += sum(rank.requests - rank.own_requests for rank in node.books.ranks)
        return count

    def has_withdrawn(self, engine: Engine) -> bool:
        """Whether other front doors have been told too, if it is one that can tell them."""
        heartbeats = (node.heartbeat for node in self.group_of(engine))
        return not any(said and said.ranks and said.ready for said in heartbeats)
