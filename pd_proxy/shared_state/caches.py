"""Sharing what each rank has cached, and the rest that routing learns from requests. No I/O.

cache_news.py has the rules for these events. One counts only if it was made after we last forgot
its rank's cache, so nothing is believed from before a restart or a reset.
"""

import functools
import math
from typing import NamedTuple

from msgspec import Struct

from pd_proxy.doors.doors import TICK, Doors
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Topic
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import DeploymentState
from pd_proxy.fleet.traffic_split import Conversation
from pd_proxy.scheduling.cache_news import Cached, CacheNews, apply
from pd_proxy.scheduling.prefix_cache import Added, PrefixIndex
from pd_proxy.scheduling.timings import Lesson
from pd_proxy.shared_state.clocks import Clocks
from pd_proxy.shared_state.secret_topic import SecretTopic
from proxy_core.endpoints.endpoint import Rank, ranks_of
from proxy_core.endpoints.pool import Pool
from registry import clock

TOPIC = "caches"
_LACKING = Topic("caches lacking", list[int])  # the numbers of events that could not be read
_DIRECTORY_LIFE = 1.0


class Place(NamedTuple):
    """A rank, and what knows of its cache."""

    rank: Rank
    pool: Pool
    caches: PrefixIndex
    ranks_in_pool: int


class Directory:
    """Finds ranks by the names that they have in every worker."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._places: dict[str, Place] = {}
        self._made_at = -math.inf

    def find(self, name: str, now: float) -> Place | None:
        place = self._places.get(name)
        if now < self._made_at + (_DIRECTORY_LIFE if place else TICK):
            return place
        return self.look_again(now).get(name)

    def look_again(self, now: float) -> dict[str, Place]:
        self._places, self._made_at = {}, now
        for state in self._fleet.states.values():
            for queue, index in zip(state.summed.queues, _indexes(state), strict=True):
                ranks = ranks_of(queue.pool.endpoints.values())
                for rank in ranks:
                    self._places[rank.shared_name] = Place(rank, queue.pool, index, len(ranks))
        return self._places


class News(Struct, array_like=True):
    cached: list[Cached] = []
    conversations: list[Conversation] = []
    lessons: list[tuple[str, Lesson]] = []  # with the deployment's name


_NO_NEWS = News()


class Caches:
    """Gathers our own events for each tick, and applies those of others."""

    def __init__(self, doors: Doors, fleet: Fleet, clocks: Clocks) -> None:
        self.directory = Directory(fleet)
        self._doors, self._fleet, self._clocks = doors, fleet, clocks
        self._news, self._unsent, self._has_hurried = CacheNews(), News(), False
        self._topic = SecretTopic(doors, TOPIC, News, self._hear_news)
        doors.listen(_LACKING, self._retell)
        doors.before_each_tick(self._send_news)
        fleet.sharing.split.set_listener(self._tell_conversation)

    def _tell_cached(self, added: Added) -> None:
        assert isinstance(added.rank, Rank)
        self._unsent.cached.append(self._news.tell(added.rank.shared_name, added, clock.now()))
        if not added.has_continued:
            self._hurry()

    def _tell_conversation(self, conversation: Conversation, has_stayed: bool) -> None:
        self._unsent.conversations.append(conversation)
        if not has_stayed:
            self._hurry()

    def _tell_lesson(self, deployment: str, lesson: Lesson) -> None:
        if self._news.lessons.take(clock.now()):
            self._unsent.lessons.append((deployment, lesson))

    def _hurry(self) -> None:
        if not self._has_hurried and self._news.hurries.take(clock.now()):
            self._has_hurried = True
            self._doors.hurry()

    def _send_news(self) -> None:
        # A reload can add a deployment, or change its policy, at any time.
        for state in self._fleet.states.values():
            for index in _indexes(state):
                index.set_listener(self._tell_cached)
            is_auto = state.summed.decoders.policy.weighs_local_prefill
            tell_lesson = functools.partial(self._tell_lesson, state.name)
            state.local.timings.set_listener(tell_lesson if is_auto else None)
        if self._unsent != _NO_NEWS:
            self._topic.send(self._unsent)
            self._unsent = News()
        self._has_hurried = False

    def _hear_news(self, worker: Worker, news: News) -> None:
        now, lacking = clock.now(), []
        offset, read, find = self._clocks.offset(worker), self._news.read, self.directory.find
        for event in news.cached:
            if not (demand := read(event)):
                lacking.append(event.number)
            elif place := find(event.rank, now):
                rank, pool, index, ranks = place
                if event.at + offset > rank.cache_epoch.began:
                    apply(event, demand, rank, pool.policy, index, ranks)
        if lacking:
            self._doors.send(_LACKING, lacking, worker.id)
            self._hurry()
        for conversation in news.conversations:
            self._fleet.sharing.split.note(*conversation)
        for name, lesson in news.lessons:
            if state := self._fleet.states.get(name):
                state.local.timings.learn(lesson)

    def _retell(self, worker: Worker, numbers: list[int]) -> None:
        if events := list(filter(None, map(self._news.retell, numbers))):
            self._unsent.cached += events
            self._hurry()


def _indexes(state: DeploymentState) -> tuple[PrefixIndex, PrefixIndex]:
    return state.summed.prefiller_caches, state.summed.decoder_caches
