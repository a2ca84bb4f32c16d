"""A model of decode groups behind a front door. Each step waits for the group's heaviest rank."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import add

from lockstep_cli.replay.trace import Request
from pd_proxy.scheduling.line import Waiter, next_admitted
from proxy_core.scheduling.load import EndpointLoad, RankLoad, Reservation
from proxy_core.scheduling.policy import Demand, Policy, with_room
from proxy_core.upstream import TICK
from proxy_core.vllm.gauges import NEARLY_FULL


@dataclass(frozen=True)
class Decoders:
    groups: int
    ranks: int
    step_time: float
    time_per_token: float  # of context, on the heaviest rank
    kv_capacity: float = math.inf  # tokens, on each rank
    slots: int = 0  # as --max-per-rank


@dataclass(frozen=True)
class DecodeOutcome:
    mean_tpot: float  # over all tokens
    idle_share: float  # of ranks' time in steps, spent waiting for the heaviest
    tpots: list[float]  # of each request, in rising order
    waits: list[float]  # for a slot or for KV, in rising order


class _Rank(RankLoad):
    """A decode rank, which knows its place in the model."""

    def __init__(self, group: int, position: int) -> None:
        super().__init__()
        self.group, self.position = group, position


@dataclass(eq=False, slots=True)
class _Stream(Waiter):
    request: Request = field(kw_only=True)
    reservation: Reservation[_Rank] = field(init=False)
    rank: int = 0
    first_step: int = 0
    began: float = 0.0


class _Group:
    """Ranks that step together, and the streams on them."""

    def __init__(self, number: int, cluster: Decoders) -> None:
        self.load = EndpointLoad[_Rank](cluster.slots)
        self.load.set_ranks([_Rank(number, rank) for rank in range(cluster.ranks)])
        for rank in self.load.ranks:
            rank.set_ceiling(NEARLY_FULL * cluster.kv_capacity)
        self.is_stepping = False
        self.steps = 0
        self.context, self.streams = [0] * cluster.ranks, [0] * cluster.ranks
        self.arrived: dict[int, deque[_Stream]] = {}  # by rank
        self.running: dict[int, list[_Stream]] = defaultdict(list)  # by the step that they end in

    def take_in(self, capacity: float, now: float) -> None:
        for rank, line in list(self.arrived.items()):
            while line and (
                not self.streams[rank]
                or self.context[rank] + line[0].request.prompt_tokens <= capacity
            ):
                stream = line.popleft()
                stream.first_step, stream.began = self.steps, now
                self.context[rank] += stream.request.prompt_tokens
                self.streams[rank] += 1
                self.running[self.steps + _steps_of(stream)].append(stream)
            if not line:
                del self.arrived[rank]

    def finish_step(self) -> Sequence[_Stream]:
        self.steps += 1
        self.context = list(map(add, self.context, self.streams))
        for stream in (ended := self.running.pop(self.steps, ())):
            self.context[stream.rank] -= stream.request.prompt_tokens + _steps_of(stream)
            self.streams[stream.rank] -= 1
        return ended

    def update_load(self) -> None:
        for streams in self.running.values():
            for stream in streams:
                context = stream.request.prompt_tokens + self.steps - stream.first_step
                stream.reservation.grow(context - stream.reservation.tokens)


class DecodeModel:
    """Plays requests through a policy and the groups, in simulated time."""

    def __init__(self, cluster: Decoders, policy: Policy, patience: float) -> None:
        self._cluster, self._policy, self._patience = cluster, policy, patience
        self._groups = [_Group(number, cluster) for number in range(cluster.groups)]
        self._endpoints = [group.load for group in self._groups]
        self._line: deque[_Stream] = deque()
        self._step_ends: list[tuple[float, int]] = []
        self._next_tick = self._in_steps = self._idle = self._decoding = 0.0
        self._tokens = 0
        self._tpots: list[float] = []
        self._waits: list[float] = []

    def run(self, requests: Sequence[Request], on_request: Callable[[], None]) -> DecodeOutcome:
        for request in requests:
            now = request.arrival
            self._step_until(now)
            demand = Demand(request.prompt_tokens)
            self._line.append(_Stream(demand, now + self._patience, request=request))
            self._admit(now)
            on_request()
        self._step_until(math.inf)
        return DecodeOutcome(
            self._decoding / self._tokens,
            self._idle / self._in_steps,
            sorted(self._tpots),
            sorted(self._waits),
        )

    def _admit(self, now: float) -> None:
        while self._line and (endpoints := with_room(self._endpoints)):
            if now >= self._next_tick:
                # As in a proxy, the load lags behind the tokens by up to a tick.
                self._next_tick = (now // TICK + 1) * TICK
                for group in self._groups:
                    group.update_load()
                continue
            stream = next_admitted(self._policy, endpoints, self._line, now)
            self._line.remove(stream)
            rank = self._policy.pick(endpoints, stream.demand)
            stream.reservation = self._policy.reserve(rank, stream.demand)
            number, stream.rank = rank.group, rank.position
            group = self._groups[number]
            group.arrived.setdefault(stream.rank, deque()).append(stream)
            if not group.is_stepping:
                self._begin_step(number, now)

    def _step_until(self, end: float) -> None:
        while self._step_ends and self._step_ends[0][0] <= end:
            now, number = heapq.heappop(self._step_ends)
            if ended := self._groups[number].finish_step():
                for stream in ended:
                    self._finish(stream, now)
                self._admit(now)
            self._begin_step(number, now)

    def _begin_step(self, number: int, now: float) -> None:
        cluster, group = self._cluster, self._groups[number]
        if group.arrived:
            group.take_in(cluster.kv_capacity, now)
        group.is_stepping = bool(group.running)
        if group.is_stepping:
            heaviest = max(group.context)
            duration = cluster.step_time + cluster.time_per_token * heaviest
            self._in_steps += duration
            self._idle += cluster.time_per_token * (heaviest - sum(group.context) / cluster.ranks)
            heapq.heappush(self._step_ends, (now + duration, number))

    def _finish(self, stream: _Stream, now: float) -> None:
        stream.reservation.release()
        self._decoding += now - stream.began
        self._tokens += _steps_of(stream)
        self._tpots.append((now - stream.began) / _steps_of(stream))
        self._waits.append(stream.began - stream.request.arrival)


def _steps_of(stream: _Stream) -> int:
    return max(1, stream.request.output_tokens)
