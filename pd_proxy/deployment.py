"""Everything that a request needs besides itself."""

import logging
from dataclasses import dataclass

from pd_proxy.connectors import CONNECTORS
from pd_proxy.connectors.base import HandoffMode
from pd_proxy.discovery.catalog import Catalog
from pd_proxy.discovery.membership import Membership
from pd_proxy.discovery.outliers import OutlierDetector
from pd_proxy.held_output import HeldOutputWatch
from pd_proxy.kv.lease_watch import LeaseWatch
from pd_proxy.kv.release import Releaser
from pd_proxy.link.links import Links
from pd_proxy.retry_policy import Budget, RetryLimits
from pd_proxy.scheduling.local_prefill import LocalPrefillRule
from pd_proxy.scheduling.policies import DECODE_POLICIES, PREFILL_POLICIES
from pd_proxy.scheduling.queue import Queue
from pd_proxy.settings import Settings
from pd_proxy.side_channels.bootstrap import Bootstraps
from pd_proxy.side_channels.callbacks import Callbacks
from pd_proxy.side_channels.telemetry import Telemetry
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.prober import Prober
from proxy_core.exchange.admission import Admission
from proxy_core.scheduling.token_rates import TokenRates
from proxy_core.token_meter import TokenMeter
from proxy_core.upstream import Upstream
from registry.address import Address
from registry.counter import ThrottledCounter

log = logging.getLogger(__name__)

_LOCAL_PREFILL_CAUSES = (
    "several_sequences",
    "prompt_logprobs",
    "builtin_tools",
    "short_prompt",
    "backlog",
)


@dataclass(frozen=True)
class Deadlines:
    """How many seconds each wait for an engine may take."""

    prefill: float
    first_token: float
    stall: float  # between two tokens
    reply: float  # that is not streamed
    signal: float  # a callback or a report


class Deployment:
    """A pool of prefillers and one of decoders, with their queues, connector, policies and limits.

    A front door has one, built from its flags. The prober, the links, the upstream and the
    admission belong to the whole process, and are only lent to it.
    """

    def __init__(
        self,
        settings: Settings,
        own_address: Address,
        prober: Prober,
        links: Links,
        upstream: Upstream,
        admission: Admission,
    ) -> None:
        self.prober, self.upstream = prober, upstream

        # The connector, and what it exchanges with us besides the legs.
        self.connector = connector = CONNECTORS[settings.connector]
        is_reordered = settings.decoder_first and connector.mode is HandoffMode.PREFILL_FIRST
        self.mode = HandoffMode.TOGETHER if is_reordered else connector.mode
        self.bootstraps = Bootstraps(prober)
        self.callbacks = Callbacks(own_address)
        self.telemetry = Telemetry()

        # The pools. Each is reached through its queue.
        prefill_pool, decode_pool = self._pools(settings)
        waiting = settings.queue_size, settings.queue_timeout, settings.outage_grace
        self.prefillers, self.decoders = Queue(prefill_pool, *waiting), Queue(decode_pool, *waiting)
        self.membership = Membership(
            prefill_pool, decode_pool, connector, settings.lease, prober, links, upstream
        )
        for pool, specs in ((prefill_pool, settings.prefill), (decode_pool, settings.decode)):
            for spec in specs:
                self.membership.refresh(self.membership.add(pool, spec, named=True))
        self.catalog = Catalog(self.membership, prober)

        # Estimates of load.
        self.token_rates = TokenRates()
        self.meter = TokenMeter()
        self.local_prefill_rule = None
        if tokens := settings.max_local_prefill:
            self.local_prefill_rule = LocalPrefillRule(
                tokens, settings.max_prefill_backlog, self.prefillers, self.token_rates
            )

        # KV.
        self.leases = LeaseWatch(connector, settings.kv_lease, prober)
        self.releaser = Releaser(connector, self.leases, decode_pool, upstream, prober, admission)

        # Failures.
        self.deadlines = Deadlines(
            settings.prefill_timeout,
            settings.first_token_timeout,
            settings.stall_timeout,
            settings.reply_timeout,
            settings.handoff_timeout or connector.signal_timeout,
        )
        shortest = min(settings.first_token_timeout, settings.stall_timeout)
        self.held_output = HeldOutputWatch(self.leases, shortest, settings.reply_timeout)
        self.keep_alive_interval = settings.sse_keep_alive_interval
        self.retry_limits = RetryLimits(
            settings.max_attempts, settings.max_resumes, settings.retry_budget
        )
        self.retry_budget = Budget(settings.retry_budget)
        self.outliers = OutlierDetector(settings.eject_time)
        self.holds_tool_calls = settings.hold_tool_calls

        # Counts for /status.
        self.retry_counts = dict.fromkeys(("retries", "resumes", "over_budget"), 0)
        self.local_prefills = dict.fromkeys(_LOCAL_PREFILL_CAUSES, 0)
        # These did not come about, so the decoder may have computed the prompt.
        self.missed_handoffs = ThrottledCounter(log, "no_kv_params", "no_callback", "no_report")

    def count_retry(self, kind: str) -> None:
        self.retry_counts[kind] += 1

    def count_local_prefill(self, cause: str) -> None:
        self.local_prefills[cause] += 1

    def close(self) -> None:
        """End every wait, because the proxy is stopping."""
        self.decoders.close()
        self.prefillers.close()
        self.telemetry.close()
        self.releaser.close()

    def _pools(self, settings: Settings) -> tuple[Pool, Pool]:
        prefill_policy = PREFILL_POLICIES[settings.prefill_policy]()
        decode_policy = DECODE_POLICIES[settings.decode_policy]()
        # With round-robin a DP proxy picks its own rank, unless we have to know which it will be.
        must_know = self.connector.binds_decode_rank or settings.max_local_prefill > 0
        nodes_pick = decode_policy.picks_only_the_node and not must_know
        return (
            Pool("prefill", prefill_policy, settings.max_per_prefiller, nodes_pick),
            Pool("decode", decode_policy, settings.max_per_rank, nodes_pick),
        )
