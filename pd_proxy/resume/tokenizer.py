"""Asking engines what token ids say. A proxy has no tokenizer of its own."""

import asyncio
import contextlib
import random
from collections.abc import Callable, Sequence

import msgspec

from pd_proxy.admission.queue import Queue
from pd_proxy.scheduling.matching import Constraints
from proxy_core.api import DERENDER, DETOKENIZE
from proxy_core.api.route import Route
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.family.requests import Json
from proxy_core.http.body import RequestBody
from proxy_core.http.messages import Reply
from proxy_core.upstream import Upstream
from proxy_core.vllm.resumes import derendered_delta

_TRIES = 3
_TIMEOUT = 5.0
# To derender, an engine parses the whole reply again, on the CPU.
_SECONDS_PER_ID = 0.002
_PAUSE = 0.1


class _Detokenized(msgspec.Struct):
    prompt: str


class NoText(Exception):
    """No engine could be asked for the text of some ids."""


class NoTokenizer(NoText):
    """The engine has no /detokenize, so it is not vLLM."""


class Tokenizer:
    """Calls one model's /detokenize and derender routes, for one request."""

    def __init__(
        self, best: Callable[[], Queue], queues: Sequence[Queue], upstream: Upstream, model: str
    ) -> None:
        """`best` returns the one of the queues whose engines are to be asked for text."""
        self._best, self._queues = best, queues
        self._upstream = upstream
        self._model = model
        self._derenderer: Rank | None = None  # the last rank that derendered for us

    async def text(self, ids: Sequence[int]) -> str:
        """Raises NoText."""
        asked: set[Endpoint] = set()
        for _ in range(_TRIES):
            queue = self._best()
            try:
                await queue.ride_out_outage(Constraints(self._model))
            except ProxyError:
                break
            rank = random.choice(queue.pool.eligible_ranks(self._model, asked))
            asked.add(rank.endpoint)
            reply = await self._ask(rank, DETOKENIZE, {"tokens": ids}, _TIMEOUT)
            if reply and reply.head.status in (200, 404, 405):
                try:
                    return msgspec.json.decode(reply.body, type=_Detokenized).prompt
                except (ValueError, RecursionError):
                    raise NoTokenizer from None
        raise NoText

    async def derender(
        self, fields: Json, length: int, accept: Callable[[Json], bool]
    ) -> Json | None:
        """Return the first delta that is accepted, or None. Few engines have this route.

        `length` is the number of ids that the engine has to parse.
        """
        ranks = [self._derenderer] if self._derenderer else []
        for queue in self._queues:
            endpoints = queue.pool.eligible(self._model)
            chosen = random.sample(endpoints, min(_TRIES, len(endpoints)))
            ranks += [random.choice(endpoint.ranks) for endpoint in chosen]
        for rank in ranks:
            reply = await self._ask(rank, DERENDER, fields, _TIMEOUT + length * _SECONDS_PER_ID)
            if reply and reply.head.status == 200:
                with contextlib.suppress(ValueError, RecursionError):
                    if accept(delta := derendered_delta(reply.body)):
                        self._derenderer = rank
                        return delta
        return None

    async def _ask(self, rank: Rank, route: Route, fields: Json, timeout: float) -> Reply | None:
        model = self._model or next((one["id"] for one in rank.endpoint.models), None)
        body = RequestBody(msgspec.json.encode(fields | {"model": model}))
        try:
            exchange = Exchange.of(route, route.path.encode(), [], body)
            with await self._upstream.open(rank, exchange) as leg:
                leg.set_deadline(timeout, f"did not answer on {route.path}")
                return await leg.reply()
        except ProxyError:
            # A probe is on its way, and will tell whether this is an outage.
            await asyncio.sleep(_PAUSE)
            return None
