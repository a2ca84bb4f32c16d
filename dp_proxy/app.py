"""Puts a DP proxy's parts together, and adds its HTTP routes."""

import functools
from collections.abc import Iterator
from typing import Any

import msgspec
from prometheus_client.core import Metric
from quart import Quart, Response, request

from dp_proxy import series, steering
from dp_proxy.choice import RankChooser
from dp_proxy.guards import Guards
from dp_proxy.handler import DecodeOnRank
from dp_proxy.liveness import OpenLegs
from dp_proxy.loads import Loads
from dp_proxy.node.local_ranks import LocalRanks
from dp_proxy.node.node import Node
from dp_proxy.node.peer_group import PeerGroup
from dp_proxy.node.peer_reporter import PeerReporter
from dp_proxy.node.rank_store import RankStore
from dp_proxy.peaks import PeakWatch
from dp_proxy.rank_control import RankControl
from dp_proxy.settings import Settings
from dp_proxy.status import StatusBuilder
from dp_proxy.step_sync.deduplicator import NotifyDeduplicator
from dp_proxy.step_sync.idle_sender import IdleSender
from dp_proxy.step_sync.monitor import Monitor
from dp_proxy.step_sync.peer_channel import PeerChannel
from dp_proxy.step_sync.rules import StepSync, Tuning
from proxy_core.endpoints import control, liveness, tokenizer_info
from proxy_core.endpoints.builds import as_header
from proxy_core.endpoints.endpoint import Endpoint, cards_of
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.prober import Prober
from proxy_core.endpoints.recognition import describe_ranks
from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import Admission
from proxy_core.exchange.client_keys import KeyUse
from proxy_core.exchange.exchanges import Exchanges
from proxy_core.families import FAMILIES
from proxy_core.http.decoding import decode
from proxy_core.http.messages import BUILDS, ENGINES, HAS_SIGNS
from proxy_core.observe.observer import SHORT_TIMES, Observer
from proxy_core.observe.tracing import Tracing
from proxy_core.scheduling.simple import RANK_POLICIES
from proxy_core.server import adapter_routes
from proxy_core.server.certificate import Certificate
from proxy_core.server.operators import Operators
from proxy_core.server.quart_app import read_body
from proxy_core.server.routes import control_answer, create_app
from proxy_core.status import DpStatus
from proxy_core.token_meter import TokenMeter
from proxy_core.upstream import Upstream
from registry import sockets
from registry.address import Address
from registry.announcers import Announcers
from registry.counter import ThrottledCounter
from registry.messages import (
    Build,
    GroupOffer,
    Heartbeat,
    LinkOffer,
    NodeCommand,
    RankCommand,
    Role,
)

_MAX_QUESTION_BYTES = 2**20
_QUESTION_SECONDS = 10
_QUESTION = msgspec.json.Decoder(liveness.Question)


