"""Closing and opening this worker's gates, as the directives say.

A deployment is held by a pause of its own name, by a pause of all, and by the pause of any
deployment with which it shares a member. So it does not matter what each front door calls it.
"""

import asyncio
import logging
from collections.abc import Collection
from weakref import WeakKeyDictionary

from pd_proxy.admission.pause import Pause
from pd_proxy.doors.doors import Doors
from pd_proxy.doors.touch import Touch
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.directives import (
    EVERY_DEPLOYMENT,
    Count,
    Directive,
    Directives,
    Key,
    Kind,
    Stage,
    Stamp,
)
from pd_proxy.fleet.state import DeploymentState
from proxy_core.tasks import spawn
from registry import clock

log = logging.getLogger(__name__)

_POLL = 0.02
# After /resume, requests stay held for up to this long until the members are seen to be back.
_TIME_TO_RETURN = 10.0


class Gates:
    def __init__(
        self, directives: Directives, doors: Doors, deployments: Collection[Deployment]
    ) -> None:
        """`deployments` is a live view, which has the removed ones that still have work."""
        self._directives, self._doors, self._deployments = directives, doors, deployments
        self._followed: dict[Key, Stamp] = {}
        self._sealed: WeakKeyDictionary[DeploymentState, int] = WeakKeyDictionary()
        self._opening: dict[DeploymentState, asyncio.Task[None]] = {}

    def follow(self) -> None:
        pauses = list(self._directives.of_kind(Kind.PAUSE))
        for deployment in self._deployments:
            state = deployment.state
            ours = _concerning(state, pauses)
            if holding := [directive for directive in ours if directive.in_force]:
                self._close(state, holding)
            self._count(state, ours)
            if state.agreed.gate.pause and not holding:
                # A state file had a pause that has since ended, and no request has come yet.
                if self._doors.touch(clock.now()) is Touch.STARTING:
                    state.agreed.gate.open()
                else:
                    self._begin_opening(deployment, ours)
        self._followed = {directive.key: directive.stamp for directive in pauses}

    def are_clear(self, names: Collection[str]) -> bool:
        """Say whether nothing of ours stands in the way of pausing these deployments' engines."""
        return all(_is_clear(one.state) for one in self._concerned_by(names))

    async def until_open(self, names: Collection[str]) -> None:
        """These pauses have ended. Wait until we serve again, unless another pause holds us."""
        pauses = list(self._directives.of_kind(Kind.PAUSE))
        tasks = []
        for deployment in self._concerned_by(names):
            ours = _concerning(deployment.state, pauses)
            if not any(directive.in_force for directive in ours):
                tasks.append(self._begin_opening(deployment, ours))
        if tasks:
            await asyncio.wait(tasks)

    def close(self) -> None:
        for task in self._opening.values():
            task.cancel()

    def _concerned_by(self, names: Collection[str]) -> list[Deployment]:
        pauses = [
            one for one in self._directives.of_kind(Kind.PAUSE) if one.key.deployment in names
        ]
        return [one for one in self._deployments if _concerning(one.state, pauses)]

    def _close(self, state: DeploymentState, holding: list[Directive]) -> None:
        if opening := self._opening.pop(state, None):
            opening.cancel()
        gate, membership = state.agreed.gate, state.local.membership
        is_news = any(self._followed.get(directive.key) != directive.stamp for directive in holding)
        if gate.pause and not (is_news or opening):
            return
        for directive in sorted(holding, key=lambda directive: directive.stamp):
            pause = directive.pause or Pause()
            if directive.stage is Stage.SEALED:
                gate.seal(pause)
            else:
                gate.close(pause, is_counted=directive.stage is Stage.COUNTED)
            # Requests for these must be held, and not refused, before their engines register.
            listed = (one.model_names for one in membership.endpoints())
            membership.remember_models(set(pause.models).difference(*listed))

    def _count(self, state: DeploymentState, ours: list[Directive]) -> None:
        gate, sealed = state.agreed.gate, self._sealed.get(state, 0)
        # A member that a reload has brought does not bring its past pauses with it.
        news = [one for one in ours if one.in_force or self._followed.get(one.key) != one.stamp]
        count = Count(gate.closings, sealed)
        for name in (
            state.name,
            EVERY_DEPLOYMENT,
            *(directive.key.deployment for directive in news),
        ):
            count = count.at_least(self._directives.count(name))
        self._directives.count_up_to(state.name, count)
        gate.count_up_to(count.counted)
        self._sealed[state] = count.sealed
        if count.sealed > sealed:
            if not _is_clear(state):
                gate.note_missed_pause()
            for endpoint in state.local.membership.endpoints():
                endpoint.forget_caches()

    def _begin_opening(self, deployment: Deployment, ended: list[Directive]) -> asyncio.Task[None]:
        def forget(task: asyncio.Task[None]) -> None:
            if self._opening.get(state) is task:
                del self._opening[state]

        if (state := deployment.state) not in self._opening:
            latest = max(ended, key=lambda directive: directive.stamp, default=None)
            is_back = bool(latest and latest.stage is Stage.RESUMED and self._has_members(state))
            self._opening[state] = spawn(_open(deployment, is_back))
            self._opening[state].add_done_callback(forget)
        return self._opening[state]

    def _has_members(self, state: DeploymentState) -> bool:
        """After a restart they may have yet to register."""
        pause, rosters = state.agreed.gate.pause, [one.local.roster for one in self._deployments]
        paused = pause.addresses() if pause else ()
        is_any_away = any(not any(roster.find(at) for roster in rosters) for at in paused)
        return is_any_away or bool(state.local.membership.endpoints())


def _concerning(state: DeploymentState, pauses: list[Directive]) -> list[Directive]:
    if not pauses:
        return []
    members = {str(endpoint.address) for endpoint in state.local.membership.endpoints()}
    return [
        directive
        for directive in pauses
        if directive.key.deployment in (state.name, EVERY_DEPLOYMENT)
        or (directive.pause and not members.isdisjoint(directive.pause.members))
    ]


def _is_clear(state: DeploymentState) -> bool:
    return state.agreed.gate.is_clear and not len(state.local.leases)


async def _open(deployment: Deployment, expects_members: bool) -> None:
    state, gate, local = deployment.state, deployment.agreed.gate, deployment.local
    members = local.membership.endpoints()
    await asyncio.gather(*(local.prober.probe(one) for one in members if one.lifecycle.answers))
    deadline = clock.now() + _TIME_TO_RETURN
    while expects_members and deployment.catalog.why_not_serving() and clock.now() < deadline:
        await asyncio.sleep(_POLL)
    if gate.pause:
        # Members that a reload has dropped may still have the old weights.
        local.membership.let_go(
            [*state.summed.prefillers.pool.dropped, *state.summed.decoders.pool.dropped]
        )
        gate.open()
        log.warning("deployment %s is resumed", state.name)
