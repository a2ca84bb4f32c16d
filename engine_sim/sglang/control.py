"""The routes that abort requests, pause the engine and flush its cache."""

import asyncio

from aiohttp import web

from engine_sim.api.fields import field, schema_error
from engine_sim.api.validation import read_object
from engine_sim.faults import Script
from engine_sim.generation import json_response
from engine_sim.rank import Rank
from engine_sim.sglang.generation import SglangGeneration

_EARLY_ABORT_SECONDS = 30.0
_FLUSHED = (
    "Cache flushed.\nPlease check backend logs for more details. (When there are running or "
    "waiting requests, the operation will not be performed.)\n"
)


class Control:
    """Knows an engine's open requests by their `rid`, and serves the routes that act on them."""

    def __init__(self, ranks: list[Rank], faults: Script) -> None:
        self.open: dict[str, SglangGeneration] = {}
        self.pause_mode = ""  # empty unless the engine is paused
        self._ranks = ranks
        self._faults = faults
        self._early_aborts: set[str] = set()  # for requests that have yet to arrive

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/abort_request", self._abort),
            web.post("/pause_generation", self._pause),
            web.post("/continue_generation", self._continue),
            web.get("/flush_cache", self._flush),
            web.post("/flush_cache", self._flush),
        ]

    def add(self, rid: str, generation: SglangGeneration) -> None:
        self.open[rid] = generation
        if rid in self._early_aborts:
            self._early_aborts.remove(rid)
            generation.abort()

    async def _abort(self, request: web.Request) -> web.Response:
        body = read_object(await request.read())
        rid = field(body, "rid", str, "")
        self._ranks[0].stats["abort_calls"] += 1
        if field(body, "abort_all", bool, False):
            self._abort_all()
        elif rid and rid in self.open:
            # Only a whole rid gets to the scheduler, which then takes it as a prefix.
            for other, generation in self.open.items():
                if other.startswith(rid):
                    generation.abort()
        elif rid:
            self._early_aborts.add(rid)
            loop = asyncio.get_running_loop()
            loop.call_later(_EARLY_ABORT_SECONDS, self._early_aborts.discard, rid)
        return web.Response()

    def _abort_all(self) -> None:
        for generation in self.open.values():
            if not generation.came_in_a_pause:
                generation.abort()

    async def _pause(self, request: web.Request) -> web.Response:
        mode = field(read_object(await request.read()), "mode", str, "abort")
        if mode not in ("abort", "retract", "in_place"):
            raise schema_error("body.mode", "Input should be 'abort', 'retract' or 'in_place'")
        await self._faults.not_stuck.wait()
        self.pause_mode = mode
        for rank in self._ranks:
            rank.core.pause(freeze_running=mode != "abort")
        if mode == "abort":
            self._abort_all()
            for rank in self._ranks:
                await rank.line.until_none_is_seated()
        return json_response({"message": "Generation paused successfully.", "status": "ok"})

    async def _continue(self, request: web.Request) -> web.Response:
        read_object(await request.read())  # SGLang refuses a request without a body
        self.pause_mode = ""
        for generation in self.open.values():
            generation.came_in_a_pause = False
        for rank in self._ranks:
            rank.core.resume()
        return json_response({"message": "Generation continued successfully.", "status": "ok"})

    async def _flush(self, request: web.Request) -> web.Response:
        await self._faults.not_stuck.wait()
        is_busy = any(not generation.came_in_a_pause for generation in self.open.values())
        if is_busy and self.pause_mode != "retract":
            return web.Response(body=b"Flush cache failed.\n", status=400)
        for rank in self._ranks:
            rank.cache.clear()
        self._ranks[0].stats["flushes"] += 1
        return web.Response(body=_FLUSHED.encode())
