"""Giving a worker that has just started what an older one knows of the caches. No I/O.

It asks for each rank once it finds that rank up, since its own first probe would void the answer.
It asks for one page at a time, so that neither of the two is held up for more than a moment.
"""

import itertools
import math
from array import array

from msgspec import Struct

from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Topic
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.traffic_split import Conversation
from pd_proxy.scheduling.prefix import Prefix
from pd_proxy.scheduling.prefix_cache import Stretch
from pd_proxy.scheduling.timings import Learnt
from pd_proxy.shared_state.caches import Directory, Place
from pd_proxy.shared_state.clocks import Clocks
from pd_proxy.shared_state.secret_topic import SecretTopic
from proxy_core.scheduling.load import CacheEpoch
from registry import clock

# Members have sent a heartbeat by then. A rank that comes up later has probably just started.
_ASK_FOR = 20.0
_PATIENCE = 1.0
_RANKS_ASKED, _CONVERSATIONS_ON_A_PAGE = 64, 4096
# A page ends with the rank that fills it, and one rank gives at most as much: about 100 prompts of
# 100,000 tokens, or 1,000 short ones.
_HASHES_ON_A_PAGE, _HASHES_IN_A_STRETCH = 2**15, 32
_REST = 0.5  # between two looks for ranks that have come up


class _Question(Struct, array_like=True):
    number: int
    ranks: list[str]
    conversations_from: int | None


class _Cache(Struct, array_like=True):
    stretches: list[tuple[int, bytes, int, float]]
    lead: float | None  # in past work


class _Page(Struct, array_like=True):
    number: int
    caches: dict[str, _Cache | None]  # None for a rank that is unknown
    conversations: list[Conversation]
    timings: dict[str, Learnt]  # by deployment, and only with the first conversations


_QUESTION = Topic("briefing question", _Question)


class Briefing:
    """Asks while this worker is new, and answers always."""

    def __init__(self, doors: Doors, fleet: Fleet, directory: Directory, clocks: Clocks) -> None:
        self._doors, self._directory, self._clocks = doors, directory, clocks
        self._states, self._split = fleet.states, fleet.sharing.split
        self._until, self._number, self._due_at = math.inf, 0, -math.inf
        self._asked: dict[str, CacheEpoch] = {}
        self._done: set[str] = set()
        self._conversations_from: int | None = 0
        self._unanswered, self._is_asking = 0, False
        self._pages = SecretTopic(doors, "briefing page", _Page, self._take_in)
        doors.listen(_QUESTION, self._answer)
        doors.before_each_tick(self._ask)

    def _ask(self) -> None:
        if not self._due_at <= (now := clock.now()) < self._until:
            return
        if not (others := self._clocks.oldest_first()):
            # Whoever comes after us knows no more than we do.
            self._until = now if self._doors.view.number_back else math.inf
            return
        self._until = min(self._until, now + _ASK_FOR)
        self._unanswered += self._is_asking
        wanted = (
            (name, rank.cache_epoch)
            for name, (rank, *_) in self._directory.look_again(now).items()
            if name not in self._done and rank.endpoint.lifecycle.is_up
        )
        self._asked = dict(itertools.islice(wanted, _RANKS_ASKED))
        self._is_asking = bool(self._asked) or self._conversations_from is not None
        self._due_at = now + (_PATIENCE if self._is_asking else _REST)
        if self._is_asking:
            self._number += 1
            question = _Question(self._number, list(self._asked), self._conversations_from)
            self._doors.send(_QUESTION, question, others[self._unanswered % len(others)].id)

    def _answer(self, worker: Worker, question: _Question) -> None:
        page, now, room = _Page(question.number, {}, [], {}), clock.now(), _HASHES_ON_A_PAGE
        if (start := question.conversations_from) is not None:
            stop = start + _CONVERSATIONS_ON_A_PAGE
            page.conversations += itertools.islice(self._split.latest(), start, stop)
        if start == 0:
            page.timings = {name: one.local.timings.learnt() for name, one in self._states.items()}
        for name in question.ranks:
            page.caches[name] = None
            if place := self._directory.find(name, now):
                page.caches[name], size = _cache_of(place)
                if (room := room - size) <= 0:
                    break
        self._pages.send(page, worker.id)
        self._doors.hurry()

    def _take_in(self, worker: Worker, page: _Page) -> None:
        if page.number != self._number:
            return
        now = clock.now()
        for name, cache in page.caches.items():
            self._done.add(name)
            place = self._directory.find(name, now)
            if cache and place and place.rank.cache_epoch is self._asked.get(name):
                _take_over(place, cache)
        for name in page.timings.keys() & self._states.keys():
            self._states[name].local.timings.take_over(page.timings[name])
        self._split.take_over(page.conversations)
        if (
            self._conversations_from is not None
            and len(page.conversations) == _CONVERSATIONS_ON_A_PAGE
        ):
            self._conversations_from += _CONVERSATIONS_ON_A_PAGE
        else:
            self._conversations_from = None
        self._due_at, self._is_asking = -math.inf, False
        self._doors.hurry()


def _cache_of(place: Place) -> tuple[_Cache, int]:
    """Return the most recently used part of it, and its size in hashes."""
    rank, policy, size = place.rank, place.pool.policy, 0
    cache = _Cache([], policy.lead_of(rank) if isinstance(policy, Prefix) else None)
    for start, hashes, prompt_size, rate in place.caches.stretches(rank):
        cache.stretches.append((start, array("Q", hashes).tobytes(), prompt_size, rate))
        if (size := size + len(hashes) + _HASHES_IN_A_STRETCH) >= _HASHES_ON_A_PAGE:
            break
    return cache, size


def _take_over(place: Place, cache: _Cache) -> None:
    stretches = [
        Stretch(at, array("Q", data), size, rate) for at, data, size, rate in cache.stretches
    ]
    if stretches:
        place.caches.take_over(place.rank, stretches)
    if isinstance(policy := place.pool.policy, Prefix) and cache.lead is not None:
        policy.set_lead(place.rank, cache.lead)
