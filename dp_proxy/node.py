"""Keeping the prober, the state file, the monitor and the PD proxies up to date with the group."""

import logging
import uuid
from collections.abc import Callable

from dp_proxy.group import Group
from dp_proxy.rank_store import RankStore, Remembered
from dp_proxy.step_sync.monitor import Monitor
from proxy_core.errors import Cause
from proxy_core.exchange import DRAINING
from proxy_core.members.engine import Engine, EngineSpec
from proxy_core.members.health import State
from proxy_core.members.prober import Prober
from proxy_core.upstream import Upstream
from registry.address import Address
from registry.messages import Goodbye, Heartbeat, LinkOffer, Role
from registry.tally import Tally

log = logging.getLogger(__name__)


class Node:
    def __init__(
        self, group: Group, store: RankStore, prober: Prober, monitor: Monitor, upstream: Upstream
    ) -> None:
        self.on_change: list[Callable[[], None]] = []
        self.strangers = Tally(log, "steps")
        self._group = group
        self._store = store
        self._prober = prober
        self._monitor = monitor
        self._upstream = upstream
        self.incarnation = uuid.uuid4().hex
        self._was_whole = self._stepping = self._draining = False

    def start(self, named: list[EngineSpec]) -> None:
        for spec in named:
            self._prober.watch(self._group.pool.add(spec, named=True), self._health_changed)
        ranks_register = sum(spec.dp_size for spec in named) < self._group.size
        remembered = self._store.load(ranks_register)
        for address in remembered.ranks if ranks_register else ():
            self._admit(address, "remembered from the last run")
            self._group.doubt(address)
        if remembered.stepping:
            self._monitor.expect_steps()
        self._update()

    def withdraw(self) -> None:
        self._draining = True
        self._update()

    def set_stepping(self, stepping: bool) -> None:
        self._stepping = stepping
        self._save()

    def receive(self, message: Heartbeat | Goodbye) -> None:
        if isinstance(message, Heartbeat):
            self._hear(message)
        elif rank := self._group.pool.engines.get(message.http_address):
            self._hear_goodbye(rank, message.incarnation)

    def stranger_stepped(self, address: Address) -> None:
        """With no state file, a step is all that we will ever hear from an old rank."""
        if self._group.why_not_whole() and self._admit(address, "joined by announcing a step"):
            self._update()
        if address in self._group.counted_ranks():
            self._monitor.count_step(address)
        else:
            self.strangers.add(
                "steps",
                f"{address} announces steps but is not one of our {self._group.size} ranks; "
                "check --dp-size, and spell each --rank as the rank announces itself",
            )

    def heartbeat(
        self, own_address: Address, register_port: int, link: LinkOffer | None
    ) -> Heartbeat:
        reason = DRAINING if self._draining else self._group.why_not_whole()
        return Heartbeat(
            Role.DECODE,
            own_address,
            zmq_address=Address(own_address.host, register_port).authority,
            incarnation=self.incarnation,
            ready=not reason,
            reason=reason,
            ranks=tuple(rank.report() for rank in self._group.ranks),
            link=link,
        )

    def _hear(self, heartbeat: Heartbeat) -> None:
        self._admit(heartbeat.http_address, "joined")
        rank = self._group.pool.engines.get(heartbeat.http_address)
        if rank and heartbeat != rank.heartbeat:
            rank.hear(heartbeat)
            # Whether it is ready is for our own probe to say: a rank's word has no lease.
            self._prober.probe_now(rank)
            self._update()

    def _hear_goodbye(self, rank: Engine, incarnation: str) -> None:
        if rank.named or not rank.heartbeat or rank.heartbeat.incarnation != incarnation:
            self._prober.probe_now(rank)
            return
        self._forget(rank, "it said goodbye")
        self._update()

    def _forget(self, rank: Engine, why: str) -> None:
        log.info("%s left: %s", rank.label, why)
        self._group.remove(rank)
        self._prober.forget(rank)

    def _admit(self, address: Address, how: str) -> bool:
        if rank := self._group.register(address):
            log.info("%s %s", rank.label, how)
            self._prober.watch(rank, self._health_changed)
            if surplus := self._group.one_too_many():
                self._forget(surplus, "too many ranks have registered")
        return rank is not None

    def _health_changed(self, rank: Engine) -> None:
        if rank.health.state is State.DOWN:
            self._group.doubt(rank.address)
        if rank.health.is_frozen:
            self._upstream.abandon(rank)
        self._update()
        if rank.standby_reason:
            log.warning("%s gets no work: %s; check --dp-size", rank.label, rank.standby_reason)

    def _save(self) -> None:
        # A rank with an incarnation heartbeats, and so tells the next process about itself.
        registered_once = tuple(
            rank.address
            for rank in self._group.ranks
            if not rank.named and not (rank.heartbeat and rank.heartbeat.incarnation)
        )
        self._store.save(Remembered(registered_once, self._stepping))

    def _update(self) -> None:
        for rank in self._group.reseat():
            log.info("%s left: a newer rank has its place", rank.label)
            self._prober.forget(rank)
        self._monitor.set_ranks(self._group.counted_ranks())
        self._save()
        reason = self._group.why_not_whole()
        if self._was_whole and reason:
            log.warning("not serving: %s", reason)
            # Ranks that share a collective cannot finish anything without the missing one.
            if self._stepping:
                self._upstream.fail_all(503, f"the decode group broke: {reason}", Cause.DIED)
        elif not self._was_whole and not reason:
            log.info("serving: all %d ranks answer", self._group.size)
        self._was_whole = not reason
        for notify in self.on_change:
            notify()
