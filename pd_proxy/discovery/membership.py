"""The prefillers and decoders that the front door knows, by flag or by heartbeat."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable

from pd_proxy.connectors import CONNECTORS
from pd_proxy.discovery.cordons import Cordons
from pd_proxy.link.links import Links
from pd_proxy.scheduling.policies import DECODE_POLICIES, PREFILL_POLICIES
from pd_proxy.settings import Settings
from proxy_core.endpoints.endpoint import Endpoint, EndpointSpec
from proxy_core.endpoints.health import State
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.prober import Prober
from proxy_core.upstream import Upstream
from registry.address import Address
from registry.counter import ThrottledCounter
from registry.leases import LeaseTable
from registry.listener import Answer
from registry.messages import Goodbye, Heartbeat, Role, encode_command, encode_roster

log = logging.getLogger(__name__)

_MODELS_REMEMBERED = 1024
# For each pool, so that registrations cannot take all our memory and probing time.
MOST_ENDPOINTS = 4096
_MOST_RANKS = 65536


class Membership:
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
        self.dropped = ThrottledCounter(log, "surplus", "keyless")
        self._upstream = upstream
        self.holds = Cordons()
        self._answers: dict[Endpoint, Answer] = {}
        self._with_key: set[Endpoint] = set()
        # Still probed, since their open requests would hang if they froze.
        self._departing: list[Endpoint] = []
        self._connector = CONNECTORS[settings.connector]
        # With round-robin a DP proxy picks its own rank, unless we have to know which it will be.
        must_know = self._connector.binds_decode_rank or settings.max_local_prefill > 0
        self._nodes_pick_ranks = self.decoders.policy.picks_only_the_node and not must_know
        self._pools = {Role.PREFILL: self.prefillers, Role.DECODE: self.decoders}
        self._leases: LeaseTable[Endpoint] = LeaseTable(settings.lease)
        self._prober = prober
        self._links = links if settings.link == "auto" else None
        for pool, specs in ((self.prefillers, settings.prefill), (self.decoders, settings.decode)):
            for spec in specs:
                self._record(self.add(pool, spec, named=True), None)

    def endpoints(self) -> list[Endpoint]:
        return [*self.prefillers.endpoints.values(), *self.decoders.endpoints.values()]

    def pool_of(self, endpoint: Endpoint) -> Pool:
        return self.prefillers if endpoint.role == self.prefillers.role else self.decoders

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
        endpoint = pool.endpoints.get(message.http_address)
        if endpoint in self._with_key and not has_key:
            self.dropped.add(
                "keyless", f"{message.http_address} has the key; a message in its name did not"
            )
            return
        if isinstance(message, Heartbeat):
            if (endpoint is None or message != endpoint.heartbeat) and _is_full(
                pool, endpoint, message
            ):
                self.dropped.add(
                    "surplus", f"no room for {message.http_address} among {pool.role}s"
                )
                return
            if endpoint is None:
                endpoint = self.add(pool, EndpointSpec(message.http_address), named=False)
                log.info("%s joined", endpoint.label)
            if has_key:
                self._with_key.add(endpoint)
            self._answers[endpoint] = answer
            self.holds.hear(message)
            self._renew(endpoint, message)
            self._send_order(endpoint)
            if message.group:
                answer(encode_roster(self._peers_of(endpoint)))
        # A late goodbye must not remove the process that has since taken over the address.
        elif (
            endpoint
            and endpoint.heartbeat
            and endpoint.heartbeat.incarnation == message.incarnation
        ):
            self.leave(endpoint, "it said goodbye")

    def apply_holds(self, endpoint: Endpoint) -> None:
        self._record(endpoint, endpoint.heartbeat)
        self._send_order(endpoint)

    def _send_order(self, endpoint: Endpoint) -> None:
        if endpoint.heartbeat and (order := self.holds.order_for(endpoint.heartbeat)):
            self._answers[endpoint](encode_command(order))

    async def expire_leases(self) -> None:
        while True:
            now = time.monotonic()
            for endpoint in self._leases.expire(now):
                # While we were held up, its heartbeats could not reach us.
                if self._prober.own_pauses.any_since(now - self._leases.duration):
                    self._leases.renew(endpoint, now)
                else:
                    self.leave(endpoint, f"no heartbeat for {self._leases.duration:g} s")
            self._forget_the_idle()
            await asyncio.sleep(self._leases.next_expiry(now) - now)

    def _peers_of(self, node: Endpoint) -> list[Address]:
        has_key = node in self._with_key
        return [
            Address(peer.address.host, peer.heartbeat.group.port)
            for peer in self.pool_of(node).group_of(node)
            if peer is not node and (peer in self._with_key) == has_key
            if peer.heartbeat and peer.heartbeat.group
        ]

    def _forget_the_idle(self) -> None:
        for endpoint in list(self._departing):
            if not any(member.in_flight for member in endpoint.members):
                self._departing.remove(endpoint)
                self._prober.forget(endpoint)

    def add(self, pool: Pool, spec: EndpointSpec, named: bool) -> Endpoint:
        for endpoint in self._departing:
            if endpoint.spec == spec and endpoint.role == pool.role:
                # It is back, and its open requests are still on its books.
                self._departing.remove(endpoint)
                pool.endpoints[spec.address], endpoint.named = endpoint, named
                return endpoint
        endpoint = pool.add(spec, named)
        endpoint.picks_own_ranks = self._nodes_pick_ranks
        self._prober.watch(endpoint, self._health_changed)
        return endpoint

    def _health_changed(self, endpoint: Endpoint) -> None:
        self._upstream.follow_health(
            endpoint, can_be_replaced=not self.pool_of(endpoint).why_empty()
        )
        self._announce_change()

    def _announce_change(self) -> None:
        for notify in self.on_change:
            notify()

    def _renew(self, endpoint: Endpoint, heartbeat: Heartbeat) -> None:
        before = endpoint.heartbeat
        self._leases.renew(endpoint, time.monotonic())
        self._record(endpoint, heartbeat)
        restarted = before is not None and before.incarnation != heartbeat.incarnation
        was_ready = before is None or before.ready
        if restarted:
            log.info("%s restarted", endpoint.label)
        if was_ready and not heartbeat.ready:
            log.info("%s is not ready: %r", endpoint.label, endpoint.standby_reason)
        if restarted or (heartbeat.ready and not was_ready):
            self._prober.probe_now(endpoint)

    def leave(self, endpoint: Endpoint, why: str) -> None:
        pool = self.pool_of(endpoint)
        self._answers.pop(endpoint, None)
        self._leases.release(endpoint)
        self._with_key.discard(endpoint)
        if endpoint.named:
            # The operator named it, so its probes alone decide.
            self._record(endpoint, None)
            self._prober.probe_now(endpoint)
            return
        del pool.endpoints[endpoint.address]
        self._departing.append(endpoint)
        self._forget_the_idle()
        remembered = self.models_of_the_departed
        remembered.extend(endpoint.model_names.difference(remembered))
        endpoint.heartbeat, endpoint.standby_reason = None, f"it has left: {why}"
        pool.regroup(endpoint)
        if self._links:
            self._links.follow(endpoint)
        self._announce_change()
        log.info("%s left: %s", endpoint.label, why)

    def _objection(self, endpoint: Endpoint) -> str:
        channels = self._connector.side_channels
        ours = set(channels(endpoint)) if self.pool_of(endpoint) is self.prefillers else set()
        for other in self.prefillers.endpoints.values() if ours else ():
            in_use = other is not endpoint and other.state in (State.STARTING, State.UP)
            if in_use and (shared := ours.intersection(channels(other))):
                where = min(map(str, shared))
                return f"{other.address} has the KV address {where} too: give each its own ,kv="
        return self._connector.objection(endpoint)

    def _record(self, endpoint: Endpoint, heartbeat: Heartbeat | None) -> None:
        was_node, group = bool(endpoint.node_ranks), endpoint.group
        endpoint.hear(heartbeat)
        if endpoint.group != group:
            self.pool_of(endpoint).regroup(endpoint)
        load = heartbeat.load if heartbeat else {}
        if (was_node or endpoint.node_ranks) and load is not endpoint.load:
            endpoint.hear_load(load, self.our_name)
        # A node that is ready has no drained peer, and need not be compared with any.
        nodes = (
            self.pool_of(endpoint).group_of(endpoint) if heartbeat and not heartbeat.ready else []
        )
        is_said_to_be = any(node.heartbeat and node.heartbeat.drained for node in nodes)
        endpoint.is_drained = is_said_to_be or self.holds.is_drained(endpoint.address)
        if endpoint.is_drained:
            reason = f"an operator has drained {'its group' if endpoint.group else 'it'}"
        elif heartbeat and not heartbeat.ready:
            reason = heartbeat.reason or "it is not ready"
        elif (reason := self._objection(endpoint)) not in ("", endpoint.standby_reason):
            log.warning("%s gets no work: %s", endpoint.label, reason)
        endpoint.standby_reason = reason
        if self._links:
            self._links.follow(endpoint)
        self._announce_change()


def _is_full(pool: Pool, endpoint: Endpoint | None, heartbeat: Heartbeat) -> bool:
    others = [other for other in pool.endpoints.values() if other is not endpoint]
    ranks = sum(len(other.members) + len(other.node_ranks) for other in others)
    wanted = heartbeat.dp_size + sum(rank.dp_size for rank in heartbeat.ranks)
    return len(others) >= MOST_ENDPOINTS or ranks + wanted > _MOST_RANKS
