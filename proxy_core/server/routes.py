"""The routes that both proxies serve."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import msgspec
from prometheus_client import disable_created_metrics, generate_latest
from prometheus_client.core import Metric
from quart import Quart, Response, jsonify, request
from werkzeug.routing import PathConverter

from proxy_core.endpoints import control
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import ProxyError
from proxy_core.exchange.client_keys import KeyUse
from proxy_core.exchange.exchanges import DRAINING, Exchanges
from proxy_core.exchange.public_errors import public_error, without_addresses
from proxy_core.family.probes import oldest_version
from proxy_core.http import paths
from proxy_core.observe.series import OnScrape, of_any_proxy
from proxy_core.server.hypercorn_bridge import Wire
from proxy_core.server.intake import Intake, Vet
from proxy_core.server.operators import Operators
from proxy_core.server.quart_app import (
    as_response,
    as_text,
    bare_app,
    caller_of,
    drop_upload,
    refuse,
)
from proxy_core.server.quart_relay import relay
from proxy_core.server.web_pages import WebPages
from proxy_core.status import Status

S = TypeVar("S", bound=Status)

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_READ_BY_CLIENTS = paths.MODELS, paths.TOKENIZER_INFO
disable_created_metrics()  # type: ignore[no-untyped-call]


class Proxy(Protocol[S]):
    """What the shared routes need from a PD proxy or a DP proxy."""

    exchanges: Exchanges
    operators: Operators
    web_pages: WebPages

    def health_headers(self) -> dict[str, str]: ...

    def endpoints(self) -> Iterable[Endpoint]: ...

    async def models(self, tenant: str) -> list[dict[str, Any]]:
        """Return the entries of /v1/models that the tenant may see."""

    async def tokenizer_info(self, key: KeyUse, model: str) -> dict[str, Any]:
        """`model` is "" if the client names none."""

    async def tell_engines(self, what: control.Control) -> dict[str, str]:
        """Pass the current request on to the engines. Return each failed URL and its reason."""

    def why_not_serving(self) -> str:
        """Return why no request can be served, or "" if one can."""

    def status(self, why_not_serving: str) -> S:
        """Build the answer to /status. The reason is passed in, because it may be a shutdown."""

    def series(self, status: S) -> Iterable[Metric]:
        """Return the metrics that only this kind of proxy has."""


class Whole(Protocol[S]):
    """The status and the metrics of a proxy that is more than this one process."""

    async def status(self, build_own: Callable[[], S], with_history: bool) -> S: ...

    async def metrics(self) -> Iterable[Metric]: ...


class _ModelName(PathConverter):
    """A model's name can be a path, even an absolute one."""

    regex = ".+"
    part_isolating = False


