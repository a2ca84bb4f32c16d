"""Simulated front doors, which say what busy ones would, in the product's own messages."""

import asyncio
import itertools
import random
from array import array
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from msgspec import Raw, msgpack, structs

from pd_proxy.doors.carrier import Carrier, Hearer, Kept
from pd_proxy.doors.division import places_of
from pd_proxy.doors.doors import Doors
from pd_proxy.doors.holdings import Holding
from pd_proxy.doors.letters import encoded
from pd_proxy.doors.messages import Signer, Snapshot, Worker, new_door_id
from pd_proxy.doors.parts import Part
from pd_proxy.doors.quotas import Quotas, key_of
from pd_proxy.kv.flow import Sent
from pd_proxy.kv.promises import Promise
from pd_proxy.kv.shared_salts import Said, SharedSalts
from pd_proxy.scheduling.cache_news import CacheNews
from pd_proxy.scheduling.hashing import whole_blocks
from pd_proxy.scheduling.prefix_cache import Added
from pd_proxy.scheduling.timings import Lesson
from pd_proxy.shared_state.caches import TOPIC, News
from pd_proxy.shared_state.clocks import Clocks
from pd_proxy.shared_state.kv import FLOWS, Flows
from pd_proxy.shared_state.ranks import OwnLoad, Ranks
from pd_proxy.shared_state.secret_topic import SecretTopic
from proxy_core.endpoints.endpoint import Rank
from proxy_core.scheduling.policy import Demand
from proxy_core.upstream import TICK
from registry import clock

RATE = 100
# These are as in the replay of real agents.
_BYTES_PER_TOKEN, _SYSTEM_TOKENS, _FIRST_TOKENS, _TURN_TOKENS = 4, 20_000, 100_000, 800
_TURNS, _SHARE_MOVED, _SHARE_HANDED_OFF = 23, 0.24, 0.87
_PREFILL_SECONDS, _DECODE_SECONDS, _TOKENS_A_SECOND = 0.4, 12, 40
_CONVERSATIONS_EACH = 64
_PROMISE_EVERY, _FLOWS_EVERY = 1.5, 0.5


@dataclass(slots=True)
class _Conversation:
    hashes: "array[int]"
    tokens: int
    turns_left: int
    prefiller: Rank
    decoder: Rank


class Agents:
    """Conversations whose turns go to any door."""

    def __init__(self, prefillers: Sequence[Rank], decoders: Sequence[Rank]) -> None:
        self.news, self.draw = CacheNews(), random.Random(0)
        self.names = {rank: rank.shared_name for rank in (*prefillers, *decoders)}
        self.keys = {rank: key_of(name) for rank, name in self.names.items()}
        self._prefillers, self.decoders = prefillers, decoders
        self.deployment = decoders[0].endpoint.deployment
        self._system = self._grown(array("Q"), _SYSTEM_TOKENS)
        self._conversations: deque[_Conversation] = deque()

    def add_some(self) -> None:
        self._conversations += [self._new() for _ in range(_CONVERSATIONS_EACH)]

    def next_turn(self) -> list[Added]:
        """Return what it adds to its prefiller, if it has one, and then to its decoder."""
        one, draw = self._conversations.popleft(), self.draw
        if is_new := not one.turns_left:
            one = self._new()
        self._conversations.append(one)
        if has_moved := draw.random() < _SHARE_MOVED:
            one.decoder = draw.choice(self.decoders)
        one.tokens, one.turns_left = one.tokens + _TURN_TOKENS, one.turns_left - 1
        one.hashes = self._grown(one.hashes, one.tokens)
        demand = Demand(one.tokens, one.hashes, one.tokens * _BYTES_PER_TOKEN)
        prefill = Added(one.prefiller, demand, _TURN_TOKENS, False, not is_new)
        decode = Added(one.decoder, demand, 0, False, not (is_new or has_moved))
        return [prefill, decode] if draw.random() < _SHARE_HANDED_OFF else [decode]

    def _new(self) -> _Conversation:
        ranks = self.draw.choice(self._prefillers), self.draw.choice(self.decoders)
        return _Conversation(self._system, _FIRST_TOKENS, self.draw.randint(1, 2 * _TURNS), *ranks)

    def _grown(self, hashes: "array[int]", tokens: int) -> "array[int]":
        more = whole_blocks(tokens * _BYTES_PER_TOKEN) - len(hashes)
        return hashes + array("Q", self.draw.randbytes(8 * more))


class Listener:
    """Keeps the real door's latest snapshot."""

    def __init__(self, signer: Signer) -> None:
        self.message, self.snapshot = b"", Snapshot(Worker("", ""), {})
        self.is_connected = asyncio.Event()
        self._signer = signer

    def connect(self, kept: list[Kept]) -> None:
        [(message, _)] = kept
        if isinstance(content := self._signer.open(message).content, Snapshot):
            self.message, self.snapshot = message, content
        self.is_connected.set()

    def receive(self, message: bytes) -> None:
        # Its sender is named near the start. Opening every message would slow the simulation.
        if self.snapshot.worker.id.encode() in message[:64]:
            self.connect([Kept(message, 0)])

    def disconnect(self, why: str) -> None:
        raise RuntimeError(why)


class _OneWay:
    """A carrier that brings nothing but the real door's first snapshot."""

    def __init__(self, store: Carrier, real: Listener) -> None:
        self.post, self.delete, self.flush, self._real = store.post, store.delete, store.flush, real

    async def run(self, hearer: Hearer) -> None:
        hearer.connect([Kept(self._real.message, 0)])
        await asyncio.Future()


