"""A simulated engine's HTTP routes."""

import asyncio
import contextlib
import uuid
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from engine_sim import adapters, metrics
from engine_sim.api import derender, generate, messages, openai, pooling, render, tokenizer
from engine_sim.api.fields import Refusal, Route
from engine_sim.api.validation import (
    Job,
    is_probe,
    read_dp_rank,
    read_job,
    read_object,
    tokenize_ahead,
)
from engine_sim.api.versions import VERSIONS
from engine_sim.config import Config
from engine_sim.faults import Fault, Script
from engine_sim.generation import Cut, Generation, json_response, misbehave
from engine_sim.kv.base import Crash
from engine_sim.line import Aborted
from engine_sim.pausing import Pausing
from engine_sim.rank import Rank

_RECENT_IDS = 100
MAX_BODY_BYTES = 2**30
_PROFILE_COUNTS = {"/start_profile": "profiles_started", "/stop_profile": "profiles_stopped"}


@dataclass
class Routes:
    """Serves vLLM's routes, and the /sim/ routes that inject faults and report statistics."""

    config: Config
    ranks: list[Rank]
    faults: Script
    recent_ids: deque[str] = field(default_factory=lambda: deque(maxlen=_RECENT_IDS))

    def __post_init__(self) -> None:
        self._pausing = Pausing(self.ranks, self.faults)
        self._adapters: list[str] = []  # those that have been loaded

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_vllm_errors])
        posts: dict[str, Handler] = {route.value: self._generate for route in Route}
        posts |= dict.fromkeys(tokenizer.ANSWERS, self._tokenize)
        posts[derender.PATH] = self._derender
        posts[render.PATH] = self._render
        if self.config.pooling:
            posts = dict.fromkeys(pooling.PATHS, self._pool)
            posts |= dict.fromkeys(("/tokenize", "/detokenize"), self._tokenize)
        posts |= dict.fromkeys(_PROFILE_COUNTS, self._profile)
        if self.config.runtime_lora:
            posts["/v1/load_lora_adapter"] = self._load_lora
            posts["/v1/unload_lora_adapter"] = self._unload_lora
        if self.config.tokenizer_info:
            app.router.add_get("/tokenizer_info", self._tokenizer_info)
        for path, handler in posts.items():
            if not path.startswith(VERSIONS[self.config.version].missing_routes):
                app.router.add_post(path, handler)
        if self.config.version:
            app.router.add_get("/version", self._version)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        if self.config.dev_mode:
            app.add_routes(self._pausing.routes())
        app.add_routes(self._sim_routes())
        return app

    def _sim_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/sim/stats", self._stats),
            web.post("/sim/weights", self._load_weights),
            web.post("/sim/faults", self._add_fault),
            web.delete("/sim/faults", self._clear_faults),
        ]

    def snapshot(self) -> dict[str, int]:
        """Return the engine's statistics, summed over all its ranks.

        The counts of requests and tokens leave probes out. Those of KV and steps do not.
        """
        ranks = self.ranks
        waiting = [one for rank in ranks for one in rank.line.sequences_waiting()]
        waiting += [(one.job, 1) for rank in ranks for one in rank.scheduler.waiting]
        running = [one.job for rank in ranks for one in rank.scheduler.running]
        held = sum(ledger.held() for ledger in {rank.dialect.channel.ledger for rank in ranks})
        stats = sum((rank.stats for rank in ranks), Counter[str]())
        names = ("requests", "idle_requests", "open", "aborted", "kv_expired", "kv_invalid_reads")
        return {
            **{name: stats[name] for name in (*names, *_PROFILE_COUNTS.values())},
            "probes": stats["probes"],
            "render_calls": stats["render_calls"],
            "derender_calls": stats["derender_calls"],
            "derender_ids_replayed": stats["derender_ids_replayed"],
            "prompt_tokens_computed": stats["local_compute"],
            "prompt_tokens_pulled": stats["external_kv_transfer"],
            "prompt_tokens_moved": stats["kv_moved"],
            "prompt_tokens_tokenized": stats["tokenized"],
            "kv_held": held + sum(len(rank.dialect.orphans) for rank in ranks),
            "waiting": sum(count for job, count in waiting if not job.is_probe),
            "running": sum(not job.is_probe for job in running),
            "steps": sum(rank.scheduler.steps for rank in ranks),
            "tokens": sum(rank.scheduler.tokens - rank.scheduler.probe_tokens for rank in ranks),
        }

    def _arrive(self, request: web.Request, obeys_rank: bool) -> tuple[str, str, Rank]:
        """Count a request, and return its id, its kind and the rank that will run it."""
        request_id = _id_of(request)
        kind = kind_of(request_id)
        header = request.headers.get("x-data-parallel-rank", "") if obeys_rank else ""
        chosen = read_dp_rank(header, len(self.ranks))
        rank = self.ranks[chosen] if chosen is not None else min(self.ranks, key=_open_requests)
        rank.stats[kind] += 1
        if kind == "requests":
            self.recent_ids.append(request_id)
        return request_id, kind, rank

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        route = Route(request.path)
        version = VERSIONS[self.config.version]
        if route is Route.GENERATE:
            derender.check_scale_out(self.config)
        obeys = route is not Route.RESPONSES or version.responses_obey_rank
        request_id, kind, rank = self._arrive(request, obeys)
        await tokenize_ahead(body := read_object(await _json_bytes(request)), route, version)
        job = self._accept(body, route, request_id, rank)
        job.tag = request.headers.get("x-sim-tag", "")
        with contextlib.suppress(ValueError):
            if route is not Route.GENERATE or version.generate_obeys_priority_header:
                job.priority = int(request.headers.get("x-vllm-priority", ""))
        stats = rank.stats_of(job.is_probe)
        stats["open"] += 1
        try:
            await self._tokenize_prompts(job, rank)
            return await Generation(rank, job, self.faults.next_for(kind)).answer(request)
        except Crash as crash:
            self.faults.add(Fault("unhealthy"))
            if job.stream and request.transport:
                request.transport.close()
            raise Refusal(f"the engine died: {crash}", status=500) from None
        finally:
            stats["open"] -= 1

    async def _tokenize_prompts(self, job: Job, rank: Rank) -> None:
        tokens = 0 if job.has_ids else sum(map(len, job.prompts))
        rank.stats_of(job.is_probe)["tokenized"] += tokens
        if seconds := self.config.tokenize_time * tokens:
            await asyncio.sleep(seconds)

    def _accept(self, body: dict[str, Any], route: Route, request_id: str, rank: Rank) -> Job:
        read = generate.read_job if route is Route.GENERATE else read_job
        try:
            job = read(body, route, request_id, self.config)
            self._load_adapter(job.model)
            self._check_room(job)
        except Refusal as refusal:
            params = body.get("kv_transfer_params")
            if refusal.reached_the_handler and isinstance(params, dict):
                rank.release(params)
            raise
        return job

    def _load_adapter(self, name: str) -> None:
        if name in self.config.adapters and name not in self._adapters:
            self._adapters.append(name)

    def _check_room(self, job: Job) -> None:
        if (limit := self.config.max_num_queued_reqs) is None:
            return
        unfinished = sum(one.job.sequences for rank in self.ranks for one in rank.line.tickets)
        if unfinished + job.sequences > limit:
            raise Refusal("The engine's queue is full.", status=503, kind="Service Unavailable")

    async def _pool(self, request: web.Request) -> web.Response:
        request_id, kind, rank = self._arrive(request, obeys_rank=False)
        body = read_object(await _json_bytes(request))
        reply = pooling.answer(request.path, body, request_id, self.config)
        self._load_adapter(reply["model"])
        stats = rank.stats_of(is_probe(request_id))
        stats["open"] += 1
        try:
            if not await _survives(request, self.faults.next_for(kind)):
                return web.Response()
            await rank.core.until_it_can_step()
        finally:
            stats["open"] -= 1
        stats["local_compute"] += reply["usage"]["prompt_tokens"]
        return json_response(reply)

    async def _profile(self, request: web.Request) -> web.Response:
        self.ranks[0].stats[_PROFILE_COUNTS[request.path]] += 1
        return web.Response()

    async def _tokenize(self, request: web.Request) -> web.Response:
        return json_response(
            tokenizer.answer(request.path, await _json_bytes(request), self.config)
        )

    async def _tokenizer_info(self, request: web.Request) -> web.Response:
        return json_response(tokenizer.info(self.config))

    async def _load_lora(self, request: web.Request) -> web.Response:
        body = read_object(await _json_bytes(request))
        if not await _survives(request, self.faults.next_for("adapters")):
            return web.Response()
        adapter = await adapters.read(body, self.config)
        self.config = adapters.load(adapter, self.config, self.ranks)
        return web.Response(text=f"Success: LoRA adapter '{adapter.name}' added successfully.")

    async def _unload_lora(self, request: web.Request) -> web.Response:
        name = str(read_object(await _json_bytes(request)).get("lora_name"))
        if not await _survives(request, self.faults.next_for("adapters")):
            return web.Response()
        self.config = adapters.unload(name, self.config)
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def _render(self, request: web.Request) -> web.Response:
        request_id, rank = _id_of(request), self.ranks[0]
        rank.stats_of(is_probe(request_id))["render_calls"] += 1
        derender.check_scale_out(self.config)
        body = read_object(await _json_bytes(request))
        await tokenize_ahead(body, Route.MESSAGES, VERSIONS[self.config.version])
        job = read_job(body, Route.MESSAGES, request_id, self.config)
        fault = self.faults.next_for("render_probes" if job.is_probe else "render")
        if not await _survives(request, fault):
            return web.Response()
        await self._tokenize_prompts(job, rank)
        return json_response(render.answer(job, body))

    async def _derender(self, request: web.Request) -> web.Response:
        stats = self.ranks[0].stats
        stats["derender_calls"] += 1
        call = derender.read_call(await _json_bytes(request), self.config)
        if not await _survives(request, self.faults.next_for("derender")):
            return web.Response()
        stats["derender_ids_replayed"] += len(call.state.output_token_ids)
        return json_response(derender.answer(call, self.config))

    async def _version(self, request: web.Request) -> web.Response:
        return json_response({"version": f"{self.config.version}.0"})

    async def _models(self, request: web.Request) -> web.Response:
        return json_response(openai.model_list(self.config, self._adapters))

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(status=503 if self.faults.unhealthy else 200)

    async def _metrics(self, request: web.Request) -> web.Response:
        states = self._pausing.sleep_states()
        return web.Response(text=metrics.page(self.config, self.ranks, states))

    async def _stats(self, request: web.Request) -> web.Response:
        by_rank = [rank.stats["requests"] for rank in self.ranks]
        details = {"requests_by_rank": by_rank, "recent_ids": list(self.recent_ids)}
        ledgers = {rank.dialect.channel.ledger for rank in self.ranks}
        by_tag = sum((ledger.expired_by_tag for ledger in ledgers), Counter[str]())
        return json_response(self.snapshot() | details | {"kv_expired_by_tag": dict(by_tag)})

    async def _load_weights(self, request: web.Request) -> web.Response:
        """Replace the weights in place. As in vLLM, that alone clears no cache."""
        version = read_object(await request.read()).get("version")
        if not isinstance(version, int) or version < 0:
            raise Refusal('name the new weights by a whole number, as in {"version": 1}')
        self.config = replace(self.config, weights_version=version)
        for rank in self.ranks:
            rank.cache.outdate()
        return web.Response(status=204)

    async def _add_fault(self, request: web.Request) -> web.Response:
        try:
            self.faults.add(msgspec.json.decode(await request.read(), type=Fault))
        except msgspec.DecodeError as error:
            raise Refusal(f"not a fault: {error}") from None
        return web.Response(status=204)

    async def _clear_faults(self, request: web.Request) -> web.Response:
        self.faults.clear()
        return web.Response(status=204)


