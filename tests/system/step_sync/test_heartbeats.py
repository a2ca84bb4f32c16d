from types import SimpleNamespace

import pytest
import zmq

from lockstep_cli.local_cluster import free_port
from tests.support.waiting import settled, until


@pytest.fixture
def front_door():
    return SimpleNamespace(register=f"127.0.0.1:{free_port()}")


async def next_of_type(router, wanted):
    while (message := await router.receive())["type"] != wanted:
        pass
    return message


async def test_it_offers_itself_only_while_whole_and_says_goodbye(rig, front_door):
    router, rank = rig.peer(zmq.ROUTER, bind=front_door.register), await rig.mock()
    rank.health = 503
    # Every message after the first is prompted by a change, not by the clock.
    dp = await rig.dp("--rank", rank.address, "--heartbeat", 600, pd=front_door)
    assert (await router.receive())["type"] == "STANDBY"
    rank.health = 200
    offer = await next_of_type(router, "D")
    assert (offer["http_address"], offer["zmq_address"]) == (dp.address, dp.register)
    assert (offer["version"], offer["ready"]) == (1, True)
    assert [(one["address"], one["state"]) for one in offer["ranks"]] == [(rank.address, "up")]
    rank.health = 503
    assert "/health answered 503" in (await next_of_type(router, "STANDBY"))["reason"]
    await dp.stop()
    assert (await next_of_type(router, "GOODBYE"))["incarnation"] == offer["incarnation"]


async def test_heartbeats_do_not_pile_up_while_the_peer_is_away(rig, front_door):
    rank = await rig.mock()
    rank.health = 503
    dp = await rig.dp("--rank", rank.address, "--heartbeat", 0.005, pd=front_door)
    await until(lambda: rank.probes > 10)
    rank.health = 200
    await dp.until_serving()
    # A queue would start with the stale news that the node is not ready.
    assert (await rig.peer(zmq.ROUTER, bind=front_door.register).receive())["type"] == "D"


@pytest.mark.parametrize(
    ("flags", "host"),
    [(["--host", "0.0.0.0"], "127.0.0.1"), (["--host", "localhost"], "localhost")],
)
async def test_a_wildcard_is_never_advertised(rig, front_door, flags, host):
    router, dp = rig.peer(zmq.ROUTER, bind=front_door.register), await rig.dp(*flags, pd=front_door)
    assert (await router.receive())["http_address"] == f"{host}:{dp.port}"


async def test_advertise(rig, front_door):
    router = rig.peer(zmq.ROUTER, bind=front_door.register)
    await rig.dp("--advertise", "http://127.0.0.9:81/", pd=front_door)
    assert (await router.receive())["http_address"] == "127.0.0.9:81"


async def test_either_side_may_start_or_restart_first(rig):
    pd, other = await rig.pd(start=False), await rig.pd()
    rank = await rig.mock()
    flags = ("--rank", rank.address, "--heartbeat", 600, "--pd-proxy", other.register)
    dp = await rig.dp(*flags, pd=pd)
    await other.until_members({dp.address: "up"})
    for _ in range(2):
        await pd.stop()
        await pd.start()
        await pd.until_members({dp.address: "up"})
    await dp.stop()
    await pd.until_members({})
    await dp.start()
    await pd.until_members({dp.address: "up"})
    rank.health = 503
    status = await pd.until_members({dp.address: "standby"})
    assert rank.address in status["members"][0]["reason"]


async def test_heartbeats_keep_a_registration(rig, caplog, skipping_clock):
    pd, rank = await rig.pd("--lease", 1), await rig.mock()
    dp = await rig.dp("--rank", rank.address, "--heartbeat", 0.05, pd=pd)
    await pd.until_members({dp.address: "up"})
    assert await settled(lambda: caplog.text.count(" left: ")) == 0
