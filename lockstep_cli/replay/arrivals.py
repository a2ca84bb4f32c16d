"""When a trace's requests arrive."""

import dataclasses
import random
from collections.abc import Sequence

from lockstep_cli.replay.trace import Request


def schedule(trace: Sequence[Request], repeat: int, rate: float | None, seed: int) -> list[Request]:
    """Give the requests arrival times, counted from 0.

    The times are the trace's own, or with `rate` they are random at that many requests per second.
    """
    draw, start, now = random.Random(seed), trace[0].arrival, 0.0
    # One pass lasts as long as the trace, plus a typical gap before the next pass.
    period = (trace[-1].arrival - start) * (1 + 1 / len(trace))
    # Each pass gets block ids of its own, so that it does not hit the cache of an earlier pass.
    ids = [block for request in trace for block in request.blocks]
    span = max(ids, default=0) - min(ids, default=0) + 1
    requests = []
    for number in range(repeat):
        for request in trace:
            now = (
                now + draw.expovariate(rate) if rate else request.arrival - start + number * period
            )
            blocks = [block + number * span for block in request.blocks]
            requests.append(dataclasses.replace(request, arrival=now, blocks=blocks))
    return requests
