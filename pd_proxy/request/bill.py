"""What a request's tenant means for it: its models, limits and priority, and then its usage."""

import asyncio
import math
from typing import NamedTuple, Self

from pd_proxy.admission.shares import Claim, Priority
from pd_proxy.fleet.choice import choose, no_such_model
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.metering.records import Records
from pd_proxy.tenancy.privacy import made_private
from pd_proxy.tenancy.tally import NOTHING, Tally
from pd_proxy.tenancy.tenants import OTHER_MODELS, Tenants
from pd_proxy.tenancy.usage_tap import UsageTap
from proxy_core.api.events import Ending
from proxy_core.api.prompt import Prompt
from proxy_core.errors import OverLimit, ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.exchange.exchanges import outcome_of
from proxy_core.http.messages import Reply
from proxy_core.observe.observer import CLIENT_LEFT
from proxy_core.relay.sink import StreamSink
from proxy_core.vllm.requests import priority_asked_for, with_priority
from registry import clock


class Caller(NamedTuple):
    """What the rest of a request's way needs to know of whose it is."""

    claim: Claim
    tally: Tally | None = None  # None if no one counts
    is_private: bool = False  # there are other tenants, and they must not find it in a cache
    pays_for_prompt: bool = True  # a prompt counts once, however many samples it has


class Bill:
    """Use it in a `with` block. However that ends, the request is counted once."""

    def __init__(self, tenants: Tenants, records: Records, exchange: Exchange) -> None:
        self._tenants, self._records = tenants, records
        self._tenant = tenants.named(exchange.tenant)
        self._exchange = exchange
        self._tally = Tally(exchange.route)
        self._claim: Claim | None = None  # set once the limits have let the request in
        self._model, self._label, self._deployment = exchange.body.model, OTHER_MODELS, ""
        self._name = self._model  # as the client has it, perhaps an alias
        self._estimate = 0
        self._result: Reply | Ending | None = None

    async def choose(self, fleet: Fleet) -> Deployment:
        """Call this again after a pause, during which a reload may have changed the answer."""
        deployment = await self._choose(fleet)
        self._note_model(deployment)
        return deployment

    async def _choose(self, fleet: Fleet) -> Deployment:
        """To a tenant, a model that it may not use does not exist."""
        tenant, route, name = self._tenant, self._exchange.route, self._name
        if not (allowed := tenant.settings.models):
            return await choose(fleet, name, route)
        if not name:
            served = (m for m in allowed if any(m in d.catalog.names() for d in fleet.deployments))
            name = self._name = self._model = next(served, allowed[0])
            self._exchange = self._exchange.with_body(self._exchange.body.changed({"model": name}))
        if tenant.may_use(name, *(one.catalog.model_for(name) for one in fleet.deployments)):
            try:
                deployment = await choose(fleet, name, route)
            except ProxyError as error:
                if error.status != 404:
                    raise
            else:
                if tenant.may_use(name, deployment.catalog.model_for(name)):
                    return deployment
        raise no_such_model(name, set(allowed) - {name})

    def admit(
        self, deployment: Deployment, sink: StreamSink
    ) -> tuple[Caller, Exchange, StreamSink]:
        """Raise a 429 if the tenant is over a limit. Return what the request goes on with."""
        exchange, tenant, route = self._exchange, self._tenant, self._exchange.route
        if route.runs_model and tenant.settings.tokens_per_minute:
            self._estimate = deployment.state.token_rates.tokens(Prompt(route, exchange.body))
        refusal = tenant.limits.begin(self._estimate, now := clock.now())
        exchange.reply_headers.extend(tenant.limits.headers(now))
        if refusal:
            exchange.reply_headers.append((b"retry-after", b"%d" % math.ceil(refusal.wait)))
            raise OverLimit(f"{tenant.name} is at its limit of {refusal.why}")

        priority: int = tenant.settings.priority
        headers, body = exchange.headers, exchange.body
        if self._tenants.are_configured:
            priority = max(priority, priority_asked_for(headers, body))
        self._claim = Claim(tenant.name, min(priority, Priority.LOW), tenant.settings.weight)
        if self._tenants.are_configured:
            headers, body = with_priority(headers, body, priority)
        if self._tenants.has_private_caches:
            owner = tenant.name if tenant.settings.private_cache else ""
            body = made_private(body, owner, takes_salt=route.runs_model)
            self._exchange = exchange.with_body(body)
        with_usage = route.asking_for_usage(body)
        tap = UsageTap(sink, route, self._tally, hides_usage=with_usage is not body)
        exchange = exchange.with_headers(headers).with_body(with_usage)
        is_private = tenant.settings.private_cache and self._tenants.are_several
        return Caller(self._claim, self._tally, is_private), exchange, tap

    def note_result(self, result: Reply | Ending) -> Reply | Ending:
        if isinstance(result, Reply) and result.head.status == 200:
            self._tally.note_usage(self._exchange.route.usage_in(result.body)[0])
        self._result = result
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        is_bug = error and not isinstance(error, ProxyError | asyncio.CancelledError)
        ending = error if isinstance(error, ProxyError) else self._result
        status = 500 if is_bug else outcome_of(ending)[0]
        # A request that has failed with nothing to show for it costs nothing.
        is_free = status not in (200, CLIENT_LEFT) and not self._tally.has_output
        is_counted = self._exchange.route.runs_model and not is_free
        counts = self._tally.counts(is_whole=status == 200) if is_counted else NOTHING
        if self._claim:
            prompt, cached, completion = (count.tokens for count in counts)
            self._claim.settle(max(0, prompt - cached), completion)
            self._tenant.limits.end(prompt + completion - self._estimate, clock.now())
            self._tenant.add_usage(self._label, counts)
        if self._records.are_kept:
            names = self._tenant.name, self._model, self._deployment
            self._records.add(self._exchange, *names, status, counts)

    def _note_model(self, deployment: Deployment) -> None:
        catalog, self._deployment = deployment.catalog, deployment.name
        self._model = catalog.model_for(self._name) or catalog.usual_model()
        # Clients must not be able to choose a metric's label.
        if self._model in self._tenant.usage or catalog.lists(self._model):
            self._label = self._model
