"""Cutting a healthy stream on purpose, so that it continues later or on another rank.

A stream that fails has nothing to lose, but this one has. So its continuation is worked out first,
while its leg stays open, and any doubt leaves the stream running.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Self

from pd_proxy.fleet.deployment import Deployment
from pd_proxy.request.client_stream import ClientStream
from pd_proxy.request.one_leg import tokenizer_of
from pd_proxy.request.retries import Retries
from pd_proxy.resume.plan import CannotResume
from pd_proxy.resume.resumption import Resumption, Rewind
from pd_proxy.scheduling.matching import Constraints
from proxy_core.api.choices import stop_strings
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.body import RequestBody
from proxy_core.scheduling.load import Reservation
from proxy_core.vllm.token_ids import Kind, ids_of
from registry import clock

# After its first suspension a stream runs for this long, and twice as long after each further one.
_FIRST_RUN = 0.5
_REST_AFTER_DECLINING = 0.5
_TIME_TO_PREPARE = 2.0
_STALLED_AFTER = 1.0
_KEEP_ALIVE = 5.0
_POLL = 0.05


class Suspension:
    """One stream's side of pre-emption and of `drain --move`."""

    rank: Rank  # `running_on` sets these two
    _reservation: Reservation[Rank]

    def __init__(
        self,
        deployment: Deployment,
        exchange: Exchange,
        client: ClientStream,
        retries: Retries,
        priority: int,
    ) -> None:
        self.priority, self.model = priority, retries.need.model
        self._state, self._retries = deployment.state, retries
        self._pauses_before = self._state.gate.closings
        self._sends_comments = not deployment.settings.sse_keep_alive_interval
        self._deployment, self._exchange, self._client = deployment, exchange, client
        self._count = 0
        self._runs_until = self._rests_until = -math.inf
        self._continuation: RequestBody | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def tokens(self) -> int:
        return self._reservation.tokens

    def is_stalled(self, now: float) -> bool:
        return self._client.paused_at + _STALLED_AFTER <= now and self.has_had_its_run(now)

    def has_had_its_run(self, now: float) -> bool:
        return now >= self._runs_until and now >= self._rests_until

    def running_on(self, reservation: Reservation[Rank]) -> Self:
        """Relay the leg inside a `with` block of this."""
        self._reservation, self.rank = reservation, reservation.rank
        return self

    def __enter__(self) -> None:
        if self._count:
            self.close()
            self._runs_until = clock.now() + _FIRST_RUN * 2 ** (self._count - 1)
        self._state.preemptor.add(self)

    def __exit__(self, *_: object) -> None:
        self._state.preemptor.remove(self)

    async def suspend(self, is_still_wanted: Callable[[], bool]) -> None:
        client = self._client
        self._rests_until = clock.now() + _REST_AFTER_DECLINING
        has_media = Prompt(self._exchange.route, self._exchange.body).has_media
        if self._state.gate.closings != self._pauses_before or has_media:
            self._rests_until = math.inf
            return
        need = self._retries.need._replace(began_on=self._retries.build_of_stream, lengths=(0, 0))
        need = need._replace(unable=need.unable | await self._unable_to_continue())
        if not (self._state.matching.can_carry_on(need) and client.withhold()):
            return
        resumption = client.resumption(tokenizer_of(self._deployment, self.model))
        # If this task is cancelled, the leg has ended, and has seen to the withheld events.
        rewind = await self._prepare(resumption) if resumption else None
        after = self._need_after(rewind, need) if rewind else None
        is_due = client.is_worth_cutting and not self._has_met_a_pause()
        if not (resumption and rewind and after and is_due and is_still_wanted()):
            client.stop_withholding()
            return
        self._continuation = resumption.carry_out(rewind)
        self._retries.note_suspended(after)
        self._count += 1
        self._state.preemptor.note_suspension()
        client.cut()

    async def continuation(self) -> RequestBody | None:
        """After a suspension, return the request that carries on, once the client reads again."""
        body, self._continuation = self._continuation, None
        if body:
            while self._client.paused_at < math.inf:
                await asyncio.sleep(_POLL)
            self._keep_alive()
        return body

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _keep_alive(self) -> None:
        self._client.keep_alive()
        if self._sends_comments:
            self._timer = asyncio.get_running_loop().call_later(_KEEP_ALIVE, self._keep_alive)

    def _has_met_a_pause(self) -> bool:
        """A stream can run on through a pause, but cannot be continued after one."""
        gate = self._state.gate
        return gate.is_closed or gate.closings != self._pauses_before

    def _need_after(self, rewind: Rewind, need: Constraints) -> Constraints | None:
        """Return what its continuation needs of the engines, or None if none of them has that."""
        decoder, checkpoint = self.rank.endpoint, rewind.checkpoint
        whole = len(checkpoint.prompt) + self._exchange.route.token_limit(self._exchange.body)
        so_far = len(checkpoint.prompt) + len(ids_of(checkpoint.notes))
        need = need._replace(
            is_retry=True,
            is_suspended=True,
            lengths=(so_far + 1, min(whole, decoder.max_model_len)),
        )
        return need if self._state.matching.can_carry_on(need) else None

    async def _unable_to_continue(self) -> set[Endpoint]:
        """Return the decoders that have not shown that they take a chat's token ids."""
        if not self._exchange.route.has_parsers:
            return set()
        decoders = self._state.decoders.pool.serving(self.model)
        answers = await asyncio.gather(*map(self._state.abilities.takes_chat_ids, decoders))
        return {one for one, takes in zip(decoders, answers, strict=True) if not takes}

    async def _prepare(self, resumption: Resumption) -> Rewind | None:
        try:
            async with asyncio.timeout(_TIME_TO_PREPARE):
                rewind = await resumption.prepare()
        except (CannotResume, TimeoutError):
            return None
        # Stop strings make some parsers garble the text near a mark.
        has_marks = any(note.kind is not Kind.CONTENT for note in rewind.checkpoint.notes)
        may_be_garbled = has_marks and stop_strings(self._exchange.body)
        is_unsafe = rewind.plan.is_inside_call or rewind.checkpoint.is_finished or may_be_garbled
        return None if is_unsafe else rewind
