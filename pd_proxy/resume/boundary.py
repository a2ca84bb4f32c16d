"""Checking that the text that a client has ends exactly where its token ids do.

An event with several ids can end inside a character. vLLM, given such a prompt, would stream all of
it back. And a tool parser can hold back the end of a token, which would then never be sent.
"""

import asyncio
import random

import msgspec

from pd_proxy.resume.transcript import Checkpoint
from pd_proxy.scheduling.queue import Need, Queue
from proxy_core.api import DETOKENIZE
from proxy_core.api.route import Route
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.body import RequestBody
from proxy_core.upstream import Upstream

# This many earlier tokens are added, since a tokenizer may drop the space that a text starts with.
_CONTEXT = 8
_MOST_TOKENS_IN_A_CHARACTER = 4
_TRIES = 3
_TIMEOUT = 5.0
_PAUSE = 0.1
_BROKEN_CHARACTER = "\ufffd"


class _Detokenized(msgspec.Struct):
    prompt: str


class _NoTokenizer(Exception):
    pass


class BoundaryCheck:
    """Has a prefiller detokenize the last ids, and compares that with the last text sent."""

    def __init__(self, prefillers: Queue, upstream: Upstream) -> None:
        self._prefillers = prefillers
        self._upstream = upstream

    async def surplus(self, route: Route, model: str, checkpoint: Checkpoint) -> int | None:
        """Count the ids at the end whose text the client lacks. None means that we cannot tell."""
        last_ids, last_text = checkpoint.last_event_ids, checkpoint.last_text
        if not last_ids or (last_ids == 1 and not route.has_parsers):
            return 0
        tail = (checkpoint.prompt[-_CONTEXT:] + checkpoint.output)[-(last_ids + _CONTEXT) :]
        for surplus in range(min(last_ids, _MOST_TOKENS_IN_A_CHARACTER)):
            try:
                text = await self._detokenize(model, tail[: len(tail) - surplus])
            except _NoTokenizer:
                # Then the engine is not vLLM, and only vLLM is known to need this check.
                return 0
            if text is None or not text.endswith(_BROKEN_CHARACTER):
                return surplus if text and text.endswith(last_text) else None
        return None

    async def _detokenize(self, model: str, tokens: list[int]) -> str | None:
        body = RequestBody(msgspec.json.encode({"tokens": tokens, "model": model or None}))
        asked: set[Endpoint] = set()
        for _ in range(_TRIES):
            try:
                await self._prefillers.ride_out_outage(Need(model))
            except ProxyError:
                break
            rank = random.choice(self._prefillers.pool.eligible_ranks(model, asked))
            asked.add(rank.endpoint)
            try:
                exchange = Exchange.of(DETOKENIZE, DETOKENIZE.path.encode(), [], body)
                with await self._upstream.open(rank, exchange) as leg:
                    leg.set_deadline(_TIMEOUT, "did not detokenize")
                    reply = await leg.reply()
                if reply.head.status < 500:
                    return msgspec.json.decode(reply.body, type=_Detokenized).prompt
            except ProxyError:
                # A probe is on its way, and will tell whether this is an outage.
                await asyncio.sleep(_PAUSE)
            except (ValueError, RecursionError):
                raise _NoTokenizer from None
        return None
