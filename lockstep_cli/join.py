"""Send heartbeats for an engine that sends none, for as long as the engine is healthy."""

# ruff: noqa: RUF009 (these calls return dataclass fields, not shared default values)

import argparse
import asyncio
import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from msgspec import structs

from proxy_core.config import values
from proxy_core.config.flags import Flags
from proxy_core.config.help import ENGINE_ADDRESS_HELP, introduce
from proxy_core.config.options import REQUIRED, Derived, Group, flag_of, options_of
from proxy_core.config.shared import HEALTH, LOGS, SECURITY, CommonSettings, resolve_keys
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import State
from proxy_core.endpoints.prober import Prober
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.families import FAMILIES
from proxy_core.observe.logs import start_logging
from proxy_core.server import process
from proxy_core.tasks import running
from registry import sockets
from registry.address import Address
from registry.announcer import Announcer
from registry.announcers import Announcers
from registry.hosts import Trust
from registry.messages import Heartbeat, Role

log = logging.getLogger(__name__)

_ROLES = {"prefill": Role.PREFILL, "decode": Role.DECODE, "rank": Role.RANK}
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_LOCAL_PD_PROXY, _LOCAL_DP_PROXY = Address("127.0.0.1", 30002), Address("127.0.0.1", 30006)

_INTRODUCTION = f"""\
Register an engine that sends no heartbeats itself, such as stock vLLM. This
command probes the engine, and offers it to the proxies while it is healthy.

Example:
  lockstep join --role prefill --engine 10.0.0.2:8100 --proxy 10.0.0.1:30002

{ENGINE_ADDRESS_HELP}"""

_JOINING = Group("Register an engine")


@dataclass(frozen=True, kw_only=True)
class _Registration:
    """The options that say which engine to register, and with which proxies."""

    role: str = _JOINING.option(
        values.one_of(*_ROLES),
        REQUIRED,
        "ROLE",
        "what the engine is: `prefill` or `decode` to register with a PD proxy, or `rank` to "
        "register with a DP proxy",
    )
    engine: EndpointSpec = _JOINING.option(
        EndpointSpec.parse,
        REQUIRED,
        "ADDRESS",
        "HTTP address of the engine, with `,dp=N`, `,kv=HOST:PORT` and `,revision=LABEL` if it "
        "needs them",
    )
    deployment: str | None = _JOINING.option(
        values.entry_name,
        None,
        "NAME",
        "[deployment](fleet.md#deployments) to join at the PD proxies, if not `default`",
    )
    proxy: list[Address] = _JOINING.repeatable(
        values.reachable_port,
        Derived(f"{_LOCAL_PD_PROXY}, or {_LOCAL_DP_PROXY} for a rank"),
        "HOST:PORT",
        "a proxy to send heartbeats to, given by its host and its `--register-port`",
    )
    advertise: Address | None = _JOINING.option(
        values.reachable_address,
        Derived("the address in `--engine`"),
        "ADDRESS",
        "HTTP address at which the proxies reach the engine",
    )
    heartbeat: float = _JOINING.option(
        values.positive_seconds, "3", "SECONDS", "time between two heartbeats to a proxy"
    )


@dataclass(frozen=True, kw_only=True)
class Settings(CommonSettings, _Registration):
    """Everything that an operator can set on `lockstep join`."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "--role ROLE --engine ADDRESS [FLAGS]", _INTRODUCTION)
    groups = (_JOINING, SECURITY, LOGS, HEALTH)
    parser.set_defaults(flags=Flags(parser, "LOCKSTEP_JOIN_", options_of(Settings), groups))


def read_settings(arguments: argparse.Namespace) -> Settings:
    flags: Flags = arguments.flags
    given = flags.read(arguments)
    try:
        resolve_keys(given)
    except ValueError as error:
        flags.parser.error(str(error))
    # argparse cannot require these flags, because a variable can stand in for each.
    required = [name for name, option in options_of(Settings).items() if option.default is REQUIRED]
    if missing := [flag_of(name) for name in required if given[name] is None]:
        flags.parser.error(f"the following arguments are required: {', '.join(missing)}")
    if given["deployment"] and given["role"] == "rank":
        flags.parser.error("a rank is in the deployment of its DP proxy: give that --deployment")
    local_proxy = _LOCAL_DP_PROXY if given["role"] == "rank" else _LOCAL_PD_PROXY
    given["proxy"] = given["proxy"] or [local_proxy]
    return Settings(**given)


async def run(arguments: argparse.Namespace) -> None:
    settings = read_settings(arguments)
    start_logging("lockstep join", settings.log_level, settings.log_format)
    await process.until_signalled(serve(settings))


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[None]:
    with sockets.new_context() as context:
        async with (
            Prober(
                FAMILIES,
                settings.probe_interval,
                settings.probe_timeout,
                settings.engine_api_key,
                needs_key=False,
            ) as prober,
            running(_Sidecar(settings, context, prober).run()),
        ):
            yield


class _Sidecar:
    """Watches one engine's health, and reports it to the proxies in heartbeats."""

    def __init__(self, settings: Settings, context: sockets.Context, prober: Prober) -> None:
        self._settings = settings
        address = settings.engine.address
        local = structs.replace(address, host=_LOOPBACK.get(address.host, address.host))
        self._endpoint = Endpoint(settings.role, EndpointSpec(local), True, FAMILIES[0])
        self._context = context
        self._announcers = Announcers(settings.proxy, self._announce_to)
        self._incarnation = ""
        self._has_been_up = asyncio.Event()
        prober.asker.follow_trust(lambda _: Trust.OURS)
        prober.watch(self._endpoint, self._health_changed)

    async def run(self) -> None:
        await self._has_been_up.wait()
        if self._settings.cluster_key and self._settings.role == "rank":
            log.warning("a DP proxy admits ranks by their host, so --cluster-key is not used")
        await self._announcers.run()

    def _announce_to(self, proxy: Address) -> Announcer:
        settings = self._settings
        address = settings.advertise or settings.engine.address
        key = None if settings.role == "rank" else settings.cluster_key
        return Announcer(self._context, key, proxy, address, settings.heartbeat, self._heartbeat)

    def _health_changed(self, endpoint: Endpoint) -> None:
        if endpoint.lifecycle.state is State.UP:
            # The engine has probably restarted. A new incarnation tells the proxies to forget
            # what they knew of its caches.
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
            deployment=self._settings.deployment or "",
            revision=spec.revision,
        )
