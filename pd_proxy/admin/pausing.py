"""Pausing a deployment's engines for a weight update, and resuming them."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from pd_proxy.deployment import Deployment
from pd_proxy.deployment_state import DeploymentState
from proxy_core.endpoints import control
from proxy_core.endpoints.control import KeyFor
from proxy_core.tasks import spawn
from proxy_core.vllm import pausing

log = logging.getLogger(__name__)

_POLL = 0.02
# After a resume, requests stay held for up to this long until the members are seen to be back.
_TIME_TO_RETURN = 10.0

Failed = dict[str, str]  # the reason for each URL


class Pauses:
    """Runs each deployment's pause in a task, so that it goes on if its caller hangs up."""

    def __init__(self, key_for: KeyFor) -> None:
        self._key_for = key_for
        self._latest: dict[str, asyncio.Task[Failed]] = {}

    async def pause(self, deployment: Deployment, query: str, hold_only: bool) -> Failed:
        """Requests stay held even if an engine fails, since the others may have paused."""
        state, query = deployment.state, pausing.with_mode(query)
        mode = pausing.mode_of(query)
        if before := self._latest.get(state.name):
            before.cancel()
        log.warning("pausing deployment %s with mode=%s", state.name, mode)
        state.gate.close()
        state.decoders.send_back()
        state.prefillers.send_back()
        return await self._run(state, spawn(self._pause(state, query, mode, hold_only)))

    async def resume(self, deployment: Deployment, query: str) -> Failed:
        if before := self._latest.get(deployment.name):
            before.cancel()
        return await self._run(deployment.state, spawn(self._resume(deployment, query)))

    def close(self) -> None:
        for task in self._latest.values():
            task.cancel()

    async def _run(self, state: DeploymentState, task: asyncio.Task[Failed]) -> Failed:
        self._latest[state.name] = task
        await asyncio.wait([task])
        overtaken = {f"deployment {state.name}": "a later /pause or /resume has taken over"}
        return overtaken if task.cancelled() else task.result()

    async def _pause(
        self, state: DeploymentState, query: str, mode: str, hold_only: bool
    ) -> Failed:
        await _until(lambda: not (state.gate.passages or len(state.leases)))
        state.upstream.set_pause_mode(mode)
        return {} if hold_only else await self._tell(state, control.PAUSE, query)

    async def _resume(self, deployment: Deployment, query: str) -> Failed:
        state = deployment.state
        failed = await self._tell(state, control.RESUME, query)
        await asyncio.gather(*map(state.prober.probe, state.membership.endpoints()))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if failed else _TIME_TO_RETURN):
                await _until(lambda: not deployment.catalog.why_not_serving())
        state.upstream.set_pause_mode("")
        state.gate.open()
        log.warning("deployment %s is resumed", state.name)
        return failed

    async def _tell(self, state: DeploymentState, what: control.Control, query: str) -> Failed:
        endpoints, asker = state.membership.endpoints(), state.prober.asker
        return await control.tell_all(endpoints, asker, what, query, self._key_for)


async def _until(is_done: Callable[[], bool]) -> None:
    while not is_done():
        await asyncio.sleep(_POLL)
