"""Keeping this worker's members as the directives say. Only a worker that shares them needs this.

A directive for every deployment holds wherever its member is. Until that registers here, it is
kept in the deployment in which the directive's writer had it.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from weakref import WeakKeyDictionary

from pd_proxy.discovery.roster import Named
from pd_proxy.doors.doors import Doors
from pd_proxy.doors.touch import Touch
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.directives import EVERY_DEPLOYMENT, Directive, Directives, Key, Kind, Stamp
from pd_proxy.fleet.state import DeploymentState
from pd_proxy.fleet.store import Remembered
from proxy_core.endpoints.spec import EndpointSpec
from registry import clock
from registry.address import Address


class Rosters:
    def __init__(
        self, directives: Directives, doors: Doors, deployments: Callable[[], list[Deployment]]
    ) -> None:
        """A deployment that a reload has removed is left to finish with the members that it has."""
        self._directives, self._doors, self._deployments = directives, doors, deployments
        self._drains: WeakKeyDictionary[DeploymentState, dict[Address, Stamp]] = WeakKeyDictionary()
        self._ended_at_last_look: set[Directive] = set()

    def adopt(self, remembered: Mapping[str, Remembered]) -> None:
        """Make directives of what a state file has held without any."""
        directives = []
        for name, one in remembered.items():
            directives += [added(name, member) for member in one.members()]
            directives += [
                Directive(Key(Kind.REMOVE, address, name), True) for address in one.removed
            ]
            for address in one.cordons()[0]:
                directives.append(
                    Directive(key_of_drain(address, name, self._deployments()), True, home=name)
                )
        self._directives.adopt(directives)

    def follow(self) -> None:
        for deployment in self._deployments():
            if (state := deployment.state) not in self._drains:
                self._drains[state] = {}
                # A stale command would drain or put back a DP proxy for every front door.
                state.local.membership.commands.send_only_if(self._is_in_touch)
            self._follow_removals(state)
            self._follow_additions(state)
            self._follow_drains(state)

    def note_reload(self, name: str, arrived: set[Address], departed: set[Address]) -> None:
        """The config file has the last word on the members that it begins or ceases to name."""
        directives = self._directives
        ended = [Key(Kind.REMOVE, str(address), name) for address in arrived]
        ended += [Key(Kind.ADD, str(address), name) for address in departed]
        news = [Directive(key, False) for key in ended if directives.governing(key)]
        cordons = next(one.agreed.cordons for one in self._deployments() if one.name == name)
        for key in (directive.key for directive in directives.in_force(Kind.DRAIN)):
            address, here = Address.parse(key.address), key._replace(deployment=name)
            has_moved_here = address in arrived and cordons.is_drained(address)
            if has_moved_here and directives.governing(key) and not directives.governing(here):
                news.append(Directive(here, True))
        directives.give(news, time.time())

    def look(self) -> None:
        """End the drains that their DP proxies have ended. See cordons.py.

        That takes two looks, since heartbeats that waited in a socket can be older than the drain.
        """
        ended = set(self._ended_by_nodes()) if self._is_in_touch() else set()
        for directive in ended & self._ended_at_last_look:
            self._directives.amend(directive, in_force=False)
        self._ended_at_last_look = ended
        if self._is_in_touch():
            self._directives.date_the_undated()

    def _is_in_touch(self) -> bool:
        return self._doors.touch(clock.now()) is Touch.CURRENT

    def _ended_by_nodes(self) -> Iterator[Directive]:
        for state in (one.state for one in self._deployments()):
            for address, directive in self._wanted(state, Kind.DRAIN).items():
                if not state.agreed.cordons.is_drained(address):
                    yield directive

    def _wanted(self, state: DeploymentState, kind: Kind) -> dict[Address, Directive]:
        wanted, roster = {}, state.local.roster
        for named in {directive.key.address for directive in self._directives.in_force(kind)}:
            if directive := self._directives.governing(Key(kind, named, state.name)):
                address = Address.parse(named)
                is_elsewhere = any(one.local.roster.knows(address) for one in self._deployments())
                is_at_home = directive.home == state.name and not is_elsewhere
                if directive.key.deployment or is_at_home or roster.knows(address):
                    wanted[address] = directive
        return wanted

    def _follow_removals(self, state: DeploymentState) -> None:
        wanted, removed = self._wanted(state, Kind.REMOVE).keys(), state.agreed.cordons.removals()
        for address in wanted - removed:
            state.local.roster.keep_out(address)
        for address in removed - wanted:
            state.local.roster.readmit(address)

    def _follow_additions(self, state: DeploymentState) -> None:
        roster, directives = state.local.roster, self._wanted(state, Kind.ADD).values()
        wanted = [
            Named(directive.role, EndpointSpec.parse(directive.spec)) for directive in directives
        ]
        for member in set(state.agreed.added).difference(wanted):
            roster.withdraw(member)
        for member in sorted(wanted, key=lambda member: str(member.spec)):
            # A removal leaves the directive in force, so that any worker can put the member back.
            if not roster.is_removed(member.spec.address):
                roster.restore(member)
        roster.restore_the_configured()

    def _follow_drains(self, state: DeploymentState) -> None:
        roster, cordons, followed = state.local.roster, state.agreed.cordons, self._drains[state]
        wanted = self._wanted(state, Kind.DRAIN)
        for address in cordons.drains().keys() - wanted.keys():
            roster.end_drain(address)
        for address, directive in wanted.items():
            if address in followed and followed[address] != directive.stamp:
                cordons.end_drain(address)  # what confirmed the last drain says nothing of this one
            elif cordons.is_drained(address) or (address in followed and _is_back(state, address)):
                continue
            roster.drain(address)
        self._drains[state] = {address: directive.stamp for address, directive in wanted.items()}


def added(deployment: str, member: Named) -> Directive:
    key = Key(Kind.ADD, str(member.spec.address), deployment)
    return Directive(key, True, role=member.role, spec=str(member.spec))


def key_of_drain(address: Address, name: str | None, deployments: Iterable[Deployment]) -> Key:
    """A drain follows its member to any deployment, unless several have that member now."""
    is_shared = any(one.name != name and one.local.roster.find(address) for one in deployments)
    return Key(Kind.DRAIN, str(address), name if name and is_shared else EVERY_DEPLOYMENT)


def _is_back(state: DeploymentState, address: Address) -> bool:
    found = state.local.roster.find(address)
    return any(one.heartbeat and not one.heartbeat.drained for one in found)
