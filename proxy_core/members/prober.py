"""Asking engines, for as long as they are watched, whether they are up and what they serve."""

import asyncio
import contextlib
import logging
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
from registry.address import Address

log = logging.getLogger(__name__)

_TIMEOUT = 2.0
# An engine that is not up is asked this many times as often, so that it joins promptly.
_EAGERNESS = 4
_MODELS_INTERVAL = 30.0
# Half the timeout, so that a DP proxy that asks its ranks still answers its front door in time.
_REFRESH_WAIT = _TIMEOUT / 2


class _ModelList(msgspec.Struct):
    data: list[dict[str, Any]]


class Prober:
    def __init__(self, interval: float, api_key: str) -> None:
        self._interval = interval
        self._watches: dict[Engine, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._refresh: asyncio.Task[None] | None = None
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

    async def refresh_models(self) -> None:
        """Bring the lists to at most one probe interval old: adapters are loaded at run time."""
        if not self._refresh or self._refresh.done():
            self._refresh = asyncio.create_task(self._list_stale_models())
        await asyncio.wait([self._refresh], timeout=_REFRESH_WAIT)

    async def fetch(self, address: Address, path: str) -> bytes:
        """Another server's answer to a GET. Raises OSError with the reason."""
        try:
            async with self._get(address, path) as response:
                if response.status != 200:
                    raise OSError(f"it answered {response.status}")
                return await response.read()
        except TimeoutError:
            raise OSError(f"no answer within {_TIMEOUT:g} s") from None
        except aiohttp.ClientError as error:
            raise OSError(describe(error)) from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [task for task, _ in self._watches.values()]
        tasks += [self._refresh] if self._refresh else []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    async def _keep_probing(
        self, engine: Engine, hurry: asyncio.Event, on_change: Callable[[Engine], None] | None
    ) -> None:
        health = engine.health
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
                if before is not State.UP or _list_age(engine) > _MODELS_INTERVAL:
                    await self._list_models(engine)
                health.answered()
            if health.state is not before:
                engine.begin_life()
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
        async with self._get(engine.address, "/health") as response:
            await response.read()
        # The original DP proxy script has no such route. Its 404 is a sign of life.
        if response.status >= 500:
            raise aiohttp.ClientError(f"/health answered {response.status}")

    async def _list_stale_models(self) -> None:
        answering = (engine for engine in self._watches if engine.health.state is State.UP)
        stale = [engine for engine in answering if _list_age(engine) > self._interval]
        await asyncio.gather(*map(self._list_models, stale))

    async def _list_models(self, engine: Engine) -> None:
        """An engine that will not say what it serves is used all the same."""
        engine.listed_at = time.monotonic()
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError, RecursionError):
            async with self._get(engine.address, "/v1/models") as response:
                listing = await response.read()
            if response.status in (401, 403):
                log.warning("%s wants an API key that we lack: set --engine-api-key", engine.label)
            engine.set_models(msgspec.json.decode(listing, type=_ModelList).data)

    def _get(
        self, address: Address, path: str
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        # A probe must trust the same certificates as a request.
        tls = tls_client_context() if address.tls else True
        return self._session.get(address.url + path, allow_redirects=False, ssl=tls)


def _list_age(engine: Engine) -> float:
    return time.monotonic() - engine.listed_at


def _log_change(engine: Engine) -> None:
    if engine.health.state is State.UP:
        log.info("%s is up", engine.label)
    else:
        log.warning("%s is down: %s", engine.label, engine.health.reason)
