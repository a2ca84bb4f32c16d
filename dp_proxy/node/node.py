"""Keeping the prober, the state file, the monitor and the PD proxies up to date with the group."""

import asyncio
import functools
import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from dp_proxy.node.local_ranks import LocalRanks
from dp_proxy.node.peer_group import PeerGroup
from dp_proxy.node.rank_store import RankStore, Remembered
from dp_proxy.node.readiness import Readiness
from dp_proxy.step_sync.monitor import Monitor
from dp_proxy.step_sync.peer_messages import PeerState
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import State
from proxy_core.endpoints.prober import Prober
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.errors import Cause
from proxy_core.upstream import Upstream
from registry.address import Address
from registry.counter import ThrottledCounter
from registry.hosts import Guard, Trust
from registry.listener import Answer
from registry.messages import Goodbye, Heartbeat, NodeCommand, RankCommand, Step

log = logging.getLogger(__name__)

_SAVE_AGAIN_AFTER = 1.0


@dataclass(eq=False)
class Node:
    """Applies each change in the node's ranks, peers or duty to all the parts that depend on it."""

    _local_ranks: LocalRanks
    _peer_group: PeerGroup
    store: RankStore
    _prober: Prober
    _monitor: Monitor
    _upstream: Upstream
    _guard: Guard  # of the register port

    def __post_init__(self) -> None:
        self._subscribers: list[Callable[[], None]] = []
        self.strangers = ThrottledCounter(log, "steps")
        self.readiness = Readiness(self._local_ranks, self._peer_group)
        # The monitor thread reads this too.
        self._trust: dict[Address, Trust] = {}
        self._prober.asker.follow_trust(lambda address: self._trust.get(address, Trust.NONE))
        # Remembered ranks that have not been admitted. They register only once, so we keep them in
        # the state file, for a process that has the --allow-network which we lack.
        self._kept_out: list[Address] = []
        self.incarnation = uuid.uuid4().hex
        self._stepping, self._was_broken = False, True
        self.why_not_serving = self.readiness.why_not_serving()  # as of the latest change

    def subscribe(self, on_change: Callable[[], None]) -> None:
        self._subscribers.append(on_change)

    def start(self, named: list[EndpointSpec]) -> None:
        for spec in named:
            self._trust[spec.address] = Trust.OURS
            self._prober.watch(self._local_ranks.pool.add(spec, named=True), self._health_changed)
        ranks_register = sum(spec.dp_size for spec in named) < self._local_ranks.size
        remembered = self.store.load(ranks_register)
        self.readiness.set_drained(remembered.drained)
        self._local_ranks.set_drained(remembered.drained_ranks)
        if remembered.stepping and not self._local_ranks.are_independent:
            self._stepping = True
            self._monitor.expect_steps()
        self._kept_out = list(remembered.ranks) if ranks_register else []
        for address in list(self._kept_out):
            self._when_admitted(address, functools.partial(self._recall, address))
        self._update()

    def _when_admitted(self, address: Address, callback: Callable[[], None]) -> None:
        def judge() -> None:
            if address in self._trust or self._guard.check(address.host):
                callback()

        self._guard.hosts.names.when_known(address.host, judge)

    def _recall(self, address: Address) -> None:
        if self._admit(address, "remembered from the last run"):
            self._local_ranks.doubt(address)
            self._monitor.suspect_steps()
            self._update()

    async def keep_saving(self) -> None:
        """Write the state file again after a failure, since a full disk may get room."""
        try:
            while True:
                await asyncio.sleep(_SAVE_AGAIN_AFTER)
                self._save()
        finally:
            self._save()

    def withdraw(self) -> None:
        self.readiness.start_draining()
        self._note_readiness()

    def obey(self, command: NodeCommand | RankCommand) -> None:
        if isinstance(command, RankCommand):
            others = self._local_ranks.drained - {command.rank}
            is_drain = command.command is NodeCommand.DRAIN
            self._local_ranks.set_drained(others | {command.rank} if is_drain else others)
            self._update()
            return
        self.readiness.set_drained(command is NodeCommand.DRAIN)
        self._save()
        self._note_readiness()

    def set_paused(self, paused: bool) -> None:
        self.readiness.set_paused(paused)
        self._note_readiness()

    def set_stuck(self, missing: list[str] | None) -> None:
        self.readiness.set_stuck(missing)
        self._note_readiness()

    def set_peers(self, peers: list[PeerState]) -> None:
        self._peer_group.set_peers(peers)
        self._note_readiness()

    def set_stepping(self, stepping: bool) -> None:
        self._stepping = stepping
        self._save()

    def receive(self, message: Heartbeat | Goodbye, answer: Answer, trust: Trust) -> None:
        if isinstance(message, Heartbeat):
            self._hear(message)
        elif rank := self._local_ranks.pool.endpoints.get(message.http_address):
            self._hear_goodbye(rank, message.incarnation)

    def stranger_stepped(self, step: Step) -> None:
        """With no state file, a step is all that we will ever hear from an old rank."""
        self._when_admitted(step.rank, functools.partial(self._hear_step, step))

    def _hear_step(self, step: Step) -> None:
        address = step.rank
        has_room = bool(self._local_ranks.why_not_whole())
        if has_room and self._admit(address, "joined by announcing a step"):
            self._update()
        if address in self._local_ranks.counted_ranks():
            self._monitor.count_step(step)
        elif self._local_ranks.are_independent:
            why = "ranks that do so share a collective, so leave out --independent"
            self.strangers.add("steps", f"{address} announces steps; {why}")
        else:
            self.strangers.add(
                "steps",
                f"{address} announces steps but is not one of our {self._local_ranks.size} ranks; "
                "check --dp-size, and spell each --rank as the rank announces itself",
            )

    def _hear(self, heartbeat: Heartbeat) -> None:
        self._admit(heartbeat.http_address, "joined")
        rank = self._local_ranks.pool.endpoints.get(heartbeat.http_address)
        if rank and heartbeat != rank.heartbeat:
            rank.note_heartbeat(heartbeat)
            if not heartbeat.incarnation:  # it is an original rank
                self._monitor.suspect_steps()
            # Whether it is ready is for our own probe to say: a rank's heartbeat never expires.
            self._prober.probe_now(rank)
            self._update()

    def _hear_goodbye(self, rank: Endpoint, incarnation: str) -> None:
        if rank.named or not rank.heartbeat or rank.heartbeat.incarnation != incarnation:
            self._prober.probe_now(rank)
            return
        self._forget(rank, "it said goodbye")
        self._update()

    def _forget(self, rank: Endpoint, why: str) -> None:
        log.info("%s left: %s", rank.label, why)
        self._local_ranks.remove(rank)
        self._stop_watching(rank)

    def _stop_watching(self, rank: Endpoint) -> None:
        self._prober.forget(rank)
        # Its open requests have the key already.
        del self._trust[rank.address]

    def _admit(self, address: Address, how: str) -> bool:
        if address in self._kept_out:
            self._kept_out.remove(address)
        trust = self._guard.hosts.trust_in(address.host)
        self._trust[address] = max(trust, self._trust.get(address, Trust.NONE))
        if rank := self._local_ranks.register(address):
            log.info("%s %s", rank.label, how)
            self._prober.watch(rank, self._health_changed)
            if surplus := self._local_ranks.one_too_many():
                self._forget(surplus, "too many ranks have registered")
        return rank is not None

    def _health_changed(self, rank: Endpoint) -> None:
        if rank.lifecycle.health is State.DOWN:
            self._local_ranks.doubt(rank.address)
        self._upstream.follow_health(rank, can_be_replaced=True)
        (pool := self._local_ranks.pool).set_family(pool.family_of_members())
        self._update()
        if (reason := rank.lifecycle.duty_reason) and not rank.lifecycle.is_drained:
            log.warning("%s gets no work: %s; check --dp-size", rank.label, reason)

    def _save(self) -> None:
        # A rank with an incarnation heartbeats, and so tells the next process about itself.
        registered_once = tuple(
            rank.address
            for rank in self._local_ranks.ranks
            if not rank.named and not (rank.heartbeat and rank.heartbeat.incarnation)
        )
        drains = self.readiness.drained, self._local_ranks.drained
        if not self._local_ranks.why_not_whole():
            self._kept_out.clear()
        self.store.save(Remembered((*registered_once, *self._kept_out), self._stepping, *drains))

    def _update(self) -> None:
        for rank in self._local_ranks.reseat():
            log.info("%s left: a newer rank has its place", rank.label)
            self._stop_watching(rank)
        self._monitor.set_ranks(self._local_ranks.counted_ranks())
        self._save()
        self._note_readiness()

    def _note_readiness(self) -> None:
        broken, reason = self.readiness.why_broken(), self.readiness.why_not_serving()
        if broken and not self._was_broken and self._stepping and not self.readiness.paused:
            # Ranks that share a collective cannot finish anything without the missing one.
            self._upstream.fail_all(503, f"the decode group broke: {broken}", Cause.DIED)
        elif self._was_broken and not broken:
            self._monitor.doubt_counts()
        if reason and reason != self.why_not_serving and not self.readiness.draining:
            # Until the group is first whole, the ranks' own lines say what is awaited.
            if not self.why_not_serving or not self._local_ranks.why_not_whole():
                log.warning("not serving: %s", reason)
        elif self.why_not_serving and not reason:
            whole = f"all {self._local_ranks.size} ranks answer"
            log.info("serving: %s", self._local_ranks.why_not_whole() or whole)
        self._was_broken, self.why_not_serving = bool(broken), reason
        for notify in self._subscribers:
            notify()
