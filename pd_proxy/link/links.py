"""A link to each member whose heartbeat offers one."""

from pd_proxy.link.client import LinkClient
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.link.records import VERSION
from registry import sockets
from registry.access import ClusterKey
from registry.address import Address


class Links:
    def __init__(self, context: sockets.Context, key: ClusterKey | None) -> None:
        self._key = key
        self._context = context
        self._clients: list[LinkClient] = []  # with the retired ones that still carry requests

    def follow(self, endpoint: Endpoint) -> None:
        """Make the engine's link match its latest heartbeat, or its lack of one."""
        heartbeat, wanted = endpoint.heartbeat, None
        # Without a key the link is not encrypted, and must not take over from HTTPS.
        offer = heartbeat.link if heartbeat and (self._key or not endpoint.address.tls) else None
        if heartbeat and offer and offer.version == VERSION:
            wanted = Address(endpoint.address.host, offer.port), heartbeat.incarnation
        if endpoint.link:
            if (endpoint.link.address, endpoint.link.incarnation) == wanted:
                return
            endpoint.link.retire()
            endpoint.link = None
        if wanted:
            endpoint.link = link = LinkClient(self._context, self._key, *wanted, endpoint.label)
            self._clients = [*(client for client in self._clients if not client.closed), link]

    def close(self) -> None:
        for client in self._clients:
            client.close()
