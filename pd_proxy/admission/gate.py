"""Holding a deployment's requests while its engines get new weights. The pause's one owner.

KV that was computed before a pause must not be read after it. So:

1. While the gate is closed, a request that has shown its client nothing is held. It begins anew
   once the gate opens, even if it was already waiting for a rank.
2. The engines are told only when no attempt is on its way from the gate to its decoder. If their
   own pause cannot wait for open requests, one that is to wait does so here.
3. From then on the pause is counted. A pause that does not wait for open requests counts at once.
4. A stream is resumed only if no pause has been counted since its first attempt. We suspend none
   while the gate is closed.
5. While the gate is closed, a failure is no one's fault, unless the pause waits for its request.
6. Once a part of a split request has a decoder, all its parts count as one stream that has begun.
7. A worker that was frozen or cut off can miss a pause. Its attempts of that time then begin anew,
   and its streams of that time are not resumed.
8. A worker that is cut off holds requests too while it finds the engines paused. Afterwards it
   suspends no stream, since it will count that pause once it is back in touch.

Held requests have places as they do in a queue. They go on by priority, and tenants take turns.
"""

import asyncio
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from pd_proxy.admission.adapter_gate import AdapterGate
from pd_proxy.admission.adapters import Adapter
from pd_proxy.admission.claim import Claim, Wait
from pd_proxy.admission.pause import Pause
from pd_proxy.admission.places import Busy, Places, to_whom
from pd_proxy.admission.queue import Queue
from proxy_core.errors import SHUTTING_DOWN, ProxyError, Reason
from registry import clock

_NOT_RESUMED = "the stream is not resumed, since a pause may have changed the weights"
# After a pause, each priority has this long to reach the queues before the next one sets out.
_HEAD_START = 0.02


class Held(Exception):
    """The request has shown its client nothing, and must begin anew after the pause."""


@dataclass(eq=False, slots=True)
class _Holding:
    """A request that waits at the gate."""

    claim: Claim
    outcome: asyncio.Future[ProxyError | None] = field(default_factory=asyncio.Future)

    @property
    def can_give_way(self) -> bool:
        return not self.claim.is_committed


class Gate:
    """One deployment's pause. Requests deal with it only through their `Passage`."""

    def __init__(self, queues: Sequence[Queue], set_mode: Callable[[str], None]) -> None:
        """`set_mode` is told the mode in which the engines are paused, or "" if they run."""
        self.is_closed = False
        self.pause: Pause | None = None  # while a directive keeps it closed
        self.closings = 0  # it rises with each pause that is counted, and all workers agree on it
        self.misses = 0  # how often the engines may have paused without waiting for this worker
        self.adapters = AdapterGate()
        self._queues, self._set_mode = queues, set_mode
        self._on_their_way: set[Passage] = set()
        self._with_parts_to_come: set[Passage] = set()
        self._awaited: set[Passage] = set()
        self._places: Places[_Holding] = Places()
        self._is_shut_down = self._is_counted = False
        self.is_suspected = False  # a pause, of which this worker cannot hear
        self._has_pause_to_count = False

    @property
    def held(self) -> int:
        return len(self._places)

    @property
    def is_clear(self) -> bool:
        """Whether no attempt is on its way to a decoder, or is yet to be waited for."""
        must_wait = self._with_parts_to_come or self._awaited
        return not self._on_their_way and (self._is_counted or not must_wait)

    def count_up_to(self, closings: int) -> None:
        self.closings = max(self.closings, closings)

    def close(self, pause: Pause, is_counted: bool = False) -> None:
        """If it is counted, the caller goes on to `count_up_to`."""
        self.is_closed, self.pause = True, pause.after(self.pause)
        self._is_counted |= is_counted
        # `wait` lets open requests finish, and a suspended stream is one of those.
        for queue in self._queues:
            queue.send_back(
                lambda one: self._is_counted or not one.constraints.began_on, Reason.PAUSE
            )

    def seal(self, pause: Pause) -> None:
        """The engines are about to be told."""
        self.close(pause, is_counted=True)
        self._set_mode(pause.mode)

    def open(self) -> None:
        self._set_mode("")
        self.is_closed, self._is_counted = self.is_suspected, False
        self.pause = None
        self._release()

    def suspect_pause(self, is_suspected: bool) -> None:
        """This worker is cut off, and finds the engines paused; or that has ended."""
        self.is_suspected = is_suspected
        if self.pause:
            return
        self.is_closed = is_suspected
        for queue in self._queues if is_suspected else ():
            queue.send_back(lambda one: not one.constraints.began_on, Reason.PAUSE)
        self._release()

    def set_pause_to_count(self, has_one: bool) -> None:
        """This worker has seen a pause end, and is yet to hear of it; or it is back in touch."""
        self._has_pause_to_count = has_one

    def note_missed_pause(self) -> None:
        self.misses += 1

    def shut_down(self) -> None:
        self._is_shut_down = True
        self.adapters.shut_down()
        while self.is_closed and (tenants := self._places.top_priority()):
            for holding in itertools.chain(*tenants):
                self._turn_away(holding, ProxyError(503, SHUTTING_DOWN))

    async def wait(self, claim: Claim, room: float) -> None:
        """Return once the gate is open. Raises a 429 if others have a better right to the room."""
        claim.note_refused(False)  # another deployment may have refused it
        while self.is_closed:
            if self._is_shut_down:
                raise ProxyError(503, SHUTTING_DOWN)
            if error := await self._hold(_Holding(claim), room):
                raise error
            room = math.inf
        # Otherwise the pause would make every request overdue.
        claim.wait_anew(clock.now())

    async def _hold(self, holding: _Holding, room: float) -> ProxyError | None:
        if holding.can_give_way and (loser := self._places.to_turn_away_for(holding, room)):
            why = f"{self.held} requests are waiting{to_whom(loser, holding)}"
            full = Busy(f"the engines are paused, and {why}")
            self._turn_away(loser, full)
            if loser is holding:
                return full
        self._places.add(holding)
        holding.claim.begin_wait(holding, Wait(partial(self._turn_away, holding)))
        try:
            return await holding.outcome
        finally:
            self._remove(holding)

    def _release(self) -> None:
        if self.is_closed or not (tenants := self._places.top_priority()):
            return
        for queue in self._queues:
            queue.order.shares.keep_debts(clock.now())
        turns = [
            (number / one.claim.weight, one.claim.since, one)
            for holdings in tenants
            for number, one in enumerate(sorted(holdings, key=lambda one: one.claim.since))
        ]
        for *_, holding in sorted(turns, key=lambda turn: turn[:2]):
            self._answer(holding, None)
        if self._places:
            asyncio.get_running_loop().call_later(_HEAD_START, self._release)

    def _turn_away(self, holding: _Holding, error: ProxyError) -> None:
        holding.claim.note_refused()
        self._answer(holding, error)

    def _answer(self, holding: _Holding, outcome: ProxyError | None) -> None:
        self._remove(holding)
        if not holding.outcome.done():  # its client may just have left
            holding.outcome.set_result(outcome)

    def _remove(self, holding: _Holding) -> None:
        self._places.remove(holding)
        holding.claim.end_wait(holding)


