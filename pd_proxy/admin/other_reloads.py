"""Having the other front doors reload. Each reads its own config file."""

import asyncio
from typing import Any

from msgspec import Struct

from pd_proxy.admin.reach import doors_in_answer
from pd_proxy.admin.reloading import Reloader
from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Call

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
        doors.answer(_RELOAD, self._reload_for)

    async def run(self) -> dict[str, Any]:
        """We have reloaded. Return the keys that tell of all front doors in the answer."""
        doors, asked, done = self._doors, dict[str, Worker](), dict[Worker, _Reloaded]()
        # Any one worker reloads its siblings too. A door may come back while we wait for another.
        while new := {one.door_id: one for one in self._others() if one.door_id not in asked}:
            asked |= new
            calls = (doors.ask(_RELOAD, True, one.id, _LONGEST_RELOAD) for one in new.values())
            for answers in await asyncio.gather(*calls):
                done |= answers.by_worker
        restarts = [*self._reloader.status.needs_restart]
        restarts += [key for one in done.values() for key in one.needs_restart]
        failed = {worker.door: _REFUSED for worker, one in done.items() if one.has_failed}
        keys = doors_in_answer(doors, [one.door for one in asked.values() if one not in done])
        if failed:
            applied = [door for door in keys["doors"] if door not in failed]
            keys |= {"doors": applied, "failed": list(failed), "reasons": failed}
        return {"success": not failed, "needs_restart": list(dict.fromkeys(restarts))} | keys

    def _others(self) -> list[Worker]:
        return [one for one in self._doors.others if one.door_id != self._doors.me.door_id]

    async def _reload_for(self, asker: Worker, _: bool) -> _Reloaded:
        settings = self._reloader.current.process
        if not (settings.config or settings.ssl_certfile):
            return _Reloaded()
        outcome = await asyncio.shield(self._reloader.start())
        return _Reloaded(bool(outcome.error), list(outcome.needs_restart))
