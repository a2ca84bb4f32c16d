"""Answering a request that generates tokens."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

import msgspec
from aiohttp import web

from engine_sim.api.messages import Messages
from engine_sim.api.openai import Completions
from engine_sim.api.responses import Responses
from engine_sim.api.shapes import Shape
from engine_sim.api.validation import Job, Refusal, Route
from engine_sim.faults import Fault
from engine_sim.line import Aborted
from engine_sim.rank import Rank

_SHAPES: dict[Route, Shape] = {
    Route.COMPLETIONS: Completions(),
    Route.CHAT: Completions(),
    Route.MESSAGES: Messages(),
    Route.RESPONSES: Responses(),
}


class _Cut(Exception):
    """The connection must be closed without finishing the reply."""


def json_response(payload: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(payload)
    return web.Response(body=body, status=status, content_type="application/json")


class Generation:
    """Runs one request on a rank, applies any injected fault, and writes the reply."""

    def __init__(self, rank: Rank, job: Job, fault: Fault | None) -> None:
        self._rank = rank
        self._job = job
        # The simulator models the `recomputed` ending only for completions and chat.
        if fault and fault.kind == "recomputed" and job.route in (Route.MESSAGES, Route.RESPONSES):
            fault = None
        self._fault = fault
        self._mishap = fault.kind if fault else ""
        self._shape = _SHAPES[job.route]
        self._outputs: list[list[int]] = [[] for _ in range(job.sequences)]

    async def answer(self, request: web.Request) -> web.StreamResponse:
        if self._fault and self._fault.kind == "refuse":
            self._rank.release(self._job.kv_params)
            raise Refusal("simulated refusal", status=self._fault.status)
        try:
            async with contextlib.aclosing(self._advance()) as choices:
                if self._job.stream:
                    return await self._stream(request, choices)
                async for _ in choices:
                    pass
        except _Cut:
            if request.transport:
                request.transport.close()
            return web.Response()
        except ConnectionError:
            self._rank.stats["aborted"] += 1
            return web.Response()
        except asyncio.CancelledError:
            self._rank.stats["aborted"] += 1
            raise
        params = None
        if self._mishap != "no_kv_params" and self._job.cut_short_by != "abort":
            params = await self._rank.dialect.save(self._job, self._mishap)
        return json_response(self._shape.whole(self._job, self._outputs, params))

    async def _stream(
        self, request: web.Request, choices: AsyncGenerator[int, None]
    ) -> web.StreamResponse:
        job, shape = self._job, self._shape
        # Like vLLM, send the status 200 before any KV has been loaded.
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        if preamble := shape.preamble(job):
            await response.write(preamble)
        try:
            async for choice in choices:
                await response.write(shape.token(job, self._outputs, choice))
        except Refusal as refusal:
            if (last_events := shape.failure(job, self._outputs, refusal)) is None:
                raise _Cut from None
            await response.write_eof(last_events)
        else:
            await response.write_eof(shape.closing(job, self._outputs))
        return response

    async def _advance(self) -> AsyncGenerator[int, None]:
        """Record each new token, and yield the index of the choice that it belongs to."""
        fault, count = self._fault, 0
        tokens = self._rank.tokens(self._job, self._mishap, self._hold_up)
        try:
            async with contextlib.aclosing(tokens):
                async for choice, token in tokens:
                    self._outputs[choice].append(token)
                    yield choice
                    count += 1
                    if fault and fault.after_tokens == count:
                        await _misbehave(fault)
        except Aborted:
            self._job.cut_short_by = "recomputed" if self._mishap == "recomputed" else "abort"

    async def _hold_up(self) -> None:
        if self._fault and self._fault.after_tokens == 0:
            await _misbehave(self._fault)


async def _misbehave(fault: Fault) -> None:
    match fault.kind:
        case "delay":
            await asyncio.sleep(fault.seconds)
        case "hang":
            await asyncio.Event().wait()
        case "cut":
            raise _Cut
        case "recomputed" | "abort":
            raise Aborted
        case "error_event":
            raise Refusal("simulated failure", status=fault.status)
