"""The list of the front doors, and what is wrong between them. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec import Struct

from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Part
from pd_proxy.doors.touch import Touch
from pd_proxy.doors.view import View
from pd_proxy.report.figures import WorkerFigures, member_key
from pd_proxy.report.findings import FAULT, WARNING
from proxy_core.endpoints.pool import Pool
from proxy_core.observe.recent import summary
from proxy_core.status import DoorStatus, Finding, MemberStatus, StoreStatus

# Those that need no question to another door, and so are also in the metrics.
DOOR_KINDS = "store", "door_lost", "config", "cluster_key", "release", "worker", "unshared"
# A lost door may come back under another name, so a finding reports it only for this long.
REPORTED_FOR = 600.0
_STRANGERS_REPORTED_FOR = 30.0

# The names of the settings that differ from ours, by another worker's digest of them all.
Differences = Mapping[bytes, list[str]]


class Outline(Struct, frozen=True, array_like=True):
    """The little that a worker always tells the others for the status."""

    settings: bytes  # one digest of them all
    is_draining: bool
    is_replacement: bool  # only in its first ten minutes


class Roll(Part[Outline]):
    """Knows each live worker's outline."""

    name, schema = "outline", Outline

    def __init__(self, view: View, own: Callable[[float], Outline]) -> None:
        self._view, self._own = view, own
        self._heard: dict[Worker, Outline] = {}

    def say(self, now: float) -> Outline:
        return self._own(now)

    def hear(self, worker: Worker, said: Outline, now: float) -> None:
        self._heard[worker] = said

    def forget(self, worker: Worker, has_left: bool, now: float) -> None:
        self._heard.pop(worker, None)

    def _outlines(self, now: float) -> dict[Worker, Outline]:
        return {self._view.me: self._own(now)} | self._heard

    def doors(
        self,
        figures: Mapping[Worker, WorkerFigures],
        differences: Differences,
        now: float,
    ) -> list[DoorStatus]:
        """`figures` has the workers that have answered."""
        me, outlines, lost = self._view.me, self._outlines(now), self._view.lost(now)
        doors = []
        # One that has answered may have left since.
        for workers in _by_door({me, *self._view.others, *lost, *figures}):
            first, answers = workers[0], [figures[one] for one in workers if one in figures]
            recent = summary([one.recent for one in answers])
            door = DoorStatus(
                name=first.door,
                id=first.door_id,
                this=first.door_id == me.door_id,
                workers=len({one.number for one in workers}),
                answered=len({one.number for one in workers if one in figures}),
                in_flight=sum(one.requests.in_flight for one in answers),
                requests_per_second=recent.requests_per_second,
                loop_lag_ms=recent.loop_lag_ms,
                draining=any(outlines[one].is_draining for one in workers if one in outlines),
                lost=all(one in lost for one in workers),
                differs=_differing(workers, outlines, differences),
            )
            doors.append(door)
        return doors

    def findings(self, differences: Differences, now: float) -> Iterator[Finding]:
        outlines, lost = self._outlines(now), self._view.lost(now)
        live = {one.door_id for one in outlines}
        cure = (
            "look at its process, and at its way to the store. If it still serves, it misses admin "
            "changes, and limits may be exceeded by its share"
        )
        for workers in _by_door(one for one in lost if one.door_id not in live):
            if min(lost[one] for one in workers) < REPORTED_FOR:
                name = workers[0].door
                problem = f"the front door {name} has fallen silent, and these figures lack it"
                yield Finding(WARNING, "door_lost", name, problem, cure)
        ours = outlines[self._view.me].settings
        for workers in _by_door(one for one, said in outlines.items() if said.settings != ours):
            names = ", ".join(_differing(workers, outlines, differences))
            problem = f"{self._who(workers[0])} has other settings than this one"
            cure = "give all front doors the same config, and reload or restart them"
            problem += f": {names}" if names else ""
            yield Finding(WARNING, "config", workers[0].door, problem, cure)
        for workers in _by_door(one for one, said in outlines.items() if said.is_replacement):
            name, numbers = workers[0].door, ", ".join(str(one.number) for one in workers)
            problem = f"the front door {name} has replaced a worker that died (number {numbers})"
            yield Finding(WARNING, "worker", name, problem, "look at that front door's log")

    def of_views(
        self, members: list[MemberStatus], figures: Mapping[Worker, WorkerFigures]
    ) -> Iterator[Finding]:
        """Name the members that serve for some workers, and not for others."""
        ours = {member_key(member): member.state for member in members}
        seen = defaultdict[tuple[str, str, str], set[str]](set)
        for worker, its in figures.items():
            theirs = {member.key: member.state for member in its.members}
            for key in ours.keys() | theirs.keys():
                here, there = ours.get(key, "absent"), theirs.get(key, "absent")
                if (here == "up") != (there == "up"):
                    seen[key[-1], here, there].add(self._who(worker))
        cure = "look at the network between that member and each front door"
        for (member, here, there), who in sorted(seen.items()):
            problem = f"it is {here} here, but {there} for {' and '.join(sorted(who))}"
            yield Finding(WARNING, "view", member, problem, cure)

    def _who(self, worker: Worker) -> str:
        is_sibling = worker.door_id == self._view.me.door_id
        return (
            "another worker of this front door" if is_sibling else f"the front door {worker.door}"
        )


