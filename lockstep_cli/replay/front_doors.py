"""Modelled front doors. They share state with the product's own merging, at its own pace."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lockstep_cli.replay.clock import Clock
from lockstep_cli.replay.decode import DecodeRank
from lockstep_cli.replay.prefill import Prefiller
from pd_proxy.doors.doors import SHORTEST_GAP, tick_among
from pd_proxy.scheduling.cache_news import Cached, CacheNews, apply
from pd_proxy.scheduling.first_picks import stagger
from pd_proxy.scheduling.matching import Constraints
from pd_proxy.scheduling.placement import Placer
from pd_proxy.scheduling.policies import new_policy
from pd_proxy.scheduling.prefix_cache import Added, PrefixIndex
from pd_proxy.scheduling.timings import Lesson, Timings
from pd_proxy.shared_state.load_sums import Figures, LoadSums
from proxy_core.scheduling.load import EndpointLoad, RankLoad
from proxy_core.scheduling.policy import Policy

# Through the store, from one door to the others.
_TRANSIT = 0.001


@dataclass(frozen=True)
class Role:
    """The prefillers or the decoders, as a `Placer` sees them."""

    policy: Policy
    endpoints: Sequence[EndpointLoad[Any]]
    waiting: int = 0

    def __len__(self) -> int:
        return self.waiting

    def loads(self, constraints: Constraints) -> Sequence[EndpointLoad[Any]]:
        return self.endpoints

    def backlog(self, model: str) -> float:
        return 0


class FrontDoor:
    """A front door that runs alone. It has a `RankLoad` of its own for each engine."""

    def __init__(
        self,
        policies: tuple[str, str],
        prefillers: Sequence[EndpointLoad[Prefiller]],
        decoders: Sequence[EndpointLoad[DecodeRank]],
    ) -> None:
        self.prefillers, self.decoders, self.timings = prefillers, decoders, Timings()
        self.indexes = PrefixIndex(), PrefixIndex()
        self.prefill_policy = new_policy(policies[0], self.timings, self.indexes[0])
        self.policy = new_policy(policies[1], self.timings, self.indexes[1])
        self.roles = Role(self.prefill_policy, prefillers), Role(self.policy, decoders)
        self.placer = Placer(*self.roles, self.timings, self.indexes[1])

    def note_load(self) -> None:
        """Its own load has changed."""

    def catch_up(self) -> None:
        """It is about to read the load."""


class SharingDoor(FrontDoor):
    """One of several. To save time, it skips the ticks in which nothing has changed."""

    def join(self, doors: Sequence["SharingDoor"], clock: Clock, draw: random.Random) -> None:
        self._others, self._clock = [one for one in doors if one is not self], clock
        self._id, self._news = str(doors.index(self)), CacheNews()
        self._sums = LoadSums[str](lambda name, load: self._ranks[name].set_load_of_workers(load))
        self._interval = tick_among(len(doors))
        self._spoke_at, self._due_at = -self._interval * draw.random(), math.inf
        self._unsent: list[Cached | Lesson] = []
        self._loads: dict[str, dict[str, Figures]] = {}  # those that have come, by sender
        self.timings.set_listener(self._teach if self.policy.weighs_local_prefill else None)
        self._ranks: dict[str, RankLoad] = {}
        self._pools: dict[str, tuple[Policy, PrefixIndex, int]] = {}
        for role, index in zip(self.roles, self.indexes, strict=True):
            index.set_listener(self._tell)
            stagger(role.endpoints, doors.index(self), len(doors))
            ranks = [rank for endpoint in role.endpoints for rank in endpoint.ranks]
            for rank in ranks:
                self._ranks[name := str(len(self._ranks))] = rank
                self._pools[name] = role.policy, index, len(ranks)
        self._names = {rank: name for name, rank in self._ranks.items()}

    def note_load(self) -> None:
        ticks = (self._clock.now - self._spoke_at) // self._interval + 1
        self._tick_at(self._spoke_at + self._interval * ticks)

    def catch_up(self) -> None:
        for sender, load in self._loads.items():
            self._sums.hear(sender, load)
        self._loads.clear()
        self._sums.pass_on_tokens()

    def _tell(self, added: Added) -> None:
        now = self._clock.now
        self._unsent.append(self._news.tell(self._names[added.rank], added, now))
        if not added.has_continued and self._news.hurries.take(now):
            self._tick_at(max(now, self._spoke_at + SHORTEST_GAP))
        self.note_load()

    def _teach(self, lesson: Lesson) -> None:
        if self._news.lessons.take(self._clock.now):
            self._unsent.append(lesson)
            self.note_load()

    def _tick_at(self, at: float) -> None:
        if at < self._due_at:
            self._due_at = at
            self._clock.call_after(at - self._clock.now, self._tick, at)

    def _tick(self, at: float) -> None:
        if at == self._due_at:
            events, self._unsent, self._spoke_at, self._due_at = self._unsent, [], at, math.inf
            load = {
                name: (rank.own_requests, rank.own_sequences, rank.own_tokens)
                for name, rank in self._ranks.items()
                if rank.own_requests
            }
            self._clock.call_after(_TRANSIT, self._deliver, load, events)

    def _deliver(self, load: dict[str, Figures], events: list[Cached | Lesson]) -> None:
        for door in self._others:
            door._loads[self._id] = load
            for event in events:
                if isinstance(event, Lesson):
                    door.timings.learn(event)
                elif demand := door._news.read(event):
                    apply(event, demand, door._ranks[event.rank], *door._pools[event.rank])
                elif whole := self._news.retell(event.number):
                    self._unsent.append(whole)
                    self.note_load()
