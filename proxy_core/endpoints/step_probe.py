"""Seeing a rank step, where no metric and no stream shows it.

A frozen engine core passes every other probe, and renews no KV lease.
"""

import asyncio
import contextlib
import math

import msgspec

from proxy_core.api import COMPLETIONS
from proxy_core.endpoints.asking import Asker, Request
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.stats import MemberStats
from proxy_core.family.probes import new_probe_id
from proxy_core.http.messages import dp_rank_header
from proxy_core.tasks import spawn

_TIMEOUT = 60.0
_BODY = msgspec.json.encode(COMPLETIONS.smallest_request)


class StepProbe:
    """Asks each of an engine's ranks for one token, with one request open at a time."""

    def __init__(self, endpoint: Endpoint, asker: Asker) -> None:
        self._endpoint, self._asker = endpoint, asker
        self._tasks: dict[MemberStats, asyncio.Task[None]] = {}
        self._asked_at: dict[MemberStats, float] = {}

    async def ask(self, within: float) -> None:
        self._tasks = {member: task for member, task in self._tasks.items() if not task.done()}
        for member in self._endpoint.present_members:
            if member.in_flight and not (member.activity.shows_steps or member in self._tasks):
                self._tasks[member] = spawn(self._ask(member))
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=within / 2)

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _ask(self, member: MemberStats) -> None:
        to_rank = dp_rank_header(member.dp_rank)
        headers = {name.decode(): value.decode() for name, value in to_rank}
        headers |= {"content-type": "application/json", "x-request-id": new_probe_id()}
        request = Request(
            "POST", self._endpoint.address, COMPLETIONS.path, _TIMEOUT, _BODY, headers
        )
        with contextlib.suppress(OSError):
            # A sibling's request will do, as long as it tells us something new.
            since = math.nextafter(self._asked_at.get(member, -math.inf), math.inf)
            answer, asked_at = await self._asker.ask_with_siblings(request, since)
            self._asked_at[member] = asked_at
            if answer.status == 200:
                member.activity.note_step(asked_at)
                self._endpoint.activity.note_step(asked_at)
