"""Asking engines what token ids say. A proxy has no tokenizer of its own."""

import asyncio
import contextlib
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from pd_proxy.admission.queue import Queue
from pd_proxy.scheduling.matching import Constraints
from proxy_core.api import DERENDER, DETOKENIZE, TOKENIZE
from proxy_core.api.route import Route
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.family.probes import Probes
from proxy_core.family.requests import Json
from proxy_core.http.body import RAW_FIELDS, RequestBody
from proxy_core.http.decoding import decode_or_none
from proxy_core.http.messages import Reply
from proxy_core.upstream import Upstream

_TRIES = 3
_TIMEOUT = 5.0
# To derender, an engine parses the whole reply again, on the CPU.
_SECONDS_PER_ID = 0.002
_DELAY = 0.1


class NoText(Exception):
    """No engine could be asked for the text of some ids."""


class NoTokenizer(NoText):
    """The engine has no /detokenize."""


class Tokenizers(NamedTuple):
    """The engines of one deployment, for work that generates nothing."""

    prefillers: Queue
    decoders: Queue
    upstream: Upstream
    needs_prefillers: bool

    def of(self, model: str) -> "Tokenizer":
        return Tokenizer(self, model)

    def best_queue(self, model: str) -> Queue:
        """Prefillers come first, because such work would delay a decoder's streams."""
        if self.prefillers.pool.eligible(model):
            return self.prefillers
        is_missed = self.needs_prefillers and not self.decoders.pool.eligible(model)
        return self.prefillers if is_missed else self.decoders


class Tokenizer:
    """Calls one model's /detokenize and derender routes, for one request."""

    def __init__(self, engines: Tokenizers, model: str) -> None:
        self._engines = engines
        self._model = model
        self._derenderer: Rank | None = None  # the last rank that derendered for us

    async def text(self, ids: Sequence[int]) -> str:
        """Raises NoText."""
        probes, said = await self._ask_any(DETOKENIZE, lambda one: one.asking_for_text([*ids]))
        if (text := probes.read_text(said)) is None:
            raise NoTokenizer
        return text

    async def ids(self, text: msgspec.Raw) -> msgspec.Raw:
        """Return those of a prompt. Raises NoText."""
        _, said = await self._ask_any(TOKENIZE, lambda _: {"prompt": text})
        if not (ids := (decode_or_none(RAW_FIELDS, said) or {}).get("tokens")):
            raise NoTokenizer
        return ids

    async def _ask_any(
        self, route: Route, fields: Callable[[Probes], Json]
    ) -> tuple[Probes, bytes]:
        asked: set[Endpoint] = set()
        for _ in range(_TRIES):
            if (queue := await self._queue_with_an_engine()) is None:
                break
            rank = random.choice(queue.pool.eligible_ranks(self._model, asked))
            asked.add(rank.endpoint)
            probes = rank.endpoint.family.probes
            reply = await self._ask(rank, route, fields(probes), _TIMEOUT)
            if reply and reply.head.status in (200, 404, 405):
                return probes, reply.body
        raise NoText

    async def derender(
        self, fields: Json, length: int, accept: Callable[[Json], bool]
    ) -> Json | None:
        """Return the first delta that is accepted, or None. Few engines have this route.

        `length` is the number of ids that the engine has to parse.
        """
        timeout = _TIMEOUT + length * _SECONDS_PER_ID
        for _ in range(_TRIES):
            if await self._queue_with_an_engine() is None:
                break
            has_answered = False
            for rank in self._may_derender():
                reply = await self._ask(rank, DERENDER, fields, timeout)
                has_answered |= bool(reply and reply.head.status <= 500)
                if reply and reply.head.status == 200:
                    with contextlib.suppress(ValueError):
                        delta = rank.endpoint.family.resumes.derendered_delta(reply.body)
                        if accept(delta):
                            self._derenderer = rank
                            return delta
            # Otherwise the engine that has just died may be the only one, and may come back.
            if has_answered:
                break
        return None

    def _may_derender(self) -> list[Rank]:
        ranks = [self._derenderer] if self._derenderer else []
        for queue in (self._engines.prefillers, self._engines.decoders):
            endpoints = queue.pool.eligible(self._model)
            chosen = random.sample(endpoints, min(_TRIES, len(endpoints)))
            ranks += [random.choice(endpoint.ranks) for endpoint in chosen]
        return ranks

    async def _queue_with_an_engine(self) -> Queue | None:
        """Wait out an outage. Return None if it lasts."""
        queue = self._engines.best_queue(self._model)
        try:
            await queue.ride_out_outage(Constraints(self._model))
        except ProxyError:
            return None
        return queue

    async def _ask(self, rank: Rank, route: Route, fields: Json, timeout: float) -> Reply | None:
        model = self._model or next((one["id"] for one in rank.endpoint.models), None)
        body = RequestBody(msgspec.json.encode(fields | {"model": model}))
        try:
            exchange = Exchange.of(route, route.path.encode(), [], body)
            with await self._engines.upstream.open(rank, exchange) as leg:
                leg.set_deadline(timeout, f"did not answer on {route.path}")
                return await leg.reply()
        except ProxyError:
            # A probe is on its way, and will tell whether this is an outage.
            await asyncio.sleep(_DELAY)
            return None
