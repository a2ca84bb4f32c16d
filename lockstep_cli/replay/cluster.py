"""A model of front doors with their prefillers and decoders, which runs the real policies."""

import functools
import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from lockstep_cli.replay import sticky
from lockstep_cli.replay.clock import Clock
from lockstep_cli.replay.decode import DecodeRank, Decoders, Group, Stream
from lockstep_cli.replay.front_doors import FrontDoor, SharingDoor
from lockstep_cli.replay.outcome import Outcome
from lockstep_cli.replay.prefill import Prefiller, Prefillers, new_engines
from lockstep_cli.replay.prompts import Turn
from pd_proxy.admission.claim import Claim
from pd_proxy.admission.order import Entry, Order
from pd_proxy.config.settings import QUEUE_TIMEOUT
from pd_proxy.scheduling.matching import Constraints
from pd_proxy.scheduling.placement import Placement
from proxy_core.scheduling.load import Reservation
from proxy_core.scheduling.policy import with_room
from proxy_core.upstream import TICK

STICKY = "sticky"
_ANY_ENGINE = Constraints("")


@dataclass(frozen=True)
class Cluster:
    prefillers: Prefillers
    decoders: Decoders
    transfer_time: float  # for each token that a decoder lacks
    tokenize_time: float  # for each token of a prompt
    front_doors: int = 1
    seed: int = 0  # for when several doors first speak


@dataclass(frozen=True)
class Traffic:
    """Without `agents`, each request is sent at its own time of arrival."""

    conversations: Sequence[Sequence[Turn]]
    agents: int = 0
    longest_think_time: float = math.inf

    @property
    def requests(self) -> int:
        return sum(map(len, self.conversations))


@dataclass(eq=False, slots=True, kw_only=True)
class _Request(Entry):
    turn: Turn
    later_turns: Iterator[Turn] | None  # of its agent's conversation
    last_rank: DecodeRank | None  # that conversation's
    door: FrontDoor = field(init=False)
    reservation: Reservation[DecodeRank] = field(init=False)
    placement: Placement = field(init=False)
    admitted: float = 0


