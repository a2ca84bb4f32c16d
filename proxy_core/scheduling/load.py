"""The load on each rank, and the sums over endpoints and groups that policies choose by.

A rank's load has three parts: our own reservations, those of the workers that we share state with,
and what a DP proxy reports of all other senders. Sums are cached until a rank changes, so a
decision looks at each endpoint and not at each rank.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from propcache import cached_property  # that of functools takes a lock, before Python 3.12

from proxy_core.scheduling.seats import Reading, Seats
from registry import clock

BY_TURN = attrgetter("last_turn")
BY_REQUESTS = attrgetter("sequences", "last_turn")
BY_TOKENS = attrgetter("tokens", "last_turn")


class CacheEpoch:
    """A stretch of time in which a rank's prefix cache was not emptied. It is used as a key."""

    def __init__(self) -> None:
        self.began = clock.now()


class Load(NamedTuple):
    """Some senders' part of a rank's load."""

    requests: int = 0
    sequences: int = 0
    tokens: int = 0


NO_LOAD = Load()


class Slot(Protocol):
    """A reservation's part of a limit that several workers share."""

    is_granted: bool

    async def granted(self) -> bool:
        """Wait for it, if another worker has it idle. False means that we cannot have it."""

    def may_be_lost(self, now: float) -> bool:
        """Say whether we were frozen for so long that another worker may have it now."""

    def release(self) -> None: ...


@dataclass(eq=False, repr=False, slots=True)
class RankLoad:
    """The requests, their sequences and their context tokens on one rank."""

    endpoint_load: "EndpointLoad[Any]" = field(init=False)
    own_requests: int = 0
    own_sequences: int = 0
    own_tokens: int = 0
    total_requests: int = 0  # that we have ever sent it
    taken: int = 0  # the slots that we cannot have: ours, and those that other workers use
    take_slot: Callable[[int], Slot] | None = None  # for so many sequences, if it is shared
    of_workers: Load = NO_LOAD  # the others that we hear
    of_strangers: Load = NO_LOAD  # all other senders, at one sequence for a request
    # These three are the sums over all senders.
    requests: int = 0
    sequences: int = 0
    tokens: int = 0
    ceiling: float = math.inf  # the tokens at which it is nearly full
    seats: Seats = field(default_factory=Seats)
    last_turn: float = 0.0  # larger for a rank that was picked more recently
    past_work: float = 0.0  # a running total in tokens, for policies that even it out
    cache_epoch: CacheEpoch = field(default_factory=CacheEpoch)
    # These two are None unless its engine's metrics say.
    cache_tokens: int | None = None  # that its prefix cache holds
    kv_use: float | None = None  # the share of its KV that open requests take

    def add(self, requests: int, sequences: int, tokens: int) -> None:
        """Only a `Reservation` calls this."""
        self.own_requests += requests
        self.own_sequences += sequences
        self.own_tokens += tokens
        if not self.take_slot:
            self.taken += sequences
        if requests > 0:
            self.total_requests += 1
        self.requests += requests
        self.sequences += sequences
        self.tokens += tokens
        self.endpoint_load.changed()

    def set_load_of_strangers(self, requests: int, tokens: int) -> None:
        """Our own requests are counted apart, so a report that missed one cannot erase it."""
        self.of_strangers = Load(requests, requests, tokens)
        self._add_up()

    def set_load_of_workers(self, load: Load) -> None:
        self.of_workers = load
        self._add_up()

    def _add_up(self) -> None:
        workers, strangers = self.of_workers, self.of_strangers
        self.requests = self.own_requests + workers.requests + strangers.requests
        self.sequences = self.own_sequences + workers.sequences + strangers.sequences
        self.tokens = self.own_tokens + workers.tokens + strangers.tokens
        self.endpoint_load.changed()

    def share_slots(self, take_slot: Callable[[int], Slot]) -> None:
        """From now on, the caller keeps `taken` true."""
        self.take_slot = take_slot

    def set_taken(self, slots: int) -> None:
        self.taken = slots
        self.endpoint_load.changed()

    def set_ceiling(self, tokens: float) -> None:
        self.ceiling = tokens
        self.endpoint_load.changed()

    def note_reading(self, reading: Reading, now: float) -> None:
        self.seats.note_reading(reading, self.sequences, now)
        self.endpoint_load.changed()

    def expect_seats(self, seats: int) -> None:
        self.seats.expect(seats)
        self.endpoint_load.changed()

    def note_kv(self, cache_tokens: int | None, kv_use: float | None) -> None:
        self.cache_tokens, self.kv_use = cache_tokens, kv_use

    def take_turn(self, number: int) -> None:
        self.last_turn = number

    def set_past_work(self, tokens: float) -> None:
        self.past_work = tokens

    def forget_cache(self) -> None:
        self.cache_epoch = CacheEpoch()


R = TypeVar("R", bound=RankLoad)


class Reservation(Generic[R]):
    """One request, counted against one rank until it is released. Releasing twice is harmless.

    If it has a `slot`, send nothing to the rank until that is granted.
    """

    __slots__ = ("_on_release", "is_open", "number", "rank", "sequences", "slot", "tokens")

    def __init__(
        self, rank: R, tokens: int, on_release: Callable[[], None] | None = None, sequences: int = 1
    ) -> None:
        self.rank, self.tokens, self.sequences = rank, tokens, sequences
        self.is_open, self._on_release = True, on_release
        rank.add(1, sequences, tokens)
        self.number = rank.total_requests
        self.slot = rank.take_slot(sequences) if rank.take_slot else None

    def grow(self, tokens: int) -> None:
        if self.is_open:
            self.tokens += tokens
            self.rank.add(0, 0, tokens)

    def hand_over(self) -> Self:
        """Return one that keeps the slot in its place, for work that outlives the `with` block."""
        successor, self.is_open = copy.copy(self), False
        return successor

    def release(self) -> None:
        if self.is_open:
            self.is_open = False
            self.rank.add(-1, -self.sequences, -self.tokens)
            if self.slot:
                self.slot.release()
            if self._on_release:
                self._on_release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class RankSummary(NamedTuple, Generic[R]):
    """A rank and those that it steps with. The figures are floats, which add up fastest."""

    rank: R
    tokens: float
    heaviest: float  # the most tokens on one of those ranks
    streams: float  # on all of them


