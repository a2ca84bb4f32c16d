"""Taking members out of a running front door, and putting them in."""

from pd_proxy.discovery.membership import MOST_ENDPOINTS, Membership
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.spec import EndpointSpec
from registry.address import Address


class Admin:
    """Carries out what operators ask on the /instances routes."""

    def __init__(self, membership: Membership) -> None:
        self.pools = {pool.role: pool for pool in (membership.prefillers, membership.decoders)}
        self._membership = membership
        self._cordons = membership.cordons
        self._removed_named: dict[Address, tuple[Pool, EndpointSpec]] = {}

    def find(self, address: Address) -> list[Endpoint]:
        return [
            pool.endpoints[address] for pool in self.pools.values() if address in pool.endpoints
        ]

    def is_removed(self, address: Address) -> bool:
        return address in self._cordons.removed

    def why_not_added(self, pool: Pool | None, spec: EndpointSpec) -> str:
        address = spec.address
        for endpoint in self.find(address):
            if pool and pool.role != endpoint.role:
                return f"{address} is a {endpoint.role} member already"
            if spec not in (EndpointSpec(address), endpoint.spec):
                return f"{address} is a member already: remove it first to change its options"
        if self.find(address) or self.is_removed(address) or self._cordons.is_drained(address):
            return ""
        if pool is None:
            return f"{address} is new here, so give its type: prefill or decode"
        return (
            f"there is no room among {pool.role}s" if len(pool.endpoints) >= MOST_ENDPOINTS else ""
        )

    def add(self, pool: Pool | None, spec: EndpointSpec) -> None:
        """Add it, or put it back. One that had registered returns with its next heartbeat."""
        address, is_plain = spec.address, spec == EndpointSpec(spec.address)
        was_cordoned = self.is_removed(address) or self._cordons.is_drained(address)
        if before := self._removed_named.pop(address, None):
            self._membership.add(pool or before[0], before[1] if is_plain else spec, named=True)
        elif pool and not self.find(address) and not (was_cordoned and is_plain):
            self._membership.add(pool, spec, named=True)
        nodes = [node for one in self.find(address) for node in self.group_of(one)]
        if not nodes:
            self._cordons.put_back(address, None)
        for node in nodes:
            self._cordons.put_back(node.address, node.heartbeat)
            self._membership.refresh(node)

    def group_of(self, endpoint: Endpoint) -> list[Endpoint]:
        return self.pools[endpoint.role].group_of(endpoint)

    def drain(self, endpoint: Endpoint) -> None:
        self._cordons.drain(endpoint.address)
        self._membership.refresh(endpoint)

    def remove(self, endpoint: Endpoint) -> None:
        """Take it out of its pool. Its open requests run on."""
        self._cordons.remove(endpoint.address)
        if endpoint.named:
            self._removed_named[endpoint.address] = self.pools[endpoint.role], endpoint.spec
        endpoint.set_named(False)
        self._membership.leave(endpoint, "an operator has removed it")

    def requests_that_need(self, endpoint: Endpoint) -> int:
        """Count its open requests from all front doors. A group's requests need all its nodes."""
        count = 0
        for node in self.group_of(endpoint):
            count += sum(member.in_flight + member.handoffs for member in node.members)
            count += sum(rank.requests - rank.own_requests for rank in node.ranks)
        return count

    def has_withdrawn(self, endpoint: Endpoint) -> bool:
        """Say whether a DP proxy has confirmed its drain, and so told its other front doors."""
        heartbeats = (node.heartbeat for node in self.group_of(endpoint))
        return not any(said and said.ranks and said.ready for said in heartbeats)
