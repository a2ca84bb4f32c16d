"""An endpoint is one HTTP address: an engine or a DP proxy. It has one rank or more. No I/O."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from dataclasses import dataclass

from proxy_core.api.route import Route
from proxy_core.endpoints.activity import Activity, Liveness
from proxy_core.endpoints.builds import Card, digest, roots_of
from proxy_core.endpoints.lifecycle import Lifecycle
from proxy_core.endpoints.listings import Listing, address_or_none, dp_ranks, listings_of, rank_name
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.endpoints.stats import MemberStats
from proxy_core.family import EngineFamily
from proxy_core.family.gauges import Expiries, PromptTokens
from proxy_core.family.traits import UNKNOWN, Traits
from proxy_core.relay.leg import Leg
from proxy_core.scheduling.load import EndpointLoad, RankLoad
from proxy_core.scheduling.seats import Reading
from registry import clock
from registry.address import Address
from registry.messages import MAX_DP_SIZE, Build, Heartbeat, LoadReport, RankReport

_NO_LOAD = LoadReport()


class Rank(RankLoad):
    """One data-parallel rank. It is what a policy picks, and what a leg is sent to."""

    __slots__ = (
        "__weakref__",
        "_listing",
        "dp_rank",
        "endpoint",
        "is_behind_proxy",
        "name",
        "shared_name",
        "stats",
    )

    def __init__(self, endpoint: "Endpoint", stats: MemberStats, listing: Listing | None) -> None:
        super().__init__()
        self.endpoint = endpoint
        self.stats = stats
        self.name = (listing or stats).name
        # By this, all workers know it. Two DP proxies can each have a rank at 127.0.0.1:8000.
        owner = endpoint.label if listing else endpoint.role
        self.shared_name = f"{endpoint.deployment} {owner} {self.name}"
        self.dp_rank = stats.dp_rank  # its number behind an engine's port, if we have to name it
        self.is_behind_proxy = listing is not None
        self._listing = listing

    @property
    def shares_port(self) -> bool:
        return self.dp_rank is not None or bool(self._listing and self._listing.shares_port)

    @property
    def engine_name(self) -> str:
        """The location of its engine, which is its name without its number there."""
        return self.name.rpartition("/")[0] if self.shares_port else self.name

    @property
    def has_gauges(self) -> bool:
        return self.seats.reading.number > 0

    @property
    def build_digest(self) -> bytes:
        """Which of its DP proxy's builds it has, if that has said."""
        return self._listing.build.encode() if self._listing else b""

    @property
    def kv_address(self) -> Address | None:
        return (self._listing or self.endpoint).kv_address

    def activity_for(self, route: Route) -> Activity:
        """Return the activity that concerns a request which was sent to this rank."""
        may_be_elsewhere = self.dp_rank is not None and self.endpoint.ignores_rank_on(route)
        return self.endpoint.activity if may_be_elsewhere else self.stats.activity

    def note_report(self, said: LoadReport, counted: Set[str]) -> None:
        strangers = [pair for sender, pair in said.by_sender.items() if sender not in counted]
        self.set_load_of_strangers(*_total(strangers))
        self.set_ceiling(math.inf if said.ceiling is None else said.ceiling)
        kv_use = None if said.kv_permille is None else said.kv_permille / 1000
        self.note_kv(said.cache_tokens, kv_use)
        if said.gauges:
            self.note_reading(Reading(*said.gauges), clock.now())

    def add(self, requests: int, sequences: int, tokens: int) -> None:
        super().add(requests, sequences, tokens)
        if requests:
            self.stats.count_requests(requests)


