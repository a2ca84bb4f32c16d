"""Making a change to this worker's members, and the directives that bring it to the others."""

import time

from pd_proxy.admin.change import Change, Member
from pd_proxy.discovery.roster import drain_progress
from pd_proxy.fleet.directives import EVERY_DEPLOYMENT, MOST_IN_FORCE, Directive, Key, Kind
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.rosters import added, key_of_drain
from proxy_core.errors import ProxyError
from registry.messages import NodeCommand

_ONE_OF = {"prefill": "prefiller", "decode": "decoder"}


def make(kind: Kind, change: Change, fleet: Fleet) -> bool:
    """Return whether that was news. Raises ProxyError, and then nothing has changed."""
    if fleet.rosters:
        _check_room(kind, change, fleet)
    step = {Kind.ADD: _add, Kind.DRAIN: _drain, Kind.REMOVE: _remove}[kind]
    is_news, directives = step(change, fleet)
    if fleet.rosters:
        fleet.directives.give(directives + _overruled(directives, fleet), time.time())
        fleet.follow_directives()
    return is_news


def _check_room(kind: Kind, change: Change, fleet: Fleet) -> None:
    in_force = [
        directive.key for directive in fleet.directives.edition().directives if directive.in_force
    ]
    known = {key.address for key in in_force if kind in (key.kind, Kind.ADD)}
    new = {str(spec.address) for spec in change.specs} - known
    if new and len(in_force) + len(new) > MOST_IN_FORCE:
        why = f"front doors share at most {MOST_IN_FORCE} additions, drains and removals"
        raise ProxyError(400, f"{why}; put back the members that have gone", "instances")


def _add(change: Change, fleet: Fleet) -> tuple[bool, list[Directive]]:
    nodes = {spec: change.node_of(spec.address) for spec in change.specs}
    members = [
        (r, spec) for spec in nodes if not nodes[spec] for r in change.homes_of(spec.address)
    ]
    # All or nothing.
    for roster, spec in members:
        if why := roster.why_not_added(change.role, spec):
            raise ProxyError(400, why)
    directives, scope = [], change.said.deployment or EVERY_DEPLOYMENT
    for roster, spec in members:
        roster.add(change.role, spec)
        name = change.rosters[roster]
        new = (one for one in fleet.states[name].agreed.added if one.spec.address == spec.address)
        directives += [added(name, one) for one in new]
        group = (node.address for one in roster.find(spec.address) for node in roster.group_of(one))
        for address in {spec.address, *group}:
            directives.append(Directive(Key(Kind.REMOVE, str(address), scope), False))
            directives.append(Directive(key_of_drain(address, scope, fleet.deployments), False))
    for spec, node in nodes.items():
        if node:
            node.roster.tell_rank(node.endpoint, spec.address, NodeCommand.RESUME)
    return True, directives


def _drain(change: Change, fleet: Fleet) -> tuple[bool, list[Directive]]:
    nodes = {spec.address: change.node_of(spec.address) for spec in change.specs}
    members = [one for address in nodes if not nodes[address] for one in change.members(address)]
    is_news, directives = not all(endpoint.lifecycle.is_drained for _, endpoint in members), []
    for roster, endpoint in members:
        name = change.rosters[roster]
        key = key_of_drain(endpoint.address, change.said.deployment, fleet.deployments)
        is_cordoned = fleet.states[name].agreed.cordons.is_drained(endpoint.address)
        if not (is_cordoned and fleet.directives.governing(key)):
            directives.append(Directive(key, True, home=name))
        roster.drain(endpoint.address)
    for rank, node in nodes.items():
        if node and not drain_progress(node.endpoint, rank)[0]:
            node.roster.tell_rank(node.endpoint, rank, NodeCommand.DRAIN)
            is_news = True
    return is_news, directives


def _remove(change: Change, _: Fleet) -> tuple[bool, list[Directive]]:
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
    directives, scope = [], change.said.deployment or EVERY_DEPLOYMENT
    for roster, endpoint in members:
        roster.remove(endpoint)
        key = Key(Kind.REMOVE, str(endpoint.address), scope)
        directives.append(Directive(key, True, home=change.rosters[roster]))
    return True, directives


def _overruled(directives: list[Directive], fleet: Fleet) -> list[Directive]:
    """A directive for every deployment ends those for single ones."""
    subjects = {
        directive.key[:2]
        for directive in directives
        if directive.key.deployment == EVERY_DEPLOYMENT
    }
    keys = (
        directive.key for directive in fleet.directives.edition().directives if directive.in_force
    )
    return [Directive(key, False) for key in keys if key.deployment and key[:2] in subjects]


def all_found(change: Change) -> list[Member]:
    return [
        Member(roster, endpoint)
        for roster in change.rosters
        for spec in change.specs
        for endpoint in roster.find(spec.address) or roster.nodes_with(spec.address)
    ]


def about_the_last(change: Change, members: list[Member]) -> list[str]:
    """Warn of each role that the change has left without an engine for some model."""
    warnings = {}
    for roster, endpoint in members:
        pool, role = roster.pools[endpoint.role], _ONE_OF[endpoint.role]
        if any(pool.why_empty(model) for model in endpoint.base_models or [""]):
            name = change.rosters[roster]
            warnings[name, role] = f"that was the last {role} in service in deployment {name}"
    return list(warnings.values())
