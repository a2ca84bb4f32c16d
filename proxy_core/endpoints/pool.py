"""The endpoints of one role, and the policy that chooses among their ranks. No I/O."""

import functools
import math
import secrets
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

from proxy_core.endpoints.endpoint import Endpoint, Rank, ranks_of
from proxy_core.endpoints.lifecycle import Fault
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.errors import ProxyError
from proxy_core.family import EngineFamily
from proxy_core.scheduling.load import EndpointLoad, GroupLoad, Reservation
from proxy_core.scheduling.policy import Demand, Policy
from registry.address import Address

_REASONS_SHOWN = 3
# Where engines list no models, clients can make up any number of names.
_MOST_MODELS_REMEMBERED = 64
_MOST_EVER_LISTED = 4096


class Sharer(Protocol):
    """Shares one pool's load and slots with other workers."""

    def adopt(self, endpoint: Endpoint) -> None:
        """The endpoint is new, or its ranks may be."""

    def set_slots(self, slots: int) -> None: ...


@dataclass(eq=False, repr=False)
class Pool:
    """Knows which endpoints can take a request, and reserves a rank on one of them."""

    role: str
    policy: Policy
    slots: int = 0  # for each rank; 0 is no limit
    deployment: str = ""
    family: EngineFamily = field(kw_only=True)

    def __post_init__(self) -> None:
        self.endpoints: dict[Address, Endpoint] = {}
        # A reload has taken these out. They serve only requests that would otherwise be lost.
        self.dropped: list[Endpoint] = []
        # The names that endpoints have listed, even if none does now. The latest comes last.
        self.ever_listed: dict[str, None] = {}
        self._made: WeakSet[Endpoint] = WeakSet()
        self._nodes_pick_ranks = False
        self._groups: WeakValueDictionary[str, GroupLoad] = WeakValueDictionary()
        # Answers that every request needs, by model, until an endpoint changes.
        self._eligible = functools.lru_cache(_MOST_MODELS_REMEMBERED)(self._find_eligible)
        self.longest_context = functools.lru_cache(_MOST_MODELS_REMEMBERED)(self._find_longest)
        self._subscribers: list[Callable[[], None]] = []
        self.our_name = secrets.token_hex(4)  # under which DP proxies report our requests
        # Our own name, and those of the workers that tell us their load themselves.
        self.counted_senders = frozenset([self.our_name])
        self._sharer: Sharer | None = None

    def share(self, sharer: Sharer) -> None:
        """Call this before any request has a reservation."""
        self._sharer = sharer
        self.configure(self.policy, self.slots, self._nodes_pick_ranks)
        for endpoint in self.every_endpoint():
            sharer.adopt(endpoint)

    def count_senders(self, names: Set[str]) -> None:
        """These workers tell us their load, so a DP proxy's report of it must not be added."""
        self.counted_senders = frozenset([self.our_name, *names])
        for endpoint in self.endpoints.values():
            if endpoint.load_reports:
                endpoint.note_load(endpoint.load_reports, self.counted_senders)

    def subscribe(self, on_change: Callable[[], None]) -> None:
        self._subscribers.append(on_change)

    def changed(self) -> None:
        """Tell the subscribers that a rank may have gained room, come or gone."""
        for on_change in self._subscribers:
            on_change()

    def configure(self, policy: Policy, slots: int, nodes_pick_ranks: bool) -> None:
        policy.take_over_from(self.policy)
        if self._sharer:
            self._sharer.set_slots(slots)
            # A DP proxy would fill a rank without regard to whose slots are free.
            nodes_pick_ranks &= not slots
        self.policy, self.slots, self._nodes_pick_ranks = policy, slots, nodes_pick_ranks
        for endpoint in self.endpoints.values():
            endpoint.configure(slots, nodes_pick_ranks)

    def set_family(self, family: EngineFamily) -> None:
        self.family = family
        for endpoint in self.endpoints.values():
            endpoint.expect_family(family)

    def family_of_members(self) -> EngineFamily:
        """Return that of the oldest member that could serve. If there is none, it stays."""
        for one in self.endpoints.values():
            if one.lifecycle.is_up and not one.lifecycle.is_drained and one.is_recognised:
                return one.family
        return self.family

    def new_endpoint(self, spec: EndpointSpec, named: bool) -> Endpoint:
        """It is not in the pool until `put_last`."""
        endpoint = Endpoint(
            self.role,
            spec,
            named,
            self.family,
            self.deployment,
            self._forget_answers,
            self._adopt,
            self._note_listing,
        )
        self._made.add(endpoint)
        return endpoint

    def _note_listing(self, names: frozenset[str]) -> None:
        for name in names:
            self.ever_listed.pop(name, None)
            self.ever_listed[name] = None
        while len(self.ever_listed) > _MOST_EVER_LISTED:
            del self.ever_listed[next(iter(self.ever_listed))]

    def _adopt(self, endpoint: Endpoint) -> None:
        if self._sharer:
            self._sharer.adopt(endpoint)

    def every_endpoint(self) -> list[Endpoint]:
        """Return those too that have left or been replaced. A request keeps its own alive."""
        return list(self._made)

    def add(self, spec: EndpointSpec, named: bool) -> Endpoint:
        self.put_last(endpoint := self.new_endpoint(spec, named))
        return endpoint

    def put_last(self, endpoint: Endpoint) -> None:
        """Make it the newest endpoint, whether or not it is in the pool now."""
        self.endpoints.pop(endpoint.address, None)
        self.endpoints[endpoint.address] = endpoint
        self._forget_answers()
        endpoint.configure(self.slots, self._nodes_pick_ranks)

    def remove(self, endpoint: Endpoint) -> None:
        del self.endpoints[endpoint.address]
        self._forget_answers()

    def _forget_answers(self) -> None:
        self._eligible.cache_clear()
        self.longest_context.cache_clear()

    def keep_as_dropped(self, endpoint: Endpoint) -> None:
        self.dropped.append(endpoint)

    def let_go(self, endpoint: Endpoint) -> None:
        if endpoint in self.dropped:
            self.dropped.remove(endpoint)

    def regroup(self, endpoint: Endpoint) -> None:
        """Call this when the endpoint's group has changed."""
        name, alone = endpoint.group, GroupLoad()
        endpoint.load.join(self._groups.setdefault(name, alone) if name else alone)

    def group_of(self, endpoint: Endpoint) -> list[Endpoint]:
        """Return it and the nodes that share its collective, which fail when it does."""
        if not (name := endpoint.group):
            return [endpoint]
        return [other for other in self.endpoints.values() if other.group == name]

    def serving(self, model: str = "") -> list[Endpoint]:
        """Return the endpoints that can serve the model, the ejected ones too."""
        return [e for e in self.endpoints.values() if e.lifecycle.can_serve and e.serves(model)]

    def serving_or_dropped(self, model: str) -> list[Endpoint]:
        """Like `serving`, for a request that has already been accepted."""
        return self.serving(model) or self.still_up(model)

    def still_up(self, model: str) -> list[Endpoint]:
        """Return those of the dropped that could serve the model."""
        return [one for one in self.dropped if one.lifecycle.is_up and one.serves(model)]

    def drained(self, model: str) -> list[Endpoint]:
        """Return those of the drained that could serve the model."""
        drained = (e for e in self.endpoints.values() if e.lifecycle.is_drained and e.serves(model))
        # A drained DP proxy answers /health with 503, however well it is.
        return [e for e in drained if e.lifecycle.is_up or (e.is_node and e.lifecycle.answers)]

    def eligible(self, model: str = "", avoid: Set[Endpoint] = frozenset()) -> list[Endpoint]:
        """Like `serving`, but those to avoid, and then the ejected, only if there are no others."""
        return self._find_eligible(model, avoid) if avoid or self.dropped else self._eligible(model)

    def _find_eligible(self, model: str, avoid: Set[Endpoint] = frozenset()) -> list[Endpoint]:
        endpoints = self.serving_or_dropped(model)
        if avoid:
            endpoints = [endpoint for endpoint in endpoints if endpoint not in avoid] or endpoints
        return [one for one in endpoints if not one.lifecycle.is_ejected] or endpoints

    def eligible_ranks(self, model: str = "", avoid: Set[Endpoint] = frozenset()) -> list[Rank]:
        return ranks_of(self.eligible(model, avoid))

    def _find_longest(self, model: str) -> float:
        """Return the longest context of the endpoints that have the model, up or not."""
        lengths = [one.max_model_len for one in self.endpoints.values() if one.serves(model)]
        return max(lengths, default=math.inf)

    def why_empty(self, model: str = "") -> str:
        """Say why no endpoint can take a request for the model, or "" if one can."""
        for endpoint in self.endpoints.values():
            if endpoint.lifecycle.can_serve and endpoint.serves(model):
                return ""
        if not self.endpoints:
            return f"no {self.role} engine has registered or been named"
        wanted = f" the model {model!r:.200}" if model else ""
        return f"no {self.role} engine is serving{wanted} ({self.absences(model) or 'none has it'})"

    def outage(self, model: str = "") -> ProxyError:
        """Return the error for a request that no endpoint can take."""
        return ProxyError(502 if self.refuses_our_key(model) else 503, self.why_empty(model))

    def refuses_our_key(self, model: str = "") -> bool:
        """Say whether every endpoint with the model does. Waiting would not mend that."""
        faults = {one.lifecycle.fault for one in self.endpoints.values() if one.serves(model)}
        return faults == {Fault.KEY_REFUSED}

    def absences(self, model: str = "") -> str:
        with_model = (one for one in self.endpoints.values() if one.serves(model))
        absent = [one for one in with_model if not one.lifecycle.can_serve]
        reasons = [
            f"{one.address} is {one.lifecycle.state}: {one.lifecycle.reason}"
            for one in absent[:_REASONS_SHOWN]
        ]
        if len(absent) > _REASONS_SHOWN:
            reasons.append(f"and {len(absent) - _REASONS_SHOWN} more")
        return "; ".join(reasons)

    def reserve(self, endpoints: Sequence[EndpointLoad[Rank]], demand: Demand) -> Reservation[Rank]:
        """Pick a rank on one of the endpoints, which come from `with_room`, and reserve it."""
        return self.reserve_on(self.policy.pick(endpoints, demand), demand)

    def reserve_on(self, rank: Rank, demand: Demand) -> Reservation[Rank]:
        return self.policy.reserve(rank, demand, self.changed)
