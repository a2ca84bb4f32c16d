"""The PD proxy's HTTP routes."""

import asyncio
import functools
import logging
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from typing import Any

from msgspec.structs import replace
from prometheus_client.core import Metric
from quart import Quart, Response

from pd_proxy import tokenizer_info
from pd_proxy.admin import instances
from pd_proxy.admin import routes as admin
from pd_proxy.admin.adapters import AdapterChanges
from pd_proxy.admin.pausing import Pauses
from pd_proxy.admin.reach import doors_in_answer
from pd_proxy.admin.reloading import Reloader
from pd_proxy.admission.overload import Overload
from pd_proxy.config.configuration import Configuration
from pd_proxy.config.settings import Settings
from pd_proxy.fleet.choice import until_members_are_heard
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import Shared
from pd_proxy.handler import handle
from pd_proxy.metering.records import Records
from pd_proxy.report import series
from pd_proxy.report.overview import Overview
from pd_proxy.report.status import StatusBuilder
from pd_proxy.shared_state.entry import once_caught_up, why_not_ready
from pd_proxy.shared_state.parts import share
from pd_proxy.tenancy.tenants import Tenants
from proxy_core.endpoints import control
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import ProxyError
from proxy_core.exchange.client_keys import KeyUse
from proxy_core.exchange.exchanges import DRAINING, Exchanges, Handler
from proxy_core.observe.logs import set_log_level
from proxy_core.observe.observer import Observer
from proxy_core.observe.tracing import Tracing
from proxy_core.server import adapter_routes
from proxy_core.server.certificate import Certificate
from proxy_core.server.operators import OperatorKeys, Operators
from proxy_core.server.routes import create_app
from proxy_core.status import PdStatus
from registry.counter import ThrottledCounter

log = logging.getLogger(__name__)

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'"
)


