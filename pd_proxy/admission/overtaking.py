"""Which of the requests that wait for a slot is admitted next.

The policy chooses among the oldest few. A request that has been passed over too often, or has
waited too long, goes next whatever the policy thinks.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from proxy_core.scheduling.load import EndpointLoad
from proxy_core.scheduling.policy import Demand, Policy

CHOICE = 16
MOST_PASSES = 16
# A request is due once it has waited for this share of --queue-timeout.
PATIENCE = 0.25


@dataclass(eq=False, slots=True)
class Waiter:
    """A request in the line."""

    demand: Demand
    due: float  # from then on, no later request may pass it
    passes: int = 0


W = TypeVar("W", bound=Waiter)


def next_admitted(
    policy: Policy, endpoints: Sequence[EndpointLoad[Any]], line: Iterable[W], now: float
) -> W:
    """The line is not empty, and has the oldest first."""
    oldest = list(itertools.islice(line, CHOICE))
    if len(oldest) == 1 or oldest[0].passes >= MOST_PASSES or oldest[0].due <= now:
        return oldest[0]
    position = policy.admit(endpoints, [waiter.demand for waiter in oldest])
    for waiter in oldest[:position]:
        waiter.passes += 1
    return oldest[position]
