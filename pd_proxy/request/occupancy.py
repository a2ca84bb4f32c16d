"""One request's use of a decode slot, which it may be asked to give up.

A stream that has shown output is suspended. A request that has shown nothing starts again. Its
attempt is cancelled for that, so that its legs and its KV end just as if its client had left.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Self

from pd_proxy.admission.preemption import Preemptor
from pd_proxy.request.context import RequestContext
from pd_proxy.request.suspension import Suspension
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import Reason, StartOver
from proxy_core.scheduling.load import Reservation
from registry import clock

MOST_RESTARTS = 3


class Occupancy:
    """Each attempt runs inside a `with` block of `on`."""

    reservation: Reservation[Rank]  # `on` sets these three
    sent_at: float
    has_output: bool
    _task: asyncio.Task[object] | None = None  # the attempt's, while it could be restarted
    _is_restarting = False
    _restarts = 0

    def __init__(
        self, preemptor: Preemptor, request: RequestContext, suspension: Suspension | None
    ) -> None:
        self.claim, self.model = request.claim, request.model
        self._preemptor, self._request, self._suspension = preemptor, request, suspension

    def on(self, reservation: Reservation[Rank]) -> Self:
        self.reservation, self.sent_at, self.has_output = reservation, math.inf, False
        return self

    def __enter__(self) -> None:
        self._task = asyncio.current_task()
        self._preemptor.add(self)

    def note_sent(self) -> None:
        self.sent_at = clock.now()
        self._preemptor.note_sent(self)

    def note_output(self) -> None:
        self.has_output, self._task = True, None
        if self._suspension:
            self._suspension.note_running()

    def __exit__(self, kind: object, *_: object) -> None:
        self._preemptor.remove(self)
        task, self._task = self._task, None
        was_restarting, self._is_restarting = self._is_restarting, False
        # The client may have left in the same turn.
        if was_restarting and task and not task.uncancel() and kind is asyncio.CancelledError:
            if not self._request.has_streamed:
                self._request.work.forget()
            raise StartOver(Reason.DISPLACED) from None

    def is_stalled(self, now: float) -> bool:
        return bool(self.has_output and self._suspension and self._suspension.is_stalled(now))

    def may_give_way(self, now: float) -> bool:
        if self.has_output:
            return self._suspension is not None and self._suspension.is_worth_asking(now)
        return self._restarts < MOST_RESTARTS and self._request.passage.may_suspend

    async def give_way(self, why: str, is_still_wanted: Callable[[], bool]) -> bool:
        if self.has_output:
            rank, suspension = self.reservation.rank, self._suspension
            return suspension is not None and await suspension.suspend(rank, why, is_still_wanted)
        if not (self._task and self.may_give_way(clock.now()) and is_still_wanted()):
            return False
        self._restarts, self._is_restarting = self._restarts + 1, True
        constraints = self._request.constraints._replace(is_suspended=True)
        if self._restarts == MOST_RESTARTS and not self._suspension:
            constraints = constraints._replace(keeps_slot=True)
        self._request.constrain(constraints)
        self.claim.wait_anew(clock.now())
        self._task.cancel(Reason.DISPLACED)  # the hand-off then frees its seat in a hurry
        return True
