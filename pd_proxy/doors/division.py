"""How much of one limit each worker should hold. No I/O.

Every worker works this out for itself, from the same facts, and so comes to the same answer. Slots
are handed out in this order, for as long as they last:

1. Those that are in use.
2. Those that requests wait for, the oldest request's worker first.
3. One for each door that has none, so that it can serve if it is cut off.
4. What each worker has needed lately, and some more.
5. Each worker's even share.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec import Struct

from pd_proxy.doors.messages import door_id_in


class Stake(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One worker's part in one limit."""

    limit: int = 0  # by its own config; with 0 it takes no part
    held: int = 0  # the slots that no one else may count on
    desired: int = 0  # by rule 4
    used: int = 0
    asked: int = 0  # by requests that wait
    asked_at: int = 0  # by the oldest of them, on a logical clock

    @property
    def needed(self) -> int:
        return self.used + self.asked


NO_STAKE = Stake()


class Place(NamedTuple):
    """Where a worker stands among the doors, and among its siblings."""

    door: int
    doors: int
    worker: int
    workers: int

    def even_share(self, limit: int, turn: int) -> int:
        """`turn` says who gets the remainder. The shares of all places add up to the limit."""
        of_door = (limit + (self.door + turn) % self.doors) // self.doors
        return (of_door + (self.worker + turn // self.doors) % self.workers) // self.workers


def places_of(workers: Collection[str]) -> dict[str, Place]:
    doors: dict[str, list[str]] = {}
    for worker in sorted(workers):
        doors.setdefault(door_id_in(worker), []).append(worker)
    return {
        worker: Place(door, len(doors), position, len(siblings))
        for door, siblings in enumerate(doors.values())
        for position, worker in enumerate(siblings)
    }


def desire_for(peak: int, limit: int) -> int:
    return min(limit, peak + peak // 2)


def divide(
    slots: int, stakes: Mapping[str, Stake], even: Mapping[str, int], turn: int
) -> Mapping[str, int]:
    """Divide them among the workers in `even`, which has their even shares in the order of ids."""
    is_enough = all(max(one.desired, one.needed) <= even[worker] for worker, one in stakes.items())
    if is_enough and sum(even.values()) <= slots:
        return even
    shares = dict.fromkeys(even, 0) | {worker: stake.used for worker, stake in stakes.items()}
    left = slots - sum(shares.values())
    asking = [(stake.asked_at, worker) for worker, stake in stakes.items() if stake.asked]
    for _, worker in sorted(asking):
        shares[worker] += (more := max(0, min(left, stakes[worker].asked)))
        left -= more
    desired = {worker: stakes.get(worker, NO_STAKE).desired for worker in even}
    if left > 0:
        left = _top_up(shares, _one_for_each_door(shares, desired, even), left, turn)
    for targets in desired, even:
        if left > 0:
            left = _top_up(shares, targets, left, turn)
    return shares


def _one_for_each_door(
    shares: Mapping[str, int], desired: Mapping[str, int], even: Mapping[str, int]
) -> dict[str, int]:
    """Where the limit is below the number of doors, only those with an even share get one."""
    keenest: dict[str, tuple[int, int, int, str]] = {}
    entitled = set()
    for worker, share in shares.items():
        door, keenness = door_id_in(worker), (share, desired[worker], even[worker], worker)
        keenest[door] = max(keenness, keenest.get(door, keenness))
        if even[worker]:
            entitled.add(door)
    return {keenness[-1]: 1 for door, keenness in keenest.items() if door in entitled}


def _top_up(shares: dict[str, int], targets: Mapping[str, int], left: int, turn: int) -> int:
    """Raise the shares to the targets, or by the same part of the way. Return what is left."""
    gaps = {one: gap for one, target in targets.items() if (gap := target - shares[one]) > 0}
    if (total := sum(gaps.values())) <= left:
        shares |= {worker: targets[worker] for worker in gaps}
        return left - total
    carry = turn % total
    for worker, gap in gaps.items():
        more, carry = divmod(carry + gap * left, total)
        shares[worker] += more
    return 0
