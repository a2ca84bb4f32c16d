"""The part of a deployment that lasts through a reload: its members, queues, leases and counts."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from pd_proxy.admission.gate import Gate
from pd_proxy.admission.preemption import Preemptor
from pd_proxy.admission.queue import Queue
from pd_proxy.config.settings import Settings
from pd_proxy.discovery.abilities import Abilities
from pd_proxy.discovery.added import AddedMembers
from pd_proxy.discovery.cordons import Cordons
from pd_proxy.discovery.fixed_peers import FixedPeers
from pd_proxy.discovery.kv_store import KvStore
from pd_proxy.discovery.membership import Membership
from pd_proxy.discovery.outliers import OutlierDetector
from pd_proxy.discovery.questions import Questions
from pd_proxy.discovery.roster import Roster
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
from pd_proxy.scheduling.matching import Matching
from pd_proxy.scheduling.prefix_cache import PrefixIndex
from pd_proxy.scheduling.timings import Timings
from pd_proxy.side_channels.bootstrap import Bootstraps
from pd_proxy.side_channels.callbacks import Callbacks
from pd_proxy.side_channels.telemetry import Telemetry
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
from registry.refusals import Refusals

# A DP proxy reads its ranks' counters every 2 s and sends heartbeats every 3 s, by default.
NODES_COUNTERS_LAG = 8.0


@dataclass(frozen=True)
class Shared:
    """What the process lends to all its deployments."""

    settings: Settings  # as they were at start-up
    family: EngineFamily
    context: sockets.Context
    admission: Admission
    callbacks: Callbacks
    telemetry: Telemetry
    salts: CacheSalts  # a decoder keeps its cache when it moves to another deployment
    refusals: Refusals = field(default_factory=Refusals)


class DeploymentState:
    """Owns one deployment's changing parts. Each has its own connections, probes and queues."""

    def __init__(self, name: str, shared: Shared, engine_api_key: str) -> None:
        self.name, self.shared = name, shared
        self.started_at = clock.now()
        settings = shared.settings
        self.prober = prober = Prober(
            settings.probe_interval, settings.probe_timeout, engine_api_key
        )
        self._links = Links(shared.context, settings.cluster_key, settings.link == "auto")
        self.upstream = upstream = Upstream(
            engine_api_key, prober, settings.max_reply_size, self._links.ready
        )
        self.bootstraps = Bootstraps(prober)

        # The pools. Each is reached through its queue.
        pools = [
            Pool(role, RoundRobin(), deployment=name, family=shared.family)
            for role in ("prefill", "decode")
        ]
        self.matching = Matching(*pools)
        self.prefillers, self.decoders = (Queue(pool, self.matching) for pool in pools)
        self.preemptor = Preemptor(self.prefillers, self.decoders)
        self.cordons, self.added = Cordons(), AddedMembers()
        self.membership = Membership(
            pools[0],
            pools[1],
            self.matching,
            settings.lease,
            prober,
            self._links,
            upstream,
            self.cordons,
        )
        self.roster = Roster(self.membership, self.cordons, self.added)

        # What we learn about the engines by asking them.
        self.questions = questions = Questions(upstream)
        self.abilities = Abilities(questions)
        self.kv_store = KvStore(questions, prober)
        self.outliers = OutlierDetector(self.abilities.steps)

        # Requests.
        self.open_requests = OpenRequests()
        self.gate = Gate((self.decoders, self.prefillers), upstream.set_pause_mode)
        self.retry_budget = Budget(settings.retry_budget)
        self.prefiller_caches, self.decoder_caches = PrefixIndex(), PrefixIndex()
        self.token_rates = TokenRates()
        self.timings = Timings()
        self.meter = TokenMeter()

        # KV.
        self.leases = LeaseWatch(shared.salts, prober)
        self.releaser = Releaser(self.leases, pools[1], upstream, prober, shared.admission)
        self.silence_watch = SilenceWatch(prober)
        self.kv_flow = KvFlow()
        self.fixed_peers = FixedPeers(questions, self.matching, self.leases.note_stranded)
        self.weights_salt = WeightsSalt()
        self.counters = Counters()

    @property
    def has_work(self) -> bool:
        """Whether it has requests, KV to release, or engines that it has yet to resume."""
        return bool(len(self.open_requests) or len(self.releaser) or self.gate.is_closed)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.prober)
            stack.callback(self._links.close)
            watches = self.leases.run(), self.silence_watch.run(), self._watch_kv_flow()
            await stack.enter_async_context(
                running(self.membership.expire_registrations(), *watches)
            )
            stack.callback(self.end_requests)
            yield

    def end_requests(self) -> None:
        """End every wait and every leg, because the deployment is stopping."""
        self.gate.shut_down()
        self.decoders.close()
        self.prefillers.close()
        self.releaser.close()
        self.outliers.close()
        self.upstream.close(Cause.FINAL)

    async def _watch_kv_flow(self) -> None:
        interval = self.shared.settings.probe_interval
        while True:
            await asyncio.sleep(interval)
            self.kv_flow.look(clock.now(), 2 * interval, NODES_COUNTERS_LAG)
