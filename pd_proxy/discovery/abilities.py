"""Learning what an engine can do by asking it, since its flags matter as much as its version.

A question is asked when a request first needs its answer, and again after the engine may have
restarted. Only if the engine cannot be asked, or its answer shows nothing, do we go by its version.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import msgspec

from pd_proxy.connectors.base import Connector
from pd_proxy.discovery.questions import Questions
from proxy_core.api import CHAT, COMPLETIONS, DERENDER, TOKENIZE
from proxy_core.api.route import Route
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.lifecycle import Epoch
from proxy_core.errors import ProxyError
from proxy_core.tasks import spawn
from proxy_core.vllm import probes
from proxy_core.vllm.requests import CACHE_SALT, CHAT_TAKES_IDS_SINCE, RETURN_TOKEN_IDS
from proxy_core.vllm.token_ids import count_prompt_ids
from registry import clock

# A full engine answers only when it has room, and a request waits this long for that.
_PATIENCE = 3.0
# Every vocabulary has these ids, and the messages have more tokens than that.
_IDS = [41, 42, 43]
_OTHER_TEXT = {"messages": [{"role": "user", "content": "one two three four"}]}
_NO_STRING = [0]

# It has all that a template may treat in its own way.
_SAMPLE_CHAT = {
    "messages": [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ],
    "tools": [{"type": "function", "function": {"name": "d", "parameters": {"type": "object"}}}],
}

T = TypeVar("T")
_Ask = Callable[[Rank], Awaitable[bool]]


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class _Question(NamedTuple):
    answer: asyncio.Task[Any]  # None if the engine has given none
    asked_at: float


class Abilities:
    """Asks each engine once, and remembers."""

    def __init__(self, questions: Questions) -> None:
        self._questions = questions
        self._may_ask = self._has_store = False
        self._asked: WeakKeyDictionary[Epoch, dict[Hashable, _Question]] = WeakKeyDictionary()

    def configure(self, connector: Connector) -> None:
        # A decoder that cannot prefill would answer a plain request with garbage, or hang.
        self._may_ask, self._has_store = connector.decoder_can_prefill, connector.has_store

    async def takes_chat_ids(self, endpoint: Endpoint) -> bool | None:
        """Say whether a chat can be given its prompt as token ids. None if it has not said yet."""
        if not self._may_ask:
            return _has_by_version(endpoint, CHAT_TAKES_IDS_SINCE)
        return await self._of_ranks(endpoint, "ids", self._try_chat_ids)

    def may_take_chat_ids(self, endpoint: Endpoint) -> bool:
        """Go by what we know, and ask nothing."""
        question = self._asked.get(endpoint.lifecycle.epoch, {}).get(("ids", endpoint.builds))
        return not (question and question.answer.done() and question.answer.result() is False)

    async def keeps_salt(self, endpoint: Endpoint, route: Route) -> bool:
        """Say whether a request on the route shares cached blocks only with those of its salt."""
        if not self._has_store and all(rank.cache_tokens == 0 for rank in endpoint.ranks):
            return True
        answer = None
        if self._may_ask:
            answer = await self._of_ranks(endpoint, route, lambda rank: self._try_salt(rank, route))
        return _has_by_version(endpoint, route.has_salt_since) if answer is None else answer

    async def render_differently(self, one: Endpoint, other: Endpoint) -> bool:
        """Say whether the two have shown that they make different prompts of one chat."""
        ours = await self.find_out(one, TOKENIZE, lambda: self._render_sample(one))
        theirs = await self.find_out(other, TOKENIZE, lambda: self._render_sample(other))
        return bool(ours and theirs and ours != theirs)

    async def derenders(self, endpoint: Endpoint) -> bool | None:
        return await self._of_ranks(endpoint, DERENDER, self._try_derender)

    async def counts_cached_tokens(self, endpoint: Endpoint) -> bool | None:
        return await self._of_ranks(endpoint, "cached", self._try_cached_tokens)

    async def steps(self, rank: Rank) -> bool:
        """Say whether the rank generates a token, or refuses to for a reason of the request's."""
        if not self._may_ask:
            return True
        try:
            reply = await self._questions.ask(rank, COMPLETIONS, COMPLETIONS.smallest_request)
        except ProxyError:
            return False
        return reply.head.status < 500

    async def find_out(
        self,
        endpoint: Endpoint,
        about: Hashable,
        ask: Callable[[], Coroutine[None, None, T | None]],
    ) -> T | None:
        """Call `ask`, unless that is under way or has given an answer, and wait a little for it."""
        asked, key = self._asked.setdefault(endpoint.lifecycle.epoch, {}), (about, endpoint.builds)
        question = asked.get(key)
        if not question or (question.answer.done() and question.answer.result() is None):
            question = asked[key] = _Question(spawn(ask()), clock.now())
        answer = question.answer
        if not answer.done():
            await asyncio.wait([answer], timeout=question.asked_at + _PATIENCE - clock.now())
        return answer.result() if answer.done() else None

    async def _of_ranks(self, endpoint: Endpoint, about: Hashable, ask: _Ask) -> bool | None:
        return await self.find_out(endpoint, about, lambda: _of_all(endpoint, ask))

    async def _render_sample(self, endpoint: Endpoint) -> list[int] | None:
        """The list is empty if the engine does not tokenize a chat."""
        try:
            reply = await self._questions.answer(endpoint.ranks[0], TOKENIZE, _SAMPLE_CHAT)
            return msgspec.json.decode(reply.body, type=_Tokenized).tokens
        except ProxyError:
            return None
        except (ValueError, RecursionError):
            return []

    async def _try_chat_ids(self, rank: Rank) -> bool:
        fields = CHAT.smallest_request | _OTHER_TEXT | CHAT.prompt_fields(_IDS)
        reply = await self._questions.answer(rank, CHAT, fields | {RETURN_TOKEN_IDS: True})
        if reply.head.status != 200:
            return False
        tokens = count_prompt_ids(reply.body) or CHAT.prompt_tokens(CHAT.usage_in(reply.body)[0])
        return (
            tokens == len(_IDS) if tokens else _has_by_version(rank.endpoint, CHAT_TAKES_IDS_SINCE)
        )

    async def _try_salt(self, rank: Rank, route: Route) -> bool:
        """vLLM refuses a field that it knows if that has the wrong type, and drops any other."""
        fields = route.smallest_request
        reply = await self._questions.answer(rank, route, fields | {CACHE_SALT: _NO_STRING})
        if reply.head.status in (400, 422) and CACHE_SALT.encode() in reply.body:
            return True
        if reply.head.status == 200:
            # That shows nothing of an engine that checks no field at all.
            control = await self._questions.answer(rank, route, fields | {"model": _NO_STRING})
            if control.head.status in (400, 422):
                return False
        return _has_by_version(rank.endpoint, route.has_salt_since)

    async def _try_derender(self, rank: Rank) -> bool:
        return (await self._questions.answer(rank, DERENDER, {})).head.status not in (403, 404, 405)

    async def _try_cached_tokens(self, rank: Rank) -> bool:
        # Older versions leave a count of 0 out, so the second request must hit the cache.
        fields = COMPLETIONS.smallest_request | {"prompt": _IDS * 48}
        for _ in range(2):
            reply = await self._questions.answer(rank, COMPLETIONS, fields)
            if COMPLETIONS.cached_tokens(COMPLETIONS.usage_in(reply.body)[0]) is not None:
                return True
        return reply.head.status != 200


async def _of_all(endpoint: Endpoint, ask: _Ask) -> bool | None:
    """Ranks that share a port share their flags, so one of them speaks for all."""
    ranks = {rank.name.partition("/")[0]: rank for rank in reversed(endpoint.ranks)}
    answers = await asyncio.gather(*map(ask, ranks.values()), return_exceptions=True)
    for answer in answers:
        if isinstance(answer, BaseException) and not isinstance(answer, ProxyError):
            raise answer
    return False if False in answers else all(one is True for one in answers) or None


def _has_by_version(endpoint: Endpoint, since: float) -> bool:
    return all(probes.may_have(build.version, since) for build in endpoint.builds)