def _differing(
    workers: list[Worker], outlines: Mapping[Worker, Outline], differences: Differences
) -> list[str]:
    digests = (outlines[one].settings for one in workers if one in outlines)
    return sorted({name for digest in digests for name in differences.get(digest, ())})


def _by_door(workers: Iterable[Worker]) -> list[list[Worker]]:
    doors = defaultdict[str, list[Worker]](list)
    for worker in sorted(workers, key=lambda one: (one.door, one.number)):
        doors[worker.door_id].append(worker)
    return list(doors.values())


def of_the_store(store: StoreStatus | None, touch: Touch) -> Iterator[Finding]:
    if store and not store.reachable:
        effect = "Requests go on within the limits, but admin changes are refused"
        if touch is Touch.STARTING:
            effect = "Requests and admin changes are refused until it has been read once"
        problem = f"{store.error}. {effect}"
        cure = "look at the store, and at the network between it and this front door"
        yield Finding(FAULT, "store", "", problem, cure)


def of_strangers(heard_at: Mapping[str, float], now: float) -> Iterator[Finding]:
    """`heard_at` says when each kind of unreadable message last came."""
    kinds = {kind for kind, at in heard_at.items() if at > now - _STRANGERS_REPORTED_FOR}
    if "key" in kinds:
        problem = "the store carries messages that are signed with another --cluster-key"
        cure = "give all front doors one key, or give another service a database of its own"
        yield Finding(WARNING, "cluster_key", "", problem, cure)
    if kinds - {"key"}:
        problem = "the store carries messages in a format that this release cannot read"
        yield Finding(WARNING, "release", "", problem, "finish upgrading the front doors")


def of_gaps(doors: Iterable[DoorStatus]) -> Iterator[Finding]:
    for door in doors:
        if door.answered < door.workers and not door.lost:
            part = f"{door.workers - door.answered} of the {door.workers} workers of "
            problem = (
                f"these figures lack {part if door.answered else ''}the front door {door.name}, "
                "from which no answer came in time"
            )
            yield Finding(WARNING, "no_answer", door.name, problem, "")


def of_other_senders(decoders: Pool) -> Iterator[Finding]:
    """A DP proxy reports who has sent its open requests. A client that calls it has no name."""
    known = {"", *decoders.counted_senders}
    problem = "it also has requests from a PD proxy that shares no state with this one"
    cure = "give both the same --shared-state, or else limits, priorities and pauses hold apart"
    for node in decoders.endpoints.values():
        if any(report.by_sender.keys() - known for report in node.load_reports.values()):
            yield Finding(WARNING, "unshared", str(node.address), problem, cure)
