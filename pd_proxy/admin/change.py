"""What a call to the /instances routes names, among this worker's members."""

from typing import NamedTuple

import msgspec

from pd_proxy.discovery.roster import Roster
from pd_proxy.fleet.fleet import Fleet
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.errors import ProxyError
from proxy_core.observe.series import DEFAULT_DEPLOYMENT
from registry.address import Address

ROLES = ("prefill", "decode")


class Body(msgspec.Struct):
    instances: str | list[str]
    type: str | None = None
    deployment: str | None = None
    node: str | None = None  # the DP proxy whose ranks are meant
    move: bool = False  # a drain does not wait for the streams that can continue elsewhere


class Member(NamedTuple):
    roster: Roster
    endpoint: Endpoint


class Change:
    """One request to these routes, and the members that it names."""

    def __init__(self, said: Body, fleet: Fleet) -> None:
        try:
            names = [said.instances] if isinstance(said.instances, str) else said.instances
            specs = {spec.address: spec for spec in map(EndpointSpec.parse, names)}
            self._node = Address.parse(said.node) if said.node else None
        except ValueError as error:
            raise ProxyError(400, f"cannot read the instances: {error}", "instances") from None
        if not specs:
            raise ProxyError(400, "the list of instances is empty", "instances")
        if said.type is not None and said.type not in ROLES:
            raise ProxyError(400, f"type is {said.type!r:.60}, not prefill or decode", "type")
        self.specs, self.role = list(specs.values()), said.type
        self.said, self._fleet, self._deployment = said, fleet, said.deployment
        named = (one for one in fleet.deployments if said.deployment in (None, one.name))
        self.rosters = {one.local.roster: one.name for one in named}

    @property
    def is_known(self) -> bool:
        """Whether we have every address, as a member or as a rank."""
        return all(
            any(
                roster.find(spec.address) or roster.nodes_with(spec.address)
                for roster in self.rosters
            )
            for spec in self.specs
        )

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

    def members(self, address: Address) -> list[Member]:
        found = [Member(roster, one) for roster in self.rosters for one in roster.find(address)]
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
        names = {address.location for address in named}
        return rank not in node.ranks and rank.engine_name in names

    def node_of(self, address: Address) -> Member | None:
        """If the address is that of an independent rank, return its DP proxy."""
        if not self._node and any(roster.knows(address) for roster in self.rosters):
            return None
        nodes = [
            Member(roster, node)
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
