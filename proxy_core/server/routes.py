"""The routes that both proxies serve."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from prometheus_client import disable_created_metrics, generate_latest
from prometheus_client.core import Metric
from quart import Quart, Response, jsonify, request
from werkzeug.exceptions import HTTPException

from proxy_core.api import ROUTES
from proxy_core.api.route import Route
from proxy_core.endpoints.cache_reset import reset_caches
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.prober import Prober
from proxy_core.endpoints.stats import MemberStats
from proxy_core.endpoints.status import status_of
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchanges import DRAINING, Exchanges
from proxy_core.observe.series import OnScrape, counter, gauge, of_members
from proxy_core.server.intake import NoWebSockets, RelayingConnection, accept, refusal
from proxy_core.server.operators import Operators
from proxy_core.server.upload import UploadRequest
from proxy_core.vllm.probes import RESET_PREFIX_CACHE

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
disable_created_metrics()  # type: ignore[no-untyped-call]


class Proxy(Protocol):
    """What the shared routes need from a PD proxy or a DP proxy."""

    exchanges: Exchanges
    operators: Operators
    health_headers: dict[str, str]  # for the answers of /health

    def endpoints(self) -> Iterable[Endpoint]: ...

    def why_not_serving(self) -> str:
        """Empty while a request could be served."""

    def details(self) -> dict[str, Any]:
        """What /status says of this kind of proxy alone."""

    def series(self) -> Iterable[Metric]:
        """And what /metrics does."""

    def member_details(self, endpoint: Endpoint, member: MemberStats) -> dict[str, Any]: ...


def create_app(proxy: Proxy, prober: Prober) -> Quart:
    app, observer, admission = bare_app(), proxy.exchanges.observer, proxy.exchanges.admission

    def why_not_serving() -> str:
        return DRAINING if proxy.exchanges.draining else proxy.why_not_serving()

    async def relay(route: Route) -> Response:
        return await accept(request, route, proxy.exchanges)

    for path, route in ROUTES.items():
        app.add_url_rule(path, path, functools.partial(relay, route), methods=["POST"])

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        admission.check_key(list(request.scope["headers"]))
        await prober.refresh_models()
        by_id = {
            str(model.get("id")): model
            for endpoint in proxy.endpoints()
            if endpoint.lifecycle.can_serve
            for model in endpoint.models
        }
        if not by_id and (reason := why_not_serving()):
            raise ProxyError(503, reason)
        return {"object": "list", "data": list(by_id.values())}

    # HAProxy probes with OPTIONS, which Quart would answer with 200 by itself.
    @app.route("/health", methods=["GET", "OPTIONS"], provide_automatic_options=False)
    async def health() -> Response:
        reason = why_not_serving()
        response = refusal(request, ProxyError(503, reason)) if reason else jsonify(status="ok")
        response.headers.update(proxy.health_headers)
        return response

    @app.get("/live")
    async def live() -> dict[str, Any]:
        return {"status": "ok"}

    @app.get("/status")
    async def status() -> dict[str, Any]:
        proxy.operators.check_viewer(request)
        reason = why_not_serving()
        members = [
            (endpoint, member) for endpoint in proxy.endpoints() for member in endpoint.members
        ]
        return {
            "serving": not reason,
            "reason": reason,
            "in_flight": proxy.exchanges.in_flight,
            "buffered_bytes": admission.buffered,
            "members": [status_of(*member) | proxy.member_details(*member) for member in members],
            "recent": observer.recent(),
            **proxy.details(),
        }

    def read_series() -> Iterator[Metric]:
        yield gauge("serving", "Whether a request could be served now", not why_not_serving())
        yield gauge("requests_in_flight", "Open requests", proxy.exchanges.in_flight)
        yield counter("output_tokens", "Tokens relayed", observer.output_tokens())
        yield from of_members(proxy.endpoints())
        yield from proxy.series()

    observer.registry.register(OnScrape(read_series))

    @app.get("/metrics")
    async def metrics() -> Response:
        proxy.operators.check_viewer(request)
        return Response(generate_latest(observer.registry), content_type=_METRICS_TYPE)

    return app


def add_cache_reset(
    app: Quart,
    proxy: Proxy,
    prober: Prober,
    key_for: Callable[[Endpoint], str],
    incarnation: str = "",
) -> None:
    @app.post(RESET_PREFIX_CACHE)
    async def reset_prefix_cache() -> tuple[dict[str, Any], int]:
        proxy.operators.check_admin(request, incarnation)
        query = request.query_string.decode("latin-1")
        failed = await reset_caches(proxy.endpoints(), prober, query, key_for)
        answer = {"success": not failed, "failed": list(failed), "reasons": failed}
        return answer, 500 if failed else 200


def bare_app() -> Quart:
    """Return an app with no routes, which answers a ProxyError in the engines' shape."""
    app = Quart(__name__, static_folder=None)
    app.request_class = UploadRequest
    app.asgi_http_class, app.asgi_websocket_class = RelayingConnection, NoWebSockets
    # We limit the body ourselves, and a stream may last as long as it likes.
    app.config.update(MAX_CONTENT_LENGTH=None, RESPONSE_TIMEOUT=None)

    @app.errorhandler(ProxyError)
    async def refuse(error: ProxyError) -> Response:
        return refusal(request, error)

    @app.errorhandler(HTTPException)
    async def in_the_engines_shape(error: HTTPException) -> Response:
        message = f"{error.name}: {request.method} {request.path[:200]}"
        response = refusal(request, ProxyError(error.code or 500, message))
        response.headers.extend(pair for pair in error.get_headers() if pair[0] == "Allow")
        return response

    return app
