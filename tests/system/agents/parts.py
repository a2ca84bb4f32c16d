"""What the tests of /v1/messages and /v1/responses as chats share."""

import pytest

from tests.support.agents import MESSAGES, RESPONSES
from tests.support.cluster import start_cluster

ENGINE = {"version": "0.32", "parser": "streaming", "scale_out": True}
both_routes = pytest.mark.parametrize("path", [MESSAGES, RESPONSES])


async def start(rig, *flags, connector="nixl", **config):
    flags = ("--eject-time", 0, "--retry-budget", 1, *flags)
    return await start_cluster(rig, connector, *flags, **ENGINE | config)


async def own_answer(rig, cluster, body, path):
    """Ask an engine like the cluster's decoders, which the front door knows nothing of."""
    if not hasattr(cluster, "reference"):
        config = cluster.decoders[0].config
        like = {name: getattr(config, name) for name in ("version", "parser", "max_model_len")}
        cluster.reference = await rig.sim("decode", connector="none", **like)
    return await cluster.reference.client.post(body, path)


async def resume_report(pd):
    [deployment] = (await pd.status())["deployments"]
    return {one["route"]: one for one in deployment["resume"]}
