"""When a trace's requests are sent: at fixed times, or by agents that wait for each reply."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lockstep_cli.replay.trace import Request

_MOST_COMPARED = 64
# Of a recorded time in seconds, and of a count of blocks.
_ROUNDING = 0.002


def schedule(trace: Sequence[Request], repeat: int, rate: float | None, seed: int) -> list[Request]:
    """Give the requests arrival times, counted from 0.

    The times are the trace's own, or with `rate` they are random at that many requests per second.
    """
    draw, start, now = random.Random(seed), trace[0].arrival, 0.0
    # One pass lasts as long as the trace, plus a typical gap before the next pass.
    period = (trace[-1].arrival - start) * (1 + 1 / len(trace))
    requests = []
    for number, one_pass in enumerate(repeated([trace], repeat)):
        for request in one_pass:
            now = (
                now + draw.expovariate(rate) if rate else request.arrival - start + number * period
            )
            requests.append(replace(request, arrival=now))
    return requests


def repeated(lists: Sequence[Sequence[Request]], repeat: int) -> Iterator[list[Request]]:
    """Each pass gets block ids of its own, so that it does not hit the cache of an earlier pass."""
    span = max((run.stop for one in lists for it in one for run in it.blocks), default=0)
    for number in range(repeat):
        for requests in lists:
            yield [_shifted(request, number * span) for request in requests]


def conversations_in(requests: Sequence[Request], block_tokens: int) -> list[list[Request]]:
    """A request continues a conversation if it extends that conversation's latest prompt."""
    conversations: list[list[Request]] = []
    by_last_block: dict[int, list[list[Request]]] = defaultdict(list)
    for request in requests:
        blocks = [block for run in request.blocks for block in run]
        # Short conversations that share a system prompt can have the same last block.
        followed = (
            (others, one)
            for others in filter(None, map(by_last_block.get, reversed(blocks)))
            for one in others[:_MOST_COMPARED]
            if _may_follow(request, one[-1])
        )
        if found := next(followed, None):
            others, conversation = found
            others[:] = [one for one in others if one is not conversation]
            gap = request.arrival - conversation[-1].arrival - conversation[-1].duration
            conversation.append(replace(request, think_time=max(0, gap)))
        else:
            conversations.append(conversation := [request])
        # The next turn does not repeat a block that the prompt fills only in part.
        filled = request.prompt_tokens / (request.block_tokens or block_tokens) + _ROUNDING
        if whole := blocks[: int(filled)]:
            by_last_block[whole[-1]].append(conversation)
    return conversations


def _may_follow(request: Request, last: Request) -> bool:
    has_ended = request.arrival + _ROUNDING >= last.arrival + last.duration
    return has_ended and request.prompt_tokens > last.prompt_tokens


def _shifted(request: Request, by: int) -> Request:
    return replace(request, blocks=[range(one.start + by, one.stop + by) for one in request.blocks])
