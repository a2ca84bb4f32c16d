"""The part of a deployment that lasts through a reload, sorted by how it could be shared."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from pd_proxy.admission.gate import Gate
from pd_proxy.admission.headroom import Headroom
from pd_proxy.admission.lower_prompts import LowerPrompts
from pd_proxy.admission.moving import Mover
from pd_proxy.admission.preemption import Preemptor
from pd_proxy.admission.queue import Queue
from pd_proxy.admission.seat_watch import SeatWatch
from pd_proxy.config.settings import Settings
from pd_proxy.discovery.abilities import Abilities, ShareFinding
from pd_proxy.discovery.cordons import Cordons
from pd_proxy.discovery.fixed_peers import FixedPeers
from pd_proxy.discovery.kv_store import KvStore
from pd_proxy.discovery.membership import Membership
from pd_proxy.discovery.outliers import OutlierDetector
from pd_proxy.discovery.questions import Questions
from pd_proxy.discovery.roster import AddedMembers, Roster
from pd_proxy.doors.doors import Doors
from pd_proxy.kv.cache_salts import CacheSalts
from pd_proxy.kv.flow import KvFlow
from pd_proxy.kv.lease_watch import LeaseWatch
from pd_proxy.kv.release import Releaser
from pd_proxy.kv.weights_salt import WeightsSalt
from pd_proxy.legs.silence import SilenceWatch
from pd_proxy.link.links import Links
from pd_proxy.request.counters import Counters
from pd_proxy.request.open_requests import OpenRequests
from pd_proxy.request.retry_policy import Budget
from pd_proxy.resume.spacing import Spacing
from pd_proxy.scheduling.matching import Matching
from pd_proxy.scheduling.prefix_cache import PrefixIndex
from pd_proxy.scheduling.timings import Timings
from pd_proxy.side_channels.bootstrap import Bootstraps
from pd_proxy.side_channels.callbacks import Callbacks
from pd_proxy.side_channels.telemetry import Telemetry
from proxy_core.endpoints.asking import ShareProbe
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import Cause
from proxy_core.exchange.admission import Admission
from proxy_core.family import EngineFamily
from proxy_core.scheduling.simple import RoundRobin
from proxy_core.scheduling.token_rates import TokenRates
from proxy_core.tasks import running
from proxy_core.token_meter import TokenMeter
from proxy_core.upstream import Upstream
from registry import clock, sockets
from registry.expiry import ExpiryTable
from registry.refusals import Refusals

# A DP proxy reads its ranks' counters every 2 s and sends heartbeats every 3 s, by default.
NODES_COUNTERS_LAG = 8.0


@dataclass(frozen=True)
class Shared:
    """What the process lends to all its deployments."""

    settings: Settings  # as they were at start-up
    families: Sequence[EngineFamily]
    context: sockets.Context
    admission: Admission
    callbacks: Callbacks
    telemetry: Telemetry
    salts: CacheSalts  # over the agreed `DecoderSecrets`, which follow a decoder across deployments
    refusals: Refusals
    doors: Doors
    # These come from a supervisor. The directory is the workers' own, and outlasts each of them.
    scratch: Path | None = None
    share_probe: ShareProbe | None = None
    share_finding: ShareFinding | None = None


class Summed:
    """The truth is our own part plus that of other front doors, which may lag without harm.

    Tenants' limits are summed too, but belong to the process.
    """

    def __init__(self, pools: list[Pool], matching: Matching) -> None:
        # Each queue has its ranks' load and slots, and the tenants' shares.
        self.prefillers, self.decoders = self.queues = [Queue(pool, matching) for pool in pools]
        self.prefiller_caches, self.decoder_caches = PrefixIndex(), PrefixIndex()
        self.prompts_on_prefillers, self.prompts_on_decoders = LowerPrompts(), LowerPrompts()
        self.headroom = Headroom()


class Agreed:
    """Front doors that differ on this can answer wrongly, or undo an operator's order.

    Each part changes only through its own methods. Decoders' secrets are agreed too, but belong
    to the process.
    """

    def __init__(self, summed: Summed, set_pause_mode: Callable[[str], None]) -> None:
        self.gate = Gate((summed.decoders, summed.prefillers), set_pause_mode)
        self.weights_salt = WeightsSalt()
        self.cordons = Cordons()
        self.added = AddedMembers()


class Local:
    """This process's own connections, observations and requests. They are never shared."""

    def __init__(
        self, shared: Shared, engine_key: str, matching: Matching, summed: Summed, agreed: Agreed
    ) -> None:
        settings = shared.settings
        prefillers, decoders = summed.prefillers.pool, summed.decoders.pool
        self.prober = prober = Prober(
            shared.families,
            settings.probe_interval,
            settings.probe_timeout,
            engine_key,
            share=shared.share_probe,
        )
        self.links = links = Links(shared.context, settings.cluster_key, settings.link == "auto")
        self.upstream = Upstream(engine_key, prober, settings.max_reply_size, links.ready)
        self.bootstraps = Bootstraps(prober)

        # Members, and what we learn about them by asking.
        self.matching = matching
        registrations = ExpiryTable[Endpoint](settings.lease)
        self.membership = Membership(
            prefillers,
            decoders,
            matching,
            agreed.cordons,
            registrations,
            prober,
            links,
            self.upstream,
        )
        self.roster = Roster(self.membership, agreed.cordons, agreed.added)
        self.questions = questions = Questions(self.upstream)
        self.abilities = Abilities(questions, shared.share_finding)
        self.kv_store = KvStore(questions, prober)
        self.outliers = OutlierDetector(self.abilities.steps)

        # Requests.
        self.open_requests = OpenRequests()
        self.preemptor = Preemptor(summed.prefillers, summed.decoders)
        self.mover, self.resume_spacing = Mover(self.preemptor, decoders), Spacing()
        self.seat_watch = SeatWatch(decoders, prober)
        self.silence_watch = SilenceWatch(prober)
        self.retry_budget = Budget(settings.retry_budget)
        self.token_rates = TokenRates()
        self.timings = Timings()
        self.meter = TokenMeter()
        self.counters = Counters()

        # KV.
        self.leases = LeaseWatch(prober)
        self.releaser = Releaser(self.leases, decoders, self.upstream, prober, shared.admission)
        self.kv_flow = KvFlow()
        self.fixed_peers = FixedPeers(questions, matching, self.leases.note_stranded)


