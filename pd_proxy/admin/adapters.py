"""Loading and unloading an adapter on whole deployments. admission/adapters.py has the rules."""

import asyncio
import logging
import time
from typing import Any

from quart import request

from pd_proxy.admin import reach
from pd_proxy.admin.engines import Told
from pd_proxy.admin.pausing import Pauses
from pd_proxy.admin.takeover import Intent
from pd_proxy.admission.adapters import Adapter, Stage
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Call
from pd_proxy.fleet.fleet import Fleet
from proxy_core.endpoints import adapters
from proxy_core.endpoints.adapters import Order, Outcome, Result
from proxy_core.endpoints.control import Control
from proxy_core.errors import ProxyError
from proxy_core.tasks import spawn
from registry.address import Address

log = logging.getLogger(__name__)

_LIST_ANEW = Call("admin.list_anew", list[str], bool)
_LONGEST_LISTING = 30.0
# A change that has not ended by then never will.
_LONGEST_CHANGE = 2 * adapters.LOAD.timeout


class AdapterChanges:
    def __init__(self, fleet: Fleet, pauses: Pauses) -> None:
        self._fleet, self._pauses, self._records = fleet, pauses, fleet.memory.adapters
        fleet.doors.answer(_LIST_ANEW, self._list_anew)

    async def change(self, what: Control, order: Order, body: bytes) -> tuple[dict[str, Any], int]:
        """Answer the current request."""
        members = await self._pauses.members_concerned(request.args.get("deployment"))
        members = {name: of for name, of in members.items() if of}
        # It goes on if its caller hangs up, since requests are waiting for it.
        results = await asyncio.shield(spawn(self._change(what, order, body, members)))
        if isinstance(results, ProxyError):
            raise results
        if not results:
            raise ProxyError(503, "nothing has changed, since there is no engine")
        warnings = [
            f"in deployment {name} the engines may now differ, so its requests for this adapter "
            "get a 503 until a load or an unload succeeds on all of them"
            for name in members
            if (record := self._records.get(name, order.lora_name)) and record.stage is Stage.MIXED
        ]
        return adapters.answer_for(results, **await reach.outcome(self._fleet, *warnings))

    async def _change(
        self, what: Control, order: Order, body: bytes, members: dict[str, list[Address]]
    ) -> list[Result] | ProxyError:
        fleet, records, name = self._fleet, self._records, order.lora_name
        busy = ProxyError(409, f"nothing has changed, since another call is changing {name!r:.200}")
        before = {one: records.get(one, name) for one in members}
        if any(map(_is_under_way, before.values())):
            return busy
        is_listed = any(one.catalog.lists(name) for one in fleet.deployments if one.name in members)
        replaces = is_listed or order.load_inplace
        ours = {one: records.begin(one, name, replaces, time.time()) for one in members}
        try:
            fleet.follow_directives()
            # After this, every live worker holds the adapter's requests, and so would a restart.
            await reach.outcome(fleet)
            # Of two calls that began at once, each has now heard of the other.
            is_ours = all(map(self._is_latest, ours.values()))
            results = await self._tell(what, body, list(members)) if is_ours else []
            unloads = what is adapters.UNLOAD
            records.merge(
                record.after(_concerning(members[one], results), before[one], unloads)
                for one, record in ours.items()
            )
        finally:
            records.give_up(one for one in ours.values() if one in records.records)
            fleet.follow_directives()
        done = sum(one.outcome is Outcome.DONE for one in results)
        log.info("%s of %.200r: %d of %d engines did it", what.path, name, done, len(results))
        return results if is_ours else busy

    def _is_latest(self, record: Adapter) -> bool:
        return self._records.get(record.deployment, record.name) == record

    async def _tell(self, what: Control, body: bytes, names: list[str]) -> list[Result]:
        doors = self._fleet.doors
        told = await self._pauses.engines.tell(what, "", Intent(names), body) or Told()
        await asyncio.gather(
            self._list_anew(doors.me, names), doors.ask(_LIST_ANEW, names, within=_LONGEST_LISTING)
        )
        # These were left to another worker, which has not said what came of it.
        unheard = [Result(url, Outcome.UNKNOWN, why) for url, why in told.failed.items()]
        return sorted(told.results + unheard, key=lambda one: (one.node, one.url))

    async def _list_anew(self, _: Worker, names: list[str]) -> bool:
        parts = (one.local for one in self._fleet.deployments if one.name in names)
        await asyncio.gather(
            *(adapters.list_anew(p.membership.endpoints(), p.prober) for p in parts)
        )
        return True


def _is_under_way(record: Adapter | None) -> bool:
    if not record or record.stage is not Stage.CHANGING:
        return False
    return time.time() < record.clock / 1000 + _LONGEST_CHANGE


def _concerning(members: list[Address], results: list[Result]) -> list[Result]:
    urls = {one.url for one in members}
    return [one for one in results if (one.node or one.url) in urls]
