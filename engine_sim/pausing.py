"""The routes that pause an engine and put it to sleep. vLLM has them only in its dev mode."""

from aiohttp import web

from engine_sim.api.fields import Refusal
from engine_sim.faults import Script
from engine_sim.generation import json_response
from engine_sim.rank import Rank


class Pausing:
    """Serves the pause and sleep routes for all the ranks of an engine.

    In vLLM each of these routes calls the engine core, so they all hang while the core is stuck.
    """

    def __init__(self, ranks: list[Rank], faults: Script) -> None:
        self._ranks = ranks
        self._faults = faults
        self._sleep_level: int | None = None

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/pause", self._serve_pause),
            web.post("/resume", self._serve_resume),
            web.get("/is_paused", self._serve_state),
            web.post("/sleep", self._serve_sleep),
            web.post("/wake_up", self._serve_wake_up),
            web.get("/is_sleeping", self._serve_state),
        ]

    def sleep_states(self) -> dict[str, bool]:
        """Return the values of the sleep metric. As in vLLM, a pause does not change them."""
        level = self._sleep_level
        return {"awake": level is None, "weights_offloaded": level == 1, "discard_all": level == 2}

    async def _serve_pause(self, request: web.Request) -> web.Response:
        mode = _choice(request, "mode", "abort", "wait", "keep")
        await self._pause(mode, clears_cache=mode != "keep")
        return json_response({"status": "paused"})

    async def _serve_resume(self, request: web.Request) -> web.Response:
        await self._faults.not_stuck.wait()
        if not self._sleep_level:
            self._resume()
        return json_response({"status": "resumed"})

    async def _serve_sleep(self, request: web.Request) -> web.Response:
        level = int(_choice(request, "level", "1", "0", "2"))
        await self._pause(_choice(request, "mode", "abort", "wait", "keep"), clears_cache=level > 0)
        self._sleep_level = level
        return json_response({"status": "sleeping", "level": level})

    async def _serve_wake_up(self, request: web.Request) -> web.Response:
        await self._faults.not_stuck.wait()
        self._sleep_level = None
        self._resume()
        return json_response({"status": "awake", "tags": None})

    async def _serve_state(self, request: web.Request) -> web.Response:
        """Serve both /is_paused and /is_sleeping, because vLLM gives the same answer to both."""
        await self._faults.not_stuck.wait()
        return json_response({request.path.removeprefix("/"): self._ranks[0].core.is_paused})

    async def _pause(self, mode: str, clears_cache: bool) -> None:
        await self._faults.not_stuck.wait()
        for rank in self._ranks:
            rank.core.pause(freeze_running=mode == "keep")
            for ticket in rank.line.tickets if mode == "abort" else ():
                ticket.abort()
        for rank in self._ranks:
            if mode == "wait":
                await rank.line.until_none_is_seated()
            if clears_cache:
                rank.cache.clear()

    def _resume(self) -> None:
        for rank in self._ranks:
            rank.core.resume()


def _choice(request: web.Request, name: str, default: str, *others: str) -> str:
    if (value := request.query.get(name, default)) not in (default, *others):
        raise Refusal(f"{name} must be one of: {', '.join((default, *others))}", f"query.{name}")
    return value
