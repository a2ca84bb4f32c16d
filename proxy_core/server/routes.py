"""The routes that both proxies serve."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import msgspec
from prometheus_client import disable_created_metrics, generate_latest
from prometheus_client.core import Metric
from quart import Quart, Response, jsonify, request
from quart.globals import request_ctx
from werkzeug.exceptions import HTTPException

from proxy_core.api import ROUTES
from proxy_core.api.route import Route
from proxy_core.endpoints.cache_reset import reset_caches
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchanges import DRAINING, Exchanges
from proxy_core.observe.series import OnScrape, of_any_proxy
from proxy_core.server.intake import NoWebSockets, RelayingConnection, accept, refusal
from proxy_core.server.lean_quart import LeanQuart
from proxy_core.server.operators import Operators
from proxy_core.server.upload import UploadRequest
from proxy_core.status import Status
from proxy_core.vllm.probes import RESET_PREFIX_CACHE

S = TypeVar("S", bound=Status)

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
disable_created_metrics()  # type: ignore[no-untyped-call]


class Proxy(Protocol[S]):
    """What the shared routes need from a PD proxy or a DP proxy."""

    exchanges: Exchanges
    operators: Operators
    health_headers: dict[str, str]  # added to every answer of /health

    def endpoints(self) -> Iterable[Endpoint]: ...

    def why_not_serving(self) -> str:
        """Return why no request can be served, or "" if one can."""

    def status(self, why_not_serving: str) -> S:
        """Build the answer to /status. The reason is passed in, because it may be a shutdown."""

    def series(self, status: S) -> Iterable[Metric]:
        """Return the metrics that only this kind of proxy has."""


def create_app(proxy: Proxy[S], prober: Prober) -> Quart:
    app, observer, admission = bare_app(), proxy.exchanges.observer, proxy.exchanges.admission

    def why_not_serving() -> str:
        return DRAINING if proxy.exchanges.draining else proxy.why_not_serving()

    async def relay(route: Route) -> Response:
        # Each use of `request` itself would look the request up again.
        return await accept(request_ctx.request, route, proxy.exchanges)

    for path, route in ROUTES.items():
        if route.is_public or proxy.exchanges.behind_front_door:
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
        answer: dict[str, Any] = msgspec.to_builtins(proxy.status(why_not_serving()))
        return answer

    def read_series() -> Iterator[Metric]:
        status = proxy.status(why_not_serving())
        yield from of_any_proxy(status, observer.output_tokens(), proxy.endpoints())
        yield from proxy.series(status)

    observer.registry.register(OnScrape(read_series))

    @app.get("/metrics")
    async def metrics() -> Response:
        proxy.operators.check_viewer(request)
        return Response(generate_latest(observer.registry), content_type=_METRICS_TYPE)

    return app


def add_cache_reset(
    app: Quart,
    proxy: Proxy[S],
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
    """Return an app with no routes, which reports errors in the same JSON as vLLM."""
    app = LeanQuart(__name__)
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
