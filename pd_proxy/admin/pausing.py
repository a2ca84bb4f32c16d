"""Pausing deployments' engines for a weight update, and unpausing them.

The worker that has the call takes the pause through its stages, and every worker's gates follow
those. It goes on to the next stage only when every live worker has answered. If it dies half way,
requests stay held, and either call can be made again at any worker.
"""

import asyncio
import logging
import time
from collections.abc import Coroutine

from msgspec import Struct, structs

from pd_proxy.admin import reach
from pd_proxy.admin.engines import Engines, Failed, Told, cut_off
from pd_proxy.admin.latecomers import Latecomers
from pd_proxy.admin.takeover import TAKEN_OVER, Intent, Takeover
from pd_proxy.admission.pause import Pause, sharing_members
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Call
from pd_proxy.fleet.directives import EVERY_DEPLOYMENT, Count, Directive, Key, Kind, Stage
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import DeploymentState
from pd_proxy.kv.continuity import PAUSE_LASTS
from proxy_core.endpoints import control
from proxy_core.endpoints.control import KeyFor
from proxy_core.family.pause_query import WAIT, pause_mode, pause_query
from registry import clock
from registry.address import Address

log = logging.getLogger(__name__)

_POLL = 0.02
_LONGEST_SURVEY = 1.0
_LONGEST_OPENING = 30.0


class _Survey(Struct, frozen=True):
    deployments: dict[str, Pause]  # each with the members that a pause would have
    is_clear: bool  # for a pause of those that were asked about


_SURVEY = Call("admin.survey", list[str], _Survey)
_OPEN = Call("admin.open", Intent, bool)


