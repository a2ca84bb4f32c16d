"""A model of a decode group. Each step waits for the heaviest rank, and for any local prefill."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import add

from lockstep_cli.replay.cache import Cache
from lockstep_cli.replay.clock import Clock
from lockstep_cli.replay.prompts import Turn
from proxy_core.family.gauges import NEARLY_FULL
from proxy_core.scheduling.load import EndpointLoad, RankLoad, Reservation


@dataclass(frozen=True)
class Decoders:
    groups: int
    ranks: int
    step_time: float
    time_per_token: float  # of context, on the heaviest rank
    cache_tokens: int
    tokens_per_second: float  # in a local prefill
    kv_capacity: float = math.inf  # tokens, on each rank
    slots: int = 0  # as --max-per-rank


class DecodeRank(RankLoad):
    """One rank of a group, as one front door sees it."""

    def __init__(self, group: "Group", position: int, cache: Cache) -> None:
        super().__init__()
        self.group, self.position, self.cache = group, position, cache


@dataclass(eq=False, slots=True)
class Stream:
    """A request from the moment at which its rank could begin it."""

    turn: Turn
    reservation: Reservation[DecodeRank]
    to_compute: int  # the prompt's tokens that its rank has to compute itself
    on_first_token: Callable[[], None]
    on_end: Callable[["Stream"], None]
    first_step: int = field(init=False)
    waited: float = field(init=False)  # for the step that was under way, and for KV room
    began: float = field(init=False)  # after any local prefill

    @property
    def steps(self) -> int:
        return max(1, self.turn.request.output_tokens)


class Group:
    """Ranks that step together, and the streams on them."""

    def __init__(self, cluster: Decoders, clock: Clock) -> None:
        self._caches = [Cache(cluster.cache_tokens) for _ in range(cluster.ranks)]
        self._loads: list[EndpointLoad[DecodeRank]] = []  # one for each front door
        # The ranks' mean time in steps, and the part of it in which they waited for each other.
        self.time_in_steps = self.idle_time = 0.0
        self._cluster, self._clock = cluster, clock
        self._is_stepping = False
        self._steps = 0
        self._context, self._streams = [0] * cluster.ranks, [0] * cluster.ranks
        self._arrived: dict[int, deque[tuple[Stream, float]]] = {}  # by rank
        self._running: dict[int, list[Stream]] = defaultdict(list)  # by the step that they end in

    def new_load(self) -> EndpointLoad[DecodeRank]:
        self._loads.append(load := EndpointLoad[DecodeRank](self._cluster.slots))
        load.set_ranks([DecodeRank(self, *one) for one in enumerate(self._caches)])
        for rank in load.ranks:
            rank.note_kv(self._cluster.cache_tokens, None)
            rank.set_ceiling(NEARLY_FULL * self._cluster.kv_capacity)
        return load

    def count_slots(self, position: int) -> None:
        """Tell every front door how many of that rank's slots are taken."""
        if self._cluster.slots:
            ranks = [load.ranks[position] for load in self._loads]
            taken = sum([rank.own_sequences for rank in ranks])
            for rank in ranks:
                rank.set_taken(taken)

    def add(self, stream: Stream) -> None:
        line = self._arrived.setdefault(stream.reservation.rank.position, deque())
        line.append((stream, self._clock.now))
        if not self._is_stepping:
            self._begin_step()

    def update_load(self) -> None:
        for streams in self._running.values():
            for stream in streams:
                context = stream.turn.request.prompt_tokens + self._steps - stream.first_step
                stream.reservation.grow(context - stream.reservation.tokens)

    def _begin_step(self) -> None:
        cluster, context = self._cluster, self._context
        new, stall = self._take_in() if self._arrived else ((), 0)
        self._is_stepping = bool(self._running)
        if self._is_stepping:
            heaviest = max(context)
            duration = stall + cluster.step_time + cluster.time_per_token * heaviest
            self.time_in_steps += duration
            self.idle_time += cluster.time_per_token * (heaviest - sum(context) / cluster.ranks)
            self._clock.call_after(duration, self._end_step, new)

    def _take_in(self) -> tuple[list[Stream], float]:
        """Return the streams that join the next step, and how long their prefills hold it up."""
        cluster, now, new, to_compute = self._cluster, self._clock.now, [], [0] * len(self._context)
        for rank, line in list(self._arrived.items()):
            while line:
                stream, since = line[0]
                context = self._context[rank] + stream.turn.request.prompt_tokens
                if self._streams[rank] and context > cluster.kv_capacity:
                    break
                line.popleft()
                stream.first_step, stream.waited = self._steps, now - since
                self._context[rank] = context
                self._streams[rank] += 1
                self._running[self._steps + stream.steps].append(stream)
                to_compute[rank] += stream.to_compute
                new.append(stream)
            if not line:
                del self._arrived[rank]
        stall = max(to_compute) / cluster.tokens_per_second
        self.idle_time += stall - sum(to_compute) / cluster.tokens_per_second / cluster.ranks
        for stream in new:
            stream.began = now + stall
        return new, stall

    def _end_step(self, new: Sequence[Stream]) -> None:
        self._steps += 1
        self._context = list(map(add, self._context, self._streams))
        for stream in new:
            stream.on_first_token()
        for stream in self._running.pop(self._steps, ()):
            rank = stream.reservation.rank.position
            self._context[rank] -= stream.turn.request.prompt_tokens + stream.steps
            self._streams[rank] -= 1
            stream.on_end(stream)
        self._begin_step()
