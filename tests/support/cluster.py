"""A front door with simulated stock engines that speak one connector."""

from dataclasses import dataclass

from lockstep_cli.local_cluster import free_port
from pd_proxy.connectors import CONNECTORS
from proxy_core.vllm.family import VLLM
from tests.support.rig import Proxy

KV_CONNECTORS = [name for name, connector in CONNECTORS.items() if connector.family is VLLM]


def stat(engines, name):
    """Return one statistic of each of these simulated engines."""
    return [engine.routes.snapshot()[name] for engine in engines]


@dataclass
class Cluster:
    """The parts that `start_cluster` has started."""

    pd: Proxy
    nodes: list
    prefillers: list
    decoders: list

    def decoded(self, name):
        return sum(stat(self.decoders, name))

    def prefilled(self, name):
        return sum(stat(self.prefillers, name))

    async def recovery(self):
        """Return those of the front door's recovery counters that are not zero."""
        return {name: n for name, n in (await self.pd.status())["recovery"].items() if n}

    async def local_prefills(self):
        counts = (await self.pd.status())["local_prefills"]
        return {cause: count for cause, count in counts.items() if count}


async def start_cluster(
    rig, connector, *flags, way="plain", prefillers=1, decoders=1, node_count=1, **config
):
    """Start a front door and its engines, and wait until all of them are up.

    `way` says how the front door reaches the decoders. With "plain" it talks to them directly, and
    with "http" or "link" it goes through DP proxies over that transport.
    """
    config["connector"], dp_size = connector, config.get("dp_size", 1)
    flags = ["--connector", connector, *flags]
    if connector == "lmcache":
        port = free_port()
        config["telemetry_url"] = f"http://127.0.0.1:{port}/api/v1/telemetry"
        flags += ["--telemetry-port", port]
    producers = [await rig.sim("prefill", **config) for _ in range(prefillers)]
    sources = tuple(engine.address for engine in producers)
    consumers = [await rig.sim("decode", kv_sources=sources, **config) for _ in range(decoders)]
    flags += [f"--prefill={engine.spec}" for engine in producers]
    nodes = []
    if way == "plain":
        pd = await rig.pd(*flags, *(f"--decode={engine.spec}" for engine in consumers))
    else:
        pd = await rig.pd(*flags, "--link", "http" if way == "http" else "auto")
        groups = [consumers[number::node_count] for number in range(node_count)]
        nodes = [await rig.dp(*(f"--rank={one.spec}" for one in group), pd=pd) for group in groups]
        await pd.until_status(
            lambda status: len(status["members"]) == prefillers * dp_size + node_count
        )
        await pd.until_decoders_use(way)
    await pd.until_status(lambda status: {m["state"] for m in status["members"]} == {"up"})
    return Cluster(pd, nodes, producers, consumers)
