"""The engines of one role, and the books of what each is working on."""

from collections.abc import Callable, Sequence, Set
from typing import Self
from weakref import WeakValueDictionary

from proxy_core.endpoints.endpoint import Endpoint, EndpointSpec, Member, Place
from proxy_core.errors import ProxyError
from proxy_core.scheduling.load import Charge, EndpointLoad, GroupLoad, RankLoad
from proxy_core.scheduling.policy import Demand, Policy
from proxy_core.vllm.refusals import KEY_REFUSED
from registry.address import Address

_REASONS_SHOWN = 3
_FIRST_PACE = 10.0
_PACE_SMOOTHING = 0.1


class Reservation:
    """One request, counted against one rank until released. Nothing else changes our counts."""

    __slots__ = ("_is_open", "charge", "member", "node_rank", "number", "pool", "unseen_tokens")

    def __init__(self, charge: Charge, pool: "Pool") -> None:
        place: Place = charge.rank.place
        self.charge, self.member, self.node_rank = charge, place.member, place.node_rank
        self.unseen_tokens = 0.0  # the most that a reply which is not streamed may still grow by
        self.pool, self._is_open = pool, True
        self.member.in_flight += 1
        self.member.requests += 1
        self.number = self.member.requests

    def note_tick(self, tokens: int, ticks: int = 1) -> None:
        """A reply that we cannot see is taken to grow as fast as those that we can."""
        pool = self.pool
        if tokens:
            pool.pace += _PACE_SMOOTHING * (tokens / ticks - pool.pace)
            self.unseen_tokens = 0
        elif self.unseen_tokens:
            tokens = round(min(max(1, pool.pace), self.unseen_tokens))
            self.unseen_tokens -= tokens
        if tokens:
            self.charge.grow(tokens)

    def release(self) -> None:
        if self._is_open:
            self._is_open = False
            self.member.in_flight -= 1
            self.charge.release()
            self.pool.on_release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Pool:
    def __init__(self, role: str, policy: Policy, slots: int = 0) -> None:
        self.role = role
        self.policy = policy
        self.slots = slots  # for each rank; 0 is no limit
        self.pace = _FIRST_PACE  # tokens that a stream gains in a tick
        self.output_tokens = 0
        self.endpoints: dict[Address, Endpoint] = {}
        self.on_release: Callable[[], None] = lambda: None
        self._groups: WeakValueDictionary[str, GroupLoad] = WeakValueDictionary()

    def add(self, spec: EndpointSpec, named: bool) -> Endpoint:
        endpoint = self.endpoints[spec.address] = Endpoint(self.role, spec, named, self.slots)
        return endpoint

    def regroup(self, endpoint: Endpoint) -> None:
        """Call this when the engine's heartbeat has changed."""
        name, alone = endpoint.group, GroupLoad()
        endpoint.books.join(self._groups.setdefault(name, alone) if name else alone)

    def group_of(self, endpoint: Endpoint) -> list[Endpoint]:
        """It, and the nodes with which it shares a collective and so its fate."""
        if not (name := endpoint.group):
            return [endpoint]
        return [other for other in self.endpoints.values() if other.group == name]

    def serving(self, model: str = "", avoid: Set[Endpoint] = frozenset()) -> list[Member]:
        return [member for endpoint in self.eligible(model, avoid) for member in endpoint.members]

    def eligible(self, model: str = "", avoid: Set[Endpoint] = frozenset()) -> list[Endpoint]:
        """Those to avoid, and then the ejected, are used only when there are no others."""
        endpoints = [e for e in self.endpoints.values() if e.can_serve and e.serves(model)]
        if avoid:
            endpoints = [endpoint for endpoint in endpoints if endpoint not in avoid] or endpoints
        return [endpoint for endpoint in endpoints if not endpoint.ejected_reason] or endpoints

    def why_empty(self, model: str = "") -> str:
        """Why no member can take a request for the model, or "" if one can."""
        if any(e.can_serve and e.serves(model) for e in self.endpoints.values()):
            return ""
        if not self.endpoints:
            return f"no {self.role} engine has registered or been named"
        wanted = f" the model {model!r:.200}" if model else ""
        return f"no {self.role} engine is serving{wanted} ({self.absences(model) or 'none has it'})"

    def outage(self, model: str = "") -> ProxyError:
        """The error for a request that no member can take."""
        return ProxyError(502 if self.refuses_our_key(model) else 503, self.why_empty(model))

    def refuses_our_key(self, model: str = "") -> bool:
        """Whether that is why no member can take a request. Waiting would not mend it."""
        endpoints = [endpoint for endpoint in self.endpoints.values() if endpoint.serves(model)]
        return bool(endpoints) and all(
            endpoint.health.reason == KEY_REFUSED for endpoint in endpoints
        )

    def absences(self, model: str = "") -> str:
        absent = [e for e in self.endpoints.values() if not e.can_serve and e.serves(model)]
        reasons = [f"{e.address} is {e.state}: {e.reason}" for e in absent[:_REASONS_SHOWN]]
        if len(absent) > _REASONS_SHOWN:
            reasons.append(f"and {len(absent) - _REASONS_SHOWN} more")
        return "; ".join(reasons)

    def reserve(self, nodes: Sequence[EndpointLoad], demand: Demand) -> Reservation:
        """Pick a rank on one of the nodes, which must be some of `open_nodes`."""
        return self.reserve_on(self.policy.pick(nodes, demand), demand)

    def reserve_on(self, rank: RankLoad, demand: Demand) -> Reservation:
        return Reservation(self.policy.charge(rank, demand), self)
