"""The prefillers and decoders that the front door knows, by flag or by heartbeat."""

import asyncio
import logging
import time

from pd_proxy.settings import Settings
from proxy_core.link.links import Links
from proxy_core.members.engine import Engine, EngineSpec
from proxy_core.members.policies import POLICIES
from proxy_core.members.pool import Pool
from proxy_core.members.prober import Prober
from registry.leases import LeaseTable
from registry.messages import Goodbye, Heartbeat, Role

log = logging.getLogger(__name__)


class Cluster:
    def __init__(self, settings: Settings, prober: Prober, links: Links) -> None:
        self.prefillers = Pool("prefill", POLICIES[settings.prefill_policy]())
        self.decoders = Pool("decode", POLICIES[settings.decode_policy]())
        self._pools = {Role.PREFILL: self.prefillers, Role.DECODE: self.decoders}
        self._leases: LeaseTable[Engine] = LeaseTable(settings.lease)
        self._prober = prober
        self._links = links if settings.link == "auto" else None
        for pool, specs in ((self.prefillers, settings.prefill), (self.decoders, settings.decode)):
            for spec in specs:
                prober.watch(pool.add(spec, named=True))

    def engines(self) -> list[Engine]:
        return [*self.prefillers.engines.values(), *self.decoders.engines.values()]

    def receive(self, message: Heartbeat | Goodbye) -> None:
        pool = self._pools[message.role]
        engine = pool.engines.get(message.http_address)
        if isinstance(message, Heartbeat):
            if engine is None:
                engine = pool.add(EngineSpec(message.http_address), named=False)
                self._prober.watch(engine)
                log.info("%s joined", engine.label)
            self._renew(engine, message)
        # A late goodbye must not remove the process that has since taken over the address.
        elif engine and engine.heartbeat and engine.heartbeat.incarnation == message.incarnation:
            self._leave(engine, "it said goodbye")

    async def expire_leases(self) -> None:
        while True:
            now = time.monotonic()
            for engine in self._leases.expire(now):
                self._leave(engine, f"no heartbeat for {self._leases.duration:g} s")
            await asyncio.sleep(self._leases.next_expiry(now) - now)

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

    def _leave(self, engine: Engine, why: str) -> None:
        assert engine.heartbeat is not None
        pool = self._pools[engine.heartbeat.role]
        self._leases.release(engine)
        self._record(engine, None)
        if engine.named:
            # The operator named it, so its probes alone decide.
            self._prober.probe_now(engine)
            return
        del pool.engines[engine.address]
        self._prober.forget(engine)
        log.info("%s left: %s", engine.label, why)

    def _record(self, engine: Engine, heartbeat: Heartbeat | None) -> None:
        engine.heartbeat, engine.standby_reason = heartbeat, ""
        if heartbeat and not heartbeat.ready:
            engine.standby_reason = heartbeat.reason or "it is not ready"
        if self._links:
            self._links.follow(engine)
