"""Where every request enters: it is checked, and then run whole or in parts."""

import functools
import random

import msgspec

from pd_proxy.deployment import Deployment
from pd_proxy.failure import Failure, attributed_to
from pd_proxy.request.generation import Generation
from pd_proxy.request.keep_alive import KeepAlive
from pd_proxy.request.retries import Retries
from pd_proxy.request.sequences import split
from pd_proxy.request.splitting import SplitRequest
from pd_proxy.scheduling.queue import Need
from proxy_core.api.events import Ending
from proxy_core.api.route import ONE_SEQUENCE, Sequences
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.body import NULL
from proxy_core.http.field_values import is_true
from proxy_core.http.messages import Reply
from proxy_core.relay.sink import StreamSink

_NO_MODEL = (NULL, msgspec.Raw(b'""'))


async def handle(deployment: Deployment, exchange: Exchange, sink: StreamSink) -> Reply | Ending:
    """Serve one request. A stream is written to the sink, and any other reply is returned."""
    interval = deployment.keep_alive_interval
    if interval and exchange.route.generates and is_true(exchange.body, "stream"):
        return await KeepAlive(exchange, sink, interval).run(functools.partial(_serve, deployment))
    return await _serve(deployment, exchange, sink)


async def _serve(deployment: Deployment, exchange: Exchange, sink: StreamSink) -> Reply | Ending:
    catalog, route = deployment.catalog, exchange.route
    exchange = deployment.connector.sanitize(exchange)
    await catalog.require(model := exchange.body.model)
    if exchange.body.raw("model") in _NO_MODEL and (model := catalog.default_model()):
        exchange = exchange.with_body(exchange.body.changed({"model": model}))
    if not route.generates:
        return await _tokenize(deployment, exchange, model)

    route.check(exchange.body, lambda: catalog.max_model_len(model))
    sequences = route.sequences(exchange.body)
    if sequences.is_one or deployment.connector.decoder_can_prefill:
        return await _generate(deployment, model, sequences, exchange, sink)
    # A hand-off serves one sequence, and these decoders cannot prefill, so we split the request.
    generate_one = functools.partial(_generate, deployment, model, ONE_SEQUENCE)
    slots = min(deployment.prefillers.slots(model), deployment.decoders.slots(model))
    parts = split(exchange.body, sequences)
    return await SplitRequest(exchange, sink, generate_one).run(parts, slots)


async def _generate(
    deployment: Deployment, model: str, sequences: Sequences, exchange: Exchange, sink: StreamSink
) -> Reply | Ending:
    return await Generation(deployment, exchange, model, sequences, sink).run()


async def _tokenize(deployment: Deployment, exchange: Exchange, model: str) -> Reply:
    retries = Retries(deployment, exchange, model)
    while True:
        try:
            return await _ask_any_prefiller(deployment, exchange, retries.need)
        except Failure as error:
            failure = error.drop_traceback()
        except ProxyError as error:
            return retries.give_up(error)
        if not await retries.may_retry(failure):
            return retries.give_up(failure)


async def _ask_any_prefiller(deployment: Deployment, exchange: Exchange, need: Need) -> Reply:
    # This is not a prefill, so it neither waits for a slot nor uses up a prefiller's turn.
    await deployment.prefillers.ride_out_outage(need)
    rank = random.choice(deployment.prefillers.pool.eligible_ranks(need.model, need.avoid))
    with attributed_to(rank), await deployment.upstream.open(rank, exchange) as leg:
        leg.set_deadline(deployment.deadlines.prefill, "did not reply")
        if (reply := await leg.reply()).head.status != 200:
            raise Failure.of_reply(rank, reply)
    return reply