def create_app(
    proxy: Proxy[S],
    incarnation: str = "",
    vet: Vet | None = None,
    whole: Whole[S] | None = None,
    more_in_answer: Callable[[], dict[str, object]] = dict,
) -> Quart:
    """With an `incarnation`, the control routes also take a front door's pass for that process."""
    app, observer, admission = bare_app(), proxy.exchanges.observer, proxy.exchanges.admission
    intake = app.extensions["intake"] = Intake(
        proxy.exchanges, proxy.web_pages, proxy.operators, vet
    )

    def why_not_serving() -> str:
        return DRAINING if proxy.exchanges.draining else proxy.why_not_serving()

    @app.before_request
    async def keep_pages_out() -> Response | None:
        refusal = intake.keep_pages_out(caller_of(request))
        return as_response(refusal, request.body) if refusal else None

    @app.after_request
    async def let_pages_read(response: Response) -> Response:
        response.headers.extend(as_text(proxy.web_pages.cors_headers(caller_of(request))))
        return response

    @app.after_request
    async def delay_answer(response: Response) -> Response:
        if intake.delayed_answers.are_in_use:
            await _delay_if_no_model_ran(intake, proxy.operators, response.status_code)
        return response

    @app.errorhandler(ProxyError)
    async def refuse_with_directions(error: ProxyError) -> Response:
        response = refuse(request, error)
        if error.status == 401:
            response.headers.update(proxy.operators.directions_to_key(request))
        return response

    for path, route in intake.routes.items():
        app.add_url_rule(path, path, functools.partial(relay, intake, route), methods=["POST"])

    async def list_models() -> dict[str, dict[str, Any]]:
        tenant = admission.check_key(caller_of(request).headers).tenant
        by_id = {str(model["id"]): model for model in await proxy.models(tenant)}
        if not by_id and (reason := why_not_serving()):
            raise ProxyError(503, without_addresses(reason))
        return by_id

    @app.get(paths.MODELS)
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list((await list_models()).values())}

    app.url_map.converters["model"] = _ModelName

    @app.get(f"{paths.MODELS}/<model:name>")
    async def model(name: str) -> dict[str, Any]:
        by_id = await list_models()
        if not (
            card := by_id.get(name) or by_id.get(name.rstrip("/")) or by_id.get(name.strip("/"))
        ):
            raise ProxyError(404, f"The model `{name[:200]}` does not exist.", "model")
        return card

    @app.get(paths.TOKENIZER_INFO)
    async def tokenizer_info() -> dict[str, Any]:
        key = admission.check_key(caller_of(request).headers)
        try:
            return await proxy.tokenizer_info(key, request.args.get("model", ""))
        except ProxyError as error:
            raise public_error(error) from None

    @app.get(paths.VERSION)
    async def version() -> dict[str, Any]:
        # A client that asks what vLLM can do must be safe with whichever engine it gets.
        builds = (build for endpoint in proxy.endpoints() for build in endpoint.builds)
        return {"version": oldest_version(build.version for build in builds if build.version)}

    async def tell_engines(what: control.Control) -> tuple[dict[str, Any], int]:
        proxy.operators.check_admin(request, incarnation)
        return control_answer(await proxy.tell_engines(what), **more_in_answer())

    for what in (control.RESET_CACHE, control.START_PROFILE, control.STOP_PROFILE):
        view = functools.partial(tell_engines, what)
        app.add_url_rule(what.path, what.path, view, methods=["POST"])

    # HAProxy probes with OPTIONS, which Quart would answer with 200 by itself.
    @app.route(paths.HEALTH, methods=["GET", "OPTIONS"], provide_automatic_options=False)
    @app.get(paths.READY)
    async def health() -> Response:
        reason = why_not_serving()
        if reason and not proxy.operators.has_viewers_key(caller_of(request).headers):
            reason = without_addresses(reason)
        response = refuse(request, ProxyError(503, reason)) if reason else jsonify(status="ok")
        response.headers.update(proxy.health_headers())
        return response

    @app.get("/live")
    async def live() -> dict[str, Any]:
        return {"status": "ok"}

    def own_status() -> S:
        return proxy.status(why_not_serving())

    @app.get("/status")
    async def status() -> dict[str, Any]:
        proxy.operators.check_viewer(request)
        built = await whole.status(own_status, "history" in request.args) if whole else own_status()
        answer: dict[str, Any] = msgspec.to_builtins(built)
        return answer

    def read_series() -> Iterator[Metric]:
        status = own_status()
        yield from of_any_proxy(status, observer.output_tokens(), proxy.endpoints())
        yield from proxy.series(status)

    observer.registry.register(OnScrape(read_series))

    @app.get("/metrics")
    async def metrics() -> Response:
        proxy.operators.check_viewer(request)
        found = await whole.metrics() if whole else observer.registry.collect()
        return Response(generate_latest(OnScrape(lambda: found)), content_type=_METRICS_TYPE)

    return app


async def _delay_if_no_model_ran(intake: Intake, operators: Operators, status: int) -> None:
    caller, rule, wire = caller_of(request), request.url_rule, Wire.of(request.scope)
    route = intake.routes.get(rule.rule) if rule else None
    is_for_clients = not rule or bool(route) or rule.rule.startswith(_READ_BY_CLIENTS)
    if is_for_clients:
        is_exempt = status < 400 and route and route.runs_model and request.method == "POST"
    else:
        # An engine's callback is a POST without a key, and a request is waiting for it.
        is_callback = request.method == "POST" and status not in (401, 403)
        is_exempt = is_callback or operators.has_viewers_key(caller.headers)
    if not is_exempt:
        drop_upload(request)
        await intake.delayed_answers.delay(
            caller, wire.client, wire.acceptor, status, is_probe=not is_for_clients
        )


def control_answer(failed: dict[str, str], **more: object) -> tuple[dict[str, Any], int]:
    answer = {"success": not failed, "failed": list(failed), "reasons": failed}
    return answer | more, 500 if failed else 200
