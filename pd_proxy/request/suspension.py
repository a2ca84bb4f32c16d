"""Cutting a healthy stream on purpose, so that it continues later or on another rank.

A stream that fails has nothing to lose, but this one has. So its continuation is worked out first,
while its leg stays open, and any doubt leaves the stream running.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from pd_proxy.admission.preemption import Preemptor
from pd_proxy.request.client_stream import ClientStream
from pd_proxy.request.context import RequestContext
from pd_proxy.request.reserving import Reserver
from pd_proxy.resume.plan import CannotResume
from pd_proxy.resume.resumption import Resumption, Rewind
from pd_proxy.resume.tokenizer import Tokenizers
from pd_proxy.scheduling.matching import Constraints
from proxy_core.api.choices import stop_strings
from proxy_core.api.notes import Kind, ids_of
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.scheduling.load import Reservation
from registry import clock

# After its first suspension a stream runs for this long, and twice as long after each further one.
_FIRST_RUN = 0.5
_REST_AFTER_DECLINING = 0.5
_TIME_TO_PREPARE = 2.0
_STALLED_AFTER = 1.0
_POLL = 0.05


@dataclass(frozen=True, kw_only=True)
class SuspensionParts:
    """What a `Suspension` uses of its deployment."""

    preemptor: Preemptor
    reserver: Reserver
    tokenizers: Tokenizers


class Suspension:
    """One stream's side of pre-emption and of `drain --move`."""

    rank: Rank  # `running_on` sets these two
    _reservation: Reservation[Rank]
    _count = 0
    _runs_until = _rests_until = -math.inf

    def __init__(
        self, parts: SuspensionParts, request: RequestContext, client: ClientStream
    ) -> None:
        self.priority, self.model = request.claim.priority, request.model
        self._parts, self._request, self._client = parts, request, client

    @property
    def tokens(self) -> int:
        return self._reservation.tokens

    def is_stalled(self, now: float) -> bool:
        has_stopped_reading = self._request.outlet.throttled_at + _STALLED_AFTER <= now
        return has_stopped_reading and self.has_had_its_run(now)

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
        self._parts.preemptor.add(self)

    def __exit__(self, *_: object) -> None:
        self._parts.preemptor.remove(self)

    async def suspend(self, is_still_wanted: Callable[[], bool]) -> None:
        parts, request, leg = self._parts, self._request, self._client.leg
        self._rests_until = clock.now() + _REST_AFTER_DECLINING
        if request.prompt.has_media or not request.passage.may_resume:
            self._rests_until = math.inf
            return
        constraints = request.constraints._replace(
            began_on=request.build_of_stream,
            lengths=(0, 0),
            unable=request.constraints.unable | await self._unable_to_continue(),
        )
        if not (leg and parts.reserver.matching.can_carry_on(constraints) and leg.withhold()):
            return
        resumption = self._client.resumption(parts.tokenizers.of(self.model))
        # If this task is cancelled, the leg has ended, and has seen to the withheld events.
        rewind = await self._prepare(resumption) if resumption else None
        after = self._constraints_after(rewind, constraints) if rewind else None
        is_due = leg.is_worth_cutting and request.passage.may_suspend
        if not (resumption and rewind and after and is_due and is_still_wanted()):
            leg.stop_withholding()
            return
        request.constrain(after._replace(lengths=(0, 0)))
        parts.reserver.require_room(request, *after.lengths)
        request.continue_with(resumption.carry_out(rewind))
        request.claim.wait_anew(clock.now())
        self._count += 1
        parts.preemptor.note_suspension()
        leg.cut()

    async def until_client_reads(self) -> None:
        """After a suspension, a stream waits for no rank while its client is not reading."""
        while self._request.outlet.throttled_at < math.inf:
            await asyncio.sleep(_POLL)
        if keep_alive := self._request.keep_alive:
            keep_alive.note_suspended(self)

    def close(self) -> None:
        if self._count and (keep_alive := self._request.keep_alive):
            keep_alive.note_running(self)

    def _constraints_after(self, rewind: Rewind, constraints: Constraints) -> Constraints | None:
        """Return what its continuation needs of the engines, or None if none of them has that."""
        request, prompt_tokens = self._request, len(rewind.checkpoint.prompt)
        whole = prompt_tokens + request.route.token_limit(rewind.original)
        so_far = prompt_tokens + len(ids_of(rewind.checkpoint.notes))
        constraints = constraints._replace(
            is_suspended=True, lengths=(so_far + 1, min(whole, self.rank.endpoint.max_model_len))
        )
        return constraints if self._parts.reserver.matching.can_carry_on(constraints) else None

    async def _unable_to_continue(self) -> set[Endpoint]:
        """Return the decoders that have not shown that they take a chat's token ids."""
        if not self._request.route.has_parsers:
            return set()
        reserver = self._parts.reserver
        decoders = reserver.decoders.pool.serving(self.model)
        answers = await asyncio.gather(*map(reserver.abilities.takes_chat_ids, decoders))
        return {one for one, takes in zip(decoders, answers, strict=True) if not takes}

    async def _prepare(self, resumption: Resumption) -> Rewind | None:
        try:
            async with asyncio.timeout(_TIME_TO_PREPARE):
                rewind = await resumption.prepare()
        except (CannotResume, TimeoutError):
            return None
        # Stop strings make some parsers garble the text near a delimiter.
        has_delimiters = any(note.kind is not Kind.CONTENT for note in rewind.checkpoint.notes)
        may_be_garbled = has_delimiters and stop_strings(self._request.body)
        is_unsafe = rewind.plan.is_inside_call or rewind.checkpoint.is_finished or may_be_garbled
        return None if is_unsafe else rewind
