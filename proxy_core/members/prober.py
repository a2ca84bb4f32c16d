"""Asking engines, for as long as they are watched, whether they are up and what they serve."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec

from proxy_core.errors import describe
from proxy_core.members.engine import Engine
from proxy_core.members.gauge_reader import keep_reading_gauges
from proxy_core.members.health import State
from proxy_core.relay.http import bearer
from proxy_core.relay.http_client import IDLE_LIMIT, tls_client_context
from registry.address import Address

log = logging.getLogger(__name__)

# An engine that is not up is asked this many times as often, so that it joins promptly.
_EAGERNESS = 4
_INTERVALS_AT_REST = 8
_MODELS_INTERVAL = 30.0
_POST_SECONDS = 30.0
_MAX_ANSWER_BYTES = 2**22


class _ModelList(msgspec.Struct):
    data: list[dict[str, Any]]


@dataclass(slots=True)
class _Watch:
    on_change: Callable[[Engine], None]
    hurry: asyncio.Event = field(default_factory=asyncio.Event)
    next_done: asyncio.Event = field(default_factory=asyncio.Event)
    tasks: list[asyncio.Task[None]] = field(init=False)


class Prober:
    def __init__(self, interval: float, timeout: float, api_key: str) -> None:
        self._interval = interval
        self._timeout = timeout
        self._watches: dict[Engine, _Watch] = {}
        self._refresh: asyncio.Task[None] | None = None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_LIMIT),
            timeout=aiohttp.ClientTimeout(total=timeout),
            headers={name.decode(): value.decode() for name, value in bearer(api_key)},
        )

    def watch(self, engine: Engine, on_change: Callable[[Engine], None]) -> None:
        """`on_change` hears of each new state, and of each probe that finds the engine frozen."""
        watch = self._watches[engine] = _Watch(on_change)
        watch.tasks = [
            asyncio.create_task(self._keep_probing(engine, watch)),
            asyncio.create_task(keep_reading_gauges(engine, self.fetch, self._interval)),
        ]

    def probe_now(self, engine: Engine) -> None:
        if watch := self._watches.get(engine):
            watch.hurry.set()

    async def is_gone(self, engine: Engine) -> bool:
        """Whether the engine has left, or is down by a probe that has not begun yet."""
        if (watch := self._watches.get(engine)) and engine.health.state is State.UP:
            watch.hurry.set()
            await watch.next_done.wait()
        return engine not in self._watches or engine.health.state is not State.UP

    def forget(self, engine: Engine) -> None:
        for task in self._watches.pop(engine).tasks:
            task.cancel()

    async def refresh_models(self) -> None:
        """Bring the lists to at most one probe interval old: adapters are loaded at run time."""
        if not self._refresh or self._refresh.done():
            self._refresh = asyncio.create_task(self._list_stale_models())
        # A DP proxy that asks its ranks must still answer its front door in time.
        await asyncio.wait([self._refresh], timeout=self._timeout / 2)

    async def fetch(self, address: Address, path: str) -> bytes:
        """Another server's answer to a GET. Raises OSError with the reason."""
        with _as_os_errors(self._timeout):
            status, answer = await self._get(address, path)
        if status != 200:
            raise OSError(f"it answered {status}")
        return answer

    async def post(self, address: Address, path: str, key: str) -> tuple[int, bytes]:
        """With no body, and the engines' key unless one is given. Raises OSError."""
        headers = {"authorization": f"Bearer {key}"} if key else None
        options = {"headers": headers, "timeout": aiohttp.ClientTimeout(_POST_SECONDS)}
        with _as_os_errors(_POST_SECONDS):
            return await self._ask("POST", address, path, **options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [task for watch in self._watches.values() for task in watch.tasks]
        tasks += [self._refresh] if self._refresh else []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    async def _keep_probing(self, engine: Engine, watch: _Watch) -> None:
        try:
            while True:
                watch.hurry.clear()
                done, watch.next_done = watch.next_done, asyncio.Event()
                try:
                    await self._probe(engine, watch)
                finally:
                    done.set()
                # A first silence is followed up at once, since a frozen engine still takes work.
                if not engine.health.silences:
                    await self._pause(engine, watch.hurry)
        finally:
            watch.next_done.set()

    async def _pause(self, engine: Engine, hurry: asyncio.Event) -> None:
        is_up = engine.health.state is State.UP
        pause = self._interval if is_up else self._interval / _EAGERNESS
        for _ in range(_INTERVALS_AT_REST if is_up else 1):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await hurry.wait()
            # Resting nodes are looked at together, which wakes the loop once for all of them.
            pause = 1.5 * self._interval - (time.monotonic() + self._interval / 2) % self._interval
            # A link has pings of its own, which show a node's death or freeze.
            is_resting = engine.ready_link and not engine.members[0].in_flight
            if hurry.is_set() or not is_resting:
                return

    async def _probe(self, engine: Engine, watch: _Watch) -> None:
        health = engine.health
        before, reason_before, started = health.state, health.reason, time.monotonic()
        try:
            status, _ = await self._get(engine.address, "/health")
            # The original DP proxy script has no such route. Its 404 is a sign of life.
            if status >= 500:
                raise aiohttp.ClientError(f"/health answered {status}")
        except TimeoutError:
            reason = f"no answer on /health within {self._timeout:g} s"
            health.stayed_silent(reason, tokens_flow=engine.heard_at > started)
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
        elif before is State.STARTING and health.reason != reason_before:
            log.info("waiting for %s: %s", engine.label, health.reason)
        if health.state is not before or health.is_frozen:
            watch.on_change(engine)

    async def _list_stale_models(self) -> None:
        answering = (engine for engine in self._watches if engine.health.state is State.UP)
        stale = [engine for engine in answering if _list_age(engine) > self._interval]
        await asyncio.gather(*map(self._list_models, stale))

    async def _list_models(self, engine: Engine) -> None:
        """An engine that will not say what it serves is used all the same."""
        engine.listed_at = time.monotonic()
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError, RecursionError):
            status, listing = await self._get(engine.address, "/v1/models")
            if status in (401, 403):
                log.warning("%s wants an API key that we lack: set --engine-api-key", engine.label)
            engine.set_models(msgspec.json.decode(listing, type=_ModelList).data)

    async def _get(self, address: Address, path: str) -> tuple[int, bytes]:
        return await self._ask("GET", address, path)

    async def _ask(
        self, method: str, address: Address, path: str, **options: Any
    ) -> tuple[int, bytes]:
        # A probe must trust the same certificates as a request.
        tls = tls_client_context() if address.tls else True
        answer = bytearray()
        async with self._session.request(
            method, address.url + path, allow_redirects=False, ssl=tls, **options
        ) as response:
            async for part in response.content.iter_any():
                answer += part
                if len(answer) > _MAX_ANSWER_BYTES:
                    raise OSError(f"its answer to {path} is over {_MAX_ANSWER_BYTES} bytes")
        return response.status, bytes(answer)


@contextlib.contextmanager
def _as_os_errors(seconds: float) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise OSError(f"no answer within {seconds:g} s") from None
    except aiohttp.ClientError as error:
        raise OSError(describe(error)) from None


def _list_age(engine: Engine) -> float:
    return time.monotonic() - engine.listed_at


def _log_change(engine: Engine) -> None:
    if engine.health.state is State.UP:
        log.info("%s is up", engine.label)
    else:
        log.warning("%s is down: %s", engine.label, engine.health.reason)
