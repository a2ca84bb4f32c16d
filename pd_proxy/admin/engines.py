"""Calling a control route once on every engine that any worker has.

Front doors can differ in their members, and only one that hears a DP proxy has the key for it. So
each address is given to a worker that knows it, which is this one wherever that will do.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from msgspec import Struct, structs

from pd_proxy.admin import reach
from pd_proxy.admin.takeover import TAKEN_OVER, Intent, Takeover, mode_of
from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Call
from pd_proxy.doors.touch import LOST_AFTER
from pd_proxy.fleet.directives import EVERY_DEPLOYMENT, Directive, Key, Kind
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import DeploymentState
from proxy_core.endpoints import adapters, control
from proxy_core.endpoints.control import Control, KeyFor
from proxy_core.endpoints.endpoint import Endpoint
from registry import clock
from registry.address import Address

Failed = dict[str, str]  # the reason for each URL

_FOR_A_PAUSE = control.PAUSE, control.UNPAUSE
_CONTROLS = {
    one.path: one
    for one in (*_FOR_A_PAUSE, control.RESET_CACHE, control.START_PROFILE, control.STOP_PROFILE)
} | {one.path: one for one in adapters.CONTROLS}


class _Errand(Struct, frozen=True):
    path: str
    query: str
    intent: Intent
    addresses: list[str] = []
    body: bytes = b""


class Told(Struct, frozen=True):
    failed: Failed = {}
    answered: list[str] = []
    results: list[adapters.Result] = []  # of an order about an adapter


# The answer has the callee's members, and whether each is answering it. None: no such deployment.
_MEMBERS: Call[_Errand, dict[str, bool] | None] = Call(
    "admin.members",
    _Errand,
    dict[str, bool] | None,  # type: ignore[arg-type]
)
_TELL = Call("admin.tell", _Errand, Told)
_FORGET_CACHES = Call("admin.forget_caches", list[str], bool)


class Engines:
    def __init__(self, fleet: Fleet, key_for: KeyFor, takeover: Takeover) -> None:
        self._fleet, self._doors, self._key_for = fleet, fleet.doors, key_for
        self._takeover = takeover
        # Those that we told to pause, with their keys. A reload may have dropped them since.
        self._paused: WeakKeyDictionary[DeploymentState, dict[Endpoint, str]] = WeakKeyDictionary()
        self._doors.answer(_MEMBERS, self._members)
        self._doors.answer(_TELL, self._tell_for)
        self._doors.answer(_FORGET_CACHES, self._forget_caches)

    async def tell(
        self, what: Control, query: str, intent: Intent, body: bytes = b""
    ) -> Told | None:
        """Return None if no worker has any of the deployments."""
        doors, errand = self._doors, _Errand(what.path, query, intent, body=body)
        answers = await doors.ask(_MEMBERS, errand)
        # A profile changes nothing that the others need to know.
        if what not in (control.START_PROFILE, control.STOP_PROFILE) and not answers.is_complete:
            return Told(cut_off(doors))
        known = {doors.me: await self._members(doors.me, errand)} | answers.by_worker
        members = {worker: of for worker, of in known.items() if of is not None}
        if not members:
            return None
        errands = [
            self._have_told(worker, structs.replace(errand, addresses=addresses))
            for worker, addresses in _shared_out(members).items()
        ]
        outcomes = await asyncio.gather(*errands)
        answered = [address for one in outcomes for address in one.answered]
        if what is control.RESET_CACHE:
            await self._forget_caches(doors.me, answered)
            await doors.ask(_FORGET_CACHES, answered)
        failed = {url: why for one in outcomes for url, why in one.failed.items()}
        return Told(failed, answered, [result for one in outcomes for result in one.results])

    def note_resumed(self, intent: Intent) -> None:
        for state in self._states(intent):
            self._paused.pop(state, None)

    def _states(self, intent: Intent) -> list[DeploymentState]:
        names = intent.deployments
        return [d.state for d in self._fleet.every if d.name in names or EVERY_DEPLOYMENT in names]

    def _keys(self, state: DeploymentState, what: Control) -> dict[Endpoint, str]:
        membership = state.local.membership
        keys = dict(self._paused.get(state, {})) if what is control.UNPAUSE else {}
        if what in _FOR_A_PAUSE:
            endpoints = membership.endpoints_with_work()
        else:
            is_wanted = any(one.state is state for one in self._fleet.deployments)
            endpoints = membership.endpoints() if is_wanted else []
        return keys | {one: self._key_for(one) or keys.get(one, "") for one in endpoints}

    async def _members(self, _: Worker, errand: _Errand) -> dict[str, bool] | None:
        if not (states := self._states(errand.intent)):
            return None
        return {
            str(one.address): one.lifecycle.answers and bool(one.heartbeat or not one.is_node)
            for state in states
            for one in self._keys(state, _CONTROLS[errand.path])
        }

    async def _have_told(self, worker: Worker, errand: _Errand) -> Told:
        if worker == self._doors.me:
            return await self._tell(errand)
        within = _CONTROLS[errand.path].timeout + LOST_AFTER
        answers = await self._doors.ask(_TELL, errand, to=worker.id, within=within)
        why = f"the front door {worker.door} was to tell it, and has not answered"
        return answers.by_worker.get(worker) or _all_failed(errand, why)

    async def _tell_for(self, _: Worker, errand: _Errand) -> Told:
        # The errand may have waited for us while we were frozen.
        if why := self._doors.why_out_of_touch(clock.now()):
            return _all_failed(errand, f"the front door {self._doors.me.door} is behind: {why}")
        if _CONTROLS[errand.path] not in _FOR_A_PAUSE:
            return await self._tell(errand)
        told = await self._takeover.run(errand.intent, self._tell(errand))
        return told or _all_failed(errand, TAKEN_OVER)

    async def _tell(self, errand: _Errand) -> Told:
        what, left, answered = _CONTROLS[errand.path], set(errand.addresses), list[Endpoint]()
        if what in _FOR_A_PAUSE:
            await self._doors.caught_up()
            if self._doors.why_out_of_touch(clock.now()):
                return _all_failed(errand, reach.why_cut_off(self._doors))
            if self._takeover.has_overtaken(errand.intent):
                return _all_failed(errand, TAKEN_OVER)
        keys: dict[DeploymentState, dict[Endpoint, str]] = {}
        for state in self._states(errand.intent):
            ours = self._keys(state, what).items()
            keys[state] = {one: key for one, key in ours if str(one.address) in left}
            left.difference_update(str(one.address) for one in keys[state])
            if what is control.PAUSE:
                self._paused.setdefault(state, {}).update(keys[state])
        if what in adapters.CONTROLS:
            return await _tell_of_adapter(keys, what, errand.body)
        try:
            failures = await asyncio.gather(
                *(
                    control.tell_all(
                        of,
                        s.local.prober.asker,
                        what,
                        errand.query,
                        of.__getitem__,
                        answered.append,
                    )
                    for s, of in keys.items()
                )
            )
            await self._doors.caught_up()
        finally:
            if what is control.PAUSE:
                self._undo_if_resumed(keys, errand.intent)
        failed = {url: why for one in failures for url, why in one.items()}
        return Told(failed, [str(one.address) for one in answered])

    def _undo_if_resumed(
        self, told: dict[DeploymentState, dict[Endpoint, str]], intent: Intent
    ) -> None:
        """If we were frozen, our call may have reached the engines after another's /resume."""
        directives = self._fleet.directives
        late = [
            Directive(Key(Kind.UNPAUSE, str(endpoint.address)), True)
            for state, endpoints in told.items()
            if state.name in intent.deployments and not mode_of(directives, state.name)
            for endpoint in endpoints
        ]
        directives.give(late, time.time())

    async def _forget_caches(self, _: Worker, addresses: list[str]) -> bool:
        for deployment in self._fleet.every:
            for address in addresses:
                for endpoint in deployment.local.roster.find(Address.parse(address)):
                    endpoint.forget_caches()
        return True


async def _tell_of_adapter(
    keys: dict[DeploymentState, dict[Endpoint, str]], what: Control, body: bytes
) -> Told:
    calls = (
        adapters.tell_all(of, state.local.prober.asker, what, body, of.__getitem__)
        for state, of in keys.items()
    )
    return Told(results=[one for results in await asyncio.gather(*calls) for one in results])


def cut_off(doors: Doors) -> Failed:
    return {"shared state": f"no engine was told, since {reach.why_cut_off(doors)}"}


def _shared_out(members: dict[Worker, dict[str, bool]]) -> dict[Worker, list[str]]:
    """Give each address to the first worker that it answers, or else to the first that has it."""
    tellers: dict[str, Worker] = {}
    for must_answer in (True, False):
        for worker, of_worker in members.items():
            for address, answers in of_worker.items():
                if answers or not must_answer:
                    tellers.setdefault(address, worker)
    shares = defaultdict[Worker, list[str]](list)
    for address, worker in tellers.items():
        shares[worker].append(address)
    return shares


def _all_failed(errand: _Errand, why: str) -> Told:
    return Told(dict.fromkeys(_urls(errand.addresses), why))


def _urls(addresses: Iterable[str]) -> list[str]:
    return [Address.parse(address).url for address in addresses]
