"""Answering a request that generates tokens."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

import msgspec
from aiohttp import web

from engine_sim.api.fields import Refusal, Route
from engine_sim.api.generate import Tokens
from engine_sim.api.messages import Messages
from engine_sim.api.openai import Completions
from engine_sim.api.responses import Responses
from engine_sim.api.shapes import Shape
from engine_sim.api.validation import Job
from engine_sim.faults import Fault
from engine_sim.line import Aborted
from engine_sim.output import Output, Step
from engine_sim.rank import Rank
from engine_sim.vocabulary import END_OF_TEXT

_SHAPES: dict[Route, type[Shape]] = {
    Route.COMPLETIONS: Completions,
    Route.CHAT: Completions,
    Route.MESSAGES: Messages,
    Route.RESPONSES: Responses,
    Route.GENERATE: Tokens,
}


class Cut(Exception):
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
        self._outputs, self._shape = self._outputs_and_shape()
        self._fault_at_token = fault.after_tokens if fault and fault.after_events is None else -1
        self._events_sent = 0

    def _outputs_and_shape(self) -> tuple[list[Output], Shape]:
        job = self._job
        outputs = [Output(job, job.prompt_of(choice)) for choice in range(job.sequences)]
        return outputs, _SHAPES[job.route](job, outputs)

    async def answer(self, request: web.Request) -> web.StreamResponse:
        if self._fault and self._fault.kind == "refuse":
            self._rank.release(self._job.kv_params)
            raise Refusal("simulated refusal", status=self._fault.status)
        try:
            async with contextlib.aclosing(self._advance()) as steps:
                if self._job.stream:
                    return await self._stream(request, steps)
                async for _ in steps:
                    pass
        except Cut:
            if request.transport:
                request.transport.close()
            return web.Response()
        except ConnectionError:
            self._rank.stats_of(self._job.is_probe)["aborted"] += 1
            return web.Response()
        except asyncio.CancelledError:
            self._rank.stats_of(self._job.is_probe)["aborted"] += 1
            raise
        params = None
        if self._mishap != "no_kv_params" and self._job.cut_short_by != "abort":
            ended_at_once = self._outputs[0].tokens == [END_OF_TEXT]
            mishap = self._mishap or ("end_of_text" if ended_at_once else "")
            params = await self._rank.dialect.save(self._job, mishap)
        return json_response(self._shape.whole(params))

    async def _stream(
        self, request: web.Request, steps: AsyncGenerator[tuple[int, Step], None]
    ) -> web.StreamResponse:
        # Like vLLM, send the status 200 before any KV has been loaded.
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        await self._write(response, self._shape.preamble())
        try:
            async for choice, step in steps:
                await self._write(response, self._shape.step(choice, step))
        except Refusal as refusal:
            if (last_events := self._shape.failure(refusal)) is None:
                raise Cut from None
        else:
            last_events = self._shape.closing()
        await response.write_eof(await self._write_up_to_fault(response, last_events))
        return response

    async def _write(self, response: web.StreamResponse, events: bytes) -> None:
        if rest := await self._write_up_to_fault(response, events):
            await response.write(rest)

    async def _write_up_to_fault(self, response: web.StreamResponse, events: bytes) -> bytes:
        """Apply a fault that is due among these events. Return the events still to be written."""
        if not self._fault or self._fault.after_events is None:
            return events
        due = self._fault.after_events - self._events_sent
        self._events_sent += events.count(b"\n\n")
        if self._events_sent < self._fault.after_events:
            return events
        fault, self._fault = self._fault, None
        rest = events.split(b"\n\n", due)[-1]
        await response.write(events[: len(events) - len(rest)])
        await misbehave(fault)
        return rest

    async def _advance(self) -> AsyncGenerator[tuple[int, Step], None]:
        """Record each step's tokens, and yield the index of their choice with what they show."""
        count, unfinished = 0, len(self._outputs)
        tokens = self._rank.tokens(self._job, self._mishap, self._hold_up)
        try:
            async with contextlib.aclosing(tokens):
                async for choice, sampled in tokens:
                    # The rank knows nothing of stop strings, so it may have run past one.
                    if (output := self._outputs[choice]).finish_reason:
                        continue
                    yield choice, output.add(sampled)
                    before, count = count, count + len(sampled.tokens)
                    if self._fault and before < self._fault_at_token <= count:
                        await misbehave(self._fault)
                    if not (unfinished := unfinished - bool(output.finish_reason)):
                        return
        except Aborted:
            self._job.cut_short_by = "recomputed" if self._mishap == "recomputed" else "abort"

    async def _hold_up(self) -> None:
        if self._fault and self._fault_at_token == 0:
            await misbehave(self._fault)


async def misbehave(fault: Fault) -> None:
    match fault.kind:
        case "delay":
            await asyncio.sleep(fault.seconds)
        case "hang":
            await asyncio.Event().wait()
        case "cut":
            raise Cut
        case "recomputed" | "abort":
            raise Aborted
        case "error_event":
            raise Refusal("simulated failure", status=fault.status)
