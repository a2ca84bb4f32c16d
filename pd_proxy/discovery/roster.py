"""The members that an operator has named, in the settings or on the /instances routes."""

import asyncio
import math
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pd_proxy.discovery.cordons import Cordons
from pd_proxy.discovery.membership import MOST_ENDPOINTS, Membership
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import State
from proxy_core.endpoints.listings import dp_ranks, rank_name
from proxy_core.endpoints.spec import EndpointSpec
from registry import clock
from registry.address import Address
from registry.messages import Heartbeat, NodeCommand

# A DP proxy sends a heartbeat every 3 s, by default.
_HEARTBEAT_DUE = 4.0


class Named(NamedTuple):
    """One member, as an operator has given it."""

    role: str
    spec: EndpointSpec


class AddedMembers:
    """Those from /instances/add, which a reload leaves alone. This is agreed state."""

    def __init__(self) -> None:
        self._members: dict[Address, Named] = {}

    def __iter__(self) -> Iterator[Named]:
        return iter(self._members.values())

    def add(self, member: Named) -> None:
        self._members[member.spec.address] = member

    def discard(self, address: Address) -> None:
        self._members.pop(address, None)


class Roster:
    """Adds, drains and removes one deployment's members."""

    def __init__(self, membership: Membership, cordons: Cordons, added: AddedMembers) -> None:
        self.pools = {pool.role: pool for pool in (membership.prefillers, membership.decoders)}
        self._added = added
        self._membership = membership
        self._cordons = cordons
        self._configured: list[Named] | None = None
        self._removed: dict[Address, Named] = {}
        self._named_at: WeakKeyDictionary[Endpoint, float] = WeakKeyDictionary()

    # The settings.

    async def look_ahead_at(self, members: list[Named]) -> None:
        """Probe those that `configure` would add."""
        new = [one for one in members if not self._endpoint(one)]
        look = self._membership.look_ahead_at
        await asyncio.gather(*(look(self.pools[one.role], one.spec) for one in new))

    def configure(self, members: list[Named]) -> list[Endpoint]:
        """Follow the settings. Return the endpoints that were dropped for it."""
        before, self._configured = self._configured, members
        gone = set(before or ()).difference(members)
        known, dropped = set(before or ()), []
        for member in members:
            if member in known:
                continue
            address = member.spec.address
            self._added.discard(address)
            if before is None and self.is_removed(address):
                self._removed[address] = member
                continue
            self._membership.readmit(address)
            self._removed.pop(address, None)
            dropped += self._name(member)
        # The new ones are in by now, so that no waiting request sees an outage.
        for member in gone:
            address = member.spec.address
            if self._removed.get(address) == member:
                del self._removed[address]
            if not (endpoint := self._endpoint(member)):
                continue
            if endpoint.heartbeat and member.spec == EndpointSpec(address):
                endpoint.set_named(False)
            else:
                self._membership.drop(endpoint)
                dropped.append(endpoint)
        self._membership.stop_looking_ahead()
        return dropped

    def configured(self) -> set[Address]:
        return {member.spec.address for member in self._configured or ()}

    def _endpoint(self, member: Named) -> Endpoint | None:
        endpoint = self.pools[member.role].endpoints.get(member.spec.address)
        return endpoint if endpoint and endpoint.spec == member.spec else None

    def _name(self, member: Named) -> list[Endpoint]:
        """Make it a named member. Return the endpoint with other options that it replaces."""
        pool = self.pools[member.role]
        if endpoint := self._endpoint(member):
            endpoint.set_named(True)
            return []
        if replaced := pool.endpoints.get(member.spec.address):
            self._membership.drop(replaced)
        endpoint = self._membership.add(pool, member.spec, named=True)
        self._named_at[endpoint] = clock.now()
        self._membership.refresh(endpoint)
        return [replaced] if replaced else []

    # The routes.

    def find(self, address: Address) -> list[Endpoint]:
        return [
            pool.endpoints[address] for pool in self.pools.values() if address in pool.endpoints
        ]

    def is_removed(self, address: Address) -> bool:
        return self._cordons.is_removed(address)

    def knows(self, address: Address) -> bool:
        is_cordoned = self.is_removed(address) or self._cordons.is_drained(address)
        return is_cordoned or bool(self.find(address))

    def why_not_added(self, role: str | None, spec: EndpointSpec) -> str:
        address = spec.address
        for endpoint in self.find(address):
            if role and role != endpoint.role:
                return f"{address} is a {endpoint.role} member already"
            if spec not in (EndpointSpec(address), endpoint.spec):
                return f"{address} is a member already: remove it first to change its options"
        if self.knows(address):
            return ""
        if role is None:
            return f"{address} is new here, so give its type: prefill or decode"
        is_full = len(self.pools[role].endpoints) >= MOST_ENDPOINTS
        return f"there is no room among {role}s" if is_full else ""

    def add(self, role: str | None, spec: EndpointSpec) -> None:
        """Add it, or put it back. One that had registered returns with its next heartbeat."""
        address, is_plain = spec.address, spec == EndpointSpec(spec.address)
        member = None
        if before := self._removed.pop(address, None):
            member = Named(role or before.role, before.spec if is_plain else spec)
        elif role and not self.find(address) and not (self.knows(address) and is_plain):
            member = Named(role, spec)
        if member:
            self.restore(member)
        nodes = [node for one in self.find(address) for node in self.group_of(one)]
        if not nodes:
            self._put_back(address, None)
        for node in nodes:
            self._put_back(node.address, node.heartbeat)
            self._membership.refresh(node)

    def _put_back(self, address: Address, last: Heartbeat | None) -> None:
        # A needless command would stay pending, and undo the next drain made at any front door.
        if self._cordons.is_drained(address) or last is None or last.drained:
            self._membership.commands.put_back(address)
        self._cordons.end_drain(address)
        self._membership.readmit(address)

    def restore(self, member: Named) -> None:
        """Add a member that the settings may not name, and leave any drain of it in place."""
        if not self.find(member.spec.address):
            self._name(member)
            if member not in (self._configured or ()):
                self._added.add(member)

    def group_of(self, endpoint: Endpoint) -> list[Endpoint]:
        return self.pools[endpoint.role].group_of(endpoint)

    def drain(self, address: Address) -> None:
        self._cordons.drain(address)
        self._membership.commands.keep_out(address)
        for endpoint in self.find(address):
            self._membership.refresh(endpoint)

    def remove(self, endpoint: Endpoint) -> None:
        """Take it out of its pool. Its open requests run on."""
        self._cordons.remove(endpoint.address)
        self._added.discard(endpoint.address)
        if endpoint.named:
            self._removed[endpoint.address] = Named(endpoint.role, endpoint.spec)
        endpoint.set_named(False)
        self._membership.leave(endpoint, "an operator has removed it")

    def has_withdrawn(self, endpoint: Endpoint, now: float) -> bool:
        """Say whether a DP proxy has confirmed its drain, and so told its other front doors."""
        lifecycle = endpoint.lifecycle
        may_be_node = endpoint.is_node or not (lifecycle.is_up or lifecycle.fault)
        is_new = now < self._named_at.get(endpoint, -math.inf) + _HEARTBEAT_DUE
        # Until its first heartbeat, we know neither its group nor other front doors' requests.
        if may_be_node and is_new and not endpoint.heartbeat:
            return False
        heartbeats = (node.heartbeat for node in self.group_of(endpoint))
        return not any(said and said.ranks and said.ready for said in heartbeats)

    # What was done at another worker.

    def end_drain(self, address: Address) -> None:
        self._cordons.end_drain(address)
        for endpoint in self.find(address):
            if endpoint.heartbeat and endpoint.heartbeat.drained:
                self._membership.commands.put_back(address)
            self._membership.refresh(endpoint)

    def keep_out(self, address: Address) -> None:
        self._cordons.remove(address)
        for endpoint in self.find(address):
            self.remove(endpoint)

    def readmit(self, address: Address) -> None:
        self._removed.pop(address, None)
        self._membership.readmit(address)

    def restore_the_configured(self) -> None:
        for member in self._configured or ():
            if not self.is_removed(member.spec.address):
                self.restore(member)

    def withdraw(self, member: Named) -> None:
        """It is no longer an added member. It stays if it sends heartbeats."""
        self._added.discard(member.spec.address)
        if endpoint := self._endpoint(member):
            endpoint.set_named(False)
            if not (endpoint.heartbeat and member.spec == EndpointSpec(endpoint.address)):
                self._membership.leave(endpoint, "it is no longer an added member")

    # The ranks behind DP proxies.

    def nodes_with(self, rank: Address) -> list[Endpoint]:
        nodes = self.pools["decode"].endpoints.values()
        return [node for node in nodes if _state_of(node, rank) is not None]

    def tell_rank(self, node: Endpoint, rank: Address, command: NodeCommand) -> None:
        self._membership.commands.tell_rank(node.address, rank, command)
        self._membership.refresh(node)


def drain_progress(node: Endpoint, rank: Address) -> tuple[bool, int]:
    """Say whether a DP proxy has confirmed its rank's drain, and count the rank's requests."""
    load = node.heartbeat.load if node.heartbeat else {}
    listed = node.heartbeat.ranks if node.heartbeat else ()
    size = next(
        (max(one.dp_size, one.named_dp_size) for one in listed if one.address == str(rank)), 1
    )
    names = {rank_name(rank, number) for number in (None, *dp_ranks(size))}
    reports = (it for name, it in load.items() if name in names)
    requests = sum(count for report in reports for count, _ in report.by_sender.values())
    return _state_of(node, rank) == State.DRAINED, requests


def _state_of(node: Endpoint, rank: Address) -> str | None:
    reports = node.heartbeat.ranks if node.heartbeat else ()
    return next((report.state for report in reports if report.address == str(rank)), None)
