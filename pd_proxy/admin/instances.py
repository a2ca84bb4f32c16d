"""Adding, draining and removing members. The bodies are those of vllm-ascend's example proxy."""

import logging
from typing import Any, NamedTuple

import msgspec
from quart import Quart, request

from pd_proxy.admin.draining import requests_that_need
from pd_proxy.admin.routes import saving
from pd_proxy.discovery.roster import Roster, drain_progress
from pd_proxy.fleet.fleet import Fleet
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import Admission
from proxy_core.http.body import RequestBody
from proxy_core.observe.series import DEFAULT_DEPLOYMENT
from proxy_core.server.operators import Operators
from proxy_core.server.quart_app import client_host, read_body
from registry import clock
from registry.address import Address
from registry.messages import NodeCommand

log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 2**20
_READ_SECONDS = 10
_ROLES = ("prefill", "decode")


class _Body(msgspec.Struct):
    instances: str | list[str]
    type: str | None = None
    deployment: str | None = None
    node: str | None = None  # the DP proxy whose ranks are meant
    move: bool = False  # a drain does not wait for the streams that can continue elsewhere


class _Member(NamedTuple):
    roster: Roster
    endpoint: Endpoint


class _Change:
    """One request to these routes, and the members that it names."""

    def __init__(self, body: RequestBody, fleet: Fleet) -> None:
        try:
            said = msgspec.json.decode(body.data, type=_Body)
            names = [said.instances] if isinstance(said.instances, str) else said.instances
            specs = {spec.address: spec for spec in map(EndpointSpec.parse, names)}
            self._node = Address.parse(said.node) if said.node else None
        except ValueError as error:
            raise ProxyError(400, f"cannot read the instances: {error}", "instances") from None
        if not specs:
            raise ProxyError(400, "the list of instances is empty", "instances")
        if said.type is not None and said.type not in _ROLES:
            raise ProxyError(400, f"type is {said.type!r:.60}, not prefill or decode", "type")
        self.specs, self.role = list(specs.values()), said.type
        self.moves = said.move
        self.rosters = [one.local.roster for one in fleet.named(said.deployment)]
        self._fleet, self._deployment = fleet, said.deployment

    def homes_of(self, address: Address) -> list[Roster]:
        """Return the rosters that know the address, or else the one that a new member joins."""
        if known := [roster for roster in self.rosters if roster.knows(address)]:
            return known
        choices = self._fleet.named(self._deployment) if self._deployment else self._fleet.in_use
        usual = [one for one in choices if len(choices) == 1 or one.name == DEFAULT_DEPLOYMENT]
        if not usual:
            names = ", ".join(one.name for one in choices)
            raise ProxyError(
                400, f"{address} is new here, so give its deployment: {names}", "deployment"
            )
        return [usual[0].local.roster]

    def members(self, address: Address) -> list[_Member]:
        found = [_Member(roster, one) for roster in self.rosters for one in roster.find(address)]
        if found := [one for one in found if self.role in (None, one.endpoint.role)]:
            return found
        for roster in self.rosters:
            for node in roster.nodes_with(address):
                why = f", and its group needs it: name its node, {node.address}"
                if node.is_independent:
                    why = f" of {node.address}: drain it, and then stop it"
                raise ProxyError(404, f"{address} is a rank{why}", "instances")
        role = f"{self.role} " if self.role else ""
        raise ProxyError(404, f"{address} is not a {role}member of this front door", "instances")

    def has_drained(self, rank: Rank) -> bool:
        """Say whether the rank is one of those named, or steps with one, and is out of service."""
        node, named = rank.endpoint, {spec.address for spec in self.specs}
        if node.lifecycle.is_drained:
            return any(one.address in named for it in self.rosters for one in it.group_of(node))
        names = {address.authority for address in named}
        return rank not in node.ranks and rank.name.split("/")[0] in names

    def node_of(self, address: Address) -> _Member | None:
        """If the address is that of an independent rank, return its DP proxy."""
        if not self._node and any(roster.knows(address) for roster in self.rosters):
            return None
        nodes = [
            _Member(roster, node)
            for roster in self.rosters
            for node in roster.nodes_with(address)
            if node.is_independent and self._node in (None, node.address)
        ]
        if len(nodes) > 1:
            names = ", ".join(str(node.endpoint.address) for node in nodes)
            raise ProxyError(400, f"{address} is a rank of {names}: name one as the node", "node")
        if self._node and not nodes:
            raise ProxyError(404, f"{address} is no independent rank of {self._node}", "node")
        return next(iter(nodes), None)


