"""Learning what an engine can do by asking it, since its flags matter as much as its version.

A question is asked when a request first needs its answer, and again after the engine may have
restarted. Only if the engine cannot be asked, or its answer shows nothing, do we go by its version.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from pd_proxy.connectors.base import Connector
from pd_proxy.discovery.questions import Questions
from proxy_core.api import COMPLETIONS, TOKENIZE
from proxy_core.api.route import Route
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.lifecycle import Epoch
from proxy_core.errors import ProxyError
from proxy_core.family.probes import Ability, Ask
from proxy_core.family.questions import counts_cached_tokens, keeps_salt, render_sample
from proxy_core.tasks import spawn
from registry import clock

# A full engine answers only when it has room, and a request waits this long for that.
_PATIENCE = 3.0

T = TypeVar("T")
_Test = Callable[[Ask], Awaitable[bool | None]]
# Given a key, a time and a way to ask, it returns what a sibling has found since then, or asks.
ShareFinding = Callable[[Hashable, float, Callable[[], Awaitable[Any]]], Awaitable[Any]]


class _Question(NamedTuple):
    answer: asyncio.Future[Any]  # None if the engine has given none
    asked_at: float


class Abilities:
    def __init__(self, questions: Questions, share: ShareFinding | None = None) -> None:
        self._questions, self._share = questions, share
        self._may_ask = self._has_store = False
        self._asked: WeakKeyDictionary[Epoch, dict[Hashable, _Question]] = WeakKeyDictionary()

    def configure(self, connector: Connector) -> None:
        # A decoder that cannot prefill would answer a plain request with garbage, or hang.
        self._may_ask, self._has_store = connector.decoder_can_prefill, connector.has_store

    async def takes_chat_ids(self, endpoint: Endpoint) -> bool | None:
        """Say whether a chat can be given its prompt as token ids. None if it has not said yet."""
        if (known := self._known(endpoint, Ability.CHAT_IDS)) is not None:
            return bool(known)
        probes = endpoint.family.probes
        by_version = all(probes.may_take_chat_ids(one.version) for one in endpoint.builds)
        if not self._may_ask:
            return by_version
        return await self._of_ranks(endpoint, Ability.CHAT_IDS, probes.takes_chat_ids, by_version)

    async def has(self, endpoint: Endpoint, ability: Ability) -> bool | None:
        """Ask about an ability that the family's `has` can tell. None if it has not said yet."""
        if (known := self._known(endpoint, ability)) is not None:
            return bool(known)
        test = functools.partial(endpoint.family.probes.has, ability=ability)
        return await self._of_ranks(endpoint, ability, test)

    def may_have(self, endpoint: Endpoint, ability: Ability) -> bool:
        """Go by what we know, and ask nothing."""
        return self._known(endpoint, ability) is not False

    def is_known_to_have(self, endpoint: Endpoint, ability: Ability) -> bool:
        return self._known(endpoint, ability) is True

    def note_lack(self, endpoint: Endpoint, ability: Ability) -> None:
        """A request has shown that, whatever the engine said when it was asked."""
        (answer := asyncio.get_running_loop().create_future()).set_result(False)
        asked = self._asked.setdefault(endpoint.lifecycle.epoch, {})
        asked[ability, endpoint.builds] = _Question(answer, clock.now())

    def is_known_to_keep_salt(self, endpoint: Endpoint, route: Route) -> bool:
        """This asks nothing, and so is much cheaper than `keeps_salt`."""
        return self._known(endpoint, route) is True

    async def keeps_salt(self, endpoint: Endpoint, route: Route) -> bool:
        """Say whether a request on the route shares cached blocks only with those of its salt."""
        if not self._has_store and all(rank.cache_tokens == 0 for rank in endpoint.ranks):
            return True
        probes, answer = endpoint.family.probes, None
        by_version = all(probes.may_keep_salt(one.version, route) for one in endpoint.builds)
        if self._may_ask:
            test = functools.partial(keeps_salt, route=route)
            answer = await self._of_ranks(endpoint, route, test, by_version)
        return by_version if answer is None else answer

    async def render_differently(self, one: Endpoint, other: Endpoint) -> bool:
        """Say whether the two have shown that they make different prompts of one chat."""
        ours = await self._find_once(one, TOKENIZE, lambda: self._render_sample(one))
        theirs = await self._find_once(other, TOKENIZE, lambda: self._render_sample(other))
        return bool(ours and theirs and ours != theirs)

    async def counts_cached_tokens(self, endpoint: Endpoint) -> bool | None:
        if not self.may_have(endpoint, Ability.CACHED_TOKENS):
            return False
        if not self._may_ask:
            return None
        return await self._of_ranks(endpoint, Ability.CACHED_TOKENS, counts_cached_tokens)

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

    async def _find_once(
        self,
        endpoint: Endpoint,
        about: Ability | Route,
        ask: Callable[[], Coroutine[None, None, T | None]],
    ) -> T | None:
        """Like `find_out`, but only one of a door's workers asks."""

        async def ask_once(share: ShareFinding) -> Any:
            name = about.path if isinstance(about, Route) else about.name
            key = endpoint.address, endpoint.builds, name, *(rank.name for rank in endpoint.ranks)
            return await share(key, began_at, ask)

        share, began_at = self._share, endpoint.lifecycle.epoch.began_at
        return await self.find_out(endpoint, about, (lambda: ask_once(share)) if share else ask)

    def _known(self, endpoint: Endpoint, about: Hashable) -> object:
        """Return the answer that we have, or else None."""
        if (lacks := endpoint.traits.lacks) and isinstance(about, Ability) and about.name in lacks:
            return False
        asked = self._asked.get(endpoint.lifecycle.epoch)
        question = asked.get((about, endpoint.builds)) if asked else None
        return question.answer.result() if question and question.answer.done() else None

    async def _of_ranks(
        self, endpoint: Endpoint, about: Ability | Route, test: _Test, if_unshown: bool = False
    ) -> bool | None:
        """Return None if no rank has failed the test, but some could not be asked."""

        async def test_one(rank: Rank) -> bool | None:
            try:
                answer = await test(functools.partial(self._questions.answer, rank))
            except ProxyError:
                return None
            return if_unshown if answer is None else answer

        async def test_all() -> bool | None:
            # Ranks that share a port share their flags, so one of them speaks for all.
            ranks = {rank.engine_name: rank for rank in reversed(endpoint.ranks)}
            answers = await asyncio.gather(*map(test_one, ranks.values()))
            return False if False in answers else all(answers) or None

        return await self._find_once(endpoint, about, test_all)

    async def _render_sample(self, endpoint: Endpoint) -> list[int] | None:
        ask = functools.partial(self._questions.answer, endpoint.ranks[0])
        try:
            return await render_sample(ask)
        except ProxyError:
            return None