class ClusterModel:
    """Plays traffic through one decode policy, in simulated time.

    With `decode_only`, nothing that comes before a request's decode delays it. `auto` still learns
    how long those things would have taken on an idle prefiller.

    Several front doors have one queue, and know at once which slots are taken.
    """

    def __init__(self, cluster: Cluster, policy: str, decode_only: bool = False) -> None:
        self._cluster, self._decode_only = cluster, decode_only
        self._clock, self._outcome = Clock(), Outcome()
        self._is_sticky = policy == STICKY
        self._prefillers = new_engines(cluster.prefillers)
        self._groups = [
            Group(cluster.decoders, self._clock) for _ in range(cluster.decoders.groups)
        ]
        self._doors = deque(self._new_doors(policy))  # the first gets the next request
        self._order: Order[_Request] = Order(QUEUE_TIMEOUT)
        self._next_tick = 0.0

    def run(self, traffic: Traffic, on_request: Callable[[], None]) -> Outcome:
        self._traffic, self._on_request = traffic, on_request
        self._conversations = iter(traffic.conversations)
        for _ in range(min(traffic.agents, len(traffic.conversations))):
            self._go_on(iter(()), None)
        for conversation in () if traffic.agents else traffic.conversations:
            for turn in conversation:
                self._clock.call_after(turn.request.arrival, self._arrive, turn, None, None)
        self._clock.run()
        outcome, groups = self._outcome, self._groups
        outcome.idle_share = sum(g.idle_time for g in groups) / sum(g.time_in_steps for g in groups)
        outcome.computed_tokens += sum(one.computed for one in self._prefillers)
        return outcome

    def _new_doors(self, policy: str) -> Sequence[FrontDoor]:
        of_prefillers = policy if policy == "round-robin" else "prefix"
        policies = of_prefillers, "least-tokens" if self._is_sticky else policy
        loads = [
            ([one.new_load() for one in self._prefillers], [one.new_load() for one in self._groups])
            for _ in range(self._cluster.front_doors)
        ]
        if len(loads) == 1:
            return [FrontDoor(policies, *loads[0])]
        doors = [SharingDoor(policies, *one) for one in loads]
        draw = random.Random(self._cluster.seed)
        for door in doors:
            door.join(doors, self._clock, draw)
        return doors

    def _go_on(self, turns: Iterator[Turn], last_rank: DecodeRank | None) -> None:
        """An agent thinks, and sends its next turn or the first of the next conversation."""
        if not (turn := next(turns, None)):
            turns, last_rank = iter(next(self._conversations, ())), None
        if turn := turn or next(turns, None):
            think_time = min(turn.request.think_time, self._traffic.longest_think_time)
            self._clock.call_after(think_time, self._arrive, turn, turns, last_rank)

    def _arrive(self, turn: Turn, later: Iterator[Turn] | None, last: DecodeRank | None) -> None:
        claim = Claim(since=self._clock.now)
        self._order.add(
            _Request(_ANY_ENGINE, turn.demand, claim, turn=turn, later_turns=later, last_rank=last)
        )
        self._admit()
        self._on_request()

    def _admit(self) -> None:
        now = self._clock.now
        while self._order.size:
            (door := self._doors[0]).catch_up()
            if not (endpoints := with_room(door.decoders)):
                return
            if now >= self._next_tick:
                # As in a proxy, the load lags behind the tokens by up to a tick.
                self._next_tick = (now // TICK + 1) * TICK
                for group in self._groups:
                    group.update_load()
                for one in self._doors:
                    one.note_load()
                continue
            self._doors.rotate(-1)
            request = self._order.take(self._order.turns(now)[0], door.policy, endpoints, now)
            request.placement = Placement(door.placer, request.demand, _ANY_ENGINE, True, now)
            request.door, demand = door, request.placement.demand
            rank = sticky.stays_on(request.last_rank, endpoints) if self._is_sticky else None
            rank = rank or door.policy.pick(endpoints, demand)
            request.reservation, request.admitted = door.policy.reserve(rank, demand), now
            rank.group.count_slots(rank.position)
            door.note_load()
            self._prefill(request, rank)

    def _prefill(self, request: _Request, rank: DecodeRank) -> None:
        turn, door, now = request.turn, request.door, self._clock.now
        if self._decode_only and not door.placer.may_skip_prefillers:
            self._decode(request, 0)
            return
        tokenizing = self._cluster.tokenize_time * turn.request.prompt_tokens
        if request.placement.why_prefill_locally(rank, _ANY_ENGINE, now) or (
            self._is_sticky and sticky.prefills_locally(rank, turn)
        ):
            self._outcome.local_prefills += 1
            self._send(request, tokenizing, rank.cache.take(turn), is_local=True)
            return
        prefiller = door.prefill_policy.pick(door.prefillers, turn.demand)
        ahead, reservation = prefiller.tokens, door.prefill_policy.reserve(prefiller, turn.demand)
        seconds = prefiller.engine.compute(turn, now + tokenizing, not self._decode_only) - now
        self._after(seconds, self._transfer, request, reservation, ahead, seconds)

    def _transfer(
        self, request: _Request, prefill: Reservation[Prefiller], ahead: int, seconds: float
    ) -> None:
        prefill.release()
        request.door.note_load()
        request.placement.note_prefill(seconds, ahead, prefill.tokens, self._clock.now)
        self._outcome.moved_tokens += (moved := request.reservation.rank.cache.take(request.turn))
        self._send(request, self._cluster.transfer_time * moved, 0, is_local=False)

    def _send(self, request: _Request, delay: float, to_compute: int, is_local: bool) -> None:
        """The decoder gets the request, and can begin it after the delay."""
        # If the delay is skipped, `auto` must still learn of it.
        sent, rank = self._clock.now - (delay if self._decode_only else 0), request.reservation.rank
        request.door.catch_up()
        request.placement.note_decode_sent(rank, request.demand.tokens, is_local, sent)
        self._outcome.computed_tokens += to_compute
        self._after(delay, self._decode, request, to_compute)

    def _after(self, seconds: float, function: Callable[..., None], *arguments: object) -> None:
        if self._decode_only:
            function(*arguments)
        else:
            self._clock.call_after(seconds, function, *arguments)

    def _decode(self, request: _Request, to_compute: int) -> None:
        hooks = (functools.partial(hook, request) for hook in (self._first_token, self._end))
        stream = Stream(request.turn, request.reservation, to_compute, *hooks)
        request.reservation.rank.group.add(stream)

    def _first_token(self, request: _Request) -> None:
        self._outcome.first_tokens.append(self._clock.now - request.claim.since)
        request.placement.note_output(request.reservation.rank, self._clock.now)

    def _end(self, request: _Request, stream: Stream) -> None:
        outcome, seconds = self._outcome, self._clock.now - stream.began
        request.door.catch_up()
        request.placement.note_whole_reply(stream.steps, self._clock.now)
        request.reservation.release()
        (rank := request.reservation.rank).group.count_slots(rank.position)
        request.door.note_load()
        outcome.waits.append(request.admitted - request.claim.since + stream.waited)
        outcome.tpots.append(seconds / stream.steps)
        outcome.turns.append(self._clock.now - request.claim.since)
        outcome.decode_time += seconds
        outcome.output_tokens += stream.steps
        outcome.prompt_tokens += request.turn.request.prompt_tokens
        if request.later_turns is not None:
            self._go_on(request.later_turns, rank)
        self._admit()
