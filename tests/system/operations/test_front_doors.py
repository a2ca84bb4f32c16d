"""Several front doors, which share nothing."""

import asyncio
import socket

import pytest

from lockstep_cli.local_cluster import free_port
from tests.support.cluster import start_cluster
from tests.support.replies import right_text
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("skipping_clock")
SELDOM = ("--probe-interval", 1)


async def test_a_node_follows_the_addresses_of_a_name(rig, monkeypatch, caplog):
    hosts, real_look_up, port = [], socket.getaddrinfo, free_port()

    def look_up(host, *arguments, **options):
        if host != "doors.test":
            return real_look_up(host, *arguments, **options)
        if not hosts:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [entry for one in hosts for entry in real_look_up(one, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    doors = []
    for host in ("127.0.0.1", "127.0.0.2"):
        doors.append(door := await rig.pd("--host", host, "--register-port", port, *SELDOM))
        door.url = f"http://{host}:{door.port}"
    dp = await rig.dp(
        "--rank", (await rig.mock()).address, "--pd-proxy", f"doors.test:{port}", *SELDOM
    )
    unknown = {"address": f"doors.test:{port}", "connected": False}
    assert unknown in (await dp.status())["pd_proxies"]

    hosts[:] = ["127.0.0.1", "127.0.0.2"]
    for door in doors:
        await door.until_members({dp.address: "up"})
    hosts[:] = ["127.0.0.2"]
    await doors[0].until_members({})
    # A failed look-up takes no front door away.
    caplog.clear()
    hosts.clear()
    await until(lambda: "cannot look up doors.test" in caplog.text)
    assert {"address": f"127.0.0.2:{port}", "connected": True} in (await dp.status())["pd_proxies"]


async def test_a_layerwise_callback_reaches_the_front_door_that_owns_the_request(rig):
    cluster = await start_cluster(rig, "ascend-layerwise")
    [prefiller], [decoder] = cluster.prefillers, cluster.decoders
    engines = ("--prefill", prefiller.spec, "--decode", decoder.spec)
    doors = [cluster.pd, await rig.pd("--connector", "ascend-layerwise", *engines)]
    await doors[1].until_serving()
    postings = [door.post({"prompt": f"p{n}", "max_tokens": 4}) for n, door in enumerate(doors * 4)]
    answers = await asyncio.gather(*postings)
    assert [answer.texts for answer in answers] == [[right_text(f"p{n}", 4)] for n in range(8)]
    assert cluster.decoded("prompt_tokens_computed") == 0
