"""A trace's prompts, as the modelled engines know them and as the policies do."""

import bisect
import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from lockstep_cli.replay.trace import Request
from pd_proxy.scheduling.hashing import BLOCK_ENDS, whole_blocks
from proxy_core.scheduling.policy import Demand

_BYTES_PER_TOKEN = 4
_HASH_BITS = 2**64 - 1


class Segment(NamedTuple):
    """A run of blocks that every prompt has either whole or not at all."""

    first_block: int
    tokens: float


class Turn(NamedTuple):
    """A request that is ready to be played. Policies are given only its `demand`."""

    request: Request
    segments: Sequence[Segment]
    demand: Demand


def turns_of(lists: Sequence[Sequence[Request]], block_tokens: int) -> list[list[Turn]]:
    """`block_tokens` is for a trace that does not state its block size."""
    runs = (run for requests in lists for request in requests for run in request.blocks)
    cuts = sorted({edge for run in runs for edge in (run.start, run.stop)})
    segments: dict[int, Segment] = {}
    unique = itertools.count(max(cuts, default=0))

    def turn_of(request: Request) -> Turn:
        size, own = request.block_tokens or block_tokens, []
        for run in request.blocks:
            for at in range(
                bisect.bisect_left(cuts, run.start), bisect.bisect_left(cuts, run.stop)
            ):
                if at not in segments:
                    segments[at] = Segment(cuts[at], size * (cuts[at + 1] - cuts[at]))
                own.append(segments[at])
        return Turn(request, own, _demand(request, size, next(unique)))

    return [list(map(turn_of, requests)) for requests in lists]


def _demand(request: Request, block_tokens: float, unique: int) -> Demand:
    """Hash the blocks that a front door would. Text that has no id is like no other prompt's."""
    size, block_bytes = request.prompt_tokens * _BYTES_PER_TOKEN, block_tokens * _BYTES_PER_TOKEN
    ids, chain = list(itertools.chain(*request.blocks)), 0
    places = (int((end - 1) / block_bytes) for end in BLOCK_ENDS[: whole_blocks(size)])
    texts = (ids[at] if at < len(ids) else unique for at in places)
    hashes = [chain := hash((chain, text)) & _HASH_BITS for text in texts]
    return Demand(request.prompt_tokens, array("Q", hashes), size)
