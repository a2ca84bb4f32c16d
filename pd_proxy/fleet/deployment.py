"""One deployment under one configuration."""

import logging
from collections.abc import Callable, Sequence

from pd_proxy.admission.priorities import Priorities
from pd_proxy.admission.queue import QueueRules
from pd_proxy.config.settings import Settings
from pd_proxy.connectors import CONNECTORS
from pd_proxy.discovery.catalog import Catalog
from pd_proxy.fleet.state import DeploymentState
from pd_proxy.fleet.wiring import wire
from pd_proxy.kv.lease_watch import LeaseRules
from pd_proxy.scheduling.placement import Placer
from pd_proxy.scheduling.policies import POLICIES, new_policy
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.family import EngineFamily
from registry import clock

log = logging.getLogger(__name__)


class Deployment:
    """A deployment's state, together with the connector and the limits of one configuration.

    It never changes. A reload makes a new one over the same state, and a request keeps the one with
    which it began.
    """

    def __init__(
        self, state: DeploymentState, settings: Settings, catalogs: Callable[[], Sequence[Catalog]]
    ) -> None:
        self.state, self.settings, self.name = state, settings, state.name
        self.agreed, self.summed, self.local = state.agreed, state.summed, state.local
        self.connector = connector = CONNECTORS[settings.connector]
        falls_back = settings.prefill_fallback and connector.decoder_can_prefill
        self.needs_prefillers = connector.has_prefill_stage and not falls_back
        self.catalog = Catalog(
            state.local.membership,
            self.needs_prefillers,
            settings.alias,
            settings.any_model,
            catalogs,
        )
        self._placer = Placer(
            state.summed.prefillers if connector.has_prefill_stage else None,
            state.summed.decoders,
            state.local.timings,
            state.summed.decoder_caches,
            settings.max_local_prefill,
            settings.max_prefill_backlog,
        )
        self._priorities = Priorities([one.priority for one in settings.tenants.values()])
        self.dispatcher = wire(
            state,
            settings,
            connector,
            self.catalog,
            self._placer,
            self._priorities,
            self.needs_prefillers,
        )
        self.resumable_routes = self.dispatcher.handoffs.renderer.routes

    @property
    def family(self) -> EngineFamily:
        return self.summed.decoders.pool.family

    def estimate_tokens(self, prompt: Prompt) -> int:
        return self.local.token_rates.tokens(prompt)

    def take_effect(self, before: "Deployment | None") -> list[Endpoint]:
        """Give the state these settings. Return the members that the connector cannot use."""
        local, settings = self.local, self.settings
        if settings.prefill_fallback and self.needs_prefillers:
            why = f"the decoders of {settings.connector} cannot prefill"
            log.warning("--prefill-fallback has no effect on deployment %s: %s", self.name, why)
        local.prober.asker.set_api_key(settings.engine_api_key, settings.engine_key_is_given)
        local.upstream.set_api_key(settings.engine_api_key)
        if before and before.settings.engine_api_key != settings.engine_api_key:
            for endpoint in local.membership.endpoints():
                local.prober.doubt_listing(endpoint)
        if before and before.connector is not self.connector:
            local.kv_flow.note_new_connector(clock.now())
        local.leases.configure(LeaseRules(self.connector, settings.kv_lease))
        local.retry_budget.configure(settings.retry_budget)
        shortest = min(settings.first_token_timeout, settings.stall_timeout)
        local.silence_watch.configure(shortest, settings.reply_timeout)
        local.abilities.configure(self.connector)
        local.outliers.configure(settings.eject_time)
        self._configure_pools()
        return local.membership.set_connector(self.connector)

    def _configure_pools(self) -> None:
        settings = self.settings
        # With round-robin a DP proxy picks its own rank, unless we have to know which it will be.
        must_know = self.connector.binds_decode_rank or self._placer.has_fixed_rule
        must_know |= bool(settings.tenants) or settings.preempt
        waiting = settings.queue_places, settings.queue_timeout, settings.outage_grace
        rules = QueueRules(
            *waiting,
            waits_from=self._priorities.waits_from,
            is_top_shared=self._priorities.is_top_shared,
            weights={name: one.weight for name, one in settings.tenants.items()},
        )
        preemptor = self.local.preemptor
        preemptor.configure(is_on=settings.preempt)
        self.local.seat_watch.configure(is_on=bool(settings.tenants))
        self.summed.prefillers.configure(rules)
        self.summed.decoders.configure(
            rules, preemptor if settings.tenants or settings.preempt else None, self.summed.headroom
        )
        caches_by_role = self.summed.prefiller_caches, self.summed.decoder_caches
        names = settings.prefill_policy, settings.decode_policy
        limits = settings.max_per_prefiller, settings.max_per_rank
        for queue, caches, name, slots in zip(
            self.summed.queues, caches_by_role, names, limits, strict=True
        ):
            # A policy that stays keeps what it has learnt.
            policy = queue.pool.policy
            if type(policy) is not POLICIES[name]:
                policy = new_policy(name, self.local.timings, caches)
            queue.pool.configure(policy, slots, policy.picks_only_the_node and not must_know)
            queue.pool.changed()
