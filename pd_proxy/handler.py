"""Where every request enters: it gets a context, a tenant and a deployment, which serves it."""

from pd_proxy.admission.claim import Claim
from pd_proxy.admission.places import Busy
from pd_proxy.fleet.choice import choose
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.metering.counting import Counting
from pd_proxy.metering.metering import Metering
from pd_proxy.metering.records import Records
from pd_proxy.request.context import RequestContext
from pd_proxy.request.filters import add_client_filters
from pd_proxy.tenancy.tenants import Tenants
from proxy_core.api.events import Ending
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.messages import Reply
from proxy_core.relay.outlet import Outlet


async def handle(
    fleet: Fleet, tenants: Tenants, records: Records, exchange: Exchange, outlet: Outlet
) -> Reply | Ending:
    """Serve one request. A stream is written to the outlet, and any other reply is returned."""
    exchange.route.refuse_unsupported(exchange.body)
    if (body := exchange.route.with_model(exchange.body)) is not exchange.body:
        exchange = exchange.with_body(body)
    request = RequestContext(exchange, outlet, Claim(since=exchange.timeline.started))
    exchange.timeline.note_request(request.model_name, request.is_streamed)
    try:
        if not tenants.are_metered:
            with Counting(request):
                return await _serve(fleet, request, None)
        with Metering(tenants, records, request) as metering:
            return metering.note_result(await _serve(fleet, request, metering))
    except Busy as busy:
        outlet.add_headers(busy.retry_after(exchange.headers))
        raise
    finally:
        request.close()


async def _serve(
    fleet: Fleet, request: RequestContext, metering: Metering | None
) -> Reply | Ending:
    deployment = await _choose(fleet, request, metering)
    if metering:
        request.go_to(deployment.name, request.exchange)  # for the record, should it be refused
        await metering.admit(deployment)
    add_client_filters(request, deployment.settings.sse_keep_alive_interval)
    result = await _dispatch(fleet, request, metering, deployment)
    if request.route.cure_if_missing and isinstance(result, Reply):
        _check_route_exists(request, result)
    if not (request.outlet.has_begun and isinstance(result, Reply)):
        return result
    # The client has had the head of a stream, so this reply can only become an error event.
    if result.head.status == 200:
        raise ProxyError(502, "an engine did not stream its reply")
    raise request.family.refusals.as_error(result.head.status, result.body)


def _check_route_exists(request: RequestContext, reply: Reply) -> None:
    """An engine's bare "Not Found" would read as if it were we who lacked the route."""
    route, status = request.route, reply.head.status
    if status == 404 and request.family.refusals.cause_of(status, reply.body) is Cause.FINAL:
        raise ProxyError(404, f"an engine does not serve {route.path}; {route.cure_if_missing}")


async def _dispatch(
    fleet: Fleet, request: RequestContext, metering: Metering | None, first: Deployment
) -> Reply | Ending:
    """Offer the request to one deployment of its model after another, until one has an answer."""
    sharing, exchange = fleet.sharing, request.exchange
    deployment = sharing.begin(request, first, fleet.deployments)
    while True:
        request.go_to(deployment.name, exchange)
        if metering and fleet.with_globs:
            metering.confirm(fleet, deployment)
        try:
            result = await deployment.dispatcher.serve(request)
        except ProxyError as error:
            if not (other := sharing.after(error, request, deployment, fleet.deployments)):
                raise
            error.with_traceback(None)  # a cycle through it would keep the prompt in memory
            deployment = other
            continue
        if result is None:
            # The file may have been reloaded in the pause. Only today's members have new weights.
            first = await _choose(fleet, request, metering)
            deployment = sharing.begin(request, first, fleet.deployments)
        elif isinstance(result, Ending) or result.head.status == 200:
            return result
        elif other := sharing.after(result, request, deployment, fleet.deployments):
            deployment = other
        else:
            return result


async def _choose(fleet: Fleet, request: RequestContext, metering: Metering | None) -> Deployment:
    if metering:
        return await metering.choose(fleet)
    return await choose(fleet, request.model_name, request.route)
