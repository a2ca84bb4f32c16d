"""The front door's parts, joined up, and what its routes say of them."""

from collections.abc import Iterable
from importlib import resources
from typing import Any

from prometheus_client.core import Metric
from quart import Quart, Response

from pd_proxy import series
from pd_proxy.admin import routes as admin
from pd_proxy.admin.admin import Admin
from pd_proxy.connectors import CONNECTORS
from pd_proxy.connectors.base import HandoffMode
from pd_proxy.discovery.catalog import Catalog
from pd_proxy.discovery.membership import Membership
from pd_proxy.discovery.outliers import OutlierDetector
from pd_proxy.kv.lease_watch import LeaseWatch
from pd_proxy.kv.release import Releaser
from pd_proxy.request.attempt import Deadlines, Means
from pd_proxy.request.handler import FrontDoor
from pd_proxy.request.handoff import Orders
from pd_proxy.request.retries import Retrying
from pd_proxy.resume.boundary import BoundaryCheck
from pd_proxy.retry_policy import RetryLimits
from pd_proxy.scheduling.local_prefill import LocalPrefillRule
from pd_proxy.scheduling.queue import Queue
from pd_proxy.settings import Settings
from pd_proxy.side_channels.bootstrap import Bootstraps
from pd_proxy.side_channels.callbacks import Callbacks
from pd_proxy.side_channels.telemetry import Telemetry
from proxy_core.endpoints.endpoint import Endpoint, Member
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import DRAINING, Exchanges
from proxy_core.observe.observer import Observer
from proxy_core.observe.tracing import Tracing
from proxy_core.server.operators import Operators
from proxy_core.server.routes import add_cache_reset, create_app
from proxy_core.upstream import Upstream
from registry.address import Address
from registry.counter import ThrottledCounter, total
from registry.messages import BadMessage

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'"
)


class PdProxy:
    def __init__(
        self,
        settings: Settings,
        bound: Address,
        membership: Membership,
        prober: Prober,
        upstream: Upstream,
        drop_counters: list[ThrottledCounter],
        tracing: Tracing | None,
    ) -> None:
        self._settings = settings
        self._admission = settings.admission()
        self._membership = membership
        self._prober = prober
        self._drop_tallies = drop_counters
        connector = CONNECTORS[settings.connector]
        order = connector.order
        if settings.decoder_first and order is HandoffMode.PREFILL_FIRST:
            order = HandoffMode.TOGETHER

        wait = settings.queue_size, settings.queue_timeout, settings.outage_grace
        prefillers = Queue(membership.prefillers, *wait)
        self._decoders = Queue(membership.decoders, *wait)
        membership.on_change += [prefillers.advance, self._decoders.advance]
        rule = None
        if tokens := settings.max_local_prefill:
            rule = LocalPrefillRule(tokens, settings.max_prefill_backlog, prefillers)

        deadlines = Deadlines(
            settings.prefill_timeout,
            settings.first_token_timeout,
            settings.stall_timeout,
            settings.reply_timeout,
            settings.handoff_timeout or connector.signal_timeout,
        )
        leases, ejector = (
            LeaseWatch(connector, settings.kv_lease, prober),
            OutlierDetector(settings.eject_time),
        )
        releaser = Releaser(
            connector, leases, membership.decoders, upstream, prober, self._admission
        )
        self.means = Means(
            connector, upstream, deadlines, ejector, leases, releaser, membership.our_name
        )
        limits = RetryLimits(settings.max_attempts, settings.max_resumes, settings.retry_budget)
        seams = BoundaryCheck(prefillers, upstream)
        self._retrying = Retrying(
            limits, membership, prober, ejector, releaser, seams, upstream, deadlines.first_token
        )
        callbacks = Callbacks(settings.advertise or bound)
        self.orders = Orders(
            connector, order, prefillers, Bootstraps(prober), callbacks, Telemetry(), self._retrying
        )
        self._catalog = Catalog(membership, prober)
        self._flow = FrontDoor(
            self._catalog, self._decoders, self.orders, rule, self._retrying, self.means
        )
        self.exchanges = Exchanges(self._flow, Observer(membership.decoders, True, tracing))
        self.operators = Operators(settings.admin_key, bool(settings.api_key))

    def endpoints(self) -> list[Endpoint]:
        return self._membership.endpoints()

    def why_not_serving(self) -> str:
        return self._catalog.why_not_serving()

    def details(self) -> dict[str, Any]:
        orders, leases = self.orders, self.means.leases
        return {
            "proxy": "pd",
            "connector": self._settings.connector,
            "local_prefills": self._flow.bypasses | orders.missed.counts,
            "waiting": {
                "decoder": len(self._decoders),
                "prefiller": len(orders.prefillers),
                "callback": len(orders.callbacks),
                "report": len(orders.telemetry),
            },
            "recovery": self._retrying.counts
            | {
                "ejections": self.means.ejector.ejections,
                "kv_released": leases.released,
                "kv_stranded": leases.mishaps.counts["stranded"],
                "kv_expired": leases.mishaps.counts["expired"],
            },
            "kv_leases": len(leases),
            "held_out": self._membership.holds.status(),
            "members_turned_away": sum(self._membership.dropped.counts.values()),
            "dropped_messages": total(self._drop_tallies, BadMessage.KINDS),
        }

    def member_details(self, member: Member) -> dict[str, Any]:
        return {"hand_offs": member.hand_offs} if member.endpoint.role == "prefill" else {}

    def series(self) -> Iterable[Metric]:
        return series.of_front_door(self.details(), self._membership.decoders)

    def _key_for(self, endpoint: Endpoint) -> str:
        node = endpoint.heartbeat
        return self.operators.pass_for(node.incarnation) if node and node.ranks else ""

    def app(self) -> Quart:
        app = create_app(self, self._prober, self._admission)
        add_cache_reset(app, self, self._prober, self._key_for)
        admin.add_routes(app, Admin(self._membership), self.operators)
        page = resources.files("pd_proxy").joinpath("page.html").read_bytes()
        if self.orders.order is HandoffMode.DECODE_FIRST:
            # With a budget of their own, since open requests cannot end without them.
            self.orders.callbacks.add_route(app, self._settings.admission())

        # It holds no data: it asks /status, with the key if one is needed.
        @app.get("/")
        async def live_page() -> Response:
            return Response(page, headers={"content-security-policy": _PAGE_POLICY})

        @app.get("/healthcheck")
        async def healthcheck() -> dict[str, Any]:
            if self.exchanges.draining:
                raise ProxyError(503, DRAINING)
            return {
                "status": "ok",
                "prefill_instances": len(self._membership.prefillers.serving()),
                "decode_instances": len(self._membership.decoders.serving()),
            }

        return app

    def end_requests(self) -> None:
        for waiting in (self._decoders, self.orders.prefillers, self.orders.telemetry):
            waiting.close()
        self.means.releaser.close()
        self.means.upstream.close(Cause.FINAL)