def summary_of(rank: R) -> RankSummary[R]:
    load, own = rank.endpoint_load, rank.tokens
    heaviest, streams = (own, rank.sequences) if load.is_independent else load.group.totals
    return RankSummary(rank, float(own), float(heaviest), float(streams))


class EndpointLoad(Generic[R]):
    """The load on the ranks behind one address. Its `__dict__` holds only the cached sums."""

    __slots__ = (
        "__dict__",
        "_phase",
        "first_prompt",
        "group",
        "is_independent",
        "lightest",
        "ranks",
        "roomy",
        "slots",
    )

    def __init__(self, slots: int = 0) -> None:
        self.slots = slots or math.inf  # how many sequences each rank may have at once
        self.is_independent = False  # then each rank steps at its own pace, and `group` is moot
        self.ranks: Sequence[R] = ()
        self._phase = 0.0
        self.first_prompt = 0.0  # the tokens that workers agree to begin with here, if they do
        # What `find_roomy` and `find_lightest` have returned, until something changes. A decision
        # may read a thousand of these, and a slot is faster than a cached property.
        self.roomy: list[R] | None = None
        self.lightest: RankSummary[R] | None = None
        self.group = GroupLoad()
        self.group.endpoints.append(self)

    def set_slots(self, slots: int) -> None:
        self.slots = slots or math.inf
        self.changed()

    def set_independent(self, is_independent: bool) -> None:
        self.is_independent = is_independent
        self.changed()

    def set_ranks(self, ranks: Sequence[R]) -> None:
        self.ranks = ranks
        for position, rank in enumerate(ranks):
            rank.endpoint_load = self
            if rank.last_turn <= 0:
                # The first turns are staggered, so that round-robin interleaves the endpoints.
                rank.last_turn = (position / len(ranks) + self._phase) % 1 - 1
        self.changed()

    def stagger(self, phase: float, first_prompt: float) -> None:
        self._phase, self.first_prompt = phase, first_prompt
        self.set_ranks(self.ranks)

    def join(self, group: "GroupLoad") -> None:
        self.changed()
        self.group.endpoints.remove(self)
        self.group = group
        group.endpoints.append(self)
        self.changed()

    def changed(self) -> None:
        self.roomy = None
        self.__dict__.clear()
        self.group.__dict__.clear()
        for peer in self.group.endpoints:
            peer.lightest = None

    def find_roomy(self) -> list[R]:
        """Return the ranks that have a free slot, and are not nearly full."""
        if self.roomy is None:
            slots = self.slots
            self.roomy = [r for r in self.ranks if r.taken < slots and r.tokens < r.ceiling]
        return self.roomy

    def find_lightest(self) -> RankSummary[R]:
        self.lightest = summary_of(self.fewest_tokens)
        return self.lightest

    @property
    def choices(self) -> list[R]:
        """The ranks with a free slot. Those that are nearly full count only if all are."""
        return self.find_roomy() or [rank for rank in self.ranks if rank.taken < self.slots]

    @cached_property
    def spare(self) -> list[R]:
        """The ranks with a free slot that would also run one more request at once."""
        return [rank for rank in self.find_roomy() if rank.sequences < rank.seats.limit]

    @cached_property
    def surely_spare(self) -> list[R]:
        """Those of them on which one more request would not be a try at a higher limit."""
        return [rank for rank in self.spare if rank.sequences < rank.seats.when_full]

    @cached_property
    def seats(self) -> float:
        """Those of all its ranks. They are infinite unless a limit has been set or found."""
        return sum([self._seats_of(rank) for rank in self.ranks])

    @cached_property
    def free_seats(self) -> float:
        return sum([max(0, self._seats_of(rank) - rank.sequences) for rank in self.spare])

    def _seats_of(self, rank: R) -> float:
        return min(self.slots, rank.seats.limit) if rank.seats.has_been_full else self.slots

    @cached_property
    def is_full(self) -> bool:
        """Whether the gauges have shown that one more request would wait in any of its ranks."""
        return not self.surely_spare and all(
            rank.tokens >= rank.ceiling or rank.seats.has_been_full for rank in self.choices
        )

    @cached_property
    def next_in_turn(self) -> R:
        return min(self.choices, key=BY_TURN)

    @cached_property
    def fewest_requests(self) -> R:
        return min(self.choices, key=BY_REQUESTS)

    @cached_property
    def fewest_tokens(self) -> R:
        return min(self.choices, key=BY_TOKENS)


class GroupLoad:
    """The load on the endpoints whose ranks step together."""

    __slots__ = ("__dict__", "__weakref__", "endpoints")

    def __init__(self) -> None:
        self.endpoints: list[EndpointLoad[Any]] = []

    @cached_property
    def totals(self) -> tuple[int, int]:
        """The tokens on its heaviest rank, and the streams on all of them."""
        ranks = [rank for one in self.endpoints for rank in one.ranks]
        return max([rank.tokens for rank in ranks]), sum([rank.sequences for rank in ranks])
