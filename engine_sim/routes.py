"""A simulated engine's HTTP routes: vLLM's, and the /sim/ ones that script and inspect it."""

import uuid
from collections import Counter, deque
from dataclasses import dataclass, field

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from engine_sim import kv, replies
from engine_sim.faults import Fault, Script
from engine_sim.generation import Generator, json_response
from engine_sim.scheduler import Scheduler
from engine_sim.validation import Refusal, check_dp_rank, read_job

_RECENT_IDS = 100
_MAX_BODY_BYTES = 2**30


@dataclass
class Routes:
    model: str
    max_model_len: int
    scheduler: Scheduler
    generator: Generator
    ledger: kv.Ledger
    stats: Counter[str]
    faults: Script = field(default_factory=Script)
    recent_ids: deque[str] = field(default_factory=lambda: deque(maxlen=_RECENT_IDS))

    def app(self) -> web.Application:
        app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[_vllm_errors])
        app.router.add_post("/v1/completions", self._generate)
        app.router.add_post("/v1/chat/completions", self._generate)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post(kv.PULL_PATH, self._pull)
        app.router.add_get("/sim/stats", self._stats)
        app.router.add_post("/sim/faults", self._add_fault)
        app.router.add_delete("/sim/faults", self._clear_faults)
        return app

    def snapshot(self) -> dict[str, int]:
        held = self.ledger.held()
        names = ("requests", "idle_requests", "open", "aborted", "kv_expired", "kv_invalid_reads")
        return {
            **{name: self.stats[name] for name in names},
            "prompt_tokens_computed": self.stats["local_compute"],
            "prompt_tokens_pulled": self.stats["external_kv_transfer"],
            "kv_held": held,
            "running": len(self.scheduler.running),
            "steps": self.scheduler.steps,
            "tokens": self.scheduler.tokens,
        }

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        request_id = request.headers.get("x-request-id") or uuid.uuid4().hex[:16]
        # For the books and the fault script only: an idle request runs like any other.
        kind = "idle_requests" if request_id.startswith("dp_idle_") else "requests"
        self.stats[kind] += 1
        if kind == "requests":
            self.recent_ids.append(request_id)
        if request.content_type != "application/json":
            raise Refusal("Unsupported Media Type: Only 'application/json' is allowed")
        chat = "chat" in request.path
        job = read_job(await request.read(), chat, request_id, self.model, self.max_model_len)
        check_dp_rank(request.headers.get("x-data-parallel-rank", ""), dp_size=1)
        self.stats["open"] += 1
        try:
            return await self.generator.answer(request, job, self.faults.next_for(kind))
        finally:
            self.stats["open"] -= 1

    async def _models(self, request: web.Request) -> web.Response:
        return json_response(replies.model_list(self.model, self.max_model_len))

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(status=503 if self.faults.unhealthy else 200)

    async def _metrics(self, request: web.Request) -> web.Response:
        labels = f'engine="0",model_name="{self.model}"'
        lines = [
            "# These figures are simulated.",
            f"vllm:num_requests_running{{{labels}}} {len(self.scheduler.running)}",
            f"vllm:generation_tokens_total{{{labels}}} {self.scheduler.tokens}",
            *(
                f'vllm:prompt_tokens_by_source_total{{{labels},source="{name}"}} {self.stats[name]}'
                for name in ("local_compute", "external_kv_transfer")
            ),
        ]
        return web.Response(text="\n".join(lines) + "\n")

    async def _pull(self, request: web.Request) -> web.Response:
        return json_response({"context": self.ledger.take((await request.json())["key"])})

    async def _stats(self, request: web.Request) -> web.Response:
        return json_response({**self.snapshot(), "recent_ids": list(self.recent_ids)})

    async def _add_fault(self, request: web.Request) -> web.Response:
        try:
            self.faults.add(msgspec.json.decode(await request.read(), type=Fault))
        except msgspec.DecodeError as error:
            raise Refusal(f"not a fault: {error}") from None
        return web.Response(status=204)

    async def _clear_faults(self, request: web.Request) -> web.Response:
        self.faults.clear()
        return web.Response(status=204)


@web.middleware
async def _vllm_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        return json_response(refusal.body, refusal.status)
    except web.HTTPException as error:
        return json_response({"detail": error.reason}, error.status)