class DpProxy:
    """Creates the parts of a DP proxy, serves them over HTTP, and describes them in heartbeats."""

    def __init__(
        self,
        settings: Settings,
        bound: Address,
        steps: sockets.Socket,
        channel: PeerChannel | None,
        prober: Prober,
        announcers: Announcers,
        guards: Guards,
        drop_counters: list[ThrottledCounter],
        tracing: Tracing | None,
    ) -> None:
        self.announcers = announcers
        self.operators = Operators(settings.operator_keys())
        self.web_pages = settings.web_pages(behind_front_door=True)
        self._prober = prober
        self._steering_guard = guards.steering
        self._deployment = settings.deployment or ""
        self.upstream = Upstream(settings.engine_api_key, prober, settings.max_reply_size)
        self.peer_group = PeerGroup(settings.group or "", settings.group_nodes)
        pool = Pool("rank", RANK_POLICIES[settings.policy](), family=FAMILIES[0])
        self._local_ranks = ranks = LocalRanks(settings.dp_size, pool, settings.independent)
        idles = IdleSender(settings.engine_api_key, prober.asker.may_have_key)
        filler_tokens = settings.filler_tokens if settings.idle_mode == "hold" else 0
        tuning = Tuning(settings.idle_after, settings.stuck_after, filler_tokens)
        meter = TokenMeter()
        observer = Observer(lambda: meter.output_tokens, False, tracing)
        meaning = "Time from reading a step announcement to sending the idle requests for that step"
        wake_ups = observer.histogram("wake_up_delay", meaning, SHORT_TIMES)
        self.monitor = Monitor(
            steps,
            StepSync(settings.dp_size, tuning),
            NotifyDeduplicator(settings.notifies_per_step),
            idles,
            channel,
            send_idles=settings.idle_mode != "off",
            on_wake_up=wake_ups.observe,
        )
        store = RankStore(settings.state_dir, bound.port)
        self.node = node = Node(
            ranks, self.peer_group, store, prober, self.monitor, self.upstream, guards.register
        )
        self.peak_watch = PeakWatch(pool, prober, self._announce_soon)
        self._loads = Loads(pool, self._load_changed)
        self._open_legs = OpenLegs(prober, self.monitor)
        handler = DecodeOnRank(
            pool,
            RankChooser(pool),
            node.readiness,
            self.monitor,
            self.upstream,
            meter,
            self._loads,
            self._open_legs,
        )
        self.exchanges = Exchanges(handler, settings.admission(), observer, behind_front_door=True)
        self._control = RankControl(
            node, ranks, self.peer_group, self.exchanges, prober, self.upstream, idles
        )
        node.subscribe(announcers.announce_now)
        self.peer_reporter = None
        if channel:
            offer = GroupOffer(self.peer_group.name, channel.port)
            self.peer_reporter = PeerReporter(
                offer, node, self.peer_group, self.exchanges, self.monitor
            )
            self.peer_reporter.learn_address(settings.advertise or bound)
            node.subscribe(self.peer_reporter.tell)
        self._status = StatusBuilder(
            "off" if settings.independent else settings.idle_mode,
            node,
            ranks,
            self.peer_group if channel else None,
            self.monitor,
            idles,
            announcers,
            self.exchanges,
            drop_counters + [reader.dropped for reader in (self.monitor, channel) if reader],
            guards.hosts.refusals,
        )

    def endpoints(self) -> list[Endpoint]:
        return self._local_ranks.ranks

    async def models(self, tenant: str) -> list[dict[str, Any]]:
        await self._prober.refresh_models()
        return cards_of(self._local_ranks.pool.serving())

    async def tokenizer_info(self, key: KeyUse, model: str) -> dict[str, Any]:
        ranks = [rank for rank in self._local_ranks.ranks if rank.serves(model)]
        if self._local_ranks.ranks and not ranks:
            raise ProxyError(404, f"The model `{model[:200]}` does not exist.", "model")
        answering = [rank for rank in ranks if rank.lifecycle.answers]
        return await tokenizer_info.fetch(answering, self._prober.asker, model)

    async def tell_engines(self, what: control.Control) -> dict[str, str]:
        return await self._control.tell(what, _query())

    def why_not_serving(self) -> str:
        return self.node.readiness.why_not_serving()

    def heartbeat(
        self, own_address: Address, register_port: int, link: LinkOffer | None
    ) -> Heartbeat:
        if self.peer_reporter:
            self.peer_reporter.learn_address(own_address)
        reason = self.why_not_serving()
        return Heartbeat(
            Role.DECODE,
            own_address,
            zmq_address=Address(own_address.host, register_port).authority,
            incarnation=self.node.incarnation,
            ready=not reason,
            reason=reason,
            ranks=tuple(rank.report() for rank in self._local_ranks.ranks),
            link=link,
            group=self.peer_reporter.offer if self.peer_reporter else None,
            drained=self.node.readiness.drained,
            deployment=self._deployment,
            builds=self._builds(),
            independent=self._local_ranks.are_independent,
            load=self._loads.report(self.monitor.totals),
        )

    def health_headers(self) -> dict[str, str]:
        headers = {HAS_SIGNS.decode(): "1", BUILDS.decode(): as_header(self._builds())}
        ranks = describe_ranks(self._local_ranks.pool.serving())
        return headers | {ENGINES.decode(): ranks} if ranks else headers

    def _builds(self) -> tuple[Build, ...]:
        # A node that is paused or broken has not become another build.
        ranks = self._local_ranks.pool.serving() or self._local_ranks.ranks
        return tuple(sorted({build for rank in ranks for build in rank.builds}, key=repr))

    def _load_changed(self, is_surprise: bool) -> None:
        # An operator who drains the node, or one of its ranks, waits for the load to reach 0.
        is_awaited = self._local_ranks.drained or self.node.why_not_serving
        if is_surprise or len(self.announcers) > 1 or is_awaited:
            self._announce_soon()
        self.peak_watch.note_load()

    def _announce_soon(self) -> None:
        for announcer in self.announcers:
            announcer.announce_soon()

    def status(self, why_not_serving: str) -> DpStatus:
        return self._status.build(why_not_serving)

    def series(self, status: DpStatus) -> Iterator[Metric]:
        yield from series.of_status(status)
        if not self._local_ranks.are_independent:
            yield from series.of_ranks(self.peer_group.name, self._local_ranks.ranks)

    def _obey_for_rank(self, command: NodeCommand, address: str) -> dict[str, Any]:
        if not self._local_ranks.are_independent:
            raise ProxyError(400, "without --independent, the group needs every rank", "rank")
        ranks = {str(rank.address): rank for rank in self._local_ranks.ranks}
        if not (rank := ranks.get(address)):
            raise ProxyError(404, f"{address!r:.100} is not one of {', '.join(ranks)}", "rank")
        self.node.obey(RankCommand(command, rank.address))
        drained, open_requests = rank.lifecycle.is_drained, rank.in_flight
        return {"drained": drained, "empty": not open_requests, "open_requests": open_requests}

    def app(self, certificate: Certificate | None) -> Quart:
        if self.exchanges.admission.needs_key:
            app = create_app(self, self.node.incarnation)
        else:
            guard = self._steering_guard
            vet = functools.partial(steering.vet, guard, self._local_ranks.pool)
            app = create_app(self, self.node.incarnation, vet)
            app.before_request(functools.partial(steering.warn_front_door, guard))
        change = self._control.change_adapter
        adapter_routes.add_routes(app, self.operators, change, self.node.incarnation)

        @app.post("/reload")
        async def reload() -> dict[str, Any]:
            self.operators.check_admin(request)
            why = certificate.reload() if certificate else "there is no --ssl-certfile to reload"
            if why:
                raise ProxyError(400, f"nothing has changed: {why}")
            return {"success": True}

        @app.post(control.PAUSE.path_at_node)
        async def pause_ranks() -> tuple[dict[str, Any], int]:
            self.operators.check_admin(request, self.node.incarnation)
            return control_answer(await self._control.pause(_query()))

        @app.post(control.UNPAUSE.path_at_node)
        async def unpause_ranks() -> tuple[dict[str, Any], int]:
            self.operators.check_admin(request, self.node.incarnation)
            return control_answer(await self._control.unpause(_query()))

        @app.post("/<any(drain, resume):command>")
        async def obey(command: str) -> dict[str, Any]:
            self.operators.check_admin(request)
            if "rank" in request.args:
                return self._obey_for_rank(NodeCommand(command.upper()), request.args["rank"])
            self.node.obey(NodeCommand(command.upper()))
            open_requests = self.exchanges.in_flight
            is_empty = not open_requests and not self.peer_group.has_open_requests()
            drained = self.node.readiness.drained
            return {"drained": drained, "empty": is_empty, "open_requests": open_requests}

        # /signs gets its own memory budget, since open requests depend on its answers.
        questions = Admission(_MAX_QUESTION_BYTES, 16 * _MAX_QUESTION_BYTES, _QUESTION_SECONDS)

        @app.post(liveness.PATH)
        async def tell_liveness() -> Response:
            self.exchanges.admission.check_key(list(request.scope["headers"]))
            try:
                question = decode(_QUESTION, await read_body(request, questions))
            except ValueError as error:
                raise ProxyError(400, f"cannot read the question: {error}") from None
            answer = msgspec.json.encode(await self._open_legs.answer(question))
            return Response(answer, content_type="application/json")

        return app


def _query() -> str:
    return request.query_string.decode("latin-1")
