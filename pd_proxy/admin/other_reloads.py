"""Having the other front doors reload. Each reads its own config file."""

import asyncio
from typing import Any

from msgspec import Struct

from pd_proxy.admin.reach import doors_in_answer
from pd_proxy.admin.reloading import Reloader
from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Call
from proxy_core.tasks import spawn
from registry import clock

# The reason may quote the file, so it does not travel through the store.
_REFUSED = "it has refused its config file, and its log has the reason"
_LONGEST_RELOAD = 60.0


class _Reloaded(Struct, frozen=True):
    has_failed: bool = False
    needs_restart: list[str] = []


_RELOAD = Call("admin.reload", bool, _Reloaded)


class OtherReloads:
    def __init__(self, doors: Doors, reloader: Reloader) -> None:
        self._doors, self._reloader = doors, reloader
        self._behind: set[str] = set()  # the ids of doors that may still accept a revoked key
        doors.answer(_RELOAD, self._reload_for)
        doors.before_each_tick(self._ask_those_that_are_back)

    async def run(self) -> dict[str, Any]:
        """We have reloaded. Return the keys that tell of all front doors in the answer."""
        doors, asked, done = self._doors, dict[str, Worker](), dict[Worker, _Reloaded]()
        # A door may come back while we wait for another.
        while new := {door: one for door, one in self._others().items() if door not in asked}:
            asked |= new
            for answers in await asyncio.gather(*map(self._ask, new.values())):
                done |= answers
        lost = {one.door_id for one in doors.lost(clock.now())}
        self._behind |= lost - asked.keys() - {doors.me.door_id}
        restarts = [*self._reloader.status.needs_restart]
        restarts += [key for one in done.values() for key in one.needs_restart]
        failed = {worker.door: _REFUSED for worker, one in done.items() if one.has_failed}
        keys = doors_in_answer(doors, [one.door for one in asked.values() if one not in done])
        if names := ", ".join(keys.get("unreached", ())):
            keys["warning"] = f"there is no word from {names}, where a reload follows once there is"
        if failed:
            applied = [door for door in keys["doors"] if door not in failed]
            keys |= {"doors": applied, "failed": list(failed), "reasons": failed}
        return {"success": not failed, "needs_restart": list(dict.fromkeys(restarts))} | keys

    def _others(self) -> dict[str, Worker]:
        """Return one worker of each door, which reloads its siblings too."""
        doors = self._doors
        return {one.door_id: one for one in doors.others if one.door_id != doors.me.door_id}

    async def _ask(self, worker: Worker) -> dict[Worker, _Reloaded]:
        self._behind.discard(worker.door_id)
        answers = await self._doors.ask(_RELOAD, True, worker.id, _LONGEST_RELOAD)
        if not answers.by_worker:
            self._behind.add(worker.door_id)
        return answers.by_worker

    def _ask_those_that_are_back(self) -> None:
        if not self._behind or self._doors.why_out_of_touch(now := clock.now()):
            return
        others = self._others()
        for door in self._behind & others.keys():
            spawn(self._ask(others[door]))
        self._behind &= {one.door_id for one in self._doors.lost(now)} - others.keys()

    async def _reload_for(self, asker: Worker, _: bool) -> _Reloaded:
        settings = self._reloader.current.process
        if not (settings.config or settings.ssl_certfile):
            return _Reloaded()
        outcome = await asyncio.shield(self._reloader.start())
        return _Reloaded(bool(outcome.error), list(outcome.needs_restart))
