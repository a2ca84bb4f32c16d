"""The prefillers and decoders that the front door knows, by flag or by heartbeat."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable

from pd_proxy.admin.holds import Holds
from pd_proxy.connectors import CONNECTORS
from pd_proxy.settings import Settings
from proxy_core.link.links import Links
from proxy_core.members.engine import Engine, EngineSpec
from proxy_core.members.health import State
from proxy_core.members.pool import Pool
from proxy_core.members.prober import Prober
from proxy_core.routing.policies import DECODE_POLICIES, PREFILL_POLICIES
from proxy_core.upstream import Upstream
from registry.address import Address
from registry.leases import LeaseTable
from registry.listener import Answer
from registry.messages import Goodbye, Heartbeat, Role, encode_order, encode_roster
from registry.tally import Tally

log = logging.getLogger(__name__)

_MODELS_REMEMBERED = 1024
# For each pool, so that registrations cannot take all our memory and probing time.
MOST_ENGINES = 4096
_MOST_RANKS = 65536


class Cluster:
    def __init__(
        self, settings: Settings, prober: Prober, links: Links, upstream: Upstream
    ) -> None:
        self.prefillers = Pool(
            "prefill", PREFILL_POLICIES[settings.prefill_policy](), settings.max_per_prefiller
        )
        self.decoders = Pool(
            "decode", DECODE_POLICIES[settings.decode_policy](), settings.max_per_rank
        )
        self.our_name = secrets.token_hex(4)  # under which DP proxies report our requests
        # A model whose engines have all left is out of service, which is not the same as unknown.
        self.models_of_the_departed: deque[str] = deque(maxlen=_MODELS_REMEMBERED)
        self.on_change: list[Callable[[], None]] = []
        self.dropped = Tally(log, "surplus", "keyless")
        self._upstream = upstream
        self.holds = Holds()
        self._answers: dict[Engine, Answer] = {}
        self._with_key: set[Engine] = set()
        # Still probed, since their open requests would hang if they froze.
        self._departing: list[Engine] = []
        self._connector = CONNECTORS[settings.connector]
        # With round-robin a DP proxy picks its own rank, unless we have to know which it will be.
        must_know = self._connector.binds_decode_rank or settings.max_local_prefill > 0
        self._nodes_pick_ranks = self.decoders.policy.picks_only_the_node and not must_know
        self._pools = {Role.PREFILL: self.prefillers, Role.DECODE: self.decoders}
        self._leases: LeaseTable[Engine] = LeaseTable(settings.lease)
        self._prober = prober
        self._links = links if settings.link == "auto" else None
        for pool, specs in ((self.prefillers, settings.prefill), (self.decoders, settings.decode)):
            for spec in specs:
                self._record(self.add(pool, spec, named=True), None)

    def engines(self) -> list[Engine]:
        return [*self.prefillers.engines.values(), *self.decoders.engines.values()]

    def pool_of(self, engine: Engine) -> Pool:
        return self.prefillers if engine.role == self.prefillers.role else self.decoders

    def receive(self, message: Heartbeat | Goodbye, answer: Answer, has_key: bool) -> None:
        if message.http_address in self.holds.removed:
            if self.holds.turn_away(message):
                log.warning(
                    "%s sends heartbeats, but an operator has removed that address; "
                    "POST it to /instances/add to let it in",
                    message.http_address,
                )
            return
        pool = self._pools[message.role]
        engine = pool.engines.get(message.http_address)
        if engine in self._with_key and not has_key:
            self.dropped.add(
                "keyless", f"{message.http_address} has the key; a message in its name did not"
            )
            return
        if isinstance(message, Heartbeat):
            if (engine is None or message != engine.heartbeat) and _is_full(pool, engine, message):
                self.dropped.add(
                    "surplus", f"no room for {message.http_address} among {pool.role}s"
                )
                return
            if engine is None:
                engine = self.add(pool, EngineSpec(message.http_address), named=False)
                log.info("%s joined", engine.label)
            if has_key:
                self._with_key.add(engine)
            self._answers[engine] = answer
            self.holds.hear(message)
            self._renew(engine, message)
            self._send_order(engine)
            if message.group:
                answer(encode_roster(self._peers_of(engine)))
        # A late goodbye must not remove the process that has since taken over the address.
        elif engine and engine.heartbeat and engine.heartbeat.incarnation == message.incarnation:
            self.leave(engine, "it said goodbye")

    def apply_holds(self, engine: Engine) -> None:
        self._record(engine, engine.heartbeat)
        self._send_order(engine)

    def _send_order(self, engine: Engine) -> None:
        if engine.heartbeat and (order := self.holds.order_for(engine.heartbeat)):
            self._answers[engine](encode_order(order))

    async def expire_leases(self) -> None:
        while True:
            now = time.monotonic()
            for engine in self._leases.expire(now):
                # While we were held up, its heartbeats could not reach us.
                if self._prober.own_pauses.any_since(now - self._leases.duration):
                    self._leases.renew(engine, now)
                else:
                    self.leave(engine, f"no heartbeat for {self._leases.duration:g} s")
            self._forget_the_idle()
            await asyncio.sleep(self._leases.next_expiry(now) - now)

    def _peers_of(self, node: Engine) -> list[Address]:
        has_key = node in self._with_key
        return [
            Address(peer.address.host, peer.heartbeat.group.port)
            for peer in self.pool_of(node).group_of(node)
            if peer is not node and (peer in self._with_key) == has_key
            if peer.heartbeat and peer.heartbeat.group
        ]

    def _forget_the_idle(self) -> None:
        for engine in list(self._departing):
            if not any(member.in_flight for member in engine.members):
                self._departing.remove(engine)
                self._prober.forget(engine)

    def add(self, pool: Pool, spec: EngineSpec, named: bool) -> Engine:
        for engine in self._departing:
            if engine.spec == spec and engine.role == pool.role:
                # It is back, and its open requests are still on its books.
                self._departing.remove(engine)
                pool.engines[spec.address], engine.named = engine, named
                return engine
        engine = pool.add(spec, named)
        engine.picks_own_ranks = self._nodes_pick_ranks
        self._prober.watch(engine, self._health_changed)
        return engine

    def _health_changed(self, engine: Engine) -> None:
        self._upstream.follow_health(engine, can_be_replaced=not self.pool_of(engine).why_empty())
        self._announce_change()

    def _announce_change(self) -> None:
        for notify in self.on_change:
            notify()

    def _renew(self, engine: Engine, heartbeat: Heartbeat) -> None:
        before = engine.heartbeat
        self._leases.renew(engine, time.monotonic())
        self._record(engine, heartbeat)
        restarted = before is not None and before.incarnation != heartbeat.incarnation
        was_ready = before is None or before.ready
        if restarted:
            log.info("%s restarted", engine.label)
        if was_ready and not heartbeat.ready:
            log.info("%s is not ready: %r", engine.label, engine.standby_reason)
        if restarted or (heartbeat.ready and not was_ready):
            self._prober.probe_now(engine)

    def leave(self, engine: Engine, why: str) -> None:
        pool = self.pool_of(engine)
        self._answers.pop(engine, None)
        self._leases.release(engine)
        self._with_key.discard(engine)
        if engine.named:
            # The operator named it, so its probes alone decide.
            self._record(engine, None)
            self._prober.probe_now(engine)
            return
        del pool.engines[engine.address]
        self._departing.append(engine)
        self._forget_the_idle()
        remembered = self.models_of_the_departed
        remembered.extend(engine.model_names.difference(remembered))
        engine.heartbeat, engine.standby_reason = None, f"it has left: {why}"
        pool.regroup(engine)
        if self._links:
            self._links.follow(engine)
        self._announce_change()
        log.info("%s left: %s", engine.label, why)

    def _objection(self, engine: Engine) -> str:
        channels = self._connector.side_channels
        ours = set(channels(engine)) if self.pool_of(engine) is self.prefillers else set()
        for other in self.prefillers.engines.values() if ours else ():
            in_use = other is not engine and other.state in (State.STARTING, State.UP)
            if in_use and (shared := ours.intersection(channels(other))):
                where = min(map(str, shared))
                return f"{other.address} has the KV address {where} too: give each its own ,kv="
        return self._connector.objection(engine)

    def _record(self, engine: Engine, heartbeat: Heartbeat | None) -> None:
        was_node, group = bool(engine.node_ranks), engine.group
        engine.hear(heartbeat)
        if engine.group != group:
            self.pool_of(engine).regroup(engine)
        load = heartbeat.load if heartbeat else {}
        if (was_node or engine.node_ranks) and load is not engine.load:
            engine.hear_load(load, self.our_name)
        # A node that is ready has no drained peer, and need not be compared with any.
        nodes = self.pool_of(engine).group_of(engine) if heartbeat and not heartbeat.ready else []
        is_said_to_be = any(node.heartbeat and node.heartbeat.drained for node in nodes)
        engine.is_drained = is_said_to_be or self.holds.is_drained(engine.address)
        if engine.is_drained:
            reason = f"an operator has drained {'its group' if engine.group else 'it'}"
        elif heartbeat and not heartbeat.ready:
            reason = heartbeat.reason or "it is not ready"
        elif (reason := self._objection(engine)) not in ("", engine.standby_reason):
            log.warning("%s gets no work: %s", engine.label, reason)
        engine.standby_reason = reason
        if self._links:
            self._links.follow(engine)
        self._announce_change()


def _is_full(pool: Pool, engine: Engine | None, heartbeat: Heartbeat) -> bool:
    others = [other for other in pool.engines.values() if other is not engine]
    ranks = sum(len(other.members) + len(other.node_ranks) for other in others)
    wanted = heartbeat.dp_size + sum(rank.dp_size for rank in heartbeat.ranks)
    return len(others) >= MOST_ENGINES or ranks + wanted > _MOST_RANKS
