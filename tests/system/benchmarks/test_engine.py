"""The benchmarks' engine must look healthy, or they would measure the proxy's recovery."""

import sys

from benchmarks.relay import loads
from benchmarks.relay.client import request_bytes
from benchmarks.relay.shapes import SHAPES, TIMED
from benchmarks.relay.subjects import Subject
from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, free_port


async def test_every_shape_is_handed_off_at_the_first_try():
    async with LocalCluster() as cluster:
        ports = prefiller, decoder = free_port(), free_port()
        command = (sys.executable, "-m", "benchmarks.relay.engine", 0.001, *ports)
        await cluster.wait_until(cluster.start("engine", command, decoder))
        pd = cluster.pd_proxy(f"--prefill={LOOPBACK}:{prefiller}", f"--decode={LOOPBACK}:{decoder}")
        await cluster.wait_until(pd)
        async with loads.connected(Subject("lockstep", pd.port, {}), 1) as [client]:
            for shape in (TIMED, *SHAPES.values()):
                for size in (loads.PROMPT_BYTES, 40_000, 400_000):
                    await client.stream(request_bytes(size, 50, shape), 50, shape=shape)
        status = await cluster.get(pd, "/status")
        assert (status["recovery"]["retries"], sum(status["local_prefills"].values())) == (0, 0)