class PdProxy:
    """Serves a fleet over HTTP, with the admin routes and the live page."""

    def __init__(
        self,
        configuration: Configuration,
        shared: Shared,
        fleet: Fleet,
        drop_counters: list[ThrottledCounter],
        tracing: Tracing | None,
        records: Records,
        certificate: Certificate | None,
    ) -> None:
        settings = configuration.process
        self._shared, self._fleet, self._records = shared, fleet, records
        self._overload = Overload(shared.admission.standings)
        observer = self._observer = Observer(fleet.output_tokens, True, tracing)
        self._tenants = Tenants(records.are_kept, fleet.memory.ledger)
        self._configure_tenants(settings)
        handler: Handler = functools.partial(handle, fleet, self._tenants, records)
        if shared.doors.is_shared:
            share(shared, fleet, self._tenants)
            handler = once_caught_up(shared.doors, handler)
        shed_load = self._overload.shed_load
        self.exchanges = Exchanges(handler, shared.admission, observer, shed_load=shed_load)
        self.operators = Operators(settings.operator_keys())
        self.web_pages = settings.web_pages(behind_front_door=False)
        self.web_pages.allow(settings.allowed_origins)
        self.reloader = Reloader(configuration, fleet, certificate, self._take_settings)
        self._pauses = Pauses(self._key_for, fleet)
        self._status = StatusBuilder(
            fleet, shared, self.exchanges, drop_counters, self._tenants, records.usage_log
        )
        self._overview = Overview(self._status, lambda: self.reloader.current)
        self.app = self._create_app()
        self._overview.start()

    async def watch_event_loop(self) -> None:
        await self.exchanges.observer.run(on_lag=self._overload.note_lag)

    def close(self) -> None:
        self.reloader.close()
        self._pauses.close()
        self._overview.close()

    def endpoints(self) -> list[Endpoint]:
        return [e for one in self._fleet.deployments for e in one.local.membership.endpoints()]

    async def models(self, tenant: str) -> list[dict[str, Any]]:
        await until_members_are_heard(self._fleet)
        await asyncio.gather(*(one.local.prober.refresh_models() for one in self._fleet.in_use))
        by_id: dict[str, dict[str, Any]] = {}
        asker = self._tenants.named(tenant)
        for one in self._fleet.deployments:
            for card in one.catalog.cards(one.agreed.gate.is_closed, also=asker.exact_models):
                if asker.may_use(card["id"], one.catalog.model_for(card["id"])):
                    by_id.setdefault(card["id"], card)
        return list(by_id.values())

    async def tokenizer_info(self, key: KeyUse, model: str) -> dict[str, Any]:
        return await tokenizer_info.answer(self._fleet, self._tenants, self._records, key, model)

    async def tell_engines(self, what: control.Control) -> dict[str, str]:
        return await admin.tell_engines(self._fleet, self._pauses, what)

    def health_headers(self) -> dict[str, str]:
        return {}

    def why_not_serving(self) -> str:
        if reason := why_not_ready(self._shared.doors):
            return reason
        reasons = {}
        for one in self._fleet.in_use:
            # While requests are held for a pause, a load balancer must go on sending them to us.
            if one.agreed.gate.is_closed or not (reason := one.catalog.why_not_serving()):
                return ""
            reasons[one.name] = reason
        if len(reasons) == 1:
            return reason
        return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())

    def status(self, why_not_serving: str) -> PdStatus:
        config = self.reloader.status if self._shared.settings.config else None
        own = self._status.build(why_not_serving, config)
        return replace(own, findings=self._overview.findings())

    def series(self, status: PdStatus) -> Iterator[Metric]:
        yield from series.of_status(status)
        yield from series.of_doors(status, self._shared.doors.me, self._shared.doors.others)
        yield from series.of_tenants(status)
        yield from series.of_demand(self._fleet.in_use)
        yield from series.of_ranks(one for one in self.endpoints() if one.role == "decode")

    def _take_settings(self, settings: Settings, keys: OperatorKeys) -> None:
        before = self.reloader.current.process
        self._shared.admission.configure(*settings.admission_limits())
        self.operators.configure(keys)
        self._configure_tenants(settings)
        self.web_pages.allow(settings.allowed_origins)
        if settings.log_level != before.log_level:
            set_log_level(settings.log_level)

    def _configure_tenants(self, settings: Settings) -> None:
        self._tenants.configure(settings.tenants)
        self._observer.follow_tenants([one.name for one in self._tenants])
        standings = {name: (one.priority, one.weight) for name, one in settings.tenants.items()}
        self._shared.admission.standings.configure(standings)
        for name in settings.tenants.keys() - settings.tenants_by_key().values():
            log.warning("tenant %s has no key now, so it cannot send requests", name)

    def _key_for(self, endpoint: Endpoint) -> str:
        node = endpoint.heartbeat
        return self.operators.pass_for(node.incarnation) if node and node.ranks else ""

    def _create_app(self) -> Quart:
        doors, fleet = functools.partial(doors_in_answer, self._shared.doors), self._fleet
        app = create_app(self, whole=self._overview, more_in_answer=doors)
        instances.add_routes(app, fleet, self.operators)
        admin.add_routes(app, fleet, self.operators, self.reloader, self._pauses)
        adapter_routes.add_routes(app, self.operators, AdapterChanges(fleet, self._pauses).change)
        page = resources.files("pd_proxy.report").joinpath("page.html").read_bytes()
        # Callbacks get their own memory budget, since open requests cannot end without them.
        self._shared.callbacks.add_route(app, self._shared.settings.admission())

        # The page holds no data, so it needs no key. Its script sends the key to /status.
        @app.get("/")
        async def live_page() -> Response:
            return Response(page, headers={"content-security-policy": _PAGE_POLICY})

        @app.get("/healthcheck")
        async def healthcheck() -> dict[str, Any]:
            if self.exchanges.draining:
                raise ProxyError(503, DRAINING)
            counts = Counter[str]()
            for one in fleet.deployments:
                for pool in (one.summed.prefillers.pool, one.summed.decoders.pool):
                    serving = (e for e in pool.eligible() if e not in pool.dropped)
                    counts[pool.role] += sum(len(endpoint.members) for endpoint in serving)
            prefill, decode = counts["prefill"], counts["decode"]
            return {"status": "ok", "prefill_instances": prefill, "decode_instances": decode}

        return app
