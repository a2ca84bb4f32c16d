"""Work that keeps a DP proxy's main loop busy, and reaches no rank."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator

from lockstep_cli.local_cluster import LocalCluster, Service

_CLIENTS_OF_EACH_KIND = 2
_CONVERSATION = json.dumps({"messages": [{"role": "user", "content": "word " * 200}] * 100})
# The proxy reads and checks such a request, and refuses it only when it comes to choose a rank.
_FOR_NO_RANK = {"content-type": "application/json", "x-lockstep-require-rank": "nowhere:1"}


@contextlib.asynccontextmanager
async def flooding(cluster: LocalCluster, node: Service) -> AsyncIterator[None]:
    """Send chats of 100 KB, and scrape the metrics, as fast as the proxy answers."""

    async def chat() -> None:
        url, body = f"{node.url}/v1/chat/completions", _CONVERSATION.encode()
        while True:
            async with cluster.http.post(url, data=body, headers=_FOR_NO_RANK) as response:
                if b"nowhere:1" not in (reply := await response.read()):
                    raise RuntimeError(f"unexpected reply: {reply[-300:]!r}")

    async def scrape() -> None:
        # Writing this page is milliseconds of Python, in which the main loop never lets the GIL go.
        while True:
            async with cluster.http.get(f"{node.url}/metrics", raise_for_status=True) as response:
                await response.read()

    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(job()) for job in (chat, scrape) * _CLIENTS_OF_EACH_KIND]
        yield
        for client in clients:
            client.cancel()
