"""Sending idle requests, over connections that nothing else uses."""

import asyncio
import logging
import uuid
from collections import Counter
from collections.abc import Callable

from dp_proxy.step_sync.rules import Idle
from proxy_core.errors import ProxyError
from proxy_core.relay import http
from proxy_core.relay.http_client import HttpClient
from registry.address import Address
from registry.tally import Tally

log = logging.getLogger(__name__)

_BODY = b'{"prompt":"hi","max_tokens":1,"temperature":0}'
# An original Ascend rank may wait 5 s for KV that an idle request does not have.
_TIMEOUT = 10.0


class IdleSender:
    def __init__(self, api_key: str) -> None:
        self.sent: Counter[Address] = Counter()
        self.faults = Tally(log, "failed")
        self._headers = [http.JSON_CONTENT, *http.bearer(api_key)]
        self._client = HttpClient()
        self._tasks: set[asyncio.Task[None]] = set()

    def send(self, idle: Idle, on_done: Callable[[Idle, bool], None]) -> None:
        self.sent[idle.rank] += 1
        task = asyncio.create_task(self._send(idle, on_done))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._client.close()

    async def _send(self, idle: Idle, on_done: Callable[[Idle, bool], None]) -> None:
        failure = await self._call(idle.rank)
        if failure:
            self.faults.add("failed", f"an idle request failed: {failure}")
        on_done(idle, not failure)

    async def _call(self, rank: Address) -> str:
        """Why the request failed, or "" if it did not."""
        request_id = f"dp_idle_{rank.authority}_{uuid.uuid4().hex}".encode()
        headers = [*self._headers, (http.REQUEST_ID, request_id)]
        call = http.Call(b"/v1/completions", headers, [_BODY])
        try:
            async with asyncio.timeout(_TIMEOUT):
                with await self._client.open(rank, call, f"rank {rank}") as leg:
                    status = (await leg.reply()).head.status
        except ProxyError as error:
            return str(error)
        except TimeoutError:
            return f"rank {rank} did not answer within {_TIMEOUT:g} s"
        return "" if status == 200 else f"rank {rank} answered {status}"
