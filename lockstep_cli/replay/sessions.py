"""Rows that have a `session_id`, as conversations.

In AIPerf's traces a later turn gives only its new tokens, and a `delay` after the reply before it.
Other tools write each turn's whole prompt under the same keys, so the rows must tell which it is.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

from lockstep_cli.replay.trace import Request

Sessions = Sequence[Sequence[Request]]


def conversations_of(sessions: Sessions, block_tokens: int) -> list[list[Request]]:
    """Give every turn its whole prompt, and its time to think."""
    conversations = [list(_with_think_times(one)) for one in sessions]
    if not _are_incremental(sessions):
        return conversations
    runs = (run for one in sessions for turn in one for run in turn.blocks)
    unused = max((run.stop for run in runs), default=0)
    for number, turns in enumerate(conversations):
        conversations[number] = whole = list(_accumulated(turns, block_tokens, unused))
        unused = max([unused, *(run.stop for run in whole[-1].blocks)])
    return conversations


def timed(
    conversations: Sessions, rate: float | None, seed: int, reply_time: Callable[[Request], float]
) -> list[Request]:
    """Return all the turns in order of arrival. One without a time follows the reply before it.

    With `rate`, conversations begin at random, so often that they make that many requests a second.
    """
    draw, start, requests = random.Random(seed), 0.0, []
    mean_turns = sum(map(len, conversations)) / len(conversations)
    for turns in conversations:
        start = ended = start + draw.expovariate(rate / mean_turns) if rate else 0
        for turn in turns:
            arrival = turn.arrival if turn.is_timed else ended + turn.think_time
            requests.append(replace(turn, arrival=arrival))
            ended = arrival + (turn.duration or reply_time(turn))
    return sorted(requests, key=attrgetter("arrival"))


def _are_incremental(sessions: Sessions) -> bool:
    """A whole prompt begins with the same block as the one before it, if that had filled one."""
    pairs = [pair for turns in sessions for pair in itertools.pairwise(turns)]
    repeats = [
        before.blocks[0].start == turn.blocks[0].start
        for before, turn in pairs
        if turn.blocks and sum(map(len, before.blocks)) > 1
    ]
    if repeats:
        # An agent's calls can have different prompts, so not every whole prompt does.
        return sum(repeats) < len(repeats) / 4
    return any(turn.delay is not None for _, turn in pairs)


def _with_think_times(turns: Sequence[Request]) -> Iterator[Request]:
    yield turns[0]
    for before, turn in itertools.pairwise(turns):
        gap = turn.delay or 0
        if turn.delay is None and turn.is_timed and before.is_timed:
            gap = turn.arrival - before.arrival - before.duration
        yield replace(turn, think_time=max(0, gap))


def _accumulated(turns: Sequence[Request], block_tokens: int, unused: int) -> Iterator[Request]:
    """Only the first turn can be shared with others, since a reply comes before any later one."""
    first, size = turns[0], turns[0].block_tokens or block_tokens
    # The next turn does not repeat a block that the prompt fills only in part.
    shared = list(_first_blocks(first.blocks, int(first.prompt_tokens // size)))
    context, shared_blocks = 0, sum(map(len, shared))
    for turn in turns:
        context += turn.prompt_tokens
        own = range(unused, unused + int(context // size) - shared_blocks)
        blocks = [*shared, own] if own else first.blocks if turn is first else shared
        yield replace(turn, prompt_tokens=context, blocks=blocks, block_tokens=first.block_tokens)
        context += turn.output_tokens


def _first_blocks(runs: Sequence[range], count: int) -> Iterator[range]:
    for run in runs:
        if count > 0:
            yield run[:count]
        count -= len(run)
