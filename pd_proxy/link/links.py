"""A link to each endpoint whose heartbeat offers one."""

from pd_proxy.link.client import LinkClient
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.link.records import VERSION
from registry import sockets
from registry.access import ClusterKey
from registry.address import Address


class Links:
    """Opens and closes links as heartbeats come and go."""

    def __init__(self, context: sockets.Context, key: ClusterKey | None, is_enabled: bool) -> None:
        self._context = context
        self._key = key
        self._is_enabled = is_enabled
        self._current: dict[Endpoint, LinkClient] = {}
        self._retired: list[LinkClient] = []  # these still carry requests

    def ready(self, endpoint: Endpoint) -> LinkClient | None:
        link = self._current.get(endpoint)
        return link if link and link.ready else None

    def follow(self, endpoint: Endpoint) -> None:
        """Make the endpoint's link match its latest heartbeat, or its lack of one."""
        wanted = self._wanted(endpoint)
        if link := self._current.get(endpoint):
            if (link.address, link.incarnation) == wanted:
                return
            self._current.pop(endpoint).retire()
            self._retired = [one for one in (*self._retired, link) if not one.closed]
        if wanted:
            self._current[endpoint] = LinkClient(self._context, self._key, *wanted, endpoint.label)

    def close(self) -> None:
        for link in (*self._current.values(), *self._retired):
            link.close()

    def _wanted(self, endpoint: Endpoint) -> tuple[Address, str] | None:
        """Return the address and the incarnation that the endpoint's link should have."""
        heartbeat = endpoint.heartbeat
        # Without a key the link is not encrypted, and must not take over from HTTPS.
        is_allowed = self._is_enabled and (self._key or not endpoint.address.tls)
        if is_allowed and heartbeat and heartbeat.link and heartbeat.link.version == VERSION:
            return Address(endpoint.address.host, heartbeat.link.port), heartbeat.incarnation
        return None
