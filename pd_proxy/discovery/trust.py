"""How far each member's address is trusted, which decides who gets the engines' key. No I/O."""

from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.pool import Pool
from registry.address import Address
from registry.hosts import Trust


class TrustTable:
    """Trust in an address only rises. It lasts until `forget`, since open requests need the key."""

    def __init__(self, *pools: Pool) -> None:
        self._pools = pools
        self._trust: dict[Address, Trust] = {}
        self._with_key: set[Endpoint] = set()  # these have registered with the cluster key

    def of(self, address: Address) -> Trust:
        for pool in self._pools:
            if (endpoint := pool.endpoints.get(address)) and endpoint.named:
                return Trust.OURS
        return self._trust.get(address, Trust.NONE)

    def has_key(self, endpoint: Endpoint) -> bool:
        return endpoint in self._with_key

    def hosts(self, with_keyed: bool) -> list[str]:
        """Return the hosts of the named members, and perhaps of those that have shown the key."""
        specs = [one.spec for pool in self._pools for one in pool.endpoints.values() if one.named]
        named = [at.host for spec in specs for at in (spec.address, spec.kv_address) if at]
        return named + [one.address.host for one in self._with_key] if with_keyed else named

    def raise_to(self, endpoint: Endpoint, trust: Trust) -> None:
        self._trust[endpoint.address] = max(trust, self._trust.get(endpoint.address, Trust.NONE))
        if trust is Trust.KEYED:
            self._with_key.add(endpoint)

    def end_registration(self, endpoint: Endpoint) -> None:
        self._with_key.discard(endpoint)

    def forget(self, address: Address) -> None:
        """The address is no longer probed for one that has left. A member may have it by now."""
        if not any(address in pool.endpoints for pool in self._pools):
            self._trust.pop(address, None)
