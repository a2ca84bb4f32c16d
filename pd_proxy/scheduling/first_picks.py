"""The first picks of workers that all begin at once, before they can hear of each other's. No I/O.

They pick different ranks. If a group has a rank for each, they also agree on the length of its
first prompts. Otherwise every group would get a long context, and keep it.
"""

import math
from collections.abc import Sequence
from typing import Any

from proxy_core.scheduling.load import EndpointLoad, R

_SHORTEST, _LONGEST = 2**14, 2**18


def stagger(endpoints: Sequence[EndpointLoad[Any]], worker: int, workers: int) -> None:
    """Every worker must give the endpoints in the same order."""
    for position, endpoint in enumerate(endpoints):
        ranks = max(1, len(endpoint.ranks))
        phase = worker / workers + position / len(endpoints) / ranks
        tokens = _SHORTEST * (_LONGEST / _SHORTEST) ** (position / max(1, len(endpoints) - 1))
        endpoint.stagger(phase, first_prompt=tokens if 1 < workers <= ranks else 0)


def agreed_for(tokens: int, ranks: list[R]) -> list[R]:
    """Of ranks that are equally good, keep the one whose group is for prompts of this length."""

    def misfit(rank: R) -> float:
        return abs(math.log((tokens + 1) / rank.endpoint_load.first_prompt))

    is_agreed = all(rank.endpoint_load.first_prompt for rank in ranks)
    return [min(ranks, key=misfit)] if is_agreed else ranks