@dataclass(eq=False, repr=False)
class Endpoint:
    """What we know about one address. Its state changes only through `lifecycle`."""

    role: str
    spec: EndpointSpec
    named: bool  # by an operator, as opposed to having registered
    family: EngineFamily  # of the engine, or of those behind the DP proxy
    deployment: str = ""  # its name, at a front door
    # Called whenever it may have become eligible for a model, or ceased to.
    _on_change: Callable[[], None] = lambda: None
    _on_new_ranks: Callable[["Endpoint"], None] = lambda _: None
    _on_listing: Callable[[frozenset[str]], None] = lambda _: None

    def __post_init__(self) -> None:
        self.address = self.spec.address
        self.kv_address = self.spec.kv_address
        self.label = f"{self.role} {self.address}"
        self._may_pick_ranks = False
        self.lifecycle = Lifecycle(self.forget_caches, self._on_change)
        self.activity = Activity()  # of all the ranks behind its port together, if it has several
        self.heard_at = -math.inf  # when a leg last had output from it

        # From its heartbeats.
        self.heartbeat: Heartbeat | None = None
        self.lists_ranks = False  # it is a DP proxy, and has named ranks that serve
        self.load_reports: dict[str, LoadReport] = {}
        self._labels = [""]  # these outlast the heartbeats, as a named member does

        # From its probes.
        self._says_it_is_node = False
        self.is_recognised = False  # until then, its family is a guess
        self.traits = UNKNOWN
        self.models: list[Card] = []
        self.model_names: frozenset[str] = frozenset()
        self.base_models: list[str] = []  # without adapters
        self.max_model_len: float = math.inf
        self.expiries: Expiries | None = None
        self._builds_on_health: tuple[Build, ...] = ()
        self._ranks_found = 0  # behind its port; 0 if it has not said

        # From either of those.
        self.is_node = False  # it is a DP proxy, even one that sends us no heartbeats
        self.builds = frozenset([Build(self.spec.revision)])  # only a DP proxy can have several
        self.names_builds = False  # it is a DP proxy, and has said which builds its ranks have
        self.build_digests: dict[Build, bytes] = {}  # as a DP proxy knows each of them
        self.prompt_tokens: dict[str, PromptTokens] = {}  # by the name of each rank that says

        self._named_size = self.spec.dp_size
        self.members = self._new_members(self._named_size)
        self._former_members: list[MemberStats] = []  # from before its dp changed, if they had work
        self.load: EndpointLoad[Rank] = EndpointLoad()
        self._known_ranks: dict[tuple[MemberStats, Listing | None], Rank] = {}
        self._listings: list[Listing] = []
        self.resting_ranks: frozenset[str] = frozenset()
        self._set_ranks()

    @property
    def ranks(self) -> Sequence[Rank]:
        return self.load.ranks

    @property
    def version(self) -> str:
        return self.traits.version

    @property
    def present_members(self) -> list[MemberStats]:
        """Its members, without those that `dp=N` claims and the engine does not have."""
        return self.members[: self._ranks_found or None]

    @property
    def counts_own_ranks(self) -> bool:
        """Whether it needs no `dp=N`. A DP proxy's seats go by what its operator has named."""
        return self.family.probes.COUNTS_RANKS and self.role in ("prefill", "decode")

    @property
    def in_flight(self) -> int:
        return sum([member.in_flight for member in self.members])

    @property
    def open_work(self) -> int:
        """Our requests that it has, and the hand-offs whose KV it keeps."""
        return sum(one.in_flight + one.handoffs for one in self._former_members + self.members)

    @property
    def group(self) -> str:
        """The name of the group that it shares with other nodes, if any."""
        return self.heartbeat.group.name if self.heartbeat and self.heartbeat.group else ""

    @property
    def is_independent(self) -> bool:
        """Whether it is a DP proxy whose ranks share no collective."""
        return self.load.is_independent

    @property
    def picks_own_ranks(self) -> bool:
        """Whether a DP proxy is left to pick among the ranks that it lists."""
        # We must know which independent rank has failed a request, so as to avoid only that one.
        return self._may_pick_ranks and self.lists_ranks and not self.load.is_independent

    def configure(self, slots: int, picks_own_ranks: bool) -> None:
        self._may_pick_ranks = picks_own_ranks
        self.load.set_slots(slots)

    def set_resting(self, rank_name: str, is_resting: bool) -> None:
        """Take one of a DP proxy's ranks out of the policy's choice, or put it back."""
        others = self.resting_ranks - {rank_name}
        self.resting_ranks = others | {rank_name} if is_resting else others
        self._set_ranks()

    def serves(self, model: str) -> bool:
        """An endpoint that lists no models serves any, and every endpoint serves ""."""
        return not model or not self.model_names or model in self.model_names

    def builds_for(self, model: str) -> frozenset[Build]:
        """Leave out the builds that are known to be those of the other models."""
        roots = roots_of(self.models)
        others = set(roots.values()) - {roots[model]} if model in roots else set()
        return frozenset(one for one in self.builds if one.root not in others) or self.builds

    def ignores_rank_on(self, route: Route) -> bool:
        """Say whether the engine picks a rank behind its port itself, whichever one we name."""
        return self.family.probes.ignores_rank_header(self.version, route)

    def liveness(self, activity: Activity, leg: Leg, is_streamed: bool, now: float) -> Liveness:
        by_head = self.family.probes.head_shows_receipt(self.version, activity.counts_tokens)
        return activity.liveness(leg, is_streamed and by_head, now)

    def ranks_of(self, member: MemberStats) -> Sequence[Rank]:
        position = member.dp_rank or 0
        if self.lists_ranks and not position:
            return self.ranks
        return self.ranks[position : position + 1]

    def load_of(self, rank: Rank) -> tuple[int, int]:
        """Return the rank's requests and tokens, from all front doors."""
        # If the DP proxy picks, only it knows which rank has each of our requests.
        if self.picks_own_ranks:
            return _total(self.load_reports.get(rank.name, _NO_LOAD).by_sender.values())
        return rank.requests, rank.tokens

    def report(self) -> RankReport:
        """Describe it for a DP proxy's heartbeat."""
        state, kv_address = self.lifecycle.state.value, str(self.kv_address or "")
        build = digest(min(self.builds, key=repr)).decode()
        size, named = len(self.present_members), len(self.members)
        too_many = named if named > size else 0
        return RankReport(str(self.address), state, kv_address, size, build, too_many)

    def set_named(self, named: bool) -> None:
        self.named = named

    def note_output(self, now: float) -> None:
        self.heard_at = now

    def note_is_node(self, says_so: bool) -> None:
        self._says_it_is_node = says_so
        self.is_node = says_so or bool(self.heartbeat and self.heartbeat.ranks)

    def note_builds(self, builds: tuple[Build, ...]) -> None:
        if builds != self._builds_on_health:
            self._builds_on_health = builds
            self._set_builds()

    def expect_family(self, family: EngineFamily) -> None:
        if not self.is_recognised:
            self.family = family

    def note_family(self, family: EngineFamily) -> None:
        self.family, self.is_recognised = family, True

    def note_traits(self, traits: Traits) -> None:
        if traits != self.traits:
            self.traits = traits
            self._set_builds()

    def note_expiries(self, expiries: Expiries | None) -> None:
        self.expiries = expiries

    def note_ranks_found(self, count: int) -> None:
        before, self._ranks_found = len(self.present_members), count
        self._set_size()
        if len(self.present_members) != before:
            self._set_ranks()

    def note_prompt_tokens(self, by_rank: dict[str, PromptTokens]) -> None:
        self.prompt_tokens = by_rank

    def note_models(self, models: list[Card]) -> None:
        self.models = [model for model in models if isinstance(model.get("id"), str)]
        self.model_names = frozenset(model["id"] for model in self.models)
        self._on_listing(self.model_names)
        self.base_models = list(roots_of(self.models))
        lengths = (model.get("max_model_len") for model in self.models)
        self.max_model_len = max((n for n in lengths if isinstance(n, int)), default=math.inf)
        self._on_change()
        self._set_builds()

    def note_heartbeat(self, heartbeat: Heartbeat | None) -> None:
        """Take in the latest heartbeat, or the lack of one. It never overrides a flag."""
        # Heartbeats that differ only in their load compare equal, so the newer one is kept.
        before, self.heartbeat = self.heartbeat, heartbeat
        if heartbeat is before or heartbeat == before:
            return
        self.lifecycle.heartbeat_changed()
        reports = heartbeat.ranks if heartbeat else ()
        self.is_node = self._says_it_is_node or bool(reports)
        self.kv_address = self.spec.kv_address
        # An engine's `zmq_address` is its KV address, but a DP proxy's is its register port.
        if heartbeat and not reports and not self.kv_address:
            self.kv_address = address_or_none(heartbeat.zmq_address)
        if heartbeat and not self.named:
            self._named_size = heartbeat.dp_size
            self._set_size()
        listings = (listing for report in reports for listing in listings_of(report))
        self._listings = list(itertools.islice(listings, MAX_DP_SIZE))
        self.load.set_independent(bool(heartbeat and heartbeat.independent))
        self._set_ranks()
        self._set_builds()

    def note_load(self, reports: dict[str, LoadReport], counted: Set[str]) -> None:
        """Take in a DP proxy's report. We know the load of the `counted` senders better."""
        self.load_reports = reports
        counts = {name: said.prompt_tokens for name, said in reports.items()}
        self.prompt_tokens = {name: PromptTokens(*pair) for name, pair in counts.items() if pair}
        for rank in self.ranks:
            rank.note_report(reports.get(rank.name, _NO_LOAD), counted)

    def leave(self, why: str) -> None:
        """It has left its pool. Its ranks stay, because open requests are counted on them."""
        self.heartbeat, self.is_node = None, self._says_it_is_node
        self.lifecycle.left(why)
        self.forget_caches()

    def forget_caches(self) -> None:
        for rank in self._known_ranks.values():
            rank.forget_cache()

    def _set_size(self) -> None:
        size = self._named_size
        if size == 1 and self.counts_own_ranks:
            size = min(self._ranks_found or 1, MAX_DP_SIZE)
        if size != len(self.members):
            every = self._former_members + self.members
            self._former_members = [one for one in every if one.in_flight or one.handoffs]
            self.members = self._new_members(size)

    def _new_members(self, dp_size: int) -> list[MemberStats]:
        return [MemberStats(rank_name(self.address, one), one) for one in dp_ranks(dp_size)]

    def _set_builds(self) -> None:
        heartbeat = self.heartbeat
        if heartbeat:
            self._labels = [one.revision for one in heartbeat.builds] or [heartbeat.revision]
        builds = heartbeat.builds if heartbeat else self._builds_on_health
        self.names_builds = bool(builds)
        if not builds:
            roots = [self.traits.root or root for root in roots_of(self.models).values()] or [""]
            builds = tuple(
                Build(label, self.version, root) for label in self._labels for root in roots
            )
        self.build_digests = {
            Build(self.spec.revision or one.revision, one.version, one.root): digest(one)
            for one in builds
        }
        self.builds = frozenset(self.build_digests)

    def _set_ranks(self) -> None:
        working = [one for one in self._listings if one.name not in self.resting_ranks]
        listings = working or self._listings
        self.lists_ranks = bool(listings)
        keys: list[tuple[MemberStats, Listing | None]]
        keys = [(self.members[0], listing) for listing in listings]
        keys = keys or [(member, None) for member in self.present_members]
        known = self._known_ranks
        current = {key: known.get(key) or Rank(self, *key) for key in keys}
        # A rank that is away for a moment still has its requests when it is back.
        busy = {key: rank for key, rank in known.items() if rank.own_requests}
        self._known_ranks = busy | current
        for gone in known.keys() - self._known_ranks.keys():
            known[gone].forget_cache()
        self.load.set_ranks(list(current.values()))
        self._on_new_ranks(self)


def ranks_of(endpoints: Iterable[Endpoint]) -> list[Rank]:
    return [rank for endpoint in endpoints for rank in endpoint.ranks]


def cards_of(endpoints: Iterable[Endpoint]) -> list[Card]:
    """Merge their entries of /v1/models. Of several for one model, that of the longest is kept."""
    by_length = sorted(endpoints, key=lambda endpoint: endpoint.max_model_len)
    return list({card["id"]: card for endpoint in by_length for card in endpoint.models}.values())


def _total(loads: Collection[tuple[int, int]]) -> tuple[int, int]:
    return sum([requests for requests, _ in loads]), sum([tokens for _, tokens in loads])
