"""Play a router's part in front of simulated SGLang engines."""

import asyncio

from tests.support.rig import COMPLETIONS

GENERATE = "/generate"


async def plain(rig, **config):
    return await rig.sim("decode", family="sglang", **config)


async def pair(rig, **config):
    return [await rig.sim(role, connector="sglang", **config) for role in ("prefill", "decode")]


def booked(prefiller, room):
    host, port = prefiller.kv_address.split(":")
    return {"bootstrap_host": host, "bootstrap_port": int(port), "bootstrap_room": room}


async def both(engines, body, path=COMPLETIONS):
    return await asyncio.gather(*(engine.client.post(body, path) for engine in engines))


def stat(engine, name):
    return engine.routes.snapshot()[name]
