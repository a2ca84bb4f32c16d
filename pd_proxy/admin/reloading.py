"""Applying a changed config file, key file or certificate to a running front door."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable

from pd_proxy.config.configuration import Configuration
from pd_proxy.config.settings import Settings
from pd_proxy.fleet.fleet import Fleet
from proxy_core.server.certificate import Certificate
from proxy_core.server.operators import OperatorKeys
from proxy_core.status import ConfigStatus
from proxy_core.tasks import spawn

log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False, repr=False)
class Reloader:
    """Runs one reload at a time. Each applies the whole file, or nothing."""

    current: Configuration
    _fleet: Fleet
    _certificate: Certificate | None
    # Applies the settings that belong to the process, and not to a deployment.
    _on_reload: Callable[[Settings, OperatorKeys], None]

    def __post_init__(self) -> None:
        self.status = ConfigStatus()
        self._first = self.current
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[ConfigStatus]] = set()

    def start(self) -> asyncio.Task[ConfigStatus]:
        self._tasks.add(task := spawn(self._reload()))
        task.add_done_callback(self._tasks.discard)
        return task

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _reload(self) -> ConfigStatus:
        async with self._lock:
            before = self.status
            try:
                new, certificate, keys = await asyncio.to_thread(self._read)
            except ValueError as error:
                log.warning("not reloaded, and nothing has changed: %s", error)
                self.status = ConfigStatus(before.reloads, str(error), before.needs_restart)
                return self.status
            await self._fleet.reconfigure(new.deployments)
            self._on_reload(new.process, keys)
            if self._certificate and certificate:
                self._certificate.renew(certificate)
            self.current = new
            self.status = ConfigStatus(before.reloads + 1, "", self._first.needs_restart_for(new))
            log.info("reloaded %s", new.process.config or new.process.ssl_certfile)
            if names := self.status.needs_restart:
                log.warning("these changes need a restart: %s", ", ".join(names))
            return self.status

    def _read(self) -> tuple[Configuration, Certificate | None, OperatorKeys]:
        """Raises ValueError with the reason."""
        if not (self.current.process.config or self._certificate):
            raise ValueError("this proxy was started without --config or --ssl-certfile")
        new, certificate = self.current.read_again(), None
        if new.takes_reports and not self._first.takes_reports:
            raise ValueError("lmcache needs a restart, which opens the --telemetry-port")
        settings, first = new.process, self._first.process
        if self._certificate and settings.ssl_certfile:
            certificate = Certificate(settings.ssl_certfile, settings.ssl_keyfile)
        in_effect = dataclasses.replace(
            settings, state_dir=first.state_dir, cluster_key=first.cluster_key
        )
        return new, certificate, in_effect.operator_keys()
