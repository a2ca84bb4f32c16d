"""When a trace's requests arrive."""

import dataclasses
import random
from collections.abc import Sequence

from lockstep_cli.replay.trace import Request


def schedule(trace: Sequence[Request], repeat: int, rate: float | None, seed: int) -> list[Request]:
    """From time 0: as the trace has them, or at random with a mean `rate`."""
    draw, start, now = random.Random(seed), trace[0].arrival, 0.0
    period = (trace[-1].arrival - start) * (1 + 1 / len(trace))
    # A repeat is more traffic of the same kind, and must not find the last one's prompts cached.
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
