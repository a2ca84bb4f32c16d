"""A model of prefillers, each with a prefix cache, that compute one prompt after another."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lockstep_cli.replay.cache import Cache
from lockstep_cli.replay.prompts import Turn
from proxy_core.scheduling.load import EndpointLoad, RankLoad, Reservation
from proxy_core.scheduling.policy import Policy


@dataclass(frozen=True)
class Prefillers:
    count: int
    cache_tokens: int
    tokens_per_second: float


@dataclass(frozen=True)
class PrefillOutcome:
    hit_rate: float  # of prompt tokens
    most_work: float  # of one prefiller, over the mean
    times: list[float]  # from arrival to the end of the prefill


class Prefiller(RankLoad):
    """One prefill rank, as one front door sees it."""

    def __init__(self, engine: "PrefillEngine") -> None:
        super().__init__()
        self.engine = engine
        self.note_kv(engine.cache_tokens, None)


class PrefillEngine:
    def __init__(self, cluster: Prefillers) -> None:
        self.cache_tokens, self.computed = cluster.cache_tokens, 0
        self._cache, self._speed = Cache(cluster.cache_tokens), cluster.tokens_per_second
        self._free_at = 0.0

    def new_load(self) -> EndpointLoad[Prefiller]:
        (load := EndpointLoad[Prefiller]()).set_ranks([Prefiller(self)])
        return load

    def compute(self, turn: Turn, now: float, queues: bool = True) -> float:
        """Return when it will have computed the prompt."""
        self.computed += (lacking := self._cache.take(turn))
        self._free_at = (max(self._free_at, now) if queues else now) + lacking / self._speed
        return self._free_at


def new_engines(cluster: Prefillers) -> list[PrefillEngine]:
    return [PrefillEngine(cluster) for _ in range(cluster.count)]


def run(
    turns: Sequence[Turn], cluster: Prefillers, policy: Policy, on_request: Callable[[], None]
) -> PrefillOutcome:
    """Play the prompts through the prefillers alone."""
    engines = new_engines(cluster)
    endpoints = [engine.new_load() for engine in engines]
    running: list[tuple[float, int, Reservation[Prefiller]]] = []
    times = []
    for number, turn in enumerate(turns):
        now = turn.request.arrival
        while running and running[0][0] <= now:
            heapq.heappop(running)[2].release()
        prefiller = policy.pick(endpoints, turn.demand)
        end = prefiller.engine.compute(turn, now)
        heapq.heappush(running, (end, number, policy.reserve(prefiller, turn.demand)))
        times.append(end - now)
        on_request()
    works = [engine.computed for engine in engines]
    asked = sum(turn.request.prompt_tokens for turn in turns)
    return PrefillOutcome(
        1 - sum(works) / asked if asked else 0.0,
        max(works) * cluster.count / sum(works) if sum(works) else 1.0,
        times,
    )
