"""What a worker tells the others about who waits with it, and who could give way."""

import functools
import zlib
from collections.abc import Iterable
from enum import IntEnum
from typing import Annotated, NamedTuple, Protocol

from msgspec import Meta, Struct

from pd_proxy.admission.claim import Priority
from proxy_core.endpoints.endpoint import Endpoint
from registry.address import Address

_Priority = Annotated[int, Meta(ge=Priority.HIGH.value, le=Priority.LOW.value)]
_TAG_SIZE = 4


class Speaker(Protocol):
    """This worker, as one of several."""

    id: str

    @property
    def others(self) -> int: ...

    def hurry(self) -> None:
        """Say what has changed now."""

    def is_waking(self, now: float) -> bool:
        """Say whether it was frozen, and must not act on what it knew."""


class Balance(Struct, array_like=True, frozen=True):
    """One tenant's account at one priority. shares.py says what the figures mean."""

    priority: _Priority
    tenant: str
    weight: Annotated[float, Meta(gt=0)]
    settled: float  # in the whole service, as far as this worker knows; the rest is its own part
    work: float  # a running total
    to_come: float
    running: int
    waiting: int


class Accounts(Struct, omit_defaults=True, frozen=True):
    balances: list[Balance] = []
    levels: list[float] = []  # by priority


class Backlog(Struct, array_like=True, frozen=True):
    """One tenant's requests in one line."""

    tenant: str
    count: int
    numbers: list[int]  # of the oldest few, in the order of arrival
    step: float  # by which an admission would raise its `served`


class SaidLine(Struct, omit_defaults=True, frozen=True):
    priority: _Priority
    endpoints: bytes  # the tags of those that would do
    backlogs: list[Backlog] = []
    is_retry: bool = False
    is_part: bool = False
    is_late: bool = False  # one has used up half of its timeout
    out_of_turn: tuple[int, int] | None = None  # at which priority one goes first, and its number


class Progress(NamedTuple):
    """Both figures only grow."""

    arrivals: int = 0  # the number of the latest
    admissions: int = 0


class SaidQueue(Struct, omit_defaults=True, frozen=True):
    lines: list[SaidLine] = []
    accounts: Accounts = Accounts()
    progress: Progress = Progress()
    progress_back: Progress = Progress()  # that it has heard itself say
    # These two are running totals. The first is by priority.
    admissions: list[int] = []
    overdue_turns: int = 0


class Cost(IntEnum):
    """What a request loses by giving way, the least first."""

    NOTHING = 0  # it only waits for a prefiller
    STALLED = 1  # its client has stopped reading
    WORK = 2


class Loss(NamedTuple):
    """The request for which this is least gives way first. seating.py has the rules."""

    cost: Cost
    rank_of_priority: int = 0
    is_rank_overfull: bool = False
    rank_of_tenant: float = 0
    loses_output: bool = False
    size: float = 0


class Offer(Struct, array_like=True, frozen=True):
    """Requests on one rank that could give way."""

    rank: str
    priority: int  # they give way to those above this
    count: int
    loss: Loss  # of the first of them


class Ask(Struct, array_like=True, frozen=True):
    """A wish that one request of another worker give way."""

    number: int
    worker: str
    rank: str
    priority: _Priority  # of the request that is to gain by it
    is_in_engine: bool  # that waits inside the engine, and not in a queue


class Answer(Struct, array_like=True, frozen=True):
    worker: str  # which asked
    number: int
    has_left: bool


class Occupied(Struct, omit_defaults=True, frozen=True):
    """A worker's part of the decode seats."""

    seats: dict[str, int] = {}  # by tenant
    unsent: list[tuple[str, _Priority, int]] = []  # sequences still in prefill, by rank
    silent: dict[str, int] = {}  # those that their rank has, and that have shown no output


class Prompts(Struct, array_like=True, frozen=True):
    """Those of one priority on one rank."""

    rank: str
    priority: _Priority
    tokens: int
    of_long_ones: int


class Wanted(Struct, omit_defaults=True, frozen=True):
    """What headroom.py goes by."""

    arrivals: dict[_Priority, int] = {}
    kept: dict[str, int] = {}  # sequences, by rank


class Said(Struct, omit_defaults=True, frozen=True):
    """All of it, for one deployment."""

    prefillers: SaidQueue = SaidQueue()
    decoders: SaidQueue = SaidQueue()
    occupied: Occupied = Occupied()
    offers: list[Offer] = []
    asks: list[Ask] = []
    answers: list[Answer] = []
    headroom: Wanted = Wanted()
    on_prefillers: list[Prompts] = []
    on_decoders: list[Prompts] = []


def tag_of(endpoint: Endpoint) -> bytes:
    """A line may suit a thousand endpoints. If two have one tag, a request waits a bit longer."""
    return _tag(endpoint.address)


def tags_of(endpoints: Iterable[Endpoint]) -> bytes:
    return b"".join([_tag(one.address) for one in endpoints])


@functools.lru_cache(256)
def split_tags(tags: bytes) -> frozenset[bytes]:
    return frozenset(tags[at : at + _TAG_SIZE] for at in range(0, len(tags), _TAG_SIZE))


@functools.lru_cache(8192)
def _tag(address: Address) -> bytes:
    return zlib.crc32(str(address).encode()).to_bytes(_TAG_SIZE)
