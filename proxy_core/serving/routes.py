"""The routes that both proxies serve."""

from collections.abc import Iterable
from typing import Any, Protocol

from quart import Quart, Response, request
from werkzeug.exceptions import HTTPException

from proxy_core.api import RELAYED_PATHS
from proxy_core.errors import ProxyError
from proxy_core.exchange import Exchanges
from proxy_core.members.engine import Engine
from proxy_core.members.health import State
from proxy_core.members.prober import Prober
from proxy_core.serving.intake import RelayingConnection, accept, refusal


class Proxy(Protocol):
    exchanges: Exchanges

    def engines(self) -> Iterable[Engine]: ...

    def why_not_serving(self) -> str:
        """Empty while a request could be served."""

    def details(self) -> dict[str, Any]:
        """What /status says of this kind of proxy alone."""


def create_app(proxy: Proxy, prober: Prober, max_body_bytes: int) -> Quart:
    app = Quart(__name__, static_folder=None)
    app.asgi_http_class = RelayingConnection
    # We limit the body ourselves, and a stream may last as long as it likes.
    app.config.update(MAX_CONTENT_LENGTH=None, RESPONSE_TIMEOUT=None)

    async def relay() -> Response:
        return await accept(request, proxy.exchanges, max_body_bytes)

    for path in RELAYED_PATHS:
        app.add_url_rule(path, view_func=relay, methods=["POST"])

    @app.get("/v1/models")
    async def models() -> Response | dict[str, Any]:
        await prober.refresh_models()
        by_id = {
            str(model.get("id")): model
            for engine in proxy.engines()
            if engine.state is State.UP
            for model in engine.models
        }
        if not by_id and (reason := proxy.why_not_serving()):
            return refusal(request, ProxyError(503, reason))
        return {"object": "list", "data": list(by_id.values())}

    @app.get("/health")
    async def health() -> Response | dict[str, Any]:
        if reason := proxy.why_not_serving():
            return refusal(request, ProxyError(503, reason))
        return {"status": "ok"}

    @app.get("/live")
    async def live() -> dict[str, Any]:
        return {"status": "ok"}

    @app.get("/status")
    async def status() -> dict[str, Any]:
        reason = proxy.why_not_serving()
        return {
            "serving": not reason,
            "reason": reason,
            "in_flight": proxy.exchanges.in_flight,
            "members": [member.status() for engine in proxy.engines() for member in engine.members],
            **proxy.details(),
        }

    @app.errorhandler(HTTPException)
    async def in_the_engines_shape(error: HTTPException) -> Response:
        message = f"{error.name}: {request.method} {request.path[:200]}"
        response = refusal(request, ProxyError(error.code or 500, message))
        response.headers.extend(pair for pair in error.get_headers() if pair[0] == "Allow")
        return response

    return app
