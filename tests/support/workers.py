"""Front doors that are real processes, as they must be to have `--workers`.

async def test_it(rig, processes):
    door = await processes.pd("--workers", 3, "--decode", engine.address, ...)
"""

import asyncio
import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp
import psutil

from lockstep_cli.local_cluster import _end_with_parent, free_port
from tests.support.rig import _FOR_OPERATORS, Client, bearer
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
PATIENCE = 45  # a busy machine takes many seconds to start Python a few times


class DoorProcess(Client):
    """A `pd-proxy` command, and a client whose every request has a new connection.

    Connections go to the workers in turn, so N requests in a row reach all N workers.
    """

    def __init__(self, http, directory, flags):
        super().__init__(http, free_port())
        self.register_port = free_port()
        self.register = f"127.0.0.1:{self.register_port}"
        ports = ("--port", self.port, "--register-port", self.register_port)
        self.flags = [str(flag) for flag in (*ports, "--probe-interval", 0.2, *flags)]
        self._log = directory / f"pd-proxy-{self.port}.log"
        self._admin_key = directory / "lockstep" / "admin-key"
        self.process = None

    @property
    def log(self):
        return self._log.read_text()

    def launch(self):
        with self._log.open("ab") as log:
            command = [sys.executable, "-m", "pd_proxy", *self.flags]
            self.process = subprocess.Popen(
                command,
                stderr=log,
                cwd=ROOT,
                start_new_session=True,
                preexec_fn=_end_with_parent if sys.platform == "linux" else None,
            )

    async def start(self):
        """Wait until it answers, which it does once all its workers are ready."""
        self.launch()

        async def answers():
            assert self.process.poll() is None, self.log
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                return await self.get("/health")

        await until(answers, PATIENCE)

    def workers(self):
        """Return their processes, the oldest first."""
        return sorted(psutil.Process(self.process.pid).children(), key=lambda one: one.pid)

    async def replace(self, worker):
        """Kill a worker's process, and wait until another serves in its place."""
        before = self.log.count(") serves")
        worker.kill()
        await until(lambda: self.log.count(") serves") > before, PATIENCE)

    async def exit_status(self):
        await until(lambda: self.process.poll() is not None, PATIENCE)
        return self.process.returncode

    async def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return await self.exit_status()

    def kill(self):
        """Kill the whole door at once."""
        if self.process and self.process.poll() is None:
            for process in (*self.workers(), self.process):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self.process.wait()

    async def ask(self, method, path, headers=None, **options):
        """Without `headers`, act as the operator, who has the key that the proxy has made."""
        if headers is None and _FOR_OPERATORS.match(path) and self._admin_key.is_file():
            headers = bearer(self._admin_key.read_text().strip())
        return await super().ask(method, path, headers=headers, **options)


class Processes:
    """Use the fixture `processes`. It fails a test in which a door has logged a traceback."""

    def __init__(self, http, directory):
        self._http, self._directory = http, directory
        self.doors = []

    async def pd(self, *flags, start=True):
        self.doors.append(door := DoorProcess(self._http, self._directory, flags))
        if start:
            await door.start()
        return door

    async def end(self):
        started = [door for door in self.doors if door.process]
        try:
            for number in (signal.SIGTERM, signal.SIGINT):  # the second one ends the drain
                for door in started:
                    door.process.send_signal(number)
            await asyncio.gather(*(door.exit_status() for door in started))
        finally:
            for door in started:
                door.kill()
        for door in started:
            print(door.log)
            assert "Traceback" not in door.log, door.log[door.log.find("Traceback") :][:3000]


@contextlib.asynccontextmanager
async def running_processes(directory):
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(30)
    ) as http:
        processes = Processes(http, directory)
        try:
            yield processes
        finally:
            await processes.end()