class Pauses:
    def __init__(self, key_for: KeyFor, fleet: Fleet) -> None:
        self._fleet, self._doors, self._directives = fleet, fleet.doors, fleet.directives
        self._takeover = Takeover(fleet.directives)
        self.engines = Engines(fleet, key_for, self._takeover)
        self.latecomers = Latecomers(fleet, key_for)
        self._doors.answer(_SURVEY, self._survey_here)
        self._doors.answer(_OPEN, self._open_here)

    def is_paused(self, name: str | None) -> bool:
        """Raises a 404."""
        here = {one.name: _pause_of(one.state) for one in self._fleet.every}
        names = self._concerned(name, here)
        is_closed = any(d.agreed.gate.is_closed for d in self._fleet.every if d.name in names)
        # Another front door may have a deployment that we lack.
        return is_closed or (self._doors.is_shared and not names.isdisjoint(self._in_force()))

    async def members_concerned(self, name: str | None) -> dict[str, list[Address]]:
        """Return the members of each deployment that a pause would concern. Raises ProxyError."""
        known = await self._first_survey()
        names = self._concerned(name, known) & known.keys()
        return {one: list(known[one].addresses()) for one in sorted(names)}

    async def pause(self, name: str | None, query: str, hold_only: bool) -> Failed:
        """Requests stay held even if an engine fails, since the others may have paused."""
        mode, query = pause_mode(query), pause_query(query)
        known = await self._first_survey()
        # One that was removed while it was paused can only be resumed.
        if name is not None and name not in known:
            raise self._fleet.no_such(name)
        names = sorted(self._concerned(name, known) & {*known, EVERY_DEPLOYMENT})
        directives, in_force = [], self._in_force()
        for one in names:
            pause = structs.replace(known.get(one, Pause()), mode=mode, hold_only=hold_only)
            before = in_force.get(one)
            stage = before.stage if before and before.stage is not Stage.RESUMING else Stage.HOLDING
            directives.append(_directive(one, stage, pause.after(before.pause if before else None)))
            if one:
                log.warning("pausing deployment %s with mode=%s", one, mode)
        self._directives.give(directives, time.time())
        intent = Intent(names, mode)
        self._advance(intent, Stage.HOLDING if mode == WAIT else Stage.COUNTED, {})
        return await self._run(intent, self._pause(intent, query, hold_only))

    async def unpause(self, name: str | None, query: str) -> Failed:
        known = await self._first_survey()
        names, in_force = self._concerned(name, known), self._in_force()
        whole, directives, pauses = in_force.get(EVERY_DEPLOYMENT), [], {}
        for one in sorted({*names, *known}):
            before, pause = in_force.get(one) or whole, known.get(one, Pause())
            if before and before.pause:
                pause = before.pause.after(pause)
            if one in names:
                directives.append(
                    _directive(one, Stage.RESUMING if before else Stage.RESUMED, pause)
                )
                pauses[one] = pause if before else Pause()
            elif whole and before is whole:
                directives.append(_directive(one, whole.stage, pause))
        if EVERY_DEPLOYMENT not in names:
            directives.append(_directive(EVERY_DEPLOYMENT, Stage.RESUMED, Pause()))
        self._directives.give(directives, time.time())
        self._fleet.follow_directives()
        intent = Intent(sorted(names))
        return await self._run(intent, self._unpause(intent, pauses, query))

    def close(self) -> None:
        self.latecomers.close()
        self._takeover.close()

    async def _run(self, intent: Intent, work: Coroutine[None, None, Failed]) -> Failed:
        failed = await self._takeover.run(intent, work)
        return _failed(intent, TAKEN_OVER) if failed is None else failed

    async def _pause(self, intent: Intent, query: str, hold_only: bool) -> Failed:
        while True:
            stages = {directive.stage for directive in self._directives_of(intent)}
            if not (survey := await self._survey(intent.deployments)):
                return cut_off(self._doors)
            if self._takeover.has_overtaken(intent):
                return _failed(intent, TAKEN_OVER)
            if survey.is_clear and stages == {Stage.SEALED}:
                break
            if survey.is_clear:
                self._advance(intent, Stage.SEALED, survey.deployments)
        # From here on, a process that takes our place has engines to unpause.
        unreached = (await reach.outcome(self._fleet)).get("unreached")
        failed: Failed = {}
        if not hold_only:
            failed = (await self.engines.tell(control.PAUSE, query, intent) or Told()).failed
            # A worker that has not heard of the pause must have time to see it in the engines.
            if unreached or self._doors.lost(clock.now()):
                await asyncio.sleep(PAUSE_LASTS)
        if self._takeover.has_overtaken(intent):
            return _failed(intent, TAKEN_OVER)
        for directive in self._directives_of(intent):
            pause = structs.replace(directive.pause or Pause(), is_complete=not failed)
            self._directives.amend(directive, pause=pause)
        self._fleet.follow_directives()
        return failed

    async def _unpause(self, intent: Intent, pauses: dict[str, Pause], query: str) -> Failed:
        # Once they have answered, no worker is still telling the engines to pause.
        if not await self._survey([]):
            return cut_off(self._doors)
        await self.latecomers.wait_for(pauses)
        told = await self.engines.tell(control.UNPAUSE, query, intent) or Told()
        if self._takeover.has_overtaken(intent):
            return _failed(intent, TAKEN_OVER)
        if told.failed and self._doors.why_out_of_touch(clock.now()):
            return told.failed
        failed = await self.latecomers.unpause_the_rest(pauses, told, query)
        if self._takeover.has_overtaken(intent):
            return _failed(intent, TAKEN_OVER)
        for directive in self._directives_of(intent):
            stage = Stage.GIVEN_UP if failed else Stage.RESUMED
            self._directives.amend(directive, in_force=False, stage=stage)
        self._fleet.follow_directives()
        everywhere = self._doors.ask(_OPEN, intent, within=_LONGEST_OPENING)
        await asyncio.gather(self._open_here(self._doors.me, intent), everywhere)
        return failed

    def _advance(self, intent: Intent, stage: Stage, known: dict[str, Pause]) -> None:
        number = self._directives.most_pauses + 1
        for directive in self._directives_of(intent):
            name, before = directive.key.deployment, directive.stage or Stage.HOLDING
            if before < stage:
                pause = (directive.pause or Pause()).after(known.get(name))
                self._directives.amend(directive, stage=stage, pause=pause)
                counted = (
                    number if before is Stage.HOLDING else self._directives.count(name).counted
                )
                sealed = counted if stage is Stage.SEALED else 0
                self._directives.count_up_to(name, Count(counted, sealed))
        self._fleet.follow_directives()

    def _in_force(self) -> dict[str, Directive]:
        return {
            directive.key.deployment: directive
            for directive in self._directives.in_force(Kind.PAUSE)
        }

    def _directives_of(self, intent: Intent) -> list[Directive]:
        directives = self._directives.of_kind(Kind.PAUSE)
        return [
            directive for directive in directives if directive.key.deployment in intent.deployments
        ]

    def _concerned(self, name: str | None, known: dict[str, Pause]) -> set[str]:
        """Return that deployment and those that share engines with it, or with no name all."""
        pauses = {n: directive.pause or Pause() for n, directive in self._in_force().items() if n}
        pauses |= {n: pause.after(pauses.get(n)) for n, pause in known.items()}
        if name is None:
            return {*pauses, EVERY_DEPLOYMENT}
        if name not in pauses:
            raise self._fleet.no_such(name)
        return sharing_members(name, pauses)

    async def _first_survey(self) -> dict[str, Pause]:
        await reach.check(self._doors)
        if not (survey := await self._survey([])):
            raise reach.refusal(self._doors)
        return survey.deployments

    async def _survey(self, to_be_clear: list[str]) -> _Survey | None:
        """Return None if we lack the store."""
        doors = self._doors
        own, answers = await asyncio.gather(
            self._survey_here(doors.me, to_be_clear), doors.ask(_SURVEY, to_be_clear)
        )
        surveys, deployments = [own, *answers.by_worker.values()], dict[str, Pause]()
        for name, pause in (item for one in surveys for item in one.deployments.items()):
            deployments[name] = pause.after(deployments.get(name))
        is_clear = all(one.is_clear for one in surveys) and not answers.silent
        return _Survey(deployments, is_clear) if answers.is_complete else None

    async def _survey_here(self, _: Worker, to_be_clear: list[str]) -> _Survey:
        await self._takeover.stop_the_overtaken()
        deadline, gates = clock.now() + _LONGEST_SURVEY, self._fleet.gates
        while not (is_clear := gates.are_clear(to_be_clear)) and clock.now() < deadline:
            await asyncio.sleep(_POLL)
        return _Survey({one.name: _pause_of(one.state) for one in self._fleet.every}, is_clear)

    async def _open_here(self, _: Worker, intent: Intent) -> bool:
        self.engines.note_resumed(intent)
        await self._fleet.gates.until_open(intent.deployments)
        return True


def _directive(deployment: str, stage: Stage | None, pause: Pause) -> Directive:
    key = Key(Kind.PAUSE, deployment=deployment)
    return Directive(key, stage is not Stage.RESUMED, stage=stage, pause=pause)


def _failed(intent: Intent, why: str) -> Failed:
    return {f"deployment {name}": why for name in intent.deployments if name}


def _pause_of(state: DeploymentState) -> Pause:
    members = state.local.membership.endpoints_with_work()
    return Pause(
        members=tuple(str(one.address) for one in members),
        engines=tuple(str(one.address) for one in members if one.models and not one.is_node),
        models=tuple({model for one in members for model in one.model_names}),
    )
