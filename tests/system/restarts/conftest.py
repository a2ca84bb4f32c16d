import asyncio
import signal
import subprocess
import sys

import aiohttp
import pytest

from pd_proxy.config.configuration import parse
from tests.support.waiting import until
from tests.system.fleet.conftest import fleet  # noqa: F401


class Process:
    """Runs one of the rig's front doors as a real process, which a test can signal."""

    def __init__(self, pd, log):
        self.pd, self.log, self.process = pd, log, None

    async def start(self):
        self.pd.settings = parse(self.pd.flags).process
        command = [sys.executable, "-m", "pd_proxy", *self.pd.flags]
        with self.log.open("wb") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output)
        await until(self._is_live, seconds=60)

    async def end(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return await asyncio.to_thread(self.process.wait, 30)

    async def restart(self, how):
        assert await self.end(how) in (0, -signal.SIGKILL), self.log.read_text()
        await self.start()

    async def _is_live(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return await self.pd.get("/live")
        except aiohttp.ClientConnectionError:
            return False


@pytest.fixture
async def door(rig, tmp_path):
    """Start a front door with these flags in a process, which is its `own`."""
    processes = []

    async def start(*flags):
        pd = await rig.pd(*flags, start=False)
        pd.own = Process(pd, tmp_path / f"{pd.port}.log")
        processes.append(pd.own)
        await pd.own.start()
        return pd

    yield start
    for one in processes:
        await one.end(signal.SIGKILL)
        assert "Traceback" not in one.log.read_text()
