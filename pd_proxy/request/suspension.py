"""Cutting a healthy stream on purpose, so that it continues later or on another rank.

A stream that fails has nothing to lose, but this one has. So its continuation is worked out first,
while its leg stays open, and any doubt leaves the stream running.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pd_proxy.discovery.questions import Questions
from pd_proxy.request.client_stream import ClientStream
from pd_proxy.request.context import RequestContext
from pd_proxy.request.leg_relay import LegRelay
from pd_proxy.request.reserving import Reserver
from pd_proxy.resume.plan import CannotResume
from pd_proxy.resume.resumption import Resumption, Rewind
from pd_proxy.resume.spacing import Spacing
from pd_proxy.resume.tokenizer import Tokenizers
from pd_proxy.scheduling.matching import Constraints
from proxy_core.api.choices import stop_strings
from proxy_core.api.notes import Kind, ids_of
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.observe.timeline import Decision
from registry import clock

# After its first suspension a stream runs for this long, and twice as long after each further one.
_FIRST_RUN = 0.5
# A stream that has declined is left alone likewise, but never for longer than this.
_LONGEST_REST = 4.0
TIME_TO_PREPARE = 2.0
_STALLED_AFTER = 1.0
_POLL = 0.05


@dataclass(frozen=True, kw_only=True)
class SuspensionParts:
    """What a `Suspension` uses of its deployment."""

    reserver: Reserver
    tokenizers: Tokenizers
    spacing: Spacing
    questions: Questions


class Cut(NamedTuple):
    """A cut that is being prepared, while the leg's events are withheld."""

    leg: LegRelay
    rank: Rank
    constraints: Constraints  # on the engines that would carry on
    why: str
    is_wanted: Callable[[], bool]


class Suspension:
    """One stream's side of pre-emption and of `drain --move`."""

    _count = 0
    _runs_until = _rests_until = -math.inf
    _rest = _FIRST_RUN

    def __init__(
        self, parts: SuspensionParts, request: RequestContext, client: ClientStream
    ) -> None:
        self._parts, self._request, self._client = parts, request, client

    def is_stalled(self, now: float) -> bool:
        has_stopped_reading = self._request.outlet.throttled_at + _STALLED_AFTER <= now
        return has_stopped_reading and self.is_worth_asking(now)

    def is_worth_asking(self, now: float) -> bool:
        transcript = self._client.transcript
        has_had_its_run = now >= self._runs_until and now >= self._rests_until
        return has_had_its_run and transcript is not None and not transcript.is_in_call

    def note_running(self) -> None:
        if self._count:
            self.close()
            self._runs_until = clock.now() + _FIRST_RUN * 2 ** (self._count - 1)

    async def suspend(self, rank: Rank, why: str, is_still_wanted: Callable[[], bool]) -> bool:
        """Return False if it goes on running."""
        await self._parts.spacing.before_planning()
        parts, request, leg = self._parts, self._request, self._client.leg
        if request.prompt.has_media or not request.passage.may_resume:
            self._rests_until = math.inf
            return False
        self._rests_until = clock.now() + self._rest
        self._rest = min(2 * self._rest, _LONGEST_REST)
        constraints = request.constraints._replace(
            began_on=request.build_of_stream,
            lengths=(0, 0),
            unable=request.constraints.unable | await self._unable_to_continue(),
        )
        if not (leg and parts.reserver.matching.can_carry_on(constraints) and leg.withhold()):
            return False
        resumption = self._client.resumption(parts.tokenizers.of(request.model))
        # If this task is cancelled, the leg has ended, and has seen to the withheld events.
        cut = Cut(leg, rank, constraints, why, is_still_wanted)
        if resumption and await self._cut(cut, resumption):
            return True
        leg.stop_withholding()
        return False

    async def until_ready(self) -> None:
        """After a suspension, a stream waits for no rank while its client is not reading."""
        while self._request.outlet.throttled_at < math.inf:
            await asyncio.sleep(_POLL)
        if keep_alive := self._request.keep_alive:
            keep_alive.note_suspended(self)

    def close(self) -> None:
        if self._count and (keep_alive := self._request.keep_alive):
            keep_alive.note_running(self)

    async def _cut(self, cut: Cut, resumption: Resumption) -> bool:
        rewind = await self._prepare(resumption)
        after = self._constraints_after(rewind, cut.constraints, cut.rank) if rewind else None
        if not (rewind and after and self._is_due(cut)):
            return False
        self._note_cut(after, cut.why)
        self._request.continue_with(resumption.carry_out(rewind))
        cut.leg.cut()
        return True

    def _is_due(self, cut: Cut) -> bool:
        return cut.leg.is_worth_cutting and self._request.passage.may_suspend and cut.is_wanted()

    def _note_cut(self, after: Constraints, why: str) -> None:
        request = self._request
        request.constrain(after._replace(lengths=(0, 0)))
        self._parts.reserver.require_room(request, *after.lengths)
        request.claim.wait_anew(clock.now())
        self._count, self._rest = self._count + 1, _FIRST_RUN
        request.timeline.note(Decision.SUSPENDED, why)

    def _constraints_after(
        self, rewind: Rewind, constraints: Constraints, rank: Rank
    ) -> Constraints | None:
        """Return what its continuation needs of the engines, or None if none of them has that."""
        request, prompt_tokens = self._request, len(rewind.checkpoint.prompt)
        whole = prompt_tokens + request.route.token_limit(rewind.original)
        so_far = prompt_tokens + len(ids_of(rewind.checkpoint.notes))
        constraints = constraints._replace(
            is_suspended=True, lengths=(so_far + 1, min(whole, rank.endpoint.max_model_len))
        )
        return constraints if self._parts.reserver.matching.can_carry_on(constraints) else None

    async def _unable_to_continue(self) -> set[Endpoint]:
        """Return the decoders that have not shown that they take a chat's token ids."""
        if not self._request.route.has_parsers:
            return set()
        reserver = self._parts.reserver
        decoders = reserver.decoders.pool.serving(self._request.model)
        answers = await asyncio.gather(*map(reserver.abilities.takes_chat_ids, decoders))
        return {one for one, takes in zip(decoders, answers, strict=True) if not takes}

    async def _prepare(self, resumption: Resumption) -> Rewind | None:
        try:
            async with asyncio.timeout(TIME_TO_PREPARE):
                rewind = await resumption.prepare()
        except (CannotResume, TimeoutError):
            return None
        # Stop strings make some parsers garble the text near a delimiter.
        has_delimiters = any(note.kind is not Kind.CONTENT for note in rewind.checkpoint.notes)
        may_be_garbled = has_delimiters and stop_strings(self._request.body)
        is_unsafe = rewind.plan.is_inside_call or rewind.checkpoint.is_finished or may_be_garbled
        return None if is_unsafe else rewind