def _part(part_name: str, saying: Callable[[float], object]) -> Part[Any]:
    class Scripted(Part[Any]):
        name, schema = part_name, Raw

        def say(self, now: float) -> object:
            return saying(now)

    return Scripted()


class Other:
    """Parts that do not depend on the load are said as the real door says them."""

    def __init__(
        self, signer: Signer, store: Carrier, real: Listener, agents: Agents, every: list["Other"]
    ) -> None:
        me = Worker.new(door_id := new_door_id(), door_id)
        self.doors = doors = Doors(me, signer, _OneWay(store, real))
        self.requests = 0
        self._real, self._agents, self._every = real, agents, every
        self._allowances, self._unsent = CacheNews(), News()
        self._topic = SecretTopic(doors, TOPIC, News, lambda *_: None)
        # The open legs of each role, with their ends, and the requests and tokens on each rank.
        self._legs = deque[tuple[float, int, int]](), deque[tuple[float, int, int]]()
        self._counts, self._tokens, self._handoffs = Counter[int](), Counter[int](), Counter[Rank]()
        self._salts, self._holding = Raw(), Raw()
        for name, raw in real.snapshot.parts.items():
            doors.add(_part(name, lambda _, raw=raw: raw))  # type: ignore[misc]
        doors.add(Clocks(clock.now()))
        doors.add(_part(Ranks.name, self._say_load))
        doors.add(_part(SharedSalts.name, lambda _: self._salts))
        doors.add(_part(Quotas.name, lambda _: self._holding))
        doors.before_each_tick(self._send_news)

    async def run(self) -> None:
        agents, now = self._agents, clock.now()
        agents.add_some()
        for number in range(RATE * _DECODE_SECONDS):
            self._open(1, agents.draw.choice(agents.decoders), _FIRST_TOKENS, now + number / RATE)
        self._promise()
        # The doors' ticks are not in step.
        await asyncio.sleep(agents.draw.uniform(0, TICK))
        async with self.doors.running(), asyncio.TaskGroup() as group:
            group.create_task(_every(1 / RATE, self._serve))
            group.create_task(_every(TICK, self._grow))
            group.create_task(_every(_FLOWS_EVERY, self._tell_flows))
            group.create_task(_every(_PROMISE_EVERY, self._promise))

    def _serve(self) -> None:
        agents, allowances, now = self._agents, self._allowances, clock.now()
        *prefill, decode = turn = agents.next_turn()
        self.requests += 1
        for added in turn:
            rank = cast(Rank, added.rank)
            self._unsent.cached.append(agents.news.tell(agents.names[rank], added, now))
            if added is decode:
                self._open(1, rank, added.demand.tokens, now + _DECODE_SECONDS)
                self._handoffs[rank] += bool(prefill)
            else:
                self._open(0, rank, added.work, now + _PREFILL_SECONDS)
        if allowances.lessons.take(now):
            lesson = Lesson("prefill", _PREFILL_SECONDS, (0, _TURN_TOKENS))
            self._unsent.lessons.append((agents.deployment, lesson))
        if not decode.has_continued and allowances.hurries.take(now):
            self.doors.hurry()

    def _open(self, role: int, rank: Rank, tokens: int, until: float) -> None:
        self._legs[role].append((until, key := self._agents.keys[rank], tokens))
        self._counts[key] += 1
        self._tokens[key] += tokens

    def _grow(self) -> None:
        for key in map(self._agents.keys.__getitem__, self._agents.decoders):
            self._tokens[key] += round(self._counts[key] * _TOKENS_A_SECOND * TICK)

    def _say_load(self, now: float) -> OwnLoad:
        for legs in self._legs:
            while legs and legs[0][0] < now:
                _, key, tokens = legs.popleft()
                self._counts[key] -= 1
                self._tokens[key] -= tokens
        by_rank = {key: (n, n, self._tokens[key]) for key, n in self._counts.items() if n}
        return OwnLoad([self.doors.me.door_id], by_rank)

    def _send_news(self) -> None:
        if self._unsent.cached:
            self._topic.send(self._unsent)
            self._unsent = News()

    def _tell_flows(self) -> None:
        sent = {
            str(rank.endpoint.address): {rank.name: Sent(n)} for rank, n in self._handoffs.items()
        }
        self.doors.send(FLOWS, Flows(self._agents.deployment, sent))
        self._handoffs.clear()

    def _promise(self) -> None:
        """These two parts name all the other workers."""
        real, me, now = self._real.snapshot, self.doors.me.id, clock.now()
        said = msgpack.decode(real.parts[SharedSalts.name], type=Said)
        heard = {one.doors.me.id: now for one in self._every if one is not self}
        promise = Promise(now, heard | {real.worker.id: said.promise.at}, said.promise.horizon, {})
        self._salts = encoded(structs.replace(said, promise=promise, has_unread=True))
        holding = msgpack.decode(real.parts[Quotas.name], type=Holding)
        place = places_of([me, real.worker.id, *heard])[me]
        self._holding = encoded(structs.replace(holding, place=place))
        # The length of its tick depends on how many it knows of.
        for one in self._every:
            if one is not self:
                self.doors.view.hear(1, Snapshot(one.doors.me, {}), now)


async def _every(seconds: float, function: Callable[[], None]) -> None:
    """It makes up for any time that it has lost."""
    for due in itertools.count(clock.now(), seconds):
        function()
        await asyncio.sleep(due + seconds - clock.now())
