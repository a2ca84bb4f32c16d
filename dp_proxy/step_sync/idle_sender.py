"""Sending idle requests, over connections that nothing else uses."""

import asyncio
import logging
import random
from collections.abc import Callable

from dp_proxy.step_sync.rank_steps import Idle
from proxy_core.api import COMPLETIONS
from proxy_core.errors import ProxyError
from proxy_core.http import messages as http
from proxy_core.relay.http_client import HttpClient
from proxy_core.relay.leg import Leg
from registry.address import Address
from registry.counter import ThrottledCounter

log = logging.getLogger(__name__)

_TARGET = COMPLETIONS.path.encode()
_ONE_TOKEN = b'{"prompt":"hi","max_tokens":1,"temperature":0}'
_FILLER = b'{"prompt":"hi","max_tokens":%d,"temperature":0,"ignore_eos":true}'
# An original Ascend rank may wait 5 s for KV that an idle request does not have.
_TIMEOUT = 10.0


class IdleSender:
    """Sends idle requests and fillers to the ranks, and reports how each one ends."""

    def __init__(self, api_key: str, may_have_key: Callable[[Address], bool]) -> None:
        self.sent = self.fillers_sent = 0
        self.faults = ThrottledCounter(log, "failed")
        self._key_headers = http.bearer(api_key)
        self._may_have_key = may_have_key
        self._client = HttpClient()
        self._tasks: dict[asyncio.Task[None], Leg | None] = {}  # with its leg, if that left at once
        self._timed: set[Leg] = set()
        self._fillers: dict[Idle, asyncio.Task[None]] = {}

    @property
    def has_open_requests(self) -> bool:
        return bool(self._tasks)

    def send(self, idle: Idle, on_done: Callable[[Idle, bool], None]) -> None:
        call, peer = self._call(idle), f"rank {idle.rank}"
        # On a kept-alive connection, the request leaves at once, without waiting for its task.
        leg = self._client.open_warm(idle.rank, call, peer)
        task = asyncio.create_task(self._see_through(idle, call, peer, leg, on_done))
        self._tasks[task] = leg
        task.add_done_callback(self._forget)
        self.sent += 1
        if idle.tokens > 1:
            self.fillers_sent += 1
            self._fillers[idle] = task

    def tick(self, seconds: float, now: float) -> None:
        """Let time pass for the requests' deadlines. This is cheaper than a timer for each."""
        for leg in self._timed:
            leg.tick(seconds, now)

    def drop(self, filler: Idle) -> None:
        self._fillers.pop(filler).cancel()

    def drop_fillers(self) -> None:
        for filler in list(self._fillers):
            self.drop(filler)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._client.close()

    def _forget(self, task: asyncio.Task[None]) -> None:
        leg = self._tasks.pop(task)
        if not task.cancelled():
            # If the task crashed, the rules would wait for it for ever. Raising stops the thread.
            task.result()
        elif leg:  # a task that is cancelled before it starts does not close its leg
            leg.close()

    def _call(self, idle: Idle) -> http.Call:
        # We avoid `uuid4`, because its system call would hand the GIL to another thread.
        request_id = b"dp_idle_%b_%032x" % (idle.rank.authority.encode(), random.getrandbits(128))
        body = _FILLER % idle.tokens if idle.tokens > 1 else _ONE_TOKEN
        headers = [http.JSON_CONTENT, (http.REQUEST_ID, request_id)]
        if self._key_headers and self._may_have_key(idle.rank):
            headers += self._key_headers
        return http.Call(_TARGET, headers, [body])

    async def _see_through(
        self,
        idle: Idle,
        call: http.Call,
        peer: str,
        leg: Leg | None,
        on_done: Callable[[Idle, bool], None],
    ) -> None:
        try:
            with leg or await self._client.open(idle.rank, call, peer) as leg:
                # A filler has no deadline, because `Fillers` limits its life by counting steps.
                if idle.tokens == 1:
                    leg.set_deadline(_TIMEOUT, "did not answer")
                    self._timed.add(leg)
                status = (await leg.reply()).head.status
            failure = "" if status == 200 else f"{peer} answered {status}"
        except ProxyError as error:
            failure = str(error)
        finally:
            self._timed.discard(leg)
        if failure:
            kind = f"a filler of {idle.tokens} tokens" if idle.tokens > 1 else "an idle request"
            self.faults.add("failed", f"{kind} failed: {failure}")
        self._fillers.pop(idle, None)
        on_done(idle, not failure)
