"""What a request's tenant means for it: its models, limits and priority, and then its usage."""

import asyncio
import functools
from collections.abc import Callable
from typing import Self

import msgspec

from pd_proxy.admission.claim import Claim, Priority
from pd_proxy.filters.usage_tap import UsageTap
from pd_proxy.fleet.choice import choose, no_such_model, until_members_are_heard
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.metering.records import Records
from pd_proxy.metering.tally import has_counted_prompt, has_output, tally
from pd_proxy.request.context import RequestContext
from pd_proxy.tenancy.counts import NOTHING, Counts
from pd_proxy.tenancy.privacy import private_fields
from pd_proxy.tenancy.shared_limits import Opening, SharedLimits
from pd_proxy.tenancy.tenants import OTHER_MODELS, Tenants
from proxy_core.api.events import Ending
from proxy_core.api.priority import priority_asked_for, with_priority
from proxy_core.api.prompt import Prompt
from proxy_core.errors import ProxyError
from proxy_core.exchange.holdings import refusal_in
from proxy_core.exchange.outcome import status_of
from proxy_core.family.requests import CACHE_SALT
from proxy_core.http.messages import Reply
from proxy_core.observe.observer import CLIENT_LEFT
from registry import clock


class Metering:
    """Use it in a `with` block. However that ends, the request is counted once."""

    _label = OTHER_MODELS
    _estimate = 0
    _rate: int | None = None  # the tokens a minute under which it began
    _is_open = False  # the limits have let it in, and count it
    _free_place: Callable[[], None]  # under `max-concurrent`; `admit` sets it
    _tap: UsageTap | None = None
    _result: Reply | Ending | None = None

    def __init__(self, tenants: Tenants, records: Records, request: RequestContext) -> None:
        self._tenants, self._records, self._request = tenants, records, request
        self._tenant = tenants.named(request.exchange.tenant)
        self._model = request.model_name
        self._recorded = request.exchange  # before any deployment or resume has changed it

    async def choose(self, fleet: Fleet) -> Deployment:
        """Call this again after a pause, during which a reload may have changed the answer."""
        deployment = await self._choose(fleet)
        self._note_model(deployment)
        return deployment

    def confirm(self, fleet: Fleet, deployment: Deployment) -> None:
        """While a request waits, an engine may list the name that a glob alias had captured."""
        name = self._request.model_name
        if not name or (model := deployment.catalog.model_for(name)) == self._model:
            return
        if not self._tenant.may_use(name, model):
            raise self._no_such_model(fleet)
        self._note_model(deployment)

    def _note_model(self, deployment: Deployment) -> None:
        catalog = deployment.catalog
        self._model = catalog.model_for(self._request.model_name) or catalog.usual_model()
        # Clients must not be able to choose a metric's label.
        if self._model in self._tenant.usage or catalog.lists(self._model):
            self._label = self._model

    async def _choose(self, fleet: Fleet) -> Deployment:
        """To a tenant, a model that it may not use does not exist."""
        tenant, request, name = self._tenant, self._request, self._request.model_name
        if not tenant.settings.models:
            return await choose(fleet, name, request.route)
        if not name:
            request.name_model(name := await self._default_model(fleet))
            self._model, self._recorded = name, request.exchange
        if any(tenant.may_use(name, one.catalog.model_for(name)) for one in fleet.deployments):
            try:
                deployment = await choose(fleet, name, request.route)
            except ProxyError as error:
                if error.status != 404:
                    raise
            else:
                if tenant.may_use(name, deployment.catalog.model_for(name)):
                    return deployment
        raise self._no_such_model(fleet)

    async def _default_model(self, fleet: Fleet) -> str:
        """Return the first of the tenant's models that the fleet has."""
        tenant, route = self._tenant, self._request.route
        if tenant.globs:
            await until_members_are_heard(fleet)
        names = _names_in(fleet)
        for name in tenant.models_among(names):
            if name in names or any(one.captured_as(name) in names for one in fleet.with_globs):
                return name
        if tenant.exact_models:
            return tenant.exact_models[0]
        for catalog in (one.catalog for one in fleet.in_use):
            # We cannot tell whether its models would match.
            if catalog.why_unserved("", route) and not catalog.names():
                raise catalog.refusal("", route)
        message = f"The request names no model. Name one that matches: {', '.join(tenant.globs)}."
        raise ProxyError(400, message, "model")

    def _no_such_model(self, fleet: Fleet) -> ProxyError:
        name = self._request.model_name
        return no_such_model(name, set(self._tenant.models_among(_names_in(fleet))) - {name})

    async def admit(self, deployment: Deployment) -> None:
        """Raise a 429 if the tenant is over a limit. Otherwise apply its rules to the request."""
        request, route, now = self._request, self._request.route, clock.now()
        tenants, tenant, settings = self._tenants, self._tenant, self._tenant.settings
        limits, sequences, refusal, confirm = tenant.limits, request.sequences.count, None, None
        self._free_place = functools.partial(limits.end, sequences)
        if route.runs_model:
            tokens = self._estimate_for_rate(deployment)
            if not isinstance(limits, SharedLimits):
                refusal = limits.begin(tokens, now, sequences)
            elif isinstance(verdict := await limits.begin_together(tokens, sequences), Opening):
                self._free_place, confirm = verdict.end, verdict.confirm
            else:
                refusal = verdict
            self._is_open = not refusal
        if remaining := limits.headers(now):
            request.outlet.add_headers(remaining)
        if refusal:
            request.outlet.add_headers([(b"retry-after", b"%d" % refusal.retry_after)])
            raise refusal.error_for(tenant.name)
        headers, body = request.exchange.headers, request.body
        priority: int = settings.priority
        if tenants.are_configured:
            priority = max(priority, priority_asked_for(headers, body))
            headers, body = with_priority(headers, body, priority)
        put = for_usage = route.asking_for_usage(body) if request.is_streamed else {}
        if tenants.has_private_caches:
            owner = tenant.name if settings.private_cache else ""
            salt_field = CACHE_SALT if route.runs_model else None
            put = {**private_fields(body, owner, salt_field), **for_usage}
        body = body.changed(put) if put else body
        self._recorded = msgspec.structs.replace(request.exchange, headers=headers, body=body)
        request.change(self._recorded)
        # A client may send its next request on seeing the last event, before the leg has ended.
        self._tap = UsageTap(hides_usage=bool(for_usage), on_end=self._free_place)
        level, timeout = min(priority, Priority.LOW), settings.queue_timeout
        claim = Claim(
            tenant.name, level, settings.weight, since=now, timeout=timeout, confirm=confirm
        )
        is_private = settings.private_cache and tenants.are_several
        request.admit(claim, is_private and route.runs_model, self._tap)

    def _estimate_for_rate(self, deployment: Deployment) -> int:
        self._rate = self._tenant.settings.tokens_per_minute
        if self._rate:
            self._estimate = _estimate(deployment, self._request.prompt, self._model)
            self._request.timeline.estimate_prompt(self._estimate)
        return self._estimate

    def note_result(self, result: Reply | Ending) -> Reply | Ending:
        self._result = result
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        request, tenant, tap = self._request, self._tenant, self._tap
        status = _status_after(error) if error else status_of(self._result)
        counts = cost = NOTHING
        if self._is_open:
            # A request that has failed with nothing to show for it has no usage.
            if tap and (status in (200, CLIENT_LEFT) or has_output(request)):
                is_whole = status == 200 or (status == CLIENT_LEFT and tap.has_ended)
                counts = cost = tally(request, tap.usage, is_whole)
                request.timeline.note_counts(counts)
            # But a client must not get around its limits by having the decoder refuse its request.
            elif status == 400 and has_counted_prompt(request):
                cost = tally(request, {}, is_whole=False)
            self._charge(cost)
            if not (tap and tap.has_ended):
                self._end(status, cost)
        if tap or self._is_open:
            tenant.add_usage(self._label, counts)
        if self._records.are_kept:
            names = tenant.name, self._model, request.deployment
            self._records.add(self._recorded, *names, status, counts)

    def _charge(self, counts: Counts) -> None:
        (prompt, _), (cached, _), (completion, _) = counts
        self._request.claim.settle(max(0, prompt - cached), completion)
        more = prompt + completion - self._estimate
        self._tenant.limits.charge(more, self._rate, clock.now())

    def _end(self, status: int, counts: Counts) -> None:
        """Free its place under `max-concurrent`, once the engines have stopped working for it.

        What is left running beside a whole reply is from a failure of ours, and does not count.
        """
        all_work = self._request.all_work
        if status != 200 and (tasks := [task for work in all_work for task in work.left_running]):
            stopped = asyncio.gather(*tasks, return_exceptions=True)
            stopped.add_done_callback(lambda _: self._end_late(counts.prompt_tokens.tokens))
        else:
            self._free_place()

    def _end_late(self, charged: int) -> None:
        """Meanwhile a prefill may have taken its turn in the queue, and counted the prompt."""
        request, prompt, cached = self._request, 0, 0
        if charged:
            (prompt, _), (cached, _), _ = tally(request, {}, is_whole=False)
        request.claim.settle(max(0, prompt - cached))
        self._free_place()
        self._tenant.charge(max(0, prompt - charged), self._rate)


def _names_in(fleet: Fleet) -> list[str]:
    return [name for one in fleet.deployments for name in one.catalog.names()]


def _status_after(error: BaseException) -> int:
    if isinstance(error, asyncio.CancelledError):
        return status_of(refusal_in(error))
    return error.status if isinstance(error, ProxyError) else 500


def _estimate(deployment: Deployment, prompt: Prompt, model: str) -> int:
    """An engine computes no more of a prompt than fits its context: it cuts it, or refuses it."""
    tokens, longest = deployment.estimate_tokens(prompt), deployment.catalog.max_model_len(model)
    if tokens <= longest:
        return tokens
    return min(tokens, int(longest) * max(1, prompt.route.count_prompts(prompt.body)))