class Passage:
    """One request's dealings with the gate. In a `with` block, an attempt is on its way."""

    __slots__ = ("_gate", "_is_bound", "_model", "adapter", "misses", "pauses")

    def __init__(self, gate: Gate, model: str = "") -> None:
        self._model, self.adapter = model, gate.adapters.version(model)
        self.pauses = gate.closings  # those before its attempt, or before its stream's first
        self.misses = gate.misses
        self._gate, self._is_bound = gate, False

    def begin_attempt(self) -> Self:
        if not self._is_bound:
            self.misses = self._gate.misses
        self.check()
        self.pauses = self._gate.closings
        return self

    def check(self, cut: object = "it was waiting to go on") -> None:
        """Raise unless the request may go on. `cut` is how its stream was cut, if it was."""
        self.check_adapter(cut)
        if not self._is_bound:
            if self._gate.is_closed or self.has_missed_a_pause:
                raise Held
        elif not self.may_resume:
            raise ProxyError(503, f"{_NOT_RESUMED}: {cut}")

    def check_adapter(self, cut: object = "it was waiting to go on") -> None:
        if self.has_other_adapter and self._is_bound:
            raise ProxyError(
                503, f"the stream is not resumed, since its adapter has changed: {cut}"
            )
        if self.has_other_adapter:
            raise Held

    def keep_to_adapter(self, version: str | None) -> None:
        self.adapter = version

    @property
    def has_other_adapter(self) -> bool:
        return self.adapter is None or self.adapter != self._gate.adapters.version(self._model)

    @property
    def changed_adapter(self) -> Adapter | None:
        """The record of its model, if that is an adapter which an operator has changed."""
        return self._gate.adapters.by_name.get(self._model) if self.adapter else None

    def note_arrived(self, is_awaited: bool = False) -> None:
        """The attempt's decoder has the request. With `is_awaited`, its pause would not wait."""
        self._gate._on_their_way.discard(self)
        if is_awaited:
            self._gate._awaited.add(self)

    def bind(self, pauses: int, misses: int | None = None) -> None:
        """From now on it can go on only with the weights that there were after so many pauses."""
        self._is_bound, self.pauses = True, pauses
        if misses is not None:
            self.misses = misses

    def note_parts_to_come(self, has_any: bool) -> None:
        if has_any:
            self._gate._with_parts_to_come.add(self)
        else:
            self._gate._with_parts_to_come.discard(self)

    @property
    def has_missed_a_pause(self) -> bool:
        return self._gate.misses != self.misses

    @property
    def may_resume(self) -> bool:
        has_other_weights = self.has_missed_a_pause or self.has_other_adapter
        return self._gate.closings == self.pauses and not has_other_weights

    @property
    def may_suspend(self) -> bool:
        return self.may_resume and not (self._gate.is_closed or self._gate._has_pause_to_count)

    @property
    def excuses_failure(self) -> bool:
        return self._gate.is_closed and not (self._is_bound and self.may_resume)

    def __enter__(self) -> None:
        self._gate._on_their_way.add(self)

    def __exit__(self, *_: object) -> None:
        self._gate._on_their_way.discard(self)
        self._gate._awaited.discard(self)
