"""Judging from the engines' logs and the clients' notes whether limits and drains have held.

All times are those of this machine's wall clock. An absence is a time in which one door alone
lacked the store. Nothing else excuses an excess.
"""

import math
import time
from dataclasses import dataclass

_TOLERANCE = 0.1
_BUCKETS_TO_JUDGE = 5
# For at least so long after a door has fallen silent, the others count its share as taken.
_UNTIL_GIVEN_UP = 4.5
# An engine hears so much later that a killed process has left, or gets a request that was let in.
_LAG = 0.5


@dataclass
class Asked:
    """One request, as its client saw it."""

    tenant: str
    door: str
    sent: float
    answered: float
    is_served: bool = False


@dataclass(frozen=True)
class Run:
    """The time that one request spent in an engine."""

    tenant: str
    door: str
    sent: float  # by its client
    start: float
    end: float

    @classmethod
    def of(cls, entry, asked):
        end = entry["ended"] - (0 if entry["is_whole"] else _LAG)
        return cls(asked.tenant, asked.door, asked.sent, entry["arrived"], end)


@dataclass
class Drain:
    """From when a drain was answered until the call that undoes it was sent."""

    start: float
    end: float = math.inf


def peak(runs, since=-math.inf, until=math.inf):
    return max((count for at, count in _counts(runs) if since <= at < until), default=0)


def of_slots(runs, limit, absences):
    """A door that the others have given up may go on using its last share, and no more."""
    problems, excused = [], set()
    for absence in absences:
        given_up = absence.start + (_UNTIL_GIVEN_UP if absence.is_clean else 0)
        near = [run for run in runs if absence.start < run.end and run.start < absence.end]
        own = [run for run in near if run.door == absence.door]
        excused.update(run for run in own if run.end > given_up)
        others = [run for run in near if run.door != absence.door]
        share = limit - peak(others, absence.start + _LAG, given_up)
        if (most := peak(own, absence.start + _LAG, absence.mended)) > share:
            when = _clock(absence.start)
            problems.append(f"{absence.door}, cut off at {when}, had {most} for a share of {share}")
    counts = _counts([run for run in runs if run not in excused])
    if over := [(at, count) for at, count in counts if count > limit]:
        at, count = over[0]
        doors = sorted(run.door for run in runs if run.start <= at < run.end)
        problems.append(f"exceeded {len(over)} times, first at {_clock(at)} with {count}: {doors}")
    return problems


def of_drains(runs, drains, absences):
    """Only a door that has been cut off since before a drain can be unaware of it."""
    return [
        f"{run.door} used a drained engine at {_clock(run.start)}"
        for drain in drains
        for run in runs
        if drain.start < run.sent and run.start < drain.end
        if not any(
            one.door == run.door and one.start < drain.start and run.sent < one.end
            for one in absences
        )
    ]


def of_rate(asked, per_minute, absences):
    """Charge a bucket of our own with each request that was served, as late as it can have been."""
    served = sorted(one.answered for one in asked if one.is_served)
    problems, level, last = [], per_minute, min(served, default=0)
    for at in served:
        earned = (at - last) * per_minute / 60
        # A debt is forgiven at the tolerated rate, and at a whole share more in an absence.
        is_absent = any(one.start < at < one.end + _UNTIL_GIVEN_UP for one in absences)
        forgiven = min(max(-level, 0), earned * (_TOLERANCE + is_absent))
        level, last = min(level + earned + forgiven, per_minute) - 1, at
        if level < -_TOLERANCE * per_minute:
            problems.append(f"{-level:.0f} requests too many by {_clock(at)}")
            break
    # What an outage has left in the bucket is served later, so a brief run shows no shortfall.
    wanted = due(asked, per_minute)
    if wanted > _BUCKETS_TO_JUDGE * per_minute and len(served) < (1 - _TOLERANCE) * wanted:
        problems.append(f"only {len(served)} requests were served, of {wanted} that were due")
    return problems


def due(asked, per_minute):
    """Return how many of the answered requests one exact bucket would have let in."""
    times = sorted(one.sent for one in asked if one.answered < math.inf)
    count, level, last = 0, per_minute, min(times, default=0)
    for at in times:
        level, last = min(level + (at - last) * per_minute / 60, per_minute), at
        if level >= 1:
            count, level = count + 1, level - 1
    return count


def _counts(runs):
    """Yield the time of each start, with the number of runs then."""
    count, runs = 0, [run for run in runs if run.start < run.end]
    for at, step in sorted([*((run.start, 1) for run in runs), *((run.end, -1) for run in runs)]):
        count += step
        if step > 0:
            yield at, count


def _clock(at):
    return time.strftime("%X", time.localtime(at))
