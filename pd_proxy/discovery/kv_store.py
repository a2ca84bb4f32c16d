"""Learning whether the engines' KV store obeys `cache_salt`, and if not, what it still holds.

vLLM's ExampleConnector finds KV by the tokens alone. So we leave a prompt of our own in the store
for each set of weights, and see who else can find it.
"""

import asyncio
import math
import random
import secrets
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from pd_proxy.discovery.questions import Questions
from proxy_core.api import COMPLETIONS
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.prober import Prober
from proxy_core.http.messages import Reply
from proxy_core.vllm.requests import CACHE_SALT

_LENGTH = 3 * 128 + 1
_IDS = range(40, 120)
_COUNTERS_LAG = 2.0
# What speaks against a store is looked at again after this long, since it can be mended.
_RECHECK = 1.0
_MOST_REMEMBERED = 16

Pair = tuple[Rank, Rank]  # a prefiller and a decoder


@dataclass(eq=False)
class _Tracer:
    """The prompt that stands for all the KV of one set of weights."""

    prompt: list[int]
    obeys_salt: bool | None = None  # None if the engine does not show where its KV came from
    others: list["_Tracer"] = field(default_factory=list)  # that its engines may still find
    checked_at: float = -math.inf


class KvStore:
    """Each method raises ProxyError if the engine does not answer."""

    def __init__(self, questions: Questions, prober: Prober) -> None:
        self._questions, self._prober = questions, prober
        self._tracers: dict[Hashable, _Tracer] = {}
        self._lock = asyncio.Lock()

    async def obeys_salt(self, pair: Pair, weights: Hashable) -> bool:
        return bool((await self._checked(pair, weights)).obeys_salt)

    async def serves_other_weights(self, pair: Pair, weights: Hashable) -> bool:
        return bool((await self._checked(pair, weights)).others)

    async def _checked(self, pair: Pair, weights: Hashable) -> _Tracer:
        tracer = self._tracers.get(weights)
        if tracer and not tracer.others:
            return tracer
        async with self._lock:
            if not (tracer := self._tracers.get(weights)):
                tracer = await self._leave_tracer(pair, weights)
            if tracer.others and time.monotonic() > tracer.checked_at + _RECHECK:
                tracer.others = [one for one in tracer.others if await self._finds(pair, one)]
                tracer.checked_at = time.monotonic()
                if not tracer.others:
                    await self._send(pair[0], tracer)  # it went when the store was emptied
        return tracer

    async def _leave_tracer(self, pair: Pair, weights: Hashable) -> _Tracer:
        room = min(rank.endpoint.max_model_len for rank in pair) - 2
        tracer = _Tracer(random.choices(_IDS, k=int(min(_LENGTH, room))))
        await self._send(pair[0], tracer)
        is_found = await self._finds(pair, tracer)
        tracer.obeys_salt = None if is_found is None else not is_found
        # Weights whose requests we have only refused have left nothing there.
        used = [one for one in self._tracers.values() if not one.others]
        tracer.others = used[-1:] if is_found else []
        self._tracers[weights] = tracer
        if len(self._tracers) > _MOST_REMEMBERED:
            del self._tracers[next(key for key, it in self._tracers.items() if it is not used[-1])]
        return tracer

    async def _send(self, rank: Rank, tracer: _Tracer) -> Reply:
        fields = {"prompt": tracer.prompt, "max_tokens": 1, CACHE_SALT: secrets.token_hex(16)}
        return await self._questions.answer(rank, COMPLETIONS, fields)

    async def _finds(self, pair: Pair, tracer: _Tracer) -> bool | None:
        """A prefiller reads the store too, so we turn to it if the decoder shows nothing."""
        is_found = await self._finds_on(pair[1], tracer)
        return await self._finds_on(pair[0], tracer) if is_found is None else is_found

    async def _finds_on(self, rank: Rank, tracer: _Tracer) -> bool | None:
        """Send the prompt under a new salt. Say whether its KV was there all the same."""
        before = await self._pulled(rank)
        reply = await self._send(rank, tracer)
        if (cached := COMPLETIONS.cached_tokens(COMPLETIONS.usage_in(reply.body)[0])) is not None:
            return cached > 0
        after = await self._pulled(rank)
        return None if before is None or after is None else after > before

    async def _pulled(self, rank: Rank) -> int | None:
        # A DP proxy reports its ranks' counts too late to tell one request from the next.
        if rank.endpoint.is_node:
            return None
        await self._prober.read_gauges(rank.endpoint, time.monotonic(), _COUNTERS_LAG)
        counts = rank.endpoint.prompt_tokens.get(rank.name)
        return counts.pulled if counts else None
