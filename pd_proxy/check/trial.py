"""One small request on ranks of our choice, and whether its KV moved."""

import asyncio
import random
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from pd_proxy.deployment import Deployment
from pd_proxy.deployment_state import NODES_COUNTERS_LAG
from pd_proxy.discovery.questions import TIMEOUT, own_exchange
from pd_proxy.kv.release import SpareKv
from pd_proxy.request.attempt import Attempt
from pd_proxy.request.client_stream import ClientStream
from pd_proxy.request.retries import Retries
from pd_proxy.scheduling.shares import Claim
from proxy_core.api import COMPLETIONS, EMBEDDINGS, POOLING, SCORE
from proxy_core.api.route import ONE_SEQUENCE
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.messages import Head
from proxy_core.relay.leg import Source
from proxy_core.vllm.gauges import PromptTokens
from proxy_core.vllm.sifting import Sift

_ENGINES_COUNTERS_LAG = 2.0
_POLL = 0.1
_SHORTEST_PROMPT = 128
# Every vocabulary has these ids.
_IDS = range(40, 120)


class Result(Enum):
    """How a trial has ended."""

    SERVED = auto()  # by one engine, so there was no KV to move
    MOVED = auto()
    NOT_MOVED = auto()
    UNKNOWN = auto()  # it was answered, but no counter says where its KV came from
    FAILED = auto()


class Trial(NamedTuple):
    """One request of a check."""

    prefiller: Rank | None
    decoder: Rank
    result: Result
    error: ProxyError | None = None


class _NoStream:
    """The sink of a request that asks for no stream."""

    async def start(self, head: Head, source: Source) -> None:
        raise ProxyError(502, "an engine streamed a reply that was to come whole")

    def write(self, events: bytes) -> None:
        """It is never started, so it is never written to."""

    def lane(self, sift: Sift, on_notes: Callable[[list[bytes]], None]) -> None:
        return None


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
        await _generate(deployment, own_exchange(COMPLETIONS, model, fields), model, ranks)
    except ProxyError as error:
        return Trial(prefiller, decoder, Result.FAILED, error)
    if not prefiller:
        return Trial(None, decoder, Result.SERVED)
    return Trial(prefiller, decoder, await _what_moved(deployment, decoder, before, length))


async def does_pooling(deployment: Deployment, rank: Rank) -> bool:
    """Say whether the rank answers a request for an embedding, a score or the like."""
    for route in (EMBEDDINGS, SCORE, POOLING):
        try:
            reply = await deployment.state.questions.ask(rank, route, route.smallest_request)
        except ProxyError:
            return False
        if reply.head.status == 200:
            return True
    return False


async def _generate(
    deployment: Deployment, exchange: Exchange, model: str, ranks: list[Rank]
) -> None:
    """Make a single attempt, which counts against no member if it fails."""
    client = ClientStream(exchange, _NoStream(), False, True, False)
    retries, spare = (
        Retries(deployment, exchange, model, Claim(), pinned=ranks),
        SpareKv(deployment.releaser),
    )
    try:
        with deployment.state.open_requests.counting(exchange):
            async with asyncio.timeout(TIMEOUT):
                await Attempt(deployment, exchange, ONE_SEQUENCE, client, retries, spare).run()
    except TimeoutError:
        raise ProxyError(504, f"there was no reply in {TIMEOUT:g} s") from None
    finally:
        client.close()
        spare.release()


async def _counts(deployment: Deployment, rank: Rank) -> PromptTokens | None:
    node = rank.endpoint
    if not node.is_node:
        await deployment.prober.look_at(node, _ENGINES_COUNTERS_LAG)
    return node.prompt_tokens.get(rank.name)


async def _what_moved(
    deployment: Deployment, rank: Rank, before: PromptTokens | None, length: int
) -> Result:
    if before is None:
        return Result.UNKNOWN
    lag = NODES_COUNTERS_LAG if rank.endpoint.is_node else _ENGINES_COUNTERS_LAG
    deadline = time.monotonic() + lag
    while True:
        change = (await _counts(deployment, rank) or before).since(before)
        if change.pulled >= length / 2:
            return Result.MOVED
        # With no other traffic, there is no need to wait for more.
        if change.pulled + change.computed == length or time.monotonic() > deadline:
            return Result.NOT_MOVED if change.computed >= length / 2 else Result.UNKNOWN
        await asyncio.sleep(_POLL)
