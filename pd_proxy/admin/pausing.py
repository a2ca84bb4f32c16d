"""Pausing deployments' engines for a weight update, and unpausing them."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from weakref import WeakKeyDictionary

from msgspec import structs

from pd_proxy.admin.latecomers import Latecomers
from pd_proxy.admission.pause import Pause
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import DeploymentState
from proxy_core.endpoints import control
from proxy_core.endpoints.control import KeyFor
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.tasks import spawn

log = logging.getLogger(__name__)

_POLL = 0.02
# After /resume, requests stay held for up to this long until the members are seen to be back.
_TIME_TO_RETURN = 10.0

Failed = dict[str, str]  # the reason for each URL


class Pauses:
    """Runs each deployment's pause in a task, so that it goes on if its caller hangs up."""

    def __init__(self, key_for: KeyFor, fleet: Fleet) -> None:
        self._key_for, self._fleet = key_for, fleet
        self._latecomers = Latecomers(fleet, key_for)
        self._running: dict[DeploymentState, asyncio.Task[Failed]] = {}
        # Those that were told to pause, with their keys. A reload may have dropped them since.
        self._told: WeakKeyDictionary[DeploymentState, dict[Endpoint, str]] = WeakKeyDictionary()

    async def pause(self, deployments: list[Deployment], query: str, hold_only: bool) -> Failed:
        """Requests stay held even if an engine fails, since the others may have paused."""
        states, probes = [one.state for one in deployments], deployments[0].family.probes
        mode, query = probes.pause_mode(query), probes.pause_query(query)
        for state in states:
            log.warning("pausing deployment %s with mode=%s", state.name, mode)
            state.agreed.gate.close(_pause_of(state, mode, hold_only))
        self._fleet.save()

        async def pause_one(state: DeploymentState) -> Failed:
            # Deployments can share an engine, so each waits for the hand-offs of all.
            await _until(
                lambda: all(
                    one.agreed.gate.is_clear and not len(one.local.leases) for one in states
                )
            )
            state.agreed.gate.seal(pause := _pause_of(state, mode, hold_only))
            # From here on, a process that takes our place has engines to unpause.
            await self._fleet.saved()
            keys, asker = {} if hold_only else self._to_tell(state), state.local.prober.asker
            failed = await control.tell_all(
                list(keys), asker, control.PAUSE, query, keys.__getitem__
            )
            state.agreed.gate.close(structs.replace(pause, is_complete=not failed))
            return failed

        return await self._run({state: pause_one(state) for state in states})

    async def unpause(self, deployments: list[Deployment], query: str, is_whole: bool) -> Failed:
        failed = await self._run({one.state: self._unpause(one, query) for one in deployments})
        # These belong to deployments that the settings have lacked since a restart.
        for pause in self._fleet.memory.take_pauses() if is_whole else ():
            failed |= await self._latecomers.unpause(deployments[0].state, pause, {}, query)
        return failed

    def close(self) -> None:
        self._latecomers.close()
        for task in self._running.values():
            task.cancel()

    async def _run(self, work: dict[DeploymentState, Coroutine[None, None, Failed]]) -> Failed:
        tasks = {state: self._start(state, one) for state, one in work.items()}
        await asyncio.wait(tasks.values())
        failed: Failed = {}
        for state, task in tasks.items():
            overtaken = {f"deployment {state.name}": "a later /pause or /resume has taken over"}
            failed |= overtaken if task.cancelled() else task.result()
        return failed

    def _start(
        self, state: DeploymentState, work: Coroutine[None, None, Failed]
    ) -> asyncio.Task[Failed]:
        def forget(task: asyncio.Task[Failed]) -> None:
            if self._running.get(state) is task:
                del self._running[state]

        if before := self._running.get(state):
            before.cancel()
        task = self._running[state] = spawn(work)
        task.add_done_callback(forget)
        return task

    async def _unpause(self, deployment: Deployment, query: str) -> Failed:
        state = deployment.state
        pause = state.agreed.gate.pause or Pause()
        await self._latecomers.wait_for(state, pause)
        failed = await self._latecomers.unpause(state, pause, self._to_tell(state), query)
        self._told.pop(state, None)
        members = state.local.membership.endpoints()
        await asyncio.gather(*(state.local.prober.probe(e) for e in members if e.lifecycle.answers))
        are_expected = (members or pause.members) and not failed
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIME_TO_RETURN if are_expected else 0):
                await _until(lambda: not deployment.catalog.why_not_serving())
        if state.agreed.gate.is_closed:
            # Members that a reload has dropped may still have the old weights.
            state.local.membership.let_go(
                [*state.summed.prefillers.pool.dropped, *state.summed.decoders.pool.dropped]
            )
            state.agreed.gate.open()
            log.warning("deployment %s is resumed", state.name)
        return failed

    def _to_tell(self, state: DeploymentState) -> dict[Endpoint, str]:
        keys = self._told.setdefault(state, {})
        for endpoint in state.local.membership.endpoints_with_work():
            keys[endpoint] = self._key_for(endpoint) or keys.get(endpoint, "")
        return keys


def _pause_of(state: DeploymentState, mode: str, hold_only: bool) -> Pause:
    members = state.local.membership.endpoints_with_work()
    return Pause(
        mode,
        hold_only,
        members=tuple(str(one.address) for one in members),
        engines=tuple(str(one.address) for one in members if one.models and not one.is_node),
        models=tuple({model for one in members for model in one.model_names}),
    )


async def _until(is_done: Callable[[], bool]) -> None:
    while not is_done():
        await asyncio.sleep(_POLL)
