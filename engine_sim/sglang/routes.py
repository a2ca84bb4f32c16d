"""A simulated SGLang engine's HTTP routes."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from engine_sim.api.fields import Refusal, Route, schema_error
from engine_sim.api.shapes import Json
from engine_sim.api.validation import read_object, tokenize_ahead
from engine_sim.api.versions import VERSIONS
from engine_sim.config import Config
from engine_sim.faults import Script
from engine_sim.generation import json_response
from engine_sim.rank import Rank
from engine_sim.routes import MAX_BODY_BYTES, Routes, kind_of
from engine_sim.sglang import keys, reports, tokenizer
from engine_sim.sglang.adapters import Adapters
from engine_sim.sglang.checks import check_call
from engine_sim.sglang.control import Control
from engine_sim.sglang.errors import GENERATE, Rejected, error_body
from engine_sim.sglang.generation import SglangGeneration
from engine_sim.sglang.request import Call, read_call
from engine_sim.sglang.rooms import Rooms

_RECENT_CALLS = 100
_HEALTH_TIMEOUT = 20.0
_HEALTH_REQUEST = {"input_ids": [0], "sampling_params": {"max_new_tokens": 1}}
_PROFILE_REPLIES = {
    "/start_profile": "Start profiling.\n",
    "/stop_profile": "Stop profiling. This will take some time.\n",
}


class SglangRoutes(Routes):
    """Serves SGLang's routes in place of vLLM's, beside the same /sim/ routes."""

    def __init__(self, config: Config, ranks: list[Rank], faults: Script, rooms: Rooms) -> None:
        super().__init__(config, ranks, faults)
        self.calls: deque[Call] = deque(maxlen=_RECENT_CALLS)  # probes are left out
        self.control = Control(ranks, faults)
        self.adapters = Adapters(config)
        self._rooms = rooms
        self._turns = itertools.cycle(range(len(ranks)))
        self._started = time.time()

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self._guard])
        config, ranks = self.config, self.ranks
        bootstrap_port = ranks[0].dialect.channel.port
        posts: dict[str, Handler] = dict.fromkeys(tokenizer.ANSWERS, self._tokenize)
        posts |= dict.fromkeys((GENERATE, *(route.value for route in Route)), self._generate)
        posts |= dict.fromkeys(_PROFILE_REPLIES, self._profile)
        gets: dict[str, Handler] = {
            "/ready": self._ready,
            "/health": self._health,
            "/health_generate": self._health,
            "/metrics": self._metrics,
            "/sim/rooms": _serving(lambda: {"used": list(self._rooms.used.elements())}),
            "/v1/models": _serving(lambda: reports.models(config, self.adapters.loaded)),
            "/v1/loads": _serving(lambda: reports.loads(config, ranks, self._started)),
        }
        for prefix in ("/", "/get_"):
            gets[f"{prefix}model_info"] = _serving(lambda: reports.model_info(config))
            gets[f"{prefix}server_info"] = _serving(lambda: self._server_info(bootstrap_port))
        app.add_routes(web.post(path, handler) for path, handler in posts.items())
        app.add_routes(web.get(path, handler) for path, handler in gets.items())
        app.add_routes([*self.control.routes(), *self.adapters.routes(), *self._sim_routes()])
        return app

    def snapshot(self) -> dict[str, int]:
        counts = ("health_tokens", "server_info_calls", "abort_calls", "flushes")
        return super().snapshot() | {
            **{name: self.ranks[0].stats[name] for name in counts},
            "rooms_waiting": len(self._rooms.waiting),
            "rooms_reused": self._rooms.used.total() - len(self._rooms.used),
        }

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (denial := keys.denial(request, self.config)) is not None:
            return denial
        try:
            return await handler(request)
        except Refusal as refusal:
            return json_response(error_body(request.path, refusal), refusal.status)
        except web.HTTPException as error:
            return json_response({"detail": error.reason}, error.status)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = await _json_body(request)
        if request.path != GENERATE:
            await tokenize_ahead(body, Route(request.path), VERSIONS[""])
        call = read_call(request.path, body, request.headers, self.config)
        job, rank = call.job, self._place(call)
        kind = self._count(call, rank, request)
        self._admit(call, rank)
        generation = SglangGeneration(rank, call, self.faults.next_for(kind), self._rooms)
        rids = [] if call.problem else call.rids
        for rid in rids:
            self.control.add(rid, generation)
        stats = rank.stats_of(job.is_probe)
        stats["open"] += 1
        try:
            await self._tokenize_prompts(job, rank)
            return await generation.answer(request)
        finally:
            stats["open"] -= 1
            for rid in rids:
                del self.control.open[rid]

    def _place(self, call: Call) -> Rank:
        if (asked := call.steering.routed_dp_rank) is None:
            follows_room = self.config.disaggregation_mode == "prefill" and call.bookings
            asked = call.bookings[0].room if follows_room else next(self._turns)
        call.rank = asked % len(self.ranks)
        return self.ranks[call.rank]

    def _count(self, call: Call, rank: Rank, request: web.Request) -> str:
        """Return the request's kind. SGLang reads no X-Request-Id, but our statistics do."""
        request_id = request.headers.get("x-request-id") or call.job.id
        kind = kind_of(f"{request_id} {call.job.id}")
        call.job.is_probe, call.job.tag = kind == "probes", request.headers.get("x-sim-tag", "")
        rank.stats[kind] += 1
        if kind == "requests":
            self.recent_ids.append(request_id)
            self.calls.append(call)
        if self.config.disaggregation_mode != "null":
            self._rooms.used.update(one.room for one in call.bookings if one.is_real)
        return kind

    def _admit(self, call: Call, rank: Rank) -> None:
        """Make the request this engine's leg of a hand-off, or note why it will fail."""
        try:
            for number, rid in enumerate(call.rids):
                if rid in self.control.open or rid in call.rids[:number]:
                    raise Rejected(f"Duplicate request ID detected: {rid}")
            if adapter := call.steering.lora_path:
                self.adapters.use(adapter)
            check_call(call, self.config, len(rank.line.waiting))
        except Refusal as refusal:
            call.problem = call.problem or refusal
        if self.config.disaggregation_mode == "prefill":
            call.job.max_tokens = 1
        elif self.config.disaggregation_mode == "decode":
            call.job.kv_params["bookings"] = call.bookings

    async def _ready(self, request: web.Request) -> web.Response:
        return web.Response(status=503 if self.faults.unhealthy or self.control.pause_mode else 200)

    async def _health(self, request: web.Request) -> web.Response:
        self.ranks[0].stats["health_tokens"] += 1
        if self.faults.unhealthy:
            return web.Response(status=503)
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT):
                await asyncio.gather(self._run_a_token(), asyncio.sleep(self.config.health_time))
        except TimeoutError:
            return web.Response(status=503)
        return web.Response()

    async def _run_a_token(self) -> None:
        rank = self.ranks[0]
        await rank.core.until_it_can_step()
        if not rank.line.tickets:  # a busy scheduler's other output answers for it
            job = read_call(GENERATE, _HEALTH_REQUEST, {}, self.config).job
            job.is_probe = True
            async for _ in rank.tokens(job, "", rank.core.until_it_can_step):
                pass

    def _server_info(self, bootstrap_port: int) -> Json:
        self.ranks[0].stats["server_info_calls"] += 1
        return reports.server_info(self.config, bootstrap_port)

    async def _metrics(self, request: web.Request) -> web.Response:
        return web.Response(text=reports.metrics(self.config, self.ranks))

    async def _profile(self, request: web.Request) -> web.Response:
        await super()._profile(request)
        return web.Response(body=_PROFILE_REPLIES[request.path].encode())

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await _json_body(request)
        return json_response(tokenizer.ANSWERS[request.path](body, self.config))


def _serving(report: Callable[[], Json]) -> Handler:
    async def serve(request: web.Request) -> web.Response:
        return json_response(report())

    return serve


async def _json_body(request: web.Request) -> Json:
    if request.content_type != "application/json":
        problem = "Unsupported Media Type: Only 'application/json' is allowed"
        raise schema_error("header.content-type", problem)
    return read_object(await request.read())
