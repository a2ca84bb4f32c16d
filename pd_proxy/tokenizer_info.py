"""Answering /tokenizer_info for the model that /tokenize would use."""

import itertools
from typing import Any

from msgspec import structs

from pd_proxy.admission.claim import Claim
from pd_proxy.discovery.questions import own_exchange
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.metering.metering import Metering
from pd_proxy.metering.records import Records
from pd_proxy.request.context import RequestContext
from pd_proxy.tenancy.tenants import Tenants
from proxy_core.api import TOKENIZE
from proxy_core.endpoints import tokenizer_info
from proxy_core.exchange.client_keys import KeyUse
from proxy_core.relay.outlet import Outlet
from registry import clock


async def answer(
    fleet: Fleet, tenants: Tenants, records: Records, key: KeyUse, name: str
) -> dict[str, Any]:
    # A harness names no model on either route, and the two must agree. So the same code chooses.
    exchange = structs.replace(own_exchange(TOKENIZE, name, {}), key=key)
    request = RequestContext(exchange, Outlet(None), Claim(since=clock.now()))
    deployment = await Metering(tenants, records, request).choose(fleet)
    catalog, membership = deployment.catalog, deployment.local.membership
    model = catalog.routed_as(
        catalog.model_for(request.model_name) or catalog.default_model(TOKENIZE)
    )
    # A paused engine still has its tokenizer. Only one role may have the route, so they take turns.
    by_role = (
        pool.serving(model)
        or [one for one in pool.endpoints.values() if one.lifecycle.answers and one.serves(model)]
        for pool in (membership.prefillers, membership.decoders)
    )
    endpoints = [one for pair in itertools.zip_longest(*by_role) for one in pair if one]
    return await tokenizer_info.fetch(endpoints, deployment.local.prober.asker, model)
