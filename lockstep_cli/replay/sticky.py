"""The baseline `sticky`, which other routers offer, and which the proxies do not."""

from collections.abc import Sequence

from lockstep_cli.replay.decode import DecodeRank
from lockstep_cli.replay.prompts import Turn
from proxy_core.scheduling.load import EndpointLoad

_MOST_LOCAL_TOKENS = 2048


def stays_on(
    last: DecodeRank | None, endpoints: Sequence[EndpointLoad[DecodeRank]]
) -> DecodeRank | None:
    """A conversation leaves its rank only if that is full. `last` may be another door's."""
    ranks = (rank for one in endpoints for rank in one.choices)
    return next((rank for rank in ranks if last and rank.cache is last.cache), None)


def prefills_locally(rank: DecodeRank, turn: Turn) -> bool:
    """Unlike a real policy, it is told exactly what the rank has cached."""
    return rank.cache.lacks(turn) <= _MOST_LOCAL_TOKENS
