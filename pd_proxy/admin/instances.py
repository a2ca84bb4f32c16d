"""Adding, draining and removing members. The bodies are those of vllm-ascend's example proxy.

A change is checked and made at one worker, whose directives then bring it to the others.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from typing import Any

import msgspec
from quart import Quart, request

from pd_proxy.admin import reach
from pd_proxy.admin.change import ROLES, Body, Change, Member
from pd_proxy.admin.draining import Progress, open_requests, reported_by, requests_that_need
from pd_proxy.admin.members import about_the_last, all_found, make
from pd_proxy.discovery.roster import drain_progress
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Call
from pd_proxy.fleet.directives import Kind
from pd_proxy.fleet.fleet import Fleet
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import Fault
from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import Admission
from proxy_core.http.body import RequestBody
from proxy_core.server.operators import Operators
from proxy_core.server.quart_app import client_host, read_body
from registry import clock

log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 2**20
_READ_SECONDS = 10
_LONGEST_CHANGE = 30.0
_TIME_FOR_GAUGES = 2.0
_DONE = {Kind.ADD: "added", Kind.DRAIN: "drained", Kind.REMOVE: "removed"}


class _Asked(msgspec.Struct, frozen=True):
    kind: Kind
    body: Body
    client: str


class _Answered(msgspec.Struct, frozen=True):
    answer: dict[str, Any] = {}
    error: tuple[int, str, str | None] | None = None


_KNOWS = Call("admin.knows", Body, bool)
_CHANGE = Call("admin.change", _Asked, _Answered)
_PROGRESS = Call("admin.progress", Body, Progress)


def add_routes(app: Quart, fleet: Fleet, operators: Operators) -> None:
    # A budget of their own, so that they work when clients have used up theirs.
    admission = Admission(_MAX_BODY_BYTES, 16 * _MAX_BODY_BYTES, _READ_SECONDS)
    instances = _Instances(fleet)

    @app.post("/instances/<any(add, drain, remove):kind>")
    async def change(kind: str) -> dict[str, Any]:
        operators.check_admin(request)
        data = RequestBody.parse(await read_body(request, admission)).data
        try:
            body = msgspec.json.decode(data, type=Body)
        except ValueError as error:
            raise ProxyError(400, f"cannot read the instances: {error}", "instances") from None
        return await instances.change(_Asked(Kind(kind), body, client_host(request)))


class _Instances:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._doors = fleet, fleet.doors
        self._doors.answer(_KNOWS, self._knows)
        self._doors.answer(_CHANGE, self._change_for)
        self._doors.answer(_PROGRESS, self._progress)

    async def change(self, asked: _Asked) -> dict[str, Any]:
        """Pass it on if it names members that only another worker has."""
        doors, is_known = self._doors, Change(asked.body, self._fleet).is_known
        await reach.check(self._doors)
        try:
            return await self._change(asked)
        except ProxyError:
            known = {} if is_known else (await doors.ask(_KNOWS, asked.body)).by_worker
            if not (worker := next((one for one, knows in known.items() if knows), None)):
                raise
        answers = await doors.ask(_CHANGE, asked, to=worker.id, within=_LONGEST_CHANGE)
        if not (answered := answers.by_worker.get(worker)):
            why = f"{worker.door} was to make this change, and has not answered; repeat the call"
            raise ProxyError(503, why)
        if answered.error:
            raise ProxyError(*answered.error)
        return answered.answer

    async def _knows(self, _: Worker, body: Body) -> bool:
        return Change(body, self._fleet).is_known

    async def _change_for(self, _: Worker, asked: _Asked) -> _Answered:
        try:
            # The call may have waited for us while we were frozen.
            if self._doors.why_out_of_touch(clock.now()):
                raise reach.refusal(self._doors)
            return _Answered(await self._change(asked))
        except ProxyError as error:
            return _Answered(error=(error.status, str(error), error.param))

    async def _change(self, asked: _Asked) -> dict[str, Any]:
        """Raises ProxyError, and then nothing has changed."""
        fleet, kind = self._fleet, asked.kind
        change = Change(asked.body, fleet)
        fleet.named(asked.body.deployment)
        concerned = [] if kind is Kind.ADD else all_found(change)
        is_news = make(kind, change, fleet)
        message = f"{_DONE[kind]} {', '.join(str(spec.address) for spec in change.specs)}"
        if is_news:
            log.warning("%s, as asked from %s", message, asked.client)
        answer: dict[str, Any] = {"message": message}
        for role in ROLES:
            pools = (roster.pools[role] for roster in change.rosters)
            answer[f"current_{role}_instances"] = [str(at) for p in pools for at in p.endpoints]
        if kind is Kind.DRAIN:
            answer |= await self._all_progress(asked.body)
        return answer | await reach.outcome(fleet, *about_the_last(change, concerned))

    async def _all_progress(self, body: Body) -> dict[str, Any]:
        doors = self._doors
        answers = await doors.ask(_PROGRESS, body)
        progress = [await self._progress(doors.me, body), *answers.by_worker.values()]
        is_sure = answers.is_complete and not answers.silent
        count, is_withdrawn = open_requests(progress), all(one.is_withdrawn for one in progress)
        return {"empty": is_sure and is_withdrawn and not count, "open_requests": count}

    async def _progress(self, _: Worker, body: Body) -> Progress:
        change, states = Change(body, self._fleet), list(self._fleet.states.values())
        members, ranks = list[Member](), list[tuple[bool, int]]()
        for address in (spec.address for spec in change.specs):
            # This worker may not have the member.
            with contextlib.suppress(ProxyError):
                if node := change.node_of(address):
                    ranks.append(drain_progress(node.endpoint, address))
                else:
                    members += change.members(address)
        for state in states if body.move else ():
            state.local.mover.move(change.has_drained)
        # A group's requests need all its nodes.
        groups = {node for roster, endpoint in members for node in roster.group_of(endpoint)}
        in_engines = await self._in_engines(groups) if self._doors.lost(clock.now()) else []
        is_out = [roster.has_withdrawn(one, clock.now()) for roster, one in members]
        addresses = {one.address for one in groups} | {spec.address for spec in change.specs}
        return Progress(
            all(is_out + [is_drained for is_drained, _ in ranks]) and None not in in_engines,
            requests_that_need(addresses, states),
            [state.local.membership.our_name for state in states],
            reported_by(groups),
            sum(count for _, count in ranks),
            sum(filter(None, in_engines)),
        )

    async def _in_engines(self, endpoints: Iterable[Endpoint]) -> list[int | None]:
        """A lost worker may still have requests there, which only the engine itself can show."""

        async def ask(endpoint: Endpoint) -> int | None:
            prober = self._fleet.states[endpoint.deployment].local.prober
            if await prober.read_gauges(endpoint, clock.now(), _TIME_FOR_GAUGES):
                ranks = endpoint.ranks
                if all(rank.has_gauges for rank in ranks):
                    count = sum(r.seats.reading.waiting + r.seats.reading.running for r in ranks)
                    # A prefiller's KV is no longer a request, but a decoder has yet to read it.
                    return count or (None if any(rank.kv_use for rank in ranks) else 0)
            return 0 if endpoint.lifecycle.fault is Fault.UNREACHABLE else None

        # A DP proxy reports everyone's requests.
        engines = (one for one in endpoints if not (one.heartbeat and one.heartbeat.ranks))
        return await asyncio.gather(*map(ask, {one.address: one for one in engines}.values()))
