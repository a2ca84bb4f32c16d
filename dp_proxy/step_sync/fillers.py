"""The long idle requests that empty ranks run in `hold` mode. No I/O.

1. While the group has real work, each rank without real work runs a filler.
2. We send the next filler a few steps before the current one ends, so that there is no gap.
3. We abort a filler when its rank gets real work, or when the group's work ends. We also abort
   one that is still open several steps after it should have ended.
4. If a filler fails, its rank gets one-token idle requests for a while, and then a new filler.
"""

from collections.abc import Iterable

from dp_proxy.step_sync.rank_steps import Due, Idle, RankSteps
from registry.address import Address

OVERLAP = 8
_REST_AFTER_FAILURE = 1.0


class Fillers:
    """Tracks each rank's open fillers, and decides which to send and which to abort."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._open: dict[Address, list[Idle]] = {}
        self._retry_at: dict[Address, float] = {}

    def plan(self, ranks: Iterable[RankSteps], wanted: bool, now: float) -> Due:
        before, self._open = self._open, {}
        self._retry_at = {rank: at for rank, at in self._retry_at.items() if at > now}
        send: list[Idle] = []
        drop: list[Idle] = []
        for rank in ranks:
            kept: list[Idle] = []
            if wanted and not rank.busy:
                for filler in before.pop(rank.address, ()):
                    (kept if _steps_left(filler, rank) > -OVERLAP else drop).append(filler)
                runs_out = not kept or _steps_left(kept[-1], rank) <= OVERLAP
                if runs_out and rank.address not in self._retry_at:
                    kept.append(Idle(rank.address, rank.announced + 1, self._tokens))
                    send.append(kept[-1])
                self._open[rank.address] = kept
            rank.note_filler(bool(kept))
        return Due(send, drop + [filler for fillers in before.values() for filler in fillers])

    def ended(self, filler: Idle, answered: bool, now: float) -> None:
        if filler in (fillers := self._open.get(filler.rank, [])):
            fillers.remove(filler)
            if not answered:
                self._retry_at[filler.rank] = now + _REST_AFTER_FAILURE


def _steps_left(filler: Idle, rank: RankSteps) -> int:
    return filler.step + filler.tokens - 1 - rank.announced
