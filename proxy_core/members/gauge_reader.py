"""Reading engines' own gauges into the books, for as long as they are watched."""

import asyncio
from collections.abc import Awaitable, Callable

from proxy_core.members.engine import Engine
from proxy_core.members.health import State
from proxy_core.routing.gauges import read_gauges
from registry.address import Address

_WITHOUT_GAUGES_INTERVAL = 30.0
_FAILURES_IGNORED = 5


async def keep_reading_gauges(
    engine: Engine, fetch: Callable[[Address, str], Awaitable[bytes]], interval: float
) -> None:
    has_gauges, failures = False, 0
    while True:
        await asyncio.sleep(interval)
        if engine.health.state is not State.UP:
            continue
        # A DP proxy reads its ranks' gauges, and reports them in its heartbeats.
        if engine.node_ranks:
            await asyncio.sleep(_WITHOUT_GAUGES_INTERVAL)
            continue
        try:
            page, failures = await fetch(engine.address, "/metrics"), 0
        except OSError:
            page, failures = b"", failures + 1
        # An engine that is full is the likeliest not to answer.
        if engine.node_ranks or (has_gauges and 0 < failures <= _FAILURES_IGNORED):
            continue
        ranks = engine.books.ranks
        for rank, gauges in zip(ranks, read_gauges(page, len(ranks)), strict=True):
            # A prefiller always has a line, which our own books know better.
            rank.set_ceiling(gauges.ceiling(rank.tokens, minds_the_line=engine.role != "prefill"))
        if not (has_gauges := has_gauges or b"vllm:" in page):
            await asyncio.sleep(_WITHOUT_GAUGES_INTERVAL)
