"""An engine is one HTTP address. It is one member, or one for each rank behind that address."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pd_proxy.link.client import LinkClient
from proxy_core.endpoints.activity import Activity
from proxy_core.endpoints.health import Health, State
from proxy_core.endpoints.timing import Timing
from proxy_core.scheduling.load import EndpointLoad, RankLoad
from proxy_core.scheduling.prefixes import RecentPrefixes
from registry.address import Address
from registry.messages import MAX_DP_SIZE, Heartbeat, LoadReport, RankReport

_NO_LOAD = LoadReport()


@dataclass(frozen=True, slots=True)
class EndpointSpec:
    address: Address
    dp_size: int = 1
    kv_address: Address | None = None

    @classmethod
    def parse(cls, text: str) -> "EndpointSpec":
        """Read `ADDRESS[,dp=N][,kv=HOST:PORT]`. Raises ValueError with the reason."""
        address, *options = text.split(",")
        dp_size, kv_address = 1, None
        for option in options:
            name, _, value = option.strip().partition("=")
            if name == "kv":
                kv_address = Address.parse(value)
            elif name != "dp":
                raise ValueError(
                    f"{option!r} is not dp=N or kv=HOST:PORT; for more engines, repeat the flag"
                )
            elif not value.isdecimal() or not 1 <= (dp_size := int(value)) <= MAX_DP_SIZE:
                raise ValueError(f"dp={value} is not a number of ranks from 1 to {MAX_DP_SIZE}")
        return cls(Address.parse(address), dp_size, kv_address)


@dataclass(frozen=True, slots=True)
class NodeRank:
    """A rank behind a DP proxy, as a front door knows it."""

    name: str
    kv_address: Address | None
    shares_port: bool


class Place(NamedTuple):
    """The way to one rank."""

    member: "Member"
    node_rank: NodeRank | None

    @property
    def name(self) -> str:
        return (self.node_rank or self.member).name


class Epoch:
    """One unbroken run of an engine. What is known of its caches is weakly keyed by this."""


class Endpoint:
    def __init__(self, role: str, spec: EndpointSpec, named: bool, slots: int = 0) -> None:
        self.role = role
        self.spec = spec
        self.address = spec.address
        self.kv_address = self._named_kv_address = spec.kv_address
        self.label = f"{role} {spec.address}"
        self.named = named  # by a flag, as opposed to having registered
        self.health = Health()
        self.epoch = Epoch()
        self.standby_reason = ""
        self.is_drained = False  # then it has a `standby_reason` too
        self.ejected_reason = ""
        self.load: dict[str, LoadReport] = {}  # as a DP proxy last reported it
        self.heard_at = -math.inf  # when a leg last had output from it
        self.heartbeat: Heartbeat | None = None
        self.node_ranks: list[NodeRank] = []  # those that serve, if this is a DP proxy
        self.picks_own_ranks = False
        self.has_signs = False  # it is a DP proxy that can say how its ranks are doing
        self.is_proxy = False  # its metrics are a DP proxy's
        self.version = ""  # vLLM's, if it has said
        self.link: LinkClient | None = None
        self.models: list[dict[str, Any]] = []
        self.model_names: frozenset[str] = frozenset()
        self.max_model_len: float = math.inf
        self.listed_at = -math.inf
        self.members = [Member(self, rank) for rank in _dp_ranks(spec.dp_size)]
        self.books = EndpointLoad(slots)
        self._books_by_place: dict[Place, RankLoad] = {}
        self._open_books()

    @property
    def state(self) -> State:
        if self.standby_reason:
            return State.DRAINED if self.is_drained else State.STANDBY
        if self.ejected_reason and self.health.state is State.UP:
            return State.EJECTED
        return self.health.state

    @property
    def can_serve(self) -> bool:
        """If need be, an ejected engine can."""
        return not self.standby_reason and self.health.state is State.UP

    @property
    def is_node(self) -> bool:
        """Whether it is a DP proxy, whether or not it heartbeats to us."""
        return self.has_signs or self.is_proxy or bool(self.heartbeat and self.heartbeat.ranks)

    @property
    def ready_link(self) -> LinkClient | None:
        return self.link if self.link and self.link.ready else None

    @property
    def group(self) -> str:
        """The name of the group that it shares with other nodes, if any."""
        return self.heartbeat.group.name if self.heartbeat and self.heartbeat.group else ""

    @property
    def reason(self) -> str:
        return self.standby_reason or self.health.reason or self.ejected_reason

    def serves(self, model: str) -> bool:
        """An engine that lists no models serves any, and no model is any engine's own."""
        return not model or not self.model_names or model in self.model_names

    def set_models(self, models: list[dict[str, Any]]) -> None:
        self.models = [model for model in models if isinstance(model.get("id"), str)]
        self.model_names = frozenset(model["id"] for model in self.models)
        lengths = [model.get("max_model_len") for model in self.models]
        self.max_model_len = max((one for one in lengths if isinstance(one, int)), default=math.inf)

    def begin_life(self) -> None:
        self.epoch, self.ejected_reason = Epoch(), ""
        for member in self.members:
            member.strikes = 0
        self.forget_caches()

    def forget_caches(self) -> None:
        for rank in self._books_by_place.values():
            rank.cache = RecentPrefixes()

    def hear(self, heartbeat: Heartbeat | None) -> None:
        """Take in the latest heartbeat, or the lack of one. What a flag says stands."""
        # An equal one may have a newer load.
        before, self.heartbeat = self.heartbeat, heartbeat
        if heartbeat is before or heartbeat == before:
            return
        self.begin_life()
        reports = heartbeat.ranks if heartbeat else ()
        ranks = (rank for report in reports for rank in _node_ranks(report))
        self.node_ranks = list(itertools.islice(ranks, MAX_DP_SIZE))
        self.kv_address = self._named_kv_address
        # A DP proxy's `zmq_address` is its register port.
        if heartbeat and not reports and not self.kv_address:
            self.kv_address = _address_or_none(heartbeat.zmq_address)
        if heartbeat and not self.named and heartbeat.dp_size != len(self.members):
            self.members = [Member(self, rank) for rank in _dp_ranks(heartbeat.dp_size)]
        self._open_books()

    def hear_load(self, load: dict[str, LoadReport], our_name: str) -> None:
        """Take in what a DP proxy says of its ranks."""
        self.load = load
        for rank in self.books.ranks:
            said = load.get(rank.place.name, _NO_LOAD)
            others = [pair for sender, pair in said.by_sender.items() if sender != our_name]
            rank.set_load_of_others(*_total(others))
            rank.set_ceiling(math.inf if said.ceiling is None else said.ceiling)

    def load_of(self, rank: RankLoad) -> tuple[int, int]:
        """Its requests and tokens. If the node picks, our books of its ranks hold only in sum."""
        if not (self.picks_own_ranks and self.node_ranks):
            return rank.requests, rank.tokens
        return _total(self.load.get(rank.place.name, _NO_LOAD).by_sender.values())

    def _open_books(self) -> None:
        places = [Place(self.members[0], rank) for rank in self.node_ranks]
        places = places or [Place(member, None) for member in self.members]
        # A rank that is away for a moment still has its requests when it is back.
        kept = {place: rank for place, rank in self._books_by_place.items() if rank.own_requests}
        known = self._books_by_place
        current = {place: known.get(place) or RankLoad(place) for place in places}
        self._books_by_place = kept | current
        self.books.set_ranks(list(current.values()))

    def report(self) -> RankReport:
        kv_address = str(self.kv_address or "")
        return RankReport(str(self.address), self.state.value, kv_address, len(self.members))