def add_routes(app: Quart, fleet: Fleet, operators: Operators) -> None:
    # A budget of their own, so that they work when clients have used up theirs.
    admission = Admission(_MAX_BODY_BYTES, 16 * _MAX_BODY_BYTES, _READ_SECONDS)

    async def read_change() -> _Change:
        operators.check_admin(request)
        return _Change(RequestBody.parse(await read_body(request, admission)), fleet)

    async def answer(done: str, change: _Change, is_news: bool = True) -> dict[str, Any]:
        message = f"{done} {', '.join(str(spec.address) for spec in change.specs)}"
        if is_news:
            log.warning("%s, as asked from %s", message, client_host(request))
        members = {
            f"current_{role}_instances": [
                str(address) for one in change.rosters for address in one.pools[role].endpoints
            ]
            for role in _ROLES
        }
        return {"message": message} | members | await saving(fleet)

    @app.post("/instances/add")
    async def add() -> dict[str, Any]:
        _add(change := await read_change())
        return await answer("added", change)

    @app.post("/instances/drain")
    async def drain() -> dict[str, Any]:
        is_news, is_withdrawn, waiting = _drain(change := await read_change(), fleet)
        if change.moves:
            for state in fleet.states.values():
                state.local.mover.move(change.has_drained)
        progress = {"empty": is_withdrawn and not waiting, "open_requests": waiting}
        return await answer("drained", change, is_news) | progress

    @app.post("/instances/remove")
    async def remove() -> dict[str, Any]:
        _remove(change := await read_change())
        return await answer("removed", change)


def _add(change: _Change) -> None:
    nodes = {spec: change.node_of(spec.address) for spec in change.specs}
    members = [
        (r, spec) for spec in nodes if not nodes[spec] for r in change.homes_of(spec.address)
    ]
    # All or nothing.
    for roster, spec in members:
        if why := roster.why_not_added(change.role, spec):
            raise ProxyError(400, why)
    for roster, spec in members:
        roster.add(change.role, spec)
    for spec, node in nodes.items():
        if node:
            node.roster.tell_rank(node.endpoint, spec.address, NodeCommand.RESUME)


def _drain(change: _Change, fleet: Fleet) -> tuple[bool, bool, int]:
    """Return whether that was news, whether all have withdrawn, and their open requests."""
    nodes = {spec.address: change.node_of(spec.address) for spec in change.specs}
    members = [one for address in nodes if not nodes[address] for one in change.members(address)]
    is_news = not all(endpoint.lifecycle.is_drained for _, endpoint in members)
    for roster, endpoint in members:
        roster.drain(endpoint)
    # A group's requests need all its nodes.
    groups = {node for roster, endpoint in members for node in roster.group_of(endpoint)}
    has_withdrawn = all(roster.has_withdrawn(one, clock.now()) for roster, one in members)
    progress = [(has_withdrawn, requests_that_need(groups, fleet.states.values()))]
    for rank, node in nodes.items():
        if node:
            progress.append(said := drain_progress(node.endpoint, rank))
            if not said[0]:
                node.roster.tell_rank(node.endpoint, rank, NodeCommand.DRAIN)
                is_news = True
    return is_news, all(is_out for is_out, _ in progress), sum(count for _, count in progress)


def _remove(change: _Change) -> None:
    members = [
        member
        for spec in change.specs
        if any(r.find(spec.address) for r in change.rosters)
        or not any(r.is_removed(spec.address) for r in change.rosters)
        for member in change.members(spec.address)
    ]
    groups = {node for roster, endpoint in members for node in roster.group_of(endpoint)}
    if rest := groups.difference(endpoint for _, endpoint in members):
        others = ", ".join(sorted(str(node.address) for node in rest))
        raise ProxyError(400, f"a group is removed as one: name {others} too", "instances")
    for roster, endpoint in members:
        roster.remove(endpoint)
