"""Learning whether the engines' KV store obeys `cache_salt`, and if not, whose KV it holds.

vLLM's ExampleConnector finds KV by the tokens alone, so it can serve only one set of weights. We
leave a prompt of our own in the store, the tracer. Other weights may use the store only once they
cannot find the tracer, which shows that it has been emptied, or that it obeys the salt.

Several workers go by the latest tracer, and by what any of them has found out or may have written.
"""

import asyncio
import random
import secrets

import msgspec

from pd_proxy.discovery.questions import Questions
from proxy_core.api import COMPLETIONS
from proxy_core.api.reader import Reader
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import ProxyError
from proxy_core.family.requests import CACHE_SALT
from proxy_core.http.messages import Reply
from proxy_core.tasks import spawn
from registry import clock

_LENGTH = 3 * 128 + 7
_IDS = range(40, 120)
_COUNTERS_LAG = 2.0
# While the store is another's, we look again this often.
_RECHECK = 1.0

Pair = tuple[Rank, Rank]  # a prefiller and a decoder


class Tracer(msgspec.Struct, frozen=True, omit_defaults=True):
    """It is kept in the state file."""

    weights: str
    seed: int
    length: int
    number: int = 0  # how many have come before it

    def prompt(self) -> list[int]:
        return random.Random(self.seed).choices(_IDS, k=self.length)


class Examination(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one worker tells the others."""

    tracer: Tracer | None = None
    obeys_salt: bool = False
    is_written: bool = False
    looks: int = 0  # those for the tracer that it has finished


class KvStore:
    """Examines the store for one set of weights at a time."""

    def __init__(self, questions: Questions, prober: Prober) -> None:
        self.tracer: Tracer | None = None
        self.obeys_salt = False  # as far as the engines have shown
        self.looking: asyncio.Task[None] | None = None
        self._questions, self._prober = questions, prober
        self._is_examined = False
        self._is_written = True  # whether its weights may have used it since we last looked
        self._refused: tuple[str, float] = "", 0  # the weights, and until when
        self._looks = 0
        self._others: dict[str, Examination] = {}

    def restore(self, tracer: Tracer | None) -> None:
        self.tracer = tracer

    def say(self) -> Examination:
        if not self.tracer:
            return Examination()
        return Examination(self.tracer, self.obeys_salt, self._is_written, self._looks)

    def hear(self, worker: str, said: Examination, is_recent: bool) -> None:
        """What is not recent may have been said of another store."""
        before, self._others[worker] = self._others.get(worker), said
        if said.tracer and (not self.tracer or _order(said.tracer) > _order(self.tracer)):
            self.tracer, self._is_written = said.tracer, True
        elif before and said.looks > before.looks and said.tracer == self.tracer:
            self._is_written = False
        if is_recent and said.obeys_salt:
            self.obeys_salt = self._is_examined = True

    def forget(self, worker: str) -> None:
        self._is_written |= self._others.pop(worker, None) is not None

    def may_serve(self, weights: str) -> bool:
        return self.obeys_salt or not self.tracer or self.tracer.weights == weights

    def examine(self, pair: Pair, weights: str) -> asyncio.Task[None] | None:
        """Return the look that may yet change our answers, if there is one."""
        self._is_written |= self.may_serve(weights)
        if self._is_examined and self.may_serve(weights):
            return None
        if self.looking and not self.looking.done():
            return self.looking
        if self._refused[0] == weights and clock.now() < self._refused[1]:
            return None
        self.looking = spawn(self._look(pair, weights))
        return self.looking

    async def _look(self, pair: Pair, weights: str) -> None:
        try:
            old = None if self.may_serve(weights) else self.tracer
            if old and await self._may_hold(pair, old):
                self._refused, self._looks = (weights, clock.now() + _RECHECK), self._looks + 1
                return
            room = min(rank.endpoint.max_model_len for rank in pair) - 2
            length = int(min(_LENGTH, room))
            # ExampleConnector never finds a prompt that ends one token after a block.
            length -= length % 8 == 1
            number = self.tracer.number + 1 if self.tracer else 0
            tracer = Tracer(weights, secrets.randbits(48), length, number)
            await self._send(pair[0], tracer, salt := _new_salt())
            self.tracer = tracer
            is_hidden = await self._finds(pair, tracer, _new_salt()) is False
            # That shows nothing of a store that does not find it under its own salt either.
            if is_hidden and await self._finds(pair, tracer, salt):
                self.obeys_salt = True
            self._is_examined = True
        except ProxyError:
            self._refused = weights, clock.now() + _RECHECK

    async def _may_hold(self, pair: Pair, tracer: Tracer) -> bool:
        """The old weights may have refilled an emptied store, so then we put the tracer back."""
        was_written, self._is_written = self._is_written, False
        was_written |= any(one.is_written for one in self._others.values())
        try:
            if await self._finds(pair, tracer, _new_salt()):
                return True
            if is_doubted := was_written or self._is_written:
                await self._send(pair[0], tracer, _new_salt())
            return is_doubted
        except ProxyError:
            self._is_written |= was_written
            raise

    async def _finds(self, pair: Pair, tracer: Tracer, salt: str) -> bool | None:
        """A prefiller reads the store too, so we turn to it if the decoder shows nothing."""
        is_found = await self._finds_on(pair[1], tracer, salt)
        return await self._finds_on(pair[0], tracer, salt) if is_found is None else is_found

    async def _finds_on(self, rank: Rank, tracer: Tracer, salt: str) -> bool | None:
        """Say whether the tracer's KV is there under the salt. None if the rank does not show."""
        before = await self._pulled(rank)
        reply = await self._send(rank, tracer, salt)
        usage = Reader(COMPLETIONS).whole(reply.body).usage
        if (cached := COMPLETIONS.cached_tokens(usage)) is not None:
            return cached > 0
        after = await self._pulled(rank)
        is_shown = reply.head.status == 200 and before is not None and after is not None
        return after != before if is_shown else None

    async def _send(self, rank: Rank, tracer: Tracer, salt: str) -> Reply:
        salt_field = CACHE_SALT
        fields = {"prompt": tracer.prompt(), "max_tokens": 1, salt_field: salt}
        return await self._questions.answer(rank, COMPLETIONS, fields)

    async def _pulled(self, rank: Rank) -> int | None:
        # A DP proxy reports its ranks' counts too late to tell one request from the next.
        if rank.endpoint.is_node:
            return None
        await self._prober.read_gauges(rank.endpoint, clock.now(), _COUNTERS_LAG)
        counts = rank.endpoint.prompt_tokens.get(rank.name)
        return counts.pulled if counts else None


def _order(tracer: Tracer) -> tuple[int, int]:
    """Of two tracers, the one for which this is greater counts as the later."""
    return tracer.number, tracer.seed


def _new_salt() -> str:
    return secrets.token_hex(16)