class DeploymentState:
    """Owns the three parts, and runs their background work."""

    def __init__(self, name: str, shared: Shared, engine_key: str) -> None:
        self.name, self.shared = name, shared
        self.started_at = clock.now()
        roles, family = ("prefill", "decode"), shared.families[0]
        pools = [Pool(role, RoundRobin(), deployment=name, family=family) for role in roles]
        matching = Matching(*pools)
        self.summed = Summed(pools, matching)
        self.agreed = Agreed(self.summed, lambda mode: self.local.upstream.set_pause_mode(mode))
        self.local: Local = Local(shared, engine_key, matching, self.summed, self.agreed)

    @property
    def has_work(self) -> bool:
        """Whether it has requests, KV to release, or engines that it has yet to unpause."""
        local = self.local
        return bool(len(local.open_requests) or len(local.releaser) or self.agreed.gate.is_closed)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        local = self.local
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(local.prober)
            stack.callback(local.links.close)
            watches = local.leases.run(), local.silence_watch.run(), self._watch_kv_flow()
            await stack.enter_async_context(
                running(local.membership.expire_registrations(), local.seat_watch.run(), *watches)
            )
            stack.callback(self.end_requests)
            yield

    def end_requests(self) -> None:
        """End every wait and every leg, because the deployment is stopping."""
        self.agreed.gate.shut_down()
        self.summed.decoders.close()
        self.summed.prefillers.close()
        self.local.releaser.close()
        self.local.outliers.close()
        self.local.upstream.close(Cause.FINAL)

    async def _watch_kv_flow(self) -> None:
        interval = self.shared.settings.probe_interval
        while True:
            await asyncio.sleep(interval)
            self.local.kv_flow.look(clock.now(), 2 * interval, NODES_COUNTERS_LAG)
