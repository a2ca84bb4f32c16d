"""Heartbeat on behalf of an engine that sends none, for as long as it is healthy."""

import argparse
import asyncio
import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from proxy_core.config import values as kinds
from proxy_core.config.flags import Flags
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import State
from proxy_core.endpoints.prober import Prober
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.observe.logs import start_logging
from proxy_core.server import process
from proxy_core.tasks import running
from registry import sockets
from registry.access import ClusterKey
from registry.address import Address
from registry.announcer import Announcer
from registry.announcers import Announcers
from registry.messages import Heartbeat, Role

log = logging.getLogger(__name__)

_ROLES = {"prefill": Role.PREFILL, "decode": Role.DECODE, "rank": Role.RANK}
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_LOCAL_PD_PROXY, _LOCAL_DP_PROXY = Address("127.0.0.1", 30002), Address("127.0.0.1", 30006)


@dataclass(frozen=True)
class Settings:
    role: str
    engine: EndpointSpec
    proxy: list[Address]
    advertise: Address | None
    heartbeat: float
    engine_api_key: str = field(repr=False)
    cluster_key: ClusterKey | None
    probe_interval: float
    probe_timeout: float
    log_level: str
    log_format: str


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags = Flags(parser, "LOCKSTEP_JOIN_")
    add = flags.add
    add("--role", kinds.one_of(*_ROLES), None, "ROLE", "prefill, decode, or a DP proxy's rank")
    add(
        "--engine", EndpointSpec.parse, None, "ADDRESS", "the engine, with any dp=N or kv=HOST:PORT"
    )
    proxy = f"a proxy's --register-port; else {_LOCAL_PD_PROXY}, or {_LOCAL_DP_PROXY} for a rank"
    add("--proxy", kinds.reachable_address, None, "HOST:PORT", proxy, repeatable=True)
    add("--advertise", kinds.reachable_address, None, "ADDRESS", "the engine, as proxies reach it")
    add("--heartbeat", kinds.positive_seconds, "3", "SECONDS", "between heartbeats")
    flags.add_for_members()
    parser.set_defaults(flags=flags)


def read_settings(arguments: argparse.Namespace) -> Settings:
    flags: Flags = arguments.flags
    values = flags.complete(arguments)
    if missing := [f"--{name}" for name in ("role", "engine") if values[name] is None]:
        flags.parser.error(f"the following arguments are required: {', '.join(missing)}")
    local_proxy = _LOCAL_DP_PROXY if values["role"] == "rank" else _LOCAL_PD_PROXY
    values["proxy"] = values["proxy"] or [local_proxy]
    return Settings(**values)


async def run(arguments: argparse.Namespace) -> None:
    settings = read_settings(arguments)
    start_logging("lockstep join", settings.log_level, settings.log_format)
    await process.until_signalled(serve(settings))


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[None]:
    with sockets.new_context() as context:
        async with (
            Prober(
                settings.probe_interval,
                settings.probe_timeout,
                settings.engine_api_key,
                needs_key=False,
            ) as prober,
            running(_Sidecar(settings, context, prober).run()),
        ):
            yield


class _Sidecar:
    def __init__(self, settings: Settings, context: sockets.Context, prober: Prober) -> None:
        self._settings = settings
        address = settings.engine.address
        local = Address(_LOOPBACK.get(address.host, address.host), address.port, address.tls)
        self._endpoint = Endpoint(settings.role, EndpointSpec(local), named=True)
        self._context = context
        self._announcers = Announcers(settings.proxy, self._announce_to)
        self._incarnation = ""
        self._has_been_up = asyncio.Event()
        prober.watch(self._endpoint, self._health_changed)

    async def run(self) -> None:
        await self._has_been_up.wait()
        if self._settings.cluster_key and self._settings.role == "rank":
            log.warning("a DP proxy takes ranks without a key; guard it with its --allow-network")
        await self._announcers.run()

    def _announce_to(self, proxy: Address) -> Announcer:
        settings = self._settings
        address = settings.advertise or settings.engine.address
        key = None if settings.role == "rank" else settings.cluster_key
        return Announcer(self._context, key, proxy, address, settings.heartbeat, self._heartbeat)

    def _health_changed(self, endpoint: Endpoint) -> None:
        if endpoint.lifecycle.state is State.UP:
            # It has probably restarted, so proxies should forget what they knew of its caches.
            self._incarnation = uuid.uuid4().hex
            self._has_been_up.set()
        self._announcers.announce_now()

    def _heartbeat(self, address: Address) -> Heartbeat:
        spec, kv_address = self._settings.engine, self._settings.engine.kv_address
        if kv_address and kv_address.is_wildcard:
            kv_address = Address(address.host, kv_address.port)
        return Heartbeat(
            _ROLES[self._settings.role],
            address,
            zmq_address=kv_address.authority if kv_address else "",
            incarnation=self._incarnation,
            ready=self._endpoint.lifecycle.state is State.UP,
            reason=self._endpoint.lifecycle.reason,
            dp_size=spec.dp_size,
        )
