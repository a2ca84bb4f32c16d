"""Unpausing the members that were paused, but are away when /resume comes.

After a restart, those are the members that have not registered again, or are no longer named.
An engine is called all the same. A DP proxy must be heard first, since its key follows from that.
"""

import asyncio
import logging
import time
from collections.abc import Iterable
from weakref import WeakSet

from pd_proxy.admin.engines import Failed, Told
from pd_proxy.admission.pause import Pause
from pd_proxy.fleet.directives import Directive, Key, Kind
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
    """Gives a directive for each of those members, and carries it out once the member answers."""

    def __init__(self, fleet: Fleet, key_for: KeyFor) -> None:
        self._fleet, self._directives, self._key_for = fleet, fleet.directives, key_for
        self._started = clock.now()
        self._inherited = WeakSet(one for one in fleet.states.values() if one.agreed.gate.is_closed)
        self._deadlines: dict[Directive, float] = {}
        self._task: asyncio.Task[None] | None = None
        self._look_out()

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def pending(self) -> list[Address]:
        return [Address.parse(one.key.address) for one in self._directives.in_force(Kind.UNPAUSE)]

    async def wait_for(self, pauses: dict[str, Pause]) -> None:
        """If a pause began before our start, give its members a moment to be heard from."""
        for state in [one for one in self._inherited if one.name in pauses]:
            pause = pauses[state.name]
            nodes = pause.addresses().difference(map(Address.parse, pause.engines))
            while clock.now() < self._started + _TIME_TO_REGISTER:
                members = state.local.membership.endpoints()
                is_probed = all(one.lifecycle.is_up or one.lifecycle.fault for one in members)
                if is_probed and nodes <= {one.address for one in members if one.heartbeat}:
                    break
                await asyncio.sleep(_POLL)

    async def unpause_the_rest(self, pauses: dict[str, Pause], told: Told, query: str) -> Failed:
        """Tell the pauses' engines that no worker has reached. Return all the failures."""
        failed, answered, strays = dict(told.failed), set(told.answered), list[Endpoint]()
        for name, pause in pauses.items():
            state = self._fleet.states.get(name) or self._fleet.deployments[0].state
            absent = map(Address.parse, set(pause.engines) - answered)
            specs = [EndpointSpec(at) for at in absent if at.url not in failed]
            family = state.summed.decoders.pool.family
            engines = [Endpoint("engine", spec, True, family) for spec in specs]
            failed |= await control.tell_all(
                engines,
                state.local.prober.asker,
                control.UNPAUSE,
                query,
                lambda _: "",
                strays.append,
            )
            answered.update(str(one.address) for one in strays)
            # An engine that is dead starts unpaused, but the ranks of a DP proxy outlive it.
            answered.update(at for at in pause.engines if Address.parse(at).url not in failed)
        away = {at for pause in pauses.values() for at in pause.members} - answered
        self._directives.give((Directive(Key(Kind.UNPAUSE, at), True) for at in away), time.time())
        self._end(answered)
        self._look_out()
        return failed

    def _end(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            if directive := self._directives.governing(Key(Kind.UNPAUSE, address)):
                self._directives.amend(directive, in_force=False)

    def _look_out(self) -> None:
        if self._fleet.doors.me.number == 0 and (not self._task or self._task.done()):
            self._task = spawn(self._unpause_as_they_come())

    async def _unpause_as_they_come(self) -> None:
        doors = self._fleet.doors
        # Any other worker may give such a directive.
        while self._note_directives() or doors.is_shared:
            await asyncio.sleep(_LOOK_INTERVAL)
            for deployment in self._fleet.deployments if self._deadlines else ():
                if not doors.why_out_of_touch(clock.now()):
                    await self._unpause_those_of(deployment.state)

    def _note_directives(self) -> bool:
        directives, now = self._directives.in_force(Kind.UNPAUSE), clock.now()
        if new := [one.key.address for one in directives if one not in self._deadlines]:
            log.warning("these members will be resumed once they are back: %s", ", ".join(new))
        self._deadlines = {
            one: self._deadlines.get(one, now + _GIVE_UP_AFTER) for one in directives
        }
        if late := [one.key.address for one, at in self._deadlines.items() if now > at]:
            log.warning("these members never came back to be resumed: %s", ", ".join(late))
            self._end(late)
        return bool(directives)

    async def _unpause_those_of(self, state: DeploymentState) -> None:
        # A new pause may be under way, whose own /resume will reach them.
        paused = (one.pause for one in self._directives.in_force(Kind.PAUSE) if one.pause)
        wanted = set(self.pending()).difference(*(pause.addresses() for pause in paused))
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
            self._end([str(endpoint.address)])
            state.local.prober.probe_now(endpoint)
