"""A process of clients. It only collects replies while the load lasts, and checks them afterwards.

Its arguments are the file that has its `Plan`, and the file for its `Tries`.
"""

import asyncio
import gc
import itertools
import random
import re
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import aiohttp
import msgspec
import uvloop

from benchmarks.tenants.crowd import mix, replies
from benchmarks.tenants.crowd.storm import Storm
from benchmarks.tenants.crowd.tries import Outcome, Plan, Tries, Try, headers
from lockstep_cli.local_cluster import LOOPBACK

# The defaults of the OpenAI SDK, which itself would take too much of the machine.
_RETRIES, _FIRST_DELAY, _LONGEST_RETRY_AFTER = 2, 0.5, 120
_RETRIED_STATUSES = {408, 409, 429, *range(500, 600)}
_OUTPUT = re.compile(rb'"(?:content|text)":"[^"]|"tool_calls"')
_CHATS_FINISH_WITHIN = 30


class _Clients:
    """Sends requests as an SDK would, and keeps what comes back."""

    def __init__(self, plan: Plan, http: aiohttp.ClientSession) -> None:
        self.replies: list[tuple[Try, list[bytes]]] = []
        self._plan, self._http, self._ports = plan, http, itertools.cycle(plan.ports)

    async def keep_asking(self, tenant: str, numbers: Iterator[int]) -> None:
        for number in numbers:
            await self._ask(tenant, number)

    async def ask_at(self, tenant: str, number: int, offset: float) -> None:
        await asyncio.sleep(self._plan.start + offset - time.time())
        await self._ask(tenant, number)

    async def _ask(self, tenant: str, number: int) -> None:
        ask = mix.ask(tenant, number)
        retries = 0 if tenant == mix.CHAT else _RETRIES
        try:
            async with asyncio.timeout(ask.leaves_after_sending) as patience:
                for count in range(retries + 1):
                    one = Try(f"{tenant}-{number}-{count}", tenant, number, ask.kind, time.time())
                    advice = await self._try(one, ask, patience)
                    if count == retries or (delay := _retry_delay(one, advice, count)) is None:
                        return
                    one.is_retried = True
                    await asyncio.sleep(delay)
        except TimeoutError:
            pass

    async def _try(self, one: Try, ask: mix.Ask, patience: asyncio.Timeout) -> Mapping[str, str]:
        """Fill in `one`, and return the reply's headers."""
        url, body = (
            f"http://{LOOPBACK}:{next(self._ports)}{ask.path}",
            msgspec.json.encode(ask.body),
        )
        self.replies.append((one, pieces := list[bytes]()))
        try:
            async with self._http.post(url, data=body, headers=headers(one)) as response:
                one.status = response.status
                async for piece in response.content.iter_any():
                    pieces.append(piece)
                    if not one.first_token and _OUTPUT.search(piece):
                        one.first_token = time.time()
                        if (more := ask.leaves_after_first_token) is not None:
                            patience.reschedule(asyncio.get_running_loop().time() + more)
            one.outcome = Outcome.WHOLE if one.status == 200 else Outcome.REFUSED
            return response.headers
        except aiohttp.ClientError as error:
            one.outcome = Outcome.BROKEN
            pieces.append(repr(error).encode())
            return {}
        finally:
            one.ended = time.time()


def _retry_delay(one: Try, advice: Mapping[str, str], retries_taken: int) -> float | None:
    """Return None if an SDK would not retry."""
    is_transient = one.status in _RETRIED_STATUSES or not one.status
    asked = float(advice.get("retry-after", 0))
    if asked > _LONGEST_RETRY_AFTER or advice.get("x-should-retry") == "false" or not is_transient:
        return None
    return asked or _FIRST_DELAY * 2.0**retries_taken * random.uniform(0.75, 1)


async def _run(plan: Plan) -> Tries:
    connector, no_timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=no_timeout) as http:
        clients, storm = _Clients(plan, http), Storm(plan.ports[0])
        await asyncio.sleep(plan.start - time.time())
        work = [storm.keep_asking() for _ in range(plan.storm_connections)]
        for tenant, count in plan.open_requests.items():
            numbers = itertools.count()
            work += [clients.keep_asking(tenant, numbers) for _ in range(count)]
        for tenant, arrivals in plan.arrivals.items():
            work += [clients.ask_at(tenant, *arrival) for arrival in arrivals.items()]
        end = plan.end + (_CHATS_FINISH_WITHIN if mix.CHAT in plan.arrivals else 0)
        try:
            async with asyncio.timeout(end - time.time()), asyncio.TaskGroup() as group:
                for one in work:
                    group.create_task(one)
        except TimeoutError:
            pass
    # Checking takes CPU, which the last chats must not have to compete for.
    await asyncio.sleep(plan.end + 1 - time.time())
    return Tries([_judged(*one) for one in clients.replies + storm.replies], storm.refusals)


def _judged(one: Try, pieces: list[bytes]) -> Try:
    reply = b"".join(pieces)
    if one.outcome is Outcome.WHOLE:
        one.outcome = replies.judge(mix.ask(one.tenant, one.number), reply)
    if one.outcome not in (Outcome.WHOLE, Outcome.LEFT):
        one.detail = reply[-300:].decode(errors="replace")
    return one


if __name__ == "__main__":
    plan_file, tries_file = map(Path, sys.argv[1:])
    gc.disable()  # a collection would count as the proxy's delay
    tries = uvloop.run(_run(msgspec.json.decode(plan_file.read_bytes(), type=Plan)))
    tries_file.write_bytes(msgspec.json.encode(tries))
