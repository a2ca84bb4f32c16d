"""Asking engines, for as long as they are watched, whether they are up and what they serve."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any, Self

import aiohttp
import msgspec

from proxy_core.errors import describe
from proxy_core.members.engine import Engine
from proxy_core.members.health import State
from proxy_core.relay.http import bearer
from proxy_core.relay.http_client import IDLE_LIMIT, tls_client_context

log = logging.getLogger(__name__)

_TIMEOUT = 2.0
# An engine that is not up is asked this many times as often, so that it joins promptly.
_EAGERNESS = 4
_MODELS_INTERVAL = 30.0


class _ModelList(msgspec.Struct):
    data: list[dict[str, Any]]


class Prober:
    def __init__(self, interval: float, api_key: str) -> None:
        self._interval = interval
        self._watches: dict[Engine, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_LIMIT),
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT),
            headers={name.decode(): value.decode() for name, value in bearer(api_key)},
        )

    def watch(self, engine: Engine, on_change: Callable[[Engine], None] | None = None) -> None:
        hurry = asyncio.Event()
        task = asyncio.create_task(self._keep_probing(engine, hurry, on_change))
        self._watches[engine] = task, hurry

    def probe_now(self, engine: Engine) -> None:
        if watch := self._watches.get(engine):
            watch[1].set()

    def forget(self, engine: Engine) -> None:
        self._watches.pop(engine)[0].cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [task for task, _ in self._watches.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    async def _keep_probing(
        self, engine: Engine, hurry: asyncio.Event, on_change: Callable[[Engine], None] | None
    ) -> None:
        health = engine.health
        listed_at = -math.inf
        while True:
            hurry.clear()
            before, reason_before = health.state, health.reason
            try:
                await self._check_health(engine)
            except TimeoutError:
                health.stayed_silent(f"no answer on /health within {_TIMEOUT:g} s")
            except aiohttp.ClientConnectorError as error:
                health.failed(describe(error.os_error))
            except (aiohttp.ClientError, OSError) as error:
                health.failed(describe(error))
            else:
                if before is not State.UP or time.monotonic() - listed_at > _MODELS_INTERVAL:
                    await self._list_models(engine)
                    listed_at = time.monotonic()
                health.answered()
            if health.state is not before:
                _log_change(engine)
                if on_change:
                    on_change(engine)
            elif before is State.STARTING and health.reason != reason_before:
                log.info("waiting for %s: %s", engine.label, health.reason)
            pause = self._interval if health.state is State.UP else self._interval / _EAGERNESS
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await hurry.wait()

    async def _check_health(self, engine: Engine) -> None:
        async with self._get(engine, "/health") as response:
            await response.read()
        # The original DP proxy script has no such route. Its 404 is a sign of life.
        if response.status >= 500:
            raise aiohttp.ClientError(f"/health answered {response.status}")

    async def _list_models(self, engine: Engine) -> None:
        """An engine that will not say what it serves is used all the same."""
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError, RecursionError):
            async with self._get(engine, "/v1/models") as response:
                listing = await response.read()
            if response.status in (401, 403):
                log.warning("%s wants an API key that we lack: set --engine-api-key", engine.label)
            engine.models = msgspec.json.decode(listing, type=_ModelList).data

    def _get(
        self, engine: Engine, path: str
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        # A probe must trust the same certificates as a request.
        tls = tls_client_context() if engine.address.tls else True
        return self._session.get(engine.address.url + path, allow_redirects=False, ssl=tls)


def _log_change(engine: Engine) -> None:
    if engine.health.state is State.UP:
        log.info("%s is up", engine.label)
    else:
        log.warning("%s is down: %s", engine.label, engine.health.reason)
