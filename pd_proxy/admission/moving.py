"""Moving the streams of a drained decoder, a few at a time.

All at once, they would stall the other streams, and each would be silent while the prefillers
worked through the rest. So a stream runs on until its turn comes.
"""

import asyncio
import itertools
from collections.abc import Callable
from typing import NamedTuple

from pd_proxy.admission.preemption import Preemptor
from pd_proxy.admission.seating import Occupant
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.pool import Pool
from registry import clock

_MOST_TOKENS_UNDER_WAY = 800_000
_MOST_IN_A_TICK = 8
_TICK = 0.02
# After this long a stream holds up no others. It may have ended, or be waiting for a slot.
_LONGEST_MOVE = 5.0


class _Move(NamedTuple):
    tokens: int
    counts_until: float


class Mover:
    """Carries out `drain --move` for one deployment."""

    def __init__(self, preemptor: Preemptor, decoders: Pool) -> None:
        self._preemptor, self._decoders = preemptor, decoders
        self._due: dict[Occupant, Callable[[Rank], bool]] = {}  # in the order of their turns
        self._under_way: dict[Occupant, _Move] = {}
        self._ticker: asyncio.TimerHandle | None = None

    def move(self, is_leaving: Callable[[Rank], bool]) -> None:
        """Have each stream on those ranks continue elsewhere, if it can when its turn comes."""
        for stream in self._preemptor.streams():
            if is_leaving(stream.reservation.rank):
                self._due[stream] = is_leaving
        if not self._ticker:
            self._tick()

    def _tick(self) -> None:
        now, running = clock.now(), set(self._preemptor.streams())
        self._due = {one: test for one, test in self._due.items() if one in running}
        self._under_way = {
            one: move
            for one, move in self._under_way.items()
            if one not in running and now < move.counts_until
        }
        tokens = sum(move.tokens for move in self._under_way.values())
        for stream in list(itertools.islice(self._due, _MOST_IN_A_TICK)):
            if tokens >= _MOST_TOKENS_UNDER_WAY:
                break
            if self._has_a_place_to_go(stream, self._due.pop(stream)):
                self._preemptor.ask(stream, "its decoder was drained", lambda: True)
                self._under_way[stream] = _Move(stream.reservation.tokens, now + _LONGEST_MOVE)
                tokens += stream.reservation.tokens
        self._ticker = None
        if self._due or self._under_way:
            self._ticker = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _has_a_place_to_go(self, stream: Occupant, is_leaving: Callable[[Rank], bool]) -> bool:
        ranks = self._decoders.eligible_ranks(stream.model)
        # The drain may have been undone meanwhile.
        return stream.reservation.rank not in ranks and not all(map(is_leaving, ranks))
