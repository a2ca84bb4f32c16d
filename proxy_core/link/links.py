"""A link to each member whose heartbeat offers one."""

import asyncio
import logging

from proxy_core.link.client import LinkClient
from proxy_core.link.records import VERSION
from proxy_core.members.engine import Engine
from registry import sockets
from registry.address import Address

log = logging.getLogger(__name__)

_PATIENCE = 5.0


class Links:
    def __init__(self, context: sockets.Context) -> None:
        self._context = context
        self._clients: list[LinkClient] = []  # with the retired ones that still carry requests

    def follow(self, engine: Engine) -> None:
        """Make the engine's link match its latest heartbeat, or its lack of one."""
        heartbeat, wanted = engine.heartbeat, None
        if heartbeat and heartbeat.link and heartbeat.link.version == VERSION:
            wanted = Address(engine.address.host, heartbeat.link.port), heartbeat.incarnation
        if engine.link:
            if (engine.link.address, engine.link.incarnation) == wanted:
                return
            engine.link.retire()
            engine.link = None
        if wanted:
            engine.link = link = LinkClient(self._context, *wanted, engine.label)
            self._clients = [*(client for client in self._clients if not client.closed), link]
            asyncio.get_running_loop().call_later(_PATIENCE, _warn_if_unreached, engine, link)

    def close(self) -> None:
        for client in self._clients:
            client.close()


def _warn_if_unreached(engine: Engine, link: LinkClient) -> None:
    if engine.link is link and not link.ready and not link.closed:
        log.warning(
            "cannot reach the link of %s at port %d, so using HTTP; "
            "give it a --link-port that the network lets through",
            engine.label,
            link.address.port,
        )
