"""Taking a decode slot from one request for another that waits. These give way, in this order:

1. A request of a lower priority that is only waiting for a prefiller. It loses nothing.
2. With --preempt, a stream whose client has stopped reading, whatever its priority.
3. With --preempt, the stream of the lowest priority that has the fewest tokens to compute again.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Protocol

from pd_proxy.admission.queue import Queue, Waiting
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.errors import Reason
from proxy_core.tasks import spawn

_MOST_AT_ONCE = 32
_MOST_DISPLACEMENTS = 3
# A search that has found no one is not repeated for this long.
_REST = 0.04


class Suspendable(Protocol):
    """A running stream that could be continued later."""

    priority: int
    model: str
    rank: Rank

    @property
    def tokens(self) -> int: ...

    def is_stalled(self, now: float) -> bool: ...

    def has_had_its_run(self, now: float) -> bool:
        """Say whether it has run for long enough since it was last asked to give way."""

    async def suspend(self, is_still_wanted: Callable[[], bool]) -> None:
        """Suspend it if it is sure to continue with the same reply, and if that is still wanted."""


class Preemptor:
    """Knows one deployment's running streams, and chooses which of them give way."""

    def __init__(self, prefillers: Queue, decoders: Queue) -> None:
        self.suspensions = 0
        self._prefillers, self._decoders = prefillers, decoders
        self._suspends_streams = False
        self._streams: defaultdict[int, dict[Suspendable, None]] = defaultdict(dict)  # by priority
        self._asked: dict[Suspendable, asyncio.Task[None]] = {}
        self._stalled: list[Suspendable] = []
        self._stalled_at = -math.inf
        self._found_no_one_at: dict[int, float] = {}  # by the priority for which we searched

    def configure(self, suspends_streams: bool) -> None:
        self._suspends_streams = suspends_streams

    def add(self, stream: Suspendable) -> None:
        self._streams[stream.priority][stream] = None

    def remove(self, stream: Suspendable) -> None:
        del self._streams[stream.priority][stream]
        if task := self._asked.pop(stream, None):
            task.cancel()

    def note_suspension(self) -> None:
        self.suspensions += 1

    def look(self, now: float) -> None:
        on_their_way = len(self._asked)
        for line in self._decoders.order.lines():
            if now < self._found_no_one_at.get(line.priority, -math.inf) + _REST:
                continue
            endpoints = set(self._decoders.suitable(line.constraints))
            for entry, rank in self._waiting_for_prefillers(endpoints, line.priority):
                if not line.entries:
                    break
                if self._decoders.admit_on(rank, above=entry.claim.priority):
                    entry.claim.note_displaced()
                    self._prefillers.send_one_back(entry, Reason.DISPLACED)
            wanted = len(line.entries) - on_their_way
            on_their_way = max(0, -wanted)
            for _ in range(min(wanted, _MOST_AT_ONCE - len(self._asked))):
                if not (stream := self._next_to_give_way(endpoints, line.priority, now)):
                    self._found_no_one_at[line.priority] = now
                    break
                self._ask_to_give_way(stream, now)

    def can_make_room(self, endpoints: list[Endpoint], priority: int, now: float) -> bool:
        if any(stream.priority > priority for stream in self._asked):
            return True
        return any(self._below(set(endpoints), priority, now))

    def move(self, is_leaving: Callable[[Rank], bool]) -> None:
        """Have the streams on some ranks continue elsewhere, as far as they can right now."""
        streams = (one for streams in self._streams.values() for one in streams)
        for stream in [one for one in streams if is_leaving(one.rank) and one not in self._asked]:
            if any(not is_leaving(one) for one in self._decoders.pool.eligible_ranks(stream.model)):
                self._ask(stream, lambda: True)

    def _waiting_for_prefillers(
        self, endpoints: Collection[Endpoint], priority: int
    ) -> Iterator[tuple[Waiting, Rank]]:
        for line in reversed(self._prefillers.order.lines()):
            if line.priority <= priority:
                return
            for entry in list(reversed(line.entries)) if line.constraints.can_start_over else ():
                can_give_way = entry.claim.times_displaced < _MOST_DISPLACEMENTS
                if can_give_way and entry.decoder and entry.decoder.endpoint in endpoints:
                    yield entry, entry.decoder

    def _next_to_give_way(
        self, endpoints: Collection[Endpoint], priority: int, now: float
    ) -> Suspendable | None:
        if self._suspends_streams and now >= self._stalled_at + _REST:
            streams = (one for streams in self._streams.values() for one in streams)
            self._stalled, self._stalled_at = [s for s in streams if s.is_stalled(now)], now
        self._stalled = [one for one in self._stalled if one in self._streams[one.priority]]
        stalled = [
            s for s in self._stalled if s.rank.endpoint in endpoints and s not in self._asked
        ]
        choices = stalled or self._below(endpoints, priority, now)
        return min(choices, key=_loss, default=None)

    def _below(
        self, endpoints: Collection[Endpoint], priority: int, now: float
    ) -> Iterator[Suspendable]:
        for lower, streams in self._streams.items() if self._suspends_streams else ():
            for stream in streams if lower > priority else ():
                is_free = stream.rank.endpoint in endpoints and stream not in self._asked
                if is_free and stream.has_had_its_run(now):
                    yield stream

    def _ask_to_give_way(self, stream: Suspendable, now: float) -> None:
        above = math.inf if stream.is_stalled(now) else stream.priority
        self._ask(stream, lambda: self._decoders.admit_on(stream.rank, above))

    def _ask(self, stream: Suspendable, is_still_wanted: Callable[[], bool]) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            if self._asked.get(stream) is task:
                del self._asked[stream]

        self._asked[stream] = spawn(stream.suspend(is_still_wanted))
        self._asked[stream].add_done_callback(forget)


def _loss(stream: Suspendable) -> tuple[int, bool, int]:
    # Where requests may be waiting inside the engine, one of those would take the freed seat.
    is_overfull = stream.rank.requests > stream.rank.seats.when_full
    return -stream.priority, is_overfull, stream.tokens
