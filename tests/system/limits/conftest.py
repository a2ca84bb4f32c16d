import resource

import psutil
import pytest

from lockstep_cli.local_cluster import LocalCluster
from tests.support.mock_engine import decoded, prefilled
from tests.support.rig import Client
from tests.system.relay.conftest import path  # noqa: F401


@pytest.fixture
async def real(rig, monkeypatch):
    """Starts a proxy as a process of its own, with mock engines, and with limits on it."""

    async def start(kind, *flags, spare_memory=None, descriptors=None):
        decoder, flags = await rig.mock(decoded), ("--drain-timeout", 0.1, *flags)
        if kind == "pd":
            prefiller = await rig.mock(prefilled)
            roles = ("--prefill", prefiller.address, "--decode", decoder.address)
            service = cluster.pd_proxy(*roles, *flags)
        else:
            service = cluster.dp_proxy(None, "--rank", decoder.address, *flags)
        await cluster.wait_until(service)
        proxy = Client(rig.http, service.port)
        proxy.process, proxy.decoder = psutil.Process(service.process.pid), decoder
        if spare_memory:
            cap = proxy.process.memory_info().vms + spare_memory
            proxy.process.rlimit(resource.RLIMIT_AS, (cap, cap))
        if descriptors:
            proxy.process.rlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
        return proxy

    if not hasattr(psutil.Process, "rlimit"):
        pytest.skip("this system cannot limit a running process")
    # Or each thread would take 64 MiB of addresses, which the cap counts though no one uses them.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    async with LocalCluster() as cluster:
        yield start
        cluster.check_running()
        for service in cluster.services:
            assert "Traceback" not in service.log.read_text()
