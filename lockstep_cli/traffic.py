"""The requests of two tenants, so that a demo cluster has something to show."""

import asyncio
import contextlib
import math
import random
import time
from typing import Any

import aiohttp

CHAT_KEY, BATCH_KEY = "key-of-chat", "key-of-batch"
# With one slot on each of the demo's ranks, a batch job fills them all, and chats must suspend it.
CONFIG = {
    "preempt": True,
    "max-per-rank": 1,
    "tenants": {
        "chat": {"keys": [CHAT_KEY], "priority": "high"},
        "batch": {"keys": [BATCH_KEY], "priority": "low"},
    },
}

_MOST_CHATS = 4
_CHATS_PER_SECOND = 1.5
_TIDE_SECONDS = 40
_JOB_REQUESTS, _JOB_WORKERS = 40, 10
_SECONDS_BETWEEN_JOBS = 6.0
_TIMEOUT = aiohttp.ClientTimeout(total=60)


async def keep_sending(http: aiohttp.ClientSession, url: str) -> None:
    """Send random requests to the proxy at `url` until this task is cancelled."""
    async with asyncio.TaskGroup() as group:
        group.create_task(_keep_chatting(http, f"{url}/v1/chat/completions"))
        group.create_task(_keep_running_jobs(http, f"{url}/v1/completions"))


async def _keep_chatting(http: aiohttp.ClientSession, url: str) -> None:
    room = asyncio.Semaphore(_MOST_CHATS)
    # The chats all begin alike, so that some of their tokens are cached.
    system = {"role": "system", "content": _words(100)}
    async with asyncio.TaskGroup() as group:
        while True:
            await room.acquire()
            body = {
                "messages": [system, {"role": "user", "content": _words(_between(8, 256))}],
                "max_tokens": _between(16, 128),
                "stream": random.random() < 0.8,
            }
            sending = group.create_task(_send(http, url, CHAT_KEY, body))
            sending.add_done_callback(lambda _: room.release())
            tide = 1 + math.sin(time.monotonic() * math.tau / _TIDE_SECONDS) / 2
            await asyncio.sleep(random.expovariate(_CHATS_PER_SECOND * tide))


async def _keep_running_jobs(http: aiohttp.ClientSession, url: str) -> None:
    async def work() -> None:
        for _ in range(_JOB_REQUESTS // _JOB_WORKERS):
            # Only a stream can be suspended.
            body = {"prompt": _words(_between(64, 512)), "max_tokens": _between(128, 320)}
            await _send(http, url, BATCH_KEY, body | {"stream": True})

    while True:
        await asyncio.gather(*(work() for _ in range(_JOB_WORKERS)))
        # Ranks are then empty for a while, which shows their idle requests.
        await asyncio.sleep(_SECONDS_BETWEEN_JOBS)


def _between(least: int, most: int) -> int:
    """Small numbers are the likelier ones, as with real requests."""
    return round(least * math.pow(most / least, random.random()))


def _words(count: int) -> str:
    return " ".join(f"w{random.randrange(1000)}" for _ in range(count))


async def _send(http: aiohttp.ClientSession, url: str, key: str, body: dict[str, Any]) -> None:
    headers = {"Authorization": f"Bearer {key}"}
    # Failures are expected, because the user may drain members. The live page shows them.
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with http.post(url, json=body, headers=headers, timeout=_TIMEOUT) as response:
            await response.read()
