"""Everything that a request needs besides itself."""

import logging
from dataclasses import dataclass

from pd_proxy.admission.queue import QueueRules
from pd_proxy.admission.shares import Priority
from pd_proxy.config.settings import Settings
from pd_proxy.connectors import CONNECTORS
from pd_proxy.connectors.base import HandoffMode
from pd_proxy.discovery.catalog import Catalog
from pd_proxy.fleet.state import DeploymentState
from pd_proxy.kv.lease_watch import LeaseRules
from pd_proxy.request.retry_policy import Budget, RetryLimits
from pd_proxy.scheduling.local_prefill import LocalPrefillRule
from pd_proxy.scheduling.policies import POLICIES, new_policy
from proxy_core.endpoints.endpoint import Endpoint
from registry import clock

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deadlines:
    """How many seconds each wait for an engine may take."""

    prefill: float
    first_token: float
    stall: float  # between two tokens
    reply: float  # that is not streamed
    signal: float  # a callback or a report


class Deployment:
    """A deployment's state, together with the connector and the limits of one configuration.

    It never changes. A reload makes a new one over the same state, and a request keeps the one with
    which it began.
    """

    def __init__(self, state: DeploymentState, settings: Settings) -> None:
        self.state, self.settings, self.name = state, settings, state.name
        self.prober, self.upstream, self.membership = state.prober, state.upstream, state.membership
        self.prefillers, self.decoders = state.prefillers, state.decoders
        self.leases, self.releaser = state.leases, state.releaser

        self.connector = connector = CONNECTORS[settings.connector]
        is_reordered = settings.decoder_first and connector.mode is HandoffMode.PREFILL_FIRST
        self.mode = HandoffMode.TOGETHER if is_reordered else connector.mode
        self.lease_rules = LeaseRules(connector, settings.kv_lease)
        falls_back = settings.prefill_fallback and connector.decoder_can_prefill
        self.needs_prefillers = connector.has_prefill_stage and not falls_back
        self.catalog = Catalog(
            state.membership, self.needs_prefillers, dict(settings.alias), settings.any_model
        )
        self.local_prefill_rule = None
        if (tokens := settings.max_local_prefill) and connector.has_prefill_stage:
            self.local_prefill_rule = LocalPrefillRule(
                tokens, settings.max_prefill_backlog, self.prefillers
            )

        self.deadlines = Deadlines(
            settings.prefill_timeout,
            settings.first_token_timeout,
            settings.stall_timeout,
            settings.reply_timeout,
            settings.handoff_timeout or connector.signal_timeout,
        )
        self.retry_limits = RetryLimits(
            settings.max_attempts, settings.max_resumes, settings.retry_budget
        )
        self.retry_budget = Budget(settings.retry_budget)

    @property
    def decoders_can_prefill(self) -> bool:
        """Engines whose prefillers hand nothing over may have a connector that cannot."""
        return self.connector.decoder_can_prefill and not self.state.kv_flow.doubts_connector

    @property
    def reads_prefixes(self) -> bool:
        """Whether anything needs a prompt's hashes."""
        if self.local_prefill_rule or self.decoders.pool.policy.reads_prefixes:
            return True
        return self.connector.has_prefill_stage and self.prefillers.pool.policy.reads_prefixes

    def take_effect(self, before: "Deployment | None") -> list[Endpoint]:
        """Give the state these settings. Return the members that the connector cannot use."""
        state, settings = self.state, self.settings
        if settings.prefill_fallback and self.needs_prefillers:
            why = f"the decoders of {settings.connector} cannot prefill"
            log.warning("--prefill-fallback has no effect on deployment %s: %s", self.name, why)
        state.prober.asker.set_api_key(settings.engine_api_key, settings.engine_key_is_given)
        state.upstream.set_api_key(settings.engine_api_key)
        if before and before.settings.engine_api_key != settings.engine_api_key:
            for endpoint in state.membership.endpoints():
                state.prober.doubt_listing(endpoint)
        if before and before.connector is not self.connector:
            state.kv_flow.note_new_connector(clock.now())
        state.leases.configure(self.lease_rules)
        shortest = min(settings.first_token_timeout, settings.stall_timeout)
        state.silence_watch.configure(shortest, settings.reply_timeout)
        state.abilities.configure(self.connector)
        state.outliers.configure(settings.eject_time)
        self._configure_pools()
        return state.membership.set_connector(self.connector)

    def _configure_pools(self) -> None:
        settings = self.settings
        # With round-robin a DP proxy picks its own rank, unless we have to know which it will be.
        must_know = self.connector.binds_decode_rank or self.local_prefill_rule is not None
        must_know |= bool(settings.tenants) or settings.preempt
        waiting = settings.queue_size, settings.queue_timeout, settings.outage_grace
        rules = QueueRules(*waiting, bool(settings.tenants), _waits_from(settings))
        preemptor = self.state.preemptor
        preemptor.configure(suspends_streams=settings.preempt)
        self.prefillers.configure(rules)
        self.decoders.configure(rules, preemptor if settings.tenants or settings.preempt else None)
        for queue, name, slots in (
            (self.prefillers, settings.prefill_policy, settings.max_per_prefiller),
            (self.decoders, settings.decode_policy, settings.max_per_rank),
        ):
            # A policy that stays keeps what it has learnt.
            policy = queue.pool.policy
            if type(policy) is not POLICIES[name]:
                policy = new_policy(name, self.state.timings)
            queue.pool.configure(policy, slots, policy.picks_only_the_node and not must_know)
            queue.pool.changed()


def _waits_from(settings: Settings) -> int:
    """Return the highest priority that we hold back while the engines are full."""
    priorities = [tenant.priority for tenant in settings.tenants.values()]
    top = min(priorities, default=Priority.LOW)
    # Tenants can share by weight only if their requests wait with us.
    is_shared = top is not Priority.HIGH and priorities.count(top) > 1
    return top if is_shared else top + 1
