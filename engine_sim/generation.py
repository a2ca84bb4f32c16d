"""Answering one completion or chat request, faults included."""

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import AsyncGenerator

import msgspec
from aiohttp import web

from engine_sim import kv, replies
from engine_sim.faults import Fault
from engine_sim.scheduler import Scheduler, Sequence
from engine_sim.validation import Job, Refusal


class _Cut(Exception):
    pass


def json_response(payload: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(payload)
    return web.Response(body=body, status=status, content_type="application/json")


class Generator:
    def __init__(self, scheduler: Scheduler, connector: kv.Connector, stats: Counter[str]) -> None:
        self._scheduler = scheduler
        self._connector = connector
        self._stats = stats

    async def answer(
        self, request: web.Request, job: Job, fault: Fault | None
    ) -> web.StreamResponse:
        if fault and fault.kind == "refuse":
            raise Refusal("simulated refusal", status=fault.status)
        try:
            async with contextlib.aclosing(self._tokens(job, fault)) as tokens:
                if job.stream:
                    return await self._stream(request, job, tokens)
                outputs: list[list[int]] = [[] for _ in range(len(job.prompts) * job.n)]
                async for choice, token in tokens:
                    outputs[choice].append(token)
        except _Cut:
            if request.transport:
                request.transport.close()
            return web.Response()
        except ConnectionError:
            self._stats["aborted"] += 1
            return web.Response()
        except asyncio.CancelledError:
            self._stats["aborted"] += 1
            raise
        params = None if fault and fault.kind == "no_kv_params" else self._connector.save(job)
        return json_response(replies.whole_reply(job, outputs, params))

    async def _stream(
        self, request: web.Request, job: Job, tokens: AsyncGenerator[tuple[int, int], None]
    ) -> web.StreamResponse:
        # As in vLLM, the 200 goes out before any KV has been loaded.
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        positions: Counter[int] = Counter()
        try:
            async for choice, token in tokens:
                positions[choice] += 1
                await response.write(replies.token_events(job, choice, token, positions[choice]))
        except Refusal as failure:
            await response.write_eof(replies.event(failure.body) + replies.DONE)
        else:
            await response.write_eof(replies.closing_events(job))
        return response

    async def _tokens(self, job: Job, fault: Fault | None) -> AsyncGenerator[tuple[int, int], None]:
        """Each choice's number and token, as they are made."""
        if fault and fault.after_tokens == 0:
            await _misbehave(fault)
        loaded = await self._connector.load(job)
        source = "external_kv_transfer" if loaded else "local_compute"
        self._stats[source] += sum(map(len, job.prompts))
        made: asyncio.Queue[tuple[int, int]] = asyncio.Queue()

        def on_token(choice: int, token: int) -> None:
            made.put_nowait((choice, token))

        sequences = [
            Sequence(context, job.max_tokens, functools.partial(on_token, choice))
            for choice, context in enumerate(loaded or kv.computed(job))
        ]
        try:
            for sequence in sequences:
                self._scheduler.add(sequence)
            for count in range(1, len(sequences) * job.max_tokens + 1):
                yield await made.get()
                if fault and fault.after_tokens == count:
                    await _misbehave(fault)
        finally:
            for sequence in sequences:
                self._scheduler.abort(sequence)


async def _misbehave(fault: Fault) -> None:
    match fault.kind:
        case "delay":
            await asyncio.sleep(fault.seconds)
        case "hang":
            await asyncio.Event().wait()
        case "cut":
            raise _Cut
        case "error_event":
            raise Refusal("simulated failure", status=fault.status)