def _id_of(request: web.Request) -> str:
    return request.headers.get("x-request-id") or uuid.uuid4().hex[:16]


def kind_of(request_id: str) -> str:
    """All kinds run alike. Only the statistics and the faults tell them apart."""
    if is_probe(request_id):
        return "probes"
    return "idle_requests" if request_id.startswith("dp_idle_") else "requests"


def _open_requests(rank: Rank) -> int:
    return rank.stats["open"] + rank.probe_stats["open"]


async def _survives(request: web.Request, fault: Fault | None) -> bool:
    """Apply a fault to a request that makes no tokens. False means that its connection was cut."""
    if fault is None:
        return True
    if fault.kind == "refuse":
        raise Refusal("simulated refusal", status=fault.status)
    try:
        await misbehave(fault)
    except Aborted:
        raise Refusal("Internal server error", status=500) from None
    except Cut:
        if request.transport:
            request.transport.close()
        return False
    return True


async def _json_bytes(request: web.Request) -> bytes:
    if request.content_type != "application/json":
        raise Refusal("Unsupported Media Type: Only 'application/json' is allowed")
    return await request.read()


@web.middleware
async def _vllm_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        # vLLM checks the schema before a route runs, so a schema error always has OpenAI's shape.
        is_messages = request.path.startswith(Route.MESSAGES.value) and request.path != render.PATH
        anthropic = is_messages and not refusal.is_schema_error
        body = messages.error_body(refusal) if anthropic else refusal.body
        return json_response(body, refusal.status)
    except web.HTTPException as error:
        return json_response({"detail": error.reason}, error.status)
