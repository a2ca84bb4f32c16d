"""Answering a request that generates tokens, as SGLang does."""

import contextlib
from collections.abc import AsyncGenerator

from aiohttp import web

from engine_sim.api.fields import Refusal, Route
from engine_sim.api.shapes import Shape
from engine_sim.faults import Fault
from engine_sim.generation import Generation
from engine_sim.kv.base import computed
from engine_sim.line import Aborted
from engine_sim.output import Output, Step
from engine_sim.rank import Rank
from engine_sim.sglang.errors import GENERATE, Rejected
from engine_sim.sglang.messages import Messages
from engine_sim.sglang.native import Native
from engine_sim.sglang.openai import Chat, Completions
from engine_sim.sglang.output import SglangOutput
from engine_sim.sglang.request import Call
from engine_sim.sglang.responses import Responses
from engine_sim.sglang.rooms import Kv, Room, Rooms

Steps = AsyncGenerator[tuple[int, Step], None]

_HEAD_AWAITS_A_TOKEN = (Route.COMPLETIONS.value, Route.CHAT.value)


class SglangGeneration(Generation):
    """Runs one request on a rank. On a prefiller, it also puts the KV in the request's rooms."""

    def __init__(self, rank: Rank, call: Call, fault: Fault | None, rooms: Rooms) -> None:
        self._call = call
        self._rooms = rooms
        self._config = rank.dialect.channel.config
        job = call.job
        self._choices = [SglangOutput(job, call.separates_reasoning) for _ in range(job.sequences)]
        self._entered: dict[int, Room] = {}  # by the index of the prompt
        self._is_aborted = False
        self.came_in_a_pause = rank.core.is_paused
        super().__init__(rank, job, fault)

    def abort(self) -> None:
        self._is_aborted = True
        for ticket in self._rank.line.tickets:
            if ticket.job is self._job:
                ticket.abort()

    def _outputs_and_shape(self) -> tuple[list[Output], Shape]:
        call, outputs = self._call, list[Output](self._choices)
        if call.path == GENERATE:
            return outputs, Native(call, self._choices, self._config)
        if call.job.route is Route.MESSAGES:
            return outputs, Messages(call.job, outputs)
        if call.job.route is Route.RESPONSES:
            return outputs, Responses(call, outputs)
        return outputs, (Chat if call.job.chat else Completions)(call, self._choices)

    async def _stream(self, request: web.Request, steps: Steps) -> web.StreamResponse:
        if self._call.path not in _HEAD_AWAITS_A_TOKEN:
            return await super()._stream(request, steps)
        first: tuple[int, Step] | Refusal
        try:
            first = await anext(steps)
        except Rejected:
            raise
        except Refusal as refusal:
            first = refusal
        async with contextlib.aclosing(_after(first, steps)) as all_steps:
            return await super()._stream(request, all_steps)

    async def _advance(self) -> Steps:
        job = self._job
        with contextlib.ExitStack() as stack:
            self._enter_rooms(stack)
            async with contextlib.aclosing(super()._advance()) as steps:
                async for index, step in steps:
                    if room := self._entered.pop(index, None):
                        room.fill(Kv(computed(job)[index], 0 if index else job.cached_tokens))
                    yield index, step
        for index, output in enumerate(self._choices):
            if not output.finish_reason:
                yield index, output.abort()

    def _enter_rooms(self, stack: contextlib.ExitStack) -> None:
        if self._config.disaggregation_mode != "prefill":
            return
        rank = self._call.steering.routed_dp_rank
        for index, booking in enumerate(self._call.bookings):
            if booking.is_real:
                self._entered[index] = stack.enter_context(self._rooms.enter(booking.room, rank))

    async def _hold_up(self) -> None:
        if self._is_aborted:
            raise Aborted
        await super()._hold_up()
        if self._call.problem:
            raise self._call.problem
        for room in self._entered.values():
            async with self._rooms.wait(room.number, "Prefill bootstrap"):
                await room.joined.wait()
            room.check("Prefill bootstrap")


async def _after(first: tuple[int, Step] | Refusal, steps: Steps) -> Steps:
    if isinstance(first, Refusal):
        raise first
    yield first
    async for step in steps:
        yield step
