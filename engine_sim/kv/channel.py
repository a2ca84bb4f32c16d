"""The KV side channel, over which simulated ranks transfer KV to each other."""

import asyncio
import contextlib
import uuid
from collections import Counter
from collections.abc import Coroutine
from typing import Any, TypeVar

import aiohttp
from aiohttp import web

from engine_sim.api.fields import Refusal
from engine_sim.config import Config
from engine_sim.kv.ledger import Ledger, Store
from engine_sim.language import Context

T = TypeVar("T")

_PULL, _PUSH, _LOOK_UP = "/sim/kv/pull", "/sim/kv/push", "/sim/kv/look-up"
_RENEW, _FREE = "/sim/kv/renew", "/sim/kv/free"
_HANDSHAKE, _OUTWAIT = "/sim/kv/handshake", "/sim/kv/outwait"


class Channel:
    """One rank's side channel: it serves the rank's KV, and calls other ranks' side channels."""

    def __init__(
        self, config: Config, port: int, session: aiohttp.ClientSession, stats: Counter[str]
    ) -> None:
        self.config = config
        self.port = port
        self.address = f"{config.host}:{port}"
        self.engine_id = str(uuid.uuid4())
        self.ledger = Ledger(config.kv_lease, stats)
        self.store = Store()
        self._session = session
        self._compatible: set[str] = set()  # the ids of the engines whose handshake has passed
        self._tasks: set[asyncio.Task[Any]] = set()

    def share_with(self, other: "Channel") -> None:
        self.ledger, self.store = other.ledger, other.store

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(_HANDSHAKE, self._serve_handshake),
            web.post(_PULL, self._serve_pull),
            web.post(_OUTWAIT, self._serve_outwait),
            web.post(_PUSH, self._serve_push),
            web.post(_RENEW, self._serve_renew),
            web.post(_FREE, self._serve_free),
            web.post(_LOOK_UP, self._serve_look_up),
        ]

    async def shake_hands(self, peer: str, engine_id: str) -> None:
        """Fail the request unless the peer has our weights, as NIXL's compatibility hash does."""
        if engine_id not in self._compatible:
            if await self.call(f"http://{peer}{_HANDSHAKE}") != self.config.weights:
                raise Refusal("Internal server error", status=500)
            self._compatible.add(engine_id)

    async def pull(
        self, peer: str, key: str, wait: float | None = 0, deadline: float | None = None
    ) -> Context | None:
        """Read KV. With the `deadline` of its first lease, fail rather than read it too late."""
        context: Context | None = await self.call(
            f"http://{peer}{_PULL}", {"key": key, "wait": wait, "deadline": deadline}
        )
        return context

    async def outwait(self, peer: str, key: str) -> None:
        """Wait until the peer no longer holds this KV."""
        await self.call(f"http://{peer}{_OUTWAIT}", key)

    async def push(self, peer: str, key: str, context: Context) -> None:
        await self.call(f"http://{peer}{_PUSH}", {"key": key, "context": context})

    async def renew(self, peer: str, keys: list[str]) -> None:
        await self.tell(f"http://{peer}{_RENEW}", keys)

    async def free(self, peer: str, key: str, wait: float = 0) -> None:
        await self.tell(f"http://{peer}{_FREE}", {"key": key, "wait": wait})

    async def tell(self, url: str, message: object) -> None:
        """Send a message and ignore any failure, because real engines do not read the answer."""
        with contextlib.suppress(Refusal):
            await self.call(url, message)

    async def look_up(self, peer: str, key: str) -> Context | None:
        context: Context | None = await self.call(f"http://{peer}{_LOOK_UP}", key)
        return context

    async def call(self, url: str, message: object = None) -> Any:
        """POST `message`, or GET if it is None. As in vLLM, a failed call fails the request."""
        method = "GET" if message is None else "POST"
        try:
            async with self._session.request(method, url, json=message) as response:
                response.raise_for_status()
                return await response.json()
        except (aiohttp.ClientError, TimeoutError):
            raise Refusal("Internal server error", status=500) from None

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _serve_handshake(self, request: web.Request) -> web.Response:
        return web.json_response(self.config.weights)

    async def _serve_pull(self, request: web.Request) -> web.Response:
        asked = await request.json()
        # A real decoder works this out by itself, from the two clocks and its own renewals.
        is_late = (
            asked["deadline"] is not None and asyncio.get_running_loop().time() >= asked["deadline"]
        )
        if is_late and asked["key"] not in self.ledger:
            raise web.HTTPGone
        return web.json_response(await self.ledger.take(asked["key"], asked["wait"]))

    async def _serve_outwait(self, request: web.Request) -> web.Response:
        await self.ledger.until_gone(await request.json())
        return web.json_response(None)

    async def _serve_push(self, request: web.Request) -> web.Response:
        pushed = await request.json()
        self.ledger.hold(pushed["key"], pushed["context"])
        return web.json_response(None)

    async def _serve_renew(self, request: web.Request) -> web.Response:
        for key in await request.json():
            self.ledger.renew(key)
        return web.json_response(None)

    async def _serve_free(self, request: web.Request) -> web.Response:
        asked = await request.json()
        await self.ledger.until_held(asked["key"], asked["wait"])
        self.ledger.be_notified(asked["key"])
        return web.json_response(None)

    async def _serve_look_up(self, request: web.Request) -> web.Response:
        return web.json_response(self.store.get(await request.json()))


def bootstrap_route(channels: list[Channel]) -> web.RouteDef:
    """Return the route of Mooncake's bootstrap server, which lists an engine's ranks."""

    async def query(request: web.Request) -> web.Response:
        return web.json_response(
            {
                rank: {"engine_id": one.engine_id, "worker_addr": {0: {0: f"tcp://{one.address}"}}}
                for rank, one in enumerate(channels)
            }
        )

    return web.get("/query", query)
