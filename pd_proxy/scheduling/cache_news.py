"""Telling other workers which prompts a rank has been sent, in few bytes. No I/O.

1. A prompt's base is the part up to its last multiple of eight blocks. All workers remember the
   bases of the prompts that they hear of. So an event names a base, and has the blocks after it.
2. A worker that lacks the base has missed an event. It says so, and the sender tells the new event
   once more, whole. So a loss is mended at the conversation's next turn.
3. Others should hear at once of a prompt that is new to its rank, since the next turn may follow
   within a tick. Each such message costs all of them time, so there is an allowance.
4. With few requests each, workers would learn the engines' timings slowly. So they pass on their
   lessons, also within an allowance, since a busy worker has enough of its own.
"""

import itertools
from array import array
from collections import OrderedDict

from msgspec import Struct, structs

from pd_proxy.scheduling.allowance import Allowance
from pd_proxy.scheduling.auto import Auto
from pd_proxy.scheduling.prefix import Prefix
from pd_proxy.scheduling.prefix_cache import Added, PrefixIndex
from proxy_core.scheduling.load import RankLoad
from proxy_core.scheduling.policy import Demand, Policy

_STRIDE = 8
# That is 48 MB, or 20,000 prompts of 100,000 tokens. An entry itself takes as much as 32 hashes.
_MOST_HASHES, _HASHES_IN_AN_ENTRY = 6 * 2**20, 32
_MOST_TO_RETELL = 1024


class Cached(Struct, frozen=True, array_like=True, gc=False):
    """A rank has been sent a prompt."""

    number: int
    at: float  # by the sender's clock
    rank: str
    base: int  # its last hash, or 0
    blocks: bytes
    tokens: int
    size: int
    work: int
    was_evicted: bool


class CacheNews:
    """One worker's events, for all its pools."""

    def __init__(self) -> None:
        self._bases: OrderedDict[int, array[int]] = OrderedDict()  # by their last hashes
        self._hashes = 0
        self._numbers = itertools.count()
        self._told: dict[int, Cached] = {}
        self.hurries, self.lessons = Allowance(64, each_second=2), Allowance(256, each_second=6)

    def tell(self, rank: str, added: Added, now: float) -> Cached:
        demand, number = added.demand, next(self._numbers)
        hashes = array("Q", demand.hashes)
        known = len(hashes) // _STRIDE * _STRIDE
        while known and hashes[known - 1] not in self._bases:
            known -= _STRIDE
        self._remember(hashes)
        base, blocks = hashes[known - 1] if known else 0, hashes[known:].tobytes()
        sizes = demand.tokens, demand.size, added.work
        event = Cached(number, now, rank, base, blocks, *sizes, added.was_evicted)
        self._told.pop(number - _MOST_TO_RETELL, None)
        if base:
            self._told[number] = event
        return event

    def read(self, event: Cached) -> Demand | None:
        """Return None if we lack its base."""
        if not event.base:
            hashes = array("Q", event.blocks)
        elif base := self._bases.get(event.base):
            hashes = base + array("Q", event.blocks)
        else:
            return None
        self._remember(hashes)
        return Demand(event.tokens, hashes, event.size)

    def retell(self, number: int) -> Cached | None:
        """Return one of our events, whole. Each is retold only once, so send it to all."""
        if not ((event := self._told.pop(number, None)) and (demand := self.read(event))):
            return None
        blocks = array("Q", demand.hashes).tobytes()
        # Those who have heard it must not count its work and its eviction twice.
        return structs.replace(event, base=0, blocks=blocks, work=0, was_evicted=False)

    def _remember(self, hashes: "array[int]") -> None:
        if not (length := len(hashes) // _STRIDE * _STRIDE):
            return
        if (last := hashes[length - 1]) in self._bases:
            self._bases.move_to_end(last)
            return
        self._bases[last] = hashes[:length]
        self._hashes += length + _HASHES_IN_AN_ENTRY
        while self._hashes > _MOST_HASHES:
            self._hashes -= len(self._bases.popitem(last=False)[1]) + _HASHES_IN_AN_ENTRY


def apply(
    event: Cached, demand: Demand, rank: RankLoad, policy: Policy, index: PrefixIndex, ranks: int
) -> None:
    """Do as if we had sent the prompt ourselves, to one of a pool of so many ranks."""
    if isinstance(policy, Auto):
        policy.note_cached(rank, demand, event.was_evicted)
    elif isinstance(policy, Prefix):
        policy.note_given(rank, demand, event.work, ranks)
    else:
        index.add(rank, demand)
