"""The routes that both proxies serve."""

from collections.abc import Iterable
from typing import Any, Protocol

from quart import Quart, Response, request
from werkzeug.exceptions import HTTPException

from proxy_core.admission import Admission
from proxy_core.api import RELAYED_PATHS
from proxy_core.errors import ProxyError
from proxy_core.exchange import DRAINING, Exchanges
from proxy_core.members.engine import Engine
from proxy_core.members.prober import Prober
from proxy_core.serving.intake import NoWebSockets, RelayingConnection, accept, client_host, refusal
from registry.address import Address


class Proxy(Protocol):
    exchanges: Exchanges

    def engines(self) -> Iterable[Engine]: ...

    def why_not_serving(self) -> str:
        """Empty while a request could be served."""

    def details(self) -> dict[str, Any]:
        """What /status says of this kind of proxy alone."""


def create_app(proxy: Proxy, prober: Prober, admission: Admission) -> Quart:
    app = bare_app()

    def why_not_serving() -> str:
        return DRAINING if proxy.exchanges.draining else proxy.why_not_serving()

    async def relay() -> Response:
        return await accept(request, proxy.exchanges, admission)

    for path in RELAYED_PATHS:
        app.add_url_rule(path, view_func=relay, methods=["POST"])

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        admission.check_key(list(request.scope["headers"]))
        await prober.refresh_models()
        by_id = {
            str(model.get("id")): model
            for engine in proxy.engines()
            if engine.can_serve
            for model in engine.models
        }
        if not by_id and (reason := why_not_serving()):
            raise ProxyError(503, reason)
        return {"object": "list", "data": list(by_id.values())}

    @app.get("/health")
    async def health() -> dict[str, Any]:
        if reason := why_not_serving():
            raise ProxyError(503, reason)
        return {"status": "ok"}

    @app.get("/live")
    async def live() -> dict[str, Any]:
        return {"status": "ok"}

    @app.get("/status")
    async def status() -> dict[str, Any]:
        # A client's key does not entitle it to the addresses of the engines.
        if admission.needs_key and not Address(client_host(request), 0).is_loopback:
            raise ProxyError(403, "with --api-key, /status answers only on loopback")
        reason = why_not_serving()
        return {
            "serving": not reason,
            "reason": reason,
            "in_flight": proxy.exchanges.in_flight,
            "buffered_bytes": admission.buffered,
            "members": [member.status() for engine in proxy.engines() for member in engine.members],
            **proxy.details(),
        }

    return app


def bare_app() -> Quart:
    """No routes yet. One that raises a ProxyError is answered with it."""
    app = Quart(__name__, static_folder=None)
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
