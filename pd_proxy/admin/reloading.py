"""Applying a changed config file, key file or certificate to a running front door."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from pd_proxy.config.configuration import Configuration
from pd_proxy.config.settings import Settings
from pd_proxy.fleet.fleet import Fleet
from proxy_core.exchange.client_keys import label_of
from proxy_core.server.certificate import Certificate
from proxy_core.server.operators import OperatorKeys
from proxy_core.status import ConfigStatus
from proxy_core.tasks import spawn

log = logging.getLogger(__name__)


class Edition(NamedTuple):
    """All that the files said at one time."""

    configuration: Configuration
    certificate: Certificate | None
    keys: OperatorKeys
    needs_restart: list[str]


class Reloads:
    """Reads the files, for one reload at a time. Each applies the whole of them, or nothing."""

    def __init__(
        self,
        first: Configuration,
        apply: Callable[[Edition | None, ConfigStatus], Awaitable[None]],
        load_certificate: Callable[[str, str | None], Certificate] = Certificate,
    ) -> None:
        """`apply` gets None if the files are refused."""
        self._first = self._current = first
        self._apply, self._load_certificate = apply, load_certificate
        self._status = ConfigStatus()
        self._lock = asyncio.Lock()

    async def reload(self) -> ConfigStatus:
        async with self._lock:
            before = self._status
            try:
                new = await asyncio.to_thread(self._read)
            except ValueError as error:
                log.warning("not reloaded, and nothing has changed: %s", error)
                self._status = ConfigStatus(before.reloads, str(error), before.needs_restart)
                await self._apply(None, self._status)
                return self._status
            self._current, settings = new.configuration, new.configuration.process
            self._status = ConfigStatus(before.reloads + 1, "", new.needs_restart)
            await self._apply(new, self._status)
            log.info("reloaded %s", settings.config or settings.ssl_certfile)
            if new.needs_restart:
                log.warning("these changes need a restart: %s", ", ".join(new.needs_restart))
            return self._status

    def _read(self) -> Edition:
        """Raises ValueError with the reason."""
        first = self._first.process
        if not (first.config or first.ssl_certfile):
            raise ValueError("this proxy was started without --config or --ssl-certfile")
        new, certificate = self._current.read_again(), None
        if new.takes_reports and not self._first.takes_reports:
            raise ValueError("lmcache needs a restart, which opens the --telemetry-port")
        settings = new.process
        if first.ssl_certfile and settings.ssl_certfile:
            certificate = self._load_certificate(settings.ssl_certfile, settings.ssl_keyfile)
        in_effect = dataclasses.replace(
            settings, state_dir=first.state_dir, cluster_key=first.cluster_key
        )
        keys, needs_restart = in_effect.operator_keys(), self._first.needs_restart_for(new)
        return Edition(_with_workers(new, first.workers), certificate, keys, needs_restart)


@dataclasses.dataclass(eq=False, repr=False)
class Reloader:
    """Starts reloads of the whole door, and applies them to this process."""

    current: Configuration
    _fleet: Fleet
    _certificate: Certificate | None
    # Applies the settings that belong to the process, and not to a deployment.
    _on_reload: Callable[[Settings, OperatorKeys], None]

    def __post_init__(self) -> None:
        self.status = ConfigStatus()
        self._reload: Callable[[], Awaitable[ConfigStatus]]
        self._reload = Reloads(self.current, self.apply).reload
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[ConfigStatus]] = set()

    def leave_to(self, reload: Callable[[], Awaitable[ConfigStatus]]) -> None:
        """A supervisor reads the files, and has each of its workers `apply` them."""
        self._reload = reload

    def start(self) -> asyncio.Task[ConfigStatus]:
        async def reload() -> ConfigStatus:
            return await self._reload()

        self._tasks.add(task := spawn(reload()))
        task.add_done_callback(self._tasks.discard)
        return task

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def apply(self, new: Edition | None, status: ConfigStatus) -> None:
        async with self._lock:
            if new:
                # Labels take a while, and are kept. Another process may have read the keys.
                keys = new.configuration.process.tenants_by_key()
                await asyncio.to_thread(list, map(label_of, keys))
                await self._fleet.reconfigure(new.configuration.deployments)
                self.take_over(new)
            self.status = status

    def take_over(self, new: Edition) -> None:
        """The fleet already has its deployments."""
        self._on_reload(new.configuration.process, new.keys)
        if self._certificate and new.certificate:
            self._certificate.renew(new.certificate)
        self.current = new.configuration


def _with_workers(new: Configuration, workers: int) -> Configuration:
    """Some limits are divided by the number of workers, which only a restart changes."""
    return dataclasses.replace(
        new,
        process=dataclasses.replace(new.process, workers=workers),
        deployments={
            name: dataclasses.replace(one, workers=workers) for name, one in new.deployments.items()
        },
    )
