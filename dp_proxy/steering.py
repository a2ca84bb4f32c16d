"""Who may steer a DP proxy's engines.

To steer is to send KV parameters, a room, an abort, the request id by which an engine finds KV,
or a control header. These make an engine dial a host, read another request's KV, end another
request, or stop getting idle requests.

1. A DP proxy with an API key lets every caller that has the key steer, and needs none of this.
2. Without a key, it lets only the hosts that its guard admits. Any other caller is an outsider.
3. An outsider's plain request is served, under an id of our own.
4. An outsider's hand-off is refused. Serving it without its KV would hide the fault behind a second
   prefill, or give a wrong answer on a decoder that cannot prefill.
5. A front door that is an outsider is told so by /health, before it has lost a request.
"""

import re

from quart import Response, request

from proxy_core.endpoints.pool import Pool
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.family.requests import RequestFields
from proxy_core.http import messages as http
from proxy_core.http.body import NULL
from proxy_core.server.quart_app import client_host, refuse
from registry.hosts import Guard

_ID_OF_A_HAND_OFF = re.compile(rb"___(?:prefill|decode)_addr_")
# On some routes, an engine takes the id from the body.
_ID_FIELDS = ("request_id", "rid")
_REFUSAL = (
    "this DP proxy takes KV parameters and control headers only from its front doors; start it "
    "with --allow-network for the host that sends them, whose address is in its log"
)


async def warn_front_door(guard: Guard) -> Response | None:
    """Rule 5, as a hook that runs before each request."""
    is_probe = request.endpoint == "health" and http.PROXY.decode() in request.headers
    if not is_probe or guard.check(host := client_host(request)):
        return None
    response = refuse(request, ProxyError(403, _REFUSAL))
    response.headers[http.REFUSED.decode()] = host
    return response


async def vet(guard: Guard, ranks: Pool, exchange: Exchange, host: str) -> Exchange:
    """Rules 2 to 4. Return the exchange to run."""
    if guard.admits(host):
        return exchange
    exchange = exchange.with_body(exchange.route.with_model(exchange.body))
    if not _steers(exchange, fields := ranks.family.requests):
        body = fields.without_transfer_params(exchange.body)
        if not body.fields.keys().isdisjoint(_ID_FIELDS):
            body = body.changed({}, drop=_ID_FIELDS)
        return exchange.with_new_id().with_body(body)
    if await guard.check_patiently(host):
        return exchange
    raise ProxyError(403, _REFUSAL)


def _steers(exchange: Exchange, fields: RequestFields) -> bool:
    body = exchange.body
    if exchange.control_headers or _ID_OF_A_HAND_OFF.search(exchange.request_id):
        return True
    if exchange.route.follows_request or _ID_OF_A_HAND_OFF.search(body.raw("request_id")):
        return True
    # Some clients send every field that they know, with null for those that they do not use.
    unused = [name for name, value in body.fields.items() if value == NULL]
    used = body.changed({}, drop=[*unused, *_ID_FIELDS])
    return fields.without_transfer_params(used) is not used
