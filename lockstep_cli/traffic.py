"""A light stream of varied requests, so that a demo cluster has something to show."""

import asyncio
import contextlib
import math
import random
import time
from typing import Any

import aiohttp

_MOST_OPEN = 12
_REQUESTS_PER_SECOND = 3.0
_TIDE_SECONDS = 40
_TIMEOUT = aiohttp.ClientTimeout(total=60)


async def keep_sending(http: aiohttp.ClientSession, url: str) -> None:
    """Send random requests to the proxy at `url` until this task is cancelled."""
    rng, room = random.Random(), asyncio.Semaphore(_MOST_OPEN)
    async with asyncio.TaskGroup() as group:
        while True:
            await room.acquire()
            path, body = _make_request(rng)
            sending = group.create_task(_send(http, url + path, body))
            sending.add_done_callback(lambda _: room.release())
            # The rate ebbs and flows, so that ranks are sometimes empty and sometimes all busy.
            tide = 1 + math.sin(time.monotonic() * math.tau / _TIDE_SECONDS) / 2
            await asyncio.sleep(rng.expovariate(_REQUESTS_PER_SECOND * tide))


def _make_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    prompt = " ".join(f"w{rng.randrange(1000)}" for _ in range(round(2 ** rng.uniform(3, 9))))
    body = {"max_tokens": round(2 ** rng.uniform(4, 8)), "stream": rng.random() < 0.8}
    if rng.random() < 0.5:
        return "/v1/completions", body | {"prompt": prompt}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": prompt}]}


async def _send(http: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> None:
    # Failures are expected, because the user may drain members. The live page shows them.
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with http.post(url, json=body, timeout=_TIMEOUT) as response:
            await response.read()
