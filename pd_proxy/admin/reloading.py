"""Applying a changed config file to a running front door."""

import asyncio
import logging
from collections.abc import Callable

from pd_proxy.configuration import Configuration
from pd_proxy.fleet import Fleet
from pd_proxy.settings import Settings
from proxy_core.status import ConfigStatus
from proxy_core.tasks import spawn

log = logging.getLogger(__name__)


class Reloader:
    """Runs one reload at a time. Each applies the whole file, or nothing."""

    def __init__(
        self, configuration: Configuration, fleet: Fleet, on_reload: Callable[[Settings], None]
    ) -> None:
        """`on_reload` applies the settings that belong to the process, and not to a deployment."""
        self.current = self._first = configuration
        self.status = ConfigStatus()
        self._fleet = fleet
        self._on_reload = on_reload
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
                new = await asyncio.to_thread(self.current.read_again)
                if new.takes_reports and not self._first.takes_reports:
                    raise ValueError("lmcache needs a restart, which opens the --telemetry-port")
            except ValueError as error:
                log.warning("not reloaded, and nothing has changed: %s", error)
                self.status = ConfigStatus(before.reloads, str(error), before.needs_restart)
                return self.status
            await self._fleet.reconfigure(new.deployments)
            self._on_reload(new.process)
            self.current = new
            self.status = ConfigStatus(before.reloads + 1, "", self._first.needs_restart_for(new))
            log.info("reloaded %s", new.process.config)
            if keys := self.status.needs_restart:
                log.warning("these changes need a restart: %s", ", ".join(keys))
            return self.status
