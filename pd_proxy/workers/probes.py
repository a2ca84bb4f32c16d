"""The supervisor sends each probe once, and gives its outcome to every worker that can use it."""

import asyncio
from collections.abc import Hashable
from typing import NamedTuple

from proxy_core.endpoints.asking import Outcome, Request, new_session, send
from proxy_core.endpoints.rhythm import LONGEST_SHARED
from proxy_core.errors import is_our_shortage
from proxy_core.freezes import OwnFreezes
from proxy_core.http.messages import REQUEST_ID
from proxy_core.tasks import spawn
from registry import clock


class _Sent(NamedTuple):
    at: float
    outcome: asyncio.Task[Outcome | None]


class Probes:
    """Keep `own_freezes` running."""

    def __init__(self) -> None:
        self.own_freezes = OwnFreezes()
        self._session = new_session()
        self._latest: dict[Hashable, _Sent] = {}
        self._open: set[asyncio.Task[Outcome | None]] = set()

    async def outcome_of(self, request: Request, since: float) -> Outcome | None:
        """It is of a request that began at `since` or later. None if a failure may be our fault."""
        # The headers have the key, so no deployment gets what only another's key can get.
        headers = (one for one in request.headers.items() if one[0] != REQUEST_ID.decode())
        key = request.method, request.address, request.path, *headers
        sent = self._latest.get(key)
        if not sent or sent.at < since:
            now = clock.now()
            sent = self._latest[key] = _Sent(now, spawn(self._send(request, key, now)))
            self._open.add(sent.outcome)
            sent.outcome.add_done_callback(self._open.discard)
        return await asyncio.shield(sent.outcome)

    async def close(self) -> None:
        for task in self._open:
            task.cancel()
        await self._session.close()

    async def _send(self, request: Request, key: Hashable, asked_at: float) -> Outcome | None:
        try:
            answer = await send(self._session, request)
        except OSError as error:
            is_ours = is_our_shortage(error.__cause__) or self.own_freezes.any_since(asked_at)
            return None if is_ours else error
        finally:
            asyncio.get_running_loop().call_later(LONGEST_SHARED, self._forget, key, asked_at)
        headers = {name.lower(): value for name, value in answer.headers.items()}
        return answer._replace(headers=headers), asked_at

    def _forget(self, key: Hashable, asked_at: float) -> None:
        if (sent := self._latest.get(key)) and sent.at == asked_at:
            del self._latest[key]
