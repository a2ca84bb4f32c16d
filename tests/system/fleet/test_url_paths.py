"""Engines behind a gateway, which share its host and port and differ only in their paths."""

import pytest
import zmq
from aiohttp import ClientError, web

from engine_sim.faults import Fault
from engine_sim.scheduler import Collective
from lockstep_cli.local_cluster import free_port
from tests.support.cluster import stat
from tests.support.waiting import until
from tests.system.fleet.parts import ASK, RIGHT, all_up, paused


@pytest.fixture
async def gateway(rig):
    """Call it with a name and an engine, to get that engine's address at the gateway."""
    engines, port = {}, free_port()

    async def relay(request):
        if not (engine := engines.get(request.match_info["name"])):
            raise web.HTTPNotFound
        url = f"{engine.client.url}/{request.match_info['rest']}?{request.query_string}"
        body, headers = await request.read(), request.headers
        try:
            async with rig.http.request(request.method, url, data=body, headers=headers) as reply:
                body = await reply.read()
        except ClientError:
            raise web.HTTPBadGateway from None
        return web.Response(status=reply.status, body=body, content_type=reply.content_type)

    def mount(name, engine):
        engines[name] = engine
        return f"127.0.0.1:{port}/Engines/{name}"

    app = web.Application()
    app.router.add_route("*", "/Engines/{name}/{rest:.*}", relay)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    yield mount
    await runner.cleanup()


async def test_legs_probes_and_orders_all_take_the_path(rig, gateway):
    engines = [await rig.sim("prefill"), await rig.sim("decode", dp_size=2)]
    prefill, decode = gateway("a", engines[0]), gateway("A", engines[1])
    pd = await rig.pd(f"--prefill=http://{prefill}/v1", f"--decode={decode}/,dp=2")
    await pd.until_members({prefill: "up", decode: "up"})
    assert (await pd.post(ASK)).texts == RIGHT
    assert stat(engines, "requests") == [1, 1]
    assert f'"{decode}/1"' in (await pd.get("/metrics")).body.decode()
    assert (await pd.post(b"", "/pause")).status == 200
    assert paused(engines) == [True, True]


async def test_a_drain_concerns_one_path_and_outlasts_a_restart(rig, gateway):
    engines = [await rig.sim("decode") for _ in range(2)]
    named, added = gateway("0", engines[0]), gateway("1", engines[1])
    pd = await rig.pd("--connector", "none", f"--decode={named}")
    await all_up(pd)
    engines[0].routes.faults.add(Fault("hang"))
    posting = pd.posting(ASK)
    await until(lambda: stat(engines, "open")[0])
    await pd.post({"type": "decode", "instances": added}, "/instances/add")
    await all_up(pd, 2)
    assert (await pd.post({"instances": added}, "/instances/drain")).json["empty"]
    posting.cancel()
    await pd.stop()
    await pd.start()
    await pd.until_members({named: "up", added: "drained"})


async def test_join_registers_an_engine_with_its_path(rig, gateway):
    address = gateway("a", await rig.sim("decode"))
    pd = await rig.pd("--connector", "none")
    await rig.join("decode", f"http://{address}/v1", pd)
    await pd.until_members({address: "up"})
    assert (await pd.post(ASK)).texts == RIGHT


async def test_a_nodes_ranks_are_told_apart(rig, gateway):
    engines = [await rig.sim("decode", dp_size=size) for size in (2, 1)]
    first, second = gateway("0", engines[0]), gateway("1", engines[1])
    pd = await rig.pd("--connector", "none")
    await all_up(await rig.dp("--independent", f"--rank={first},dp=2", f"--rank={second}", pd=pd))

    def ranks(status):
        listed = (rank for one in status["members"] for rank in one.get("ranks", []))
        return {rank["address"]: (rank["state"], rank["in_flight"]) for rank in listed}

    await pd.until_status(lambda status: ranks(status) == {first: ("up", 0), second: ("up", 0)})
    await pd.post({"instances": second}, "/instances/drain")
    await pd.until_status(lambda status: ranks(status)[second] == ("drained", 0))
    engines[0].routes.faults.add(Fault("hang"))
    posting = pd.posting(ASK)
    await pd.until_status(lambda status: ranks(status)[first] == ("up", 1))

    async def is_counted():
        return (await pd.post({"instances": first}, "/instances/drain")).json["open_requests"] == 1

    await until(is_counted)
    assert (await pd.post({"instances": second}, "/instances/drain")).json["empty"]
    posting.cancel()


async def test_idle_requests_take_the_path(rig, gateway):
    dp, collective = await rig.dp("--dp-size", 2, start=False), Collective(2, 0.002)
    engines = [await rig.sim("decode", collective) for _ in range(2)]
    addresses = [gateway(str(number), one) for number, one in enumerate(engines)]
    await dp.start(*(f"--rank={one}" for one in addresses))
    await dp.until_serving()
    steps, posting = rig.peer(zmq.PUSH, connect=dp.notify), dp.posting(ASK)
    await until(lambda: sum(stat(engines, "requests")))
    busy = stat(engines, "requests").index(1)
    await steps.send(info="notify_step", http_address=addresses[busy])
    await until(lambda: stat(engines, "idle_requests")[1 - busy])
    assert stat(engines, "idle_requests")[busy] == 0
    posting.cancel()


async def test_clients_are_told_no_path_and_operators_what_is_wrong_with_one(rig):
    pd = await rig.pd("--connector", "none", f"--decode=127.0.0.1:{free_port()}/team-x/a")
    refused = await pd.post(ASK)
    assert (refused.status, b"team-x" in refused.body) == (503, False)
    bad = await pd.post({"type": "decode", "instances": "127.0.0.1:1/a/../b"}, "/instances/add")
    assert (bad.status, b"the path" in bad.body) == (400, True)
