"""One small request on ranks of our choice, and whether its KV moved."""

import asyncio
import random
from enum import Enum, auto
from typing import NamedTuple

from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.state import NODES_COUNTERS_LAG
from proxy_core.api import EMBEDDINGS, POOLING, SCORE
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import ProxyError
from proxy_core.family.gauges import PromptTokens
from registry import clock

_ENGINES_COUNTERS_LAG = 2.0
_POLL = 0.1
_SHORTEST_PROMPT = 128
# Every vocabulary has these ids.
_IDS = range(40, 120)


class Result(Enum):
    SERVED = auto()  # by one engine, so there was no KV to move
    MOVED = auto()
    NOT_MOVED = auto()
    UNKNOWN = auto()  # it was answered, but no counter says where its KV came from
    FAILED = auto()


class Trial(NamedTuple):
    prefiller: Rank | None
    decoder: Rank
    result: Result
    error: ProxyError | None = None


async def try_pair(
    deployment: Deployment, model: str, prefiller: Rank | None, decoder: Rank
) -> Trial:
    ranks = [rank for rank in (prefiller, decoder) if rank]
    room = min(rank.endpoint.max_model_len for rank in ranks) - 8
    length = int(max(1, min(room, max(_SHORTEST_PROMPT, 3 * deployment.connector.kv_unit))))
    # No cache has seen this prompt.
    fields = {"prompt": random.choices(_IDS, k=length), "max_tokens": 2, "temperature": 0}
    before = await _counts(deployment, decoder) if prefiller else None
    try:
        await deployment.dispatcher.complete(model, fields, ranks)
    except ProxyError as error:
        return Trial(prefiller, decoder, Result.FAILED, error)
    if not prefiller:
        return Trial(None, decoder, Result.SERVED)
    # It says that it can only decode, so it has had the KV.
    if decoder.endpoint.traits.role == "decode":
        return Trial(prefiller, decoder, Result.MOVED)
    return Trial(prefiller, decoder, await _what_moved(deployment, decoder, before, length))


async def does_pooling(deployment: Deployment, rank: Rank) -> bool:
    """Say whether the rank answers a request for an embedding, a score or the like."""
    for route in (EMBEDDINGS, SCORE, POOLING):
        try:
            reply = await deployment.local.questions.ask(rank, route, route.smallest_request)
        except ProxyError:
            return False
        if reply.head.status == 200:
            return True
    return False


async def _counts(deployment: Deployment, rank: Rank) -> PromptTokens | None:
    node = rank.endpoint
    if not node.is_node:
        await deployment.local.prober.look_at(node, _ENGINES_COUNTERS_LAG)
    return node.prompt_tokens.get(rank.name)


async def _what_moved(
    deployment: Deployment, rank: Rank, before: PromptTokens | None, length: int
) -> Result:
    if before is None:
        return Result.UNKNOWN
    lag = NODES_COUNTERS_LAG if rank.endpoint.is_node else _ENGINES_COUNTERS_LAG
    deadline = clock.now() + lag
    while True:
        change = (await _counts(deployment, rank) or before).since(before)
        if change.pulled >= length / 2:
            return Result.MOVED
        # With no other traffic, there is no need to wait for more.
        if change.pulled + change.computed == length or clock.now() > deadline:
            return Result.NOT_MOVED if change.computed >= length / 2 else Result.UNKNOWN
        await asyncio.sleep(_POLL)
