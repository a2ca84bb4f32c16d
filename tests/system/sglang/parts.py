"""Simulated SGLang engines behind the proxies."""

import pytest

from tests.support.cluster import start_cluster
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES

APIS = [COMPLETIONS, CHAT, MESSAGES, RESPONSES]
ADMIN = {"admin_api_key": "engine-key"}

on_every_way = pytest.mark.parametrize("way", ["plain", "http", "link"])
split_and_plain = pytest.mark.parametrize("connector", ["sglang", "none"])


async def start(rig, *flags, connector="sglang", **options):
    if connector == "none":
        options |= {"family": "sglang", "prefillers": 0}
    return await start_cluster(rig, connector, *flags, **options)


def taken(engine):
    """What the engine has taken from each request of a client's."""
    calls = engine.routes.calls
    return [one.steering for one in calls if "lockstep-probe-" not in "".join(one.rids)]
