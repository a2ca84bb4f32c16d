"""A link to each member whose heartbeat offers one."""

from proxy_core.link.client import LinkClient
from proxy_core.link.records import VERSION
from proxy_core.members.engine import Engine
from registry import sockets
from registry.access import ClusterKey
from registry.address import Address


class Links:
    def __init__(self, context: sockets.Context, key: ClusterKey | None) -> None:
        self._key = key
        self._context = context
        self._clients: list[LinkClient] = []  # with the retired ones that still carry requests

    def follow(self, engine: Engine) -> None:
        """Make the engine's link match its latest heartbeat, or its lack of one."""
        heartbeat, wanted = engine.heartbeat, None
        # Without a key the link is not encrypted, and must not take over from HTTPS.
        offer = heartbeat.link if heartbeat and (self._key or not engine.address.tls) else None
        if heartbeat and offer and offer.version == VERSION:
            wanted = Address(engine.address.host, offer.port), heartbeat.incarnation
        if engine.link:
            if (engine.link.address, engine.link.incarnation) == wanted:
                return
            engine.link.retire()
            engine.link = None
        if wanted:
            engine.link = link = LinkClient(self._context, self._key, *wanted, engine.label)
            self._clients = [*(client for client in self._clients if not client.closed), link]

    def close(self) -> None:
        for client in self._clients:
            client.close()