@dataclass(eq=False, slots=True)
class Member:
    endpoint: Endpoint
    dp_rank: int | None
    in_flight: int = 0
    requests: int = 0
    strikes: int = 0  # failures in a row that were its fault
    hand_offs: int = 0  # prompts whose KV a decoder may still need from it
    timing: Timing = field(default_factory=Timing)
    activity: Activity = field(default_factory=Activity)

    @property
    def name(self) -> str:
        return _rank_name(self.endpoint.address, self.dp_rank)

    @property
    def ranks(self) -> Sequence[RankLoad]:
        """The books of a DP proxy's ranks, or else its own."""
        ranks, position = self.endpoint.books.ranks, self.dp_rank or 0
        return (
            ranks if self.endpoint.node_ranks and not position else ranks[position : position + 1]
        )

    @property
    def tokens(self) -> int:
        return sum(rank.tokens for rank in self.ranks)


def _total(loads: Collection[tuple[int, int]]) -> tuple[int, int]:
    return sum([requests for requests, _ in loads]), sum([tokens for _, tokens in loads])


def _dp_ranks(dp_size: int) -> list[int | None]:
    return [*range(dp_size)] if dp_size > 1 else [None]


def _rank_name(address: Address, dp_rank: int | None) -> str:
    return address.authority if dp_rank is None else f"{address.authority}/{dp_rank}"


def _node_ranks(report: RankReport) -> list[NodeRank]:
    if report.state != State.UP or not (address := _address_or_none(report.address)):
        return []
    kv_address = _address_or_none(report.kv_address)
    return [
        NodeRank(_rank_name(address, dp_rank), kv_address, shares_port=dp_rank is not None)
        for dp_rank in _dp_ranks(report.dp_size)
    ]


def _address_or_none(text: str) -> Address | None:
    try:
        return Address.parse(text)
    except ValueError:
        return None
