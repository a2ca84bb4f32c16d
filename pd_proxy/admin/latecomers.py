"""Unpausing the members that were paused, but are away when /resume comes.

After a restart, those are the members that have not registered again, or are no longer named.
An engine is called all the same. A DP proxy must be heard first, since its key follows from that.
"""

import asyncio
import logging
from weakref import WeakSet

from pd_proxy.admission.pause import Pause
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import DeploymentState
from proxy_core.endpoints import control
from proxy_core.endpoints.control import KeyFor
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.tasks import spawn
from registry import clock
from registry.address import Address

log = logging.getLogger(__name__)

_POLL = 0.05
_LOOK_INTERVAL = 0.25
# Members that are alive have registered by this many seconds after our start.
_TIME_TO_REGISTER = 6.0
_GIVE_UP_AFTER = 3600.0


class Latecomers:
    """Keeps the fleet's `to_unpause`, and unpauses each of those members once it answers."""

    def __init__(self, fleet: Fleet, key_for: KeyFor) -> None:
        self._fleet, self._memory, self._key_for = fleet, fleet.memory, key_for
        self._started = clock.now()
        self._inherited = WeakSet(one for one in fleet.states.values() if one.agreed.gate.is_closed)
        self._task: asyncio.Task[None] | None = None
        self._look_out()

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def wait_for(self, state: DeploymentState, pause: Pause) -> None:
        """If the pause began before our start, give its members a moment to be heard from."""
        nodes = pause.addresses().difference(map(Address.parse, pause.engines))
        while state in self._inherited and clock.now() < self._started + _TIME_TO_REGISTER:
            members = state.local.membership.endpoints()
            is_probed = all(one.lifecycle.is_up or one.lifecycle.fault for one in members)
            if is_probed and nodes <= {one.address for one in members if one.heartbeat}:
                return
            await asyncio.sleep(_POLL)

    async def unpause(
        self, state: DeploymentState, pause: Pause, keys: dict[Endpoint, str], query: str
    ) -> dict[str, str]:
        """Tell the endpoints that have `keys`, and the pause's other engines. Return failures."""
        absent = set(map(Address.parse, pause.engines)) - {one.address for one in keys}
        family = state.shared.family
        keys = keys | {Endpoint("engine", EndpointSpec(at), True, family): "" for at in absent}
        answered: list[Endpoint] = []
        failed = await control.tell_all(
            list(keys),
            state.local.prober.asker,
            control.UNPAUSE,
            query,
            keys.__getitem__,
            answered.append,
        )
        # An engine that is dead starts unpaused, but the ranks of a DP proxy outlive it.
        settled = (at for at in map(Address.parse, pause.engines) if at.url not in failed)
        self._memory.note_unreached(pause.addresses())
        self._memory.note_unpaused([*settled, *(one.address for one in answered)])
        self._look_out()
        return failed

    def _look_out(self) -> None:
        self._deadline = clock.now() + _GIVE_UP_AFTER
        if self._memory.to_unpause and (not self._task or self._task.done()):
            self._task = spawn(self._unpause_as_they_come())

    async def _unpause_as_they_come(self) -> None:
        log.warning("these members will be resumed once they are back: %s", self._names())
        while self._memory.to_unpause:
            await asyncio.sleep(_LOOK_INTERVAL)
            for deployment in self._fleet.deployments:
                await self._unpause_those_of(deployment.state)
            if self._memory.to_unpause and clock.now() > self._deadline:
                log.warning("these members never came back to be resumed: %s", self._names())
                self._memory.note_unpaused(list(self._memory.to_unpause))

    async def _unpause_those_of(self, state: DeploymentState) -> None:
        # A new pause may be under way, whose own /resume will reach them.
        paused = (
            one.agreed.gate.pause for one in self._fleet.states.values() if one.agreed.gate.pause
        )
        wanted = self._memory.to_unpause.difference(*(pause.addresses() for pause in paused))
        members = () if state.agreed.gate.is_closed else state.local.membership.endpoints()
        back = [one for one in members if one.address in wanted and one.lifecycle.answers]
        answered: list[Endpoint] = []
        failed = await control.tell_all(
            back, state.local.prober.asker, control.UNPAUSE, "", self._key_for, answered.append
        )
        for endpoint in answered:
            why = failed.get(endpoint.address.url)
            # A DP proxy that the settings name takes no order until its heartbeat has come.
            if why and endpoint.is_node and not endpoint.heartbeat:
                continue
            outcome = f"has failed to resume: {why}" if why else "is resumed"
            log.warning("%s is back, and %s", endpoint.label, outcome)
            self._memory.note_unpaused([endpoint.address])
            state.local.prober.probe_now(endpoint)

    def _names(self) -> str:
        return ", ".join(sorted(map(str, self._memory.to_unpause)))
