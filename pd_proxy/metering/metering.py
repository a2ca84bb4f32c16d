"""What a request's tenant means for it: its models, limits and priority, and then its usage."""

import asyncio
import math
from typing import Self

from pd_proxy.admission.shares import Claim, Priority
from pd_proxy.filters.usage_tap import UsageTap
from pd_proxy.fleet.choice import choose, no_such_model
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.metering.records import Records
from pd_proxy.metering.tally import has_output, tally
from pd_proxy.request.context import RequestContext
from pd_proxy.tenancy.counts import NOTHING
from pd_proxy.tenancy.privacy import made_private
from pd_proxy.tenancy.tenants import OTHER_MODELS, Tenants
from proxy_core.api.events import Ending
from proxy_core.errors import OverLimit, ProxyError
from proxy_core.exchange.exchanges import outcome_of
from proxy_core.http.messages import Reply
from proxy_core.observe.observer import CLIENT_LEFT
from registry import clock


class Metering:
    """Use it in a `with` block. However that ends, the request is counted once."""

    _label, _deployment = OTHER_MODELS, ""
    _estimate = 0
    _tap: UsageTap | None = None  # set once the limits have let the request in
    _result: Reply | Ending | None = None

    def __init__(self, tenants: Tenants, records: Records, request: RequestContext) -> None:
        self._tenants, self._records, self._request = tenants, records, request
        self._tenant = tenants.named(request.exchange.tenant)
        self._model = request.model_name
        self._recorded = request.exchange  # before any deployment or resume has changed it

    async def choose(self, fleet: Fleet) -> Deployment:
        """Call this again after a pause, during which a reload may have changed the answer."""
        deployment = await self._choose(fleet)
        catalog, self._deployment = deployment.catalog, deployment.name
        self._model = catalog.model_for(self._request.model_name) or catalog.usual_model()
        # Clients must not be able to choose a metric's label.
        if self._model in self._tenant.usage or catalog.lists(self._model):
            self._label = self._model
        return deployment

    async def _choose(self, fleet: Fleet) -> Deployment:
        """To a tenant, a model that it may not use does not exist."""
        tenant, request, name = self._tenant, self._request, self._request.model_name
        if not (allowed := tenant.settings.models):
            return await choose(fleet, name, request.route)
        if not name:
            served = (m for m in allowed if any(m in d.catalog.names() for d in fleet.deployments))
            request.name_model(name := next(served, allowed[0]))
            self._model, self._recorded = name, request.exchange
        if tenant.may_use(name, *(one.catalog.model_for(name) for one in fleet.deployments)):
            try:
                deployment = await choose(fleet, name, request.route)
            except ProxyError as error:
                if error.status != 404:
                    raise
            else:
                if tenant.may_use(name, deployment.catalog.model_for(name)):
                    return deployment
        raise no_such_model(name, set(allowed) - {name})

    def admit(self, deployment: Deployment) -> None:
        """Raise a 429 if the tenant is over a limit. Otherwise apply its rules to the request."""
        request, tenant, route = self._request, self._tenant, self._request.route
        if route.runs_model and tenant.settings.tokens_per_minute:
            self._estimate = deployment.estimate_tokens(request.prompt)
        refusal = tenant.limits.begin(self._estimate, now := clock.now())
        if limits := tenant.limits.headers(now):
            request.outlet.add_headers(limits)
        if refusal:
            request.outlet.add_headers([(b"retry-after", b"%d" % math.ceil(refusal.wait))])
            raise OverLimit(f"{tenant.name} is at its limit of {refusal.why}")
        self._tap = UsageTap()
        fields, headers, body = deployment.family.requests, request.exchange.headers, request.body
        priority: int = tenant.settings.priority
        if self._tenants.are_configured:
            priority = max(priority, fields.priority_asked_for(headers, body))
            headers, body = fields.with_priority(headers, body, priority)
        if self._tenants.has_private_caches:
            owner = tenant.name if tenant.settings.private_cache else ""
            body = made_private(body, owner, fields.CACHE_SALT if route.runs_model else None)
            self._recorded = self._recorded.with_body(body)
        if (with_usage := route.asking_for_usage(body)) is not body:
            self._tap.hide_usage()
        request.change(request.exchange.with_headers(headers).with_body(with_usage))
        claim = Claim(tenant.name, min(priority, Priority.LOW), tenant.settings.weight, since=now)
        is_private = tenant.settings.private_cache and self._tenants.are_several
        request.admit(claim, is_private and route.runs_model, self._tap)

    def note_result(self, result: Reply | Ending) -> Reply | Ending:
        self._result = result
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        request, tenant = self._request, self._tenant
        is_bug = error and not isinstance(error, ProxyError | asyncio.CancelledError)
        ending = error if isinstance(error, ProxyError) else self._result
        status = 500 if is_bug else outcome_of(ending)[0]
        # A request that has failed with nothing to show for it costs nothing.
        is_free = status not in (200, CLIENT_LEFT) and not has_output(request.all_work)
        counts = NOTHING
        if self._tap and request.route.runs_model and not is_free:
            counts = tally(request.route, request.all_work, self._tap.usage, status == 200)
        if self._tap:
            prompt, cached, completion = (count.tokens for count in counts)
            request.claim.settle(max(0, prompt - cached), completion)
            tenant.limits.end(prompt + completion - self._estimate, clock.now())
            tenant.add_usage(self._label, counts)
        if self._records.are_kept:
            names = tenant.name, self._model, self._deployment
            self._records.add(self._recorded, *names, status, counts)
