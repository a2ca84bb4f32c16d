"""The prefillers and decoders that the front door knows, by flag or by heartbeat."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from pd_proxy.connectors.base import Connector
from pd_proxy.discovery.commands import Commands
from pd_proxy.discovery.cordons import Cordons
from pd_proxy.discovery.fit import Misfit, misfit
from pd_proxy.discovery.trust import TrustTable
from pd_proxy.link.links import Links
from pd_proxy.scheduling.matching import Matching
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import State
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.prober import Prober
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.upstream import Upstream
from registry import clock
from registry.address import Address
from registry.counter import ThrottledCounter
from registry.expiry import ExpiryTable
from registry.hosts import Trust
from registry.listener import Answer
from registry.messages import Goodbye, Heartbeat, Role, encode_command, encode_peers

log = logging.getLogger(__name__)

_MODELS_REMEMBERED = 1024
# A lost member may come back under another address, so we report it only for this long.
_LOST_FOR = 600.0
# For each pool, so that registrations cannot take all our memory and probing time.
MOST_ENDPOINTS = 4096
_MOST_RANKS = 65536


@dataclass(eq=False, repr=False)
class Membership:
    """Puts endpoints into the two pools and takes them out, and decides which are on duty."""

    prefillers: Pool
    decoders: Pool
    _matching: Matching
    _cordons: Cordons
    _registrations: ExpiryTable[Endpoint]
    _prober: Prober
    _links: Links
    _upstream: Upstream

    def __post_init__(self) -> None:
        self.our_name = self.decoders.our_name
        # A model whose engines have all left is out of service, which is not the same as unknown.
        self.models_of_the_departed: deque[str] = deque(maxlen=_MODELS_REMEMBERED)
        self.dropped = ThrottledCounter(log, "surplus", "keyless")
        self.commands = Commands()
        self.trust = TrustTable(self.prefillers, self.decoders)
        # When each member was lost that stopped its heartbeats without a goodbye, and why.
        self.lost: dict[Address, tuple[float, str]] = {}
        self._connector = Connector()
        self._answers: dict[Endpoint, Answer] = {}
        # Each removed address that still sends heartbeats, with the sender's incarnation.
        self.turned_away: dict[Address, str] = {}
        self._prober.asker.follow_trust(self.trust.of)
        # These have left but are still probed, since their open requests would hang if they froze.
        self._departing: list[Endpoint] = []
        self._awaited: set[Endpoint] = set()  # those of them that a reload is about to add

    def set_connector(self, connector: Connector) -> list[Endpoint]:
        """Return the members that it cannot use. Until `let_go`, open requests still can."""
        if connector is self._connector:
            return []
        self._connector = connector
        on_duty = [endpoint for endpoint in self.endpoints() if endpoint.lifecycle.is_on_duty]
        self._settle_family()
        dropped = [endpoint for endpoint in on_duty if connector.objection(endpoint)]
        for endpoint in dropped:
            self.pool_of(endpoint).keep_as_dropped(endpoint)
        for endpoint in self.endpoints():
            self.refresh(endpoint)
        return dropped

    def endpoints(self) -> list[Endpoint]:
        return [*self.prefillers.endpoints.values(), *self.decoders.endpoints.values()]

    def endpoints_with_work(self) -> list[Endpoint]:
        """Return the members, and those that have left but still have or may get requests."""
        dropped = (*self.prefillers.dropped, *self.decoders.dropped)
        return self.endpoints() + [e for e in self._departing if e.in_flight or e in dropped]

    def pool_of(self, endpoint: Endpoint) -> Pool:
        return self.prefillers if endpoint.role == self.prefillers.role else self.decoders

    def readmit(self, address: Address) -> None:
        self._cordons.readmit(address)
        self.turned_away.pop(address, None)

    def remember_models(self, models: Iterable[str]) -> None:
        self.models_of_the_departed.extend(set(models).difference(self.models_of_the_departed))

    def receive(self, message: Heartbeat | Goodbye, answer: Answer, trust: Trust) -> None:
        """Take in a registration that its port has admitted."""
        if self._cordons.is_removed(message.http_address):
            self._turn_away(message)
            return
        pool = self.prefillers if message.role is Role.PREFILL else self.decoders
        endpoint = pool.endpoints.get(message.http_address)
        if endpoint and self.trust.has_key(endpoint) and trust is not Trust.KEYED:
            self.dropped.add(
                "keyless", f"{message.http_address} has the key; a message in its name did not"
            )
            return
        if isinstance(message, Heartbeat):
            self._hear(pool, endpoint, message, answer, trust)
            return
        # A late goodbye must not remove the process that has since taken over the address.
        last = endpoint.heartbeat if endpoint else None
        if endpoint and last and last.incarnation == message.incarnation:
            self.leave(endpoint, "it said goodbye")

    def _turn_away(self, message: Heartbeat | Goodbye) -> None:
        before = self.turned_away.pop(address := message.http_address, None)
        if isinstance(message, Heartbeat):
            self.turned_away[address] = message.incarnation
            if before != message.incarnation:
                why = "an operator has removed that address; POST it to /instances/add to let it in"
                log.warning("%s sends heartbeats, but %s", address, why)

    def _hear(
        self,
        pool: Pool,
        endpoint: Endpoint | None,
        heartbeat: Heartbeat,
        answer: Answer,
        trust: Trust,
    ) -> None:
        is_news = endpoint is None or heartbeat != endpoint.heartbeat
        if is_news and _is_full(pool, endpoint, heartbeat):
            self.dropped.add("surplus", f"no room for {heartbeat.http_address} among {pool.role}s")
            return
        if endpoint is None:
            endpoint = self.add(pool, EndpointSpec(heartbeat.http_address), named=False)
            log.info("%s joined", endpoint.label)
        self.trust.raise_to(endpoint, trust)
        is_new_in_group = not endpoint.heartbeat or endpoint.heartbeat.group != heartbeat.group
        self._answers[endpoint] = answer
        self._cordons.hear(heartbeat)
        self.commands.hear(heartbeat)
        self._renew(endpoint, heartbeat)
        self._send_commands(endpoint)
        if heartbeat.group:
            self._introduce_peers(endpoint, to_all=is_new_in_group)

    def refresh(self, endpoint: Endpoint) -> None:
        """Work out its duty again, after an operator has named it or changed its cordon."""
        self._record(endpoint, endpoint.heartbeat)
        self._send_commands(endpoint)

    def _send_commands(self, endpoint: Endpoint) -> None:
        if heartbeat := endpoint.heartbeat:
            for command in self.commands.due(heartbeat, self._cordons.is_drained(endpoint.address)):
                self._answers[endpoint](encode_command(command))

    async def expire_registrations(self) -> None:
        while True:
            now = clock.now()
            for endpoint in self._registrations.expire(now):
                # While we were frozen, its heartbeats could not reach us.
                if self._prober.own_freezes.any_since(now - self._registrations.duration):
                    self._registrations.renew(endpoint, now)
                else:
                    self._lose(endpoint, now)
            self._forget_the_idle()
            self.lost = {at: it for at, it in self.lost.items() if it[0] > now - _LOST_FOR}
            await asyncio.sleep(self._registrations.next_expiry(now) - now)

    def _lose(self, endpoint: Endpoint, now: float) -> None:
        why = f"no heartbeat for {self._registrations.duration:g} s"
        if not (endpoint.named or endpoint.lifecycle.is_drained):
            self.lost[endpoint.address] = now, f"{endpoint.label} was lost: {why}"
        self.leave(endpoint, why)

    def _introduce_peers(self, node: Endpoint, to_all: bool) -> None:
        """A node's peers must hear of it at once, because they admit only the hosts we announce."""
        has_key = self.trust.has_key(node)
        listening = {
            peer: Address(peer.address.host, peer.heartbeat.group.port)
            for peer in self.pool_of(node).group_of(node)
            if self.trust.has_key(peer) == has_key and peer.heartbeat and peer.heartbeat.group
        }
        for told in listening if to_all else [node]:
            others = [address for peer, address in listening.items() if peer is not told]
            self._answers[told](encode_peers(others))

    def _forget_the_idle(self) -> None:
        for endpoint in list(self._departing):
            is_needed = endpoint in self._awaited or endpoint in self.pool_of(endpoint).dropped
            if not (endpoint.in_flight or is_needed):
                self._departing.remove(endpoint)
                self._prober.forget(endpoint)
                if not any(one.address == endpoint.address for one in self._departing):
                    self.trust.forget(endpoint.address)

    def add(self, pool: Pool, spec: EndpointSpec, named: bool) -> Endpoint:
        """The caller goes on to `refresh` it, or to record its heartbeat."""
        endpoint = self._outside(pool, spec)
        self._departing.remove(endpoint)
        pool.let_go(endpoint)
        endpoint.set_named(named)
        if named:
            self.trust.raise_to(endpoint, Trust.OURS)
        endpoint.expect_family(pool.family)
        pool.put_last(endpoint)
        self.lost.pop(spec.address, None)
        self._matching.forget()
        return endpoint

    async def look_ahead_at(self, pool: Pool, spec: EndpointSpec) -> None:
        """Probe an address that is about to be added, so that it can serve from that moment."""
        self._awaited.add(endpoint := self._outside(pool, spec))
        self.trust.raise_to(endpoint, Trust.OURS)
        await self._prober.probe(endpoint)

    def stop_looking_ahead(self) -> None:
        self._awaited.clear()

    def _outside(self, pool: Pool, spec: EndpointSpec) -> Endpoint:
        """Return an endpoint that is probed, but is not in the pool."""
        for endpoint in self._departing:
            # If it is back, its open requests still count towards its load.
            if endpoint.spec == spec and endpoint.role == pool.role:
                return endpoint
        self._departing.append(endpoint := pool.new_endpoint(spec, named=True))
        self._prober.watch(endpoint, self._health_changed, self._is_idle)
        return endpoint

    def drop(self, endpoint: Endpoint) -> None:
        """The config file no longer names it. Until `let_go`, open requests can fall back on it."""
        endpoint.set_named(False)
        if endpoint.lifecycle.is_on_duty:
            self.pool_of(endpoint).keep_as_dropped(endpoint)
            endpoint.lifecycle.drained("the config file no longer names it")
        self.leave(endpoint, "the config file no longer names it")

    def let_go(self, endpoints: list[Endpoint]) -> None:
        for endpoint in endpoints:
            self.pool_of(endpoint).let_go(endpoint)
        self._matching.forget()
        self._forget_the_idle()

    def _is_idle(self, endpoint: Endpoint) -> bool:
        # A link has pings of its own, which show a node's death or freeze.
        return bool(self._links.ready(endpoint)) and not endpoint.in_flight

    def _health_changed(self, endpoint: Endpoint) -> None:
        pool = self.pool_of(endpoint)
        if pool.endpoints.get(endpoint.address) is endpoint:
            self._settle_family()
            self._settle_duty(endpoint, pool)
        self._matching.forget()
        self._upstream.follow_health(endpoint, can_be_replaced=not pool.why_empty())
        pool.changed()

    def _renew(self, endpoint: Endpoint, heartbeat: Heartbeat) -> None:
        before = endpoint.heartbeat
        self._registrations.renew(endpoint, clock.now())
        self._record(endpoint, heartbeat)
        restarted = before is not None and before.incarnation != heartbeat.incarnation
        was_ready = before is None or before.ready
        if restarted:
            log.info("%s restarted", endpoint.label)
            self._prober.doubt_listing(endpoint)
        if was_ready and not heartbeat.ready:
            log.info("%s is not ready: %r", endpoint.label, endpoint.lifecycle.duty_reason)
        if restarted or (heartbeat.ready and not was_ready):
            self._prober.probe_now(endpoint)

    def leave(self, endpoint: Endpoint, why: str) -> None:
        pool = self.pool_of(endpoint)
        self._answers.pop(endpoint, None)
        self._registrations.release(endpoint)
        self.trust.end_registration(endpoint)
        if endpoint.named:
            # The operator named it, so its probes alone decide.
            self._record(endpoint, None)
            self._prober.probe_now(endpoint)
            return
        pool.remove(endpoint)
        self._settle_family()
        self._matching.forget()
        self._departing.append(endpoint)
        self._forget_the_idle()
        self.remember_models(endpoint.model_names)
        endpoint.leave(why)
        pool.regroup(endpoint)
        self._links.follow(endpoint)
        pool.changed()
        log.info("%s left: %s", endpoint.label, why)

    def misfit(self, endpoint: Endpoint) -> Misfit | None:
        return misfit(endpoint, self._connector, self.decoders.family)

    def _settle_family(self) -> None:
        """The connector decides it, or else the members do."""
        family = self._connector.family or self.decoders.family_of_members()
        if family is not self.decoders.family:
            for pool in (self.prefillers, self.decoders):
                pool.set_family(family)
            for endpoint in self.endpoints():
                self._settle_duty(endpoint, self.pool_of(endpoint))
            self._matching.forget()

    def _objection(self, endpoint: Endpoint) -> str:
        if found := self.misfit(endpoint):
            return "; ".join(found)
        channels = self._connector.side_channels
        ours = set(channels(endpoint)) if self.pool_of(endpoint) is self.prefillers else set()
        for other in self.prefillers.endpoints.values() if ours else ():
            in_use = other is not endpoint and other.lifecycle.state in (State.STARTING, State.UP)
            if in_use and (shared := ours.intersection(channels(other))):
                where = min(map(str, shared))
                return f"{other.address} has the KV address {where} too: give each its own ,kv="
        return self._connector.objection(endpoint)

    def _record(self, endpoint: Endpoint, heartbeat: Heartbeat | None) -> None:
        pool, had_ranks, group = self.pool_of(endpoint), endpoint.lists_ranks, endpoint.group
        builds = endpoint.builds
        endpoint.note_heartbeat(heartbeat)
        if endpoint.builds != builds:
            self._matching.forget()
            self._prober.doubt_listing(endpoint)
        if endpoint.group != group:
            pool.regroup(endpoint)
        load = heartbeat.load if heartbeat else {}
        if (had_ranks or endpoint.lists_ranks) and load is not endpoint.load_reports:
            endpoint.note_load(load, pool.counted_senders)
        self._settle_duty(endpoint, pool)
        self._settle_family()
        self._links.follow(endpoint)
        pool.changed()

    def _settle_duty(self, endpoint: Endpoint, pool: Pool) -> None:
        lifecycle, heartbeat = endpoint.lifecycle, endpoint.heartbeat
        # A node that says it is ready has no drained peer, so its group need not be searched.
        nodes = pool.group_of(endpoint) if heartbeat and not heartbeat.ready else []
        is_said_to_be_drained = any(node.heartbeat and node.heartbeat.drained for node in nodes)
        if is_said_to_be_drained or self._cordons.is_drained(endpoint.address):
            lifecycle.drained(f"an operator has drained {'its group' if endpoint.group else 'it'}")
        elif heartbeat and not heartbeat.ready:
            lifecycle.stood_by(heartbeat.reason or "it is not ready")
        elif objection := self._objection(endpoint):
            if objection != lifecycle.duty_reason:
                log.warning("%s gets no work: %s", endpoint.label, objection)
            lifecycle.stood_by(objection)
        else:
            lifecycle.activated()


def _is_full(pool: Pool, endpoint: Endpoint | None, heartbeat: Heartbeat) -> bool:
    others = [other for other in pool.endpoints.values() if other is not endpoint]
    ranks = sum(len(other.members) for other in others)
    ranks += sum(len(other.ranks) for other in others if other.lists_ranks)
    wanted = heartbeat.dp_size + sum(rank.dp_size for rank in heartbeat.ranks)
    return len(others) >= MOST_ENDPOINTS or ranks + wanted > _MOST_RANKS
