"""Where every request enters: it is checked, and then run whole or in parts."""

import contextlib
import functools
import math
from collections.abc import Awaitable, Callable

import msgspec

from pd_proxy.admission.pause import Held
from pd_proxy.admission.shares import Claim
from pd_proxy.fleet.choice import choose
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.metering.records import Records
from pd_proxy.request.bill import Bill, Caller
from pd_proxy.request.generation import Generation
from pd_proxy.request.keep_alive import KeepAlive
from pd_proxy.request.local_prefill import why_no_hand_off_fits
from pd_proxy.request.one_leg import OneLeg
from pd_proxy.request.own_handoff import try_connector
from pd_proxy.splitting.parts import Part, split
from pd_proxy.splitting.split_request import SplitRequest
from pd_proxy.tenancy.tenants import Tenants
from proxy_core.api.events import Ending
from proxy_core.api.prompt import Prompt
from proxy_core.api.route import ONE_SEQUENCE
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.body import NULL
from proxy_core.http.field_values import is_true
from proxy_core.http.messages import Reply
from proxy_core.relay.sink import StreamSink

_NO_MODEL = (NULL, msgspec.Raw(b'""'))

_Chooser = Callable[[], Awaitable[Deployment]]


async def handle(
    fleet: Fleet, tenants: Tenants, records: Records, exchange: Exchange, sink: StreamSink
) -> Reply | Ending:
    """Serve one request. A stream is written to the sink, and any other reply is returned."""
    exchange.route.refuse_unsupported(exchange.body)
    if not tenants.are_metered:
        chooser = functools.partial(choose, fleet, exchange.body.model, exchange.route)
        return await _keep_alive(chooser, await chooser(), Caller(Claim()), exchange, sink)
    with Bill(tenants, records, exchange) as bill:
        deployment = await bill.choose(fleet)
        return bill.note_result(
            await _keep_alive(
                functools.partial(bill.choose, fleet), deployment, *bill.admit(deployment, sink)
            )
        )


async def _keep_alive(
    chooser: _Chooser, deployment: Deployment, caller: Caller, exchange: Exchange, sink: StreamSink
) -> Reply | Ending:
    interval = deployment.settings.sse_keep_alive_interval
    if interval and exchange.route.generates and is_true(exchange.body, "stream"):
        serve = functools.partial(_outlast_pauses, chooser, deployment, caller)
        return await KeepAlive(exchange, sink, interval).run(serve)
    return await _outlast_pauses(chooser, deployment, caller, exchange, sink)


async def _outlast_pauses(
    chooser: _Chooser, deployment: Deployment, caller: Caller, exchange: Exchange, sink: StreamSink
) -> Reply | Ending:
    room: float = deployment.settings.queue_size
    while True:
        state = deployment.state
        with state.open_requests.counting(exchange):
            if not state.gate.is_closed:
                try:
                    return await _serve(deployment, caller, exchange, sink)
                except Held:
                    room = math.inf
            await state.gate.wait(exchange.timeline, room)
        # The file may have been reloaded meanwhile, and only today's members have the new weights.
        deployment = await chooser()


async def _serve(
    deployment: Deployment, caller: Caller, exchange: Exchange, sink: StreamSink
) -> Reply | Ending:
    catalog, route = deployment.catalog, exchange.route
    exchange = deployment.connector.sanitize(exchange)
    model = catalog.model_for(name := exchange.body.model)
    if exchange.body.raw("model") in _NO_MODEL:
        model = catalog.default_model(route)
    if model != name:
        exchange = exchange.with_body(exchange.body.changed({"model": model}))
    model = catalog.routed_as(model)
    if not route.generates:
        return await OneLeg(deployment, caller, exchange, model).run()

    route.check(exchange.body, lambda: catalog.max_model_len(model))
    sequences = route.sequences(exchange.body)
    if _is_yet_to_be_tried(deployment) and (
        deployment.local_prefill_rule
        or why_no_hand_off_fits(deployment, Prompt(route, exchange.body), sequences)
    ):
        await try_connector(deployment, model)
    # A decoder that may be able to prefill is the only hope for what cannot be split.
    has_hope = deployment.connector.decoder_can_prefill and sequences.unsplittable_field
    if sequences.is_one or deployment.decoders_can_prefill or has_hope:
        return await Generation(deployment, caller, exchange, model, sequences, sink).run()
    # A hand-off serves one sequence, and these decoders cannot prefill, so we split the request.
    generate_one = functools.partial(_generate_part, deployment, caller, model)
    slots = min(deployment.prefillers.slots(model), deployment.decoders.slots(model))
    parts = split(exchange.body, sequences)
    return await SplitRequest(exchange, sink, generate_one).run(parts, slots)


def _is_yet_to_be_tried(deployment: Deployment) -> bool:
    has_worked = deployment.state.kv_flow.has_worked
    return (
        not has_worked
        and deployment.connector.has_prefill_stage
        and deployment.decoders_can_prefill
    )


async def _generate_part(
    deployment: Deployment,
    caller: Caller,
    model: str,
    part: Part,
    exchange: Exchange,
    sink: StreamSink,
) -> Reply | Ending:
    caller = caller._replace(pays_for_prompt=part.is_first_sample)
    # Other parts may have sent output, so the whole request cannot begin anew.
    while True:
        with contextlib.suppress(Held):
            return await Generation(deployment, caller, exchange, model, ONE_SEQUENCE, sink).run()
        await deployment.state.gate.wait(exchange.timeline, room=math.inf)
